//! The `memory`, `distant` and `cluster` workloads: `spread`, `hot` and `lone` on other stores.

use std::time::Duration;

use super::{
    Benchmark, MEDIAN_LATENCY, PAIR_RATE, hot::Hot, lone::Lone, occasional::Occasional,
    spread::Spread,
};
use crate::{
    harness::{RunOptions, Store, measure_ping, stats::to_millis},
    implementations::TOWER_LOCK,
    report::{Bound, Report},
};

pub async fn run_in_memory(options: &RunOptions, report: &mut Report) {
    let table = Spread::DEFAULT.compare_all(options, &Store::Memory).await.enable_chart();
    report.add_table(table.add_ratio_target(TOWER_LOCK, PAIR_RATE, Bound::AtLeast(2.0)));
    let table = Hot.compare_all(options, &Store::Memory).await;
    report.add_table(table.add_ratio_target(TOWER_LOCK, PAIR_RATE, Bound::AtLeast(1.0)));
    let table = Lone.compare_all(&options.divide_duration(2), &Store::Memory).await;
    report.add_table(table.add_ratio_target(TOWER_LOCK, MEDIAN_LATENCY, Bound::AtMost(1.0)));
}

pub async fn run_with_latency(options: &RunOptions, report: &mut Report) {
    let store = Store::start_proxied_server(Duration::from_millis(1));
    let ping_millis = to_millis(measure_ping(&store.get_url()));
    let note = format!("Through the latency proxy, a `PING` takes {ping_millis:.2} ms.");
    let table = Spread::DEFAULT.compare_all(options, &store).await.add_note(&note);
    report.add_table(table.add_ratio_target(TOWER_LOCK, PAIR_RATE, Bound::AtLeast(2.5)));
    report.add_table(Hot.compare_all(options, &store).await.add_note(&note));
    report.add_table(Occasional.compare_all(options, &store).await.add_note(&note));
    report.add_table(Lone.compare_all(&options.divide_duration(2), &store).await.add_note(&note));
}

pub async fn run_on_cluster(options: &RunOptions, report: &mut Report) {
    let store = Store::Cluster(test_support::Cluster::start());
    report.add_table(Spread::DEFAULT.compare_all(options, &store).await);
    report.add_table(Hot.compare_all(options, &store).await);
}
