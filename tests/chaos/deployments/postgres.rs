//! A PostgreSQL primary with an asynchronous standby, both in each process's host list.

use fastrand::Rng;
use test_support::Postgres;

use super::Deployment;

/// In seconds. A short step ends some leases and not others.
const CLOCK_STEPS: [i32; 5] = [-3600, -1, 1, 8, 7200];

pub struct PostgresPair {
    primary: Postgres,
    standby: Postgres,
}

#[derive(Clone, Copy, Debug)]
pub enum PostgresFault {
    Crash,
    /// The primary crashes, the standby is promoted, and the old primary becomes its standby.
    Failover,
    /// The same, but replication stopped some time before.
    LaggingFailover,
    Restart,
    TerminatedBackends,
    Suspended,
    ClockStep(i32),
}

use PostgresFault::*;

impl Deployment for PostgresPair {
    type Fault = PostgresFault;

    fn start() -> Self {
        let primary =
            Postgres::start_with("wal_keep_size = 64MB\nwal_retrieve_retry_interval = 100");
        Self { standby: primary.start_standby(), primary }
    }

    fn list_ports(&self) -> Vec<u16> {
        vec![self.primary.get_port(), self.standby.get_port()]
    }

    fn format_url(&self, get_proxy_port: impl Fn(u16) -> u16) -> String {
        let [first, second] = [&self.primary, &self.standby].map(|s| get_proxy_port(s.get_port()));
        format!("postgres://postgres@127.0.0.1:{first},127.0.0.1:{second}/postgres")
    }

    fn choose_fault(&self, rng: &mut Rng, loses_data: bool) -> PostgresFault {
        let clock_step = ClockStep(rng.choice(CLOCK_STEPS).unwrap());
        let faults = if loses_data {
            [Crash, Crash, Failover, LaggingFailover]
        } else {
            [Restart, TerminatedBackends, Suspended, clock_step]
        };
        rng.choice(faults).unwrap()
    }

    fn is_suspension(fault: PostgresFault) -> bool {
        matches!(fault, Suspended)
    }

    fn get_target_port(&self, _: PostgresFault) -> u16 {
        self.primary.get_port()
    }

    fn prepare_fault(&mut self, fault: PostgresFault) {
        if matches!(fault, LaggingFailover) {
            self.standby.interrupt_replication();
        }
    }

    fn inject_fault(&mut self, fault: PostgresFault) {
        match fault {
            Crash => self.primary.crash(),
            Failover | LaggingFailover => {
                self.primary.crash();
                self.standby.promote_standby();
                std::mem::swap(&mut self.primary, &mut self.standby);
            }
            Restart => self.primary.stop(),
            TerminatedBackends => _ = self.primary.terminate_backends(),
            Suspended => self.primary.suspend_processes(),
            ClockStep(seconds) => _ = self.primary.query(&Postgres::format_clock_step(seconds)),
        }
    }

    fn clear_fault(&mut self, fault: PostgresFault) {
        match fault {
            Crash | Restart => self.primary.restart(),
            Failover | LaggingFailover => self.standby.replicate_from(&self.primary),
            Suspended => self.primary.resume_processes(),
            TerminatedBackends | ClockStep(_) => {}
        }
    }
}
