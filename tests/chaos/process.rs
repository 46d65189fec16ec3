//! The parent's side of one worker process, and its links to the servers.

use std::{collections::BTreeMap, thread, time::Duration};

use futures_util::FutureExt;
use test_support::{Proxy, Worker};

use crate::{
    TEST_NAME,
    deployments::Deployment,
    faults::NetworkFault,
    history::{History, Hold, read_clock},
    workload::{self, WorkerSettings},
};

pub struct Process {
    /// `None` until the worker starts, and after it has ended.
    pub worker: Option<Worker>,
    pub lease: Duration,
    /// When the worker finished the last probe, or `None` while one is pending.
    pub probed_at: Option<Duration>,
    /// By the port of the server.
    proxies: BTreeMap<u16, Proxy>,
    /// Of its links, in each direction, when they have no fault.
    delay: Duration,
}

impl Process {
    pub fn new(deployment: &impl Deployment, delay: Duration) -> Self {
        let ports = deployment.list_ports();
        let proxies: BTreeMap<_, _> =
            ports.iter().copied().zip(Proxy::start_for_ports(&ports)).collect();
        proxies.values().for_each(|proxy| proxy.set_delay(delay));
        Self { worker: None, lease: Duration::ZERO, probed_at: Some(read_clock()), proxies, delay }
    }

    pub fn start_worker(&mut self, deployment: &impl Deployment, settings: WorkerSettings) {
        let url = deployment.format_url(|port| self.proxies[&port].get_port());
        self.worker = Some(Worker::start_test(TEST_NAME, &settings.encode_role(&url)));
        self.lease = settings.lease;
    }

    pub fn get_worker(&mut self) -> &mut Worker {
        self.worker.as_mut().expect("the worker is not running")
    }

    /// Kills the worker if it still runs, and collects the rest of its output.
    pub fn end_worker(&mut self, history: &mut History) {
        self.get_worker().kill();
        while self.collect_reports(history) {
            thread::sleep(Duration::from_millis(1));
        }
        self.worker = None;
    }

    /// Adds the worker's pending output to `history`. Returns whether more may follow.
    pub fn collect_reports(&mut self, history: &mut History) -> bool {
        loop {
            let line = match self.get_worker().try_receive_line().now_or_never() {
                Some(Some(line)) => line,
                result => return result.is_none(),
            };
            if line == workload::LOST_MESSAGE {
                history.loss_count += 1;
            } else if let Some(nanos) = line.strip_prefix(workload::PROBED_PREFIX) {
                self.probed_at = Some(Duration::from_nanos(nanos.parse().unwrap()));
            } else {
                history.record_hold(Hold::parse(&line));
            }
        }
    }

    pub fn inject_network_fault(&self, fault: NetworkFault, ports: &[u16]) {
        for proxy in ports.iter().map(|port| &self.proxies[port]) {
            match fault {
                NetworkFault::Partitioned => proxy.block_traffic(),
                NetworkFault::DirectionBlocked(direction) => proxy.block_direction(direction),
                NetworkFault::ConnectionsRefused => proxy.refuse_connections(),
                NetworkFault::ResetAfter(direction, bytes) => proxy.reset_after(direction, bytes),
                NetworkFault::Delayed(delay) => proxy.set_delay(delay),
            }
        }
    }

    pub fn clear_network_faults(&self) {
        for proxy in self.proxies.values() {
            proxy.clear_faults();
            proxy.set_delay(self.delay);
        }
    }
}
