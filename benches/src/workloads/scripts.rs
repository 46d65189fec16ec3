//! The execution time of one script, during which Redis serves no other client.

use std::{fmt, time::Duration};

use super::{hot, skewed::Skewed, spread::Spread};
use crate::{
    harness::{Lock, Measurements, RunOptions, Store, Workload, slowlog},
    implementations::{Implementation, Mode, TOWER_LOCK},
    report::{Bound, Report, Table},
};

pub async fn run_benchmark(options: &RunOptions, report: &mut Report) {
    let store = Store::start_server();
    let loads = [
        Load::Spread(256, Mode::Exclusive),
        Load::Spread(8_192, Mode::Exclusive),
        Load::Spread(8_192, Mode::OwnerValue),
        Load::Hot,
        Load::Skewed,
        Load::AllContended,
    ];
    let run_trial = async |load: &Load| {
        let mut slowlog = slowlog::Slowlog::start(&store.get_servers()[0]);
        let pair_rate = load.run_trial(&store, options.duration).await.remove(0);
        [slowlog::summarize_durations(slowlog.drain_durations()), vec![pair_rate]].concat()
    };
    let description = format!(
        "Durations from `SLOWLOG`; any below {0} µs counts as {0} µs. This is wall-clock time, \
         so the maximum includes time during which the kernel had preempted Redis.",
        slowlog::THRESHOLD_MICROS
    );
    let mut table = Table::new("scripts", description, options.run_rounds(&loads, run_trial).await);
    for load in &loads {
        table = table.add_target(load, slowlog::SCRIPT_MAX, Bound::AtMost(2_000.0));
    }
    report.add_table(table);
}

enum Load {
    Spread(u64, Mode),
    Hot,
    Skewed,
    AllContended,
}

impl Load {
    async fn run_trial(&self, store: &Store, duration: Duration) -> Measurements {
        match *self {
            Self::Spread(task_count, mode) => {
                let workload = Spread { task_count };
                Implementation::TowerLock(mode).measure_workload(&workload, store, duration).await
            }
            Self::Hot => TOWER_LOCK.measure_workload(&hot::Hot, store, duration).await,
            Self::Skewed => TOWER_LOCK.measure_workload(&Skewed::new(), store, duration).await,
            Self::AllContended => TOWER_LOCK.measure_workload(&AllContended, store, duration).await,
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Spread(task_count, mode) => write!(f, "{mode}, spread over {task_count} tasks"),
            Self::Hot => f.write_str("tower-lock, hot"),
            Self::Skewed => f.write_str("tower-lock, skewed"),
            Self::AllContended => f.write_str("tower-lock, 16 lockers on each of 256 keys"),
        }
    }
}

/// The script's worst case: full batches in which every key has a claim from every process.
struct AllContended;

impl Workload for AllContended {
    const LOCKER_COUNT: usize = 16;

    async fn run_trial<L: Lock>(&self, locks: &[L], _: &Store, duration: Duration) -> Measurements {
        hot::measure_contention(locks, 256, locks.len() as u64, false, duration).await
    }
}
