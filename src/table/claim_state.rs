//! This process's claim on one key: its permits, and its request to the store for more.
//!
//! A change that releases the key or affects the order is sent at once. A change that a flood of
//! requests could repeat without limit waits until [`MIN_RETRY_INTERVAL`] after the last update.

use std::{num::NonZeroU16, time::Duration};

use super::{holders::Holders, waiter::Waiter, waiters::Waiters};
use crate::{
    protocol::{
        Claim, EXCLUSIVE, Grant, MIN_RETRY_INTERVAL, PermitRequest, REUSE_WINDOW, TOKENS_PER_GRANT,
    },
    time::{Deadline, Time},
};

/// The longest interval between two updates of a busy key. It bounds the delay that a lost
/// notification causes.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long the store's "busy" is trusted. After that, a timeout is reported as `Unavailable`.
const BUSY_TTL: Duration = Duration::from_millis(1500);
/// An exclusive permit that has had this many holders since the last update is kept to the end of
/// its reuse window, even with no waiter. Otherwise a process's share of a hot key would depend on
/// whether its driver runs before its next request.
const HOT_HOLDER_COUNT: u8 = 8;

#[derive(Debug, Default)]
pub(super) struct ClaimState {
    /// At least the number of holders, and at most the store's count.
    permit_count: u32,
    reuse_window: Option<ReuseWindow>,
    /// `None` while idle. Boxed, since most held keys are idle.
    request: Option<Box<PendingRequest>>,
    /// The last time at which the key was known to be held.
    busy_at: Option<Time>,
    /// The store may have a claim of this process, which only an update can remove.
    pub is_stored: bool,
}

/// The waiters that may use a free permit of the last grant, with no round trip.
#[derive(Debug)]
struct ReuseWindow {
    limit: u32,
    enqueued_by: Time,
    next_token: i64,
    token_count: NonZeroU16,
    /// The exclusive holders since the key's last update. It saturates.
    holder_count: u8,
}

impl ReuseWindow {
    fn covers_request(&self, limit: u32, enqueued_at: Time) -> bool {
        limit == self.limit && enqueued_at <= self.enqueued_by
    }
}

/// A permit request that is not granted yet. It outlives its waiters and its ids.
#[derive(Debug, Default)]
struct PendingRequest {
    state: PermitRequestState,
    /// Grows by doubling and never shrinks, so that `n` waiters cost `log n` updates.
    requested_count: u32,
    has_other_limits: bool,
    /// When the store first reported the key as busy.
    busy_since: Option<Time>,
    /// Orders a round robin's request among other processes, so that the processes alternate.
    requested_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default)]
enum PermitRequestState {
    /// Every later grant for its id is ignored. The next update has a new id.
    #[default]
    Invalidated,
    /// The key is full locally, so no process can get it first, and the request is not sent before
    /// `until`. From then on it makes the waiters visible to `inspect`.
    Deferred { until: Time },
    /// The store has not replied yet.
    Sent(SentRequest),
    /// The store has queued it. It is sent again at `retry_at`, in case a notification was lost.
    Queued { sent: SentRequest, retry_at: Time },
    /// The stored value is not a lock, so nothing is sent before `until`.
    Backoff { until: Time },
}

#[derive(Clone, Copy, Debug)]
struct SentRequest {
    request: PermitRequest,
    sent_at: Time,
    /// The first waiter at that time.
    waiter_number: u64,
    enqueued_at: Time,
}

impl PendingRequest {
    fn get_sent(&self) -> Option<SentRequest> {
        match self.state {
            PermitRequestState::Sent(sent) | PermitRequestState::Queued { sent, .. } => Some(sent),
            _ => None,
        }
    }
}

impl ClaimState {
    /// Returns the token of a free permit, if the reuse window covers the request.
    pub fn take_permit(&mut self, holders: &Holders, limit: u32, enqueued_at: Time) -> Option<i64> {
        let window = self.reuse_window.as_mut()?;
        if !window.covers_request(limit, enqueued_at) || holders.get_count() >= self.permit_count {
            return None;
        }
        let token = window.next_token;
        if limit == EXCLUSIVE {
            window.holder_count = window.holder_count.saturating_add(1);
            match NonZeroU16::new(window.token_count.get() - 1) {
                Some(count) => (window.next_token, window.token_count) = (token + 1, count),
                None => self.reuse_window = None,
            }
        }
        Some(token)
    }

    /// Whether the last grant was for requests with `limit`.
    pub fn is_reusable_by(&self, limit: u32) -> bool {
        self.reuse_window.as_ref().is_some_and(|window| window.limit == limit)
    }

    /// Takes the permits of `grant`, unless its id is invalidated. Returns whether the store now
    /// blocks other processes until it gets an update.
    pub fn accept_grant(&mut self, grant: Grant, has_rotation: bool, now: Time) -> bool {
        let Some(pending) = &self.request else { return false };
        let Some(SentRequest { request, enqueued_at, .. }) =
            pending.get_sent().filter(|sent| sent.request.id == grant.id)
        else {
            return false;
        };
        self.permit_count = self.permit_count.saturating_add(grant.permit_count);
        self.reuse_window = NonZeroU16::new(TOKENS_PER_GRANT).map(|token_count| ReuseWindow {
            limit: request.limit,
            enqueued_by: if has_rotation {
                now + REUSE_WINDOW
            } else {
                enqueued_at + grant.reuse_window
            },
            next_token: grant.token,
            token_count,
            holder_count: 0,
        });
        let is_partial = grant.permit_count < request.permit_count;
        // A full grant in the first reply does not show that anyone had to wait.
        if is_partial || pending.busy_since.is_some() {
            self.busy_at = Some(now);
        }
        self.request = None;
        is_partial || request.has_other_limits
    }

    /// The store has queued the permit request.
    pub fn schedule_retry(&mut self, retry_in: Duration, now: Time) {
        if let Some(pending) = &mut self.request
            && let Some(sent) = pending.get_sent()
        {
            let retry_at = now + retry_in.min(MAX_RETRY_INTERVAL);
            pending.state = PermitRequestState::Queued { sent, retry_at };
        }
    }

    /// A holder of this process blocked a waiter until `now`.
    pub fn record_local_busy(&mut self, now: Time) {
        self.busy_at = Some(now);
    }

    /// The store replied "busy" to a batch that was sent at `sent_at`.
    pub fn record_store_busy(&mut self, sent_at: Time) {
        self.busy_at = Some(sent_at);
        if let Some(pending) = &mut self.request {
            pending.busy_since.get_or_insert(sent_at);
        }
    }

    /// Whether the store reported the key as busy twice, [`MIN_RETRY_INTERVAL`] apart, and recently.
    /// One report is not enough: a client's next request can arrive before the release of its last.
    pub fn is_known_busy(&self, now: Time) -> bool {
        let busy_since = self.request.as_ref().and_then(|pending| pending.busy_since);
        busy_since.is_some_and(|start| self.has_stayed_busy(start, now))
    }

    /// Whether a request that arrived at `enqueued_at` may be rejected as `Busy`.
    pub fn was_busy_for(&self, enqueued_at: Time, now: Time) -> bool {
        self.has_stayed_busy(enqueued_at, now)
            || self.busy_at >= Some(enqueued_at) && self.is_known_busy(now)
    }

    fn has_stayed_busy(&self, start: Time, now: Time) -> bool {
        self.busy_at.is_some_and(|time| time >= start + MIN_RETRY_INTERVAL && now < time + BUSY_TTL)
    }

    /// Ignores every later grant for the current id. The caller must make the key dirty.
    pub fn invalidate_request(&mut self) {
        if let Some(pending) = &mut self.request {
            pending.state = PermitRequestState::Invalidated;
        }
    }

    pub fn drop_permits(&mut self) {
        self.permit_count = 0;
    }

    /// Delays the key's next update by [`MIN_RETRY_INTERVAL`]. The store must have no claim for it.
    pub fn start_backoff(&mut self, now: Time) {
        let state = PermitRequestState::Backoff { until: now + MIN_RETRY_INTERVAL };
        self.request = Some(Box::new(PendingRequest { state, ..PendingRequest::default() }));
    }

    /// Starts or ends the `Deferred` state. `is_blocked`: the key is full locally and has a waiter.
    pub fn set_deferred(&mut self, is_blocked: bool, now: Time) {
        if !is_blocked {
            self.request
                .take_if(|pending| matches!(pending.state, PermitRequestState::Deferred { .. }));
        } else if self.request.is_none() {
            let state = PermitRequestState::Deferred { until: now + MIN_RETRY_INTERVAL };
            self.request = Some(Box::new(PendingRequest { state, ..PendingRequest::default() }));
        }
    }

    pub fn has_permits(&self) -> bool {
        self.permit_count > 0
    }

    /// When the key's next update is due.
    pub fn get_sync_deadline<W>(
        &self,
        holders: &Holders,
        waiters: &Waiters<W>,
        has_pending_rejections: bool,
    ) -> Deadline {
        if let Some(window) = &self.reuse_window
            && window.holder_count >= HOT_HOLDER_COUNT
            && waiters.get_newest().is_none_or(|waiter| {
                window.covers_request(waiter.options.limit, waiter.enqueued_at)
            })
        {
            return Deadline::At(window.enqueued_by);
        }
        if self.permit_count > holders.get_count() {
            return Deadline::Now;
        }
        let Some(pending) = &self.request else {
            return if waiters.is_empty() { Deadline::Never } else { Deadline::Now };
        };
        let (sent, retry_at) = match pending.state {
            PermitRequestState::Invalidated => return Deadline::Now,
            PermitRequestState::Backoff { until } | PermitRequestState::Deferred { until } => {
                return Deadline::At(until);
            }
            PermitRequestState::Sent(sent) => (sent, None),
            PermitRequestState::Queued { sent, retry_at } => (sent, Some(retry_at)),
        };
        let PermitRequest { limit, has_other_limits, .. } = sent.request;
        let has_other_limit = |waiter: &Waiter<W>| waiter.options.limit != limit;
        let has_uncovered_waiter = waiters.get_count() > pending.requested_count as usize
            || waiters.get_newest().is_some_and(has_other_limit);
        match retry_at {
            _ if has_uncovered_waiter && !has_other_limits && pending.requested_count < limit => {
                Deadline::Now
            }
            Some(time)
                if has_pending_rejections || waiters.get_first().is_none_or(has_other_limit) =>
            {
                Deadline::At(time.min(sent.sent_at + MIN_RETRY_INTERVAL))
            }
            _ => retry_at.map_or(Deadline::Never, Deadline::At),
        }
    }

    /// Returns the unused permits, and builds the claim for the batch with `sequence`.
    pub fn build_claim<W>(
        &mut self,
        holders: &Holders,
        waiters: &Waiters<W>,
        sequence: u64,
        now: Time,
    ) -> Claim {
        let (held_count, held_limit) = (holders.get_count(), holders.get_smallest_limit());
        self.permit_count = held_count;
        // The store will admit others under `held_limit`, which a smaller local limit would violate.
        self.reuse_window.take_if(|window| window.limit != held_limit);
        self.reuse_window.iter_mut().for_each(|window| window.holder_count = 0);
        self.request.take_if(|_| waiters.is_empty());
        let state = self.request.as_ref().map(|pending| pending.state);
        let is_deferred =
            matches!(state, Some(PermitRequestState::Deferred { until }) if now < until);
        let Some(first) = waiters.get_first().filter(|_| !is_deferred) else {
            return Claim { held_count, held_limit, permit_request: None };
        };
        // The next holder gets a new grant, so that the store knows how long it has held the key.
        self.reuse_window.take_if(|_| holders.is_full());

        let limit = first.options.limit;
        let same_limit = waiters.iter_waiters().take_while(|waiter| waiter.options.limit == limit);
        let waiter_count = same_limit.take(limit as usize).count() as u32;
        let pending = self.request.get_or_insert_default();
        if waiter_count > pending.requested_count {
            pending.requested_count = waiter_count.max(pending.requested_count.saturating_mul(2));
        }
        pending.has_other_limits |=
            waiter_count < limit && (waiter_count as usize) < waiters.get_count();
        let enqueued_at = match waiters.has_rotation() && !holders.is_full() {
            true => *pending.requested_at.get_or_insert(now),
            false => first.enqueued_at,
        };
        let is_unchanged = |sent: &SentRequest| {
            (sent.waiter_number, sent.enqueued_at) == (first.number, enqueued_at)
        };
        let previous = pending.get_sent().filter(is_unchanged);
        let request = PermitRequest {
            id: previous.map_or(sequence, |sent| sent.request.id),
            limit,
            permit_count: pending.requested_count.min(limit.saturating_sub(held_count)).max(1),
            has_other_limits: pending.has_other_limits,
            wait_duration: now.duration_since(enqueued_at),
        };
        let sent = SentRequest { request, sent_at: now, waiter_number: first.number, enqueued_at };
        pending.state = PermitRequestState::Sent(sent);
        Claim { held_count, held_limit, permit_request: Some(request) }
    }
}
