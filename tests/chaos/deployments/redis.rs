//! A single Redis server, and the faults that any primary can have.

use fastrand::Rng;
use test_support::{
    Redis,
    ServerFault::{self, *},
};

use super::Deployment;

/// In seconds. A short step ends some leases and not others.
const CLOCK_STEPS: [i32; 5] = [-3600, -1, 1, 8, 7200];

/// A fault that leaves the server in its role.
pub fn choose_primary_fault(rng: &mut Rng, loses_data: bool) -> ServerFault {
    let clock_step = ClockStep(rng.choice(CLOCK_STEPS).unwrap());
    let faults: &[_] = if loses_data {
        // `FlushAll` has double weight: leases often expire before a restart completes.
        &[FlushAll, FlushAll, RestartEmpty, RestartFromSnapshot]
    } else {
        &[Restart, ScriptFlush, OutOfMemory, MemoryAtLimit, Suspended, clock_step, clock_step]
    };
    *rng.choice(faults).unwrap()
}

impl Deployment for Redis {
    type Fault = ServerFault;

    fn start() -> Self {
        Redis::start()
    }

    fn list_ports(&self) -> Vec<u16> {
        vec![self.get_port()]
    }

    fn format_url(&self, get_proxy_port: impl Fn(u16) -> u16) -> String {
        format!("redis://127.0.0.1:{}", get_proxy_port(self.get_port()))
    }

    fn choose_fault(&self, rng: &mut Rng, loses_data: bool) -> ServerFault {
        match rng.u8(..9) {
            0 if !loses_data => ReadOnly,
            1 if !loses_data => PublishDenied,
            _ => choose_primary_fault(rng, loses_data),
        }
    }

    fn is_suspension(fault: ServerFault) -> bool {
        fault == Suspended
    }

    fn get_target_port(&self, _: ServerFault) -> u16 {
        self.get_port()
    }

    fn prepare_fault(&mut self, fault: ServerFault) {
        Redis::prepare_fault(self, fault);
    }

    fn inject_fault(&mut self, fault: ServerFault) {
        Redis::inject_fault(self, fault);
    }

    fn clear_fault(&mut self, fault: ServerFault) {
        Redis::clear_fault(self, fault);
    }
}
