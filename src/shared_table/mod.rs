//! The table as threads share it: shards behind mutexes, the clock, lease deadlines and wake-ups.

pub(crate) mod clock;
mod decisions;
mod signal;
mod tick;
mod wakeups;

use std::{
    array,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use self::clock::Clock;
pub(crate) use self::{
    decisions::{DecisionSender, PendingDecisions, SendDecision, send_decision},
    signal::Signal,
    tick::{TICK_INTERVAL, Tick, TickFuture, wait_for_tick},
    wakeups::{Wakeup, WakeupQueue},
};
use crate::{
    LockError,
    boot_time::read_boot_time,
    key_encoding::Digest,
    table,
    time::{Deadline, Time},
};

/// Equal to the most partitions that a store has, so each shard belongs to one partition. Part of
/// the stored format, as is [`get_shard_index`].
pub(crate) const SHARD_COUNT: usize = 16;

/// The number of updates from which a batch's fixed cost in the store is small.
const BACKLOG_SIZE: usize = 128;

pub(crate) type Shard = table::Shard<DecisionSender>;

pub(crate) fn get_shard_index(key: Digest) -> usize {
    usize::from(key.0[0]) % SHARD_COUNT
}

pub(crate) struct SharedTable {
    pub shards: [SharedShard; SHARD_COUNT],
    /// Empty in memory.
    pub partitions: Box<[Partition]>,
    /// Notified on every change after `shutdown`.
    pub shutdown_progress: Signal,
    pub clock: Clock,
    send_decision: SendDecision,
    /// The number of live [`SyncPause`] values.
    pause_count: AtomicU64,
}

/// While it lives, no driver is woken, so the changes of one caller go into one batch.
pub(crate) struct SyncPause<'a>(&'a SharedTable);

impl Drop for SyncPause<'_> {
    fn drop(&mut self) {
        self.0.pause_count.fetch_sub(1, SeqCst);
        self.0.partitions.iter().for_each(|partition| partition.sync_signal.notify_one());
    }
}

/// A shard, and the values that are read without its mutex. Aligned against false sharing.
#[repr(align(128))]
pub(crate) struct SharedShard {
    pub shard: Mutex<Shard>,
    sync_deadline: AtomicU64,
    /// Whether its dirty keys suggest a partition with [`BACKLOG_SIZE`] or more.
    pub has_backlog: AtomicBool,
    /// Counts the changes in which a holder lost its lock. Losses are rare, so all holders share
    /// one counter and one signal, and need no memory of their own for it.
    pub loss_count: AtomicU64,
    pub loss_signal: Signal,
}

/// The shards under one lease and one connection, as requests and their driver share them.
#[derive(Default)]
pub(crate) struct Partition {
    lease_deadline: AtomicU64,
    /// Of the last batch that got a reply.
    pub round_trip: Mutex<Duration>,
    /// Notified when a shard's `sync_deadline` moves earlier.
    pub sync_signal: Notify,
    /// Notified when a shard's `has_backlog` becomes true.
    pub backlog_signal: Notify,
    /// Why the store grants nothing, while that is so.
    pub store_error: Mutex<Option<LockError>>,
}

impl SharedShard {
    pub fn get_sync_deadline(&self) -> Deadline {
        Deadline::from_bits(self.sync_deadline.load(SeqCst))
    }
}

impl Partition {
    /// When every lock in this partition is lost: `Deadline::Now` while there is no lease.
    pub fn get_lease_deadline(&self) -> Deadline {
        Deadline::from_bits(self.lease_deadline.load(SeqCst))
    }

    pub fn set_lease_deadline(&self, deadline: Deadline) {
        self.lease_deadline.store(deadline.to_bits(), SeqCst);
    }
}

impl SharedTable {
    /// A `partition_count` of 0 is a table without a store.
    pub fn new(partition_count: usize, send_decision: SendDecision) -> Self {
        let has_store = partition_count > 0;
        // In memory, tokens start at the Unix time in microseconds, so they grow across a restart.
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let create_shard = |_| SharedShard {
            shard: Mutex::new(Shard::new(has_store, if has_store { 0 } else { unix_time })),
            sync_deadline: AtomicU64::new(Deadline::Never.to_bits()),
            has_backlog: AtomicBool::new(false),
            loss_count: AtomicU64::new(0),
            loss_signal: Signal::default(),
        };
        Self {
            shards: array::from_fn(create_shard),
            partitions: (0..partition_count).map(|_| Partition::default()).collect(),
            shutdown_progress: Signal::default(),
            clock: if has_store { Clock::from_source(read_boot_time) } else { Clock::from_tokio() },
            send_decision,
            pause_count: AtomicU64::new(0),
        }
    }

    pub fn read_clock(&self) -> Time {
        self.clock.read_time()
    }

    /// Wakes the holders whose lease has expired, which then read the loss from the clock.
    pub fn signal_expired_leases(&self) {
        let now = self.read_clock();
        for (shared, partition) in self.shards.iter().zip(self.partitions.iter().cycle()) {
            if partition.get_lease_deadline().is_due(now) {
                shared.loss_signal.notify_waiters();
            }
        }
    }

    pub fn get_shard(&self, key: Digest) -> &SharedShard {
        &self.shards[get_shard_index(key)]
    }

    /// `None` in memory.
    pub fn get_partition_index(&self, key: Digest) -> Option<usize> {
        get_shard_index(key).checked_rem(self.partitions.len())
    }

    pub fn get_partition(&self, key: Digest) -> Option<&Partition> {
        self.get_partition_index(key).map(|index| &self.partitions[index])
    }

    /// Changes the shard of `key`, and wakes the waiters that this admits or rejects.
    pub fn update_key<T>(&self, key: Digest, now: Time, change: impl FnOnce(&mut Shard) -> T) -> T {
        self.update_shard(get_shard_index(key), now, change).0
    }

    /// The only way to change a shard. Wakers run application code, so they run after the unlock.
    pub fn update_shard<T>(
        &self,
        index: usize,
        now: Time,
        change: impl FnOnce(&mut Shard) -> T,
    ) -> (T, PendingDecisions) {
        let shared = &self.shards[index];
        let mut shard = shared.shard.lock();
        shard.advance_clock(now);
        let result = change(&mut shard);
        let (effects, is_shut_down) = (shard.take_effects(), shard.is_shut_down());
        if effects.has_lost_holder {
            shared.loss_count.fetch_add(1, SeqCst);
        }
        if shared.get_sync_deadline() != shard.get_sync_deadline() {
            shared.sync_deadline.store(shard.get_sync_deadline().to_bits(), SeqCst);
        }
        let has_backlog =
            shard.get_dirty_count() * SHARD_COUNT > BACKLOG_SIZE * self.partitions.len();
        let is_backlog_new = has_backlog != shared.has_backlog.load(SeqCst)
            && !shared.has_backlog.swap(has_backlog, SeqCst);
        drop(shard);

        if effects.has_lost_holder {
            shared.loss_signal.notify_waiters();
        }
        if effects.is_sync_deadline_earlier && self.pause_count.load(SeqCst) == 0 {
            self.partitions[index % self.partitions.len()].sync_signal.notify_one();
        }
        if is_backlog_new {
            self.partitions[index % self.partitions.len()].backlog_signal.notify_one();
        }
        if is_shut_down {
            self.shutdown_progress.notify_waiters();
        }
        (result, PendingDecisions::new(effects.decisions, self.send_decision))
    }

    pub fn pause_sync_signals(&self) -> SyncPause<'_> {
        self.pause_count.fetch_add(1, SeqCst);
        SyncPause(self)
    }

    pub fn get_key_count(&self) -> usize {
        self.shards.iter().map(|shared| shared.shard.lock().get_key_count()).sum()
    }

    /// The error for a request on `key` that got no decision from the store.
    pub fn get_unavailable_error(&self, key: Digest) -> LockError {
        match self.get_partition(key).and_then(|partition| partition.store_error.lock().clone()) {
            Some(error @ LockError::Unavailable { .. }) => error,
            Some(other) => LockError::unavailable(other),
            None => LockError::store_timeout(),
        }
    }
}
