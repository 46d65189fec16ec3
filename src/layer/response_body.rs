//! The body of every response that the layer returns.

use std::{
    fmt,
    future::poll_fn,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http_body::{Body, SizeHint};
use http_body_util::BodyExt;
use tokio::{runtime::Handle, time::Instant};
use tower::BoxError;

use super::{
    body_state::{BodyState, OpenBody},
    request_guard::RequestGuard,
    response_frames::{BoxBody, NextFrame, ResponseFrames, get_data},
    watchdog::Watchdog,
};
use crate::shared_table::{Tick, TickFuture};

/// A response body that holds its request's lock until it ends or is dropped.
///
/// Length and trailers are unchanged. An aborted body ends with a boxed
/// [`LockError`](crate::LockError), so a client cannot mistake it for a complete one.
pub struct LockBody(BodyKind);

enum BodyKind {
    Unguarded(BoxBody),
    Guarded(Box<GuardedBody>),
}

impl LockBody {
    /// Boxes `body`, with no lock. Use it on a request's body if that is neither axum's nor
    /// tonic's: the layer manages only a body of a type that it can rebuild.
    ///
    /// ```
    /// use http::{Request, Response};
    /// use hyper::body::Incoming;
    /// use tower::ServiceBuilder;
    /// use tower_lock::{LockBody, LockLayer, Locker, key};
    ///
    /// let service = ServiceBuilder::new()
    ///     .map_request(|request: Request<Incoming>| request.map(LockBody::new))
    ///     .layer(LockLayer::new(Locker::memory(), "echo", key::header("x-api-key")))
    ///     .service_fn(async |request: Request<LockBody>| {
    ///         Ok::<_, std::io::Error>(Response::new(request.into_body()))
    ///     });
    /// ```
    pub fn new(body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        Self(BodyKind::Unguarded(box_body(body)))
    }

    /// Takes over `request_guard`, or releases it if `body` is empty or `hold_body` is false.
    pub(super) async fn with_guard(
        request_guard: RequestGuard,
        body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Self {
        let is_empty = body.is_end_stream();
        let body = if request_guard.settings.hold_body && !is_empty {
            let mut frames = ResponseFrames::new(box_body(body));
            // If the whole body is ready, its headers also wait for the confirmation.
            let is_complete = request_guard.confirms_release()
                && request_guard.check_limits().is_ok()
                && poll_fn(|cx| Poll::Ready(frames.read_ahead(cx))).await;
            if !is_complete {
                return Self(BodyKind::Guarded(Box::new(GuardedBody::new(frames, request_guard))));
            }
            Self::new(frames)
        } else if is_empty {
            Self::default()
        } else {
            Self::new(body)
        };
        if let Some(confirmation) = request_guard.release_lock() {
            confirmation.await;
        }
        body
    }
}

fn box_body(body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> BoxBody {
    body.map_err(Into::into).boxed_unsync()
}

impl Body for LockBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        match &mut self.0 {
            BodyKind::Unguarded(body) => Pin::new(body).poll_frame(cx),
            BodyKind::Guarded(body) => body.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            BodyKind::Unguarded(body) => body.is_end_stream(),
            BodyKind::Guarded(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            BodyKind::Unguarded(body) => body.size_hint(),
            BodyKind::Guarded(body) => body.size_hint(),
        }
    }
}

/// An empty body, which an outer middleware may require.
impl Default for LockBody {
    fn default() -> Self {
        Self(BodyKind::Unguarded(BoxBody::default()))
    }
}

impl fmt::Debug for LockBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockBody").finish_non_exhaustive()
    }
}

struct GuardedBody {
    watchdog: Arc<Watchdog>,
    /// Wakes `watchdog`, which wakes the reader.
    waker: Waker,
    _watchdog_delay: TickFuture,
    last_frames: Option<Box<LastFrames>>,
}

/// The rest of a body whose lock is released. It is sent once the store has confirmed that.
struct LastFrames {
    confirmation: Option<BoxFuture<'static, ()>>,
    frames: ResponseFrames,
}

impl GuardedBody {
    fn new(frames: ResponseFrames, request_guard: RequestGuard) -> Self {
        let body = OpenBody { frames, request_guard };
        let tick = Tick::get_next(Handle::current());
        let watchdog = Arc::new(Watchdog::new(BodyState::Open(body), tick.clone()));
        let waker = Waker::from(watchdog.clone());
        let mut delay = tick.into_future();
        if delay.poll_unpin(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake_by_ref();
        }
        Self { watchdog, waker, _watchdog_delay: delay, last_frames: None }
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<NextFrame> {
        if let Some(last_frames) = &mut self.last_frames {
            if let Some(confirmation) = &mut last_frames.confirmation {
                ready!(confirmation.poll_unpin(cx));
                last_frames.confirmation = None;
            }
            return Pin::new(&mut last_frames.frames).poll_frame(cx);
        }
        let mut state = self.watchdog.body_state.lock();
        if let BodyState::Open(body) = &*state
            && let Err(error) = body.request_guard.check_limits()
        {
            state.abort_body(error);
        }
        let body = match &mut *state {
            BodyState::Open(body) => body,
            BodyState::Ended => return Poll::Ready(None),
            BodyState::Aborted(error) => return Poll::Ready(Some(Err(error.clone().into()))),
        };
        {
            let mut reader = self.watchdog.reader.lock();
            (reader.waker, reader.unread_since) = (Some(cx.waker().clone()), None);
        }
        let body_context = &mut Context::from_waker(&self.waker);
        let confirms_release = body.request_guard.confirms_release();
        if confirms_release && body.frames.read_ahead(body_context) {
            let frames = mem::take(&mut body.frames);
            let confirmation = state.end_body().map(FutureExt::boxed);
            drop(state);
            self.watchdog.body_ended.notify_one();
            self.last_frames = Some(Box::new(LastFrames { confirmation, frames }));
            return self.poll_frame(cx);
        }
        // Otherwise a last frame that has just become ready would be sent with no confirmation.
        if confirms_release && !body.frames.has_queued_frames() {
            return Poll::Pending;
        }
        let frame = ready!(Pin::new(&mut body.frames).poll_frame(body_context));
        if get_data(&frame).is_some() && !body.frames.is_end_stream() {
            self.watchdog.reader.lock().unread_since = Some(Instant::now());
        } else {
            // Release before the last frame is sent, or the client's next request could get `Busy`.
            _ = state.end_body();
            self.watchdog.body_ended.notify_one();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match &self.last_frames {
            Some(last) => last.confirmation.is_none() && last.frames.is_end_stream(),
            None => matches!(*self.watchdog.body_state.lock(), BodyState::Ended),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.last_frames, &*self.watchdog.body_state.lock()) {
            (Some(last), _) => last.frames.size_hint(),
            (None, BodyState::Open(body)) => body.frames.size_hint(),
            (None, BodyState::Ended) => SizeHint::with_exact(0),
            (None, BodyState::Aborted(_)) => SizeHint::default(),
        }
    }
}

impl Drop for GuardedBody {
    fn drop(&mut self) {
        let state = &mut *self.watchdog.body_state.lock();
        if let BodyState::Open(_) = mem::replace(state, BodyState::Ended) {
            self.watchdog.body_ended.notify_one();
        }
    }
}
