//! Tests that need private items.

mod decisions;
mod driver_task;
mod interleavings;
mod key_encoding;
#[cfg(feature = "redis")]
mod lua_lint;
mod pipeline;
#[cfg(feature = "redis")]
mod redis_client;
mod session;
#[cfg(feature = "redis")]
mod simulation;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod store_conformance;
mod table;
mod tick;
#[cfg(feature = "redis")]
mod virtual_time_store;

use std::{env, panic, time::Duration};

use fastrand::Rng;

use crate::{
    key_encoding::Digest,
    protocol::{
        AppliedBatch, Batch, ClaimUpdate, Grant, Outcome, PermitRequest, REUSE_WINDOW, Reply,
    },
    table::{TableKey, WaiterOptions},
};

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

impl From<Digest> for TableKey {
    fn from(digest: Digest) -> Self {
        Self { digest, description: None }
    }
}

/// Options with no timeout and no queue limit.
const fn build_waiter_options(limit: u32) -> WaiterOptions {
    WaiterOptions {
        limit,
        max_waiters: usize::MAX,
        is_timed_out: false,
        has_fallback: false,
        group: None,
    }
}

/// The reply of a store that applies the first `max_count` updates, and grants every request.
fn build_granting_reply(batch: &Batch, max_count: usize) -> Reply {
    let get_outcome = |update: &ClaimUpdate| match update.claim.permit_request {
        Some(PermitRequest { id, .. }) => {
            Outcome::Granted(Grant { id, permit_count: 1, token: 1, reuse_window: REUSE_WINDOW })
        }
        None => Outcome::Recorded,
    };
    let outcomes = batch.updates.iter().take(max_count).map(get_outcome).collect();
    Reply::Applied(AppliedBatch { outcomes, ..AppliedBatch::default() })
}

/// Runs `test` for `TOWER_LOCK_SEEDS` seeds, or for `TOWER_LOCK_SEED` alone.
fn run_with_seeds(default_seed_count: u64, test: impl Fn(&mut Rng)) {
    let read_variable = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let all_seeds = 0..read_variable("TOWER_LOCK_SEEDS").unwrap_or(default_seed_count);
    for seed in read_variable("TOWER_LOCK_SEED").map_or(all_seeds, |seed| seed..seed + 1) {
        let result =
            panic::catch_unwind(panic::AssertUnwindSafe(|| test(&mut Rng::with_seed(seed))));
        assert!(result.is_ok(), "repeat this run with TOWER_LOCK_SEED={seed}");
    }
}
