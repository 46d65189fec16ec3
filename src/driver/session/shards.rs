//! A session's operations on the shards of its partition.

use std::sync::atomic::Ordering::SeqCst;

use super::Session;
use crate::{
    LockError,
    key_encoding::Digest,
    protocol::ClaimUpdate,
    shared_table::{Partition, SHARD_COUNT, Shard},
    telemetry::defer_log,
    time::{Deadline, Time},
};

impl Session {
    pub fn get_partition(&self) -> &Partition {
        &self.table.partitions[self.partition_index]
    }

    pub fn has_keys(&self) -> bool {
        self.iter_shards().any(|index| self.table.shards[index].shard.lock().get_key_count() > 0)
    }

    pub fn get_update_deadline(&self) -> Deadline {
        let deadlines =
            self.iter_shards().map(|index| self.table.shards[index].get_sync_deadline());
        deadlines.fold(Deadline::Never, Deadline::min)
    }

    /// Whether an update is due, now or later. A key that is only held has none.
    pub fn has_pending_updates(&self) -> bool {
        self.get_update_deadline() != Deadline::Never
    }

    pub fn has_backlog(&self) -> bool {
        self.iter_shards().any(|index| self.table.shards[index].has_backlog.load(SeqCst))
    }

    pub fn reject_new_requests(&self, now: Time) {
        self.update_all_shards(now, Shard::reject_new_requests);
    }

    pub fn mark_dirty(&self, key: Digest, now: Time) {
        self.table.update_key(key, now, |shard| shard.mark_dirty(key, false));
    }

    /// Keeps the table from growing while no batch can be sent.
    pub fn remove_unused_keys(&self, now: Time) {
        self.update_all_shards(now, Shard::remove_unused_keys);
    }

    /// Records why the store grants nothing, or with `None` that it grants again.
    pub fn set_store_error(&self, error: Option<LockError>, now: Time) {
        let is_unavailable = error.is_some();
        let previous =
            std::mem::replace(&mut *self.get_partition().store_error.lock(), error.clone());
        if is_unavailable != previous.is_some() {
            defer_log(|| match error {
                Some(error) => tracing::warn!(%error, "no locks can be granted"),
                None => tracing::info!("locks can be granted again"),
            });
            self.update_all_shards(now, |shard| shard.set_store_unavailable(is_unavailable));
        }
    }

    pub(super) fn requeue_updates(&self, updates: &[ClaimUpdate], now: Time) {
        for update in updates.iter().rev() {
            self.table.update_key(update.key, now, |shard| shard.requeue_update(update));
        }
    }

    /// The indices of this partition's shards.
    pub(super) fn iter_shards(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.partition_index..SHARD_COUNT).step_by(self.table.partitions.len())
    }

    pub(super) fn update_all_shards(&self, now: Time, change: impl Fn(&mut Shard)) {
        self.iter_shards().for_each(|index| _ = self.table.update_shard(index, now, &change));
    }
}
