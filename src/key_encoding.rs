//! The identifier of a lock: a list of parts, each encoded as its text.

use std::{
    borrow::Cow,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use sha2::{Digest as _, Sha256};
use smallvec::SmallVec;
use uuid::Uuid;

/// Follows each part. This byte never occurs in UTF-8, so the encoding is unambiguous.
const PART_TERMINATOR: u8 = 0xFF;

/// A key, to which [`ToKey`] and [`Extractor`](crate::key::Extractor) append parts.
///
/// `Debug` shows its digest and never its text.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Key(SmallVec<u8, 64>);

impl Key {
    /// Appends the parts of `value`.
    pub fn push(&mut self, value: impl ToKey) {
        value.append_to(self);
    }

    pub(crate) fn from_parts(value: impl ToKey) -> Self {
        let mut key = Self::default();
        key.push(value);
        key
    }

    pub(crate) fn get_byte_count(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn compute_digest(&self) -> Digest {
        let mut digest = Digest::default();
        digest.0.copy_from_slice(&Sha256::digest(&self.0)[..Digest::LEN]);
        digest
    }

    /// The digest that this key encodes, if it is one part of 32 hex digits.
    pub(crate) fn parse_digest(&self) -> Option<Digest> {
        let text = str::from_utf8(self.0.strip_suffix(&[PART_TERMINATOR])?).ok()?.trim();
        let number = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 2 * Digest::LEN);
        number.map(|number| Digest(number.to_be_bytes()))
    }

    pub(crate) fn iter_parts(&self) -> impl Iterator<Item = Cow<'_, str>> {
        let parts = self.0.split_inclusive(|&byte| byte == PART_TERMINATOR);
        parts.map(|part| String::from_utf8_lossy(&part[..part.len() - 1]))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({})", self.compute_digest())
    }
}

/// The first 128 bits of a key's SHA-256: the only form of a key that may be stored or logged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Digest(pub [u8; Self::LEN]);

impl Digest {
    pub const LEN: usize = 16;
}

/// As one number, which is faster than a slice with its length.
impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(u128::from_ne_bytes(self.0));
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// A value that identifies a lock: text, an integer, a [`Uuid`], or a tuple of them.
///
/// Each part is encoded as its `Display` text, so `42` and `"42"` are one key. `("a", "bc")` and
/// `("ab", "c")` are two, and nested tuples flatten.
///
/// ```
/// use tower_lock::key::{Key, ToKey};
///
/// struct OrderId(u64);
///
/// impl ToKey for OrderId {
///     fn append_to(&self, key: &mut Key) {
///         key.push(("order", self.0));
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a lock key",
    note = "use text, an integer, a `Uuid` or a tuple of them, or implement `tower_lock::key::ToKey`",
    note = "to lock several keys directly, pass them to `Locker::lock_all`"
)]
pub trait ToKey {
    /// Appends this value's parts to `key`.
    fn append_to(&self, key: &mut Key);
}

impl ToKey for str {
    fn append_to(&self, key: &mut Key) {
        key.0.extend_from_slice_copy(self.as_bytes());
        key.0.push(PART_TERMINATOR);
    }
}

impl ToKey for Key {
    fn append_to(&self, key: &mut Key) {
        key.0.extend_from_slice_copy(&self.0);
    }
}

impl ToKey for Uuid {
    fn append_to(&self, key: &mut Key) {
        key.push(&*self.hyphenated().encode_lower(&mut Self::encode_buffer()));
    }
}

impl<T: ToKey + ?Sized> ToKey for &T {
    fn append_to(&self, key: &mut Key) {
        T::append_to(self, key);
    }
}

macro_rules! impl_to_key_for_strings {
    ($($text:ty),+) => {$(
        impl ToKey for $text {
            fn append_to(&self, key: &mut Key) {
                str::append_to(self, key);
            }
        }
    )+};
}
impl_to_key_for_strings!(String, Box<str>, Arc<str>, Cow<'_, str>);

macro_rules! impl_to_key_for_integers {
    ($($integer:ty),+) => {$(
        impl ToKey for $integer {
            fn append_to(&self, key: &mut Key) {
                key.push(self.format_into(&mut fmt::NumBuffer::new()));
            }
        }
    )+};
}
impl_to_key_for_integers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

macro_rules! impl_to_key_for_tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: ToKey, $($rest: ToKey),*> ToKey for ($first, $($rest,)*) {
            #[allow(non_snake_case)]
            fn append_to(&self, key: &mut Key) {
                let ($first, $($rest,)*) = self;
                key.push($first);
                $(key.push($rest);)*
            }
        }
        impl_to_key_for_tuples!($($rest)*);
    };
}
impl_to_key_for_tuples!(A B C D E F G H);
