//! A request's keys under construction.
//!
//! The layer fills a template from the request's head, which allocates nothing for a single key.
//! If the template is then incomplete, the layer calls `run_async_extractors`, and `parse_body` if
//! `get_body_limit` requires it. `build_keys` completes it.
#![expect(unnameable_types, reason = "they seal `Extractor::fill_template`")]
#![expect(missing_debug_implementations, reason = "users cannot name these types")]

use std::{mem, slice, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Response, request::Parts};
use http_body_util::combinators::UnsyncBoxBody;
use tower::BoxError;

use super::{Key, KeyList, each};
use crate::LockError;

pub type KeysResult = Result<KeyList, LockError>;

/// The response with which an axum extractor rejected the request.
pub type ExtractorRejection = Response<UnsyncBoxBody<Bytes, BoxError>>;

pub type AsyncExtractFn =
    dyn Fn(&mut Parts) -> BoxFuture<'_, Result<KeysResult, ExtractorRejection>> + Send + Sync;

pub type ParseBodyFn = dyn Fn(&Parts, &Bytes) -> KeysResult + Send + Sync;

/// The values of one member of a tuple, or their source.
pub enum Segment {
    Known(KeyList),
    Async(Arc<AsyncExtractFn>),
    Body { parse: Arc<ParseBodyFn>, max_bytes: usize },
}

/// The request has one key for each combination of the segments' values.
pub struct KeyTemplate {
    /// The parts before the first segment.
    prefix: Key,
    segments: Vec<Segment>,
    /// The first error of the highest severity.
    error: Option<LockError>,
}

impl KeyTemplate {
    pub(crate) fn new(prefix: Key) -> Self {
        Self { prefix, segments: Vec::new(), error: None }
    }

    /// Adds the one value that `append` writes.
    pub(super) fn push_with(&mut self, append: impl FnOnce(&mut Key) -> Result<(), LockError>) {
        let result = if self.segments.is_empty() {
            append(&mut self.prefix)
        } else {
            let mut key = Key::default();
            append(&mut key).map(|()| self.push_segment(Segment::Known(KeyList::from([key]))))
        };
        keep_worst_error(&mut self.error, result);
    }

    /// An `Ok` list has at least one key.
    pub(super) fn push_keys(&mut self, keys: KeysResult) {
        match keys {
            Ok(keys) if keys.len() > 1 => self.push_segment(Segment::Known(keys)),
            keys => self.push_with(|key| keys.map(|keys| key.push(&keys[0]))),
        }
    }

    pub fn push_segment(&mut self, segment: Segment) {
        self.segments.push(segment);
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.segments.iter().all(|segment| matches!(segment, Segment::Known(_)))
    }

    /// They run even after an error, so that no other fault in the request hides a 401.
    pub(crate) async fn run_async_extractors(
        &mut self,
        request: &mut Parts,
    ) -> Result<(), ExtractorRejection> {
        for segment in &mut self.segments {
            if let Segment::Async(extract) = segment {
                let keys = keep_worst_error(&mut self.error, extract(request).await?);
                *segment = Segment::Known(keys.unwrap_or_default());
            }
        }
        Ok(())
    }

    /// Returns `None` if the result does not depend on the body.
    pub(crate) fn get_body_limit(&self) -> Option<usize> {
        let limits = self.segments.iter().filter_map(|segment| match segment {
            Segment::Body { max_bytes, .. } => Some(*max_bytes),
            Segment::Known(_) | Segment::Async(_) => None,
        });
        limits.min().filter(|_| matches!(self.error, None | Some(LockError::MissingKey { .. })))
    }

    pub(crate) fn parse_body(&mut self, request: &Parts, body: &Bytes) {
        for segment in &mut self.segments {
            if let Segment::Body { parse, .. } = segment {
                let keys = keep_worst_error(&mut self.error, parse(request, body));
                *segment = Segment::Known(keys.unwrap_or_default());
            }
        }
    }

    /// Combines the segments, after which [`get_keys`](Self::get_keys) has at least one key.
    pub(crate) fn build_keys(&mut self) -> Result<(), LockError> {
        self.error.take().map_or(Ok(()), Err)?;
        if !self.segments.is_empty() {
            let prefix = KeyList::from([mem::take(&mut self.prefix)]);
            let keys = self.segments.drain(..).try_fold(prefix, |keys: KeyList, segment| {
                let Segment::Known(values) = segment else { unreachable!("incomplete template") };
                each(keys.iter().flat_map(|key| values.iter().map(move |value| (key, value))))
                    .into_list()
            })?;
            self.segments.push(Segment::Known(keys));
        }
        Ok(())
    }

    pub(crate) fn get_keys(&self) -> &[Key] {
        match self.segments.first() {
            Some(Segment::Known(keys)) => keys,
            _ => slice::from_ref(&self.prefix),
        }
    }
}

/// `MissingKey` ranks lowest: an optional layer ignores it, so it must not hide another error.
fn get_severity(error: &LockError) -> u8 {
    match error {
        LockError::MissingKey { .. } => 0,
        LockError::BadKey { .. } | LockError::TooManyKeys => 1,
        _ => 2,
    }
}

/// Returns the value of `result`, or moves its error to `worst` if it is more severe.
pub(super) fn keep_worst_error<T>(
    worst: &mut Option<LockError>,
    result: Result<T, LockError>,
) -> Option<T> {
    let keep_if_worse = |error| {
        if worst.as_ref().map(get_severity) < Some(get_severity(&error)) {
            *worst = Some(error);
        }
    };
    result.map_err(keep_if_worse).ok()
}
