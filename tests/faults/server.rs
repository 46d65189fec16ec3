//! Faults in which the server keeps its data, but fails commands or does not reply.

use std::time::{Duration, Instant};

use test_support::ServerFault::{self, *};
use test_support::{Redis, await_with_timeout, wait_until};
use tokio::{task::spawn_blocking, time::sleep};

use crate::fixture::*;

async fn assert_lock_survives_short_fault(fault: ServerFault) {
    let mut fixture = Fixture::new(LEASE).await;
    let contended = fixture.contend_key().await;
    fixture.redis.inject_fault(fault);
    // Ensures that at least one batch fails.
    assert!(fixture.holder.inspect(KEY).await.is_err());
    sleep(Duration::from_millis(200)).await;
    fixture.redis.clear_fault(fault);
    fixture.assert_lock_survives(contended).await;
}

async fn assert_unavailable_during_fault(fault: ServerFault, expected_cause: &str) {
    let mut fixture = Fixture::new(SHORT_LEASE).await;
    let contended = fixture.contend_key().await;
    fixture.redis.inject_fault(fault);

    let (held_cause, free_cause) = tokio::join!(
        assert_unavailable(&fixture.contender, KEY),
        assert_unavailable(&fixture.contender, "free")
    );
    assert!(held_cause.contains(expected_cause), "{held_cause}");
    assert!(free_cause.contains(expected_cause), "{free_cause}");
    await_with_timeout(contended.guard.lost()).await;
    assert!(!contended.waiter.is_finished());

    fixture.redis.clear_fault(fault);
    _ = contended.assert_takeover().await;
    fixture.wait_for_recovery().await;
}

#[tokio::test]
async fn holder_keeps_lock_when_server_is_briefly_out_of_memory() {
    assert_lock_survives_short_fault(OutOfMemory).await;
}

#[tokio::test]
async fn holder_keeps_lock_when_server_is_briefly_read_only() {
    assert_lock_survives_short_fault(ReadOnly).await;
}

#[tokio::test]
async fn holder_keeps_lock_when_server_is_briefly_suspended() {
    assert_lock_survives_short_fault(Suspended).await;
}

/// The store cancels the suspension as a step of its clock, so its copy of the lease has not expired.
#[tokio::test]
async fn lock_that_was_lost_while_server_was_suspended_is_released_when_it_resumes() {
    let mut fixture = Fixture::new(LEASE).await;
    let contended = fixture.contend_key().await;
    fixture.holder.inspect(KEY).await.unwrap();
    fixture.redis.inject_fault(Suspended);
    await_with_timeout(contended.guard.lost()).await;

    fixture.redis.clear_fault(Suspended);
    let resumed_at = Instant::now();
    let _guard = await_grant(contended.waiter).await;
    assert!(resumed_at.elapsed() < TIMING_TOLERANCE, "the grant took {:?}", resumed_at.elapsed());
}

#[tokio::test]
async fn store_is_unavailable_while_server_is_out_of_memory() {
    assert_unavailable_during_fault(OutOfMemory, "OOM").await;
}

#[tokio::test]
async fn connect_to_full_server_is_not_a_configuration_error() {
    let mut redis = Redis::start();
    redis.inject_fault(OutOfMemory);
    let result = tower_lock::Locker::connect(&redis.get_url()).await;
    std::assert_matches!(result, Err(tower_lock::LockError::Unavailable { .. }));
}

#[tokio::test]
async fn store_is_unavailable_while_server_is_read_only() {
    assert_unavailable_during_fault(ReadOnly, "replica").await;
}

#[tokio::test]
async fn store_is_unavailable_while_server_is_suspended() {
    assert_unavailable_during_fault(Suspended, "timed out").await;
}

#[tokio::test]
async fn store_is_unavailable_while_server_is_shut_down() {
    assert_unavailable_during_fault(Restart, "127.0.0.1").await;
}

#[tokio::test]
async fn store_is_unavailable_while_server_is_loading() {
    // Loading takes 100 ms for each of 80 keys. Redis replies to clients after every 2 MB loaded.
    let redis = Redis::start_with(&["--key-load-delay", "100000", "--rdbcompression", "no"]);
    let fill_script = "for i = 1, 80 do redis.call('SETRANGE', i, 2 ^ 20, 'x') end";
    redis.query::<()>(&["EVAL", fill_script, "0"]);
    let fixture = Fixture::from_server(redis, SHORT_LEASE).await;
    let contended = fixture.contend_key().await;

    let Fixture { mut redis, contender, proxy: _proxy, .. } = fixture;
    redis.stop();
    let restart_task = spawn_blocking(move || {
        redis.restart();
        redis
    });
    let is_loading = |error: tower_lock::LockError| error.to_string().contains("LOADING");
    wait_until(async || contender.inspect(KEY).await.is_err_and(is_loading)).await;
    assert_unavailable(&contender, "free").await;

    let _redis = restart_task.await.unwrap();
    _ = contended.assert_takeover().await;
}

#[tokio::test]
async fn holder_keeps_lock_and_connection_after_script_flush() {
    let mut fixture = Fixture::new(LONG_LEASE).await;
    let ContendedKey { guard, waiter } = fixture.contend_key().await;
    let (token, connection_count) = (guard.token(), fixture.proxy.get_connection_count());

    fixture.inject_and_clear_fault(ScriptFlush);
    assert_eq!(fixture.holder.inspect(KEY).await.unwrap().waiters.len(), 1);
    fixture.inject_and_clear_fault(ScriptFlush);
    guard.release().await.unwrap();

    assert!(await_grant(waiter).await.token() > token);
    assert_eq!(fixture.proxy.get_connection_count(), connection_count);
}
