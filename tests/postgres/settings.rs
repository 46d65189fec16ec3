//! Defaults of a role or a server that change how statements run.

use std::time::Duration;

use futures_util::future::try_join_all;
use test_support::{Postgres, PostgresSchema, TEST_TIMEOUT, wait_until};
use tower_lock::Locker;

use crate::{
    LONG_LEASE, acquire_lock, assert_busy, assert_exclusion, connect_client, connect_locker,
};

fn format_url(schema: &PostgresSchema, settings: &[&str]) -> String {
    let options: String = settings.iter().map(|setting| format!(" -c{setting}")).collect();
    format!("{}&options=-csearch_path={}{options}", schema.get_url(), schema.name)
}

/// Any failed call closes its connection, so the backends are unchanged only if none has failed.
async fn assert_no_call_fails(settings: &[&str]) {
    let schema = PostgresSchema::create();
    let url = format_url(&schema, settings);
    let lockers = try_join_all((0..4).map(|_| Locker::connect(&url))).await.unwrap();
    let list_backends = || {
        schema.query(
            "SELECT pid FROM pg_stat_activity WHERE application_name = current_schema ORDER BY 1",
        )
    };
    let initial_backends = list_backends();

    // The calls wait for this transaction for longer than the timeouts in `settings`.
    let client =
        connect_client(&schema.get_url().replace("application_name=", "application_name=x")).await;
    client.batch_execute("BEGIN; SELECT tower_lock_load_header()").await.unwrap();
    let run_pairs = async |locker: &Locker| {
        for _ in 0..25 {
            locker.lock("key").wait(TEST_TIMEOUT).await?.release().await?;
        }
        Ok::<_, tower_lock::LockError>(())
    };
    let end_transaction = client.batch_execute("SELECT pg_sleep(0.4); COMMIT");
    let (pairs, ended) = tokio::join!(try_join_all(lockers.iter().map(run_pairs)), end_transaction);
    assert!(pairs.is_ok() && ended.is_ok(), "{pairs:?} {ended:?}");
    assert_eq!(list_backends(), initial_backends);
}

#[tokio::test]
async fn serializable_default_fails_no_call() {
    assert_no_call_fails(&["default_transaction_isolation=serializable"]).await;
}

#[tokio::test]
async fn short_timeouts_fail_no_call() {
    assert_no_call_fails(&[
        "statement_timeout=250",
        "lock_timeout=1",
        "idle_in_transaction_session_timeout=1",
        "standard_conforming_strings=off",
    ])
    .await;
}

#[tokio::test]
async fn holder_keeps_lock_when_idle_sessions_are_closed() {
    let schema = PostgresSchema::create();
    let holder =
        connect_locker(&format_url(&schema, &["idle_session_timeout=200"]), LONG_LEASE).await;
    let guard = acquire_lock(&holder, "key").await;
    let mut backends = std::collections::HashSet::new();
    wait_until(async || {
        let sql = "SELECT pid FROM pg_stat_activity WHERE application_name = current_schema";
        backends.extend(schema.query(sql).lines().map(String::from));
        backends.len() >= 3
    })
    .await;
    assert_busy(&Locker::connect(&schema.get_url()).await.unwrap(), "key").await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn missing_synchronous_standby_delays_no_lock() {
    let server = Postgres::start_with("synchronous_standby_names = 'missing'");
    let connect = async || connect_locker(&server.get_url(), Duration::from_secs(10)).await;
    assert_exclusion(&connect().await, &connect().await).await;
}

#[tokio::test]
async fn read_only_default_is_named_in_the_error() {
    let url = format_url(&PostgresSchema::create(), &["default_transaction_read_only=on"]);
    let error = Locker::connect(&url).await.unwrap_err();
    assert!(error.to_string().contains("default_transaction_read_only"), "{error}");
}

/// `NOTIFY` takes a database-wide lock at commit, after the function has returned.
#[tokio::test]
async fn short_lock_timeout_does_not_fail_handoff() {
    let server =
        Postgres::start_with("synchronous_standby_names = absent\nsynchronous_commit = local");
    let url = format!("{}?options=-clock_timeout=1", server.get_url());
    let holder = connect_locker(&url, LONG_LEASE).await;
    let waiter = connect_locker(&url, LONG_LEASE).await;
    let guard = acquire_lock(&holder, "key").await;
    let request = tokio::spawn(waiter.lock("key").wait(TEST_TIMEOUT).into_future());
    wait_until(async || !holder.inspect("key").await.unwrap().waiters.is_empty()).await;

    // This commit keeps that lock while it waits for the standby.
    let client = connect_client(&server.get_url()).await;
    let sql = "SET synchronous_commit = on; CREATE TABLE logged (); NOTIFY other";
    tokio::spawn(async move { client.batch_execute(sql).await });
    let has_backend = |condition: &str| {
        server.query(&format!("SELECT count(*) > 0 FROM pg_stat_activity WHERE {condition}")) == "t"
    };
    wait_until(async || has_backend("wait_event = 'SyncRep'")).await;
    drop(guard);
    let is_blocked = "wait_event = 'object' AND clock_timestamp() - query_start > '200 ms'";
    wait_until(async || has_backend(is_blocked)).await;
    server
        .query("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    _ = request.await.unwrap().unwrap();
}
