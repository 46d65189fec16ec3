//! [`LockLayer`] and its options.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Response, StatusCode, request::Parts};
use http_body::Body;
use tokio::task::LocalKey;
use tower::{BoxError, Layer};

use super::{
    LockBody, LockService, Rejection, Settings, logging::Reporter, request_guard::HoldLimits,
};
use crate::{
    Locker,
    key::{Extractor, Key},
    locker::{AcquireOptions, RequestHandle},
    protocol::SHARED,
};

/// Acquires a lock on each request's key before the inner service runs, and releases it when the
/// response body has ended or is dropped.
///
/// ```
/// use std::time::Duration;
/// use axum::{Router, routing::post};
/// use tower_lock::{LockLayer, Locker, key};
///
/// let one_per_client = LockLayer::new(Locker::memory(), "reports", key::header("x-api-key"))
///     .wait(Duration::from_secs(2));
/// let app: Router = Router::new()
///     .route("/reports", post(|| async { "done" }))
///     .route_layer(one_per_client);
/// ```
///
/// A rejection is a response, so the layer needs no error handler. The inner service's error passes
/// through unchanged. All state is in the [`Locker`], so clones of a layer share their locks.
#[derive(Clone)]
#[must_use = "a layer does nothing until it is added to a router or a service"]
pub struct LockLayer(pub(super) Arc<Settings>);

impl LockLayer {
    /// Creates a layer whose keys are `name` followed by the value from `extractor`. `name`
    /// separates these keys from those of other layers, and labels logs and metrics.
    ///
    /// Outside the layer, `locker.lock((name, value))` acquires the same lock.
    pub fn new(locker: Locker, name: impl Into<String>, extractor: impl Extractor) -> Self {
        let name = name.into();
        Self(Arc::new(Settings {
            locker,
            fallback: None,
            key_prefix: Key::from_parts(&name),
            extractor: Arc::new(extractor),
            when: None,
            is_optional: false,
            fair_by: None,
            label_with: None,
            task_locals: Vec::new(),
            options: AcquireOptions::default(),
            permits_with: None,
            has_shared_reads: false,
            limits: HoldLimits::DEFAULT,
            hold_body: true,
            status: StatusCode::TOO_MANY_REQUESTS,
            on_reject: None,
            dry_run_locker: None,
            reporter: Arc::new(Reporter::new(&name)),
        }))
    }

    /// How long a request waits for its lock before it is rejected. The default is 10 s.
    ///
    /// In stacked layers it counts from the arrival at the first, so the waits do not add up.
    ///
    /// Zero does not queue. On Redis or PostgreSQL, a response then ends only once the store has
    /// recorded the release (one round trip, 500 ms at most), so the client's next request is not
    /// rejected.
    ///
    #[doc = example!("layer.wait(Duration::from_secs(2))")]
    pub fn wait(self, wait: Duration) -> Self {
        self.update_settings(|settings| settings.options.wait = wait)
    }

    /// How many requests may wait for one key in this process. The next is rejected at once. The
    /// default is 128; [`LockerBuilder::max_waiters`](crate::LockerBuilder::max_waiters) bounds
    /// the sum.
    ///
    #[doc = example!("layer.max_waiters(8)")]
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        self.update_settings(|settings| settings.options.max_waiters = max_waiters)
    }

    /// Admits up to `permits` requests for a key at once, over all processes. Zero causes a 500.
    ///
    #[doc = example!("layer.permits(3)")]
    pub fn permits(self, permits: u32) -> Self {
        self.update_settings(|settings| {
            (settings.options.limit, settings.permits_with) = (permits, None)
        })
    }

    /// Computes [`permits`](Self::permits) from the request. If the holders of a key have different
    /// limits, the smallest applies. Zero rejects the request as busy, which suits a suspended plan.
    ///
    #[doc = example!("#[derive(Clone)]\nstruct Paid;\n\nlayer.permits_with(|request| if request.extensions.get::<Paid>().is_some() { 5 } else { 1 })")]
    pub fn permits_with(self, permits: impl Fn(&Parts) -> u32 + Send + Sync + 'static) -> Self {
        self.update_settings(|settings| settings.permits_with = Some(Arc::new(permits)))
    }

    /// Serves waiters in rotation between groups, such as tenants, and in FIFO order within each.
    /// One group alone may use every permit. A full queue rejects the newest waiter of the largest
    /// group.
    ///
    /// A request with no group gets 400. With [`optional`](Self::optional), all such requests form
    /// one group. If `group` yields several keys, the first is the group.
    ///
    #[doc = example!("layer.permits(8).fair_by(key::header(\"x-tenant\"))")]
    pub fn fair_by(self, group: impl Extractor) -> Self {
        self.update_settings(|settings| settings.fair_by = Some(Arc::new(group)))
    }

    /// Gives each lock a readable label, such as a user name, for
    /// [`list_locks`](Locker::list_locks). It never reaches the store, logs or metrics.
    ///
    #[doc = example!("layer.label_with(|request| request.uri.path().to_owned())")]
    pub fn label_with(self, get_label: impl Fn(&Parts) -> String + Send + Sync + 'static) -> Self {
        self.update_settings(|settings| settings.label_with = Some(Arc::new(get_label)))
    }

    /// Makes every request a reader. Readers run concurrently, but never with a writer: a request
    /// of an exclusive layer with the same name, or of [`Locker::lock`].
    ///
    #[doc = example!("layer.shared()")]
    pub fn shared(self) -> Self {
        self.permits(SHARED)
    }

    /// Makes requests with a safe method (`GET`, `HEAD`, `OPTIONS`, `TRACE`) readers. The others
    /// remain writers, unless `permits` is set.
    ///
    #[doc = example!("layer.shared_reads()")]
    pub fn shared_reads(self) -> Self {
        self.update_settings(|settings| settings.has_shared_reads = true)
    }

    /// The status for a busy key or a full queue. The default, 429, refers to the client; 423
    /// refers to the resource. An unavailable store is always 503.
    ///
    #[doc = example!("layer.status(http::StatusCode::LOCKED)")]
    pub fn status(self, status: StatusCode) -> Self {
        self.update_settings(|settings| settings.status = status)
    }

    /// The longest that a request may hold its lock. Then its handler is cancelled (503), or its
    /// body ends with an error. There is no limit by default, so a long export is never aborted.
    /// Only this option stops a client that transfers data slowly but steadily.
    ///
    /// A guard that was moved into a task or a WebSocket is then [lost](crate::LockGuard::lost).
    ///
    #[doc = example!("layer.max_hold(Duration::from_secs(60))")]
    pub fn max_hold(self, max_hold: Duration) -> Self {
        self.update_settings(|settings| settings.limits.max_hold = Some(max_hold))
    }

    /// How long a started handler keeps running, with the lock held, after its client disconnects
    /// or an outer timeout drops it. Work in `spawn_blocking` or a database outlives a dropped
    /// future, so cancelling at once would let a client start a concurrent run. The default is
    /// 5 min; zero cancels at once. [`max_lingering`](crate::LockerBuilder::max_lingering) bounds
    /// their number.
    ///
    #[doc = example!("layer.linger(Duration::from_secs(30))")]
    pub fn linger(self, linger: Duration) -> Self {
        self.update_settings(|settings| settings.limits.linger = linger)
    }

    /// Keeps a task-local that outer middleware sets, such as the current user, for a handler that
    /// [lingers](Self::linger) in a new task. In stacked layers, set it on the outermost one that is
    /// inside that middleware.
    ///
    #[doc = example!("tokio::task_local!(static USER: String);\n\nlayer.keep_task_local(&USER)")]
    pub fn keep_task_local<T: Clone + Send>(self, task_local: &'static LocalKey<T>) -> Self {
        // tokio drops a future inside the scope of its task-locals, so the value is still set then.
        let keep = move |handler: BoxFuture<'static, ()>| match task_local.try_get() {
            Ok(value) => task_local.scope(value, handler).boxed(),
            Err(_) => handler,
        };
        self.update_settings(|settings| settings.task_locals.push(Arc::new(keep)))
    }

    /// How long a client may stall a body before the lock is released. The default is 60 s.
    ///
    /// A request body is stalled while the handler waits for it and gets less than 240 bytes a
    /// second. It then ends with an error, and the response is 408. gRPC streams are exempt.
    ///
    /// A response body is stalled while it has data that the client leaves unread. It is then
    /// aborted. A read is detected only when the connection's buffers have free capacity again,
    /// so a client must drain a large part of them within `stall_timeout`.
    ///
    #[doc = example!("layer.stall_timeout(Duration::from_secs(15))")]
    pub fn stall_timeout(self, stall_timeout: Duration) -> Self {
        self.update_settings(|settings| settings.limits.stall_timeout = stall_timeout)
    }

    /// Whether the lock is held until the body has ended, as it is by default. With `false` it is
    /// released with the headers, which suits an event stream.
    ///
    #[doc = example!("layer.hold_body(false)")]
    pub fn hold_body(self, hold_body: bool) -> Self {
        self.update_settings(|settings| settings.hold_body = hold_body)
    }

    /// Locks only the requests for which `predicate` is true. A handler for both kinds takes
    /// an `Option<LockGuard>`.
    ///
    #[doc = example!("layer.when(|request| !request.method.is_safe())")]
    pub fn when(self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.update_settings(|settings| settings.when = Some(Arc::new(predicate)))
    }

    /// Admits a request that has no key, without a lock. An empty or ambiguous key is still a 400.
    ///
    #[doc = example!("layer.optional()")]
    pub fn optional(self) -> Self {
        self.update_settings(|settings| settings.is_optional = true)
    }

    /// Replaces the response to a rejected request. A gRPC request keeps its gRPC status.
    ///
    #[doc = example!("use axum::response::IntoResponse;\n\nlayer.on_reject(|rejection| (rejection.status(), \"one report at a time\").into_response())")]
    pub fn on_reject<B>(
        self,
        build_response: impl Fn(Rejection) -> Response<B> + Send + Sync + 'static,
    ) -> Self
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let build_response = move |rejection| build_response(rejection).map(LockBody::new);
        self.update_settings(|settings| settings.on_reject = Some(Arc::new(build_response)))
    }

    /// With `true`, admits every request at once and aborts none. The log and the metrics report
    /// which would have waited or been rejected. Neither the layer nor a handler's guard blocks
    /// any real lock.
    ///
    #[doc = example!("layer.dry_run(true)")]
    pub fn dry_run(self, dry_run: bool) -> Self {
        self.update_settings(|settings| {
            settings.dry_run_locker = dry_run.then(|| settings.locker.create_memory_child())
        })
    }

    /// Sends requests to `locker`, without delay, while the store is known to be unavailable. Use
    /// it for routes that must stay available. The remainder of `wait` applies to `locker`, but a
    /// store's timeout is always at least 2 s.
    ///
    /// A handler that is running when the lease expires is not cancelled, though its guard reports
    /// the loss. [`force_release`](Locker::force_release) still cancels it.
    ///
    /// **The two lockers do not exclude each other**, their tokens are unrelated, and a locker in
    /// memory excludes only within its process.
    ///
    #[doc = example!("layer.fallback(Locker::memory())")]
    pub fn fallback(self, locker: Locker) -> Self {
        self.update_settings(|settings| {
            settings.fallback = Some(locker);
            settings.limits.is_lost = RequestHandle::is_revoked;
        })
    }

    fn update_settings(mut self, update: impl FnOnce(&mut Settings)) -> Self {
        update(Arc::make_mut(&mut self.0));
        self
    }
}

impl<S> Layer<S> for LockLayer {
    type Service = LockService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LockService::new(inner, self.clone())
    }
}

impl fmt::Debug for LockLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockLayer")
            .field("name", &self.0.reporter.name.as_str())
            .field("options", &self.0.options)
            .field("limits", &self.0.limits)
            .field("hold_body", &self.0.hold_body)
            .finish_non_exhaustive()
    }
}

/// A doctest in which `layer` is a `LockLayer`.
macro_rules! example {
    ($code:literal) => {
        concat!(
            "```\n",
            "# use std::time::Duration;\n",
            "# use tower_lock::{LockLayer, Locker, key};\n",
            "# let layer = LockLayer::new(Locker::memory(), \"reports\", key::global());\n",
            "# let _: LockLayer = {\n",
            $code,
            "\n# };\n```"
        )
    };
}
use example;
