//! Scenarios that seeds produce too rarely. The invariant checker runs on them too.

use std::time::Duration;

use fastrand::Rng;

use super::{
    Fault, ms,
    simulator::{STARTUP, Simulator},
};
use crate::{
    key_encoding::{Digest, Key},
    protocol::{EXCLUSIVE, Notification},
    tests::build_waiter_options,
};

const KEY: Digest = Digest([1; Digest::LEN]);

/// Two processes with leases of 300 ms, each just after a batch.
fn start_two_processes(server: &test_support::Redis) -> Simulator {
    let mut simulator = Simulator::new(server, Rng::with_seed(0), &[Fault::Flush], false);
    simulator.common_lease = Some(ms(300));
    simulator.start_process();
    simulator.start_process();
    simulator.run_until(simulator.now + STARTUP);
    simulator.sync_all_processes();
    simulator
}

/// With no fault, the checker verifies the order and each handoff.
fn start_without_faults(
    server: &test_support::Redis,
    process_count: usize,
    lease: Duration,
) -> Simulator {
    let mut simulator = Simulator::new(server, Rng::with_seed(0), &[], false);
    (0..process_count).for_each(|_| _ = simulator.start_process_with_lease(lease));
    simulator.run_until(simulator.now + STARTUP);
    simulator
}

impl Simulator {
    pub fn sync_all_processes(&mut self) {
        for process in &mut self.processes {
            process.notifications.push(Notification::SyncRequired);
        }
        self.run_for(20);
    }

    pub fn run_for(&mut self, milliseconds: u64) {
        self.run_until(self.now + ms(milliseconds));
    }
}

#[test]
fn force_release_survives_new_epoch() {
    let server = test_support::Redis::start();
    let mut simulator = start_two_processes(&server);
    simulator.enqueue_request(0, KEY, build_waiter_options(EXCLUSIVE), ms(60_000));
    simulator.run_for(200);

    // The holder misses the notification, and then finds all the data on another server.
    simulator.processes[0].disconnected_until = simulator.now + ms(1);
    simulator.force_release(KEY);
    simulator.server += 1;
    let waiter = simulator.enqueue_request(1, KEY, build_waiter_options(EXCLUSIVE), ms(1));
    simulator.run_for(1000);
    assert!(simulator.checker.find_waiter(waiter).is_none());
}

#[test]
fn tokens_grow_after_loss_of_data_clock_and_last_holder() {
    let server = test_support::Redis::start();
    let mut simulator = start_two_processes(&server);
    simulator.run_for(130);
    simulator.enqueue_request(1, KEY, build_waiter_options(EXCLUSIVE), ms(60_000));
    simulator.run_for(10);

    simulator.kill_process(1);
    simulator.clock_lag = ms(3_600_000);
    simulator.lose_data(None);
    let waiter = simulator.enqueue_request(0, KEY, build_waiter_options(EXCLUSIVE), ms(1));
    simulator.run_for(1000);
    assert!(simulator.checker.find_waiter(waiter).is_none());
}

#[test]
fn failover_is_detected_by_process_that_lost_no_batch() {
    let server = test_support::Redis::start();
    for is_info_forbidden in [false, true] {
        let mut simulator = start_two_processes(&server);
        simulator.is_info_forbidden = is_info_forbidden;
        simulator.run_for(100);
        let snapshot = simulator.store.take_snapshot();
        simulator.enqueue_request(1, KEY, build_waiter_options(EXCLUSIVE), ms(200));
        simulator.run_for(10);

        simulator.processes[1].disconnected_until = simulator.now + ms(50);
        simulator.fail_over(snapshot);
        let waiter = simulator.enqueue_request(0, KEY, build_waiter_options(EXCLUSIVE), ms(1));
        simulator.run_for(1000);
        assert!(simulator.server == 1 && simulator.checker.find_waiter(waiter).is_none());
    }
}

#[test]
fn lease_is_not_extended_until_resync_is_complete() {
    let server = test_support::Redis::start();
    let mut simulator = start_two_processes(&server);
    let request_all_keys = |simulator: &mut Simulator, process| {
        for number in 0..260 {
            simulator.enqueue_request(
                process,
                Key::from_parts(number).compute_digest(),
                build_waiter_options(EXCLUSIVE),
                ms(60_000),
            );
        }
    };
    request_all_keys(&mut simulator, 0);
    simulator.run_for(100);

    // The other process starts the grace period. The holder syncs late, and only one batch.
    simulator.lose_data(None);
    simulator.processes[1].notifications.push(Notification::SyncRequired);
    simulator.processes[0].suspended_until = simulator.now + ms(100);
    simulator.run_for(100);
    let deadline = simulator.now + ms(20);
    while simulator.store.get_field_count() < 200 {
        assert!(simulator.now < deadline, "no key was resynced");
        simulator.run_until(simulator.now + Duration::from_micros(10));
    }
    simulator.processes[0].disconnected_until = simulator.now + Duration::MAX;
    request_all_keys(&mut simulator, 1);
    simulator.run_for(1000);
    assert!(!simulator.processes[0].table.shards.iter().any(|s| s.shard.lock().has_holders()));
}

#[test]
fn long_queue_is_polled_at_linear_cost_and_served_in_order() {
    const PROCESS_COUNT: usize = 40;
    let server = test_support::Redis::start();
    let mut simulator = start_without_faults(&server, PROCESS_COUNT, ms(3_600_000));
    let mut enqueue_request = |process: usize| {
        let work = if process == 0 { ms(5000) } else { ms(1) };
        // The first update of every fourth process arrives after that of its successor.
        if process % 4 == 3 {
            simulator.processes[process].suspended_until = simulator.now + ms(20);
        }
        let id = simulator.enqueue_request(process, KEY, build_waiter_options(EXCLUSIVE), work);
        simulator.run_for(11);
        id
    };
    let requests: Vec<_> = (0..PROCESS_COUNT).map(&mut enqueue_request).collect();
    simulator.run_for(100);

    let initial_count = server.get_command_count("hmget");
    simulator.run_for(1000);
    // Each update reads its batch and one lease. The first waiter's may read every lease.
    let read_count = server.get_command_count("hmget") - initial_count;
    assert!((1..5 * PROCESS_COUNT).contains(&(read_count as usize)), "{read_count} reads");

    requests.iter().skip(1).step_by(5).for_each(|&id| simulator.remove_request(id));
    simulator.run_for(5000);
    simulator.checker.assert_all_served();
}

#[test]
fn first_waiter_of_long_queue_removes_expired_claims_while_key_stays_held() {
    const PROCESS_COUNT: usize = 12;
    let server = test_support::Redis::start();
    let mut simulator = start_without_faults(&server, PROCESS_COUNT, ms(10_000));
    for process in 0..PROCESS_COUNT {
        simulator.enqueue_request(process, KEY, build_waiter_options(EXCLUSIVE), ms(60_000));
        simulator.run_for(20);
    }
    let claim_size = simulator.store.get_value_size(KEY) / PROCESS_COUNT;

    (2..PROCESS_COUNT).for_each(|process| simulator.kill_process(process));
    // One lease, and two cleanup periods, since a poll can miss the first.
    simulator.run_for(10_000 + 16_000);
    assert_eq!((claim_size, simulator.store.get_value_size(KEY)), (57, 2 * 57));
}
