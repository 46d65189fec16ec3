//! A reference to one or several requests in the table, and the detection of their loss.

use std::{
    future::poll_fn,
    pin::Pin,
    slice,
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, SeqCst},
    },
    task::Poll,
};

use futures_util::{
    FutureExt,
    future::{Either, select_all},
};

use super::Locker;
use crate::{
    LockError,
    key_encoding::Digest,
    shared_table::{Shard, get_shard_index},
    table::RequestId,
    time::Time,
};

/// It does not own the request: dropping it releases nothing.
#[derive(Clone)]
pub(crate) struct RequestHandle {
    pub(super) locker: Locker,
    pub key: Digest,
    pub id: RequestId,
    /// The shard's `loss_count` before the request was enqueued.
    pub(super) loss_count: u64,
    /// Set if the handle represents several requests, of which the other fields describe the first.
    /// They are grouped by shard, with the smallest `loss_count` first in each group.
    pub(super) shard_groups: Option<Arc<Vec<Vec<Self>>>>,
}

impl RequestHandle {
    /// A handle that is lost once any of `handles` is. Returns `None` if there are none.
    pub(super) fn combine_handles<'a>(handles: impl Iterator<Item = &'a Self>) -> Option<Self> {
        let mut handles: Vec<_> = handles.cloned().collect();
        let first = handles.first()?.clone();
        handles.sort_by_key(|handle| (get_shard_index(handle.key), handle.loss_count));
        let shards = handles.chunk_by(|a, b| get_shard_index(a.key) == get_shard_index(b.key));
        Some(Self { shard_groups: Some(Arc::new(shards.map(Vec::from).collect())), ..first })
    }

    /// Reads the clock, so a process that was suspended sees the loss before its driver runs.
    pub fn is_lost(&self) -> bool {
        // In this order: a new lease starts only after the holders of the old one are removed.
        self.has_matching_shard(|handles| handles[0].is_lease_expired())
            || self.has_loss(|shard, handle| !shard.is_holder(handle.key, handle.id))
    }

    fn is_lease_expired(&self) -> bool {
        let table = &self.locker.0.table;
        let partition = table.get_partition(self.key);
        partition.is_some_and(|partition| partition.get_lease_deadline().is_due(table.read_clock()))
    }

    /// Applies `is_lost` only in the shards that have had a loss, so that the usual cost does not
    /// depend on the number of keys.
    fn has_loss(&self, is_lost: impl Fn(&Shard, &Self) -> bool) -> bool {
        self.has_matching_shard(|handles| {
            let shared = self.locker.0.table.get_shard(handles[0].key);
            shared.loss_count.load(SeqCst) != handles[0].loss_count && {
                let shard = shared.shard.lock();
                handles.iter().any(|handle| is_lost(&shard, handle))
            }
        })
    }

    fn has_matching_shard(&self, predicate: impl Fn(&[Self]) -> bool) -> bool {
        match &self.shard_groups {
            None => predicate(slice::from_ref(self)),
            Some(shards) => shards.iter().any(|handles| predicate(handles)),
        }
    }

    /// Whether the lock was lost on purpose, as by `force_release`, and not by lease expiry.
    pub fn is_revoked(&self) -> bool {
        self.has_loss(|shard, handle| shard.is_revoked(handle.id))
    }

    /// Notifies this holder of a loss, and releases its lock.
    pub fn revoke_holder(&self) {
        let table = &self.locker.0.table;
        let handles = self.shard_groups.iter().flat_map(|shards| shards.iter().flatten());
        for &Self { key, id, .. } in handles.chain(self.shard_groups.is_none().then_some(self)) {
            table.update_key(key, table.read_clock(), |shard| shard.revoke_holder(key, id));
        }
    }

    /// Runs `work`, which is never polled once `is_lost`, which is [`Self::is_lost`] or
    /// [`Self::is_revoked`]. A loss during its last poll also returns [`LockError::Lost`].
    pub fn run_until_lost<F: Future>(
        &self,
        is_lost: fn(&Self) -> bool,
        mut work: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, LockError>> + Unpin {
        let get_signal = move |key| &self.locker.0.table.get_shard(key).loss_signal;
        // A `Notified` receives every `notify_waiters` since its creation, polled or not.
        let subscribe = move || {
            let Some(shards) = &self.shard_groups else {
                return Either::Left(get_signal(self.key).notified());
            };
            let signals = shards.iter().map(|handles| get_signal(handles[0].key).notified());
            Either::Right(select_all(signals.map(Box::pin)).map(drop))
        };
        let mut notified = None;
        poll_fn(move |cx| {
            if is_lost(self) {
                return Poll::Ready(Err(LockError::Lost));
            }
            if let Poll::Ready(output) = work.as_mut().poll(cx) {
                return Poll::Ready(if is_lost(self) { Err(LockError::Lost) } else { Ok(output) });
            }
            while notified
                .as_mut()
                .is_none_or(|notified: &mut Either<_, _>| notified.poll_unpin(cx).is_ready())
            {
                notified = Some(subscribe());
                if is_lost(self) {
                    return Poll::Ready(Err(LockError::Lost));
                }
            }
            Poll::Pending
        })
    }

    /// Returns whether the request was still a holder or a waiter.
    pub(super) fn remove_request(&self) -> bool {
        let (table, key) = (&self.locker.0.table, self.key);
        // The time matters only to waiters, and a shard's clock never moves back.
        let has_waiters = self.locker.0.waiter_count.load(Relaxed) > 0;
        let now = if has_waiters { table.read_clock() } else { Time::ZERO };
        table.update_key(key, now, |shard| shard.remove_request(key, self.id))
    }

    /// Returns whether the request stays queued until the store replies.
    pub(super) fn expire_request(&self) -> bool {
        let (table, key) = (&self.locker.0.table, self.key);
        table.update_key(key, table.read_clock(), |shard| shard.expire_request(key, self.id))
    }
}
