//! A key from a request header.

use std::borrow::Cow;

use http::{
    HeaderName, HeaderValue,
    header::{AUTHORIZATION, HOST, PROXY_AUTHORIZATION},
    request::Parts,
};

use super::{
    Extractor, Key,
    value::{self, KeySource},
};
use crate::LockError;

/// Keys by the text of a header. `name` is case-insensitive.
///
/// In `Authorization`, the scheme's case and the spaces after it are ignored: `bearer  abc` has
/// the key `"Bearer abc"`. `Host` is converted to lowercase, and is the URI's authority if the
/// header is absent, as on HTTP/2. A client can put anything in a header, so authenticate it first.
///
/// ```
/// use tower_lock::key;
///
/// let per_api_key = key::header("X-API-Key");
/// let per_token = key::header(http::header::AUTHORIZATION);
/// ```
pub fn header(name: impl AsRef<str>) -> Header {
    let name = name.as_ref().trim();
    Header {
        name: name.parse().map_err(|_| {
            LockError::setup(format!(
                "`name` of key::header must be a header name such as \"x-api-key\", not {name:?}"
            ))
        }),
        source: KeySource::new(format!("the {} header", name.to_ascii_lowercase())),
    }
}

/// The extractor that [`header`] returns.
#[derive(Clone, Debug)]
pub struct Header {
    name: Result<HeaderName, LockError>,
    source: KeySource,
}

impl Extractor for Header {
    fn extract(&self, request: &mut Parts, key: &mut Key) -> Result<(), LockError> {
        let name = self.name.as_ref().map_err(Clone::clone)?;
        let authority = (name == HOST && !request.headers.contains_key(HOST))
            .then(|| request.uri.authority()?.as_str().rsplit('@').next())
            .flatten();
        let headers = request.headers.get_all(name).into_iter().map(HeaderValue::as_bytes);
        let values = headers.chain(authority.map(str::as_bytes)).map(|bytes| {
            Some(normalize_value(name, value::validate_text(str::from_utf8(bytes).ok()?)?))
        });
        self.source.push_unique_value(values, key)
    }
}

fn normalize_value<'a>(name: &HeaderName, text: &'a str) -> Cow<'a, str> {
    if name == AUTHORIZATION || name == PROXY_AUTHORIZATION {
        normalize_authorization(text)
    } else if name == HOST && text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        text.to_ascii_lowercase().into()
    } else {
        text.into()
    }
}

/// Converts an `Authorization` value to its usual form: a capitalized scheme, then one space.
fn normalize_authorization(text: &str) -> Cow<'_, str> {
    let Some((scheme, rest)) = text.split_once([' ', '\t']) else { return text.into() };
    let credentials = rest.trim_start();
    let capitalized = scheme.char_indices().map(|(index, letter)| match index {
        0 => letter.to_ascii_uppercase(),
        _ => letter.to_ascii_lowercase(),
    });
    let separator = &text[scheme.len()..text.len() - credentials.len()];
    if separator == " " && capitalized.clone().eq(scheme.chars()) {
        return text.into();
    }
    format!("{} {credentials}", capitalized.collect::<String>()).into()
}
