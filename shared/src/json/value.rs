//! Reads and edits canonical JSON in place. Canonical text has no white space and is known to be well formed, so
//! finding a member is a scan, with no tree to build.

use std::{borrow::Cow, cmp::Ordering, fmt::Write};

use wide::u8x16;

use super::Canonical;

/// One value within canonical JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Json<'a>(pub(super) &'a str);

impl<'a> Json<'a> {
    /// The value's canonical text.
    pub fn text(self) -> &'a str {
        self.0
    }

    pub fn to_canonical(self) -> Canonical {
        Canonical(self.0.to_owned())
    }

    pub fn string(self) -> Option<Cow<'a, str>> {
        Some(unescape(self.0.strip_prefix('"')?.strip_suffix('"')?))
    }

    pub fn object(self) -> Option<Object<'a>> {
        let mut rest = self.0.strip_prefix('{')?;
        let mut members = Vec::with_capacity(12);
        while rest.starts_with('"') {
            let (name, after_name) = rest.split_at(string_end(rest.as_bytes(), 0));
            let (value, after_value) = split_value(after_name.get(1..)?);
            members.push((name.get(1..name.len() - 1)?, value));
            rest = after_value;
        }
        Some(Object(members))
    }

    pub fn array(self) -> Option<impl Iterator<Item = Json<'a>>> {
        let mut rest = self.0.strip_prefix('[')?.strip_suffix(']')?;
        Some(std::iter::from_fn(move || {
            let (item, after) = split_value(rest);
            rest = after;
            (!item.0.is_empty()).then_some(item)
        }))
    }
}

/// An object's members in canonical order, with their names as they are spelled.
#[derive(Clone, Debug, Default)]
pub struct Object<'a>(pub(super) Vec<(&'a str, Json<'a>)>);

impl<'a> Object<'a> {
    /// `name` must need no escape.
    pub fn get(&self, name: &str) -> Option<Json<'a>> {
        self.0.iter().find(|(found, _)| *found == name).map(|(_, value)| *value)
    }

    pub fn members(&self) -> impl Iterator<Item = (Cow<'a, str>, Json<'a>)> {
        self.0.iter().map(|(name, value)| (unescape(name), *value))
    }

    /// Adds or replaces a member. `name` must need no escape.
    pub fn set(&mut self, name: &'a str, value: Json<'a>) {
        match self.0.binary_search_by(|(found, _)| compare_names(found, name)) {
            Ok(place) => self.0[place].1 = value,
            Err(place) => self.0.insert(place, (name, value)),
        }
    }

    pub fn without(mut self, names: &[&str]) -> Self {
        self.0.retain(|(name, _)| !names.contains(name));
        self
    }

    pub fn to_canonical(&self) -> Canonical {
        let mut text =
            String::with_capacity(self.0.iter().map(|(name, value)| name.len() + value.0.len() + 4).sum::<usize>() + 2);
        text.push('{');
        for (place, (name, value)) in self.0.iter().enumerate() {
            if place > 0 {
                text.push(',');
            }
            text.push('"');
            text.push_str(name);
            text.push_str("\":");
            text.push_str(value.0);
        }
        text.push('}');
        Canonical(text)
    }
}

/// The inside of `text` as a JSON string.
pub(crate) fn escaped(text: &str) -> Cow<'_, str> {
    let (plain, rest) = text.split_at(find_special(text.as_bytes(), 0));
    let mut out = Cow::Borrowed(plain);
    rest.chars().for_each(|character| push_escaped(out.to_mut(), character));
    out
}

/// `text` as a JSON string.
pub fn json_string(text: &str) -> Canonical {
    Canonical(["\"", &escaped(text), "\""].concat())
}

pub(super) fn push_escaped(out: &mut String, character: char) {
    match character {
        '"' => out.push_str("\\\""),
        '\\' => out.push_str("\\\\"),
        '\u{8}' => out.push_str("\\b"),
        '\u{c}' => out.push_str("\\f"),
        '\n' => out.push_str("\\n"),
        '\r' => out.push_str("\\r"),
        '\t' => out.push_str("\\t"),
        ..' ' => _ = write!(out, "\\u{:04x}", u32::from(character)),
        _ => out.push(character),
    }
}

/// The text that the inside of a canonical string spells.
pub(super) fn unescape(spelling: &str) -> Cow<'_, str> {
    match memchr::memchr(b'\\', spelling.as_bytes()) {
        None => Cow::Borrowed(spelling),
        Some(_) => Cow::Owned(serde_json::from_str(&format!("\"{spelling}\"")).unwrap_or_default()),
    }
}

/// The place of the first quote, backslash or control character from `at` on; the length if there is none.
#[inline(always)]
pub(super) fn find_special(bytes: &[u8], mut at: usize) -> usize {
    while let Some(chunk) = bytes.get(at..).and_then(<[u8]>::first_chunk) {
        let chunk = u8x16::from_array(*chunk);
        let is_control = (chunk & u8x16::splat(0xe0)).simd_eq(u8x16::splat(0));
        let found = (chunk.simd_eq(u8x16::splat(b'"')) | chunk.simd_eq(u8x16::splat(b'\\')) | is_control).to_bitmask();
        if found != 0 {
            return at + found.trailing_zeros() as usize;
        }
        at += 16;
    }
    (at..bytes.len()).find(|&at| matches!(bytes[at], b'"' | b'\\' | ..b' ')).unwrap_or(bytes.len())
}

/// The place after the string that opens at `at`.
#[inline(always)]
fn string_end(bytes: &[u8], mut at: usize) -> usize {
    loop {
        at = find_special(bytes, at + 1);
        match bytes.get(at) {
            Some(b'\\') => at += 1,
            Some(_) => return at + 1,
            None => return bytes.len(),
        }
    }
}

/// Splits off the first value of `text`, and the separator after it.
fn split_value(text: &str) -> (Json<'_>, &str) {
    let (bytes, mut at, mut depth) = (text.as_bytes(), 0, 0);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => {
                at = string_end(bytes, at);
                continue;
            }
            b'{' | b'[' => depth += 1,
            b',' | b'}' | b']' if depth == 0 => return (Json(&text[..at]), &text[at + 1..]),
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    (Json(text), "")
}

/// Orders two canonically spelled names by their UTF-16 code units.
pub(super) fn compare_names(a: &str, b: &str) -> Ordering {
    for (x, y) in a.bytes().zip(b.bytes()) {
        // Bytes order as code units do, but for escapes and for the code points from U+E000 up.
        if x == b'\\' || y == b'\\' || x.min(y) >= 0xEE {
            return unescape(a).encode_utf16().cmp(unescape(b).encode_utf16());
        }
        if x != y {
            return x.cmp(&y);
        }
    }
    a.len().cmp(&b.len())
}
