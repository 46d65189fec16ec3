//! A Redis Sentinel deployment.

use std::collections::HashMap;

use crate::Redis;
use crate::wait::block_until;

/// A primary, its replica and three sentinels.
///
/// `down-after-milliseconds` is 10 minutes, so a loaded machine triggers no automatic failover.
pub struct Sentinel {
    pub primary: Redis,
    pub replica: Redis,
    pub sentinels: Vec<Redis>,
}

impl Sentinel {
    /// The primary's name in `sentinel monitor`.
    pub const NAME: &str = "main";

    pub fn start() -> Self {
        Self::start_with(&[], "", &[])
    }

    /// Passes `server_args` to both servers, and `config` and `sentinel_args` to each sentinel.
    pub fn start_with(server_args: &[&str], config: &str, sentinel_args: &[&str]) -> Self {
        let (primary, replica) = (Redis::start_with(server_args), Redis::start_with(server_args));
        replica.replicate_from(&primary);
        let (name, port) = (Self::NAME, primary.get_port());
        let config = format!(
            "sentinel monitor {name} 127.0.0.1 {port} 2\n\
             sentinel down-after-milliseconds {name} 600000\n{config}\n"
        );
        let args = [sentinel_args, &["--sentinel"]].concat();
        let sentinels: Vec<_> = (0..3).map(|_| Redis::start_configured(&config, &args)).collect();
        block_until("the sentinels to discover the replica and each other", || {
            sentinels.iter().all(|sentinel| {
                let info = get_primary_info(sentinel);
                info["num-slaves"] == "1" && info["num-other-sentinels"] == "2"
            })
        });
        Self { primary, replica, sentinels }
    }

    /// The sentinels, as `host:port,host:port,host:port`.
    pub fn get_addresses(&self) -> String {
        self.sentinels.iter().map(Redis::get_address).collect::<Vec<_>>().join(",")
    }

    pub fn get_url(&self) -> String {
        format!("redis+sentinel://{}/{}", self.get_addresses(), Self::NAME)
    }

    /// Promotes the replica, waits until all running sentinels report it, and swaps `primary` and
    /// `replica`. Unless it is killed or paused, the old primary accepts writes for a few seconds.
    pub fn failover(&mut self) {
        let iter_running = || self.sentinels.iter().filter(|sentinel| sentinel.is_running());
        let leader = iter_running().next().expect("no sentinel is running");
        let port = self.replica.get_port().to_string();
        // A sentinel that last saw the replica as a primary, over 8 s ago, would undo its promotion.
        block_until("every sentinel to see the replica in that role", || {
            iter_running().all(|sentinel| {
                let replicas: Vec<HashMap<String, String>> =
                    sentinel.query(&["SENTINEL", "REPLICAS", Self::NAME]);
                replicas.iter().any(|info| info["port"] == port && info["role-reported"] == "slave")
            })
        });
        block_until("the sentinels to report the new primary", || {
            // A sentinel can reject the command, or accept it and then abort the failover.
            let info = get_primary_info(leader);
            if info["port"] != port && !info["flags"].contains("failover_in_progress") {
                _ = leader.try_query::<()>(&["SENTINEL", "FAILOVER", Self::NAME]);
            }
            iter_running().all(|sentinel| get_primary_info(sentinel)["port"] == port)
        });
        std::mem::swap(&mut self.primary, &mut self.replica);
    }
}

/// The fields of `SENTINEL MASTER`.
fn get_primary_info(sentinel: &Redis) -> HashMap<String, String> {
    sentinel.query(&["SENTINEL", "MASTER", Sentinel::NAME])
}
