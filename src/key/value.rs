//! The rules for values that all extractors share.

use std::{str::FromStr, sync::Arc};

use super::{IntoKeys, Key, ToKey, template::KeysResult};
use crate::LockError;

/// Describes to the client where an extractor reads its value, such as "the x-api-key header".
#[derive(Clone, Debug)]
pub(super) struct KeySource(Arc<str>);

impl KeySource {
    pub fn new(description: impl Into<Arc<str>>) -> Self {
        Self(description.into())
    }

    pub fn to_missing_key_error(&self) -> LockError {
        LockError::MissingKey { expected: self.0.to_string().into() }
    }

    pub fn to_bad_key_error(&self) -> LockError {
        LockError::BadKey { expected: self.0.to_string().into() }
    }

    /// Appends the value to `key` if all `values` are equal. `None` represents an invalid value.
    ///
    /// Some handlers read the first value and some the last, so differing values are an error.
    pub fn push_unique_value(
        &self,
        mut values: impl Iterator<Item = Option<impl ToKey + PartialEq>>,
        key: &mut Key,
    ) -> Result<(), LockError> {
        match values.next().ok_or_else(|| self.to_missing_key_error())? {
            Some(first) if values.all(|other| other.as_ref() == Some(&first)) => key.push(first),
            _ => return Err(self.to_bad_key_error()),
        }
        Ok(())
    }

    /// Fails if there is no key, or one has a blank part.
    pub fn validate_keys(&self, keys: impl IntoKeys) -> KeysResult {
        match keys.into_keys().into_list()? {
            keys if keys.is_empty() => Err(self.to_missing_key_error()),
            keys if keys.iter().any(has_blank_part) => Err(self.to_bad_key_error()),
            keys => Ok(keys),
        }
    }
}

/// The result of `Extractor::extract` for `extractors` that must await their value.
#[cfg(feature = "axum")]
pub(super) fn build_layer_only_error(extractors: &str) -> LockError {
    LockError::setup(format!(
        "{extractors} cannot be called from a custom `Extractor`: pass them to `LockLayer`, alone \
         or in a tuple"
    ))
}

fn has_blank_part(key: &Key) -> bool {
    key.iter_parts().any(|part| part.trim().is_empty())
}

pub(super) fn build_key(decoded: &str) -> Option<Key> {
    validate_text(decoded).map(Key::from_parts)
}

pub(super) fn parse_key<T: FromStr + ToKey>(decoded: &str) -> Option<Key> {
    let value = validate_text(decoded)?.parse::<T>().ok()?;
    Some(Key::from_parts(value)).filter(|key| !has_blank_part(key))
}

/// Trims `decoded`. Returns `None` if it is empty or has U+FFFD, which replaces invalid UTF-8.
pub(super) fn validate_text(decoded: &str) -> Option<&str> {
    Some(decoded.trim())
        .filter(|text| !text.is_empty() && !text.contains(char::REPLACEMENT_CHARACTER))
}
