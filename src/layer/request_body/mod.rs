//! The request body, from a request's arrival until its handler has read it.
//!
//! An unread body blocks the other streams of an HTTP/2 connection, and hides an HTTP/1 disconnect
//! from the server. So a waiter's body is read into a `buffer`, which the handler's `upload` replays.

mod buffer;
mod drain;
mod fill;
mod protocol;
mod source;
mod stall_timer;
mod upload;

use std::{any::Any, future::pending, mem, time::Duration};

use bytes::Bytes;
use http::{
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
    request::Parts,
};
use tokio::time::{Instant, sleep_until};

pub(super) use self::upload::UploadHandle;
use self::{
    fill::Purpose,
    protocol::Protocol,
    source::{Source, copy_in_memory_body},
    upload::{MonitoredUpload, Upload},
};
use super::{Settings, request_guard::RequestGuard};
use crate::{LockError, key_encoding::Digest, shared_table::wait_for_tick};

/// A store grants a free key within this delay, so that request copies and reserves nothing.
const READ_AHEAD_DELAY: Duration = Duration::from_millis(5);

const UNSUPPORTED_BODY_REMEDY: &str = "the layer cannot read a request body of this type: \
    convert it outside the layer, with `request.map(LockBody::new)`";

/// A request's body while the layer owns it. Dropping it without `restore_body` drains the upload.
pub(super) struct RequestBody<'a> {
    slot: &'a mut (dyn Any + Send),
    content: Content,
}

/// The request extension that tells inner layers how many bytes are buffered.
#[derive(Clone)]
struct BufferSize(usize);

enum Content {
    Empty,
    Upload(Upload),
    /// The type cannot be rebuilt, so the body stays in `slot`.
    Unsupported {
        is_declared: bool,
    },
}

impl<'a> RequestBody<'a> {
    pub fn new(slot: &'a mut (dyn Any + Send), parts: &Parts) -> Self {
        if Source::is_empty_body(slot) {
            return Self { slot, content: Content::Empty };
        }
        let content = match Source::take_body(slot) {
            Some(source) => Content::Upload(Upload {
                source,
                buffer: None,
                protocol: Protocol::from_request(parts),
                outer_buffer_size: parts.extensions.get().map_or(0, |&BufferSize(size)| size),
            }),
            None => Content::Unsupported {
                is_declared: parts.headers.get(CONTENT_LENGTH).is_some_and(|length| length != "0")
                    || parts.headers.contains_key(TRANSFER_ENCODING)
                    || Protocol::from_request(parts).is_grpc_stream,
            },
        };
        Self { slot, content }
    }

    /// Whether the client may be waiting for `100 Continue`, and so may never send the body.
    pub fn expects_continue(&self) -> bool {
        matches!(&self.content, Content::Upload(upload) if upload.protocol.expects_continue)
    }

    /// Reads the body while the request waits for `key`. Completes only if it must stop waiting.
    pub async fn read_ahead(
        &mut self,
        settings: &Settings,
        key: impl FnOnce() -> Option<Digest>,
    ) -> LockError {
        let Content::Upload(upload) = &mut self.content else { return pending().await };
        // Boxed, so that it does not enlarge the future of a request that does not wait.
        Box::pin(async {
            let started_at = Instant::now();
            if upload.buffer.is_none() {
                // Only the handler may ask the client for the body.
                if upload.protocol.expects_continue && upload.outer_buffer_size == 0 {
                    return pending().await;
                }
                wait_for_tick().await;
                sleep_until(started_at + READ_AHEAD_DELAY).await;
            }
            match upload.fill_buffer(settings, Purpose::ReadAhead(key())).await {
                Ok(()) => pending().await,
                Err(error) => {
                    let metrics = &settings.reporter.name.metrics;
                    metrics.record_outcome(Some(&error), started_at.elapsed());
                    error
                }
            }
        })
        .await
    }

    /// Reads the whole body. The handler still receives all of it, also after an error.
    pub async fn read_to_end(
        &mut self,
        settings: &Settings,
        max_size: usize,
    ) -> Result<Bytes, LockError> {
        let data = match &mut self.content {
            Content::Empty => Bytes::new(),
            Content::Unsupported { .. } => {
                copy_in_memory_body(self.slot).ok_or(LockError::setup(UNSUPPORTED_BODY_REMEDY))?
            }
            Content::Upload(upload) => {
                upload.fill_buffer(settings, Purpose::ReadKey { max_size }).await?;
                upload.buffer.as_mut().map_or_default(|buffer| buffer.merge_chunks())
            }
        };
        if data.len() > max_size { Err(LockError::BodyTooLarge { max_size }) } else { Ok(data) }
    }

    /// Puts the body back in the request, under the `stall_timeout` of `guard` if there is one.
    pub fn restore_body(mut self, parts: &mut Parts, guard: Option<&RequestGuard>) -> UploadHandle {
        if let Content::Upload(Upload { buffer: Some(buffer), .. }) = &self.content {
            parts.extensions.insert(BufferSize(buffer.get_byte_count()));
        }
        match (mem::replace(&mut self.content, Content::Empty), guard) {
            (Content::Upload(upload), Some(guard)) => {
                let upload = MonitoredUpload::new(upload, guard);
                let handle = upload.handle.clone();
                Source::replace_body(self.slot, upload);
                return handle;
            }
            (Content::Upload(Upload { source, buffer: None, .. }), None) => {
                source.restore_body(self.slot);
            }
            (Content::Upload(upload), None) => Source::replace_body(self.slot, upload),
            (Content::Unsupported { is_declared: true }, Some(guard)) => {
                guard.settings.reporter.warn_of_unsupported_body(UNSUPPORTED_BODY_REMEDY);
            }
            (Content::Empty | Content::Unsupported { .. }, _) => {}
        }
        UploadHandle::default()
    }
}

impl Drop for RequestBody<'_> {
    fn drop(&mut self) {
        if let Content::Upload(upload) = &mut self.content {
            upload.discard_upload();
        }
    }
}
