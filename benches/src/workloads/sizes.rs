//! How the cost of `lock_all` and of cancelled waiters grows with their number.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::task::{unconstrained, yield_now};
use tower_lock::{LockError, Locker};

use crate::{
    harness::{Measurements, RunOptions, Store, measure_ping, stats::to_micros, tasks},
    report::{Bound, Report, Table},
};

const ROUND_TRIPS: &str = "round trips";
const KEY_COUNTS: [u64; 4] = [2, 100, 1000, 10_000];
const POLL_COUNT: u32 = 1000;

pub async fn run_benchmark(options: &RunOptions, report: &mut Report) {
    let store = Store::start_proxied_server(Duration::from_millis(20));
    let (locker, ping) =
        (Locker::connect(&store.get_url()).await.unwrap(), measure_ping(&store.get_url()));
    let rows = options
        .run_rounds(&KEY_COUNTS, async |&count| measure_lock_all(&locker, count, ping).await)
        .await;
    let table = Table::new(
        "lock_all, on Redis with a round trip of 20 ms",
        "Each row is a number of free keys.",
        rows,
    );
    let add_target = |table: Table, count| table.add_target(count, ROUND_TRIPS, Bound::AtMost(1.5));
    report.add_table(KEY_COUNTS[..3].iter().fold(table, add_target));

    let rows = options
        .run_rounds(&[10_000, 100_000], async |&count| measure_cancellation(count).await)
        .await;
    report.add_table(Table::new(
        "cancellation, in memory",
        "Each row is a number of waiters for one key, dropped in random order.",
        rows,
    ));
}

async fn measure_lock_all(locker: &Locker, key_count: u64, ping: Duration) -> Measurements {
    let first_key = tasks::allocate_key_range();
    // The query's reply shows that the last trial's releases are no longer in flight.
    while !format!("{locker:?}").contains("keys: 0") {
        yield_now().await;
    }
    locker.inspect(first_key).await.unwrap();
    let started_at = Instant::now();
    let work = locker.lock_all(first_key..first_key + key_count).run(async |_| {
        let (acquire_time, started_at) = (started_at.elapsed(), Instant::now());
        for _ in 0..POLL_COUNT {
            yield_now().await;
        }
        let poll_time = started_at.elapsed() / POLL_COUNT;
        let attempt = locker.lock(first_key).wait(Duration::ZERO).await;
        assert_eq!(attempt.unwrap_err(), LockError::Busy, "EXCLUSION FAILED");
        vec![
            (ROUND_TRIPS.into(), acquire_time.div_duration_f64(ping)),
            ("poll of `run`, µs".into(), to_micros(poll_time)),
        ]
    });
    work.await.unwrap()
}

async fn measure_cancellation(waiter_count: usize) -> Measurements {
    let locker = Locker::builder().max_waiters(usize::MAX).memory();
    let _guard = locker.lock("key").await.unwrap();
    let enqueue_waiter = |_| {
        let mut waiter =
            Box::pin(unconstrained(locker.lock("key").max_waiters(usize::MAX).into_future()));
        assert!((&mut waiter).now_or_never().is_none(), "EXCLUSION FAILED");
        waiter
    };
    let mut waiters: Vec<_> = (0..waiter_count).map(enqueue_waiter).collect();
    fastrand::shuffle(&mut waiters);
    let started_at = Instant::now();
    drop(waiters);
    vec![("per waiter, µs".into(), to_micros(started_at.elapsed()) / waiter_count as f64)]
}
