//! One timer for all the short waits of a thread.
//!
//! Setting a tokio timer locks the runtime's timer wheel and can wake another thread, which costs
//! more than a lock. Nearly every timeout is cancelled within milliseconds, so a caller first waits
//! for a tick, and sets its own timer only if it is still waiting then.

use std::{
    cell::RefCell,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Wake, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{Sleep, sleep},
};

use super::signal::{Notified, Signal};

pub(crate) const TICK_INTERVAL: Duration = Duration::from_millis(10);

thread_local! {
    /// Weak, so that it does not retain a runtime that has shut down.
    static NEXT_TICK: RefCell<Weak<Tick>> = const { RefCell::new(Weak::new()) };
}

pub(crate) type TickFuture = Notified<Arc<Tick>>;

/// Resolves after at most [`TICK_INTERVAL`] on the clock of the current runtime.
pub(crate) fn wait_for_tick() -> TickFuture {
    Tick::get_next(Handle::current()).into_future()
}

pub(crate) struct Tick {
    pub runtime: Handle,
    signal: Signal,
    /// Until it fires, its waker keeps this tick alive.
    timer: Mutex<Pin<Box<Sleep>>>,
}

impl Tick {
    /// `runtime` is the current one.
    pub fn get_next(runtime: Handle) -> Arc<Self> {
        let is_usable =
            |tick: &Arc<Self>| tick.runtime.id() == runtime.id() && !tick.signal.has_fired();
        NEXT_TICK
            .with_borrow(Weak::upgrade)
            .filter(is_usable)
            .unwrap_or_else(|| Self::start_timer(runtime))
    }

    pub fn into_future(self: Arc<Self>) -> TickFuture {
        Notified::new_first(self)
    }

    fn start_timer(runtime: Handle) -> Arc<Self> {
        let timer = Mutex::new(Box::pin(sleep(TICK_INTERVAL)));
        let tick = Arc::new(Self { runtime, signal: Signal::default(), timer });
        let waker = Waker::from(tick.clone());
        if tick.timer.lock().as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
        NEXT_TICK.set(Arc::downgrade(&tick));
        tick
    }
}

impl AsRef<Signal> for Tick {
    fn as_ref(&self) -> &Signal {
        &self.signal
    }
}

impl Wake for Tick {
    fn wake(self: Arc<Self>) {
        self.signal.notify_waiters();
    }
}
