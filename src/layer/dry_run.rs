//! Dry runs: each request is admitted at once, and a background task simulates its acquisition.

use std::{slice, sync::Arc, time::Duration};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};
use tracing::Instrument;

use super::{Settings, request_guard::RequestGuard};
use crate::{LockError, Locker, key::Key, locker::AcquireOptions, protocol::SHARED};

impl Settings {
    /// Returns a guard with no time limits, for shared locks on `dry_run_locker`.
    pub(super) async fn admit_dry_run(
        self: &Arc<Self>,
        dry_run_locker: &Locker,
        keys: Result<&[Key], &LockError>,
        options: AcquireOptions,
    ) -> Result<RequestGuard, LockError> {
        let guard_keys = keys.unwrap_or(slice::from_ref(&self.key_prefix));
        let shared = AcquireOptions { limit: SHARED, group: None, ..options };
        let name = self.reporter.name.without_metrics();
        let guard = self.acquire_keys(dry_run_locker, guard_keys, shared, &name, None).await?;
        let mut request_guard = RequestGuard::new(guard, Instant::now(), self.clone());
        match keys {
            Ok(keys) => {
                let (sender, receiver) = oneshot::channel();
                request_guard.duration_sender = Some(sender);
                let simulation = self.clone().simulate_request(keys.to_vec(), options, receiver);
                tokio::spawn(simulation.in_current_span());
            }
            Err(error) => self.reporter.log_dry_run_rejection(None, error),
        }
        Ok(request_guard)
    }

    /// Waits as the request would have, then holds the lock for the request's actual duration.
    async fn simulate_request(
        self: Arc<Self>,
        mut keys: Vec<Key>,
        options: AcquireOptions,
        duration_receiver: oneshot::Receiver<Duration>,
    ) {
        let (locker, started_at) = (&self.locker, Instant::now());
        let digest = locker.resolve_key(&keys[0]).digest;
        // The prefix keeps simulated requests from blocking real ones.
        keys.iter_mut().for_each(|key| *key = Key::from_parts(("tower-lock dry run", &*key)));
        let name = self.reporter.name.without_metrics();
        let acquire = |options| self.acquire_keys(locker, &keys, options, &name, None);

        let mut result = acquire(AcquireOptions { wait: Duration::ZERO, ..options }).await;
        let must_wait = matches!(result, Err(LockError::Busy)) && !options.wait.is_zero();
        if must_wait {
            result = acquire(options.subtract_wait(started_at.elapsed())).await;
        }
        let waited = started_at.elapsed();
        self.reporter.name.metrics.record_outcome(result.as_ref().err(), waited);
        match &result {
            Ok(_) if must_wait => self.reporter.log_dry_run_wait(digest, waited),
            Ok(_) => {}
            Err(error) => return self.reporter.log_dry_run_rejection(Some(digest), error),
        }
        // Without a wait, release when the request ends, or the client's next would get `Busy`.
        if let (Ok(hold_duration), true) = (duration_receiver.await, must_wait) {
            sleep((waited + hold_duration).saturating_sub(started_at.elapsed())).await;
        }
    }
}
