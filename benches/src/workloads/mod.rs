//! The workloads. Each file defines one, with its performance targets.

mod body_keys;
mod flood;
mod handoff;
mod held;
mod hot;
mod http;
mod layer_options;
mod lone;
mod many;
mod modes;
mod occasional;
mod postgres;
mod scripts;
mod sizes;
mod skewed;
mod socket_latency;
mod spread;
mod stores;
mod tenants;
mod uploads;
mod waiting;

use crate::{
    harness::{RunOptions, Store, Workload},
    implementations::Implementation,
    report::{Report, Table},
};

const PAIR_RATE: &str = "pairs/s";
const MEDIAN_LATENCY: &str = "median, µs";
const MAX_WAIT: &str = "max wait, ms";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum WorkloadName {
    /// Throughput of 256 tasks, with a new key for each acquire
    Spread,
    /// Throughput and fairness of 64 tasks over 4 lockers on one key
    Hot,
    /// Utilization and grant order of one key, with 2 ms of work per grant
    Held,
    /// Latency from a release in one locker to the grant in another
    Handoff,
    /// Latency of a single task
    Lone,
    /// Throughput of axum with and without the layer, measured by wrk
    Http,
    /// Latency over one connection, for each `wait` mode and kind of body
    Latency,
    /// Memory of a server whose waiters upload ten times `max_buffered_bytes`
    Uploads,
    /// `spread`, `hot` and `lone` in memory, compared with a map of mutexes
    Memory,
    /// `spread`, `hot`, `lone` and a light load, with a round-trip time of 1 ms
    Distant,
    /// `spread` and `hot` on a Redis Cluster of three shards
    Cluster,
    /// `spread`, `hot` and `lone` on PostgreSQL, compared with advisory locks
    Postgres,
    /// Throughput with a Zipf distribution of keys
    Skewed,
    /// Permits, shared locks, two keys and plain keys, compared with the exclusive lock
    Modes,
    /// Each extractor and option of the layer, compared with `key::header`
    Options,
    /// Keys from the body and from axum extractors, with bodies of 100 B and 1 MB
    BodyKeys,
    /// Latency of other users during a request flood on one held key
    Flood,
    /// Latency of small tenants during a large one's flood, with and without `fair_by`
    Tenants,
    /// Round trips of `lock_all`, and the cost of cancelling many waiters
    Sizes,
    /// Time and memory per key, with up to 1,000,000 held keys
    Many,
    /// Redis CPU for up to 200 lockers that wait for the same 20 keys
    Waiting,
    /// Execution time of one script in Redis
    Scripts,
}

impl WorkloadName {
    pub async fn run_workload(self, options: &RunOptions, report: &mut Report) {
        match self {
            Self::Spread => spread::run_benchmark(options, report).await,
            Self::Hot => hot::run_benchmark(options, report).await,
            Self::Held => held::run_benchmark(options, report).await,
            Self::Handoff => handoff::run_benchmark(options, report).await,
            Self::Lone => lone::run_benchmark(options, report).await,
            Self::Http => http::run_benchmark(options, report).await,
            Self::Latency => {
                socket_latency::run_benchmark(&options.divide_duration(8), report).await
            }
            Self::Uploads => uploads::run_benchmark(options, report).await,
            Self::Memory => stores::run_in_memory(&options.divide_duration(2), report).await,
            Self::Distant => stores::run_with_latency(&options.divide_duration(2), report).await,
            Self::Cluster => stores::run_on_cluster(&options.divide_duration(2), report).await,
            Self::Postgres => postgres::run_benchmark(&options.divide_duration(2), report).await,
            Self::Skewed => skewed::run_benchmark(&options.divide_duration(2), report).await,
            Self::Modes => modes::run_benchmark(&options.divide_duration(4), report).await,
            Self::Options => {
                layer_options::run_benchmark(&options.divide_duration(4), report).await
            }
            Self::BodyKeys => body_keys::run_benchmark(&options.divide_duration(4), report).await,
            Self::Flood => flood::run_benchmark(options, report).await,
            Self::Tenants => tenants::run_benchmark(options, report).await,
            Self::Sizes => sizes::run_benchmark(options, report).await,
            Self::Many => many::run_benchmark(options, report).await,
            Self::Waiting => waiting::run_benchmark(options, report).await,
            Self::Scripts => scripts::run_benchmark(&options.divide_duration(2), report).await,
        }
    }
}

/// The hidden subcommands with which a workload starts its child process.
#[derive(clap::Subcommand)]
pub enum ChildCommand {
    #[command(hide = true)]
    HoldKeys { key_count: u64 },
    #[command(hide = true)]
    ServeFlood { url: String, flooded_user: u64, wait_millis: Option<u64> },
    #[command(hide = true)]
    ServeUploads {
        #[arg(long)]
        http2: bool,
    },
}

impl ChildCommand {
    pub async fn run_command(self) {
        match self {
            Self::HoldKeys { key_count } => many::run_child(key_count).await,
            Self::ServeFlood { url, flooded_user, wait_millis } => {
                flood::run_child(&url, flooded_user, wait_millis).await
            }
            Self::ServeUploads { http2 } => uploads::run_child(http2).await,
        }
    }
}

/// A workload with a result table that has one row per implementation.
trait Benchmark: Workload + Sized {
    const NAME: &str;
    const DESCRIPTION: &str;

    /// Measures every implementation that supports `store`, with ratios to the reference.
    async fn compare_all(&self, options: &RunOptions, store: &Store) -> Table {
        let supported = Implementation::list_supported(store);
        self.compare_selected(options, store, supported).await.set_reference(supported[1])
    }

    async fn compare_selected(
        &self,
        options: &RunOptions,
        store: &Store,
        implementations: &[Implementation],
    ) -> Table {
        let run_trial = async |implementation: &Implementation| {
            implementation.measure_workload(self, store, options.duration).await
        };
        let rows = options.run_rounds(implementations, run_trial).await;
        Table::new(format!("{}, {}", Self::NAME, store.get_title_suffix()), Self::DESCRIPTION, rows)
    }
}
