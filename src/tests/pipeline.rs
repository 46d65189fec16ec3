//! A driver that sends batches behind the one in flight, against a store with fixed replies.

use std::{ops::Range, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::{build_granting_reply, build_waiter_options, ms};
use crate::{
    LockError,
    driver::{Command, Driver, PipelineTrigger, session::Session},
    key_encoding::{Digest, Key},
    protocol::*,
    shared_table::{SharedTable, send_decision},
    time::{Deadline, Time},
};

const LEASE: Duration = Duration::from_secs(10);

struct Fixture {
    driver: Driver,
    now: Time,
}

fn build_key(number: u32) -> Digest {
    Key::from_parts(number).compute_digest()
}

impl Fixture {
    /// A driver whose first batch was acknowledged after `round_trip`.
    fn new(round_trip: Duration) -> Self {
        let table = Arc::new(SharedTable::new(1, send_decision));
        let session = Session::new(table, 0, LEASE, LeaseScope::PerProcess);
        let mut fixture = Self { driver: Driver::new(session, ProcessId(1)), now: Time::ZERO };
        let batch = fixture.take_batch();
        fixture.now = fixture.now + round_trip;
        fixture.acknowledge_batch(&batch);
        fixture
    }

    /// With a batch for key 0 in flight, and one for key 1 behind it.
    fn start_pipeline() -> (Self, [Arc<Batch>; 2]) {
        let mut fixture = Self::new(ms(1));
        fixture.request_keys(0..1);
        let first = fixture.take_batch();
        fixture.now = fixture.now + ms(1);
        fixture.request_keys(1..2);
        let second = fixture.pipeline_batch().unwrap();
        fixture.now = fixture.now + ms(1);
        (fixture, [first, second])
    }

    fn request_keys(&self, numbers: Range<u32>) {
        for key in numbers.map(build_key) {
            self.driver.session.table.update_key(key, self.now, |shard| {
                let options = build_waiter_options(EXCLUSIVE);
                shard.enqueue_request(key.into(), options, || oneshot::channel().0)
            });
        }
    }

    fn take_batch(&mut self) -> Arc<Batch> {
        match self.driver.take_request(self.now) {
            Some(StoreRequest::Sync(batch)) => batch,
            Some(StoreRequest::Connect) => {
                self.driver.handle_event(StoreEvent::Connected, self.now);
                self.take_batch()
            }
            request => panic!("expected a batch, got {request:?}"),
        }
    }

    fn pipeline_batch(&mut self) -> Option<Arc<Batch>> {
        self.driver.take_pipelined_batch(self.driver.get_pipeline_trigger()?, self.now)
    }

    fn acknowledge_batch(&mut self, batch: &Batch) {
        let reply = build_granting_reply(batch, usize::MAX);
        self.driver.handle_event(StoreEvent::Reply(reply), self.now);
    }

    fn is_held(&self, number: u32) -> bool {
        let key = build_key(number);
        self.driver.session.table.get_shard(key).shard.lock().get_stats(key).holders.is_some()
    }
}

#[test]
fn pipelined_batch_is_granted_and_extends_lease_from_its_send_time() {
    let (mut fixture, [first, second]) = Fixture::start_pipeline();
    fixture.acknowledge_batch(&first);
    assert!(fixture.is_held(0) && !fixture.is_held(1));
    assert!(Arc::ptr_eq(&fixture.take_batch(), &second));
    fixture.acknowledge_batch(&second);
    assert!(fixture.is_held(1));
    let expected = Deadline::At(Time::ZERO + ms(2) + LEASE / 20 * 19);
    assert_eq!(fixture.driver.session.get_partition().get_lease_deadline(), expected);
}

#[test]
fn pipelined_updates_are_sent_again_unless_predecessor_is_acknowledged() {
    let replies = [Reply::NewEpoch(StoreMetadata::default()), Reply::Expired];
    let failure = StoreEvent::Failed(LockError::store_timeout());
    for event in replies.map(StoreEvent::Reply).into_iter().chain([failure]) {
        let (mut fixture, [_, second]) = Fixture::start_pipeline();
        fixture.driver.handle_event(event, fixture.now);
        fixture.now = fixture.now + ms(100);
        let batch = fixture.take_batch();
        assert_eq!((batch.sequence, batch.updates.len()), (second.sequence + 1, 2));
    }
}

#[test]
fn pipelined_batch_does_not_restore_expired_lease() {
    let (mut fixture, [first, _]) = Fixture::start_pipeline();
    fixture.acknowledge_batch(&first);
    fixture.now = Time::ZERO + ms(1) + LEASE / 20 * 19;
    assert!(!fixture.take_batch().is_pipelined);
}

#[test]
fn resync_is_not_pipelined() {
    let (mut fixture, [first, _]) = Fixture::start_pipeline();
    fixture.acknowledge_batch(&first);
    fixture.take_batch();
    let reply = Reply::NewEpoch(StoreMetadata::default());
    fixture.driver.handle_event(StoreEvent::Reply(reply), fixture.now);
    fixture.take_batch();
    fixture.request_keys(2..300);
    assert!(fixture.pipeline_batch().is_none());
}

#[test]
fn earlier_batch_does_not_confirm_release() {
    let (mut fixture, [first, second]) = Fixture::start_pipeline();
    fixture.acknowledge_batch(&first);
    let (sender, mut receiver) = oneshot::channel();
    fixture.driver.handle_command(Command::Release(build_key(1), None, sender), fixture.now);
    fixture.take_batch();
    fixture.acknowledge_batch(&second);
    assert!(receiver.try_recv().is_err());
    let third = fixture.take_batch();
    fixture.acknowledge_batch(&third);
    assert_eq!(receiver.try_recv(), Ok(Ok(())));
}

#[test]
fn earlier_batch_does_not_satisfy_notification_or_precede_query() {
    let send_notification = |driver: &mut Driver, now| {
        driver.handle_event(StoreEvent::Notification(Notification::SyncRequired), now);
    };
    let send_query = |driver: &mut Driver, now| {
        driver.handle_command(Command::Query(StoreQuery::default(), oneshot::channel().0), now);
    };
    for send_input in [send_notification as fn(&mut Driver, Time), send_query] {
        let (mut fixture, [first, second]) = Fixture::start_pipeline();
        fixture.acknowledge_batch(&first);
        send_input(&mut fixture.driver, fixture.now);
        fixture.take_batch();
        fixture.acknowledge_batch(&second);
        assert_eq!(fixture.take_batch().sequence, second.sequence + 1);
    }
}

#[test]
fn trigger_depends_on_network_and_on_load_of_store() {
    let get_trigger = |first_round_trip, last_round_trip| {
        let mut fixture = Fixture::new(first_round_trip);
        fixture.request_keys(0..1);
        let batch = fixture.take_batch();
        fixture.now = fixture.now + last_round_trip;
        fixture.acknowledge_batch(&batch);
        fixture.request_keys(1..2);
        fixture.take_batch();
        fixture.driver.get_pipeline_trigger()
    };
    assert_eq!(get_trigger(ms(1) / 10, ms(1)), None);
    assert_eq!(get_trigger(ms(1), ms(1)), Some(PipelineTrigger::AnyUpdate));
    assert_eq!(get_trigger(ms(1), ms(2)), Some(PipelineTrigger::Backlog));
}

#[test]
fn number_of_batches_in_flight_is_bounded() {
    let (mut fixture, _) = Fixture::start_pipeline();
    let mut count_batches = |key_count: u32| {
        let send_batch = |&index: &u32| {
            fixture.request_keys(index * key_count..(index + 1) * key_count);
            fixture.pipeline_batch().is_some()
        };
        (2..20).take_while(send_batch).count()
    };
    assert_eq!((count_batches(1), count_batches(200)), (2, 12));
}

/// Otherwise a later acknowledgement would hide the loss of the predecessor.
#[cfg(feature = "redis")]
#[test]
fn script_rejects_pipelined_batch_without_its_predecessor() {
    let server = test_support::Redis::start();
    let mut store = super::virtual_time_store::VirtualTimeStore::new(&server, false);
    store.clock = 1_000_000;
    let mut is_accepted = |sequence, is_pipelined| {
        let batch = Batch { sequence, session: 1, is_pipelined, ..Batch::default() };
        store.sync_batch(ProcessId(1), LEASE, &batch, "").is_some()
    };
    assert!(is_accepted(1, false) && is_accepted(2, true));
    assert!(!is_accepted(4, true) && is_accepted(5, false));
}
