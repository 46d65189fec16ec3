//! The driver inside an application's process: code that blocks or panics, slow links, and exit.
#![cfg(feature = "redis")]

mod dropped_locker;
mod exit;
mod fixture;
mod pipelining;
#[cfg(feature = "metrics")]
mod recorder;
mod slow_link;
mod subscriber;
mod wakers;
