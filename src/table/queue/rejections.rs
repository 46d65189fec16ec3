//! When a queue rejects a waiter. `Busy` and `QueueFull` require that the key is known to be held.

use std::time::Duration;

use super::{Context, KeyQueue};
use crate::{
    table::{
        holders::RequestId,
        waiter::{RejectReason, Waiter, WaiterOptions},
        waiters::Waiters,
    },
    time::Time,
};

impl<W> KeyQueue<W> {
    /// For the locker's `max_waiters`: the newest waiter of the largest group gets `QueueFull`, once
    /// the key is known to be held.
    pub fn evict_waiter(&mut self, cx: &mut Context<W>) {
        let target = self.waiters.find_eviction_target(None);
        let Some(waiter) = target.and_then(|number| self.waiters.get_waiter_mut(number)) else {
            return;
        };
        waiter.options.max_waiters = 0;
        let Waiter { number, options, .. } = *waiter;
        if let Some(reason) = self.check_arrival(options, cx) {
            self.reject_waiter(number, reason, cx);
        }
    }

    /// Ends a request's `wait`. Returns whether it stays queued, because only the store can tell
    /// whether the key is busy.
    pub fn expire_request(&mut self, id: RequestId, cx: &mut Context<W>) -> bool {
        let is_blocked = self.is_blocked_locally();
        let Some(waiter) = self.waiters.get_waiter_mut(id.number) else { return false };
        waiter.options.is_timed_out = true;
        let is_busy = is_blocked
            || !cx.is_store_unavailable
                && self.claim_state.was_busy_for(waiter.enqueued_at, cx.now);
        if is_busy {
            self.reject_waiter(id.number, RejectReason::Busy, cx);
        } else {
            self.has_pending_rejections = true;
        }
        !is_busy
    }

    pub fn reject_waiters_enqueued_by(
        &mut self,
        time: Time,
        reason: RejectReason,
        cx: &mut Context<W>,
    ) {
        reject_waiters(
            &mut self.waiters,
            |waiter, _| (waiter.enqueued_at <= time).then_some(reason),
            cx,
        );
    }

    /// Rejects the waiters that `enqueue_request` rejects while the store is unavailable.
    pub fn handle_store_outage(&mut self, cx: &mut Context<W>) {
        let get_reason = |Waiter { options, .. }: &Waiter<W>, index| {
            let is_rejected = options.has_fallback || index >= options.max_waiters;
            is_rejected.then_some(RejectReason::StoreUnavailable)
        };
        reject_waiters(&mut self.waiters, get_reason, cx);
    }

    /// The store replied "busy" to a batch that was sent at `sent_at`.
    pub fn handle_busy_reply(&mut self, sent_at: Time, retry_in: Duration, cx: &mut Context<W>) {
        self.claim_state.schedule_retry(retry_in, cx.now);
        // In a grace period the store replies the same for free keys.
        if !cx.is_store_unavailable {
            self.claim_state.record_store_busy(sent_at);
            if self.has_pending_rejections {
                self.apply_pending_rejections(cx);
            }
        }
    }

    /// The rejection for a request at the back of the queue, if it is certain. If only the store
    /// can tell whether the key is busy, the rejection becomes pending.
    pub(super) fn check_arrival(
        &mut self,
        options: WaiterOptions,
        cx: &Context<W>,
    ) -> Option<RejectReason> {
        let index = self.waiters.get_count();
        let (reason, is_full) = (options.get_reject_reason(index)?, index >= options.max_waiters);
        let first = self.waiters.get_first().map_or(options, |first| first.options);
        if !self.holders.can_admit(first.limit) {
            Some(reason)
        } else if is_full && cx.is_store_unavailable {
            Some(RejectReason::StoreUnavailable)
        } else if is_full && self.claim_state.is_known_busy(cx.now) {
            Some(reason)
        } else {
            self.has_pending_rejections = true;
            None
        }
    }

    pub(super) fn reject_waiter(&mut self, number: u64, reason: RejectReason, cx: &mut Context<W>) {
        cx.decisions.extend(self.waiters.remove_waiter(number).map(|w| (w.sender, Err(reason))));
    }

    /// Rejects each waiter that is timed out or over `max_waiters`, if the key was busy for it.
    pub(super) fn apply_pending_rejections(&mut self, cx: &mut Context<W>) {
        let (is_blocked, now) = (self.is_blocked_locally(), cx.now);
        self.has_pending_rejections = false;
        let get_reason = |waiter: &Waiter<W>, index| {
            let reason = waiter.options.get_reject_reason(index)?;
            let is_busy = is_blocked || self.claim_state.was_busy_for(waiter.enqueued_at, now);
            self.has_pending_rejections |= !is_busy;
            is_busy.then_some(reason)
        };
        reject_waiters(&mut self.waiters, get_reason, cx);
    }
}

/// Rejects each waiter for which `get_reason`, given its index among those kept, returns a reason.
fn reject_waiters<W>(
    waiters: &mut Waiters<W>,
    mut get_reason: impl FnMut(&Waiter<W>, usize) -> Option<RejectReason>,
    cx: &mut Context<W>,
) {
    let mut rejections = Vec::new();
    for (index, waiter) in waiters.iter_waiters().enumerate() {
        let reason = get_reason(waiter, index - rejections.len());
        rejections.extend(reason.map(|reason| (waiter.number, reason)));
    }
    for (number, reason) in rejections {
        cx.decisions.extend(waiters.remove_waiter(number).map(|w| (w.sender, Err(reason))));
    }
}
