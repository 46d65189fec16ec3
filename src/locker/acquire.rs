//! The requests that [`Locker::lock`] and [`Locker::lock_all`] return.

use std::{
    fmt,
    future::IntoFuture,
    pin::{Pin, pin},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::task::coop;

use super::{
    AcquireOptions, DEFAULT_LINGER, LingerFuture, LockGuard, LockName, Locker, RequestHandle,
};
use crate::{
    LockError,
    protocol::{SHARED, StoreKey},
};

type AcquireFuture<T> = Pin<Box<dyn Future<Output = Result<T, LockError>> + Send>>;

/// A request for one key. Set its options, then await it or [`run`](Self::run) it. Until then it
/// locks nothing, even if it is kept in a variable. Where a [`Future`] is needed, as for
/// `tokio::spawn`, call [`into_future`](IntoFuture::into_future).
///
/// # Errors
///
/// - [`LockError::Busy`] or [`LockError::QueueFull`] if others hold the key.
/// - [`LockError::Unavailable`] if the store is unavailable. Its timeout is at least 2 s, even
///   with a shorter `wait`.
/// - [`LockError::Lost`] if the lock was lost before the guard was returned.
/// - [`LockError::ShuttingDown`] after [`Locker::shutdown`].
/// - [`LockError::Setup`] for zero permits, or for a plain key that is not exclusive.
///
/// # Cancel safety
///
/// Cancelling the wait leaves the queue. A concurrent grant goes to the next waiter.
#[must_use = "nothing is locked until this is awaited"]
pub struct Acquire {
    pub(super) locker: Locker,
    pub(super) key: StoreKey,
    pub(super) options: AcquireOptions,
    pub(super) name: LockName,
}

/// A request for several keys, all or none. Set its options, then await it or
/// [`run`](Self::run) it.
///
/// # Errors
///
/// As for [`Acquire`]. It ends at most 2 s, the store's timeout, after `wait`.
///
/// # Cancel safety
///
/// Cancelling the wait leaves the queue and releases the locks acquired so far.
#[must_use = "nothing is locked until this is awaited"]
pub struct AcquireAll {
    pub(super) locker: Locker,
    pub(super) keys: Vec<StoreKey>,
    pub(super) options: AcquireOptions,
    pub(super) name: LockName,
}

macro_rules! impl_options {
    ($($request:ident),+) => {$(
        impl $request {
            /// How long to wait before [`LockError::Busy`]. Zero does not queue. The default is 10 s.
            pub fn wait(mut self, wait: Duration) -> Self {
                self.options.wait = wait;
                self
            }

            /// How many may already wait for a busy key in this process, before
            /// [`LockError::QueueFull`]. The default is 128.
            pub fn max_waiters(mut self, max_waiters: usize) -> Self {
                self.options.max_waiters = max_waiters;
                self
            }

            /// Admits up to `permits` holders of a key at once, over all processes. If the holders
            /// have different limits, the smallest applies. Zero is a [`LockError::Setup`].
            pub fn permits(mut self, permits: u32) -> Self {
                self.options.limit = permits;
                self
            }

            /// Labels this lock's metrics, log events and [`LockStatus`](crate::LockStatus), in
            /// place of `direct`. It is not part of the key. Use a fixed set of names.
            pub fn name(mut self, name: impl AsRef<str>) -> Self {
                self.name = LockName::new(name.as_ref());
                self
            }

            /// Locks as a reader: it admits any number of other readers, and no writer.
            pub fn shared(self) -> Self {
                self.permits(SHARED)
            }
        }

        impl fmt::Debug for $request {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($request)).field("options", &self.options).finish_non_exhaustive()
            }
        }
    )+};
}
impl_options!(Acquire, AcquireAll);

impl Acquire {
    /// Acquires the lock, runs `work` and releases the lock. Use it where cancelling `work` is
    /// harmless, and [`run_to_completion`](Self::run_to_completion) elsewhere.
    ///
    /// ```
    /// # async fn read_total(token: i64) -> u32 { 7 }
    /// # #[tokio::main] async fn main() -> Result<(), tower_lock::LockError> {
    /// let locker = tower_lock::Locker::memory();
    /// let total = locker.lock(("order", 17)).run(|guard| read_total(guard.token())).await?;
    /// # assert_eq!(total, 7); Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of the acquisition, and [`LockError::Lost`] if the lock was lost before `work` ended.
    /// A loss cancels `work`.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it cancels the wait or the work, and releases the lock.
    pub async fn run<F: Future>(
        self,
        work: impl FnOnce(LockGuard) -> F,
    ) -> Result<F::Output, LockError> {
        let guard = self.acquire_guard().await?;
        run_with_guard(work(guard.clone()), guard).await
    }

    /// As [`run`](Self::run), but once `work` has started, it continues with the lock held if the
    /// caller is dropped, as a handler is when its client disconnects.
    ///
    /// ```
    /// # async fn settle(guard: tower_lock::LockGuard) {}
    /// # #[tokio::main] async fn main() -> Result<(), tower_lock::LockError> {
    /// # let locker = tower_lock::Locker::memory();
    /// locker.lock(("order", 17)).run_to_completion(async move |guard| settle(guard).await).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run). A loss still cancels `work`.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it during the wait leaves the queue. After that, `work` moves to a new task for up
    /// to 5 min, within [`max_lingering`](crate::LockerBuilder::max_lingering).
    pub async fn run_to_completion<F: Future + Send + 'static>(
        self,
        work: impl FnOnce(LockGuard) -> F,
    ) -> Result<F::Output, LockError> {
        let (locker, name) = (self.locker.clone(), self.name.clone());
        let guard = self.acquire_guard().await?;
        linger_on_drop(locker, name, run_with_guard(work(guard.clone()), guard)).await
    }

    #[expect(clippy::manual_async_fn, reason = "an `async fn` would store its arguments twice")]
    fn acquire_guard(self) -> impl Future<Output = Result<LockGuard, LockError>> {
        async move {
            // A free key is ready at once, and a loop over it must still let other tasks run.
            coop::consume_budget().await;
            let acquisition = self.locker.acquire_lock(self.key, self.options, &self.name);
            self.name.metrics.measure_acquisition(acquisition).await
        }
    }
}

impl IntoFuture for Acquire {
    type Output = Result<LockGuard, LockError>;
    type IntoFuture = AcquireFuture<LockGuard>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.acquire_guard())
    }
}

impl AcquireAll {
    /// Acquires the locks, runs `work` and releases the locks.
    ///
    /// # Errors
    ///
    /// Those of the acquisition, and [`LockError::Lost`] if any lock was lost before `work` ended.
    /// A loss cancels `work`.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it cancels the wait or the work, and releases the locks.
    pub async fn run<F: Future>(
        self,
        work: impl FnOnce(Vec<LockGuard>) -> F,
    ) -> Result<F::Output, LockError> {
        let guards = self.acquire_guards().await?;
        run_with_guards(work(guards.clone()), guards).await
    }

    /// As [`run`](Self::run), but once `work` has started, it continues with the locks held if the
    /// caller is dropped.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run). A loss still cancels `work`.
    ///
    /// # Cancel safety
    ///
    /// As for [`Acquire::run_to_completion`].
    pub async fn run_to_completion<F: Future + Send + 'static>(
        self,
        work: impl FnOnce(Vec<LockGuard>) -> F,
    ) -> Result<F::Output, LockError> {
        let guards = self.acquire_guards().await?;
        linger_on_drop(self.locker, self.name, run_with_guards(work(guards.clone()), guards)).await
    }

    async fn acquire_guards(&self) -> Result<Vec<LockGuard>, LockError> {
        let acquisition = self.locker.acquire_all(self.keys.clone(), self.options, &self.name);
        self.name.metrics.measure_acquisition(acquisition).await
    }
}

impl IntoFuture for AcquireAll {
    type Output = Result<Vec<LockGuard>, LockError>;
    type IntoFuture = AcquireFuture<Vec<LockGuard>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.acquire_guards().await })
    }
}

/// `work` is dropped before `guard`.
async fn run_with_guard<F: Future>(work: F, guard: LockGuard) -> Result<F::Output, LockError> {
    guard.get_handle().run_until_lost(RequestHandle::is_lost, pin!(work)).await
}

async fn run_with_guards<F: Future>(
    work: F,
    guards: Vec<LockGuard>,
) -> Result<F::Output, LockError> {
    match RequestHandle::combine_handles(guards.iter().map(LockGuard::get_handle)) {
        Some(handle) => handle.run_until_lost(RequestHandle::is_lost, pin!(work)).await,
        None => Ok(work.await),
    }
}

fn linger_on_drop<F: Future + Send + 'static>(
    locker: Locker,
    name: LockName,
    work: F,
) -> impl Future<Output = F::Output> {
    LingerFuture::new(work, move |work| {
        locker.spawn_lingering(work.map(drop).boxed(), DEFAULT_LINGER, move |work| {
            drop(work);
            name.metrics.record_abort("linger");
            tracing::debug!(lock = name.as_str(), "work cancelled after its caller was dropped");
        });
    })
}
