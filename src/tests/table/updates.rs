//! Which updates the table sends and when, and how it applies a grant.

use super::{fixture::*, *};

#[test]
fn released_key_stays_in_table_until_its_update_is_built() {
    let mut table = Table::with_holder(EXCLUSIVE);
    assert_eq!((table.get_deadline(), table.shard.get_last_token()), (Deadline::Never, 500));
    assert_eq!(table.shard.get_stats(KEY).holders, Some((1, Time::ZERO + ms(100))));
    assert_eq!(table.remove("holder").shard.get_key_count(), 1);
    assert_eq!(table.shard.get_stats(KEY).holders, None);
    assert_eq!(
        table.take_claim(),
        Claim { held_count: 0, held_limit: SHARED, permit_request: None }
    );
    assert_eq!(table.shard.get_key_count(), 0);
}

#[test]
fn request_cancelled_before_update_sends_nothing() {
    let mut table = Table::new();
    assert!(table.enqueue("a", WRITER).remove("a").take_updates(1).is_empty());
    assert_eq!(table.shard.get_key_count(), 0);
}

#[test]
fn grant_is_reused_only_within_reuse_window() {
    let mut table = Table::new();
    table.enqueue("a", WRITER).set_time(105).enqueue("b", WRITER);
    let request = table.set_time(106).enqueue("c", WRITER).take_request();
    assert_eq!(
        (request.permit_count, request.has_other_limits, request.wait_duration),
        (1, false, ms(6))
    );
    assert_eq!(table.apply_grant(request, 1, 5).take_decisions(), [("a", Ok(500))]);
    assert_eq!(table.remove("a").take_decisions(), [("b", Ok(501))]);
    assert_eq!(table.get_deadline(), build_deadline(126), "the request of a full key is deferred");
    assert_eq!(table.remove("b").take_decisions(), []);
    assert_ne!(table.take_request().id, request.id);
}

#[test]
fn reuse_ends_when_tokens_are_exhausted() {
    let mut table = Table::with_holder(EXCLUSIVE);
    for token in 501..1500 {
        table.remove("holder").enqueue("holder", WRITER);
        assert_eq!(table.take_decisions(), [("holder", Ok(token))]);
    }
    assert_eq!(table.remove("holder").enqueue("last", WRITER).take_decisions(), []);
}

#[test]
fn hot_permit_is_kept_to_end_of_its_reuse_window() {
    let release_after = |holder_count: usize| {
        let mut table = Table::new();
        let request = table.enqueue("holder", WRITER).take_request();
        table.apply_grant(request, 1, 1);
        (1..holder_count).for_each(|_| _ = table.enqueue("holder", WRITER));
        (0..holder_count).for_each(|_| _ = table.remove_oldest());
        table
    };
    assert_eq!(release_after(7).get_deadline(), Deadline::Now);
    assert_eq!(release_after(8).get_deadline(), build_deadline(101));
    assert_eq!(release_after(8).set_time(101).take_claim().held_count, 0);
    assert_eq!(release_after(8).enqueue("reader", READER).get_deadline(), Deadline::Now);
}

#[test]
fn grant_is_not_reused_by_other_limit() {
    let mut table = Table::with_holder(SHARED);
    assert_eq!(table.remove("holder").enqueue("writer", WRITER).take_decisions(), []);
}

#[test]
fn reuse_window_survives_update_only_with_smallest_limit() {
    for (released, is_reused) in [("holder", true), ("strict", false)] {
        let mut table = Table::with_holder(5);
        let request = table.enqueue("strict", build_waiter_options(3)).take_request();
        table.apply_grant(request, 1, 0).remove(released);
        assert_eq!(table.take_claim().held_limit, if is_reused { 3 } else { 5 });
        table.remove(if is_reused { "strict" } else { "holder" }).take_decisions();
        assert_eq!(
            table.enqueue("next", build_waiter_options(3)).take_decisions().len(),
            usize::from(is_reused)
        );
    }
}

#[test]
fn release_of_smaller_limit_is_sent_at_once() {
    let mut table = Table::with_holder(2);
    let request = table.enqueue("a", build_waiter_options(5)).take_request();
    table.apply_grant(request, 1, 0).enqueue("b", build_waiter_options(5));
    assert_eq!(table.get_deadline(), build_deadline(120));
    assert_eq!(table.remove("holder").take_decisions(), [("a", Ok(500)), ("b", Ok(500))]);
    assert_eq!(table.take_claim(), Claim { held_count: 2, held_limit: 5, permit_request: None });
}

#[test]
fn request_id_is_kept_while_first_waiter_is_unchanged() {
    let mut table = Table::new();
    let first = table.enqueue("a", WRITER).enqueue("b", WRITER).take_request();
    table.apply_outcome(Outcome::Waiting { retry_in: ms(50) });
    assert_eq!(table.get_deadline(), build_deadline(150));
    assert!(table.set_time(149).take_updates(1).is_empty());
    assert_eq!(table.set_time(150).take_request().id, first.id);
    assert_eq!(table.get_deadline(), Deadline::Never, "the update has no reply");
    table.apply_outcome(Outcome::Yielded { retry_in: ms(50) }).remove("a");
    assert_eq!(table.get_deadline(), build_deadline(200));
    let second = table.set_time(200).take_request();
    assert_eq!(table.apply_grant(first, 1, 0).take_decisions(), []);
    assert_eq!(
        table.apply_grant(second, 1, 0).apply_grant(second, 1, 0).take_decisions(),
        [("b", Ok(500))]
    );
    assert_eq!(table.get_deadline(), Deadline::Never, "a repeated grant adds no permit");
}

#[test]
fn busy_key_is_retried_within_one_second() {
    assert_eq!(Table::new().enqueue("a", WRITER).reply_busy().get_deadline(), build_deadline(1100));
}

#[test]
fn request_without_waiters_is_cancelled_after_retry_interval() {
    let mut table = Table::new();
    assert_eq!(
        table.enqueue("a", WRITER).reply_busy().remove("a").get_deadline(),
        build_deadline(120)
    );
    assert_eq!(table.enqueue("b", READER).get_deadline(), build_deadline(120));
    assert_eq!(table.remove("b").set_time(120).take_claim().permit_request, None);
    assert_eq!(table.shard.get_key_count(), 0);
}

#[test]
fn many_readers_cause_logarithmic_number_of_updates() {
    let (mut table, mut permit_count) = (Table::new(), Vec::new());
    for _ in 0..20 {
        let update = table.enqueue("reader", READER).take_updates(1).pop();
        permit_count.extend(
            update
                .map(|update| update.claim.permit_request.unwrap())
                .map(|request| (request.permit_count, request.has_other_limits)),
        );
    }
    assert_eq!(permit_count, [1, 2, 4, 8, 16, 32].map(|permit_count| (permit_count, false)));
}

#[test]
fn retry_keeps_permit_count() {
    let mut table = Table::new();
    assert_eq!(
        table.enqueue("reader", READER).reply_busy().set_time(1100).take_request().permit_count,
        1
    );
}

#[test]
fn permit_count_is_capped_by_limit() {
    let mut table = Table::with_holder(3);
    table
        .set_time(101)
        .enqueue("a", build_waiter_options(3))
        .enqueue("b", build_waiter_options(3))
        .enqueue("c", build_waiter_options(3));
    let request = table.enqueue("d", WRITER).take_request();
    assert_eq!((request.permit_count, request.has_other_limits), (2, false));
    assert_eq!(table.enqueue("e", build_waiter_options(3)).get_deadline(), Deadline::Never);
}

#[test]
fn waiter_with_other_limit_causes_one_update() {
    let mut table = Table::new();
    assert!(!table.enqueue("a", READER).take_request().has_other_limits);
    assert!(table.enqueue("b", WRITER).take_request().has_other_limits);
    assert_eq!(table.enqueue("c", READER).get_deadline(), Deadline::Never);
}

#[test]
fn partial_grant_or_other_limits_cause_update() {
    for second in [SHARED, EXCLUSIVE] {
        let mut table = Table::new();
        let request =
            table.enqueue("a", READER).enqueue("b", build_waiter_options(second)).take_request();
        assert_eq!(table.remove("b").apply_grant(request, 1, 0).take_decisions(), [("a", Ok(500))]);
        assert_eq!(
            table.take_claim(),
            Claim { held_count: 1, held_limit: SHARED, permit_request: None }
        );
    }
}

#[test]
fn dirty_key_invalidates_request_id() {
    let mut table = Table::new();
    let request = table.enqueue("a", WRITER).take_request();
    table.shard.mark_dirty(KEY, false);
    assert!(table.shard.is_resync_sent());
    assert_eq!(table.apply_grant(request, 1, 0).take_decisions(), []);
    assert_ne!(table.take_request().id, request.id);

    table.shard.reject_new_requests();
    assert_eq!(table.take_decisions(), [("a", Err(RejectReason::ShuttingDown))]);
    assert_eq!(table.take_claim().permit_request, None);
}

#[test]
fn resync_is_sent_when_every_held_key_is_taken() {
    let mut table = Table::new();
    table.enqueue("a", WRITER).reply_busy().shard.start_resync();
    assert!(table.shard.is_resync_sent() && table.get_deadline() == Deadline::Now);

    let mut table = Table::with_holder(EXCLUSIVE);
    table.shard.mark_dirty(build_key(1), true);
    assert!(table.shard.is_resync_sent());
    table.shard.start_resync();
    table.shard.mark_dirty(KEY, true);
    for is_sent in [false, true] {
        assert_eq!(table.take_updates(1).len(), 1);
        assert_eq!(table.shard.is_resync_sent(), is_sent);
    }
    for needs_resync in [false, true] {
        table.shard.mark_dirty(KEY, needs_resync);
        assert_eq!(table.shard.is_resync_sent(), !needs_resync);
    }
}

#[test]
fn requeued_update_goes_before_other_dirty_keys() {
    let mut table = Table::new();
    for index in 0..3 {
        table.shard.enqueue_request(build_key(index).into(), WRITER, || "a");
    }
    let failed = table.take_updates(1).pop().unwrap();
    table.shard.requeue_update(&failed);
    assert!(table.take_updates(9).iter().map(|update| update.key).eq((0..3).map(build_key)));
}

#[test]
fn release_after_resync_sends_update() {
    let mut table = Table::with_holder(EXCLUSIVE);
    table.shard.start_resync();
    assert_eq!(table.take_claim().held_count, 1);
    assert_eq!(table.remove("holder").take_claim().held_count, 0);
}

#[test]
fn only_unstored_keys_are_removed_without_batch() {
    let mut table = Table::with_holder(EXCLUSIVE);
    table.remove("holder").shard.enqueue_request(build_key(1).into(), WRITER, || "stays");
    let (id, _) = table.shard.enqueue_request(build_key(2).into(), WRITER, || "leaves");
    table.shard.remove_request(build_key(2), id);
    table.shard.remove_unused_keys();
    assert_eq!(table.shard.get_key_count(), 2);
    assert!(table.take_updates(9).iter().map(|update| update.key).eq([KEY, build_key(1)]));
}

#[test]
fn loss_removes_permits_and_holders() {
    let losses: [fn(&mut Table); 2] =
        [|table| table.shard.drop_all_holders(), |table| _ = table.apply_outcome(Outcome::Revoked)];
    for cause_loss in losses {
        let mut table = Table::with_holder(EXCLUSIVE);
        cause_loss(table.enqueue("next", WRITER));
        let effects = table.shard.take_effects();
        assert!(effects.has_lost_holder && effects.decisions.is_empty());
        assert_eq!(table.take_claim().held_count, 0);
    }
}

#[test]
fn driver_is_woken_only_when_deadline_moves_earlier() {
    let mut table = Table::new();
    for (index, is_woken) in [(0, true), (1, false)] {
        table.shard.enqueue_request(build_key(index).into(), WRITER, || "a");
        assert_eq!(table.shard.take_effects().is_sync_deadline_earlier, is_woken);
    }
    assert_eq!(table.take_updates(2).len(), 2);
}

#[test]
fn deferred_request_is_sent_after_retry_interval_and_ends_reuse() {
    let mut table = Table::with_holder(EXCLUSIVE);
    assert!(table.enqueue("next", WRITER).set_time(119).take_updates(1).is_empty());
    let claim = table.set_time(120).take_claim();
    assert_eq!((claim.held_count, claim.permit_request.unwrap().wait_duration), (1, ms(20)));
    assert_eq!(table.remove("holder").take_decisions(), []);
    assert_eq!(table.take_request().id, claim.permit_request.unwrap().id);
}

#[test]
fn deferred_request_is_dropped_with_its_last_waiter() {
    let mut table = Table::with_holder(EXCLUSIVE);
    assert_eq!(table.enqueue("next", WRITER).remove("next").get_deadline(), Deadline::Never);
}

#[test]
fn fair_request_is_dated_when_made_and_backlog_does_not_keep_grant() {
    let (mut table, fair) = (Table::new(), WaiterOptions { group: Some(1), ..WRITER });
    let first = table.enqueue("a", fair).enqueue("b", fair).set_time(500).take_request();
    assert_eq!(first.wait_duration, ms(0));
    table.apply_outcome(Outcome::Waiting { retry_in: ms(50) });
    let retry = table.set_time(550).take_request();
    assert_eq!((retry.id, retry.wait_duration), (first.id, ms(50)));

    assert_eq!(table.apply_grant(retry, 1, 1000).take_decisions(), [("a", Ok(500))]);
    assert_eq!(table.set_time(552).remove("a").take_decisions(), []);
    assert_eq!(table.take_request().wait_duration, ms(0));
}
