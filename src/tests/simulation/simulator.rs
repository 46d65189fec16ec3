//! The virtual clock, the network and the event loop.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use fastrand::Rng;

use super::{
    checker::InvariantChecker,
    exceptions::UnreportedLoss,
    faults::Fault,
    ms,
    process::{Process, RequestNumber},
    traffic::Traffic,
};
use crate::{
    LockError,
    key_encoding::Digest,
    protocol::{Batch, JOIN_TIMEOUT, Notification, ProcessId, StoreEvent, StoreRequest},
    tests::virtual_time_store::VirtualTimeStore,
    time::{Deadline, Time},
};

/// Well above `JOIN_TIMEOUT`, which would otherwise hide a grace period that is too short.
pub(super) const LONGEST_LEASE: Duration = ms(2400);
const LEASES: [Duration; 3] = [ms(300), ms(900), LONGEST_LEASE];
/// The time in which the first processes join.
pub(super) const STARTUP: Duration = JOIN_TIMEOUT.saturating_add(ms(50));
/// The store's clock at the start, in microseconds.
const STORE_CLOCK: u64 = 1_800_000_000_000_000;

#[derive(Debug)]
pub(super) enum Event {
    Arrive,
    /// The sequential client sends its next request.
    SendSequential,
    /// Injects a fault, and schedules the next.
    Fault,
    /// Injects one more fault.
    BurstFault,
    Contend(Digest),
    Kill(usize),
    FailOver(Option<Vec<u8>>),
    Start,
    ReachStore(RequestPacket),
    At(usize, ProcessEvent),
}

/// An event in one process, which is delayed while that process is suspended.
#[derive(Debug)]
pub(super) enum ProcessEvent {
    Receive { number: RequestNumber, connection: u64, event: StoreEvent },
    Notify(Notification),
    Expire(u64),
    Remove(u64),
}

#[derive(Clone, Debug)]
pub(super) struct RequestPacket {
    process: usize,
    connection: u64,
    server: u64,
    has_reconnected: bool,
    number: RequestNumber,
    batch: Arc<Batch>,
}

pub(super) struct Simulator {
    pub rng: Rng,
    pub now: Time,
    pub processes: Vec<Process>,
    pub store: VirtualTimeStore,
    pub checker: InvariantChecker,
    pub traffic: Traffic,
    pub faults: &'static [Fault],
    pub faults_end: Time,
    pub server: u64,
    pub clock_lag: Duration,
    pub clock_lead: Duration,
    pub data_lost_at: Time,
    pub unreported_loss: Option<UnreportedLoss>,
    pub is_clock_step_unseen: bool,
    pub is_info_forbidden: bool,
    /// The lease of every process, or `None` if they differ.
    pub common_lease: Option<Duration>,
    /// The probability of loss, of delay and of duplication for each packet.
    packet_fault_rate: f64,
    events: BTreeMap<(Time, u64), Event>,
    event_count: u64,
    is_verbose: bool,
}

impl Simulator {
    pub fn new(
        server: &test_support::Redis,
        mut rng: Rng,
        faults: &'static [Fault],
        is_verbose: bool,
    ) -> Self {
        let faults_end = Time::ZERO + STARTUP + if faults.is_empty() { ms(0) } else { ms(4000) };
        // Time for the last late packet, then for the lease or the grace period that it starts.
        let recovered_at = faults_end + LONGEST_LEASE * if faults.is_empty() { 0 } else { 4 };
        let no_stalls_from = if faults == [Fault::Kill] { Time::ZERO } else { recovered_at };
        Self {
            now: Time::ZERO,
            processes: Vec::new(),
            store: VirtualTimeStore::new(server, faults.contains(&Fault::LowWorkBudget)),
            checker: InvariantChecker::new(recovered_at, no_stalls_from),
            traffic: Traffic::new(&mut rng, faults_end + ms(800)),
            faults,
            faults_end,
            server: 0,
            clock_lag: Duration::ZERO,
            data_lost_at: Time::ZERO,
            unreported_loss: None,
            is_clock_step_unseen: false,
            clock_lead: Duration::ZERO,
            is_info_forbidden: rng.u8(..3) == 0,
            common_lease: rng.choice(LEASES).filter(|_| rng.bool()),
            packet_fault_rate: if faults.contains(&Fault::BadNetwork) {
                rng.f64() * 0.03
            } else {
                0.0
            },
            events: BTreeMap::new(),
            event_count: 0,
            is_verbose,
            rng,
        }
    }

    pub fn run_workload(mut self) {
        for _ in 0..self.rng.u8(2..=4) {
            self.start_process();
        }
        for event in [Event::Arrive, Event::SendSequential, Event::Fault] {
            self.schedule_event(STARTUP + ms(10), event);
        }
        self.run_until(self.traffic.end_time.max(self.checker.recovered_at));
        self.request_every_key();
        let deadline = self.now + self.checker.get_remaining_work() + LONGEST_LEASE;
        while !self.checker.is_idle() && self.now < deadline {
            self.run_until(self.now + ms(100));
        }
        self.checker.assert_all_served();

        self.run_until(self.now + 2 * LONGEST_LEASE);
        self.checker.assert_releases_confirmed();
        let live: Vec<_> = self.processes.iter().filter(|process| process.is_alive).collect();
        assert!(
            live.iter().all(|process| !process.driver.session.has_keys()),
            "a table is not empty"
        );
        // The header, its state and the member list, then a lease and a report for each process.
        assert_eq!(self.store.get_field_count(), 3 + 2 * live.len(), "a field was left behind");
    }

    pub fn schedule_event(&mut self, after: Duration, event: Event) {
        self.event_count += 1;
        self.events.insert((self.now + after, self.event_count), event);
    }

    pub fn choose_duration(&mut self, range: Range<Duration>) -> Duration {
        let micros = range.start.as_micros() as u64..range.end.as_micros() as u64;
        Duration::from_micros(self.rng.u64(micros))
    }

    /// A process that is neither killed, exiting nor suspended.
    pub fn choose_running_process(&mut self) -> Option<usize> {
        let is_running = |process: &Process| {
            process.is_alive && !process.is_exiting && process.suspended_until <= self.now
        };
        let running = (0..self.processes.len()).filter(|&index| is_running(&self.processes[index]));
        self.rng.choice(running.collect::<Vec<_>>())
    }

    /// Runs `operation` at the current time, and delivers the notifications that it publishes.
    pub fn run_on_store<T>(&mut self, operation: impl FnOnce(&mut VirtualTimeStore) -> T) -> T {
        self.store.clock = STORE_CLOCK
            + self.now.duration_since(Time::ZERO).as_micros() as u64
            + self.clock_lead.as_micros() as u64
            - self.clock_lag.as_micros() as u64;
        let result = operation(&mut self.store);
        for (ProcessId(process), message) in std::mem::take(&mut self.store.notifications) {
            for delay in self.choose_delays(process as usize, ms(4)) {
                self.schedule_event(
                    delay,
                    Event::At(process as usize, ProcessEvent::Notify(message.clone())),
                );
            }
        }
        result
    }

    pub fn print_trace(&self, step: impl std::fmt::Debug) {
        if self.is_verbose {
            println!("{:>12?} {step:?}", self.now.duration_since(Time::ZERO));
        }
    }

    pub fn run_until(&mut self, end: Time) {
        while self.now < end {
            while let Some(event) = self.events.first_entry().filter(|e| e.key().0 <= self.now) {
                let event = event.remove();
                self.print_trace(&event);
                self.handle_event(event);
                self.collect_decisions();
            }
            for process in 0..self.processes.len() {
                if let Some((number, request)) = self.processes[process].poll_driver(self.now) {
                    self.send_request(process, number, request);
                }
            }
            self.collect_decisions();
            self.checker.check_invariants(&self.processes, self.now);
            let next_event = self.events.first_key_value().map_or(end, |(&(at, _), _)| at);
            let deadlines = self.processes.iter().map(Process::get_wake_deadline);
            if let Deadline::At(time) = deadlines.fold(Deadline::At(next_event.min(end)), Ord::min)
            {
                self.now = self.now.max(time);
            }
        }
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Arrive => self.send_random_request(),
            Event::SendSequential => self.send_sequential_request(),
            Event::Fault => self.inject_next_fault(),
            Event::BurstFault => self.inject_random_fault(true),
            Event::Contend(key) => self.send_contending_request(key),
            Event::Kill(process) => self.kill_process(process),
            Event::FailOver(snapshot) => self.fail_over(snapshot),
            Event::Start => _ = self.start_process(),
            Event::ReachStore(packet) => self.execute_request(packet),
            Event::At(index, local) => {
                let (process, now) = (&mut self.processes[index], self.now);
                let suspended_for = process.suspended_until.duration_since(now);
                match local {
                    _ if !process.is_alive => {}
                    _ if !suspended_for.is_zero() => {
                        self.schedule_event(suspended_for, Event::At(index, local))
                    }
                    ProcessEvent::Receive { number, connection, event } => {
                        process.receive_result(number, connection, event, now);
                    }
                    ProcessEvent::Notify(message) => process.notifications.push(message),
                    ProcessEvent::Expire(request) => self.expire_request(request),
                    ProcessEvent::Remove(request) => self.remove_request(request),
                }
            }
        }
    }

    pub fn start_process(&mut self) -> usize {
        let lease = self.common_lease.or_else(|| self.rng.choice(LEASES)).unwrap();
        self.start_process_with_lease(lease)
    }

    /// Returns its index, which is also its id.
    pub fn start_process_with_lease(&mut self, lease: Duration) -> usize {
        let index = self.processes.len();
        self.processes.push(Process::new(ProcessId(index as u64), lease));
        self.checker.no_stalls_from = self.checker.no_stalls_from.max(self.now + STARTUP);
        index
    }

    fn send_request(&mut self, process: usize, number: RequestNumber, request: StoreRequest) {
        let sender = &self.processes[process];
        let connection = sender.connection;
        let batch = match request {
            StoreRequest::Sync(batch) => batch,
            StoreRequest::Connect => {
                let event =
                    ProcessEvent::Receive { number, connection, event: StoreEvent::Connected };
                return self.schedule_event(ms(0), Event::At(process, event));
            }
            StoreRequest::Query(query) => unreachable!("no simulated request sends {query:?}"),
        };
        let (has_reconnected, server) = (sender.has_reconnected(), self.server);
        let packet = RequestPacket { process, connection, server, has_reconnected, number, batch };
        for mut delay in self.choose_delays(process, ms(4)) {
            // Only a packet fault reorders the batches of one connection.
            if delay <= ms(4) {
                let last_arrival = &mut self.processes[process].last_arrival;
                delay = delay.max(last_arrival.duration_since(self.now));
                *last_arrival = self.now + delay;
            }
            self.schedule_event(delay, Event::ReachStore(packet.clone()));
        }
    }

    fn execute_request(&mut self, packet: RequestPacket) {
        let RequestPacket { process, connection, server, number, batch, .. } = packet;
        if server != self.server {
            return;
        }
        let server_id = match self.is_info_forbidden {
            true => if packet.has_reconnected { "?" } else { "" }.to_owned(),
            false => format!("{server:040}"),
        };
        let (id, lease) = (ProcessId(process as u64), self.processes[process].lease);
        let reply = self.run_on_store(|store| store.sync_batch(id, lease, &batch, &server_id));
        reply.iter().for_each(|reply| self.check_for_exception(process, &batch, reply));
        let event =
            reply.map_or(StoreEvent::Failed(LockError::unavailable("STALE")), StoreEvent::Reply);
        for delay in self.choose_delays(process, ms(1)) {
            let receive = ProcessEvent::Receive { number, connection, event: event.clone() };
            self.schedule_event(delay, Event::At(process, receive));
        }
    }

    /// The delay of each copy of a packet to or from `process`.
    fn choose_delays(&mut self, process: usize, usual_max: Duration) -> Vec<Duration> {
        let packet_fault_rate =
            if self.now < self.faults_end { self.packet_fault_rate } else { 0.0 };
        let mut delays = Vec::new();
        if self.now >= self.processes[process].disconnected_until
            && self.rng.f64() >= packet_fault_rate
        {
            // Reordering is most likely at either end of the range.
            let edge = usual_max / 20;
            let ranges = [edge / 4..edge, edge..usual_max, usual_max - edge..usual_max];
            let range = self.rng.choice(ranges).unwrap();
            let range = if self.rng.f64() < packet_fault_rate { ms(5)..ms(200) } else { range };
            delays.push(self.choose_duration(range));
        }
        if self.rng.f64() < packet_fault_rate {
            let latest = self.rng.choice([ms(10), ms(100), 2 * LONGEST_LEASE]).unwrap();
            delays.push(self.choose_duration(ms(1)..latest));
        }
        delays
    }
}
