//! The words that the command, the flags and the pages share.

use std::time::Duration;

use caseledger_proto as pb;

use crate::chain::Time;

/// Reads a length of time such as `90s`, `12h` or `90d`, of at least a second.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = text.trim().parse::<jiff::Span>().ok();
    let duration =
        span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok());
    duration
        .filter(|duration| *duration >= Duration::from_secs(1))
        .ok_or_else(|| "give a length of time such as 90s, 12h or 90d".into())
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
pub fn publicity(case: &pb::Case) -> String {
    let known = [('P', "public"), ('X', "exploit public"), ('A', "attacks seen")];
    let known = known.into_iter().filter(|(letter, _)| case.pxa_state.contains(*letter)).map(|(_, words)| words);
    Some(known.collect::<Vec<_>>().join(", ")).filter(|known| !known.is_empty()).unwrap_or("not public".into())
}

/// Whether the participant's fix is ready, and whether it has deployed it. Each is empty where it does not apply.
pub fn fix_and_deployment(participant: &pb::Participant) -> [&'static str; 2] {
    [&participant.vf_state, &participant.d_state].map(|state| match state.as_str() {
        "vf" => "unaware",
        "Vf" => "aware",
        "VF" => "ready",
        "d" => "no",
        "D" => "yes",
        _ => "",
    })
}
