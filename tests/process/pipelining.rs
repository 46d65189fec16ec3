//! Several batches in flight, over a link with a long round trip.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::join_all;
use test_support::{Direction, Proxy, Redis, TEST_TIMEOUT, wait_until};
use tokio::time::sleep;
use tower_lock::Locker;

async fn connect_with_delay(redis: &Redis) -> (Proxy, Locker) {
    let proxy = Proxy::start(redis);
    proxy.set_delay(Duration::from_millis(2));
    let locker = Locker::connect(&proxy.get_url()).await.unwrap();
    locker.lock("first").wait(TEST_TIMEOUT).await.unwrap().release().await.unwrap();
    (proxy, locker)
}

#[tokio::test]
async fn backlog_reaches_store_before_earlier_reply_arrives() {
    let redis = Redis::start();
    let observer = Locker::connect(&redis.get_url()).await.unwrap();
    let (proxy, locker) = connect_with_delay(&redis).await;
    proxy.block_direction(Direction::ToClient);

    tokio::spawn(locker.lock("first").wait(TEST_TIMEOUT).into_future());
    wait_until(async || !observer.inspect("first").await.unwrap().holders.is_empty()).await;
    tokio::spawn(locker.lock_all(0..200).wait(TEST_TIMEOUT).into_future());
    wait_until(async || !observer.inspect(0).await.unwrap().holders.is_empty()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn keys_stay_exclusive_under_faults_with_batches_in_flight() {
    let redis = Redis::start();
    let connections = [connect_with_delay(&redis).await, connect_with_delay(&redis).await];
    let (holder_counts, grant_count) = ([const { AtomicU32::new(0) }; 200], AtomicU32::new(0));
    let run_worker = async |index: usize| {
        for key in (index..).step_by(7).map(|number| number % holder_counts.len()) {
            let guard = connections[index % 2].1.lock(key).wait(TEST_TIMEOUT).await.unwrap();
            assert_eq!(holder_counts[key].fetch_add(1, SeqCst), 0, "key {key} has two holders");
            sleep(Duration::from_millis(1)).await;
            holder_counts[key].fetch_sub(1, SeqCst);
            grant_count.fetch_add(1, SeqCst);
            assert!(!guard.is_lost());
        }
    };
    let inject_faults = async {
        for command in [
            &["PING"][..],
            &["SCRIPT", "FLUSH"],
            &["FLUSHALL"],
            &["CLIENT", "KILL", "TYPE", "pubsub"],
        ] {
            redis.query::<redis::Value>(command);
            let expected = grant_count.load(SeqCst) + 1000;
            wait_until(async || grant_count.load(SeqCst) > expected).await;
        }
    };
    tokio::select! {
        _ = join_all((0..150).map(run_worker)) => unreachable!("the workers never end"),
        () = inject_faults => {}
    }
}
