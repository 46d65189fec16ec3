//! Aborts a response body if its lock is lost, or `max_hold` or `stall_timeout` elapses.
//!
//! hyper does not poll a body while its client does not read, so the checks need their own task.
//! Most bodies end within microseconds, so the task is spawned only when the body is first woken:
//! by its producer, or by a tick within [`TICK_INTERVAL`].

use std::{
    pin::pin,
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tracing::{Instrument, Span};

use super::{body_state::BodyState, request_guard::run_while_held};
use crate::{
    LockError,
    shared_table::{TICK_INTERVAL, Tick},
};

pub(super) struct Watchdog {
    pub body_state: Mutex<BodyState>,
    /// Has its own mutex, because a producer may call `wake` while `body_state` is locked.
    pub reader: Mutex<ReaderState>,
    pub body_ended: Notify,
}

pub(super) struct ReaderState {
    pub waker: Option<Waker>,
    /// The start of `stall_timeout`. `None` while the reader waits for the producer.
    pub unread_since: Option<Instant>,
    /// The runtime and span for the watchdog's task. `None` once it is spawned.
    spawn_context: Option<(Arc<Tick>, Span)>,
}

impl Watchdog {
    pub fn new(body_state: BodyState, tick: Arc<Tick>) -> Self {
        let unread_since = Some(Instant::now());
        let spawn_context = Some((tick, Span::current()));
        let reader = Mutex::new(ReaderState { waker: None, unread_since, spawn_context });
        Self { body_state: Mutex::new(body_state), reader, body_ended: Notify::new() }
    }

    async fn monitor_body(self: Arc<Self>) {
        let (handle, remaining_hold, limits) = match &*self.body_state.lock() {
            BodyState::Open(body) => {
                // Only the handle is cloned: a guard would keep the lock held.
                let guard = &body.request_guard;
                let handle = guard.lock_guard.get_handle().clone();
                (handle, guard.get_remaining_hold(), *guard.get_limits())
            }
            BodyState::Ended | BodyState::Aborted(_) => return,
        };
        let stall = pin!(self.wait_for_stall(limits.stall_timeout));
        let result = tokio::select! {
            () = self.body_ended.notified() => return,
            result = run_while_held(&handle, limits.is_lost, remaining_hold, stall) => result,
        };
        self.body_state.lock().abort_body(result.err().unwrap_or(LockError::Stalled));
        self.wake_by_ref();
    }

    async fn wait_for_stall(&self, stall_timeout: Duration) {
        loop {
            let unread_for = self.reader.lock().unread_since.map(|since| since.elapsed());
            match stall_timeout.max(TICK_INTERVAL).saturating_sub(unread_for.unwrap_or_default()) {
                Duration::ZERO => return,
                remaining => sleep(remaining).await,
            }
        }
    }
}

/// A frame may be ready: starts `stall_timeout`, wakes the reader, and spawns the task once.
impl Wake for Watchdog {
    fn wake(self: Arc<Self>) {
        let mut reader = self.reader.lock();
        reader.unread_since.get_or_insert_with(Instant::now);
        let (waker, spawn_context) = (reader.waker.take(), reader.spawn_context.take());
        drop(reader);
        if let Some(waker) = waker {
            waker.wake();
        }
        if let Some((tick, span)) = spawn_context {
            tick.runtime.spawn(self.monitor_body().instrument(span));
        }
    }
}
