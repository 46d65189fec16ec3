//! Single faults, each with a new process at the worst moment.

use std::time::Duration;

use test_support::{Direction, Postgres, PostgresSchema, Proxy, TEST_TIMEOUT, wait_until};
use tower_lock::{LockGuard, Locker};

use crate::{LONG_LEASE, acquire_lock, assert_busy, connect_locker, spawn_waiter};

/// For a holder that must lose its lock.
const SHORT_LEASE: Duration = Duration::from_secs(4);

/// A locker behind a proxy, with the lock on "key".
async fn connect_holder(server: &Postgres, lease: Duration) -> (Locker, LockGuard, Proxy) {
    let proxy = Proxy::start_for_port(server.get_port());
    let locker = connect_locker(&Postgres::format_url(proxy.get_port()), lease).await;
    let guard = acquire_lock(&locker, "key").await;
    (locker, guard, proxy)
}

/// A new process on `server` gets "key" only after `stale` is lost.
async fn assert_new_process_waits(server: &Postgres, lease: Duration, stale: &LockGuard) {
    let successor = acquire_lock(&connect_locker(&server.get_url(), lease).await, "key").await;
    assert!(stale.is_lost());
    assert!(successor.token() > stale.token());
}

#[tokio::test]
async fn crash_keeps_holders_and_grace_period_ends_when_they_resync() {
    let mut server = Postgres::start();
    let (_holder, guard, _proxy) = connect_holder(&server, LONG_LEASE).await;
    connect_locker(&server.get_url(), LONG_LEASE).await.shutdown().await.unwrap();
    server.crash();
    server.restart();

    let locker = connect_locker(&server.get_url(), LONG_LEASE).await;
    assert!(acquire_lock(&locker, "other").await.token() > guard.token());
    assert_busy(&locker, "key").await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn new_process_after_crash_waits_for_an_unreachable_holder() {
    let mut server = Postgres::start();
    let (_holder, guard, proxy) = connect_holder(&server, SHORT_LEASE).await;
    proxy.refuse_connections();
    server.crash();
    server.restart();
    assert_eq!(server.query("SELECT count(*) FROM tower_lock_claims"), "0");
    assert_new_process_waits(&server, SHORT_LEASE / 4, &guard).await;
}

#[tokio::test]
async fn unreachable_member_is_removed_when_the_grace_period_ends() {
    let mut server = Postgres::start();
    let survivor = connect_locker(&server.get_url(), LONG_LEASE).await;
    // The grace period ends less than a sweep interval after a poll of the waiter.
    let proxy = Proxy::start_for_port(server.get_port());
    let url = Postgres::format_url(proxy.get_port());
    let _unreachable = connect_locker(&url, Duration::from_millis(2200)).await;
    proxy.refuse_connections();
    server.crash();
    server.restart();

    let _guard = acquire_lock(&survivor, "key").await;
    assert_eq!(server.query("SELECT count(*) FROM tower_lock_members"), "1");
}

#[tokio::test]
async fn clean_restart_keeps_claims_and_starts_no_grace_period() {
    let mut server = Postgres::start();
    let (_holder, guard, proxy) = connect_holder(&server, LONG_LEASE).await;
    proxy.refuse_connections();
    server.restart();

    let locker = connect_locker(&server.get_url(), LONG_LEASE).await;
    drop(acquire_lock(&locker, "other").await);
    assert_busy(&locker, "key").await;
    proxy.clear_faults();
    guard.release().await.unwrap();
}

#[tokio::test]
async fn holder_follows_a_promoted_standby_and_keeps_its_lock() {
    let mut primary = Postgres::start();
    let standby = primary.start_standby();
    let (first_port, second_port) = (primary.get_port(), standby.get_port());
    let url = format!("postgres://postgres@127.0.0.1:{first_port},127.0.0.1:{second_port}");
    let holder = connect_locker(&url, 2 * SHORT_LEASE).await;
    let guard = acquire_lock(&holder, "key").await;
    primary.crash();
    standby.promote_standby();

    let locker = connect_locker(&url, SHORT_LEASE).await;
    drop(acquire_lock(&locker, "other").await);
    assert_busy(&locker, "key").await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn new_process_on_a_lagging_standby_waits_for_an_unreplicated_holder() {
    for has_schema in [true, false] {
        let mut primary = Postgres::start();
        if has_schema {
            connect_locker(&primary.get_url(), SHORT_LEASE).await.shutdown().await.unwrap();
        }
        let standby = primary.start_standby();
        standby.interrupt_replication();
        let (_holder, guard, _proxy) = connect_holder(&primary, SHORT_LEASE).await;
        primary.crash();
        standby.promote_standby();
        assert_new_process_waits(&standby, SHORT_LEASE, &guard).await;
    }
}

#[tokio::test]
async fn survivor_reports_an_unreplicated_holder_to_the_promoted_standby() {
    for is_leaving in [false, true] {
        let mut primary = Postgres::start();
        let standby = primary.start_standby();
        standby.interrupt_replication();
        let (first_port, second_port) = (primary.get_port(), standby.get_port());
        let url = format!("postgres://postgres@127.0.0.1:{first_port},127.0.0.1:{second_port}");
        let survivor = connect_locker(&url, LONG_LEASE).await;
        let (_holder, guard, _proxy) = connect_holder(&primary, SHORT_LEASE).await;
        survivor.inspect("key").await.unwrap();
        primary.crash();
        if is_leaving {
            // This fails, and the next call leaves.
            survivor.shutdown().await.unwrap_err();
        }
        standby.promote_standby();
        if is_leaving {
            wait_until(async || survivor.shutdown().await.is_ok()).await;
        } else {
            wait_until(async || survivor.inspect("key").await.is_ok()).await;
        }
        assert_new_process_waits(&standby, SHORT_LEASE / 4, &guard).await;
    }
}

#[tokio::test]
async fn dropped_schema_is_created_again_and_holders_resync() {
    let schema = PostgresSchema::create();
    let holder = connect_locker(&schema.get_url(), SHORT_LEASE).await;
    let guard = acquire_lock(&holder, "key").await;
    let name = &schema.name;
    schema.query(&format!(
        "SELECT tower_lock_load_header(); DROP SCHEMA {name} CASCADE; CREATE SCHEMA {name}"
    ));
    assert!(acquire_lock(&holder, "other").await.token() > guard.token());
    assert_busy(&connect_locker(&schema.get_url(), SHORT_LEASE).await, "key").await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn terminated_backends_lose_no_lock_and_no_waiter() {
    let server = Postgres::start();
    let (_holder, guard, _proxy) = connect_holder(&server, LONG_LEASE).await;
    let contender = connect_locker(&server.get_url(), LONG_LEASE).await;
    let waiter = spawn_waiter(&contender, "key").await;
    assert_eq!(server.terminate_backends(), 2);

    drop(acquire_lock(&contender, "other").await);
    assert!(!waiter.is_finished());
    guard.release().await.unwrap();
    drop(waiter.await.unwrap().unwrap());
}

#[tokio::test]
async fn holder_on_a_silent_link_loses_its_lock_first() {
    let server = Postgres::start();
    let (_holder, guard, proxy) = connect_holder(&server, SHORT_LEASE).await;
    proxy.block_traffic();
    assert_new_process_waits(&server, SHORT_LEASE, &guard).await;
}

#[tokio::test]
async fn client_that_reads_no_reply_blocks_no_other() {
    let schema = PostgresSchema::create();
    let proxy = Proxy::start_for_port(schema.server.get_port());
    let stalled = connect_locker(&schema.format_url(proxy.get_port()), LONG_LEASE).await;
    let other = connect_locker(&schema.get_url(), LONG_LEASE).await;
    proxy.block_direction(Direction::ToClient);
    let _request = tokio::spawn(stalled.lock("key").wait(TEST_TIMEOUT).into_future());
    wait_until(async || !other.inspect("key").await.unwrap().holders.is_empty()).await;
    drop(acquire_lock(&other, "other").await);
}

#[tokio::test]
async fn clock_step_expires_no_lease_whichever_process_sees_it_first() {
    let schema = PostgresSchema::create();
    let holder = connect_locker(&schema.get_url(), LONG_LEASE).await;
    let guard = acquire_lock(&holder, "key").await;
    for seconds in [7200, -14_400] {
        schema.query(&Postgres::format_clock_step(seconds));
        let locker = connect_locker(&schema.get_url(), LONG_LEASE).await;
        assert_busy(&locker, "key").await;
        schema.query(&Postgres::format_clock_step(seconds));
        assert_busy(&locker, "key").await;
        assert!(acquire_lock(&locker, "other").await.token() > guard.token());
    }
    guard.release().await.unwrap();
}

#[tokio::test]
async fn tokens_grow_after_a_crash_with_the_clock_behind_and_no_survivor() {
    let mut server = Postgres::start();
    let get_token = async |url: String| {
        let locker = connect_locker(&url, LONG_LEASE).await;
        let token = acquire_lock(&locker, "key").await.token();
        locker.shutdown().await.unwrap();
        token
    };
    get_token(server.get_url()).await;
    // The crash loses this offset.
    server.query(&Postgres::format_clock_step(86_400));
    let last_token = get_token(server.get_url()).await;
    server.crash();
    server.restart();
    assert!(get_token(server.get_url()).await > last_token);
}
