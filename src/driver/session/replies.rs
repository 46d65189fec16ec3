//! Applies the store's replies and notifications to a session.

use std::time::Duration;

use super::{MAX_BATCH_SIZE, Session};
use crate::{
    LockError,
    driver::store_clock::ClockReading,
    protocol::{
        AppliedBatch, Batch, ClaimUpdate, MemberStatus, Notification, Outcome, REUSE_WINDOW, Reply,
        StoreMetadata,
    },
    shared_table::{PendingDecisions, Shard, get_shard_index},
    telemetry::defer_log,
    time::{Deadline, Time},
};

/// The interval between batches that only advance the store's sweep.
const SWEEP_INTERVAL: Duration = Duration::from_millis(2);

impl Session {
    /// The store may or may not have applied `batch`, so all its updates are sent again.
    pub fn handle_failure(&mut self, batch: &Batch, now: Time) {
        self.requeue_updates(&batch.updates, now);
        self.request_sync();
    }

    /// Fails if the store applied `batch` but the reply came after the lease expired.
    pub fn handle_reply(
        &mut self,
        batch: &Batch,
        sent_at: Time,
        reply: &Reply,
        now: Time,
    ) -> Result<Option<PendingDecisions>, LockError> {
        let is_late = self.check_lease(now) || now >= self.lease.compute_expiry(sent_at);
        let mut result = Ok(None);
        match reply {
            Reply::Applied(applied) if batch.status == MemberStatus::Leaving => {
                self.merge_metadata(applied.metadata, sent_at, now);
                self.membership.finish_leaving();
                self.end_session(now);
                self.renewal_deadline = Deadline::Never;
                return Ok(None);
            }
            Reply::Applied(applied) if !is_late => {
                return Ok(self.acknowledge_batch(batch, sent_at, applied, now));
            }
            Reply::Applied(_) => {
                let (duration, lease) = (now.duration_since(sent_at), self.lease.duration);
                result = Err(LockError::unavailable(format_args!(
                    "the reply took {duration:?} and arrived after the lease of {lease:?} expired"
                )));
            }
            Reply::Joining { metadata, members } => {
                self.merge_metadata(*metadata, sent_at, now);
                self.membership.acknowledge_report(batch, members.as_deref());
                self.membership.schedule_join_retry(batch.status, now);
            }
            Reply::Expired => self.expire_lease(now),
            Reply::NewEpoch(metadata) => {
                defer_log(|| {
                    tracing::warn!("the lock store may have lost data; resyncing every held key");
                });
                self.merge_metadata(StoreMetadata { member_version: 0, ..*metadata }, sent_at, now);
                self.membership.end_join();
                self.first_sequence = self.get_next_sequence();
                self.start_resync(now);
            }
        }
        self.handle_failure(batch, now);
        result
    }

    pub fn handle_notification(&mut self, notification: Notification, now: Time) {
        self.check_lease(now);
        match notification {
            Notification::Granted(key, grant) => self.table.update_key(key, now, |shard| {
                shard.apply_outcome(key, Outcome::Granted(grant), now);
            }),
            // Unlike `mark_dirty`, this keeps the id of the permit request, and so its grant.
            Notification::UpdateRequired(key) => self.table.update_key(key, now, |shard| {
                shard.apply_outcome(key, Outcome::Yielded { retry_in: Duration::ZERO }, now);
            }),
            Notification::SyncRequired => {
                self.membership.retry_join_now();
                self.request_sync();
            }
        }
    }

    fn acknowledge_batch(
        &mut self,
        batch: &Batch,
        sent_at: Time,
        applied: &AppliedBatch,
        now: Time,
    ) -> Option<PendingDecisions> {
        let outcomes = &applied.outcomes;
        self.acknowledged = batch.sequence;
        self.merge_metadata(applied.metadata, sent_at, now);
        self.membership.acknowledge_report(batch, applied.members.as_deref());
        self.membership.end_join();
        let skipped = batch.updates.get(outcomes.len()..).unwrap_or_default();
        // Before `extend_lease`, so that a resync does not end without them.
        self.requeue_updates(skipped, now);
        let size = if skipped.is_empty() { 2 * self.batch_size } else { outcomes.len() };
        self.batch_size = size.clamp(1, MAX_BATCH_SIZE);
        self.extend_lease(sent_at);
        self.schedule_next_batch(applied, now);
        self.update_grace_period(applied.grace_remaining, now);

        let mut outcomes = outcomes.iter();
        let runs = batch.updates.chunk_by(|a, b| get_shard_index(a.key) == get_shard_index(b.key));
        let apply_run = |run: &[ClaimUpdate]| {
            let apply_outcomes = |shard: &mut Shard| {
                for (update, outcome) in run.iter().zip(&mut outcomes) {
                    shard.apply_outcome(update.key, cap_reuse_window(update, outcome), sent_at);
                }
            };
            self.table.update_shard(get_shard_index(run[0].key), now, apply_outcomes).1
        };
        let decisions = runs.map(apply_run).reduce(PendingDecisions::merge);
        applied.pending_revocations.iter().for_each(|&key| self.mark_dirty(key, now));
        decisions
    }

    /// Advances the renewal to when the store next needs a batch.
    fn schedule_next_batch(&mut self, applied: &AppliedBatch, now: Time) {
        let delays = [
            (self.acknowledged < self.requested_sequence).then_some(Duration::ZERO),
            self.membership.is_report_due(self.metadata, &self.lease).then_some(Duration::ZERO),
            Some(applied.grace_remaining).filter(|remaining| !remaining.is_zero()),
            applied.is_sweeping.then_some(SWEEP_INTERVAL),
            applied.max_sync_interval,
        ];
        if let Some(delay) = delays.into_iter().flatten().min() {
            self.renewal_deadline = self.renewal_deadline.min(Deadline::At(now + delay));
        }
    }

    fn update_grace_period(&mut self, remaining: Duration, now: Time) {
        let error = (!remaining.is_zero()).then(|| {
            LockError::unavailable(format_args!(
                "possible data loss: no locks are granted until every process has resynced, \
                or for {remaining:?}"
            ))
        });
        // The store grants a key only in an update of it.
        if std::mem::replace(&mut self.is_in_grace_period, error.is_some()) && error.is_none() {
            self.update_all_shards(now, Shard::resend_permit_requests);
        }
        self.set_store_error(error, now);
    }

    fn merge_metadata(&mut self, metadata: StoreMetadata, sent_at: Time, received_at: Time) {
        let clock = metadata.clock;
        self.clock_reading = (clock != 0).then_some(ClockReading { clock, sent_at, received_at });
        let last_token = metadata.last_token.max(self.metadata.last_token);
        self.metadata = StoreMetadata { last_token, ..metadata };
    }
}

/// Ends a grant's reuse window [`REUSE_WINDOW`] after its batch was sent, so that the store can
/// return one grant for all the free keys of a batch.
fn cap_reuse_window(update: &ClaimUpdate, outcome: &Outcome) -> Outcome {
    let mut outcome = outcome.clone();
    if let (Outcome::Granted(grant), Some(request)) = (&mut outcome, update.claim.permit_request) {
        grant.reuse_window = grant.reuse_window.min(request.wait_duration + REUSE_WINDOW);
    }
    outcome
}
