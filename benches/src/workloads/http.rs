//! The overhead of the layer on an HTTP server whose handlers do no work.

use std::fmt;

use axum::{
    body::{Body, Bytes},
    routing::{MethodRouter, get},
};
use futures_util::{StreamExt, stream};

use crate::{
    harness::{KeySource, RunOptions, Store, wrk},
    implementations::{Baseline, Middleware, Mode, build_header_layer},
    report::{Bound, Report, Table},
};

const DESCRIPTION: &str = "`wrk` with 64 connections, and a new user ID for each request.";
static KIBIBYTE: [u8; 1024] = [b'.'; 1024];

pub async fn run_benchmark(options: &RunOptions, report: &mut Report) {
    let store = Store::start_server();
    let table = compare_variants(options, &store, "empty handler", get(async || {}))
        .await
        .add_ratio_target(Variant::InMemory, wrk::REQUEST_RATE, Bound::AtLeast(0.95))
        .add_ratio_target(Variant::OnRedis, wrk::REQUEST_RATE, Bound::AtLeast(0.8));
    report.add_table(table.enable_chart());

    let options = options.divide_duration(2);
    let handler = get(async || &KIBIBYTE);
    report.add_table(compare_variants(&options, &store, "a body of 1 KiB", handler).await);
    let table = compare_variants(&options, &store, "a stream of 4 × 1 KiB", get(stream_body)).await;
    report.add_table(table.add_note("The baseline releases its lock before the body is sent."));
}

async fn stream_body() -> Body {
    Body::from_stream(stream::repeat(Ok::<_, !>(Bytes::from_static(&KIBIBYTE))).take(4))
}

async fn compare_variants(
    options: &RunOptions,
    store: &Store,
    title: &str,
    handler: MethodRouter,
) -> Table {
    let variants = [
        Variant::NoLayer,
        Variant::PassThrough,
        Variant::InMemory,
        Variant::OnRedis,
        Variant::Baseline,
    ];
    let run_trial = async |variant: &Variant| {
        let middleware = variant.build_middleware(store).await;
        let router = middleware.build_checked_router(handler.clone()).await;
        wrk::run_load(router, KeySource::Header, options.duration).await
    };
    let rows = options.run_rounds(&variants, run_trial).await;
    Table::new(format!("HTTP, {title}"), DESCRIPTION, rows).set_reference(Variant::NoLayer)
}

enum Variant {
    NoLayer,
    PassThrough,
    InMemory,
    OnRedis,
    Baseline,
}

impl Variant {
    async fn build_middleware(&self, store: &Store) -> Middleware {
        let store = match self {
            Self::NoLayer => return Middleware::None,
            Self::PassThrough => return Middleware::PassThrough,
            Self::Baseline => return Middleware::Baseline(Baseline::connect(store).await),
            Self::InMemory => &Store::Memory,
            Self::OnRedis => store,
        };
        Middleware::Limited(build_header_layer(Mode::Exclusive.connect_locker(store).await), 1)
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoLayer => "axum, no layer",
            Self::PassThrough => "a layer that does nothing",
            Self::InMemory => "tower-lock in memory",
            Self::OnRedis => "tower-lock on Redis",
            Self::Baseline => "baseline",
        })
    }
}
