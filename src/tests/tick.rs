//! The timer that short waits share.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::{
    runtime::{Builder, Runtime},
    time::{Instant, sleep, timeout},
};

use super::ms;
use crate::{
    LockError, Locker,
    shared_table::{TICK_INTERVAL, wait_for_tick},
};

fn build_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn wait_ends_on_time_at_any_offset_from_tick() {
    let locker = Locker::memory();
    let _guard = locker.lock("key").await.unwrap();
    for (offset, wait) in [(0, 1), (3, 9), (3, 10), (9, 11), (5, 10_000)] {
        drop(wait_for_tick());
        sleep(ms(offset)).await;
        let started_at = Instant::now();
        assert_eq!(locker.lock("key").wait(ms(wait)).await.unwrap_err(), LockError::Busy);
        assert_eq!(started_at.elapsed(), ms(wait));
    }
}

#[test]
fn tick_does_not_depend_on_idle_runtime_of_same_thread() {
    let (idle, active) = (build_runtime(), build_runtime());
    idle.block_on(async { drop(wait_for_tick()) });
    active.block_on(async { timeout(2 * TICK_INTERVAL, wait_for_tick()).await }).unwrap();
}

/// A tokio timer that is polled with no budget calls its waker without having fired.
#[tokio::test(start_paused = true)]
async fn tick_resolves_if_started_with_no_cooperative_budget() {
    while tokio::task::coop::consume_budget().now_or_never().is_some() {}
    timeout(Duration::from_secs(1), wait_for_tick()).await.unwrap();
    timeout(Duration::from_secs(1), wait_for_tick()).await.unwrap();
}
