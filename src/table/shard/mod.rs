//! The queues of many keys, and the operations of requests on them.

mod lengths;
mod updates;

use std::{
    collections::{BTreeSet, HashMap, hash_map},
    mem,
    sync::Arc,
};

use foldhash::fast::RandomState;

use super::{
    holders::RequestId,
    queue::{Context, KeyQueue, QueueStats},
    scheduler::{SyncScheduler, SyncState},
    waiter::{Decision, RejectReason, WaiterOptions},
};
use crate::{
    key_encoding::Digest,
    time::{Deadline, Time},
};

/// The number of keys for which an empty shard keeps its allocation.
const MIN_CAPACITY: usize = 256;

/// What is known of a key besides its digest.
#[derive(Clone, Debug, Default)]
pub(crate) struct KeyDescription {
    /// Of the layer or the direct lock, for `list_locks`.
    pub name: Option<Arc<str>>,
    pub label: Option<String>,
    /// As `StoreKey::text`.
    pub text: Option<Arc<String>>,
}

pub(crate) struct TableKey {
    pub digest: Digest,
    pub description: Option<Arc<KeyDescription>>,
}

/// What the caller must do after a change, once it has unlocked the shard.
#[derive(Debug)]
pub(crate) struct Effects<W> {
    /// Holders must be notified before `decisions` are sent.
    pub has_lost_holder: bool,
    pub decisions: Vec<(W, Decision)>,
    /// [`Shard::get_sync_deadline`] has moved earlier.
    pub is_sync_deadline_earlier: bool,
}

/// A key has an entry only while it has a holder, a waiter, or a claim in the store.
#[derive(Debug)]
pub(crate) struct Shard<W> {
    entries: HashMap<Digest, Box<Entry<W>>, RandomState>,
    scheduler: SyncScheduler,
    /// See `lengths`.
    queue_lengths: BTreeSet<(u32, Digest)>,
    cx: Context<W>,
    last_request_number: u64,
    is_shut_down: bool,
}

#[derive(Debug)]
struct Entry<W> {
    queue: KeyQueue<W>,
    description: Option<Arc<KeyDescription>>,
    sync_state: SyncState,
}

// The documented memory for each held key depends on this.
const _: () = assert!(size_of::<Entry<()>>() <= 120);

impl<W> Shard<W> {
    /// Without a store, tokens count up from `last_token`.
    pub fn new(has_store: bool, last_token: i64) -> Self {
        let cx = Context {
            now: Time::ZERO,
            has_store,
            is_store_unavailable: false,
            last_token,
            decisions: Vec::new(),
            has_lost_holder: false,
            revoked_numbers: BTreeSet::new(),
            is_update_required: false,
        };
        let (entries, scheduler, queue_lengths) = Default::default();
        Self { entries, scheduler, queue_lengths, cx, last_request_number: 0, is_shut_down: false }
    }

    /// Sets the time. It never moves back, so `enqueued_at` grows along a queue.
    pub fn advance_clock(&mut self, now: Time) {
        self.cx.now = self.cx.now.max(now);
    }

    pub fn take_effects(&mut self) -> Effects<W> {
        Effects {
            has_lost_holder: mem::take(&mut self.cx.has_lost_holder),
            decisions: mem::take(&mut self.cx.decisions),
            is_sync_deadline_earlier: mem::take(&mut self.scheduler.is_deadline_earlier),
        }
    }

    /// Adds a request. If it must wait, the result of `create_sender` is returned with its decision
    /// in later [`Effects`].
    pub fn enqueue_request(
        &mut self,
        key: TableKey,
        options: WaiterOptions,
        create_sender: impl FnOnce() -> W,
    ) -> (RequestId, Option<Decision>) {
        self.last_request_number += 1;
        let id = RequestId { limit: options.limit, number: self.last_request_number };
        if self.is_shut_down {
            return (id, Some(Err(RejectReason::ShuttingDown)));
        }
        let decision = self.update_entry(key.digest, |entry, cx, _| {
            entry.description = key.description.or_else(|| entry.description.take());
            entry.queue.enqueue_request(id, options, create_sender, cx)
        });
        (id, decision)
    }

    /// Removes a holder or a waiter. Returns false if it was rejected or has lost its lock.
    pub fn remove_request(&mut self, key: Digest, id: RequestId) -> bool {
        self.update_entry(key, |entry, cx, _| entry.queue.remove_request(id, cx))
    }

    /// See [`KeyQueue::expire_request`].
    pub fn expire_request(&mut self, key: Digest, id: RequestId) -> bool {
        self.update_entry(key, |entry, cx, _| entry.queue.expire_request(id, cx))
    }

    /// Returns whether `key` had a holder.
    pub fn revoke_holders(&mut self, key: Digest) -> bool {
        self.update_entry(key, |entry, cx, _| entry.queue.revoke_holders(cx))
    }

    pub fn revoke_holder(&mut self, key: Digest, id: RequestId) {
        self.update_entry(key, |entry, cx, _| entry.queue.revoke_holder(id, cx));
    }

    /// Whether `id` has lost its lock on purpose, not by lease expiry.
    pub fn is_revoked(&self, id: RequestId) -> bool {
        self.cx.revoked_numbers.contains(&id.number)
    }

    /// Rejects every waiter and every later request with `ShuttingDown`.
    pub fn reject_new_requests(&mut self) {
        self.is_shut_down = true;
        self.update_all_entries(|_, Entry { queue, .. }, cx, _| {
            if !queue.waiters.is_empty() {
                queue.reject_waiters_enqueued_by(cx.now, RejectReason::ShuttingDown, cx);
                queue.mark_dirty(cx);
            }
        });
    }

    pub fn is_holder(&self, key: Digest, id: RequestId) -> bool {
        self.entries.get(&key).is_some_and(|entry| entry.queue.holders.contains(id))
    }

    pub fn get_stats(&self, key: Digest) -> QueueStats {
        self.entries.get(&key).map(|entry| entry.queue.get_stats()).unwrap_or_default()
    }

    pub fn get_description(&self, key: Digest) -> Option<Arc<KeyDescription>> {
        self.entries.get(&key)?.description.clone()
    }

    pub fn iter_stats(&self) -> impl Iterator<Item = (Digest, QueueStats)> {
        self.entries.iter().map(|(&key, entry)| (key, entry.queue.get_stats()))
    }

    pub fn has_holders(&self) -> bool {
        self.entries.values().any(|entry| entry.queue.holders.get_count() > 0)
    }

    pub fn get_key_count(&self) -> usize {
        self.entries.len()
    }

    /// The number of keys for which memory is allocated, in the map or in the dirty queue.
    pub fn get_capacity(&self) -> usize {
        self.entries.capacity().max(self.scheduler.dirty_keys.capacity())
    }

    pub fn is_shut_down(&self) -> bool {
        self.is_shut_down
    }

    /// The only way to change an entry. Afterwards its waiters are processed, its next update is
    /// scheduled, and it is removed if it is unused.
    fn update_entry<T>(
        &mut self,
        key: Digest,
        change: impl FnOnce(&mut Entry<W>, &mut Context<W>, &mut SyncScheduler) -> T,
    ) -> T {
        let mut occupied = match self.entries.entry(key) {
            hash_map::Entry::Occupied(occupied) => occupied,
            hash_map::Entry::Vacant(vacant) => {
                let queue = KeyQueue::new(self.cx.now);
                let entry = Entry { queue, description: None, sync_state: SyncState::Clean };
                vacant.insert_entry(Box::new(entry))
            }
        };
        let entry = &mut **occupied.get_mut();
        let result = change(entry, &mut self.cx, &mut self.scheduler);
        entry.queue.process_waiters(&mut self.cx);
        lengths::update_index(&mut self.queue_lengths, key, &mut entry.queue);
        let is_update_required = mem::take(&mut self.cx.is_update_required);
        if self.cx.has_store {
            let deadline =
                if is_update_required { Deadline::Now } else { entry.queue.get_sync_deadline() };
            self.scheduler.reschedule_key(key, &mut entry.sync_state, deadline);
        }
        if entry.queue.is_unused() && entry.sync_state == SyncState::Clean {
            occupied.remove();
            self.shrink_capacity();
        }
        result
    }

    fn update_all_entries(
        &mut self,
        mut change: impl FnMut(Digest, &mut Entry<W>, &mut Context<W>, &mut SyncScheduler),
    ) {
        for key in self.entries.keys().copied().collect::<Vec<_>>() {
            self.update_entry(key, |entry, cx, scheduler| change(key, entry, cx, scheduler));
        }
    }

    fn shrink_capacity(&mut self) {
        let capacity = MIN_CAPACITY.max(2 * self.entries.len());
        if self.get_capacity() > 4 * capacity {
            self.entries.shrink_to(capacity);
            self.scheduler.dirty_keys.shrink_to(capacity);
        }
    }
}
