//! The path of one request.

use std::{
    fmt,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{
    HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION, request::Parts,
};
use http_body::Body;
use tower::{BoxError, Service};

use super::{
    LockBody, LockLayer, Settings,
    admission::RequestKeys,
    close_delimited::{delay_aborts, register_abort_delay},
    disconnect::{cancel_handler, run_until_disconnect},
    extension,
    extraction::ExtractionError,
    rejection::{Rejection, convert_to_grpc_response, get_grpc_content_type},
    request_body::{RequestBody, UploadHandle},
    request_guard::RequestGuard,
};
use crate::{
    LockError,
    key::{ExtractorRejection, KeyTemplate},
    locker::LingerFuture,
};

/// The service that a [`LockLayer`] creates.
#[derive(Clone, Debug)]
pub struct LockService<S> {
    inner: S,
    layer: LockLayer,
}

impl<S> LockService<S> {
    pub(super) fn new(inner: S, layer: LockLayer) -> Self {
        Self { inner, layer }
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for LockService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    ReqBody: Send + 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<LockBody>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Error>;

    /// Always ready. `inner` is polled once the lock is held, so waiters do not use its capacity.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let (settings, mut inner) = (Arc::clone(&self.layer.0), self.inner.clone());
        let (mut parts, mut body) = request.into_parts();
        ResponseFuture(Box::pin(async move {
            let mut request_body = RequestBody::new(&mut body, &parts);
            let format = RejectionFormat::new(&parts, &request_body);
            let reject = |error| settings.reject_request(settings.build_rejection(error), &format);
            let outer_arrival = extension::get_arrival_time(&parts.extensions);
            let is_stacked = outer_arrival.is_some();
            let guard = 'admission: {
                let mut template = KeyTemplate::new(settings.key_prefix.clone());
                let group =
                    match settings.extract_keys(&mut template, &mut parts, &mut request_body).await
                    {
                        None => break 'admission None,
                        Some(Err(ExtractionError { error, response: Some(response) }))
                            if settings.dry_run_locker.is_none() =>
                        {
                            return Ok(settings.forward_rejection(&error, *response, &format));
                        }
                        Some(group) => group.map_err(|failure| failure.error),
                    };
                let keys =
                    group.as_ref().map(|&group| RequestKeys { list: template.get_keys(), group });
                let get_digest = || Some(keys.ok()?.list[0].compute_digest());
                let acquisition = pin!(settings.acquire_locks(keys, outer_arrival, &mut parts));
                let result = tokio::select! {
                    biased;
                    result = run_until_disconnect(is_stacked, acquisition) => result,
                    error = request_body.read_ahead(&settings, get_digest) => Err(error),
                };
                match result {
                    Ok(Ok(guard)) => Some(guard),
                    Ok(Err(rejection)) => return Ok(settings.reject_request(rejection, &format)),
                    Err(error) => return Ok(reject(error)),
                }
            };
            let Some(guard) = guard else {
                request_body.restore_body(&mut parts, None);
                poll_fn(|cx| inner.poll_ready(cx)).await?;
                let response = inner.call(Request::from_parts(parts, body)).await?;
                return Ok(response.map(LockBody::new));
            };
            if poll_fn(|cx| Poll::Ready(inner.poll_ready(cx))).await?.is_pending() {
                match Box::pin(wait_until_ready(&mut inner, &guard, is_stacked)).await {
                    Ok(ready) => ready?,
                    Err(error) => {
                        drop(guard);
                        return Ok(reject(error));
                    }
                }
            }
            let key = guard.lock_guard.get_handle().key;
            let upload = request_body.restore_body(&mut parts, Some(&guard));
            let delays_aborts = register_abort_delay(&mut parts);
            let handler = run_handler(inner, Request::from_parts(parts, body), guard, upload);
            match LingerFuture::new(handler, |handler| settings.continue_handler(key, handler))
                .await
            {
                Ok(result) if delays_aborts => result.map(delay_aborts),
                Ok(result) => result,
                Err(error) => Ok(reject(error)),
            }
        }))
    }
}

async fn wait_until_ready<S: Service<R>, R>(
    inner: &mut S,
    guard: &RequestGuard,
    is_stacked: bool,
) -> Result<Result<(), S::Error>, LockError> {
    let readiness = pin!(poll_fn(|cx| inner.poll_ready(cx)));
    let result = guard.run_with_limits(pin!(run_until_disconnect(is_stacked, readiness))).await;
    result.inspect_err(|error| guard.report_abort(error))?
}

/// Marks a response that the innermost layer has checked. A handler cannot take an outer guard.
#[derive(Clone)]
struct UpgradeChecked;

/// Runs the inner service under `guard`, then moves `guard` into the response body.
#[expect(clippy::manual_async_fn, reason = "an `async fn` would store its arguments twice")]
fn run_handler<S, ReqBody, ResBody>(
    mut inner: S,
    request: Request<ReqBody>,
    guard: RequestGuard,
    upload: UploadHandle,
) -> impl Future<Output = Result<Result<Response<LockBody>, S::Error>, LockError>>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    async move {
        // The handler's future is dropped before `guard` on every path.
        let is_connect = request.method() == Method::CONNECT;
        let mut response = {
            let mut handler = pin!(Some(inner.call(request)));
            let running = handler.as_mut().as_pin_mut().expect("it was just set");
            match guard.run_with_limits(running).await {
                Err(error) => {
                    upload.mark_rejected();
                    cancel_handler(|| handler.set(None));
                    guard.report_abort(&error);
                    return Err(error);
                }
                // The handler has responded to its body's error, usually with 400.
                Ok(_) if upload.is_rejected() => return Err(LockError::Stalled),
                Ok(Ok(response)) => response,
                Ok(Err(error)) => return Ok(Err(error)),
            }
        };
        // On HTTP/2, a WebSocket starts with a successful CONNECT.
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS
            || is_connect && response.status().is_success();
        if is_upgrade
            && response.extensions_mut().insert(UpgradeChecked).is_none()
            && !guard.is_guard_moved()
        {
            guard.settings.reporter.warn_of_unlocked_upgrade();
        }
        let (head, body) = response.into_parts();
        Ok(Ok(Response::from_parts(head, LockBody::with_guard(guard, body).await)))
    }
}

/// The properties of a request that its rejection depends on.
struct RejectionFormat {
    grpc_type: Option<HeaderValue>,
    is_http1: bool,
    expects_continue: bool,
}

impl RejectionFormat {
    fn new(parts: &Parts, body: &RequestBody<'_>) -> Self {
        Self {
            grpc_type: get_grpc_content_type(&parts.headers),
            is_http1: parts.version < Version::HTTP_2,
            expects_continue: body.expects_continue(),
        }
    }

    /// The server would read the client's next request as the rest of this one's body.
    fn close_if_body_is_missing<B>(
        &self,
        mut response: Response<B>,
        is_stalled: bool,
    ) -> Response<B> {
        if self.is_http1 && (self.expects_continue || is_stalled) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

impl Settings {
    fn reject_request(&self, rejection: Rejection, format: &RejectionFormat) -> Response<LockBody> {
        self.reporter.log_rejection(rejection.error());
        let is_stalled = *rejection.error() == LockError::Stalled;
        let response = match (format.grpc_type.clone(), &self.on_reject) {
            (Some(content_type), _) => rejection.to_grpc_response(content_type).map(LockBody::new),
            (None, Some(build_response)) => build_response(rejection),
            (None, None) => rejection.to_response().map(LockBody::new),
        };
        format.close_if_body_is_missing(response, is_stalled)
    }

    fn forward_rejection(
        &self,
        error: &LockError,
        response: ExtractorRejection,
        format: &RejectionFormat,
    ) -> Response<LockBody> {
        self.reporter.log_rejection(error);
        let response = match format.grpc_type.clone() {
            Some(content_type) => convert_to_grpc_response(response, content_type),
            None => response,
        };
        format.close_if_body_is_missing(response.map(LockBody::new), false)
    }
}

/// The future of a [`LockService`].
///
/// # Cancel safety
///
/// Dropping it during the wait removes the request from the queue. If the handler has started, it
/// keeps running with the lock held for up to [`linger`](LockLayer::linger).
#[must_use = "futures do nothing unless they are polled"]
pub struct ResponseFuture<E>(Pin<Box<dyn Future<Output = Result<Response<LockBody>, E>> + Send>>);

impl<E> Future for ResponseFuture<E> {
    type Output = Result<Response<LockBody>, E>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}

impl<E> fmt::Debug for ResponseFuture<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
