//! When a table with a store can reject a request.

use super::{fixture::*, *};

const BUSY: Decision = Err(RejectReason::Busy);
const NO_QUEUE: WaiterOptions = WaiterOptions { max_waiters: 0, is_timed_out: false, ..ZERO_WAIT };

/// With one request, "first", for which the store replied "busy" at 100 ms and at 1100 ms.
fn create_busy_table() -> Table {
    let mut table = Table::new();
    table.enqueue("first", WRITER).reply_busy().set_time(1100).reply_busy();
    table
}

#[test]
fn locally_held_key_is_busy_without_batch() {
    let mut table = Table::with_holder(EXCLUSIVE);
    table.enqueue("try", ZERO_WAIT).enqueue("timed", WRITER);
    assert!(!table.expire_request("timed"));
    assert_eq!(table.take_decisions(), [("try", BUSY), ("timed", BUSY)]);
    assert_eq!(table.get_deadline(), Deadline::Never);
}

#[test]
fn first_busy_reply_is_confirmed_by_second() {
    for (options, reason) in [(ZERO_WAIT, RejectReason::Busy), (NO_QUEUE, RejectReason::QueueFull)]
    {
        let mut table = Table::new();
        assert_eq!(table.enqueue("a", options).reply_busy().take_decisions(), []);
        assert_eq!(table.get_deadline(), build_deadline(120));
        assert_eq!(table.set_time(120).reply_busy().take_decisions(), [("a", Err(reason))]);
    }
}

#[test]
fn zero_wait_is_rejected_only_by_batch_sent_after_arrival() {
    let mut table = create_busy_table();
    table.set_time(1120).enqueue("early", ZERO_WAIT).take_request();
    table.set_time(1121).enqueue("late", ZERO_WAIT);
    table.shard.apply_outcome(
        KEY,
        Outcome::Waiting { retry_in: MIN_RETRY_INTERVAL * 100 },
        Time::ZERO + ms(1120),
    );
    assert_eq!(table.take_decisions(), [("early", BUSY)]);
    assert_eq!(table.set_time(1140).reply_busy().take_decisions(), [("late", BUSY)]);
    assert_eq!(table.get_deadline(), build_deadline(2140));
}

#[test]
fn zero_wait_behind_granted_request_is_rejected() {
    let mut table = Table::new();
    let request =
        table.enqueue("a", ZERO_WAIT).enqueue("b", ZERO_WAIT).enqueue("c", WRITER).take_request();
    assert_eq!(table.apply_grant(request, 1, 0).take_decisions(), [("a", Ok(500)), ("b", BUSY)]);
}

#[test]
fn full_queue_rejects_at_once_only_while_key_is_known_busy() {
    let (mut table, options) = (create_busy_table(), WaiterOptions { max_waiters: 1, ..NO_QUEUE });
    assert_eq!(
        table.set_time(2599).enqueue("a", options).take_decisions(),
        [("a", Err(RejectReason::QueueFull))]
    );
    assert_eq!(table.set_time(2600).enqueue("b", options).take_decisions(), []);
}

#[test]
fn timeout_is_busy_only_after_recent_busy_reply() {
    for (now, stays_queued) in [(2599, false), (2600, true)] {
        let mut table = create_busy_table();
        assert_eq!(table.set_time(now).expire_request("first"), stays_queued);
        assert_eq!(table.take_decisions().is_empty(), stays_queued);
    }
    let mut table = Table::new();
    assert!(table.enqueue("a", WRITER).reply_busy().set_time(130).expire_request("a"));
    assert_eq!(table.reply_busy().take_decisions(), [("a", BUSY)]);
}

#[test]
fn timeout_between_two_grants_is_busy() {
    let mut table = Table::with_holder(EXCLUSIVE);
    table.set_time(101).enqueue("a", WRITER).set_time(200).remove("holder");
    assert!(!table.expire_request("a"));
}

#[test]
fn release_that_blocked_no_waiter_does_not_mark_key_busy() {
    let mut table = Table::with_holder(SHARED);
    table.set_time(101).enqueue("a", READER).set_time(200).remove("holder");
    assert!(table.expire_request("a"));
}

#[test]
fn busy_reply_is_ignored_while_store_is_unavailable() {
    let (mut table, unavailable) = (create_busy_table(), Err(RejectReason::StoreUnavailable));
    let has_fallback = WaiterOptions { has_fallback: true, ..WRITER };
    table.enqueue("a", has_fallback).shard.set_store_unavailable(true);
    assert_eq!(table.take_decisions(), [("a", unavailable)]);
    assert!(table.expire_request("first"));
    table.enqueue("b", has_fallback).enqueue("c", NO_QUEUE).enqueue("try", ZERO_WAIT);
    assert_eq!(
        table.set_time(1120).reply_busy().take_decisions(),
        [("b", unavailable), ("c", unavailable)]
    );

    table.shard.set_store_unavailable(false);
    assert_eq!(
        table.set_time(1140).reply_busy().take_decisions(),
        [("first", BUSY), ("try", BUSY)]
    );
}

#[test]
fn invalid_value_rejects_waiters_and_revokes_holders() {
    let mut table = Table::with_holder(2);
    table.set_time(101).enqueue("a", build_waiter_options(2)).take_request();
    assert_eq!(
        table.apply_outcome(Outcome::InvalidValue).take_decisions(),
        [("a", Err(RejectReason::InvalidValue))]
    );
    assert!(!table.shard.has_holders());
}

/// The value may have been deleted since.
#[test]
fn invalid_value_does_not_reject_waiter_that_arrived_after_its_batch() {
    let mut table = Table::new();
    table.enqueue("a", WRITER).take_request();
    table.set_time(101).enqueue("b", WRITER);
    table.shard.apply_outcome(KEY, Outcome::InvalidValue, Time::ZERO + ms(100));
    assert_eq!(table.take_decisions(), [("a", Err(RejectReason::InvalidValue))]);
    let request = table.set_time(121).take_request();
    assert_eq!(table.apply_grant(request, 1, 0).take_decisions(), [("b", Ok(500))]);
}

#[test]
fn invalid_value_is_retried_after_retry_interval() {
    let mut table = Table::new();
    let request = table.enqueue("a", ZERO_WAIT).take_request();
    table
        .apply_outcome(Outcome::InvalidValue)
        .enqueue("b", ZERO_WAIT)
        .apply_grant(request, 1, 1000);
    assert_eq!(table.take_decisions(), [("a", Err(RejectReason::InvalidValue))]);
    assert_eq!(table.get_deadline(), build_deadline(120));

    table.set_time(120).take_request();
    assert_eq!(
        table.apply_outcome(Outcome::InvalidValue).set_time(140).take_claim().permit_request,
        None
    );
    assert_eq!(table.shard.get_key_count(), 0);
}

#[test]
fn outage_rejects_waiters_above_max_waiters() {
    let (mut table, options) = (Table::new(), WaiterOptions { max_waiters: 1, ..NO_QUEUE });
    table.enqueue("a", options).enqueue("b", options).shard.set_store_unavailable(true);
    assert_eq!(table.take_decisions(), [("b", Err(RejectReason::StoreUnavailable))]);
}

#[test]
fn grant_marks_key_busy_only_if_delayed_or_partial() {
    for (was_queued, permit_count, stays_queued) in
        [(false, 2, true), (true, 2, false), (false, 1, false)]
    {
        let mut table = Table::new();
        let request = table
            .enqueue("a", build_waiter_options(3))
            .enqueue("b", build_waiter_options(3))
            .take_request();
        if was_queued {
            table.apply_outcome(Outcome::Waiting { retry_in: MIN_RETRY_INTERVAL });
        }
        table.set_time(101).enqueue("c", build_waiter_options(3)).set_time(200).apply_grant(
            request,
            permit_count,
            0,
        );
        assert_eq!(table.expire_request("c"), stays_queued);
    }
}
