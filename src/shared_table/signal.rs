//! A broadcast like tokio's `Notify::notify_waiters`, in which one waker that blocks or panics does
//! not keep the others from being called.

use std::{
    mem,
    ops::Deref,
    pin::Pin,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use slab::Slab;

use super::Wakeup;

/// The number of wakers for which an empty signal keeps its allocation.
const MAX_IDLE_CAPACITY: usize = 256;

/// No waker is cloned, called or dropped under the mutex.
#[derive(Default)]
pub(crate) struct Signal {
    wakers: Mutex<Slab<Waker>>,
    /// Incremented under the mutex, together with emptying `wakers`.
    generation: AtomicU64,
}

impl Signal {
    /// Resolves at the first [`notify_waiters`](Self::notify_waiters) after this call.
    pub fn notified(&self) -> Notified<&Self> {
        Notified { signal: self, generation: self.generation.load(SeqCst), waker_index: None }
    }

    /// Whether [`notify_waiters`](Self::notify_waiters) was ever called.
    pub fn has_fired(&self) -> bool {
        self.generation.load(SeqCst) > 0
    }

    pub fn notify_waiters(&self) {
        let wakers = {
            let mut wakers = self.wakers.lock();
            self.generation.fetch_add(1, SeqCst);
            mem::take(&mut *wakers)
        };
        wakers.into_iter().for_each(|(_, waker)| Wakeup::Waker(waker).submit_wakeup());
    }
}

impl AsRef<Self> for Signal {
    fn as_ref(&self) -> &Self {
        self
    }
}

pub(crate) struct Notified<S: Deref<Target: AsRef<Signal>>> {
    signal: S,
    generation: u64,
    /// Valid only in `generation`.
    waker_index: Option<usize>,
}

impl<S: Deref<Target: AsRef<Signal>>> Notified<S> {
    /// Resolves once `signal` [has fired](Signal::has_fired).
    pub fn new_first(signal: S) -> Self {
        Self { signal, generation: 0, waker_index: None }
    }
}

impl<S: Deref<Target: AsRef<Signal>> + Unpin> Future for Notified<S> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { signal, generation, waker_index } = self.get_mut();
        let (signal, mut waker) = (S::deref(signal).as_ref(), cx.waker().clone());
        let mut wakers = signal.wakers.lock();
        if signal.generation.load(SeqCst) != *generation {
            return Poll::Ready(());
        }
        match *waker_index {
            Some(index) => mem::swap(&mut wakers[index], &mut waker),
            None => *waker_index = Some(wakers.insert(waker)),
        }
        Poll::Pending
    }
}

impl<S: Deref<Target: AsRef<Signal>>> Drop for Notified<S> {
    fn drop(&mut self) {
        let Some(index) = self.waker_index else { return };
        let signal = S::deref(&self.signal).as_ref();
        let mut wakers = signal.wakers.lock();
        let is_registered = signal.generation.load(SeqCst) == self.generation;
        let waker = is_registered.then(|| wakers.remove(index));
        if wakers.is_empty() && wakers.capacity() > MAX_IDLE_CAPACITY {
            *wakers = Slab::new();
        }
        drop((wakers, waker));
    }
}
