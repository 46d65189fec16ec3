//! Keys, and the extractors that derive one from a request.
//!
//! | Extractor | One lock for each |
//! |---|---|
//! | [`extension`] | user, as identified by an authentication layer |
//! | [`extract`](extract()), [`extract_with_state`] | user, as identified by an axum extractor |
//! | [`json`], [`form`] | account or resource named in the body |
//! | [`header`], [`cookie`](cookie()) | API key or session |
//! | [`path_param`], [`query_param`] | resource named in the URL |
//! | [`peer_ip`], [`forwarded_ip`] | client address |
//! | [`route`] | route pattern |
//! | [`global`] | layer |
//! | [`from_fn`], or your own [`Extractor`] | value that you compute |
//!
//! A tuple of extractors makes one key: `(key::route(), key::header("x-api-key"))` locks each
//! route for each client. A closure that returns [`each`] locks several keys for one request.
//!
//! An absent key is [`LockError::MissingKey`]. One that is empty, not UTF-8, unparsable, or
//! in a header or parameter that is given twice with different values is [`LockError::BadKey`].
//! Whitespace around a header, cookie or parameter is ignored.

#[cfg(feature = "axum")]
mod address;
#[cfg(feature = "axum")]
mod body;
mod computed;
mod cookie;
#[cfg(feature = "axum")]
mod extract;
mod header;
mod query;
#[cfg(feature = "axum")]
mod routing;
mod set;
mod template;
mod tuple;
mod value;

use http::request::Parts;

use self::set::KeyList;
pub(crate) use self::template::{ExtractorRejection, KeyTemplate};
#[cfg(feature = "axum")]
pub use self::{
    address::{ForwardedIp, PeerIp, forwarded_ip, peer_ip},
    body::{FromBody, form, json},
    extract::{Extract, HeadExtractor, extract, extract_with_state},
    routing::{PathParam, Route, path_param, route},
};
pub use self::{
    computed::{FromFn, Global, extension, from_fn, global},
    cookie::{Cookie, cookie},
    header::{Header, header},
    query::{QueryParam, query_param},
    set::{IntoKeys, Keys, each},
};
use crate::LockError;
pub use crate::key_encoding::{Key, ToKey};

/// Derives a key from a request. A tuple of extractors makes one key.
///
/// Write your own when [`from_fn`] is not enough, for example to name the missing value.
/// Normalize the value so that one user has one key, and keep client input out of errors.
///
/// ```
/// use http::request::Parts;
/// use tower_lock::{LockError, key::{Extractor, Key}};
///
/// struct Email;
///
/// impl Extractor for Email {
///     fn extract(&self, request: &mut Parts, key: &mut Key) -> Result<(), LockError> {
///         let expected = "the from header".into();
///         match request.headers.get("from").map(|value| value.to_str()) {
///             Some(Ok(email)) if email.contains('@') => Ok(key.push(email.to_lowercase())),
///             Some(_) => Err(LockError::BadKey { expected }),
///             None => Err(LockError::MissingKey { expected }),
///         }
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot derive a lock key from a request",
    label = "not a key extractor",
    note = "use one from `tower_lock::key`, such as `key::header(\"x-api-key\")`, or a tuple of them",
    note = "wrap a closure in `key::from_fn`, `key::extension`, `key::extract`, `key::json` or `key::form`",
    note = "`key::each` is what such a closure returns"
)]
pub trait Extractor: Send + Sync + 'static {
    /// Appends the request's parts to `key`.
    ///
    /// # Errors
    ///
    /// [`LockError::MissingKey`], [`LockError::BadKey`] or [`LockError::Setup`].
    fn extract(&self, request: &mut Parts, key: &mut Key) -> Result<(), LockError>;

    /// What the layer calls. This module's extractors override it to add several keys, or keys
    /// that must be awaited.
    #[doc(hidden)]
    fn fill_template(&self, request: &mut Parts, template: &mut KeyTemplate) {
        template.push_with(|key| self.extract(request, key));
    }
}
