//! Runs rounds of faults against one deployment and the worker processes that share it.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread::sleep,
    time::Duration,
};

use fastrand::Rng;
use test_support::TEST_TIMEOUT;

use crate::{
    deployments::Deployment,
    faults::{self, Fault, ProcessFault, STABLE_PROCESS},
    history::{History, Round, read_clock},
    process::Process,
    recovery::EndedProcesses,
    workload::{self, HOT_KEYS, LONG_HOLD_KEYS, WorkerSettings},
};

const PROCESS_COUNT: usize = 4;
/// Each new process has another lease, so that a grace period must wait for the right one.
const LEASES_MS: Range<u64> = 500..1500;
/// No run recovers if it ever has to wait for this lease, however slow the machine is.
const STABLE_PROCESS_LEASE: Duration = Duration::from_hours(1);
/// Holders survive the shorter outages, and the longer ones exceed every lease in `LEASES_MS`.
const MAX_OUTAGE_MS: u64 = 1800;
const MIN_ROUND_COUNT: usize = 4;

/// What the environments of one run share.
pub struct RunState {
    pub remaining_fault_count: AtomicUsize,
    pub remaining_grant_count: AtomicUsize,
    /// As [`WorkerSettings::max_think_time`].
    pub max_think_time: Duration,
}

struct ChaosEnvironment<'a, D> {
    processes: Vec<Process>,
    deployment: D,
    rng: Rng,
    history: History,
    run: &'a RunState,
    ended_processes: EndedProcesses,
}

pub fn run_environment<D: Deployment>(seed: u64, run: &RunState) -> History {
    let deployment = D::start();
    // With a delay, every second process pipelines its batches.
    let create_process = |index| Process::new(&deployment, Duration::from_millis(index as u64 % 2));
    let processes = (0..PROCESS_COUNT).map(create_process).collect();
    let (rng, (history, ended_processes)) = (Rng::with_seed(seed), Default::default());
    ChaosEnvironment { processes, deployment, rng, history, run, ended_processes }.run_rounds()
}

impl<D: Deployment> ChaosEnvironment<'_, D> {
    fn run_rounds(mut self) -> History {
        (0..PROCESS_COUNT).for_each(|index| self.start_worker(index));
        self.probe_keys(0..PROCESS_COUNT, HOT_KEYS).expect("a key had no grant before any fault");
        let RunState { remaining_fault_count, remaining_grant_count, .. } = self.run;
        while self.history.rounds.len() < MIN_ROUND_COUNT
            || remaining_fault_count.load(Relaxed) > 0
            || remaining_grant_count.load(Relaxed) > 0
        {
            let grant_count = self.history.iter_holds().len();
            let round = self.run_round();
            let new_grant_count = self.history.iter_holds().len() - grant_count;
            remaining_grant_count.update(Relaxed, Relaxed, |n| n.saturating_sub(new_grant_count));
            remaining_fault_count
                .update(Relaxed, Relaxed, |n| n.saturating_sub(round.faults.len()));
            if self.history.rounds.len() % 25 == 24 {
                println!("{remaining_fault_count:?} faults remain");
            }
            let has_recovered = round.recovery_time.is_some();
            self.history.rounds.push(round);
            if !has_recovered {
                return self.history;
            }
        }
        self.probe_keys(0..1, LONG_HOLD_KEYS).expect("a key had no grant after all faults");
        self.history
    }

    fn run_round(&mut self) -> Round {
        let mut faults = faults::choose_faults(&mut self.rng, &self.deployment, PROCESS_COUNT);
        let descriptions = faults.iter().map(|fault| format!("{fault:?}")).collect();
        self.ended_processes.remove_former_members(read_clock());
        for fault in &faults {
            if let &Fault::Store(fault) = fault {
                self.deployment.prepare_fault(fault);
            }
        }
        self.sleep_random_duration(300);

        let started_at = read_clock();
        for fault in &faults {
            self.sleep_random_duration(60);
            self.inject_fault(fault);
        }
        self.rng.shuffle(&mut faults);
        for fault in &faults {
            let max_ms = if self.rng.u8(..4) == 0 { MAX_OUTAGE_MS } else { 100 };
            self.sleep_random_duration(max_ms);
            self.clear_fault(fault);
        }
        if faults.iter().any(|fault| matches!(*fault, Fault::Store(f) if D::is_suspension(f))) {
            self.ended_processes.record_suspension(read_clock() - started_at);
        }
        let recovery_limit = self.ended_processes.get_recovery_limit();
        let recovery_time = self.probe_keys(0..PROCESS_COUNT, HOT_KEYS);
        Round { faults: descriptions, started_at, recovery_time, recovery_limit }
    }

    fn inject_fault(&mut self, fault: &Fault<D::Fault>) {
        let (index, fault) = match fault {
            &Fault::Store(fault) => return self.deployment.inject_fault(fault),
            Fault::Process(index, fault) => (*index, fault),
        };
        let process = &mut self.processes[index];
        match fault {
            ProcessFault::Killed => process.get_worker().kill(),
            ProcessFault::Exited => process.get_worker().send_line(workload::EXIT_MESSAGE),
            ProcessFault::Replaced => self.start_worker(index),
            ProcessFault::Paused => process.get_worker().suspend_process(),
            ProcessFault::Network(fault, ports) => process.inject_network_fault(*fault, ports),
        }
    }

    fn clear_fault(&mut self, fault: &Fault<D::Fault>) {
        match *fault {
            Fault::Store(fault) => self.deployment.clear_fault(fault),
            Fault::Process(index, ref fault) => match fault {
                ProcessFault::Killed | ProcessFault::Exited => self.start_worker(index),
                ProcessFault::Replaced => {}
                ProcessFault::Paused => self.processes[index].get_worker().resume_process(),
                ProcessFault::Network(..) => self.processes[index].clear_network_faults(),
            },
        }
    }

    /// Replaces the worker at `index`, if there is one.
    fn start_worker(&mut self, index: usize) {
        let process = &mut self.processes[index];
        if process.worker.is_some() {
            process.end_worker(&mut self.history);
            self.ended_processes.add_process(process.lease, read_clock());
        }
        let lease = match index {
            STABLE_PROCESS => STABLE_PROCESS_LEASE,
            _ => Duration::from_millis(self.rng.u64(LEASES_MS)) * D::LEASE_FACTOR,
        };
        let (seed, max_think_time) = (self.rng.u64(..), self.run.max_think_time);
        process.start_worker(&self.deployment, WorkerSettings { lease, seed, max_think_time });
    }

    /// The time until each of the processes at `indices` has been granted each of `keys`, or `None`
    /// after `TEST_TIMEOUT`.
    fn probe_keys(&mut self, indices: Range<usize>, keys: Range<usize>) -> Option<Duration> {
        let started_at = read_clock();
        for process in &mut self.processes[indices] {
            process.probed_at = None;
            process.get_worker().send_line(workload::encode_probe(&keys));
        }
        while read_clock() < started_at + TEST_TIMEOUT {
            sleep(Duration::from_millis(20));
            for process in &mut self.processes {
                assert!(process.collect_reports(&mut self.history), "a worker has crashed");
            }
            let times: Option<Vec<_>> = self.processes.iter().map(|p| p.probed_at).collect();
            if let Some(times) = times {
                return times.into_iter().max().map(|time| time - started_at);
            }
        }
        None
    }

    fn sleep_random_duration(&mut self, max_ms: u64) {
        sleep(Duration::from_millis(self.rng.u64(..max_ms)));
    }
}
