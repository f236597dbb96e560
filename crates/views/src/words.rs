//! The words that the command, the flags and the pages share.

use caseledger_proto as pb;
use caseledger_shared::{
    case::machines::{FixState, Machine, PublicState, ReportState},
    chain::{ActorId, Time},
};

/// A ledger time to the second.
pub fn short_time(time: &str) -> String {
    time.get(..19).map_or_else(|| time.into(), |start| format!("{start}Z"))
}

/// Whether the case is shown to `viewer` as it was at its cut-off.
pub fn is_cut_off(case: &pb::Case, viewer: &ActorId) -> bool {
    case.participants.iter().any(|each| each.actor == viewer.as_str() && !each.active)
}

/// For a list. One that is cut off is told the present state or nothing, and never the one at its cut-off.
pub fn embargo_state<'a>(case: &'a pb::Case, viewer: &ActorId, now: Time) -> &'a str {
    let has_passed = |end: &str| end.parse().is_ok_and(|end: Time| end <= now);
    match (&case.present_embargo, &case.embargo) {
        (Some(present), _) if present.has_ended => "EXITED",
        (Some(present), _) if has_passed(&present.end_time) => "EXPIRED",
        (Some(_), _) => "ACTIVE",
        (None, _) if is_cut_off(case, viewer) => "?",
        // A closed case takes no entry, not even the one that ends its embargo.
        (None, Some(embargo)) if has_passed(&embargo.end_time) => "EXPIRED",
        (None, _) => &case.embargo_state,
    }
}

pub fn case_state(case: &pb::Case, viewer: &ActorId) -> &'static str {
    match (is_cut_off(case, viewer), case.closed) {
        (true, _) => "cut off",
        (false, true) => "closed",
        (false, false) => "open",
    }
}

/// How long it is until `end`, in words.
pub fn time_left(now: Time, end: Time) -> String {
    match now.until(end).as_secs() {
        0 => "over".into(),
        seconds @ ..120 => format!("{seconds} seconds left"),
        seconds @ ..7200 => format!("{} minutes left", seconds / 60),
        seconds @ ..172_800 => format!("{} hours left", seconds / 3600),
        seconds => format!("{} days left", (seconds + 43_200) / 86_400),
    }
}

pub fn standing(participant: &pb::Participant) -> String {
    match (participant.revoked, participant.active, participant.membership.as_str()) {
        (true, ..) => "revoked".into(),
        (_, true, _) => "active".into(),
        (.., "JOINED") => "has not agreed".into(),
        (.., membership) => membership.to_lowercase(),
    }
}

/// What the world knows of the case.
pub fn publicity(case: &pb::Case) -> &'static str {
    case.pxa_state.parse().map_or("", PublicState::word)
}

/// What the participant makes of the report, how far its fix has come, and whether it has deployed that. Each is empty
/// where it does not apply.
pub fn progress(participant: &pb::Participant) -> [&'static str; 3] {
    let deployment = match participant.d_state.as_str() {
        "d" => "no",
        "D" => "yes",
        _ => "",
    };
    [
        participant.rm_state.parse().map_or("", ReportState::word),
        participant.vf_state.parse().map_or("", FixState::word),
        deployment,
    ]
}

/// The participant's answer to the embargo in force, and then to each proposal with its last day.
pub fn answers(participant: &pb::Participant, case: &pb::Case) -> String {
    if participant.membership != "JOINED" {
        return String::new();
    }
    let answer = |version: &pb::Embargo| {
        let consent = participant.consents.iter().find(|consent| consent.embargo_id == version.id)?;
        Some(consent.state.to_lowercase())
    };
    let to_proposal = |version: &pb::Embargo| Some(format!("{} on {}", answer(version)?, version.end_time.get(..10)?));
    let answers = case.embargo.iter().filter_map(answer).chain(case.proposals.iter().filter_map(to_proposal));
    answers.collect::<Vec<_>>().join("; ")
}

/// The first few of these actors, and how many more there are.
pub fn some_names(actors: &[impl AsRef<str>]) -> String {
    const NAMES_MAX: usize = 30;
    let names: Vec<_> = actors.iter().take(NAMES_MAX).map(AsRef::as_ref).collect();
    match actors.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
