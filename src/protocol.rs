//! The messages between a process and its store.
//!
//! A store knows processes, not requests. For each key a process has one *claim*: the *permits*
//! that it uses, one for each holder, and at most one request for more. A process sends its changed
//! claims in *batches*. Its claims last as long as its *lease*, which each batch extends.
//!
//! A *session* is a run of batches under one unbroken lease. An *epoch* is a period in which the
//! store has lost no data. A new epoch starts with a *grace period*, in which nothing is granted
//! and each process *resyncs*: it sends all its claims again. It ends once every *member*, which is
//! a process that may hold a key, has resynced or has had one lease to do so.
#![cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only a store builds replies"))]

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use crate::{LockError, key_encoding::Digest};

/// The limit of a request that allows no other holder.
pub(crate) const EXCLUSIVE: u32 = 1;
/// The limit of a request that allows any number of holders.
pub(crate) const SHARED: u32 = u32::MAX;
/// Waiters that arrive up to this long after a grant may reuse its permits with no round trip.
pub(crate) const REUSE_WINDOW: Duration = Duration::from_millis(1);
/// The number of consecutive fencing tokens that one grant reserves.
pub(crate) const TOKENS_PER_GRANT: u16 = 1000;
/// The shortest interval between two updates that poll a busy key.
pub(crate) const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// The least time that a request gives the store to reply, even if its `wait` is shorter.
pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(2);
/// The time in which a process that can reach the store reconnects and responds to a notification.
/// A new process waits this long for the others.
pub(crate) const JOIN_TIMEOUT: Duration = Duration::from_millis(600);
/// The interval between the batches of a process that gets no notifications.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The first interval at which such a process polls a busy key.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Short enough to leave time for a second connection before `lease` expires.
pub(crate) fn get_batch_timeout(lease: Duration) -> Duration {
    (lease / 4).clamp(Duration::from_millis(100), STORE_TIMEOUT)
}

/// Identifies one locker to the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ProcessId(pub u64);

impl ProcessId {
    pub fn generate_random() -> Self {
        // Each half of a version 4 UUID has a few fixed bits, at different offsets.
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self(high ^ low)
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// What one lease covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaseScope {
    /// Any batch renews every key of the process.
    PerProcess,
    /// A batch renews only the keys in it, so each renewal is a resync.
    PerKey,
}

/// A key as a store names it.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoreKey {
    pub digest: Digest,
    /// Only for a store that names keys by their text.
    pub text: Option<Arc<String>>,
}

/// What a process holds and requests for one key. The default releases everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Claim {
    /// The number of permits in use.
    pub held_count: u32,
    /// The smallest limit among their holders.
    pub held_limit: u32,
    pub permit_request: Option<PermitRequest>,
}

/// A request for more permits, on behalf of the first waiters in the process's queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PermitRequest {
    /// Never reused for this key. A claim without this id cancels the request, granted or not.
    pub id: u64,
    pub limit: u32,
    pub permit_count: u32,
    /// Waiters with another limit are next, so no later process may be granted the key before
    /// this one has requested permits for them.
    pub has_other_limits: bool,
    /// How long the first waiter has waited. The store orders processes by this.
    pub wait_duration: Duration,
}

/// A key with the process's whole claim on it. Sending it twice is harmless.
#[derive(Clone, Debug)]
pub(crate) struct ClaimUpdate {
    pub key: Digest,
    /// As [`StoreKey::text`].
    pub text: Option<Arc<String>>,
    pub claim: Claim,
    /// The current resync cannot end until the store has recorded this update.
    pub needs_resync: bool,
}

/// The updates of one round trip, with what the store needs to detect its own data loss.
#[derive(Clone, Debug, Default)]
pub(crate) struct Batch {
    /// Counts up from 1. The store rejects a batch that is not newer than the last that it applied.
    pub sequence: u64,
    /// The sequence of the session's first batch. Older claims expire with their own lease.
    pub session: u64,
    /// The sequence of the last batch that got [`Reply::Applied`], or 0.
    pub acknowledged: u64,
    /// It was sent before the reply to batch `sequence - 1`, and fails unless that was applied.
    pub is_pipelined: bool,
    pub metadata: StoreMetadata,
    /// The store's clock, extrapolated from the last reply. The store cancels a step past its end.
    pub expected_clock: Option<Range<i64>>,
    pub status: MemberStatus,
    /// After [`Reply::NewEpoch`], the member list that the process last received. Otherwise empty.
    pub known_members: Vec<Member>,
    /// No key appears twice.
    pub updates: Vec<ClaimUpdate>,
}

/// What a batch reports about its process. `Joining` to `Resynced` make the process a member, and
/// acknowledge [`StoreMetadata::member_version`]. `arguments.lua` has the same order, and
/// `sync_batch.sql` the same names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum MemberStatus {
    #[default]
    Unchanged,
    /// It has no lease, so it holds nothing. The store may reply [`Reply::Joining`].
    Joining,
    /// It has been `Joining` for [`JOIN_TIMEOUT`].
    JoinTimedOut,
    /// It may hold keys that the store has not recorded in this epoch.
    Resyncing,
    Resynced,
    /// It will never hold a key again. The batch has no updates.
    Leaving,
}

/// A process that may hold keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub process: ProcessId,
    /// Zero for a process that has left, which overrides its entry in any other list.
    pub lease: Duration,
}

/// What each process remembers of the store, so that the store can recover it after data loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StoreMetadata {
    /// Grows whenever the store may have lost data. 0 in a new process.
    pub epoch: i64,
    pub last_token: i64,
    /// Read only by the Redis hash store, for the processes of an earlier release.
    pub longest_lease: Duration,
    /// The store's clock at the reply, in microseconds. 0 if unknown.
    pub clock: i64,
    /// Identifies the member list within the epoch. 0 if the process has received none in it.
    pub member_version: i64,
}

/// The store's reply to a [`Batch`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    Applied(AppliedBatch),
    /// The store may have lost data, and recorded nothing. The process resyncs in a new session.
    NewEpoch(StoreMetadata),
    /// The process is a member, but the others may not know that yet, so no update was recorded.
    Joining {
        metadata: StoreMetadata,
        members: Option<Vec<Member>>,
    },
    /// The session's lease has expired on the store's clock.
    Expired,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct AppliedBatch {
    pub metadata: StoreMetadata,
    /// One for each recorded update. A store that exhausts its work budget skips the last updates.
    pub outcomes: Vec<Outcome>,
    /// Keys that were force-released, for which the process must send an update.
    pub pending_revocations: Vec<Digest>,
    /// The rest of the grace period, or zero.
    pub grace_remaining: Duration,
    /// The store is removing the claims of an expired process, a few with each batch.
    pub is_sweeping: bool,
    /// The member list, if its version differs from the batch's.
    pub members: Option<Vec<Member>>,
    /// Set by a store that cannot notify the process.
    pub max_sync_interval: Option<Duration>,
}

impl AppliedBatch {
    /// No notification will arrive, so a waiter polls: at first often, since most locks are held briefly.
    pub fn enable_polling(&mut self, batch: &Batch) {
        self.max_sync_interval = Some(POLL_INTERVAL);
        for (update, outcome) in batch.updates.iter().zip(&mut self.outcomes) {
            if let (Outcome::Waiting { retry_in }, Some(request)) =
                (outcome, update.claim.permit_request)
            {
                let interval =
                    (request.wait_duration / 4).clamp(MIN_POLL_INTERVAL, MIN_RETRY_INTERVAL);
                *retry_in = interval.min(*retry_in);
            }
        }
    }
}

/// The store's result for one [`ClaimUpdate`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The claim is stored, and has no permit request.
    Recorded,
    Granted(Grant),
    /// Others hold the key. Unless a notification arrives, it is not free before `retry_in`.
    Waiting {
        retry_in: Duration,
    },
    /// The request must be sent again after `retry_in`, which does not show that the key is busy:
    /// it was released so that others can take it, or its grant could not be confirmed.
    Yielded {
        retry_in: Duration,
    },
    /// The process has lost its permits.
    Revoked,
    /// The stored value of the key is not a lock.
    InvalidValue,
}

/// Permits for a [`PermitRequest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    /// The [`PermitRequest::id`] that is granted.
    pub id: u64,
    pub permit_count: u32,
    /// The first of [`TOKENS_PER_GRANT`] fencing tokens.
    pub token: i64,
    /// Waiters that arrived up to this long after the first may use the permits, one after another.
    pub reuse_window: Duration,
}

/// A message between batches. It may be lost or late, so only latency depends on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Notification {
    Granted(Digest, Grant),
    /// A grant that counts only once a reply repeats it, so the process should send the key again.
    UpdateRequired(Digest),
    /// The process should send a batch: a key was force-released, the members or the grace period
    /// have changed, or the connection has closed.
    SyncRequired,
}

/// A read of the claims on one key.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoreQuery {
    pub key: StoreKey,
    /// Also force-release the key.
    pub should_revoke: bool,
}

/// One process's stored claim, as [`StoreQuery`] returns it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ClaimInfo {
    /// `None` for a holder that is not a locker.
    pub process: Option<ProcessId>,
    pub instance_name: Option<String>,
    pub holder_count: u32,
    pub held_for: Duration,
    pub waiting_for: Option<Duration>,
}

/// What a driver awaits from its store, one at a time.
#[derive(Clone, Debug)]
pub(crate) enum StoreRequest {
    Connect,
    Sync(Arc<Batch>),
    Query(StoreQuery),
}

/// What a driver receives: the result of its [`StoreRequest`], or a notification.
#[derive(Clone, Debug)]
pub(crate) enum StoreEvent {
    Connected,
    Reply(Reply),
    Claims(Vec<ClaimInfo>),
    /// The request may or may not have run.
    Failed(LockError),
    Notification(Notification),
}
