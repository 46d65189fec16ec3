//! Redis Cluster: discovery, failover and resharding.

use std::assert_matches;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use test_support::{Cluster, Proxy, Redis, TEST_TIMEOUT};
use tower_lock::{LockError, LockGuard, Locker};

use crate::contention::ContentionWorkload;
use crate::documented_acl::{create_minimal_user, get_extra_rules, get_recommended_rules};
use crate::{
    assert_connect_error, assert_locks_work, assert_setup_error, connect, connect_with_short_lease,
};

/// Returns a URL with only `node`, so that the locker must discover the other nodes.
fn build_seed_url(node: &Redis) -> String {
    format!("redis+cluster://{}", node.get_address())
}

fn list_hashes(node: &Redis) -> Vec<String> {
    node.query(&["KEYS", "*"])
}

async fn lock_keys(locker: &Locker, name: &str) -> Vec<LockGuard> {
    let lock_key = |key| locker.lock((name, key)).wait(TEST_TIMEOUT).into_future();
    try_join_all((0..100).map(lock_key)).await.unwrap()
}

/// Asserts that `contender` acquires the key of a guard in `guards` only if that guard is lost.
async fn assert_exclusive(guards: &[LockGuard], contender: &Locker) {
    let attempts = guards.iter().enumerate().map(async |(key, guard)| {
        match contender.lock(("held", key)).wait(Duration::ZERO).await {
            Ok(next) => assert!(guard.is_lost() && next.token() > guard.token(), "key {key}"),
            Err(error) => assert_matches!(error, LockError::Busy | LockError::Unavailable { .. }),
        }
    });
    join_all(attempts).await;
}

#[tokio::test]
async fn keys_with_same_hash_tag_are_distributed_across_shards() {
    let cluster = Cluster::start();
    let locker = connect(&cluster.get_url()).await;
    let count_fields = |node: &Redis| -> usize {
        list_hashes(node).iter().map(|hash| node.query::<usize>(&["HLEN", hash])).sum()
    };
    let initial_counts: Vec<_> = cluster.get_primaries().iter().map(count_fields).collect();
    let _guards = lock_keys(&locker, "{same}").await;
    for (node, initial_count) in cluster.get_primaries().iter().zip(initial_counts) {
        let key_count = count_fields(node) - initial_count;
        assert!(key_count >= 20, "a shard has only {key_count} of 100 keys");
    }

    let tagged = Locker::builder().prefix("{same}").connect(&cluster.get_url()).await;
    assert_setup_error(tagged, "braces");
}

#[tokio::test]
async fn cluster_is_discovered_from_any_reachable_node() {
    let cluster = Cluster::start_with_replicas();
    let mut killed = Redis::start();
    killed.kill();
    let replica = cluster.get_replica(2);
    let first = connect(&format!("{},{}", build_seed_url(&killed), replica.get_address())).await;
    let second = connect(&build_seed_url(&cluster.get_primaries()[0])).await;
    let guards = lock_keys(&first, "held").await;
    assert_exclusive(&guards, &second).await;
    assert!(!guards.iter().any(LockGuard::is_lost));
}

#[tokio::test]
async fn credentials_apply_to_every_node_and_cluster_commands_are_optional() {
    let cluster = Cluster::start();
    for node in cluster.iter_nodes() {
        node.query::<()>(&["ACL", "SETUSER", "ann", "on", ">secret", "~*", "+@all", "-cluster"]);
        node.query::<()>(&["ACL", "SETUSER", "default", "-@scripting"]);
    }
    let url = build_seed_url(&cluster.get_primaries()[0]);
    assert_locks_work(&url.replace("://", "://ann:secret@")).await;
}

#[tokio::test]
async fn cluster_url_of_standalone_server_returns_setup_error() {
    assert_connect_error(&build_seed_url(&Redis::start()), "not part of a cluster").await;
}

/// Runs `change` on a blocking thread, so that the workload keeps running.
async fn change_cluster(
    mut cluster: Cluster,
    change: impl FnOnce(&mut Cluster) + Send + 'static,
) -> Cluster {
    let change = move || {
        change(&mut cluster);
        cluster
    };
    tokio::task::spawn_blocking(change).await.unwrap()
}

/// Fails shard 0 over to a replica that has not replicated the held keys.
async fn assert_survives_failover(failover: fn(&mut Cluster)) {
    let cluster = Cluster::start_with_replicas();
    let url = build_seed_url(&cluster.get_primaries()[0]);
    let first = connect_with_short_lease(&url).await;
    let second = connect_with_short_lease(&url).await;
    let mut workload = ContentionWorkload::start([&first, &second]).await;
    cluster.get_replica(0).interrupt_replication();
    let guards = lock_keys(&first, "held").await;

    let _cluster = change_cluster(cluster, failover).await;
    assert_exclusive(&guards, &second).await;
    workload.assert_progress().await;
    assert_exclusive(&guards, &second).await;
    drop(guards);
    lock_keys(&second, "held").await;
}

#[tokio::test]
async fn locks_survive_failover_when_only_seed_node_is_killed() {
    assert_survives_failover(|cluster| cluster.failover(0)).await;
}

#[tokio::test]
async fn locks_survive_failover_when_primary_is_suspended() {
    assert_survives_failover(|cluster| {
        cluster.get_primaries()[0].pause();
        cluster.promote(0);
    })
    .await;
}

#[tokio::test]
async fn holders_keep_locks_during_resharding() {
    let cluster = Cluster::start();
    for node in cluster.iter_nodes() {
        create_minimal_user(node, &[get_recommended_rules(), get_extra_rules("Cluster")].concat());
    }
    let url = cluster.get_url().replace("://", "://locks:secret@");
    // No lock may be lost in this test, so it uses the default lease, not `SHORT_LEASE`.
    let (first, second) = (connect(&url).await, connect(&url).await);
    let mut workload = ContentionWorkload::start([&first, &second]).await;
    let guards = lock_keys(&first, "held").await;
    let hashes = list_hashes(&cluster.get_primaries()[0]);
    let slots: Vec<_> = hashes.iter().map(|hash| cluster.get_slot(hash)).collect();
    assert!(!slots.is_empty());

    let moved_slots = slots.clone();
    let begin = move |cluster: &mut Cluster| {
        moved_slots.iter().for_each(|&slot| cluster.begin_move(slot, 1))
    };
    let cluster = change_cluster(cluster, begin).await;
    workload.assert_progress().await;
    assert_exclusive(&guards, &second).await;

    let finish =
        move |cluster: &mut Cluster| slots.iter().for_each(|&slot| cluster.finish_move(slot, 1));
    let cluster = change_cluster(cluster, finish).await;
    workload.assert_progress().await;
    assert_exclusive(&guards, &second).await;
    assert_eq!(list_hashes(&cluster.get_primaries()[0]), [""; 0]);
    for node in cluster.iter_nodes() {
        assert_eq!(node.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
    }
    try_join_all(guards.into_iter().map(LockGuard::release)).await.unwrap();
}

/// The batch timeout of 2 s covers a redirect and the connection to the owner, but not the script too.
#[tokio::test]
async fn batch_that_times_out_after_redirect_is_sent_again_to_owner() {
    let cluster = Cluster::start();
    let ports = Vec::from_iter(cluster.get_primaries().iter().map(Redis::get_port));
    let proxies = Proxy::start_for_ports(&ports);
    proxies.iter().for_each(|proxy| proxy.set_delay(Duration::from_millis(200)));
    let url = format!("redis+cluster://127.0.0.1:{}", proxies[0].get_port());
    lock_keys(&Locker::builder().connect_lazy(&url).unwrap(), "key").await;
}
