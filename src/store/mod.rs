//! The interface between a driver and a store that several processes share.
#![cfg_attr(
    not(any(feature = "redis", feature = "postgres")),
    expect(dead_code, reason = "only a store connects")
)]

mod credentials;
mod lookup;
mod open;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(any(feature = "tls", feature = "postgres"))]
pub(crate) mod tls;

use futures_util::future::BoxFuture;

pub use self::credentials::Credentials;
#[cfg_attr(
    not(any(feature = "tls", feature = "postgres")),
    expect(unused_imports, reason = "only a store with TLS uses them all")
)]
pub(crate) use self::{
    credentials::CredentialsProvider,
    lookup::{Lookup, Resolver},
    open::{StoreSettings, Stores, TlsSettings},
};
use crate::{
    LockError,
    key_encoding::Key,
    protocol::{Batch, ClaimInfo, LeaseScope, Notification, Reply, StoreKey, StoreQuery},
};

pub(crate) type StoreFuture<'a, T> = BoxFuture<'a, Result<T, LockError>>;

/// Sends a batch without waiting for its reply.
pub(crate) type SendBatch = Box<dyn Fn(&Batch) + Send + Sync>;

/// One partition's connection to a store. The driver does all timeouts and retries.
///
/// Dropping the future of a request closes the connection. The request may still run.
pub(crate) trait Store: Send {
    /// Connects, unless there is a connection.
    fn connect(&mut self) -> StoreFuture<'_, ()>;

    /// Records the batch's claims and extends the lease. After an error, it may or may not have run.
    fn sync_batch<'a>(&'a mut self, batch: &'a Batch) -> StoreFuture<'a, Reply>;

    /// A way to send batches behind the next request, on its connection. `sync_batch` with such a
    /// batch then only awaits its reply. `None` if the store or the connection cannot do that.
    fn open_pipeline(&self) -> Option<SendBatch> {
        None
    }

    fn query_claims<'a>(&'a mut self, query: &'a StoreQuery) -> StoreFuture<'a, Vec<ClaimInfo>>;

    /// Dropping this future loses no notification.
    fn receive_notification(&mut self) -> BoxFuture<'_, Notification>;
}

/// The rules of one kind of store, which the locker applies before any I/O.
#[derive(Clone, Copy)]
pub(crate) struct StoreProfile {
    pub name: &'static str,
    pub lease_scope: LeaseScope,
    pub resolve_key: fn(&Key) -> StoreKey,
    pub validate_limit: fn(u32) -> Result<(), LockError>,
    pub validate_revoke: fn() -> Result<(), LockError>,
}

impl StoreProfile {
    /// A store that names keys by their digest and supports every operation.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            lease_scope: LeaseScope::PerProcess,
            resolve_key: |key| StoreKey { digest: key.compute_digest(), text: None },
            validate_limit: |_| Ok(()),
            validate_revoke: || Ok(()),
        }
    }
}
