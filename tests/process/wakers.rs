//! Wakers that block or panic.

use std::{
    mem::ManuallyDrop,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Wake, Waker},
};

use test_support::wait_until;
use tokio::runtime::Builder;

use crate::fixture::*;

struct FailingWaker {
    failure: Failure,
    call_count: AtomicUsize,
}

impl Wake for FailingWaker {
    fn wake(self: Arc<Self>) {
        self.call_count.fetch_add(1, SeqCst);
        self.failure.trigger_failure();
    }
}

/// Registers a failing waker for a grant, for a query's reply and for the loss signal.
async fn assert_driver_works_despite(failure: Failure) {
    let fixture = Fixture::new().await;
    let waker = Arc::new(FailingWaker { failure, call_count: AtomicUsize::new(0) });
    let mut futures: [Pin<Box<dyn Future<Output = ()>>>; 3] = [
        Box::pin(async { _ = fixture.holder.lock("free").await }),
        Box::pin(async { _ = fixture.holder.inspect(KEY).await }),
        Box::pin(fixture.guard.lost()),
    ];
    // Holds the replies back until every waker is registered.
    fixture.proxy.block_traffic();
    // No timer of this runtime fires, so only the locker's threads call the waker.
    let idle_runtime =
        ManuallyDrop::new(Builder::new_current_thread().enable_time().build().unwrap());
    for future in &mut futures {
        let _context = idle_runtime.enter();
        let poll = future.as_mut().poll(&mut Context::from_waker(&Waker::from(waker.clone())));
        assert!(poll.is_pending());
    }
    fixture.proxy.clear_faults();

    wait_until(async || waker.call_count.load(SeqCst) >= 2).await;
    fixture.assert_driver_works().await;
    assert!(waker.call_count.load(SeqCst) >= 3);
}

#[tokio::test]
async fn driver_works_while_wakers_block() {
    assert_driver_works_despite(Failure::Block).await;
}

#[tokio::test]
async fn driver_works_while_wakers_panic() {
    assert_driver_works_despite(Failure::Panic).await;
}
