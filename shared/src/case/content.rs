//! What an entry holds for people to read. The timeline and `caseledger get` both ask here.

use std::borrow::Cow;

use crate::{chain::Entry, json::Json};

pub enum Content<'a> {
    Text(Cow<'a, str>),
    /// A file, in base64.
    File(Cow<'a, str>),
    Json(Json<'a>),
}

impl<'a> Content<'a> {
    /// The `content` of the act's object, or else of the activity, as an Invite has it.
    pub fn of(entry: &'a Entry) -> Option<Self> {
        let activity = entry.payload.json().object()?;
        let holders = activity.get("object").and_then(Json::object).into_iter().chain([activity]);
        let (content, holder) = holders
            .filter_map(|holder| Some((holder.get("content")?, holder)))
            .find(|(content, _)| content.text() != "null")?;
        let is_file =
            holder.get("encoding").and_then(Json::string).is_some_and(|name| name.eq_ignore_ascii_case("base64"));
        Some(match content.string() {
            Some(text) if is_file => Self::File(text),
            Some(text) => Self::Text(text),
            None => Self::Json(content),
        })
    }
}
