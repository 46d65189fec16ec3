//! The latency of other users while one user floods a key that another process holds.

use std::{
    fmt,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    extract::Request,
    http::{HeaderValue, StatusCode},
    routing::get,
};
use futures_util::{StreamExt, stream};
use rustix::process::{Resource, Rlimit, setrlimit};
use test_support::Redis;
use tokio::{
    io, runtime, task,
    time::{Instant, sleep_until},
};
use tower_lock::Locker;

use crate::{
    harness::{
        ChildProcess, Client, KeySource, Measurements, RunOptions, Server, USER_HEADER,
        read_memory_bytes,
        stats::{compute_quantile, compute_rate, to_micros},
        tasks,
    },
    implementations::{LAYER_NAME, Middleware, build_header_layer},
    report::{Bound, Report, Table},
};

const SCRIPT_RATE: &str = "Redis scripts/s";
const USER_P99: &str = "p99, µs";
const DESCRIPTION: &str = "A server process limited to 512 MiB receives 5,000 requests/s over 512 \
    connections, for a key that another process holds. Its Redis scripts are counted during the \
    flood alone. Then 100 other users send 20 requests/s each. Scale 10× multiplies the request \
    rate, connections and users by 10, up to the machine's capacity.";

const MEMORY_LIMIT_BYTES: u64 = 512 << 20;
const USER_REQUEST_INTERVAL: Duration = Duration::from_millis(50);

pub async fn run_benchmark(options: &RunOptions, report: &mut Report) {
    for scale in [1, 10] {
        let floods = [None, Some(0), Some(10)]
            .map(|seconds| Flood { wait: seconds.map(Duration::from_secs), scale });
        let rows =
            options.run_rounds(&floods, async |flood| flood.run_trial(options.duration).await);
        let [without_layer, with_layer @ ..] = &floods;
        let mut table = Table::new(format!("flood, at scale {scale}×"), DESCRIPTION, rows.await)
            .set_reference(without_layer);
        for flood in with_layer {
            table = table.add_ratio_target(flood, USER_P99, Bound::AtMost(2.0)).add_target(
                flood,
                SCRIPT_RATE,
                Bound::AtMost(100.0),
            );
        }
        report.add_table(table);
    }
}

/// Starts the HTTP server, prints its address, and serves until stdin closes. Without `wait_millis`
/// it has no layer, and its handler rejects `flooded_user`.
pub async fn run_child(url: &str, flooded_user: u64, wait_millis: Option<u64>) {
    // Unlike `RLIMIT_AS`, `RLIMIT_DATA` excludes address space that the allocator only reserves.
    let limit = Some(MEMORY_LIMIT_BYTES);
    setrlimit(Resource::Data, Rlimit { current: limit, maximum: limit }).unwrap();
    let router = match wait_millis.map(Duration::from_millis) {
        Some(wait) => {
            let layer = build_header_layer(Locker::connect(url).await.unwrap()).wait(wait);
            Middleware::Limited(layer, 1).build_checked_router(get(async || {})).await
        }
        None => {
            let flooded_user = HeaderValue::from(flooded_user);
            let handler = get(async move |request: Request| {
                match request.headers()[USER_HEADER] == flooded_user {
                    true => StatusCode::TOO_MANY_REQUESTS,
                    false => StatusCode::OK,
                }
            });
            Middleware::None.build_checked_router(handler).await
        }
    };
    let server = Server::start(router, KeySource::Header).await;
    println!("{}", server.address);
    _ = io::copy(&mut io::stdin(), &mut io::sink()).await;
}

struct Flood {
    /// `None` for a route with no layer.
    wait: Option<Duration>,
    scale: u32,
}

impl fmt::Display for Flood {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.wait {
            Some(wait) => write!(f, "tower-lock, wait {} s", wait.as_secs()),
            None => f.write_str("no layer"),
        }
    }
}

impl Flood {
    async fn run_trial(&self, duration: Duration) -> Measurements {
        let (redis, key) = (Redis::start(), tasks::allocate_key_range());
        let holder = Locker::connect(&redis.get_url()).await.unwrap();
        let _guard = holder.lock((LAYER_NAME, key)).await.unwrap();
        let mut args = vec!["serve-flood".into(), redis.get_url(), key.to_string()];
        args.extend(self.wait.map(|wait| wait.as_millis().to_string()));
        let mut child = ChildProcess::spawn(&Vec::from_iter(args.iter().map(String::as_str)));
        let address = child.read_output().await.parse().unwrap();

        let p99_without_flood = self.measure_user_p99(address, duration).await;

        let clients = connect_clients(address, (0..512 * self.scale).map(|_| key)).await;
        let (initial_count, started_at) = (redis.get_script_count(), Instant::now());
        let measurement = async {
            sleep_until(started_at + duration / 2).await;
            let rate = compute_rate(redis.get_script_count() - initial_count, started_at.elapsed());
            (rate, self.measure_user_p99(address, duration).await)
        };
        let (rejected_count, (script_rate, p99)) = self.send_flood(clients, measurement).await;
        vec![
            (USER_P99.into(), p99),
            (SCRIPT_RATE.into(), script_rate),
            ("rejections/s".into(), compute_rate(rejected_count.into(), started_at.elapsed())),
            ("p99 without flood, µs".into(), p99_without_flood),
            ("peak RSS, MiB".into(), read_memory_bytes(child.get_pid(), "VmHWM") / 1_048_576.0),
        ]
    }

    /// Sends requests at a fixed rate, each on any idle client, until `measurement` completes.
    /// Returns the number of rejected requests and the output of `measurement`.
    async fn send_flood<T>(
        &self,
        clients: Vec<Client>,
        measurement: impl Future<Output = T>,
    ) -> (u32, T) {
        let (started_at, interval) =
            (Instant::now(), Duration::from_secs(1) / (5_000 * self.scale));
        let [sent_count, rejected_count] = [(); 2].map(|()| Arc::new(AtomicU32::new(0)));
        let mut tasks = task::JoinSet::new();
        for mut client in clients {
            let (sent_count, rejected_count) = (sent_count.clone(), rejected_count.clone());
            tasks.spawn(async move {
                loop {
                    sleep_until(started_at + interval * sent_count.fetch_add(1, Relaxed)).await;
                    let status = client.send_request().await;
                    assert_eq!(status, 429, "EXCLUSION FAILED or server error on the held key");
                    rejected_count.fetch_add(1, Relaxed);
                }
            });
        }
        tokio::select! {
            biased;
            _ = tasks.join_next() => panic!("a flood task panicked"),
            output = measurement => (rejected_count.load(Relaxed), output),
        }
    }

    /// Runs the other users on a separate thread, so that the flood's tasks do not delay them.
    async fn measure_user_p99(&self, address: SocketAddr, duration: Duration) -> f64 {
        let user_ids = (tasks::allocate_key_range()..).take(100 * self.scale as usize);
        let measurement = async move {
            let clients = connect_clients(address, user_ids).await;
            let deadline = Instant::now() + duration;
            let tasks = clients.into_iter().map(|client| sample_latencies(client, deadline));
            tasks.collect::<task::JoinSet<_>>().join_all().await.concat()
        };
        let build_runtime = || runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let latencies = task::spawn_blocking(move || build_runtime().block_on(measurement));
        compute_quantile(&mut latencies.await.unwrap(), 0.99)
    }
}

async fn connect_clients(address: SocketAddr, user_ids: impl Iterator<Item = u64>) -> Vec<Client> {
    // 64 concurrent connection attempts fit in the listener's backlog.
    stream::iter(user_ids).map(|id| Client::connect(address, id)).buffered(64).collect().await
}

async fn sample_latencies(mut client: Client, deadline: Instant) -> Vec<f64> {
    let mut send_at = Instant::now() + USER_REQUEST_INTERVAL.mul_f64(fastrand::f64());
    let mut latencies = Vec::new();
    while send_at < deadline && Instant::now() < deadline {
        sleep_until(send_at).await;
        let started_at = Instant::now();
        assert_eq!(client.send_request().await, 200, "a request for an uncontended key failed");
        latencies.push(to_micros(started_at.elapsed()));
        send_at += USER_REQUEST_INTERVAL;
    }
    latencies
}
