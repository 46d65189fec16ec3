//! A Redis Cluster of three shards, each with one replica.

use fastrand::Rng;
use test_support::{Cluster, ServerFault};

use self::ClusterFault::*;
use super::{Deployment, redis::choose_primary_fault};

#[derive(Clone, Copy, Debug)]
pub enum ClusterFault {
    Primary(ServerFault),
    ReplicaSuspended,
    /// The slot's keys move at once, and its ownership when the fault is cleared.
    SlotMove {
        slot: u16,
        target_shard: usize,
    },
    /// The old primary resumes with the commands that it has been sent meanwhile.
    FailoverFromSuspendedPrimary,
    FailoverFromLivePrimary,
    FailoverFromKilledPrimary,
}

impl Deployment for Cluster {
    /// With the index of its shard.
    type Fault = (ClusterFault, usize);

    /// Each process renews 16 leases, and confirms the primary for each.
    const LEASE_FACTOR: u32 = 4;

    fn start() -> Self {
        Cluster::start_with_replicas()
    }

    fn list_ports(&self) -> Vec<u16> {
        self.iter_nodes().map(|node| node.get_port()).collect()
    }

    fn format_url(&self, get_proxy_port: impl Fn(u16) -> u16) -> String {
        let ports = self.get_primaries().iter().map(|node| get_proxy_port(node.get_port()));
        let addresses: Vec<_> = ports.map(|port| format!("127.0.0.1:{port}")).collect();
        format!("redis+cluster://{}", addresses.join(","))
    }

    fn choose_fault(&self, rng: &mut Rng, loses_data: bool) -> Self::Fault {
        let shard_count = self.get_primaries().len();
        let shard = rng.usize(..shard_count);
        let mut hashes: Vec<String> = self.get_primaries()[shard].query(&["KEYS", "*"]);
        hashes.sort();
        let fault = match (loses_data, rng.u8(..5), rng.choice(hashes)) {
            (true, 0, _) => FailoverFromSuspendedPrimary,
            (true, 1, _) => FailoverFromLivePrimary,
            (true, 2, _) => FailoverFromKilledPrimary,
            (false, 0, _) => ReplicaSuspended,
            (false, 1 | 2, Some(hash)) => {
                let target_shard = (shard + rng.usize(1..shard_count)) % shard_count;
                SlotMove { slot: self.get_slot(&hash), target_shard }
            }
            _ => Primary(choose_primary_fault(rng, loses_data)),
        };
        (fault, shard)
    }

    fn is_suspension((fault, _): Self::Fault) -> bool {
        matches!(fault, Primary(ServerFault::Suspended))
    }

    fn get_target_port(&self, (_, shard): Self::Fault) -> u16 {
        self.get_primaries()[shard].get_port()
    }

    fn prepare_fault(&mut self, (fault, shard): Self::Fault) {
        let primary = &self.get_primaries()[shard];
        match fault {
            Primary(fault) => primary.prepare_fault(fault),
            ReplicaSuspended | SlotMove { .. } => {}
            _ => self.get_replica(shard).wait_for_sync(primary),
        }
    }

    fn inject_fault(&mut self, (fault, shard): Self::Fault) {
        match fault {
            Primary(fault) => self.get_primary_mut(shard).inject_fault(fault),
            ReplicaSuspended => self.get_replica(shard).pause(),
            SlotMove { slot, target_shard } => self.begin_move(slot, target_shard),
            FailoverFromSuspendedPrimary => {
                self.get_primaries()[shard].pause();
                self.promote(shard);
            }
            FailoverFromLivePrimary => self.promote(shard),
            FailoverFromKilledPrimary => self.failover(shard),
        }
    }

    fn clear_fault(&mut self, (fault, shard): Self::Fault) {
        match fault {
            Primary(fault) => self.get_primary_mut(shard).clear_fault(fault),
            ReplicaSuspended => self.get_replica(shard).resume(),
            SlotMove { slot, target_shard } => self.finish_move(slot, target_shard),
            _ => self.rejoin_demoted_primary(shard),
        }
        // A restarted primary rejects writes for 2 s.
        self.wait_for_convergence();
    }
}
