//! What a locker requests of its driver, and the replies.

use std::collections::hash_map::Entry;

use tokio::sync::oneshot;

use super::Driver;
use crate::{
    LockError,
    key_encoding::Digest,
    protocol::{Batch, ClaimInfo, Outcome, Reply, StoreQuery},
    shared_table::Wakeup,
    table::RequestId,
    time::Time,
};

pub(in crate::driver) type ReplySender<T> = oneshot::Sender<Result<T, LockError>>;

pub(crate) enum Command {
    /// Replies once the store has recorded an update of the key. With a `RequestId`, the driver
    /// first removes that holder, so that this update is the one that releases the key.
    Release(Digest, Option<RequestId>, ReplySender<()>),
    /// Runs after the next acknowledged batch.
    Query(StoreQuery, ReplySender<Vec<ClaimInfo>>),
    /// Replies once the store has recorded every pending update of the partition and, if no key is
    /// left, that the process has left. The table must accept no new request.
    Drain(ReplySender<()>),
    /// The process is exiting: rejects its waiters, then drains. Holders may still be running on
    /// other threads, so their keys expire with the lease.
    Exit(ReplySender<()>),
    /// The locker was dropped: drains, then finishes.
    Close,
}

impl Driver {
    pub fn handle_command(&mut self, command: Command, now: Time) {
        match command {
            Command::Release(key, holder, sender) => {
                self.session.check_lease(now);
                let table = &self.session.table;
                if holder
                    .is_some_and(|id| !table.update_key(key, now, |s| s.remove_request(key, id)))
                {
                    return send_reply(sender, Err(LockError::Lost));
                }
                // The store has recorded every release, and accepts no further update.
                if self.session.membership.is_leaving() {
                    return send_reply(sender, Ok(()));
                }
                let sequence = self.session.get_next_sequence();
                self.pending_releases.entry(key).or_default().push((sequence, sender));
                self.session.mark_dirty(key, now);
            }
            Command::Query(query, sender) => self.pending_queries.push_back((query, sender)),
            Command::Drain(sender) => self.pending_drains.push(sender),
            Command::Exit(sender) if !self.is_member() => {
                send_reply(sender, Ok(()));
            }
            Command::Exit(sender) => {
                self.session.reject_new_requests(now);
                self.pending_drains.push(sender);
            }
            Command::Close => {
                self.is_closed = true;
                self.pending_drains.push(oneshot::channel().0);
            }
        }
    }

    pub(super) fn confirm_releases(&mut self, batch: &Batch, reply: &Reply) {
        for (index, update) in batch.updates.iter().enumerate() {
            let is_lost = match reply {
                Reply::Applied(applied) if index < applied.outcomes.len() => {
                    applied.outcomes[index] == Outcome::Revoked
                }
                Reply::Expired => true,
                Reply::Applied(_) | Reply::NewEpoch(_) | Reply::Joining { .. } => return,
            };
            let Entry::Occupied(mut senders) = self.pending_releases.entry(update.key) else {
                continue;
            };
            for (_, sender) in
                senders.get_mut().extract_if(.., |(first, _)| *first <= batch.sequence)
            {
                send_reply(sender, if is_lost { Err(LockError::Lost) } else { Ok(()) });
            }
            if senders.get().is_empty() {
                senders.remove();
            }
        }
    }
}

pub(super) fn send_reply<T: Send + 'static>(sender: ReplySender<T>, result: Result<T, LockError>) {
    Wakeup::Reply(Box::new(|| _ = sender.send(result))).submit_wakeup();
}
