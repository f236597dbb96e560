//! Who an act would cut off or let in, so that a command can say so before it asks.

use caseledger_proto as pb;

use crate::words::{counted, some_names};

/// The words for these participants, if there are any: how many, and who.
fn named<'a>(participants: impl Iterator<Item = &'a pb::Participant>) -> Option<String> {
    let actors: Vec<_> = participants.map(|each| &each.actor).collect();
    let count = counted(actors.len() as u64, "participant", "participants");
    (!actors.is_empty()).then(|| format!("{count} ({})", some_names(&actors)))
}

/// Those who have joined, and whom the embargo in force keeps out.
pub fn kept_out(case: &pb::Case) -> Option<String> {
    named(case.participants.iter().filter(|each| each.membership == "JOINED" && !each.active && !each.revoked))
}

/// What to say before the embargo in force is ended.
pub fn of_ending(case: &pb::Case) -> String {
    let let_in = |those| format!(" That shows the whole case to {those} who have not agreed to it.");
    kept_out(case).map(let_in).unwrap_or_default()
}

/// Those who would be cut off if the proposal were activated.
pub fn cut_off_by(case: &pb::Case, proposal: &pb::Embargo) -> Option<String> {
    // The ledger spells times so that they sort as text.
    if case.embargo.as_ref().is_some_and(|in_force| proposal.end_time <= in_force.end_time) {
        return None;
    }
    let has_agreed = |each: &pb::Participant| {
        each.consents.iter().any(|consent| consent.embargo_id == proposal.id && consent.state == "AGREED")
    };
    let is_always_bound = |each: &pb::Participant| each.roles.iter().any(|role| role == "owner" || role == "manager");
    named(case.participants.iter().filter(|each| each.active && !is_always_bound(each) && !has_agreed(each)))
}
