//! Typed members of an activity, with errors that name them.

use std::{borrow::Cow, fmt::Display, str::FromStr};

use strum::VariantArray;

use crate::{
    json::{Json, Object},
    refusal,
    refusal::{Result, quote},
    require,
};

/// Ids are kept in a case's state and its indexes.
pub const ID_BYTES_MAX: usize = 512;

pub trait Fields<'a> {
    fn text(&self, name: &str) -> Result<Option<Cow<'a, str>>>;

    fn required(&self, name: &str) -> Result<Cow<'a, str>> {
        self.text(name)?.ok_or_else(|| refusal!(BadActivity, "`{name}` is missing"))
    }

    /// Text that the case's state keeps; empty if the member is missing.
    fn kept(&self, name: &str, bytes_max: usize) -> Result<String> {
        let text = self.text(name)?.unwrap_or_default();
        require!(text.len() <= bytes_max, TooLarge, "this `{name}` is over the limit of {bytes_max} bytes");
        Ok(text.into_owned())
    }

    fn id(&self) -> Result<String> {
        let id = self.kept("id", ID_BYTES_MAX)?;
        require!(
            !id.is_empty() && !id.contains(char::is_control),
            BadActivity,
            "`id` is missing or empty, or has a control character"
        );
        Ok(id)
    }

    fn state<S: FromStr + VariantArray + Display>(&self, name: &str) -> Result<Option<S>> {
        self.text(name)?.map(|text| one_of(&text, name)).transpose()
    }
}

impl<'a> Fields<'a> for Object<'a> {
    fn text(&self, name: &str) -> Result<Option<Cow<'a, str>>> {
        let value = self.get(name).filter(|value| value.text() != "null");
        value.map(|value| value.string().ok_or_else(|| refusal!(BadActivity, "`{name}` must be a string"))).transpose()
    }
}

pub fn one_of<S: FromStr + VariantArray + Display>(text: &str, name: &str) -> Result<S> {
    text.parse().map_err(|_| {
        let known: Vec<_> = S::VARIANTS.iter().map(S::to_string).collect();
        refusal!(BadActivity, "`{name}` cannot be {}; it is one of {}", quote(text), known.join(", "))
    })
}

/// The id of something that is given as its id, or inline with its id, or as a list of one of those.
pub fn link(value: Json<'_>) -> Option<Cow<'_, str>> {
    if let Some(mut items) = value.array() {
        return items.next().filter(|_| items.next().is_none()).and_then(link);
    }
    value.string().or_else(|| value.object()?.get("id")?.string())
}

/// Whether `name` is `known` but for letter case, hyphens and underscores.
pub fn resembles(name: &str, known: &str) -> bool {
    let letters = name.bytes().filter(|byte| !matches!(byte, b'_' | b'-' | b' '));
    letters.map(|byte| byte.to_ascii_lowercase()).eq(known.bytes().map(|byte| byte.to_ascii_lowercase()))
}
