//! One scenario for each rule of the member list, the grace period and the clock. Each fails if its
//! rule is removed: in the invariant checker, or by the time that a grant takes.

use std::time::Duration;

use fastrand::Rng;
use test_support::Redis;

use super::{
    Fault, ms,
    simulator::{STARTUP, Simulator},
};
use crate::{
    key_encoding::Digest,
    protocol::{EXCLUSIVE, JOIN_TIMEOUT},
    tests::build_waiter_options,
    time::Time,
};

const KEY: Digest = Digest([1; Digest::LEN]);
const FREE_KEY: Digest = Digest([2; Digest::LEN]);
const LEASE: Duration = Duration::from_secs(10);
const HOUR: Duration = Duration::from_hours(1);
/// A few round trips.
const RESYNC_TIME: Duration = ms(60);
const NEVER: Duration = Duration::MAX;

/// One process for each of `leases`. The first holds no key.
fn start_processes(server: &Redis, leases: &[Duration]) -> Simulator {
    let mut simulator = Simulator::new(server, Rng::with_seed(0), &[Fault::Flush], false);
    simulator.checker.recovered_at = Time::ZERO + NEVER;
    simulator.checker.no_stalls_from = Time::ZERO + NEVER;
    leases.iter().for_each(|&lease| _ = simulator.start_process_with_lease(lease));
    simulator.run_until(simulator.now + STARTUP);
    simulator
}

impl Simulator {
    /// Acquires `key` for good, and returns how long that took.
    #[track_caller]
    fn acquire_key(&mut self, process: usize, key: Digest) -> Duration {
        let started_at = self.now;
        let id = self.enqueue_request(process, key, build_waiter_options(EXCLUSIVE), 9 * HOUR);
        while self.checker.find_waiter(id).is_some() {
            assert!(self.now < started_at + 4 * LEASE, "no grant within {:?}", 4 * LEASE);
            self.run_for(1);
        }
        self.now.duration_since(started_at)
    }

    /// The checker fails if `process` is granted `KEY` while its holder has a lease.
    fn contend_for_key(&mut self, process: usize) {
        // Only a case that is beyond any lease may be excused.
        self.unreported_loss = None;
        self.enqueue_request(process, KEY, build_waiter_options(EXCLUSIVE), 9 * HOUR);
        self.run_until(self.now + 4 * LEASE);
    }

    fn disconnect_process(&mut self, process: usize, duration: Duration) {
        self.processes[process].disconnected_until = self.now + duration;
    }

    fn restart_with_data(&mut self) {
        let snapshot = self.store.take_snapshot();
        self.fail_over(snapshot);
    }

    fn exit_process(&mut self, process: usize) {
        self.shut_down_process(process);
        self.run_until(self.now + RESYNC_TIME);
        self.kill_process(process);
    }
}

#[test]
fn grace_period_ends_once_every_member_has_resynced() {
    let server = Redis::start();
    for is_info_forbidden in [false, true] {
        let mut simulator = start_processes(&server, &[LEASE, HOUR, LEASE]);
        simulator.is_info_forbidden = is_info_forbidden;
        simulator.acquire_key(1, KEY);
        simulator.restart_with_data();
        assert!(simulator.acquire_key(0, FREE_KEY) < 2 * RESYNC_TIME);
        simulator.contend_for_key(2);
    }
}

#[test]
fn unreachable_member_is_awaited_for_its_own_lease() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[HOUR, LEASE]);
    simulator.acquire_key(1, KEY);
    simulator.disconnect_process(1, NEVER);
    simulator.lose_data(None);
    assert!((LEASE..LEASE + RESYNC_TIME).contains(&simulator.acquire_key(0, KEY)));
}

#[test]
fn killed_member_delays_only_first_of_two_grace_periods() {
    let server = Redis::start();
    for has_snapshot in [false, true] {
        // The grace period ends less than a sweep interval after a poll of the waiter.
        let mut simulator = start_processes(&server, &[HOUR, ms(2150)]);
        simulator.kill_process(1);
        simulator.lose_data(None);
        simulator.acquire_key(0, KEY);
        simulator.run_until(simulator.now + RESYNC_TIME);
        let snapshot = simulator.store.take_snapshot().filter(|_| has_snapshot);
        simulator.fail_over(snapshot);
        let duration = simulator.acquire_key(0, FREE_KEY);
        assert!(duration < JOIN_TIMEOUT + RESYNC_TIME, "the grant took {duration:?}");
    }
}

#[test]
fn new_process_awaits_members_of_stale_replica() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE]);
    let snapshot = simulator.store.take_snapshot();
    simulator.run_until(simulator.now + 2 * LEASE);
    simulator.acquire_key(0, KEY);
    simulator.disconnect_process(0, NEVER);
    simulator.is_info_forbidden = false;
    simulator.fail_over(snapshot);
    let process = simulator.start_process_with_lease(LEASE);
    simulator.contend_for_key(process);
}

#[test]
fn new_process_on_empty_store_wakes_idle_holder() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[HOUR]);
    simulator.acquire_key(0, KEY);
    simulator.run_for(100);
    simulator.lose_data(None);
    let process = simulator.start_process_with_lease(LEASE);
    simulator.enqueue_request(process, KEY, build_waiter_options(EXCLUSIVE), HOUR);
    assert!(simulator.acquire_key(process, FREE_KEY) < JOIN_TIMEOUT + RESYNC_TIME);
    simulator.contend_for_key(process);
}

#[test]
fn member_list_is_awaited_from_process_that_has_only_detected_loss() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE]);
    simulator.acquire_key(0, KEY);
    simulator.run_for(100);
    simulator.lose_data(None);
    let process = simulator.start_process_with_lease(LEASE);
    // The holder's batch gets `NewEpoch`, and its next is lost.
    let batch_count = simulator.processes[0].driver.session.get_next_sequence();
    while simulator.processes[0].driver.session.get_next_sequence() < batch_count + 2 {
        simulator.run_until(simulator.now + Duration::from_micros(10));
    }
    simulator.disconnect_process(0, NEVER);
    simulator.contend_for_key(process);
}

#[test]
fn process_that_joins_just_before_loss_is_known_to_slow_member() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE]);
    simulator.processes[0].suspended_until = simulator.now + ms(300);
    let process = simulator.start_process_with_lease(2 * LEASE);
    assert!(simulator.acquire_key(process, KEY) < ms(500));
    simulator.disconnect_process(process, NEVER);
    simulator.lose_data(None);
    simulator.contend_for_key(0);
}

#[test]
fn crashed_member_delays_join_by_timeout_and_only_until_its_lease_expires() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE, LEASE]);
    simulator.kill_process(1);
    let process = simulator.start_process_with_lease(LEASE);
    assert!(simulator.acquire_key(process, KEY) < JOIN_TIMEOUT + RESYNC_TIME);

    simulator.run_until(simulator.now + 2 * LEASE);
    let process = simulator.start_process_with_lease(LEASE);
    assert!(simulator.acquire_key(process, FREE_KEY) < RESYNC_TIME);
}

#[test]
fn process_that_has_exited_is_not_awaited() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE, HOUR]);
    simulator.acquire_key(1, KEY);
    simulator.exit_process(1);
    simulator.fail_over(None);
    assert!(simulator.acquire_key(0, KEY) < JOIN_TIMEOUT + RESYNC_TIME);
}

#[test]
fn exit_and_release_that_were_rolled_back_delay_no_grant() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE, HOUR, HOUR]);
    simulator.acquire_key(1, KEY);
    simulator.acquire_key(2, FREE_KEY);
    let snapshot = simulator.store.take_snapshot();
    simulator.exit_process(1);
    simulator.checker.list_requests(2).into_iter().for_each(|id| simulator.remove_request(id));
    simulator.run_for(100);
    simulator.fail_over(snapshot);
    assert!(simulator.acquire_key(0, KEY) < 2 * RESYNC_TIME);
    assert!(simulator.acquire_key(0, FREE_KEY) < RESYNC_TIME);
}

#[test]
fn exit_is_remembered_for_member_that_missed_it() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE, HOUR]);
    simulator.disconnect_process(0, RESYNC_TIME);
    simulator.exit_process(1);
    simulator.restart_with_data();
    assert!(simulator.acquire_key(0, KEY) < RESYNC_TIME);
}

#[test]
fn grace_period_lasts_until_last_batch_of_resync() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE, LEASE]);
    let snapshot = simulator.store.take_snapshot();
    let keys = (0..600).map(|number| crate::key_encoding::Key::from_parts(number).compute_digest());
    for process in [1, 0] {
        for key in keys.clone() {
            simulator.enqueue_request(process, key, build_waiter_options(EXCLUSIVE), HOUR);
        }
        simulator.run_for(100);
    }
    simulator.fail_over(snapshot);
    simulator.run_for(300);
    assert!(keys.clone().all(|key| {
        simulator.processes[1].table.get_shard(key).shard.lock().get_stats(key).holders.is_some()
    }));
}

#[test]
fn tokens_grow_after_loss_of_data_clock_and_holder_with_short_lease() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[HOUR, ms(300)]);
    simulator.run_for(5000);
    simulator.acquire_key(1, KEY);
    simulator.kill_process(1);
    // Less than the age of the epoch, so that no second epoch advances the clock.
    simulator.clock_lag = ms(3000);
    simulator.lose_data(None);
    // This process starts the epoch, and knows neither a token nor the clock.
    let process = simulator.start_process_with_lease(LEASE);
    simulator.contend_for_key(process);
}

#[test]
fn clock_step_expires_no_lease_whichever_process_is_first() {
    let server = Redis::start();
    for (step, is_new_process_first) in [(ms(2000), false), (HOUR, false), (HOUR, true)] {
        let mut simulator = start_processes(&server, &[LEASE, LEASE]);
        simulator.acquire_key(1, KEY);
        simulator.disconnect_process(1, NEVER);
        simulator.clock_lead = step;
        let process =
            if is_new_process_first { simulator.start_process_with_lease(LEASE) } else { 0 };
        assert!(simulator.acquire_key(process, KEY) < LEASE + RESYNC_TIME);
    }
}

#[test]
fn lease_expires_while_no_process_is_running() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[HOUR]);
    simulator.acquire_key(0, KEY);
    simulator.kill_process(0);
    simulator.run_until(simulator.now + 2 * HOUR);
    let process = simulator.start_process_with_lease(HOUR);
    assert!(simulator.acquire_key(process, KEY) < JOIN_TIMEOUT + RESYNC_TIME);
}

#[test]
fn process_that_exits_after_loss_reports_its_members() {
    let server = Redis::start();
    let mut simulator = start_processes(&server, &[LEASE, LEASE]);
    simulator.acquire_key(1, KEY);
    simulator.disconnect_process(1, NEVER);
    simulator.lose_data(None);
    simulator.exit_process(0);
    let process = simulator.start_process_with_lease(LEASE);
    simulator.contend_for_key(process);
}
