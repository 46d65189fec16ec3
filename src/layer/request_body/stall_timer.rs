//! `stall_timeout` for a request body. Only the time in which a reader waits for data counts.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    runtime::Handle,
    time::{Instant, Sleep, sleep_until},
};

use crate::{
    layer::response_frames::NextFrame,
    shared_table::{TICK_INTERVAL, Tick, TickFuture},
};

/// A slower upload is stalled, so that a client cannot hold a lock with an occasional byte.
const MIN_BYTES_PER_SECOND: f64 = 240.0;

/// A reader that polls this long after its deadline had stopped waiting for the body.
const MAX_WAKE_LATENCY: Duration = Duration::from_secs(1);

/// Measures periods that each end once they have the minimum number of bytes for `timeout`.
pub(super) struct StallTimer {
    timeout: Duration,
    /// The completed waits and the bytes of the current period.
    wait_duration: Duration,
    byte_count: usize,
    waiting_since: Option<Instant>,
    /// Waits count only after it, since most bodies arrive sooner.
    tick: Option<TickFuture>,
    /// It is reset only when it fires, since deadlines never decrease.
    sleep: Option<Pin<Box<Sleep>>>,
}

impl StallTimer {
    pub fn new(timeout: Duration) -> Self {
        let (timeout, wait_duration) = (timeout.max(TICK_INTERVAL), Duration::ZERO);
        Self { timeout, wait_duration, byte_count: 0, waiting_since: None, tick: None, sleep: None }
    }

    /// Records one `poll` of the body. Returns whether the body is stalled.
    pub fn record_poll(&mut self, poll: &Poll<NextFrame>, cx: &mut Context<'_>) -> bool {
        match poll {
            Poll::Pending => return self.poll_deadline(cx).is_ready(),
            Poll::Ready(Some(Ok(frame))) => {
                self.record_bytes(frame.data_ref().map_or(0, |data| data.len()))
            }
            Poll::Ready(_) => {}
        }
        false
    }

    fn record_bytes(&mut self, byte_count: usize) {
        self.wait_duration += self.waiting_since.take().map_or_default(|since| since.elapsed());
        self.byte_count += byte_count;
        if self.byte_count as f64 >= MIN_BYTES_PER_SECOND * self.timeout.as_secs_f64()
            || self.wait_duration.saturating_sub(self.timeout) > MAX_WAKE_LATENCY
        {
            (self.wait_duration, self.byte_count) = (Duration::ZERO, 0);
        }
    }

    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.sleep.is_none() {
            // A handler may read its body on a thread that has no timers.
            let Ok(runtime) = Handle::try_current() else { return Poll::Pending };
            let tick = self.tick.get_or_insert_with(|| Tick::get_next(runtime).into_future());
            ready!(tick.poll_unpin(cx));
        }
        let waiting_since = *self.waiting_since.get_or_insert_with(Instant::now);
        let deadline = waiting_since.checked_add(self.timeout.saturating_sub(self.wait_duration));
        let Some(deadline) = deadline else { return Poll::Pending };
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        loop {
            ready!(sleep.poll_unpin(cx));
            if sleep.deadline() >= deadline {
                return Poll::Ready(());
            }
            sleep.as_mut().reset(deadline);
        }
    }
}
