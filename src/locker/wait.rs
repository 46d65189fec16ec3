//! The acquisition of one lock: enqueue the request, wait, and return a guard or an error.

use std::{
    sync::atomic::Ordering::{Relaxed, SeqCst},
    time::Duration,
};

use futures_util::future::{Either, select};
use tokio::{sync::oneshot, time::timeout};

use super::{Acquisition, LockGuard, LockName, Locker, RequestHandle};
use crate::{
    LockError,
    key_encoding::Digest,
    protocol::{EXCLUSIVE, MIN_RETRY_INTERVAL, STORE_TIMEOUT, StoreKey},
    shared_table::{Partition, TICK_INTERVAL, wait_for_tick},
    table::{Decision, RejectReason, WaiterOptions},
    telemetry::MetricLabel,
    time::Time,
};

/// The settings that a layer and [`Locker::lock`] share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AcquireOptions {
    pub wait: Duration,
    pub max_waiters: usize,
    pub limit: u32,
    /// Fail as soon as the store is known to be unavailable.
    pub has_fallback: bool,
    /// The request's group, with `fair_by`.
    pub group: Option<u64>,
}

impl Default for AcquireOptions {
    fn default() -> Self {
        let wait = Duration::from_secs(10);
        Self { wait, max_waiters: 128, limit: EXCLUSIVE, has_fallback: false, group: None }
    }
}

impl AcquireOptions {
    pub fn subtract_wait(self, elapsed: Duration) -> Self {
        Self { wait: self.wait.saturating_sub(elapsed), ..self }
    }
}

impl Locker {
    /// Enqueues a request now, which dropping the result cancels. The caller records the outcome in
    /// the metrics, once for each of its own requests.
    pub(crate) fn acquire_lock(
        self,
        key: StoreKey,
        options: AcquireOptions,
        name: &LockName,
    ) -> Acquisition<'_> {
        let (table, digest, wait) = (&self.0.table, key.digest, options.wait);
        let mut options = match self.build_waiter_options(options) {
            Ok(options) => options,
            Err(error) => return Err(error).into(),
        };
        let eviction_key = self.apply_waiter_limit(digest, &mut options);
        let loss_count = table.get_shard(digest).loss_count.load(SeqCst);
        let (enqueued_at, mut receiver) = (table.read_clock(), None);
        let create_sender = || {
            let channel = oneshot::channel();
            receiver = Some(channel.1);
            channel.0
        };
        let key = name.describe_key(key);
        let (id, decision) = table.update_key(digest, enqueued_at, |shard| {
            shard.enqueue_request(key, options, create_sender)
        });
        if let Some(key) = eviction_key.filter(|_| decision.is_none()) {
            table.update_key(key, enqueued_at, |shard| shard.evict_waiter(key));
        }
        let handle =
            RequestHandle { locker: self, key: digest, id, loss_count, shard_groups: None };
        if let Some(decision) = decision {
            return create_guard(handle, decision, name, None).into();
        }
        let receiver = receiver.expect("a request without a decision has a sender");
        let (handle, is_timed_out) = (Some(handle), options.is_timed_out);
        let mut request = WaitingRequest { handle, receiver, enqueued_at, wait, is_timed_out };
        Acquisition::Waiting(Box::pin(async move {
            let decision = request.receive_decision(name).await;
            let handle = request.handle.take().expect("only this block takes the handle");
            let decision = decision.unwrap_or_else(|| {
                handle.remove_request();
                Err(RejectReason::StoreUnavailable)
            });
            create_guard(handle, decision, name, Some(enqueued_at))
        }))
    }

    /// Awaits `reply` for `duration`. If the store of `key` is still available then, it also gets
    /// three of its round trips: for the batch in flight, the next, and one that confirms "busy".
    pub(super) async fn await_store_reply<F: Future + Unpin>(
        &self,
        key: Digest,
        duration: Duration,
        mut reply: F,
    ) -> Option<F::Output> {
        if let Ok(output) = timeout(duration, &mut reply).await {
            return Some(output);
        }
        let is_available = |partition: &&Partition| partition.store_error.lock().is_none();
        let round_trip = *self.0.table.get_partition(key).filter(is_available)?.round_trip.lock();
        timeout(3 * round_trip + MIN_RETRY_INTERVAL, reply).await.ok()
    }

    fn build_waiter_options(&self, options: AcquireOptions) -> Result<WaiterOptions, LockError> {
        let AcquireOptions { wait, max_waiters, limit, has_fallback, group } = options;
        if limit == 0 {
            return Err(LockError::setup("`permits` must be at least 1, not 0"));
        }
        (self.0.profile.validate_limit)(limit)?;
        Ok(WaiterOptions { limit, max_waiters, is_timed_out: wait.is_zero(), has_fallback, group })
    }

    /// At the locker's `max_waiters`, the longest queue loses a waiter. Returns its key, or lowers
    /// `options.max_waiters` if the queue of `key` would be the longest.
    fn apply_waiter_limit(&self, key: Digest, options: &mut WaiterOptions) -> Option<Digest> {
        if self.0.waiter_count.load(Relaxed) < self.0.max_waiters {
            return None;
        }
        let length = self.get_queue_load(key).waiter_count;
        let shards = self.0.table.shards.iter();
        match shards.filter_map(|shared| shared.shard.lock().find_longest_queue()).max() {
            Some((longest, key)) if longest > length + 1 => return Some(key),
            _ => options.max_waiters = options.max_waiters.min(length),
        }
        None
    }
}

/// `enqueued_at` is set if the request has waited.
fn create_guard(
    handle: RequestHandle,
    decision: Decision,
    name: &LockName,
    enqueued_at: Option<Time>,
) -> Result<LockGuard, LockError> {
    let (lock, key, mut waited) = (name.as_str(), handle.key, Duration::ZERO);
    if let Some(enqueued_at) = enqueued_at.filter(|_| tracing::enabled!(tracing::Level::DEBUG)) {
        waited = handle.locker.0.table.read_clock().duration_since(enqueued_at);
    }
    let error = match decision {
        Ok(token) => {
            let guard = LockGuard::new(handle, token, name.metrics.start_hold());
            // A task can run long after it was woken.
            if !guard.is_lost() {
                tracing::debug!(lock, %key, ?waited, token, "lock acquired");
                return Ok(guard);
            }
            LockError::Lost
        }
        Err(RejectReason::Busy) => LockError::Busy,
        Err(RejectReason::QueueFull) => LockError::QueueFull,
        Err(RejectReason::ShuttingDown) => LockError::ShuttingDown,
        Err(RejectReason::InvalidValue) => LockError::unavailable(format_args!(
            "the stored value of key {key} is not a lock, and was not modified, \
            or the ACL forbids that key"
        )),
        Err(RejectReason::StoreUnavailable) => handle.locker.0.table.get_unavailable_error(key),
    };
    tracing::debug!(lock, %key, ?waited, %error, "lock rejected");
    Err(error)
}

/// Dropped with its `handle`, it removes the request, which passes on any concurrent grant.
struct WaitingRequest {
    handle: Option<RequestHandle>,
    receiver: oneshot::Receiver<Decision>,
    enqueued_at: Time,
    wait: Duration,
    is_timed_out: bool,
}

impl WaitingRequest {
    /// Waits `wait` for the lock, and [`STORE_TIMEOUT`] in total for the store to report "busy".
    async fn receive_decision(&mut self, name: &LockName) -> Option<Decision> {
        let Self { ref handle, ref mut receiver, enqueued_at, wait, is_timed_out } = *self;
        let handle = handle.as_ref()?;
        let _count = WaiterCount::new(handle, name);
        if (wait >= TICK_INTERVAL || is_timed_out)
            && let Either::Left((decision, _)) = select(&mut *receiver, wait_for_tick()).await
        {
            return decision.ok();
        }
        // Boxed, so that its timers do not enlarge the future of a short wait.
        Box::pin(async move {
            let elapsed = handle.locker.0.table.read_clock().duration_since(enqueued_at);
            if !wait.is_zero()
                && let Ok(decision) = timeout(wait.saturating_sub(elapsed), &mut *receiver).await
            {
                return decision.ok();
            }
            if !is_timed_out && !handle.expire_request() {
                // The queue has made the decision, which is about to be sent.
                return receiver.await.ok();
            }
            let duration = STORE_TIMEOUT.saturating_sub(wait.max(elapsed));
            handle.locker.await_store_reply(handle.key, duration, receiver).await?.ok()
        })
        .await
    }
}

impl Drop for WaitingRequest {
    fn drop(&mut self) {
        if let Some(handle) = &self.handle {
            handle.remove_request();
        }
    }
}

/// Counts one waiter towards the locker's `max_waiters` and in the metrics, until it is dropped.
struct WaiterCount<'a> {
    locker: &'a Locker,
    label: &'a MetricLabel,
}

impl<'a> WaiterCount<'a> {
    fn new(handle: &'a RequestHandle, name: &'a LockName) -> Self {
        tracing::debug!(lock = name.as_str(), key = %handle.key, "waiting for the lock");
        handle.locker.0.waiter_count.fetch_add(1, Relaxed);
        name.metrics.add_waiters(1.0);
        Self { locker: &handle.locker, label: &name.metrics }
    }
}

impl Drop for WaiterCount<'_> {
    fn drop(&mut self) {
        self.locker.0.waiter_count.fetch_sub(1, Relaxed);
        self.label.add_waiters(-1.0);
    }
}
