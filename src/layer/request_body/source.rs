//! The body types that the layer can take from a request and rebuild.
//!
//! The inner service must receive the type that came in, and `LockService` accepts every type. So
//! the type is identified at run time, which puts no trait bound on it.

use std::{
    any::Any,
    mem,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Body, SizeHint};
use http_body_util::{BodyExt, Empty, Full};
use tower::BoxError;

use crate::layer::{LockBody, response_frames::NextFrame};

pub(super) enum Source {
    #[cfg(feature = "axum")]
    Axum(axum::body::Body),
    #[cfg(feature = "tonic")]
    Tonic(tonic::body::Body),
    Boxed(LockBody),
}

/// Evaluates `$action` with `$body` bound to the body in `$source`.
macro_rules! with_body {
    ($source:expr, |$body:ident| $action:expr) => {
        match $source {
            #[cfg(feature = "axum")]
            Source::Axum($body) => $action,
            #[cfg(feature = "tonic")]
            Source::Tonic($body) => $action,
            Source::Boxed($body) => $action,
        }
    };
}

impl Source {
    /// Whether `slot` has a type that can be rebuilt, and no content.
    pub fn is_empty_body(slot: &dyn Any) -> bool {
        #[cfg(feature = "axum")]
        if let Some(body) = slot.downcast_ref::<axum::body::Body>() {
            return body.is_end_stream();
        }
        #[cfg(feature = "tonic")]
        if let Some(body) = slot.downcast_ref::<tonic::body::Body>() {
            return body.is_end_stream();
        }
        slot.downcast_ref().is_some_and(LockBody::is_end_stream)
    }

    /// Leaves an empty body in `slot`. Returns `None` if the type cannot be rebuilt.
    pub fn take_body(slot: &mut dyn Any) -> Option<Self> {
        #[cfg(feature = "axum")]
        if let Some(body) = slot.downcast_mut() {
            return Some(Self::Axum(mem::take(body)));
        }
        #[cfg(feature = "tonic")]
        if let Some(body) = slot.downcast_mut() {
            return Some(Self::Tonic(mem::take(body)));
        }
        slot.downcast_mut().map(mem::take).map(Self::Boxed)
    }

    /// Reverses [`take_body`](Self::take_body).
    pub fn restore_body(self, slot: &mut dyn Any) {
        with_body!(self, |body| {
            if let Some(slot) = slot.downcast_mut() {
                *slot = body;
            }
        });
    }

    /// Converts `body` to the type in `slot`, and stores it there.
    pub fn replace_body(
        slot: &mut dyn Any,
        body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static,
    ) {
        #[cfg(feature = "axum")]
        if let Some(slot) = slot.downcast_mut() {
            return *slot = axum::body::Body::new(body);
        }
        #[cfg(feature = "tonic")]
        if let Some(slot) = slot.downcast_mut() {
            return *slot = tonic::body::Body::new(body);
        }
        if let Some(slot) = slot.downcast_mut() {
            *slot = LockBody::new(body);
        }
    }
}

/// The content of a body type that is always in memory, as in an application's tests.
pub(super) fn copy_in_memory_body(slot: &dyn Any) -> Option<Bytes> {
    if let Some(body) = slot.downcast_ref::<Full<Bytes>>() {
        return Some(body.clone().collect().now_or_never()?.ok()?.to_bytes());
    }
    let is_empty = slot.is::<()>() || slot.is::<Empty<Bytes>>();
    slot.downcast_ref::<String>().cloned().map(Bytes::from).or(is_empty.then(Bytes::new))
}

impl Default for Source {
    fn default() -> Self {
        Self::Boxed(LockBody::default())
    }
}

impl Body for Source {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        match self.get_mut() {
            // The rebuilt body wraps the error again. axum finds a 413 only at a fixed depth.
            #[cfg(feature = "axum")]
            Self::Axum(body) => Pin::new(body).poll_frame(cx).map_err(axum::Error::into_inner),
            #[cfg(feature = "tonic")]
            Self::Tonic(body) => Pin::new(body).poll_frame(cx).map_err(Into::into),
            Self::Boxed(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        with_body!(self, |body| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        with_body!(self, |body| body.size_hint())
    }
}
