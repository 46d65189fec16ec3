//! A session with a backlog of updates, against a store with fixed replies.

use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::{build_granting_reply, build_waiter_options};
use crate::{
    driver::session::{MAX_BATCH_SIZE, Session},
    key_encoding::{Digest, Key},
    protocol::{LeaseScope::*, *},
    shared_table::{SHARD_COUNT, SharedTable, get_shard_index, send_decision},
    table::RequestId,
    time::{Deadline, Time},
};

const LEASE: Duration = Duration::from_secs(9);

fn create_session(scope: LeaseScope) -> Session {
    Session::new(Arc::new(SharedTable::new(1, send_decision)), 0, LEASE, scope)
}

/// Keys of one shard, so that their updates are sent in order.
fn iter_keys() -> impl Iterator<Item = Digest> {
    let keys = (0..).map(|number: u32| Key::from_parts(number).compute_digest());
    keys.filter(|&key| get_shard_index(key) == 0)
}

fn enqueue_request(session: &Session, key: Digest) -> RequestId {
    session.table.update_key(key, Time::ZERO, |shard| {
        shard
            .enqueue_request(key.into(), build_waiter_options(EXCLUSIVE), || oneshot::channel().0)
            .0
    })
}

/// The store applies `max_count` updates and grants every request. Returns the batch's size.
fn sync_batch(session: &mut Session, now: Time, max_count: usize) -> usize {
    let batch = session.build_batch(now);
    let reply = build_granting_reply(&batch, max_count);
    session.handle_reply(&batch, now, &reply, now).unwrap();
    batch.updates.len()
}

fn receive_new_epoch(session: &mut Session, now: Time) {
    let batch = session.build_batch(now);
    session.handle_reply(&batch, now, &Reply::NewEpoch(StoreMetadata::default()), now).unwrap();
}

/// A session that has just started to resync `key_count` held keys, and the time.
fn start_resync(key_count: usize) -> (Session, Time) {
    let (mut session, now) = (create_session(PerProcess), Time::ZERO + LEASE / 3);
    iter_keys().take(key_count).for_each(|key| _ = enqueue_request(&session, key));
    sync_batch(&mut session, Time::ZERO, MAX_BATCH_SIZE);
    receive_new_epoch(&mut session, now);
    (session, now)
}

#[track_caller]
fn assert_renewed_at(session: &Session, time: Time) {
    let expected = Deadline::At(time + LEASE / 20 * 19);
    assert_eq!(session.get_partition().get_lease_deadline(), expected);
}

#[test]
fn per_key_lease_is_renewed_despite_steady_backlog_of_releases() {
    let (mut session, mut keys) = (create_session(PerKey), iter_keys());
    enqueue_request(&session, keys.next().unwrap());
    sync_batch(&mut session, Time::ZERO, MAX_BATCH_SIZE);

    let now = Time::ZERO + LEASE / 3;
    session.mark_dirty(keys.next().unwrap(), now);
    for _ in 0..4 {
        keys.by_ref().take(MAX_BATCH_SIZE).for_each(|key| session.mark_dirty(key, now));
        sync_batch(&mut session, now, MAX_BATCH_SIZE);
    }
    assert_renewed_at(&session, now);
}

#[test]
fn first_grants_of_new_epoch_have_lease() {
    let mut session = create_session(PerProcess);
    iter_keys().take(2 * MAX_BATCH_SIZE).for_each(|key| _ = enqueue_request(&session, key));
    receive_new_epoch(&mut session, Time::ZERO);

    sync_batch(&mut session, Time::ZERO, MAX_BATCH_SIZE);
    assert!(session.table.shards[0].shard.lock().has_holders());
    assert_renewed_at(&session, Time::ZERO);
}

#[test]
fn resync_lasts_until_store_has_recorded_every_held_key() {
    let (mut session, now) = start_resync(3);
    sync_batch(&mut session, now, 2);
    assert_renewed_at(&session, Time::ZERO);
    sync_batch(&mut session, now, 2);
    assert_renewed_at(&session, now);
}

#[test]
fn batch_size_follows_number_of_applied_updates() {
    let mut session = create_session(PerProcess);
    iter_keys().take(4 * MAX_BATCH_SIZE).for_each(|key| _ = enqueue_request(&session, key));
    let sizes = [50, 256, 256, 256, 256].map(|count| sync_batch(&mut session, Time::ZERO, count));
    assert_eq!(sizes, [256, 50, 100, 200, 256]);
}

#[test]
fn unused_keys_are_removed_while_batches_fail() {
    let (mut session, mut keys) = (create_session(PerProcess), iter_keys());
    let mut enqueue_batch = |session: &Session| -> Vec<_> {
        keys.by_ref().take(MAX_BATCH_SIZE).map(|key| (key, enqueue_request(session, key))).collect()
    };
    let mut waiters = enqueue_batch(&session);
    for _ in 0..10 {
        let batch = session.build_batch(Time::ZERO);
        let cancelled = std::mem::replace(&mut waiters, enqueue_batch(&session));
        session.handle_failure(&batch, Time::ZERO);
        for (key, id) in cancelled {
            session.table.update_key(key, Time::ZERO, |shard| shard.remove_request(key, id));
        }
        session.remove_unused_keys(Time::ZERO);
    }
    // The current waiters, and the keys of the first batch, which the store may have recorded.
    assert_eq!(session.table.get_key_count(), 2 * MAX_BATCH_SIZE);
}

#[test]
fn resync_ends_when_skipped_key_was_already_recorded() {
    let (mut session, now) = start_resync(2);
    let batch = session.build_batch(now);
    let applied = AppliedBatch { outcomes: vec![Outcome::Recorded], ..AppliedBatch::default() };
    session.handle_reply(&batch, now, &Reply::Applied(applied), now).unwrap();
    // The first key is sent again after the second, and skipped.
    session.mark_dirty(batch.updates[0].key, now);
    session.batch_size = 2;
    assert_eq!(sync_batch(&mut session, now, 1), 2);
    assert_renewed_at(&session, now);
}

#[test]
fn unconfirmed_grant_resends_its_permit_request_at_once() {
    let (mut session, key) = (create_session(PerProcess), iter_keys().next().unwrap());
    enqueue_request(&session, key);
    let batch = session.build_batch(Time::ZERO);
    let outcomes = vec![Outcome::Waiting { retry_in: LEASE }];
    let reply = Reply::Applied(AppliedBatch { outcomes, ..AppliedBatch::default() });
    session.handle_reply(&batch, Time::ZERO, &reply, Time::ZERO).unwrap();
    assert!(!session.get_sync_deadline().is_due(Time::ZERO));

    session.handle_notification(Notification::UpdateRequired(key), Time::ZERO);
    assert!(session.get_sync_deadline().is_due(Time::ZERO));
    assert_eq!(session.build_batch(Time::ZERO).updates[0].claim, batch.updates[0].claim);
}

/// `lock_all` awaits its keys in digest order, which alternates between the shards.
#[test]
fn full_batch_has_updates_of_every_shard() {
    let mut session = create_session(PerProcess);
    (0..5000)
        .for_each(|number| _ = enqueue_request(&session, Key::from_parts(number).compute_digest()));
    let mut counts = [0; SHARD_COUNT];
    session
        .build_batch(Time::ZERO)
        .updates
        .iter()
        .for_each(|update| counts[get_shard_index(update.key)] += 1);
    assert_eq!(counts, [MAX_BATCH_SIZE / SHARD_COUNT; SHARD_COUNT]);
}
