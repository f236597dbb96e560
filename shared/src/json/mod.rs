//! Canonical JSON (RFC 8785): the one spelling of a value that is hashed and signed.
//!
//! [`Canonicaliser`] is the only parser that reads users' JSON. It refuses whatever it would alter silently, such as a
//! repeated member name or a number beyond 2^53. Its result is a [`Canonical`], into which [`Json`] and [`Object`] are
//! views that copy nothing.
//!
//! It leaves out what any member means.

mod canonicaliser;
mod value;

use serde::Serialize;

use crate::{refusal, refusal::Result};

pub use canonicaliser::{Canonicaliser, NESTING_MAX};
pub(crate) use value::escaped;
pub use value::{Json, Object, json_string};

/// JSON text in the form of RFC 8785.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Canonical(String);

impl Canonical {
    /// Canonicalises `text`, and refuses whatever that would alter silently.
    pub fn parse(text: &str) -> Result<Self> {
        Canonicaliser::parse(text).map(Canonicaliser::into_canonical)
    }

    /// RFC 8785 as it stands, which rounds numbers of any size. The RFC's own vectors need it; no node admits such
    /// text.
    pub fn parse_rounding(text: &str) -> Result<Self> {
        Canonicaliser::parse_up_to(text, f64::MAX, 0).map(Canonicaliser::into_canonical)
    }

    /// Like [`Canonical::parse`], for text that is likely to be canonical already, which is then checked and not
    /// copied. `look` is shown its members, if it is an object.
    pub fn take<T>(text: String, look: impl FnOnce(Option<Object<'_>>) -> T) -> Result<(Self, T)> {
        let outline = Canonicaliser::parse(&text)?;
        let seen = look(outline.object());
        Ok((
            if outline.is_verbatim() {
                drop(outline);
                Self(text)
            } else {
                outline.into_canonical()
            },
            seen,
        ))
    }

    pub fn of(value: &impl Serialize) -> Result<Self> {
        Self::parse(&serde_json::to_string(value).map_err(|error| refusal!(BadJson, "{error}"))?)
    }

    /// Takes text that is known to be canonical: it was made so, or was when this node stored it under a checksum.
    pub fn known(text: String) -> Self {
        Self(text)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn into_string(self) -> String {
        self.0
    }

    pub fn json(&self) -> Json<'_> {
        Json(&self.0)
    }
}
