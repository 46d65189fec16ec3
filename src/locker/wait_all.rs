//! The acquisition of several locks, all or none.
//!
//! Every caller waits for keys in digest order, which prevents deadlock. To save round trips, it
//! also requests the following keys at once, and cancels those requests if an earlier key is
//! busy. So it holds a later key without an earlier one for about two round trips at most.

use std::{collections::VecDeque, time::Duration};

use tokio::{
    task::coop,
    time::{Instant, timeout},
};

use super::{AcquireOptions, Acquisition, LockGuard, LockName, Locker};
use crate::{
    LockError,
    protocol::{STORE_TIMEOUT, StoreKey},
};

/// Added to two round trips, after which a key without a decision is assumed to be busy.
const REPLY_MARGIN: Duration = Duration::from_millis(5);

impl Locker {
    /// Returns a guard for each distinct key, in the order of `keys`.
    pub(crate) async fn acquire_all(
        &self,
        keys: Vec<StoreKey>,
        options: AcquireOptions,
        name: &LockName,
    ) -> Result<Vec<LockGuard>, LockError> {
        let mut keys: Vec<_> = keys.into_iter().enumerate().collect();
        keys.sort_by_key(|(_, key)| key.digest);
        keys.dedup_by_key(|(_, key)| key.digest);
        let (indices, keys): (Vec<_>, Vec<_>) = keys.into_iter().unzip();

        let acquisition = self.acquire_sorted(&keys, options, name);
        let guards = match self.has_store() {
            false => acquisition.await?,
            true => timeout(options.wait.saturating_add(STORE_TIMEOUT), acquisition)
                .await
                .unwrap_or_else(|_| Err(LockError::store_timeout()))?,
        };
        let mut guards: Vec<_> = indices.into_iter().zip(guards).collect();
        guards.sort_by_key(|&(index, _)| index);
        let guards: Vec<_> = guards.into_iter().map(|(_, guard)| guard).collect();
        if guards.iter().any(LockGuard::is_lost) { Err(LockError::Lost) } else { Ok(guards) }
    }

    async fn acquire_sorted(
        &self,
        keys: &[StoreKey],
        options: AcquireOptions,
        name: &LockName,
    ) -> Result<Vec<LockGuard>, LockError> {
        let (started_at, mut guards) = (Instant::now(), Vec::with_capacity(keys.len()));
        // After a busy key it restarts at 1 and doubles, so the cancelled requests are O(n) in total.
        let (mut requests, mut max_request_count) = (VecDeque::new(), keys.len());
        while let Some(key) = keys.get(guards.len()) {
            coop::consume_budget().await;
            let Some(mut request) = requests.pop_front() else {
                let remaining = keys[guards.len()..].iter().take(max_request_count);
                let options = options.subtract_wait(started_at.elapsed());
                requests = self.enqueue_requests(remaining, options, name);
                max_request_count = max_request_count.saturating_mul(2);
                continue;
            };
            if let Some(partition) =
                self.0.table.get_partition(key.digest).filter(|_| !requests.is_empty())
            {
                let reply_time = 2 * *partition.round_trip.lock() + REPLY_MARGIN;
                if let Ok(result) = timeout(reply_time, &mut request).await {
                    guards.push(result?);
                    continue;
                }
                (requests, max_request_count) = (VecDeque::new(), 1);
            }
            guards.push(request.await?);
        }
        Ok(guards)
    }

    /// Enqueues `keys` for one batch, up to the first that is busy in this process.
    fn enqueue_requests<'a, 'b>(
        &self,
        keys: impl Iterator<Item = &'a StoreKey>,
        options: AcquireOptions,
        name: &'b LockName,
    ) -> VecDeque<Acquisition<'b>> {
        let (mut requests, _pause) = (VecDeque::new(), self.0.table.pause_sync_signals());
        for key in keys {
            let request = self.clone().acquire_lock(key.clone(), options, name);
            let is_busy = !request.is_granted() && {
                let load = self.get_queue_load(key.digest);
                !self.has_store() || load.waiter_count > 1 || load.holder_count >= options.limit
            };
            requests.push_back(request);
            if is_busy {
                break;
            }
        }
        requests
    }
}
