//! The middleware that wraps the handler in the HTTP workloads.

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    routing::{MethodRouter, Route, get},
};
use tower::{ServiceExt, layer::layer_fn, service_fn};
use tower_lock::{LockLayer, Locker, key};

use super::Baseline;
use crate::harness::{ExclusionChecker, Lock, USER_HEADER, build_request, tasks};

pub const LAYER_NAME: &str = "bench";

pub fn build_header_layer(locker: Locker) -> LockLayer {
    LockLayer::new(locker, LAYER_NAME, key::header(USER_HEADER))
}

pub enum Middleware {
    None,
    /// A layer that only calls the inner service, which is the least that any layer costs in axum.
    PassThrough,
    Baseline(Baseline),
    /// A layer and its limit of concurrent requests per key.
    Limited(LockLayer, u32),
    /// A shared layer, which admits any number of requests, and an exclusive one on the same keys.
    Shared(LockLayer, LockLayer),
    /// A layer that is configured to exclude no request.
    NonLocking(LockLayer),
}

impl Middleware {
    /// Asserts that this middleware enforces its limit, then wraps `handler` in it.
    pub async fn build_checked_router(&self, handler: MethodRouter) -> Router {
        let checker = Arc::new(ExclusionChecker::default());
        let build_contender = |middleware: &Self, limit| {
            let checker = checker.clone();
            middleware.build_router(get(async move || checker.simulate_holder(limit).await))
        };
        let contenders = match self {
            Self::None | Self::PassThrough | Self::NonLocking(_) => {
                return self.build_router(handler);
            }
            Self::Baseline(_) => vec![build_contender(self, 1)],
            Self::Limited(_, limit) => vec![build_contender(self, *limit)],
            Self::Shared(_, writer) => {
                let writer = Self::Limited(writer.clone(), 1);
                vec![build_contender(self, u32::MAX), build_contender(&writer, 1)]
            }
        };
        let user_id = tasks::allocate_key_range();
        let (statuses, _) = tasks::run_tasks(&contenders, 6, |router, _| async move {
            router.oneshot(build_request(user_id)).await.unwrap().status()
        })
        .await;
        // A layer with a `wait` of zero rejects the requests that exceed its limit.
        let is_expected = |status: &StatusCode| [200, 429].contains(&status.as_u16());
        assert!(
            statuses.contains(&StatusCode::OK) && statuses.iter().all(is_expected),
            "expected at least one status 200 and otherwise 429, got {statuses:?}"
        );
        checker.assert_exclusion();
        self.build_router(handler)
    }

    fn build_router(&self, handler: MethodRouter) -> Router {
        let router = Router::new().route("/users/{user}", handler);
        let router = match self {
            Self::None => router,
            Self::PassThrough => router.route_layer(layer_fn(|route: Route| route)),
            Self::Baseline(baseline) => add_baseline_layer(router, baseline.clone()),
            Self::Limited(layer, _) | Self::Shared(layer, _) | Self::NonLocking(layer) => {
                router.route_layer(layer.clone())
            }
        };
        // Without this, a router that is called directly rebuilds its layers for each request.
        router.with_state(())
    }
}

/// Avoids the boxing of `axum::middleware::from_fn`. The lock is released before the body is sent.
fn add_baseline_layer(router: Router, baseline: Baseline) -> Router {
    router.route_layer(layer_fn(move |route: Route| {
        let baseline = baseline.clone();
        service_fn(move |request: Request| {
            let (baseline, route) = (baseline.clone(), route.clone());
            let key = request.headers()[USER_HEADER].clone();
            async move { baseline.run_locked(key.to_str().unwrap(), route.oneshot(request)).await }
        })
    }))
}
