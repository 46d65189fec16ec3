//! The request body that the handler receives: first the buffer, then the rest from the client.

use std::{
    mem,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, SizeHint};
use tower::BoxError;

use super::{
    buffer::FrameBuffer, drain::spawn_drain, protocol::Protocol, source::Source,
    stall_timer::StallTimer,
};
use crate::{
    LockError,
    layer::{Settings, request_guard::RequestGuard, response_frames::NextFrame},
    locker::WeakGuard,
};

pub(super) struct Upload {
    pub source: Source,
    pub buffer: Option<Box<FrameBuffer>>,
    pub protocol: Protocol,
    /// The bytes at the start of `source` that are in an outer layer's buffer.
    pub outer_buffer_size: usize,
}

impl Upload {
    /// Whether the client has nothing more to send.
    pub fn is_received(&self) -> bool {
        self.buffer.as_ref().is_some_and(|buffer| buffer.has_last_frame())
            || self.source.is_end_stream()
    }

    pub fn discard_upload(&mut self) {
        if !self.is_received() {
            spawn_drain(mem::take(&mut self.source), self.protocol);
        }
        self.buffer = None;
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        match self.buffer.as_mut().and_then(|buffer| buffer.pop_frame()) {
            Some(frame) => Poll::Ready(frame),
            None => Pin::new(&mut self.source).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.buffer.as_ref().is_none_or(|buffer| !buffer.has_frames())
            && self.source.is_end_stream()
    }

    /// The lower bound of an unknown length stays as it would be with no buffer.
    fn size_hint(&self) -> SizeHint {
        let hint = self.source.size_hint();
        let byte_count = self.buffer.as_ref().map_or(0, |buffer| buffer.get_byte_count());
        match hint.upper() {
            Some(_) => hint + SizeHint::with_exact(byte_count as u64),
            None => hint,
        }
    }
}

/// The layer's reference to the body that a handler owns. The default refers to no body.
#[derive(Clone, Default)]
pub(in crate::layer) struct UploadHandle(Option<Arc<AtomicBool>>);

impl UploadHandle {
    /// The body will be drained when the handler drops it.
    pub fn mark_rejected(&self) {
        self.0.iter().for_each(|is_rejected| is_rejected.store(true, SeqCst));
    }

    /// True after `mark_rejected`, which a body that stalls calls itself.
    pub fn is_rejected(&self) -> bool {
        self.0.as_ref().is_some_and(|is_rejected| is_rejected.load(SeqCst))
    }
}

/// The upload of a request that holds a lock. It fails with [`LockError::Stalled`] if it stalls.
pub(super) struct MonitoredUpload {
    upload: Upload,
    stall_timer: StallTimer,
    is_stalled: bool,
    pub handle: UploadHandle,
    guard: WeakGuard,
    settings: Arc<Settings>,
}

impl MonitoredUpload {
    pub fn new(upload: Upload, guard: &RequestGuard) -> Self {
        let is_exempt = upload.protocol.is_grpc_stream;
        let timeout = if is_exempt { Duration::MAX } else { guard.get_limits().stall_timeout };
        Self {
            stall_timer: StallTimer::new(timeout),
            is_stalled: false,
            upload,
            handle: UploadHandle(Some(Arc::default())),
            guard: guard.lock_guard.downgrade(),
            settings: guard.settings.clone(),
        }
    }
}

impl Body for MonitoredUpload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        // As with hyper's bodies, the end follows the error, so that a reader's loop terminates.
        if self.is_stalled {
            return Poll::Ready(None);
        }
        let poll = Pin::new(&mut self.upload).poll_frame(cx);
        // A body that outlives its lock delays no other request, so it may stall.
        if self.stall_timer.record_poll(&poll, cx)
            && let Some(guard) = self.guard.upgrade()
        {
            self.is_stalled = true;
            self.handle.mark_rejected();
            self.settings
                .reporter
                .report_abort(guard.get_handle().key, LockError::Stalled.get_label());
            return Poll::Ready(Some(Err(LockError::Stalled.into())));
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.upload.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.upload.size_hint()
    }
}

impl Drop for MonitoredUpload {
    fn drop(&mut self) {
        if self.handle.is_rejected() {
            self.upload.discard_upload();
        }
    }
}
