//! The acquisition of a request's locks.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use futures_util::FutureExt;
use http::{Extensions, request::Parts};
use tokio::time::Instant;

use super::{Rejection, Settings, extension, request_guard::RequestGuard};
use crate::{
    LockError, LockGuard, Locker,
    key::Key,
    key_encoding::Digest,
    locker::{AcquireOptions, Acquisition, LockName},
    protocol::SHARED,
};

/// What a request needs locked.
#[derive(Clone, Copy)]
pub(super) struct RequestKeys<'a> {
    /// At least one key.
    pub list: &'a [Key],
    /// From `fair_by`.
    pub group: Option<u64>,
}

impl Settings {
    /// Locks `keys` and attaches the guard to `parts`. Only a dry run admits an `Err` as `keys`.
    pub(super) async fn acquire_locks(
        self: &Arc<Self>,
        keys: Result<RequestKeys<'_>, &LockError>,
        outer_arrival: Option<Instant>,
        parts: &mut Parts,
    ) -> Result<RequestGuard, Rejection> {
        let now = Instant::now();
        let arrived_at = outer_arrival.unwrap_or(now);
        let (group, keys) = (keys.ok().and_then(|keys| keys.group), keys.map(|keys| keys.list));
        let options = AcquireOptions { limit: self.get_limit(parts), group, ..self.options };
        let options = outer_arrival.map_or(options, |time| options.subtract_wait(now - time));
        // The rare paths are boxed, so that they do not enlarge every request's future.
        if let Some(locker) = &self.dry_run_locker {
            let request_guard = Box::pin(self.admit_dry_run(locker, keys, options)).await;
            let request_guard = request_guard.map_err(|error| self.build_rejection(error))?;
            // A dry run's guard must not hide the guard of an outer layer, which may be real.
            if LockGuard::from_extensions(&parts.extensions).is_none() {
                extension::attach_guard(&mut parts.extensions, &request_guard.lock_guard, now);
            }
            return Ok(request_guard);
        }
        let keys = keys.map_err(|error| self.build_rejection(error.clone()))?;
        let name = match &self.label_with {
            Some(get_label) => Cow::Owned(self.reporter.name.with_label(get_label(parts))),
            None => Cow::Borrowed(&self.reporter.name),
        };
        let extensions = outer_arrival.map(|_| &parts.extensions);
        let acquisition = match &self.fallback {
            Some(fallback) => Acquisition::Waiting(
                self.acquire_with_fallback(fallback, keys, options, &name, extensions).boxed(),
            ),
            None => self.acquire_keys(&self.locker, keys, options, &name, extensions),
        };
        let has_waited = !acquisition.is_granted();
        let guard = name.metrics.measure_acquisition(acquisition).await.map_err(|error| {
            let delays = keys.iter().map(|key| {
                let load = self.locker.get_queue_load(self.locker.resolve_key(key).digest);
                self.reporter.average_hold.estimate_delay(load, options.limit)
            });
            self.build_rejection(error).with_busy_delay(delays.max().unwrap_or_default())
        })?;
        extension::attach_guard(&mut parts.extensions, &guard, arrived_at);
        let acquired_at = if has_waited { Instant::now() } else { now };
        Ok(RequestGuard::new(guard, acquired_at, self.clone()))
    }

    pub(super) fn build_rejection(&self, error: LockError) -> Rejection {
        Rejection::new(error, self.status, Some(self.reporter.name.as_str().into()))
    }

    fn get_limit(&self, parts: &Parts) -> u32 {
        match &self.permits_with {
            _ if self.has_shared_reads && parts.method.is_safe() => SHARED,
            Some(get_permits) => get_permits(parts),
            None => self.options.limit,
        }
    }

    async fn acquire_with_fallback(
        &self,
        fallback: &Locker,
        keys: &[Key],
        options: AcquireOptions,
        name: &LockName,
        extensions: Option<&Extensions>,
    ) -> Result<LockGuard, LockError> {
        let acquire_on =
            |locker, options| self.acquire_keys(locker, keys, options, name, extensions);
        let started_at = Instant::now();
        match acquire_on(&self.locker, AcquireOptions { has_fallback: true, ..options }).await {
            Err(LockError::Unavailable { .. } | LockError::Lost) => {
                acquire_on(fallback, options.subtract_wait(started_at.elapsed())).await
            }
            result => result,
        }
    }

    /// Acquires all of `keys`, of which there is at least one, or none. `extensions` has the guards
    /// of outer layers, if there are any.
    pub(super) fn acquire_keys<'a>(
        &self,
        locker: &'a Locker,
        keys: &'a [Key],
        options: AcquireOptions,
        name: &'a LockName,
        extensions: Option<&'a Extensions>,
    ) -> Acquisition<'a> {
        // A computed limit of 0 is a decision about the client, not a configuration error.
        if options.limit == 0 && self.permits_with.is_some() {
            return Err(LockError::Busy).into();
        }
        let [key] = keys else {
            let acquisition = acquire_several_keys(locker, keys, options, name, extensions);
            return Acquisition::Waiting(Box::pin(acquisition));
        };
        let key = locker.resolve_key(key);
        match find_outer_guard(locker, key.digest, options.limit, extensions) {
            Some(result) => result.into(),
            None => locker.clone().acquire_lock(key, options, name),
        }
    }
}

async fn acquire_several_keys(
    locker: &Locker,
    keys: &[Key],
    options: AcquireOptions,
    name: &LockName,
    extensions: Option<&Extensions>,
) -> Result<LockGuard, LockError> {
    let (mut indices, mut guards, mut new_keys) = (HashMap::new(), Vec::new(), Vec::new());
    for (index, key) in keys.iter().map(|key| locker.resolve_key(key)).enumerate() {
        if *indices.entry(key.digest).or_insert(index) == index {
            match find_outer_guard(locker, key.digest, options.limit, extensions) {
                Some(result) => guards.push(result?),
                None => new_keys.push(key),
            }
        }
    }
    guards.extend(locker.acquire_all(new_keys, options, name).await?);
    guards.sort_by_key(|guard| indices[&guard.get_handle().key]);
    Ok(LockGuard::combine_guards(guards, &name.metrics))
}

/// The guard of an outer layer that holds `key`. Without it, the request would wait for itself.
fn find_outer_guard(
    locker: &Locker,
    key: Digest,
    limit: u32,
    extensions: Option<&Extensions>,
) -> Option<Result<LockGuard, LockError>> {
    let guard = extension::iter_guards(extensions?)
        .find_map(|guard| guard.find_key_guard(locker, key).cloned())
        .filter(|_| limit > 0)?;
    Some(if guard.get_handle().id.limit <= limit {
        Ok(guard)
    } else {
        Err(LockError::setup(format!(
            "an outer layer holds this key as `shared` or with `permits` above this layer's \
             {limit}: make the layer with the smaller limit the outer one"
        )))
    })
}
