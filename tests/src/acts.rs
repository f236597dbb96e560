//! The activities that tests send again and again.

use std::time::Duration;

use caseledger_shared::chain::Time;
use serde_json::{Value, json};

pub fn add(object: Value) -> Value {
    json!({"type": "Add", "object": object})
}

pub fn note(content: &str) -> Value {
    add(json!({"type": "Note", "content": content}))
}

/// An act on something that is already in the case.
pub fn on(verb: &str, id: &str) -> Value {
    json!({"type": verb, "object": id})
}

pub fn status(states: Value) -> Value {
    let mut object = states;
    object["type"] = "ParticipantStatus".into();
    add(object)
}

pub fn days(count: u64) -> Duration {
    Duration::from_secs(count * 86_400)
}

pub fn invite_as_vendor(actor: &str) -> Value {
    json!({"type": "Invite", "object": actor, "roles": ["vendor"]})
}

/// Proposes the embargo `id`, whose Invite is `<id>-invite`.
pub fn propose_until(id: &str, end: Time) -> Value {
    let embargo = json!({"type": "EmbargoEvent", "id": id, "endTime": end.to_string(), "content": "the terms"});
    json!({"type": "Invite", "id": format!("{id}-invite"), "object": embargo})
}
