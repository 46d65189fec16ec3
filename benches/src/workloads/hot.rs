//! Throughput and fairness when all tasks contend for one key.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Benchmark, MAX_WAIT, PAIR_RATE};
use crate::{
    harness::{ExclusionChecker, Lock, Measurements, RunOptions, Store, Workload, stats, tasks},
    implementations::TOWER_LOCK,
    report::{Bound, Report},
};

const FAIRNESS: &str = "min ÷ max grants per task";

pub async fn run_benchmark(options: &RunOptions, report: &mut Report) {
    let table = Hot.compare_all(options, &Store::start_server()).await.enable_chart();
    let table = table
        .add_ratio_target(TOWER_LOCK, PAIR_RATE, Bound::AtLeast(80.0))
        .add_ratio_target(TOWER_LOCK, MAX_WAIT, Bound::AtMost(0.01));
    report.add_table(table.add_target(TOWER_LOCK, FAIRNESS, Bound::AtLeast(0.9)));
    let table = YieldingHot.compare_all(&options.divide_duration(2), &Store::start_server()).await;
    report.add_table(table.add_target(TOWER_LOCK, FAIRNESS, Bound::AtLeast(0.9)));
}

pub struct Hot;

impl Benchmark for Hot {
    const NAME: &str = "hot";
    const DESCRIPTION: &str = "64 tasks over 4 lockers acquire one key and do no work. A starved \
        task acquires it when the trial ends, so the trial's duration bounds the maximum wait.";
}

impl Workload for Hot {
    const LOCKER_COUNT: usize = 4;

    async fn run_trial<L: Lock>(&self, locks: &[L], _: &Store, duration: Duration) -> Measurements {
        measure_contention(locks, 1, 64, false, duration).await
    }
}

struct YieldingHot;

impl Benchmark for YieldingHot {
    const NAME: &str = "hot, with a yield";
    const DESCRIPTION: &str = "As `hot`, but each task yields to the runtime after its release.";
}

impl Workload for YieldingHot {
    const LOCKER_COUNT: usize = Hot::LOCKER_COUNT;

    async fn run_trial<L: Lock>(&self, locks: &[L], _: &Store, duration: Duration) -> Measurements {
        measure_contention(locks, 1, 64, true, duration).await
    }
}

/// Makes `tasks_per_key` tasks acquire and release each of `key_count` keys for `duration`.
pub async fn measure_contention<L: Lock>(
    locks: &[L],
    key_count: u64,
    tasks_per_key: u64,
    has_yield: bool,
    duration: Duration,
) -> Measurements {
    let checkers: Vec<Arc<ExclusionChecker>> = (0..key_count).map(|_| Arc::default()).collect();
    let (first_key, deadline) = (tasks::allocate_key_range(), Instant::now() + duration);
    let (results, elapsed) = tasks::run_tasks(locks, key_count * tasks_per_key, |lock, index| {
        let key = (first_key + index / tasks_per_key).to_string();
        let checker = checkers[(index / tasks_per_key) as usize].clone();
        async move {
            let (mut pair_count, mut max_wait) = (0_u64, Duration::ZERO);
            while let Some(requested_at) = Some(Instant::now()).filter(|&now| now < deadline) {
                let work = checker.track_holder(lock.get_limit(), async { requested_at.elapsed() });
                max_wait = max_wait.max(lock.run_locked(&key, work).await);
                pair_count += 1;
                if has_yield {
                    tokio::task::yield_now().await;
                }
            }
            (pair_count, max_wait)
        }
    })
    .await;
    checkers.iter().for_each(|checker| checker.assert_exclusion());

    let (pair_counts, max_waits): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    let (min, max) = (pair_counts.iter().min().unwrap(), pair_counts.iter().max().unwrap());
    vec![
        (PAIR_RATE.into(), stats::compute_rate(pair_counts.iter().sum(), elapsed)),
        (MAX_WAIT.into(), stats::to_millis(max_waits.into_iter().max().unwrap())),
        (FAIRNESS.into(), *min as f64 / *max as f64),
    ]
}
