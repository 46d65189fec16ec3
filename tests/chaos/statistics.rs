//! Prints the figures of a run, in total and for each kind of deployment.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    history::{History, Round},
    recovery::RECOVERY_LIMIT,
};

/// The variants that only wrap the one that names a fault.
const WRAPPER_NAMES: [&str; 4] = ["Store", "Process", "Network", "Primary"];

pub fn print_statistics(histories: &[(&str, u64, History)], elapsed: Duration) {
    for name in BTreeSet::from_iter(histories.iter().map(|(name, ..)| name)) {
        let matches = histories.iter().filter(|(other, ..)| other == name);
        print_group(name, &Vec::from_iter(matches.map(|(.., history)| history)));
    }
    let all = Vec::from_iter(histories.iter().map(|(.., history)| history));
    print_group(&format!("total, in {elapsed:.0?}"), &all);
}

fn print_group(title: &str, histories: &[&History]) {
    let mut rounds = Vec::from_iter(histories.iter().flat_map(|history| &history.rounds));
    let mut fault_counts = BTreeMap::<_, usize>::new();
    for fault in rounds.iter().flat_map(|round| &round.faults) {
        let mut words = fault.split(|c: char| !c.is_ascii_alphabetic());
        let name = words.find(|word| !word.is_empty() && !WRAPPER_NAMES.contains(word));
        *fault_counts.entry(name.unwrap_or(fault)).or_default() += 1;
    }
    let iter_holds = || histories.iter().flat_map(|history| history.iter_holds());
    let fault_count: usize = fault_counts.values().sum();
    println!("{title}: {fault_count} faults in {} rounds", rounds.len());
    println!("  {} kinds: {fault_counts:?}", fault_counts.len());
    println!(
        "  {} grants, {} of them exclusive; {} holders detected a lost lock",
        iter_holds().count(),
        iter_holds().filter(|hold| hold.limit == 1).count(),
        histories.iter().map(|history| history.loss_count).sum::<usize>(),
    );

    let (short_rounds, lease_rounds): (Vec<&Round>, _) =
        rounds.iter().partition(|round| round.recovery_limit == RECOVERY_LIMIT);
    print_recovery_times(&format!("{RECOVERY_LIMIT:?}"), short_rounds);
    print_recovery_times("one lease", lease_rounds);
    rounds.sort_by_key(|round| Reverse(round.get_excess()));
    for round in rounds.iter().filter(|round| !round.get_excess().is_zero()).take(10) {
        println!("  excess of {:.2?}: {round:.2?}", round.get_excess());
    }
}

fn print_recovery_times(limit: &str, mut rounds: Vec<&Round>) {
    rounds.sort_by_key(|round| round.recovery_time.unwrap_or(Duration::MAX));
    let get_percentile =
        |percent: usize| rounds.get(rounds.len().saturating_sub(1) * percent / 100)?.recovery_time;
    println!(
        "  limit of {limit}: exceeded in {} of {} rounds; median, 99th percentile, maximum: {:.2?}",
        rounds.iter().filter(|round| !round.get_excess().is_zero()).count(),
        rounds.len(),
        [50, 99, 100].map(get_percentile)
    );
}
