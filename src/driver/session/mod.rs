//! One partition's session: builds its batches from the table, and keeps its lease.

mod replies;
mod shards;

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use smallvec::SmallVec;

use super::{lease::Lease, membership::Membership, store_clock::ClockReading};
use crate::{
    protocol::{Batch, LeaseScope, StoreMetadata},
    shared_table::{SHARD_COUNT, Shard, SharedTable},
    telemetry::defer_log,
    time::{Deadline, Time},
};

/// Keeps a batch of free keys well under 2 ms in the store. Contended keys have a work budget.
pub(crate) const MAX_BATCH_SIZE: usize = 256;

pub(crate) struct Session {
    pub table: Arc<SharedTable>,
    partition_index: usize,
    pub(super) lease: Lease,
    last_sequence: u64,
    /// As [`Batch::session`].
    first_sequence: u64,
    acknowledged: u64,
    metadata: StoreMetadata,
    clock_reading: Option<ClockReading>,
    pub(super) membership: Membership,
    is_in_grace_period: bool,
    /// Follows the number of updates that the store applies, since it also reads those it skips.
    pub batch_size: usize,
    /// When a batch is due even if it has no update.
    renewal_deadline: Deadline,
    /// The first batch that satisfies the last [`request_sync`](Self::request_sync).
    requested_sequence: u64,
}

impl Session {
    pub fn new(
        table: Arc<SharedTable>,
        partition_index: usize,
        lease: Duration,
        lease_scope: LeaseScope,
    ) -> Self {
        Self {
            table,
            partition_index,
            lease: Lease::new(lease, lease_scope),
            last_sequence: 0,
            first_sequence: 1,
            acknowledged: 0,
            metadata: StoreMetadata::default(),
            clock_reading: None,
            membership: Membership::default(),
            is_in_grace_period: false,
            batch_size: MAX_BATCH_SIZE,
            renewal_deadline: Deadline::Now,
            requested_sequence: 0,
        }
    }

    pub fn get_sync_deadline(&self) -> Deadline {
        self.renewal_deadline.min(self.get_update_deadline())
    }

    /// Makes a batch due now.
    pub fn request_sync(&mut self) {
        (self.renewal_deadline, self.requested_sequence) =
            (Deadline::Now, self.get_next_sequence());
    }

    pub fn get_next_sequence(&self) -> u64 {
        self.last_sequence + 1
    }

    /// Whether the store has this session and every held key, and skips no update.
    pub fn is_steady(&self) -> bool {
        self.acknowledged >= self.first_sequence
            && self.batch_size == MAX_BATCH_SIZE
            && !self.lease.is_resyncing()
            && !self.is_in_grace_period
            && !self.membership.is_report_due(self.metadata, &self.lease)
    }

    /// Whether `batch` follows the last acknowledged one, in the current session.
    pub fn is_next_batch(&self, batch: &Batch) -> bool {
        (batch.session, batch.sequence) == (self.first_sequence, self.acknowledged + 1)
    }

    /// Ends the session if the lease has expired. Returns whether it did.
    pub fn check_lease(&mut self, now: Time) -> bool {
        let is_expired = self.lease.get_expiry().is_some_and(|expiry| now >= expiry);
        if is_expired {
            self.expire_lease(now);
        }
        is_expired
    }

    /// Pass the batch to [`handle_reply`](Self::handle_reply) or
    /// [`handle_failure`](Self::handle_failure).
    pub fn build_batch(&mut self, now: Time) -> Batch {
        self.check_lease(now);
        if self.lease.needs_resync(self.renewal_deadline.is_due(now)) {
            self.start_resync(now);
        }
        self.last_sequence += 1;
        let (sequence, mut updates) = (self.last_sequence, Vec::new());
        // Each batch starts at another shard, and reserves a share for each one with a backlog.
        let count = SHARD_COUNT / self.table.partitions.len();
        let indices = self.iter_shards().cycle().skip(sequence as usize % count).take(count);
        let get_share = |index: usize| match self.table.shards[index].has_backlog.load(SeqCst) {
            true => self.batch_size / count,
            false => 0,
        };
        let shares: SmallVec<_, SHARD_COUNT> =
            indices.map(|index| (index, get_share(index))).collect();
        let mut max_count = self.batch_size - shares.iter().map(|(_, share)| share).sum::<usize>();
        for (index, share) in shares {
            max_count += share;
            if self.table.shards[index].get_sync_deadline().is_due(now) && updates.len() < max_count
            {
                self.table.update_shard(index, now, |shard| {
                    shard.take_updates(sequence, &mut updates, max_count);
                    self.metadata.last_token = self.metadata.last_token.max(shard.get_last_token());
                });
            }
        }
        // The store processes a run of equal claims faster.
        updates.sort_by_key(|update| update.claim.permit_request.is_some());
        let Self { first_sequence: session, acknowledged, metadata, clock_reading, .. } = *self;
        Batch {
            sequence,
            session,
            acknowledged,
            is_pipelined: false,
            metadata,
            expected_clock: clock_reading.map(|r| r.extrapolate_clock(now, self.lease.duration)),
            status: self.membership.get_status(metadata, &self.lease, now),
            known_members: self.membership.get_unreported_members(metadata),
            updates,
        }
    }

    fn extend_lease(&mut self, sent_at: Time) {
        let is_sent = |index: usize| self.table.shards[index].shard.lock().is_resync_sent();
        if (!self.lease.is_resyncing() || self.iter_shards().all(is_sent))
            && let Some(renewal_deadline) = self.lease.extend_expiry(sent_at)
        {
            self.renewal_deadline = renewal_deadline;
            self.publish_lease();
        }
    }

    fn expire_lease(&mut self, now: Time) {
        defer_log(|| {
            tracing::warn!("the lease on the lock store expired; every held lock is lost");
        });
        self.end_session(now);
    }

    /// Every holder loses its lock, and a session starts that has none of their claims.
    pub(super) fn end_session(&mut self, now: Time) {
        self.lease.mark_expired();
        self.publish_lease();
        self.update_all_shards(now, Shard::drop_all_holders);
        self.first_sequence = self.get_next_sequence();
        self.request_sync();
    }

    fn publish_lease(&self) {
        let deadline = self.lease.get_expiry().map_or(Deadline::Now, Deadline::At);
        self.get_partition().set_lease_deadline(deadline);
    }

    fn start_resync(&mut self, now: Time) {
        self.lease.start_resync(now);
        self.update_all_shards(now, Shard::start_resync);
    }
}
