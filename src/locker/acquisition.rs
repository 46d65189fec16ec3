//! The future of an enqueued request.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;

use super::LockGuard;
use crate::LockError;

type GuardResult = Result<LockGuard, LockError>;

/// Only a request that must wait pays for the state of its wait. Dropping it cancels the request.
pub(crate) enum Acquisition<'a> {
    /// `None` once it is polled.
    Decided(Option<GuardResult>),
    Waiting(BoxFuture<'a, GuardResult>),
}

impl Acquisition<'_> {
    pub fn is_granted(&self) -> bool {
        matches!(self, Self::Decided(Some(Ok(_))))
    }
}

impl From<GuardResult> for Acquisition<'_> {
    fn from(result: GuardResult) -> Self {
        Self::Decided(Some(result))
    }
}

impl Future for Acquisition<'_> {
    type Output = GuardResult;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<GuardResult> {
        match self.get_mut() {
            Self::Decided(result) => Poll::Ready(result.take().expect("polled after it was ready")),
            Self::Waiting(future) => future.as_mut().poll(cx),
        }
    }
}
