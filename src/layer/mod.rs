//! The lock as HTTP middleware.
//!
//! For each request, `service` gets its keys from `extraction` and then a `RequestGuard` from
//! `admission`, while `request_body` reads ahead. It runs the handler in a `LingerFuture`, and
//! moves the guard into the `response_body`.

mod admission;
mod body_state;
mod builder;
mod close_delimited;
mod disconnect;
mod dry_run;
mod extension;
mod extraction;
mod logging;
mod rejection;
mod request_body;
mod request_guard;
mod response_body;
mod response_frames;
mod retry_after;
mod service;
mod watchdog;

use std::sync::Arc;

use http::{Response, StatusCode, request::Parts};

pub use self::{
    builder::LockLayer,
    rejection::Rejection,
    response_body::LockBody,
    service::{LockService, ResponseFuture},
};
use self::{disconnect::KeepTaskLocal, logging::Reporter, request_guard::HoldLimits};
use crate::{
    Locker,
    key::{Extractor, Key},
    locker::AcquireOptions,
};

type RequestFn<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;

/// The options of one [`LockLayer`]. Each step of a request is a method of it.
#[derive(Clone)]
struct Settings {
    locker: Locker,
    fallback: Option<Locker>,
    /// The layer's name, as the first part of every key.
    key_prefix: Key,
    extractor: Arc<dyn Extractor>,
    when: Option<RequestFn<bool>>,
    is_optional: bool,
    fair_by: Option<Arc<dyn Extractor>>,
    label_with: Option<RequestFn<String>>,
    task_locals: Vec<KeepTaskLocal>,
    options: AcquireOptions,
    /// Overrides `options.limit`.
    permits_with: Option<RequestFn<u32>>,
    has_shared_reads: bool,
    limits: HoldLimits,
    hold_body: bool,
    status: StatusCode,
    on_reject: Option<Arc<dyn Fn(Rejection) -> Response<LockBody> + Send + Sync>>,
    /// The source of the guards in a dry run. `None` if `dry_run` is off.
    dry_run_locker: Option<Locker>,
    reporter: Arc<Reporter>,
}
