//! Keeps the table in sync with the store, with one [`Driver`] for each partition.
//!
//! `Driver` makes every decision, with no I/O and no clock. It uses `session` for the content of
//! batches, which keeps its state in `lease`, `membership` and `store_clock`. `task` runs it against
//! a store, on the threads of `threads`. `handle` is the locker's channel to it, and `exit` the
//! exiting process's.

mod exit;
mod handle;
mod lease;
mod membership;
pub(crate) mod session;
mod state_machine;
mod store_clock;
mod task;
mod threads;

pub(crate) use self::{
    handle::DriverHandle,
    state_machine::{Command, Driver, PipelineTrigger},
};
