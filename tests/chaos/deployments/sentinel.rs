//! A primary with one replica and three sentinels.

use fastrand::Rng;
use test_support::{Sentinel, ServerFault};

use self::SentinelFault::*;
use super::{Deployment, redis::choose_primary_fault};

#[derive(Clone, Copy, Debug)]
pub enum SentinelFault {
    Primary(ServerFault),
    ReplicaSuspended,
    SentinelSuspended(usize),
    /// The old primary accepts writes until the fault is cleared.
    FailoverFromLivePrimary,
    FailoverFromKilledPrimary,
}

impl Deployment for Sentinel {
    type Fault = SentinelFault;

    fn start() -> Self {
        let deployment = Sentinel::start();
        for sentinel in &deployment.sentinels {
            // By default, a sentinel does nothing for 30 s after a suspension, and reads each
            // server's role every 10 s. Redis 6.2 lacks this command.
            for (name, period_ms) in [("tilt-period", "100"), ("info-period", "500")] {
                _ = sentinel.try_query::<()>(&["SENTINEL", "DEBUG", name, period_ms]);
            }
        }
        deployment
    }

    fn list_ports(&self) -> Vec<u16> {
        let servers = self.sentinels.iter().chain([&self.primary, &self.replica]);
        servers.map(|server| server.get_port()).collect()
    }

    fn format_url(&self, get_proxy_port: impl Fn(u16) -> u16) -> String {
        let ports = self.sentinels.iter().map(|sentinel| get_proxy_port(sentinel.get_port()));
        let addresses: Vec<_> = ports.map(|port| format!("127.0.0.1:{port}")).collect();
        format!("redis+sentinel://{}/{}", addresses.join(","), Self::NAME)
    }

    fn choose_fault(&self, rng: &mut Rng, loses_data: bool) -> SentinelFault {
        match (loses_data, rng.u8(..5)) {
            (true, 0 | 1) => FailoverFromLivePrimary,
            (true, 2) => FailoverFromKilledPrimary,
            (false, 0) => ReplicaSuspended,
            (false, 1) => SentinelSuspended(rng.usize(..self.sentinels.len())),
            _ => Primary(choose_primary_fault(rng, loses_data)),
        }
    }

    fn is_suspension(fault: SentinelFault) -> bool {
        matches!(fault, Primary(ServerFault::Suspended))
    }

    fn get_target_port(&self, _: SentinelFault) -> u16 {
        self.primary.get_port()
    }

    fn prepare_fault(&mut self, fault: SentinelFault) {
        match fault {
            Primary(fault) => self.primary.prepare_fault(fault),
            FailoverFromLivePrimary | FailoverFromKilledPrimary => {
                self.replica.wait_for_sync(&self.primary);
            }
            ReplicaSuspended | SentinelSuspended(_) => {}
        }
    }

    fn inject_fault(&mut self, fault: SentinelFault) {
        match fault {
            Primary(fault) => self.primary.inject_fault(fault),
            ReplicaSuspended => self.replica.pause(),
            SentinelSuspended(index) => self.sentinels[index].pause(),
            FailoverFromLivePrimary => {
                self.primary.query::<()>(&["ACL", "SETUSER", "default", "-slaveof", "-replicaof"]);
                self.failover();
            }
            FailoverFromKilledPrimary => {
                self.primary.kill();
                self.failover();
            }
        }
    }

    fn clear_fault(&mut self, fault: SentinelFault) {
        match fault {
            Primary(fault) => return self.primary.clear_fault(fault),
            ReplicaSuspended => return self.replica.resume(),
            SentinelSuspended(index) => return self.sentinels[index].resume(),
            FailoverFromLivePrimary => self.replica.query(&["ACL", "SETUSER", "default", "+@all"]),
            FailoverFromKilledPrimary => self.replica.restart(),
        }
        self.replica.query(&["REPLICAOF", "127.0.0.1", &self.primary.get_port().to_string()])
    }
}
