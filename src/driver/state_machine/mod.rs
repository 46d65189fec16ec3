//! Decides what one partition sends to the store, and when: one request at a time, with timeouts
//! and backoff. Changes that happen meanwhile go in the next batch, which `pipeline` may send early.

mod commands;
mod pipeline;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub(super) use self::commands::ReplySender;
pub(crate) use self::{commands::Command, pipeline::PipelineTrigger};
use self::{commands::send_reply, pipeline::Pipeline};
use super::session::Session;
use crate::{
    LockError,
    key_encoding::Digest,
    protocol::{
        Batch, ClaimInfo, MemberStatus, Notification, ProcessId, Reply, StoreEvent, StoreQuery,
        StoreRequest,
    },
    shared_table::PendingDecisions,
    telemetry,
    time::{Deadline, Time},
};

/// Jitter can double it. A process reconnects this soon after the store returns.
const MAX_BACKOFF: Duration = Duration::from_millis(100);

enum RequestState {
    /// The store may have no connection.
    Disconnected,
    Idle,
    /// One query follows each acknowledged batch, so that queries cannot delay a renewal.
    QueryDue,
    InFlight {
        operation: Operation,
        sent_at: Time,
        timeout: Deadline,
    },
}

enum Operation {
    Connect,
    Sync(Arc<Batch>),
    Query(ReplySender<Vec<ClaimInfo>>),
}

pub(crate) struct Driver {
    pub session: Session,
    process: ProcessId,
    state: RequestState,
    pipeline: Pipeline,
    /// Each with the sequence of the first batch that can confirm it.
    pending_releases: HashMap<Digest, Vec<(u64, ReplySender<()>)>>,
    pending_queries: VecDeque<(StoreQuery, ReplySender<Vec<ClaimInfo>>)>,
    pending_drains: Vec<ReplySender<()>>,
    /// The delays between attempts and the time of the next, since the last batch failed.
    backoff: Option<(ExponentialBackoff, Time)>,
    is_closed: bool,
}

impl Driver {
    pub fn new(session: Session, process: ProcessId) -> Self {
        Self {
            session,
            process,
            state: RequestState::Disconnected,
            pipeline: Pipeline::default(),
            pending_releases: HashMap::new(),
            pending_queries: VecDeque::new(),
            pending_drains: Vec::new(),
            backoff: None,
            is_closed: false,
        }
    }

    /// The request to send now, if one is due. While it is in flight, call only
    /// [`handle_event`](Self::handle_event) with its result, [`handle_timeout`](Self::handle_timeout)
    /// or [`take_pipelined_batch`](Self::take_pipelined_batch).
    pub fn take_request(&mut self, now: Time) -> Option<StoreRequest> {
        self.session.check_lease(now);
        let round_trip = *self.session.get_partition().round_trip.lock();
        let request_timeout = self.session.lease.get_request_timeout(round_trip);
        let (mut sent_at, mut timeout) = (now, Deadline::At(now + request_timeout));
        let pipelined = self.resume_pipeline(now);
        let (operation, request) = match self.state {
            RequestState::InFlight { .. } => return None,
            _ if let Some((batch, time)) = pipelined => {
                (sent_at, timeout) = (time, Deadline::At(time + request_timeout));
                (Operation::Sync(batch.clone()), StoreRequest::Sync(batch))
            }
            RequestState::QueryDue => {
                self.state = RequestState::Idle;
                match self.pending_queries.pop_front().filter(|(_, sender)| !sender.is_closed()) {
                    Some((query, sender)) => (Operation::Query(sender), StoreRequest::Query(query)),
                    None => return self.take_request(now),
                }
            }
            _ if !self.get_sync_deadline().is_due(now) => return None,
            RequestState::Disconnected => {
                // With no lease to protect, only the store's own timeout limits a slow connection.
                if self.session.lease.get_expiry().is_none() {
                    timeout = Deadline::Never;
                }
                (Operation::Connect, StoreRequest::Connect)
            }
            RequestState::Idle => {
                if !self.pending_drains.is_empty() && !self.session.has_keys() {
                    self.session.membership.start_leaving();
                }
                let batch = Arc::new(self.session.build_batch(now));
                (Operation::Sync(batch.clone()), StoreRequest::Sync(batch))
            }
        };
        self.state = RequestState::InFlight { operation, sent_at, timeout };
        Some(request)
    }

    /// Returns decisions that the caller sends by dropping them.
    pub fn handle_event(&mut self, event: StoreEvent, now: Time) -> Option<PendingDecisions> {
        match (event, self.take_operation()) {
            (StoreEvent::Notification(notification), None) => {
                if let (Notification::SyncRequired, RequestState::Idle) =
                    (&notification, &self.state)
                {
                    self.state = RequestState::Disconnected;
                }
                self.session.handle_notification(notification, now);
            }
            (StoreEvent::Connected, Some((Operation::Connect, _))) => {
                self.pipeline.forget_round_trips()
            }
            (StoreEvent::Reply(reply), Some((Operation::Sync(batch), sent_at))) => {
                return self.handle_reply(&batch, sent_at, &reply, now);
            }
            (StoreEvent::Claims(claims), Some((Operation::Query(sender), _))) => {
                send_reply(sender, Ok(claims));
            }
            (StoreEvent::Failed(error), Some(operation)) => {
                self.fail_request(operation, error, now)
            }
            (event, _) => unreachable!("{event:?} is not a result of the request in flight"),
        }
        None
    }

    /// Call this at [`get_next_deadline`](Self::get_next_deadline). Returns whether the request in
    /// flight has timed out, in which case the caller must cancel it.
    pub fn handle_timeout(&mut self, now: Time) -> bool {
        let is_due = self.get_next_deadline().is_due(now);
        self.session.check_lease(now);
        let Some(operation) = is_due.then(|| self.take_operation()).flatten() else { return false };
        // Unlike a closed connection, a timeout marks the store as unavailable at once.
        self.session.set_store_error(Some(LockError::store_timeout()), now);
        self.fail_request(operation, LockError::store_timeout(), now);
        true
    }

    /// The driver or its store has panicked, perhaps in the middle of a change. No claim can be
    /// trusted after that, so every lock is lost and a new session starts.
    pub fn handle_panic(&mut self, now: Time) {
        telemetry::defer_log(|| {
            tracing::error!("the lock driver panicked and restarts; every held lock is lost");
        });
        self.session.end_session(now);
        let operation = self.take_operation().unwrap_or((Operation::Connect, now));
        self.fail_request(operation, LockError::unavailable("the driver panicked"), now);
    }

    /// The earliest of the lease's expiry, the timeout of the request in flight and the next batch.
    pub fn get_next_deadline(&self) -> Deadline {
        let deadline = match self.state {
            RequestState::InFlight { timeout, .. } => timeout,
            _ if !self.pipeline.is_empty() => Deadline::Now,
            _ => self.get_sync_deadline(),
        };
        deadline.min(self.session.lease.get_expiry().map_or(Deadline::Never, Deadline::At))
    }

    /// Whether the locker was dropped, and its last releases are recorded or its lease has expired.
    pub fn is_finished(&self) -> bool {
        self.is_closed && (!self.is_member() || self.pending_drains.is_empty())
    }

    /// Whether the store would wait for this process after data loss.
    fn is_member(&self) -> bool {
        self.session.lease.get_expiry().is_some()
            || self.session.membership.get_join_deadline().is_some()
    }

    fn get_sync_deadline(&self) -> Deadline {
        let is_awaited = !self.pending_queries.is_empty() || !self.pending_drains.is_empty();
        let deadline = if is_awaited { Deadline::Now } else { self.session.get_sync_deadline() };
        let deadline = self.session.membership.get_join_deadline().unwrap_or(deadline);
        self.backoff
            .as_ref()
            .map_or(deadline, |&(_, retry_at)| deadline.max(Deadline::At(retry_at)))
    }

    /// The request in flight, and when it was sent.
    fn take_operation(&mut self) -> Option<(Operation, Time)> {
        match std::mem::replace(&mut self.state, RequestState::Idle) {
            RequestState::InFlight { operation, sent_at, .. } => return Some((operation, sent_at)),
            state => self.state = state,
        }
        None
    }

    fn handle_reply(
        &mut self,
        batch: &Batch,
        sent_at: Time,
        reply: &Reply,
        now: Time,
    ) -> Option<PendingDecisions> {
        let round_trip = now.duration_since(sent_at);
        telemetry::record_store_request(true, round_trip);
        *self.session.get_partition().round_trip.lock() = round_trip;
        self.pipeline.record_round_trip(round_trip);
        let result = self.session.handle_reply(batch, sent_at, reply, now);
        if !self.pending_releases.is_empty() {
            self.confirm_releases(batch, reply);
        }
        let decisions = result.map_err(|error| self.start_backoff(error, now)).ok()?;
        self.backoff = None;
        // A pipelined batch may be older than the command.
        if matches!(reply, Reply::Applied(_)) && !batch.is_pipelined {
            if !self.pending_queries.is_empty() {
                self.state = RequestState::QueryDue;
            }
            if !self.pending_drains.is_empty()
                && !self.session.has_pending_updates()
                && (batch.status == MemberStatus::Leaving || self.session.has_keys())
            {
                self.pending_drains.drain(..).for_each(|sender| send_reply(sender, Ok(())));
            }
        }
        decisions
    }

    fn fail_request(
        &mut self,
        (operation, sent_at): (Operation, Time),
        error: LockError,
        now: Time,
    ) {
        telemetry::record_store_request(false, now.duration_since(sent_at));
        self.state = RequestState::Disconnected;
        // Only a batch clears `store_error`, so one follows a failed query too.
        self.session.request_sync();
        match operation {
            Operation::Connect => {}
            Operation::Sync(batch) => self.session.handle_failure(&batch, now),
            Operation::Query(sender) => return send_reply(sender, Err(error)),
        }
        self.start_backoff(error, now);
    }

    fn start_backoff(&mut self, error: LockError, now: Time) {
        let cause = error.clone();
        telemetry::defer_log(move || {
            tracing::debug!(error = %cause, "a request to the lock store failed");
        });
        self.pending_queries
            .drain(..)
            .for_each(|(_, sender)| send_reply(sender, Err(error.clone())));
        self.pending_drains.drain(..).for_each(|sender| send_reply(sender, Err(error.clone())));
        self.pending_releases
            .retain(|_, senders| senders.iter().any(|(_, sender)| !sender.is_closed()));
        self.session.remove_unused_keys(now);
        // While a dropped locker has keys to release, it must also leave: the batch that releases
        // them can make it a member that a grace period waits for.
        let has_releases = self.session.lease.get_expiry().is_some() && self.session.has_keys();
        if self.is_closed && (has_releases || self.backoff.is_none()) {
            self.handle_command(Command::Close, now);
        }
        // One failure is not an outage: the next connection usually succeeds at once.
        if self.backoff.is_some() {
            self.session.set_store_error(Some(error), now);
        }
        // The longest delay must still allow many attempts in one lease.
        let max_delay = (self.session.lease.duration / 40).min(MAX_BACKOFF);
        let (delays, retry_at) = self.backoff.get_or_insert_with(|| {
            let delays = ExponentialBuilder::new()
                .with_min_delay(max_delay.min(Duration::from_millis(5)))
                .with_max_delay(max_delay)
                .with_jitter()
                .with_jitter_seed(self.process.0);
            (delays.without_max_times().build(), now)
        });
        *retry_at = now + delays.next().unwrap_or(max_delay);
    }
}

/// Nothing renews the lease after this, so every lock is lost.
impl Drop for Driver {
    fn drop(&mut self) {
        self.session.end_session(Time::ZERO);
    }
}
