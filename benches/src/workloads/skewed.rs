//! Throughput with a Zipf distribution of keys: a few are contended, and most are not.

use std::{
    fmt::NumBuffer,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Benchmark, MAX_WAIT, PAIR_RATE};
use crate::{
    harness::{ExclusionChecker, Lock, Measurements, RunOptions, Store, Workload, stats, tasks},
    implementations::TOWER_LOCK,
    report::{Bound, Report},
};

const KEY_COUNT: u32 = 10_000;

pub async fn run_benchmark(options: &RunOptions, report: &mut Report) {
    report.add_table(Skewed::new().compare_all(options, &Store::start_server()).await);
    let table = Skewed::new().compare_all(options, &Store::Memory).await;
    report.add_table(table.add_ratio_target(TOWER_LOCK, PAIR_RATE, Bound::AtLeast(1.0)));
}

pub struct Skewed {
    cumulative_weights: Arc<[f64]>,
}

impl Skewed {
    pub fn new() -> Self {
        let cumulative_weights = (1..=KEY_COUNT).scan(0.0, |sum, rank| {
            *sum += 1.0 / f64::from(rank);
            Some(*sum)
        });
        Self { cumulative_weights: cumulative_weights.collect() }
    }
}

fn sample_key_index(cumulative_weights: &[f64], rng: &mut fastrand::Rng) -> usize {
    let threshold = rng.f64() * cumulative_weights.last().unwrap();
    cumulative_weights.partition_point(|&sum| sum < threshold)
}

impl Benchmark for Skewed {
    const NAME: &str = "skewed";
    const DESCRIPTION: &str = "256 tasks over 4 lockers sample 10,000 keys from a Zipf \
        distribution with exponent 1, so the most frequent key receives 10% of the requests.";
}

impl Workload for Skewed {
    const LOCKER_COUNT: usize = 4;

    async fn run_trial<L: Lock>(&self, locks: &[L], _: &Store, duration: Duration) -> Measurements {
        let checkers: Arc<[_]> = (0..KEY_COUNT).map(|_| ExclusionChecker::default()).collect();
        let (first_key, deadline) = (tasks::allocate_key_range(), Instant::now() + duration);
        let (results, elapsed) = tasks::run_tasks(locks, 256, |lock, task_index| {
            let (weights, checkers) = (self.cumulative_weights.clone(), checkers.clone());
            let (mut rng, mut buffer) = (fastrand::Rng::with_seed(task_index), NumBuffer::new());
            async move {
                let (mut pair_count, mut max_wait) = (0_u64, Duration::ZERO);
                while let Some(requested_at) = Some(Instant::now()).filter(|&now| now < deadline) {
                    let index = sample_key_index(&weights, &mut rng);
                    let key = (first_key + index as u64).format_into(&mut buffer);
                    let work = checkers[index].track_holder(1, async { requested_at.elapsed() });
                    max_wait = max_wait.max(lock.run_locked(key, work).await);
                    pair_count += 1;
                }
                (pair_count, max_wait)
            }
        })
        .await;
        checkers.iter().for_each(ExclusionChecker::assert_exclusion);

        let (pair_counts, max_waits): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        vec![
            (PAIR_RATE.into(), stats::compute_rate(pair_counts.iter().sum(), elapsed)),
            (MAX_WAIT.into(), stats::to_millis(max_waits.into_iter().max().unwrap())),
        ]
    }
}
