//! Several processes acquire locks under seeded faults, and their combined history is checked.
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `CHAOS_SEED` | 1 | seeds the faults and the requests, but not their interleaving |
//! | `CHAOS_DEPLOYMENTS` | all | names from [`DEPLOYMENTS`], separated by commas; a name may repeat |
//! | `CHAOS_SERVERS` | one for each name | the number of parallel environments, which cycle through the names |
//! | `CHAOS_FAULTS` | 40 | the minimum number of faults, over all environments |
//! | `CHAOS_GRANTS` | 1000 | the minimum number of grants, over all environments |
//! | `CHAOS_TOLERANCE_MS` | 30000 | by how much a round may exceed its recovery limit |
#![cfg(feature = "redis")]

mod deployments;
mod environment;
mod faults;
mod history;
mod process;
mod recovery;
mod statistics;
mod workload;

use std::{
    env, thread,
    time::{Duration, Instant},
};

use environment::{RunState, run_environment};
use history::History;
use test_support::Worker;

const TEST_NAME: &str = "guarantees_hold_under_seeded_faults";

type RunEnvironment = fn(u64, &RunState) -> History;

const DEPLOYMENTS: &[(&str, RunEnvironment)] = &[
    ("redis", run_environment::<test_support::Redis>),
    #[cfg(feature = "sentinel")]
    ("sentinel", run_environment::<test_support::Sentinel>),
    #[cfg(feature = "cluster")]
    ("cluster", run_environment::<test_support::Cluster>),
    #[cfg(feature = "postgres")]
    ("postgres", run_environment::<deployments::postgres::PostgresPair>),
];

#[test]
fn guarantees_hold_under_seeded_faults() {
    if let Some(role) = Worker::get_role() {
        return workload::run_worker(&role);
    }
    let (first_seed, deployments) = (read_setting("CHAOS_SEED", 1), read_deployments());
    let environment_count = read_setting("CHAOS_SERVERS", deployments.len() as u64);
    let tolerance = Duration::from_millis(read_setting("CHAOS_TOLERANCE_MS", 30_000));
    let run = &RunState {
        remaining_fault_count: (read_setting("CHAOS_FAULTS", 40) as usize).into(),
        remaining_grant_count: (read_setting("CHAOS_GRANTS", 1000) as usize).into(),
        // Keeps the total load constant, since an overloaded machine is a fault that never ends.
        max_think_time: Duration::from_millis(150 * environment_count),
    };

    let (started_at, seeds) = (Instant::now(), first_seed..first_seed + environment_count);
    let histories: Vec<_> = thread::scope(|scope| {
        let start_thread = |(seed, &(name, run_environment)): (_, &(_, RunEnvironment))| {
            let builder = thread::Builder::new().name(format!("{name}, seed {seed}"));
            (name, seed, builder.spawn_scoped(scope, move || run_environment(seed, run)).unwrap())
        };
        let threads: Vec<_> = seeds.zip(deployments.iter().cycle()).map(start_thread).collect();
        // An environment that panics fails the test below, after the results of the others.
        let results = threads.into_iter().map(|(name, seed, thread)| (name, seed, thread.join()));
        results.filter_map(|(name, seed, result)| Some((name, seed, result.ok()?))).collect()
    });
    statistics::print_statistics(&histories, started_at.elapsed());

    let mut violation_count = 0;
    for (name, seed, history) in &histories {
        let violations = history.find_violations(tolerance);
        violation_count += violations.len();
        println!("{name}, seed {seed}: {} violations", violations.len());
        for violation in violations.iter().take(10) {
            println!("{}", history.describe_violation(violation));
        }
    }
    assert_eq!(violation_count, 0, "guarantees were violated");
    assert_eq!(histories.len() as u64, environment_count, "an environment panicked");
}

fn read_setting(name: &str, default: u64) -> u64 {
    let Ok(text) = env::var(name) else { return default };
    let number = text.trim().replace([',', '_'], "").parse().ok().filter(|&number| number > 0);
    number.unwrap_or_else(|| panic!("{name} must be a positive integer, not {text:?}"))
}

fn read_deployments() -> Vec<(&'static str, RunEnvironment)> {
    let Ok(text) = env::var("CHAOS_DEPLOYMENTS") else { return DEPLOYMENTS.to_vec() };
    let find_deployment = |name: &str| {
        let deployment = DEPLOYMENTS.iter().find(|(known, _)| *known == name.trim());
        *deployment.unwrap_or_else(|| panic!("CHAOS_DEPLOYMENTS: {name:?} is unknown or disabled"))
    };
    text.split(',').map(find_deployment).collect()
}
