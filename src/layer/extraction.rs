//! Whether a request needs a lock, and its keys.

use std::time::Duration;

use http::request::Parts;

use super::{Settings, disconnect::run_until_disconnect, extension, request_body::RequestBody};
use crate::{
    LockError,
    key::{Extractor, ExtractorRejection, Key, KeyTemplate},
};

pub(super) struct ExtractionError {
    pub error: LockError,
    /// An axum extractor's rejection, which replaces the response for `error`.
    pub response: Option<Box<ExtractorRejection>>,
}

impl From<LockError> for ExtractionError {
    fn from(error: LockError) -> Self {
        Self { error, response: None }
    }
}

impl From<ExtractorRejection> for ExtractionError {
    fn from(response: ExtractorRejection) -> Self {
        let expected = format!("an extractor, which returned {}", response.status()).into();
        Self { error: LockError::BadKey { expected }, response: Some(Box::new(response)) }
    }
}

impl Settings {
    /// Builds the request's keys in `template`, and returns its group from `fair_by`. Returns `None`
    /// if `when` or `optional` exempts the request from locking.
    pub(super) async fn extract_keys(
        &self,
        template: &mut KeyTemplate,
        parts: &mut Parts,
        body: &mut RequestBody<'_>,
    ) -> Option<Result<Option<u64>, ExtractionError>> {
        if self.when.as_ref().is_some_and(|predicate| !predicate(parts)) {
            return None;
        }
        let result = self.run_extractor(&*self.extractor, template, parts, body).await;
        let result = match (result, &self.fair_by) {
            (Ok(false), _) => return None,
            (Ok(true), Some(extractor)) => {
                Box::pin(self.extract_group(&**extractor, parts, body)).await.map(Some)
            }
            (result, _) => result.map(|_| None),
        };
        let metrics = &self.reporter.name.metrics;
        Some(
            result.inspect_err(|failure| {
                metrics.record_outcome(Some(&failure.error), Duration::ZERO)
            }),
        )
    }

    /// A request is in one group: that of its first value, or group 0 if it has none.
    async fn extract_group(
        &self,
        extractor: &dyn Extractor,
        parts: &mut Parts,
        body: &mut RequestBody<'_>,
    ) -> Result<u64, ExtractionError> {
        let mut template = KeyTemplate::new(Key::default());
        Ok(match self.run_extractor(extractor, &mut template, parts, body).await? {
            true => u128::from_le_bytes(template.get_keys()[0].compute_digest().0) as u64,
            false => 0,
        })
    }

    /// Returns false for a missing key that is optional. For an extractor that reads only the
    /// request's head, it is ready at once and allocates nothing.
    async fn run_extractor(
        &self,
        extractor: &dyn Extractor,
        template: &mut KeyTemplate,
        parts: &mut Parts,
        body: &mut RequestBody<'_>,
    ) -> Result<bool, ExtractionError> {
        extractor.fill_template(parts, template);
        if !template.is_complete() {
            let is_stacked = extension::is_stacked(&parts.extensions);
            let mut completion = Box::pin(self.complete_template(template, parts, body));
            run_until_disconnect(is_stacked, completion.as_mut()).await??;
        }
        match template.build_keys() {
            Err(LockError::MissingKey { .. }) if self.is_optional => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }

    async fn complete_template(
        &self,
        template: &mut KeyTemplate,
        parts: &mut Parts,
        body: &mut RequestBody<'_>,
    ) -> Result<(), ExtractionError> {
        template.run_async_extractors(parts).await?;
        if let Some(max_size) = template.get_body_limit() {
            template.parse_body(parts, &body.read_to_end(self, max_size).await?);
        }
        Ok(())
    }
}
