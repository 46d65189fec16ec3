//! The operations of the driver on a shard: take its updates, and apply the store's outcomes.

use std::mem;

use super::{Entry, Shard};
use crate::{
    key_encoding::Digest,
    protocol::{ClaimUpdate, Outcome},
    table::{queue::Context, scheduler::SyncScheduler, waiter::RejectReason},
    time::{Deadline, Time},
};

impl<W> Shard<W> {
    /// When [`take_updates`](Self::take_updates) will next return something.
    pub fn get_sync_deadline(&self) -> Deadline {
        self.scheduler.get_deadline()
    }

    pub fn get_dirty_count(&self) -> usize {
        self.scheduler.dirty_keys.len()
    }

    /// The highest token that any request has received.
    pub fn get_last_token(&self) -> i64 {
        self.cx.last_token
    }

    /// Appends the updates that are due, until `updates` has `max_count`. Pass each to
    /// [`apply_outcome`](Self::apply_outcome) or [`requeue_update`](Self::requeue_update).
    /// The outcomes of one key must be applied in the order of its updates.
    pub fn take_updates(
        &mut self,
        sequence: u64,
        updates: &mut Vec<ClaimUpdate>,
        max_count: usize,
    ) {
        // Expired timers join the dirty queue, so that neither kind of key can starve the other.
        while let Some(key) = self.scheduler.find_due_key(self.cx.now) {
            self.update_entry(key, |_, cx, _| cx.is_update_required = true);
        }
        while updates.len() < max_count
            && let Some(key) = self.scheduler.dirty_keys.pop_front()
        {
            self.update_entry(key, |Entry { queue, description, sync_state }, cx, scheduler| {
                let needs_resync = scheduler.mark_clean(sync_state);
                let claim = queue.build_claim(sequence, cx.now);
                let is_stored = claim.held_count > 0 || claim.permit_request.is_some();
                if mem::replace(&mut queue.claim_state.is_stored, is_stored) || is_stored {
                    let text =
                        description.as_ref().and_then(|description| description.text.clone());
                    updates.push(ClaimUpdate { key, text, claim, needs_resync });
                }
            });
        }
    }

    /// Applies the outcome of an update that was sent at `sent_at`, or a grant from a notification.
    pub fn apply_outcome(&mut self, key: Digest, outcome: Outcome, sent_at: Time) {
        if outcome == Outcome::Recorded || !self.entries.contains_key(&key) {
            return;
        }
        self.update_entry(key, |Entry { queue, .. }, cx, _| match outcome {
            Outcome::Recorded => {}
            Outcome::Granted(grant) => {
                cx.is_update_required =
                    queue.claim_state.accept_grant(grant, queue.waiters.has_rotation(), cx.now);
            }
            Outcome::Waiting { retry_in } => queue.handle_busy_reply(sent_at, retry_in, cx),
            Outcome::Yielded { retry_in } => queue.claim_state.schedule_retry(retry_in, cx.now),
            Outcome::Revoked => _ = queue.revoke_holders(cx),
            Outcome::InvalidValue => {
                queue.reject_waiters_enqueued_by(sent_at, RejectReason::InvalidValue, cx);
                queue.drop_holders(cx);
                queue.claim_state.start_backoff(cx.now);
                cx.is_update_required = false;
            }
        });
    }

    /// Sends an update for `key`, even an empty one, with a new permit request id. With
    /// `needs_resync`, a key that has permits becomes part of the resync.
    pub fn mark_dirty(&mut self, key: Digest, needs_resync: bool) {
        self.update_entry(key, |entry, cx, scheduler| {
            entry.queue.claim_state.is_stored = true;
            entry.mark_dirty(key, needs_resync, cx, scheduler);
        });
    }

    /// Sends an update again that the store may not have recorded. It goes first, so batches that
    /// keep failing repeat the same keys, and the others stay removable as unused.
    pub fn requeue_update(&mut self, update: &ClaimUpdate) {
        self.mark_dirty(update.key, update.needs_resync);
        self.scheduler.move_to_front(update.key);
    }

    /// Makes every key dirty. The resync consists of those that have permits.
    pub fn start_resync(&mut self) {
        self.update_all_entries(|key, entry, cx, scheduler| {
            entry.mark_dirty(key, true, cx, scheduler);
        });
    }

    /// Makes every key with a waiter dirty, and keeps its permit request id.
    pub fn resend_permit_requests(&mut self) {
        self.update_all_entries(|_, entry, cx, _| {
            cx.is_update_required = !entry.queue.waiters.is_empty();
        });
    }

    /// Whether every update of the resync has been taken.
    pub fn is_resync_sent(&self) -> bool {
        self.scheduler.resync_count == 0
    }

    /// Removes the dirty keys whose waiters left before any update was sent, as a batch would.
    pub fn remove_unused_keys(&mut self) {
        self.scheduler.dirty_keys.retain(|key| {
            let is_unused = self.entries.get(key).is_some_and(|entry| entry.queue.is_unused());
            if is_unused {
                self.entries.remove(key);
            }
            !is_unused
        });
        self.shrink_capacity();
    }

    pub fn drop_all_holders(&mut self) {
        self.update_all_entries(|_, entry, cx, _| _ = entry.queue.drop_holders(cx));
    }

    /// While the store is unavailable, only a holder in this process makes a key busy.
    pub fn set_store_unavailable(&mut self, is_unavailable: bool) {
        self.cx.is_store_unavailable = is_unavailable;
        if is_unavailable {
            self.update_all_entries(|_, entry, cx, _| entry.queue.handle_store_outage(cx));
        }
    }
}

impl<W> Entry<W> {
    fn mark_dirty(
        &mut self,
        key: Digest,
        needs_resync: bool,
        cx: &mut Context<W>,
        scheduler: &mut SyncScheduler,
    ) {
        self.queue.mark_dirty(cx);
        if needs_resync && self.queue.claim_state.has_permits() {
            scheduler.mark_for_resync(key, &mut self.sync_state);
        }
    }
}
