//! The lock of an admitted request, and the time limits on holding it.

use std::{future::poll_fn, mem, pin::Pin, sync::Arc, task::Poll, time::Duration};

use futures_util::FutureExt;
use tokio::{
    runtime::Handle,
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use super::Settings;
use crate::{
    LockError, LockGuard,
    locker::{DEFAULT_LINGER, RequestHandle},
};

/// The longest that a finished response waits for the store to confirm its release.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_millis(500);

/// How often the `max_hold` timer of a moved guard checks whether it is still needed.
const GUARD_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct HoldLimits {
    pub max_hold: Option<Duration>,
    pub linger: Duration,
    pub stall_timeout: Duration,
    /// The losses that stop the request. With a `fallback`, lease expiry does not.
    pub is_lost: fn(&RequestHandle) -> bool,
}

impl HoldLimits {
    /// With these limits, a request behaves as if there were no layer.
    pub const NONE: Self = Self {
        max_hold: None,
        linger: Duration::ZERO,
        stall_timeout: Duration::MAX,
        is_lost: RequestHandle::is_lost,
    };
    pub const DEFAULT: Self =
        Self { linger: DEFAULT_LINGER, stall_timeout: Duration::from_mins(1), ..Self::NONE };
}

/// The layer's guard for one request. The handler may hold clones of `lock_guard`.
pub(super) struct RequestGuard {
    pub lock_guard: LockGuard,
    /// Above 1 if an outer layer has the same lock.
    initial_clone_count: usize,
    acquired_at: Instant,
    pub settings: Arc<Settings>,
    /// `max_hold` already applies to the clones that outlive the request.
    has_limited_clones: bool,
    /// On drop, sends the time since `acquired_at`. Only a dry run sets it.
    pub duration_sender: Option<oneshot::Sender<Duration>>,
}

impl RequestGuard {
    pub fn new(lock_guard: LockGuard, acquired_at: Instant, settings: Arc<Settings>) -> Self {
        Self {
            initial_clone_count: lock_guard.get_clone_count(),
            lock_guard,
            acquired_at,
            settings,
            has_limited_clones: false,
            duration_sender: None,
        }
    }

    pub fn get_limits(&self) -> &HoldLimits {
        if self.settings.dry_run_locker.is_some() {
            &HoldLimits::NONE
        } else {
            &self.settings.limits
        }
    }

    /// Whether the response ends only once the store has recorded the release. Otherwise a layer that
    /// does not queue could reject the client's next request, if that reached another process first.
    pub fn confirms_release(&self) -> bool {
        let Settings { locker, options, dry_run_locker, .. } = &*self.settings;
        (options.wait.is_zero() || options.max_waiters == 0)
            && locker.has_store()
            && dry_run_locker.is_none()
    }

    /// Whether the handler has kept a clone of `lock_guard`.
    pub fn is_guard_moved(&self) -> bool {
        self.lock_guard.get_clone_count() > self.initial_clone_count
    }

    /// With `confirms_release`, returns a future that must be awaited before the response ends.
    pub fn release_lock(mut self) -> Option<impl Future<Output = ()> + Send> {
        self.limit_moved_guard();
        let guard = self.confirms_release().then(|| self.lock_guard.clone())?;
        Some(Box::pin(async { _ = timeout(CONFIRMATION_TIMEOUT, guard.release()).await }))
    }

    /// Applies `max_hold` to clones of the guard that outlive the request, as in a WebSocket.
    fn limit_moved_guard(&mut self) {
        let is_first_call = !mem::replace(&mut self.has_limited_clones, true);
        let max_hold =
            self.get_limits().max_hold.filter(|_| is_first_call && self.is_guard_moved());
        let Some(deadline) = max_hold.and_then(|limit| self.acquired_at.checked_add(limit)) else {
            return;
        };
        // If `max_hold` has elapsed already, the request's own abort was reported.
        if Instant::now() >= deadline {
            return self.lock_guard.get_handle().revoke_holder();
        }
        let Ok(runtime) = Handle::try_current() else { return };
        let (guard, reporter) = (self.lock_guard.downgrade(), self.settings.reporter.clone());
        runtime.spawn(async move {
            while Instant::now() < deadline && guard.upgrade().is_some() {
                sleep(GUARD_CHECK_INTERVAL.min(deadline - Instant::now())).await;
            }
            if let Some(guard) = guard.upgrade().filter(|guard| !guard.is_lost()) {
                reporter.report_abort(guard.get_handle().key, LockError::HeldTooLong.get_label());
                guard.get_handle().revoke_holder();
            }
        });
    }

    /// Runs `work` until it completes, the lock is lost, or `max_hold` elapses.
    pub fn run_with_limits<F: Future>(
        &self,
        work: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        let (handle, is_lost) = (self.lock_guard.get_handle(), self.get_limits().is_lost);
        run_while_held(handle, is_lost, self.get_remaining_hold(), work)
    }

    /// Fails if the lock is lost or `max_hold` has elapsed.
    pub fn check_limits(&self) -> Result<(), LockError> {
        match self.get_remaining_hold() {
            _ if (self.get_limits().is_lost)(self.lock_guard.get_handle()) => Err(LockError::Lost),
            Some(Duration::ZERO) => Err(LockError::HeldTooLong),
            _ => Ok(()),
        }
    }

    pub fn report_abort(&self, error: &LockError) {
        self.settings.reporter.report_abort(self.lock_guard.get_handle().key, error.get_label());
    }

    pub fn get_remaining_hold(&self) -> Option<Duration> {
        self.get_limits()
            .max_hold
            .map(|max_hold| max_hold.saturating_sub(self.acquired_at.elapsed()))
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.limit_moved_guard();
        let duration = self.acquired_at.elapsed();
        self.settings.reporter.average_hold.record_hold(duration);
        if let Some(sender) = self.duration_sender.take() {
            _ = sender.send(duration);
        }
    }
}

/// Runs `work` until it completes, the lock of `handle` is lost, or `remaining_hold` elapses.
pub(super) fn run_while_held<F: Future>(
    handle: &RequestHandle,
    is_lost: fn(&RequestHandle) -> bool,
    remaining_hold: Option<Duration>,
    work: Pin<&mut F>,
) -> impl Future<Output = Result<F::Output, LockError>> {
    let mut work = handle.run_until_lost(is_lost, work);
    let mut timer = remaining_hold.map(|duration| Box::pin(sleep(duration)));
    poll_fn(move |cx| match (work.poll_unpin(cx), &mut timer) {
        (Poll::Pending, Some(timer)) => timer.poll_unpin(cx).map(|()| Err(LockError::HeldTooLong)),
        (poll, _) => poll,
    })
}
