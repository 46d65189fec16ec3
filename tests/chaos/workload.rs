//! The worker process: acquires exclusive, counted and shared locks, and reports each hold.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use futures_util::future::join_all;
use test_support::Worker;
use tokio::time::{sleep, timeout};
use tower_lock::{LockError, LockGuard, Locker};

use crate::history::{Hold, read_clock};

/// Held for up to `MAX_SHORT_HOLD`, so that faults hit every stage of a handoff.
pub const HOT_KEYS: Range<usize> = 0..12;
/// Always contended and held for up to `MAX_LONG_HOLD`, so that holds span entire outages.
pub const LONG_HOLD_KEYS: Range<usize> = 12..24;
/// Often free, so grants continue while a killed process holds the other keys.
const COLD_KEYS: Range<usize> = 24..200;

/// The line that a worker writes when a holder detects a lost lock.
pub const LOST_MESSAGE: &str = "lost";
/// Starts the line that a worker writes after a probe. The time follows.
pub const PROBED_PREFIX: &str = "probed ";
/// The line that makes a worker return. Any other is a probe.
pub const EXIT_MESSAGE: &str = "exit";

const SHARED: u32 = u32::MAX;
const MAX_SHORT_HOLD: Duration = Duration::from_millis(4);
const MAX_LONG_HOLD: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(30);
const CHECKS_PER_REPORT: u32 = 5;
/// A probe that gets no grant in this time prints the state of its key, and is repeated.
const PROBE_WAIT: Duration = Duration::from_secs(25);

#[derive(Clone, Copy)]
pub struct WorkerSettings {
    pub lease: Duration,
    pub seed: u64,
    /// The longest pause before the next request of a client with short holds.
    pub max_think_time: Duration,
}

impl WorkerSettings {
    pub fn encode_role(self, url: &str) -> String {
        let Self { lease, seed, max_think_time } = self;
        format!("{} {seed} {} {url}", lease.as_millis(), max_think_time.as_millis())
    }
}

/// The line that makes a worker acquire each of `keys` once.
pub fn encode_probe(keys: &Range<usize>) -> String {
    format!("{} {}", keys.start, keys.end)
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_worker(role: &str) {
    let mut fields = role.splitn(4, ' ');
    let [lease_ms, seed, think_ms] = [(); 3].map(|()| fields.next().unwrap().parse().unwrap());
    let builder = Locker::builder().lease(Duration::from_millis(lease_ms));
    let locker = builder.connect_lazy(fields.next().unwrap()).unwrap();
    let (mut rng, max_think_time) = (Rng::with_seed(seed), Duration::from_millis(think_ms));

    let mut clients = tokio::task::JoinSet::new();
    for (client_count, keys, max_hold, max_think_time) in [
        (4, HOT_KEYS, MAX_SHORT_HOLD, max_think_time),
        (5, LONG_HOLD_KEYS, MAX_LONG_HOLD, MAX_LONG_HOLD / 4),
        (1, COLD_KEYS, MAX_SHORT_HOLD, max_think_time),
    ] {
        for _ in 0..client_count {
            let (locker, keys) = (locker.clone(), keys.clone());
            clients.spawn(run_client(locker, rng.fork(), keys, max_hold, max_think_time));
        }
    }
    tokio::select! {
        () = serve_probes(&locker) => {}
        result = clients.join_next() => panic!("a client task exited: {result:?}"),
    }
}

/// The probes are shared, so that those of different processes do not queue behind each other.
async fn serve_probes(locker: &Locker) {
    let probe_key = async |key| loop {
        match locker.lock(key).shared().wait(PROBE_WAIT).await {
            Ok(guard) => return hold_and_report(&[key], &[guard], SHARED, Duration::ZERO).await,
            Err(LockError::Lost) => {}
            Err(error @ (LockError::Busy | LockError::Unavailable { .. })) => {
                let (id, inspection) = (locker.id(), locker.inspect(key).await);
                eprintln!("process {id}, probe of key {key}: {error}; {inspection:?}");
            }
            Err(error) => panic!("{error}"),
        }
    };
    while let Some(line) = Worker::read_line().await.filter(|line| line != EXIT_MESSAGE) {
        let (start, end) = line.split_once(' ').unwrap();
        join_all((start.parse().unwrap()..end.parse().unwrap()).map(probe_key)).await;
        Worker::write_line(format_args!("{PROBED_PREFIX}{}", read_clock().as_nanos()));
    }
}

async fn run_client(
    locker: Locker,
    mut rng: Rng,
    key_range: Range<usize>,
    max_hold: Duration,
    max_think_time: Duration,
) {
    loop {
        sleep(max_think_time.mul_f64(rng.f64())).await;
        let key_count = if rng.u8(..8) == 0 { 2 } else { 1 };
        let mut keys: Vec<_> = (0..key_count).map(|_| rng.usize(key_range.clone())).collect();
        keys.dedup();
        let limit = rng.choice([1, 1, 1, 1, 2, 3, 3, SHARED, SHARED]).unwrap();
        let wait = max_hold * rng.choice([0, 2, 20, 500]).unwrap();
        let request = locker.lock_all(&keys).wait(wait);
        let request = if limit == SHARED { request.shared() } else { request.permits(limit) };

        // Some requests are cancelled, at any point of their wait.
        let cancel_timeout =
            if rng.u8(..16) == 0 { max_hold.mul_f64(rng.f64()) } else { Duration::MAX };
        match timeout(cancel_timeout, request).await {
            Ok(Ok(guards)) => {
                let duration =
                    if rng.bool() { max_hold.mul_f64(rng.f64()) } else { Duration::ZERO };
                hold_and_report(&keys, &guards, limit, duration).await;
            }
            Ok(Err(LockError::Busy | LockError::Unavailable { .. } | LockError::Lost)) | Err(_) => {
            }
            Ok(Err(error)) => panic!("{error}"),
        }
        if rng.u16(..300) == 0 {
            _ = locker.force_release(rng.usize(HOT_KEYS)).await;
        }
    }
}

/// Checks the guards every `CHECK_INTERVAL`. Reports the hold when it ends, and at intervals before
/// that, so that it is recorded even if the process is killed.
async fn hold_and_report(keys: &[usize], guards: &[LockGuard], limit: u32, duration: Duration) {
    let (process, started_at) = (std::process::id(), read_clock());
    let report_hold = |valid_until| {
        for (&key, guard) in keys.iter().zip(guards) {
            let token = guard.token();
            Worker::write_line(Hold { key, process, limit, token, started_at, valid_until });
        }
    };
    let mut valid_until = None;
    for check_index in 0.. {
        match (started_at + duration).checked_sub(read_clock()) {
            Some(remaining) => sleep(remaining.min(CHECK_INTERVAL)).await,
            None => tokio::task::yield_now().await,
        }
        // The clock is read first, so a suspension before `is_lost` can only shorten the hold.
        let now = read_clock();
        if guards.iter().any(LockGuard::is_lost) {
            valid_until.into_iter().for_each(report_hold);
            return Worker::write_line(LOST_MESSAGE);
        } else if now >= started_at + duration {
            return report_hold(now);
        } else if check_index % CHECKS_PER_REPORT == 0 {
            report_hold(now);
        }
        valid_until = Some(now);
    }
}
