//! Batches that are sent while an earlier one is in flight.
//!
//! Only a session in its steady state pipelines. Replies are handled in order, and a pipelined batch
//! counts only if its predecessor was acknowledged: the store rejects it unless it has applied that
//! one, and the driver treats it as failed after any other reply.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::{Driver, Operation, RequestState};
use crate::{protocol::Batch, time::Time};

/// The most batches behind the oldest, for a backlog and for any update.
const MAX_BACKLOG_DEPTH: usize = 15;
const MAX_LATENCY_DEPTH: usize = 3;
/// Below this, waiting for a reply costs less than the store's work for another batch.
const MIN_ROUND_TRIP: Duration = Duration::from_micros(300);

#[derive(Default)]
pub(super) struct Pipeline {
    /// With the time at which each was sent, oldest first.
    batches: VecDeque<(Arc<Batch>, Time)>,
    /// The shortest round trip on this connection, which estimates that of the network.
    min_round_trip: Option<Duration>,
}

/// What makes another batch due while one is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PipelineTrigger {
    AnyUpdate,
    /// Enough updates to amortize the fixed cost of a batch, so it adds little load to the store.
    Backlog,
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn record_round_trip(&mut self, round_trip: Duration) {
        self.min_round_trip = Some(round_trip.min(self.min_round_trip.unwrap_or(Duration::MAX)));
    }

    pub fn forget_round_trips(&mut self) {
        self.min_round_trip = None;
    }
}

impl Driver {
    /// Whether the request in flight is a batch that others may follow.
    pub fn can_pipeline(&self) -> bool {
        matches!(self.state, RequestState::InFlight { operation: Operation::Sync(_), .. })
            && self.pipeline.batches.len() < MAX_BACKLOG_DEPTH
            && self.backoff.is_none()
            && self.pending_queries.is_empty()
            && self.pending_drains.is_empty()
            && self.session.is_steady()
    }

    /// `None` if no batch may be pipelined now, or the network is too fast for that to help.
    pub fn get_pipeline_trigger(&self) -> Option<PipelineTrigger> {
        let network_time = self
            .pipeline
            .min_round_trip
            .filter(|&time| time >= MIN_ROUND_TRIP && self.can_pipeline())?;
        // A longer round trip shows that the store is busy, and small batches would add to that.
        let is_store_idle = *self.session.get_partition().round_trip.lock() <= network_time * 3 / 2;
        Some(match is_store_idle && self.pipeline.batches.len() < MAX_LATENCY_DEPTH {
            true => PipelineTrigger::AnyUpdate,
            false => PipelineTrigger::Backlog,
        })
    }

    /// A batch to send at once, if `trigger` applies. [`take_request`](Self::take_request)
    /// returns it again when its reply is next, unless it has failed by then.
    pub fn take_pipelined_batch(
        &mut self,
        trigger: PipelineTrigger,
        now: Time,
    ) -> Option<Arc<Batch>> {
        let is_due = match trigger {
            PipelineTrigger::AnyUpdate => self.session.get_update_deadline().is_due(now),
            PipelineTrigger::Backlog => self.session.has_backlog(),
        };
        // At the lease's expiry, `handle_timeout` fails the request in flight.
        if !is_due || self.get_next_deadline().is_due(now) {
            return None;
        }
        let batch = Arc::new(Batch { is_pipelined: true, ..self.session.build_batch(now) });
        self.pipeline.batches.push_back((batch.clone(), now));
        Some(batch)
    }

    /// The oldest pipelined batch, and when it was sent, once no request is in flight. If its
    /// predecessor was not acknowledged, they have all failed.
    pub(super) fn resume_pipeline(&mut self, now: Time) -> Option<(Arc<Batch>, Time)> {
        if matches!(self.state, RequestState::InFlight { .. }) {
            return None;
        }
        if self.session.is_next_batch(&self.pipeline.batches.front()?.0) {
            return self.pipeline.batches.pop_front();
        }
        for (batch, _) in self.pipeline.batches.drain(..).rev() {
            self.session.handle_failure(&batch, now);
        }
        None
    }
}
