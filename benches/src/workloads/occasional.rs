//! The time to acquire under a light load, where a request often finds another's batch in flight.

use std::{
    fmt::NumBuffer,
    time::{Duration, Instant},
};

use super::{Benchmark, MEDIAN_LATENCY};
use crate::harness::{Lock, Measurements, Store, Workload, stats, tasks};

pub struct Occasional;

impl Benchmark for Occasional {
    const NAME: &str = "occasional";
    const DESCRIPTION: &str = "The time to acquire a new key, for 4 tasks that each pause for up \
        to 6 ms between pairs.";
}

impl Workload for Occasional {
    async fn run_trial<L: Lock>(&self, locks: &[L], _: &Store, duration: Duration) -> Measurements {
        let deadline = Instant::now() + duration;
        let (samples, _) = tasks::run_tasks(locks, 4, |lock, _| async move {
            let (mut samples, mut buffer) = (Vec::new(), NumBuffer::new());
            for key in (tasks::allocate_key_range()..).take_while(|_| Instant::now() < deadline) {
                tasks::sleep_precisely(Duration::from_micros(fastrand::u64(..6_000))).await;
                let started_at = Instant::now();
                let work = async { stats::to_micros(started_at.elapsed()) };
                samples.push(lock.run_locked(key.format_into(&mut buffer), work).await);
            }
            samples
        })
        .await;
        let mut samples = samples.concat();
        vec![
            (MEDIAN_LATENCY.into(), stats::compute_median(&mut samples)),
            ("p90, µs".into(), stats::compute_quantile(&mut samples, 0.9)),
        ]
    }
}
