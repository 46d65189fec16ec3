//! The public lock API, over a table and, with a store, its drivers.

mod acquire;
mod acquisition;
mod buffer_budget;
mod builder;
mod guard;
mod linger;
mod listing;
mod name;
mod operations;
mod request_handle;
mod wait;
mod wait_all;

use std::{
    fmt,
    sync::{Arc, atomic::AtomicUsize},
};

use tokio::sync::{Semaphore, watch};

pub use acquire::{Acquire, AcquireAll};
pub use builder::LockerBuilder;
pub use guard::LockGuard;
pub(crate) use guard::WeakGuard;
pub use listing::LockStatus;
pub use operations::{Holder, Inspection, Waiter};
pub(crate) use request_handle::RequestHandle;
pub(crate) use wait::AcquireOptions;
pub(crate) use {
    acquisition::Acquisition,
    buffer_budget::{BufferBudget, BufferReader, Reservation},
    linger::{DEFAULT_LINGER, LingerFuture},
    listing::QueueLoad,
    name::LockName,
};

use crate::{
    LockError,
    driver::DriverHandle,
    key_encoding::{Digest, Key, ToKey},
    protocol::StoreKey,
    shared_table::SharedTable,
    store::StoreProfile,
};

/// Grants locks on keys in FIFO order. Clones share the same locks.
///
/// ```
/// use std::time::Duration;
/// use tower_lock::{LockError, Locker};
///
/// # #[tokio::main] async fn main() -> Result<(), LockError> {
/// let locker = Locker::memory();
/// let guard = locker.lock(("reports", 42)).await?;
///
/// let second = locker.lock(("reports", 42)).wait(Duration::ZERO).await;
/// assert_eq!(second.unwrap_err(), LockError::Busy);
/// guard.release().await
/// # }
/// ```
///
/// With a store, a locker has threads of its own, so leases are renewed while the runtime is blocked.
/// They and its connections end once the last clone and the last guard are dropped.
#[derive(Clone)]
pub struct Locker(pub(crate) Arc<LockerInner>);

/// Aligned, so that the reference count, which every request changes, has its own cache line.
#[repr(align(128))]
pub(crate) struct LockerInner {
    id: String,
    instance_name: Option<String>,
    pub table: Arc<SharedTable>,
    /// One for each partition.
    drivers: Vec<DriverHandle>,
    profile: StoreProfile,
    pub waiter_count: AtomicUsize,
    max_waiters: usize,
    pub buffer_budget: Arc<BufferBudget>,
    /// One for each of `max_lingering`.
    linger_permits: Arc<Semaphore>,
    is_shutdown_requested: watch::Sender<bool>,
}

impl Locker {
    /// Locks for one process. It starts no thread, and reads the clock of [`tokio::time`].
    pub fn memory() -> Self {
        Self::builder().memory()
    }

    /// Connects with the default settings. See [`LockerBuilder::connect`].
    ///
    /// # Errors
    ///
    /// [`LockError::Setup`] for a bad URL, a wrong password or a missing permission, and
    /// [`LockError::Unavailable`] if the server cannot be reached.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it closes the connection.
    pub async fn connect(url: &str) -> Result<Self, LockError> {
        Self::builder().connect(url).await
    }

    /// A builder with the default settings, to change the lease, the prefix or others.
    pub fn builder() -> LockerBuilder {
        LockerBuilder::default()
    }

    /// Requests a lock on `key`, exclusive by default. A tuple is one key.
    ///
    /// Locks are not re-entrant: a holder that requests its key again waits for itself.
    pub fn lock(&self, key: impl ToKey) -> Acquire {
        let key = self.resolve_key(&Key::from_parts(key));
        Acquire {
            locker: self.clone(),
            key,
            options: AcquireOptions::default(),
            name: LockName::DIRECT,
        }
    }

    /// Requests locks on all of `keys` or none, with one `wait`, free of deadlock with other callers.
    /// The guards are in the order of the keys, and a repeated key counts once.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), tower_lock::LockError> {
    /// # let (locker, from, to) = (tower_lock::Locker::memory(), 1, 2);
    /// let guards = locker.lock_all([("account", from), ("account", to)]).await?;
    /// assert_eq!(guards.len(), 2);
    /// # Ok(()) }
    /// ```
    pub fn lock_all(&self, keys: impl IntoIterator<Item = impl ToKey>) -> AcquireAll {
        let keys = keys.into_iter().map(|key| self.resolve_key(&Key::from_parts(key))).collect();
        AcquireAll {
            locker: self.clone(),
            keys,
            options: AcquireOptions::default(),
            name: LockName::DIRECT,
        }
    }

    pub(crate) fn resolve_key(&self, key: &Key) -> StoreKey {
        (self.0.profile.resolve_key)(key)
    }

    /// A separate locker in memory, whose guards report this locker's shutdown.
    pub(crate) fn create_memory_child(&self) -> Self {
        let mut child = Self::memory();
        if let Some(inner) = Arc::get_mut(&mut child.0) {
            inner.is_shutdown_requested = self.0.is_shutdown_requested.clone();
        }
        child
    }

    pub(crate) fn has_store(&self) -> bool {
        !self.0.drivers.is_empty()
    }

    /// `None` in memory.
    fn get_driver(&self, key: Digest) -> Option<&DriverHandle> {
        self.0.drivers.get(self.0.table.get_partition_index(key)?)
    }
}

impl fmt::Debug for Locker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locker")
            .field("id", &self.id())
            .field("store", &self.0.profile.name)
            .field("keys", &self.0.table.get_key_count())
            .finish_non_exhaustive()
    }
}
