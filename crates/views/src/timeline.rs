//! An entry in a few words, for the command's log and the case page. None of it is safe to show unescaped.

use std::str::FromStr;

use caseledger_proto as pb;
use caseledger_shared::{
    case::{
        Act, Content, Semantic, link,
        machines::{DeploymentState, FixState, Machine, PublicState, ReportState},
    },
    chain::Entry,
    identity::UncheckedManifest,
    json::{Json, Object},
};

use crate::words::short_time;

/// Longer text is cut; the entry itself has all of it.
const TEXT_BYTES_MAX: usize = 8192;

#[derive(Debug)]
pub struct Summary {
    pub actor: String,
    pub did: String,
    pub text: String,
    /// The index of the last entry that its sender had seen.
    pub knew: Option<i32>,
    /// Whether its stamp has the index of the entry before, and another hash.
    pub is_split: bool,
    /// Whether it has a proof. Without one, the manager vouches for it.
    pub is_signed: bool,
}

impl Summary {
    /// `case` must have got at least as far as the entry. What an act did may depend on more than the act.
    pub fn of(entry: &Entry, case: &pb::Case) -> Self {
        let activity = entry.payload.json().object().unwrap_or_default();
        let object = activity.get("object").and_then(Json::object).unwrap_or_default();
        let mut text = match Content::of(entry) {
            Some(Content::Text(text)) => cut(&text, TEXT_BYTES_MAX),
            Some(Content::Json(json)) => cut(json.text(), 512),
            Some(Content::File(_)) | None => String::new(),
        };
        for (name, label) in [("inReplyTo", "In reply to"), ("attachment", "Attachment:")] {
            if let Some(value) = object.get(name).filter(|value| value.text() != "null") {
                text += &format!("\n{label} {}", cut(&link(value).unwrap_or(value.text().into()), 512));
            }
        }
        let (stamp, is_signed) = (Act::stamp_of(entry), activity.get("proof").is_some());
        Self {
            actor: id_in(&activity, "actor"),
            did: what_it_did(entry, &activity, &object, case).trim_end().into(),
            text,
            knew: stamp.map(|stamp| stamp.index),
            is_split: stamp.is_some_and(|stamp| stamp.index == entry.index - 1 && stamp != entry.predecessor()),
            is_signed,
        }
    }
}

/// A member that is a text, or an object with an id.
fn id_in(holder: &Object<'_>, name: &str) -> String {
    holder.get(name).and_then(link).map(|text| cut(&text, 512)).unwrap_or_default()
}

fn what_it_did(entry: &Entry, activity: &Object<'_>, object: &Object<'_>, case: &pb::Case) -> String {
    // Three acts take their sender out of a case. If that is its owner, they close it, and nothing follows.
    if case.closed && case.ledger_position.as_ref().is_some_and(|last| last.log_index() == entry.index) {
        return "closed the case".into();
    }
    let (named, field) = (|name| id_in(activity, name), |name| id_in(object, name));
    let until = || {
        let (id, mut versions) =
            (named("object"), case.embargo.iter().chain(&case.proposals).chain(&case.past_embargoes));
        let version = versions
            .find(|version| [&version.id, &version.invite_id].contains(&&id) || version.invite_id == entry.object_id);
        version.map(|version| format!(" until {}", short_time(&version.end_time))).unwrap_or_default()
    };
    use Semantic::*;
    let Ok(semantic) = entry.semantic_type.parse() else { return entry.semantic_type.clone() };
    match semantic {
        CreateCase if named("attributedTo") != field("attributedTo") => {
            format!("created the case for {}, reported by {}", field("attributedTo"), named("attributedTo"))
        }
        CreateCase => format!("created the case for {}", field("attributedTo")),
        AddNoteToCase => "added a note".into(),
        AddReportToCase => format!("added the report {}", field("name")),
        AddObjectToCase if matches!(Content::of(entry), Some(Content::File(_))) => {
            format!("attached the file {}", field("name"))
        }
        AddObjectToCase => format!("added a {} {}", field("type"), field("name")),
        InviteActorToCase => {
            let roles = activity.get("roles").and_then(Json::array).into_iter().flatten().filter_map(Json::string);
            format!("invited {} as {}", named("object"), cut(&roles.collect::<Vec<_>>().join(", ").to_lowercase(), 512))
        }
        CreateCaseParticipant => format!("recorded the key of {}", field("attributedTo")),
        UpdateCaseParticipant => key_change(object, &field("attributedTo")),
        AcceptInviteActorToCase => "joined".into(),
        RejectInviteActorToCase => "declined to join".into(),
        InviteActorToFullCase => format!("asked {} to judge the report", named("to")),
        AcceptInviteActorToFullCase => "judged the report valid".into(),
        TentativeRejectInviteActorToFullCase => "judged the report invalid".into(),
        RejectInviteActorToFullCase => "rejected the report, and left".into(),
        InviteToEmbargoOnCase => format!("proposed an embargo{}", until()),
        AcceptInviteToEmbargoOnCase => format!("agreed to the embargo{}", until()),
        RejectInviteToEmbargoOnCase => format!("turned down the embargo{}", until()),
        ActivateEmbargoOnCase => format!("activated the embargo{}", until()),
        RejectEmbargoProposalOnCase => format!("dropped the proposal of an embargo{}", until()),
        RemoveEmbargoEventFromCase if entry.case.reserves(&entry.object_id) => {
            format!("ended the embargo{}, since its time had come", until())
        }
        RemoveEmbargoEventFromCase => format!("ended the embargo{} early", until()),
        WithdrawFromEmbargoOnCase => format!("withdrew from the embargo{}", until()),
        AddParticipantStatusToParticipant => own_status(object),
        AddCaseStatusToCase => {
            format!("set the case's status to {}", word::<PublicState>(object, "pxaState").unwrap_or_default())
        }
        RemoveCaseParticipantFromCase => format!("removed {}", participant_named(named("object"), entry, case)),
        OfferCaseOwnershipTransfer => format!("offered the case to {}", named("target")),
        AcceptCaseOwnershipTransfer => "took over the case".into(),
        RejectCaseOwnershipTransfer => "declined to take over the case".into(),
        CloseCase => "left".into(),
    }
}

fn word<M: Machine + FromStr>(status: &Object<'_>, name: &str) -> Option<&'static str> {
    Some(id_in(status, name).parse::<M>().ok()?.word())
}

fn own_status(status: &Object<'_>) -> String {
    let report = word::<ReportState>(status, "rmState");
    let parts = [
        report.map(|state| format!("report {state}")),
        word::<FixState>(status, "vfState").map(|state| if state == "ready" { "fix ready" } else { state }.to_owned()),
        word::<DeploymentState>(status, "dState").map(|state| format!("fix {state}")),
    ];
    let left = if report == Some(ReportState::Closed.word()) { ", and so left" } else { "" };
    format!("set its status to {}{left}", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

fn key_change(participant: &Object<'_>, actor: &str) -> String {
    let manifest = participant.get("manifest").and_then(|manifest| UncheckedManifest::parse(manifest.text()).ok());
    match manifest {
        Some(manifest) if manifest.signing_key.is_none() => format!("recorded that {actor} has revoked its master key"),
        // A rotation raises the sequence, so the first one is that of another master.
        Some(manifest) if manifest.sequence == 1 => {
            format!("recorded a new master key of {actor}, on the operator's word")
        }
        Some(manifest) => format!(
            "recorded signing key {} of {actor}, which {} and {}",
            manifest.sequence,
            if manifest.validates { "validates" } else { "does not validate" },
            if manifest.needs_proofs() { "signs its acts" } else { "allows unsigned acts" }
        ),
        None => format!("recorded a key of {actor}"),
    }
}

/// The actor that has this URI or participant id.
fn participant_named(id: String, entry: &Entry, case: &pb::Case) -> String {
    let seat = id.strip_prefix(&format!("{}/participants/", entry.case)).and_then(|seat| seat.parse::<usize>().ok());
    seat.and_then(|seat| case.participants.get(seat)).map_or(id, |participant| participant.actor.clone())
}

fn cut(text: &str, bytes_max: usize) -> String {
    let start = &text[..text.floor_char_boundary(bytes_max)];
    if start.len() < text.len() { format!("{start}...") } else { start.into() }
}
