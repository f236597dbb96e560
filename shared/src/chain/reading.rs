//! Texts that differ as bytes, and that people read as the same.

use unicode_normalization::UnicodeNormalization;

use super::ids::ActorId;
use crate::refusal::is_unsafe_to_show;

/// One form for all the ways to type a name: in any letter case, with any spacing, with composed or separate accents,
/// and with straight or typographic quotes and dashes.
pub fn as_people_read(name: &str) -> String {
    let is_invisible = |character: &char| {
        matches!(character, '\u{ad}' | '\u{200b}'..='\u{200d}' | '\u{2060}' | '\u{feff}')
            || is_unsafe_to_show(*character) && !character.is_whitespace()
    };
    let plain = |character| match character {
        '\u{2018}' | '\u{2019}' => '\'',
        '\u{201c}' | '\u{201d}' => '"',
        '\u{2010}'..='\u{2015}' | '\u{2212}' => '-',
        other => other,
    };
    // By way of upper case, so that ß and ss, and both forms of the Greek sigma, come out the same.
    let folded = name.nfkc().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    let text: String = folded.filter(|character| !is_invisible(character)).map(plain).nfc().collect();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

impl ActorId {
    /// What all the spellings of one address have in common. Two URIs with the same are *twins*.
    pub fn address(&self) -> String {
        let uri = unescape(self.as_str()).to_ascii_lowercase();
        let uri = uri.trim_end_matches(['/', '#', '?', '.', ',', ';']);
        let Some(rest) = uri.strip_prefix("https://").or(uri.strip_prefix("http://")) else { return uri.into() };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let host = [":443", ":80", ":"].iter().find_map(|port| authority.strip_suffix(port)).unwrap_or(authority);
        format!("//{}{path}", host.trim_start_matches("www.").trim_end_matches('.'))
    }
}

/// Undoes the percent-escapes of characters that need none.
fn unescape(uri: &str) -> String {
    let mut parts = uri.split('%');
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let byte = part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        match byte.filter(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(byte)) {
            Some(byte) => plain.extend([char::from(byte)].into_iter().chain(part[2..].chars())),
            None => plain.extend(["%", part]),
        }
    }
    plain
}
