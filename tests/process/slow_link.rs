//! Requests over a link with a long round trip.

use std::time::Duration;

use futures_util::future::join_all;
use test_support::{Proxy, Redis, TEST_TIMEOUT};
use tokio::time::sleep;
use tower_lock::{LockError, Locker};

const KEY_COUNT: u32 = 30;

/// The requests start and time out at every phase of a round trip and of the polling interval.
async fn assert_busy_keys_are_reported(round_trip: Duration) {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let holder = Locker::connect(&redis.get_url()).await.unwrap();
    let locker = Locker::connect(&proxy.get_url()).await.unwrap();
    let _guards = holder.lock_all(0..KEY_COUNT).wait(TEST_TIMEOUT).await.unwrap();
    proxy.set_delay(round_trip / 2);

    let request_key = async |key: u32| {
        sleep(round_trip * (key % 3) / 3).await;
        let wait = Duration::from_millis(150) * (key / 3 * 3);
        assert_eq!(locker.lock(key).wait(wait).await.err(), Some(LockError::Busy), "{wait:?}");
    };
    let acquire_and_release = async {
        sleep(round_trip / 100).await;
        let guard = locker.lock("free").wait(Duration::ZERO).await.unwrap();
        sleep(round_trip / 100).await;
        guard.release().await.unwrap();
    };
    tokio::join!(join_all((0..KEY_COUNT).map(request_key)), acquire_and_release);
}

#[tokio::test]
async fn busy_key_is_reported_at_round_trip_of_300_ms() {
    assert_busy_keys_are_reported(Duration::from_millis(300)).await;
}

#[tokio::test]
async fn busy_key_is_reported_at_round_trip_of_600_ms() {
    assert_busy_keys_are_reported(Duration::from_millis(600)).await;
}

#[tokio::test]
async fn busy_key_is_reported_at_round_trip_of_one_second() {
    assert_busy_keys_are_reported(Duration::from_secs(1)).await;
}

/// The first batch of a slot move takes four round trips: to the owner, to connect to the importer,
/// and to the importer. Each is far shorter than the batch timeout, but their sum is not.
#[cfg(feature = "cluster")]
#[tokio::test]
async fn holders_keep_locks_when_slots_move() {
    const LEASE: Duration = Duration::from_secs(10);
    let cluster = test_support::Cluster::start();
    let proxies =
        Proxy::start_for_ports(&Vec::from_iter(cluster.iter_nodes().map(Redis::get_port)));
    let url = format!("redis+cluster://127.0.0.1:{}", proxies[0].get_port());
    let locker = Locker::builder().lease(LEASE).connect(&url).await.unwrap();
    let guard = locker.lock("key").wait(TEST_TIMEOUT).await.unwrap();

    proxies.iter().for_each(|proxy| proxy.set_delay(Duration::from_millis(275)));
    locker.inspect("key").await.unwrap();
    let list_hashes = |node: &Redis| node.query::<Vec<String>>(&["KEYS", "*"]);
    for hash in cluster.iter_nodes().flat_map(list_hashes).collect::<Vec<_>>() {
        let slot = cluster.get_slot(&hash);
        cluster.begin_move(slot, (cluster.get_slot_owner(slot) + 1) % 3);
    }
    sleep(LEASE).await;
    assert!(!guard.is_lost());
    guard.release().await.unwrap();
}
