//! A server that the lock's own entries have filled to `maxmemory`.

use futures_util::future::try_join_all;
use test_support::{LOCK_HASH, Proxy, Redis, TEST_TIMEOUT, wait_until};
use tower_lock::{LockGuard, Locker};

use crate::fixture::*;

const KEY_COUNT: usize = 24_000;
const CHUNK_SIZE: usize = 4000;

/// Acquires about 3 MB of entries, and sets `maxmemory` so that they exceed it.
async fn fill_server(redis: &Redis, locker: &Locker) -> Vec<LockGuard> {
    let mut guards = Vec::new();
    // In chunks, to stay below `max_waiters`.
    for first_key in (0..KEY_COUNT).step_by(CHUNK_SIZE) {
        let keys = first_key..first_key + CHUNK_SIZE;
        let requests = keys.map(|key| locker.lock(key).wait(TEST_TIMEOUT).into_future());
        guards.extend(try_join_all(requests).await.unwrap());
    }
    // `used_memory` later shrinks by the client buffers, and in Redis 8 by Lua's garbage too.
    let max_memory = redis.get_info_field::<u64>("used_memory").unwrap() - 1_000_000;
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", &max_memory.to_string()]);
    assert!(redis.try_query::<()>(&["SET", "other", "value"]).is_err());
    guards
}

async fn assert_server_recovers(redis: &Redis, locker: &Locker) {
    locker.lock(KEY).wait(TEST_TIMEOUT).await.unwrap().release().await.unwrap();
    wait_until(async || redis.query::<usize>(&["HLEN", LOCK_HASH]) < 10).await;
    redis.query::<()>(&["SET", "other", "value"]);
}

#[tokio::test]
async fn releases_free_full_server_behind_rejected_requests() {
    let redis = Redis::start();
    let locker = connect_locker(&redis.get_url(), LONG_LEASE).await;
    let guards = fill_server(&redis, &locker).await;
    // More than one batch in each shard, so that every batch starts with failed updates.
    let requests: Vec<_> = (KEY_COUNT..KEY_COUNT + 6000)
        .map(|key| tokio::spawn(locker.lock(key).wait(TEST_TIMEOUT).into_future()))
        .collect();
    let cause = assert_unavailable(&locker, "free").await;
    assert!(cause.contains("OOM"), "{cause}");
    // Each batch starts at the next of 16 shards.
    let script_count = redis.get_script_count();
    wait_until(async || redis.get_script_count() > script_count + 16).await;

    requests.iter().for_each(|request| request.abort());
    drop(guards);
    assert_server_recovers(&redis, &locker).await;
}

#[tokio::test]
async fn sweep_frees_full_server_after_holder_has_become_unreachable() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let holder = connect_locker(&proxy.get_url(), SHORT_LEASE).await;
    let contender = connect_locker(&redis.get_url(), SHORT_LEASE).await;
    let _guards = fill_server(&redis, &holder).await;
    proxy.block_traffic();
    assert_server_recovers(&redis, &contender).await;
}
