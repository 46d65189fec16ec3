//! Sends the table's decisions to their waiters.

use std::time::Duration;

use tokio::{sync::oneshot, time::interval};

use super::Wakeup;
use crate::{protocol::MIN_RETRY_INTERVAL, table::Decision};

/// Up to this many rejections are sent at once, since they delay no other request noticeably.
const MAX_REJECTION_BURST: usize = 8;
const STEP_INTERVAL: Duration = Duration::from_millis(1);
/// The last step comes before the next reply for a flooded key.
const STEP_COUNT: usize = (MIN_RETRY_INTERVAL.as_millis() / STEP_INTERVAL.as_millis()) as usize;

pub(crate) type DecisionSender = oneshot::Sender<Decision>;
pub(crate) type SendDecision = fn(DecisionSender, Decision);

pub(crate) fn send_decision(sender: DecisionSender, decision: Decision) {
    Wakeup::Decision(sender, decision).submit_wakeup();
}

/// Decisions that are not sent yet. Dropping this sends them.
pub(crate) struct PendingDecisions {
    decisions: Vec<(DecisionSender, Decision)>,
    send_decision: SendDecision,
}

impl PendingDecisions {
    pub fn new(decisions: Vec<(DecisionSender, Decision)>, send_decision: SendDecision) -> Self {
        Self { decisions, send_decision }
    }

    pub fn merge(mut self, mut other: Self) -> Self {
        self.decisions.append(&mut other.decisions);
        self
    }

    /// If there are many rejections, moves them into a future that sends a few in each step. One
    /// reply rejects everything that a flood sent since the last, and writing all those responses
    /// at once would delay other users' requests.
    pub fn throttle_rejections(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let count = self.decisions.iter().filter(|(_, decision)| decision.is_err()).count();
        if count <= MAX_REJECTION_BURST {
            return None;
        }
        let rejections = self.decisions.extract_if(.., |(_, decision)| decision.is_err());
        let mut rejections = Self::new(rejections.collect(), self.send_decision);
        Some(async move {
            let mut steps = interval(STEP_INTERVAL);
            while !rejections.decisions.is_empty() {
                steps.tick().await;
                rejections.send_first(count.div_ceil(STEP_COUNT));
            }
        })
    }

    fn send_first(&mut self, max_count: usize) {
        for (sender, decision) in self.decisions.drain(..max_count.min(self.decisions.len())) {
            (self.send_decision)(sender, decision);
        }
    }
}

impl Drop for PendingDecisions {
    #[inline]
    fn drop(&mut self) {
        if !self.decisions.is_empty() {
            self.send_first(usize::MAX);
        }
    }
}
