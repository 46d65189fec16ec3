//! The driver's threads, with a store that panics or blocks and a clock that jumps.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use test_support::{TEST_TIMEOUT, await_with_timeout, wait_until};
use tokio::task::JoinHandle;

use super::build_granting_reply;
use crate::{
    LockGuard, Locker,
    boot_time::read_boot_time,
    driver::DriverHandle,
    protocol::*,
    shared_table::{SharedTable, clock::Clock, send_decision},
    store::{Store, StoreFuture, StoreProfile},
};

/// No timer that is set from it fires during a test.
const LEASE: Duration = Duration::from_hours(1);

/// Grants every request, after it has called its function.
struct GrantingStore<F>(F);

impl<F: FnMut() + Send> Store for GrantingStore<F> {
    fn connect(&mut self) -> StoreFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    fn sync_batch<'a>(&'a mut self, batch: &'a Batch) -> StoreFuture<'a, Reply> {
        self.0();
        Box::pin(async { Ok(build_granting_reply(batch, usize::MAX)) })
    }

    fn query_claims<'a>(&'a mut self, _: &'a StoreQuery) -> StoreFuture<'a, Vec<ClaimInfo>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    fn receive_notification(&mut self) -> BoxFuture<'_, Notification> {
        Box::pin(pending())
    }
}

fn start_locker(read_time: fn() -> Duration, on_batch: impl FnMut() + Send + 'static) -> Locker {
    let mut table = SharedTable::new(1, send_decision);
    table.clock = Clock::from_source(read_time);
    let (table, store, scope) = (Arc::new(table), GrantingStore(on_batch), LeaseScope::PerProcess);
    let drivers =
        DriverHandle::start_drivers(&table, vec![Box::new(store)], ProcessId(1), LEASE, scope);
    Locker::builder().build_locker(
        "test".into(),
        table,
        drivers.unwrap(),
        StoreProfile::new("test"),
    )
}

async fn acquire_key(locker: &Locker) -> LockGuard {
    locker.lock("key").wait(TEST_TIMEOUT).await.unwrap()
}

/// A task that awaits `lost`, and that only the loss signal polls again.
async fn watch_loss(guard: LockGuard) -> JoinHandle<()> {
    let task = tokio::spawn(async move { guard.lost().await });
    tokio::task::yield_now().await;
    task
}

#[tokio::test]
async fn driver_that_panics_revokes_holders_and_recovers() {
    static PANIC_COUNT: AtomicU64 = AtomicU64::new(0);
    let locker = start_locker(read_boot_time, || {
        let result = PANIC_COUNT.try_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        assert!(result.is_err(), "expected panic in the store");
    });
    let loss = watch_loss(acquire_key(&locker).await).await;

    PANIC_COUNT.store(3, SeqCst);
    let other_guard = locker.lock("other").wait(TEST_TIMEOUT).await.unwrap();
    await_with_timeout(loss).await.unwrap();
    assert!(!other_guard.is_lost() && !acquire_key(&locker).await.is_lost());
}

/// As when a library calls a `log` logger that blocks.
#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "the lock blocks the driver, on another thread")]
async fn holder_is_signalled_at_expiry_while_runtime_of_driver_is_blocked() {
    static OFFSET_SECS: AtomicU64 = AtomicU64::new(0);
    static BATCH_COUNT: AtomicU64 = AtomicU64::new(0);
    static BLOCKER: Mutex<()> = Mutex::new(());
    let read_time = || read_boot_time() + Duration::from_secs(OFFSET_SECS.load(SeqCst));
    let locker = start_locker(read_time, || {
        BATCH_COUNT.fetch_add(1, SeqCst);
        drop(BLOCKER.lock());
    });
    let loss = watch_loss(acquire_key(&locker).await).await;

    let (blocker, batch_count) = (BLOCKER.lock(), BATCH_COUNT.load(SeqCst));
    tokio::spawn(locker.lock("other").into_future());
    wait_until(async || BATCH_COUNT.load(SeqCst) > batch_count).await;
    OFFSET_SECS.store(LEASE.as_secs(), SeqCst);
    await_with_timeout(loss).await.unwrap();

    drop(blocker);
    _ = acquire_key(&locker).await;
}

/// A suspension advances the lease clock, and no timer.
#[tokio::test]
async fn resumed_machine_renews_lease_or_signals_its_expiry() {
    static OFFSET_SECS: AtomicU64 = AtomicU64::new(0);
    let read_time = || read_boot_time() + Duration::from_secs(OFFSET_SECS.load(SeqCst));
    let locker = start_locker(read_time, || {});
    let guard = acquire_key(&locker).await;
    let loss = watch_loss(guard.clone()).await;

    let get_expiry = || locker.0.table.partitions[0].get_lease_deadline();
    let initial_expiry = get_expiry();
    OFFSET_SECS.fetch_add(LEASE.as_secs() / 2, SeqCst);
    wait_until(async || get_expiry() > initial_expiry).await;
    assert!(!guard.is_lost());

    OFFSET_SECS.fetch_add(LEASE.as_secs(), SeqCst);
    assert!(guard.is_lost());
    await_with_timeout(loss).await.unwrap();
}

/// The kernel's uptime includes suspension. `unshare --time --boottime 1000` simulates one.
#[cfg(target_os = "linux")]
#[test]
fn lease_clock_is_uptime_of_kernel() {
    let before = read_boot_time().as_secs_f64();
    let text = std::fs::read_to_string("/proc/uptime").unwrap();
    let uptime: f64 = text.split(' ').next().unwrap().parse().unwrap();
    let after = read_boot_time().as_secs_f64();
    assert!((before - 0.02..after + 0.02).contains(&uptime), "{before} {uptime} {after}");
}
