//! An entry in a few words, for the command's log and the case page. None of it is safe to show unescaped.

use super::{Act, Semantic, fields::link};
use crate::chain::{Entry, Json};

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
    pub fn of(entry: &Entry) -> Self {
        let activity = entry.payload.json().object().unwrap_or_default();
        let object = activity.get("object").and_then(Json::object).unwrap_or_default();
        let text_of = |value: Option<Json<'_>>| value.and_then(link).map(|text| cut(&text, 512)).unwrap_or_default();
        let (named, field) = (|name| text_of(activity.get(name)), |name| text_of(object.get(name)));
        let states = || {
            ["rmState", "vfState", "dState", "pxaState"]
                .map(field)
                .into_iter()
                .filter(|state| !state.is_empty())
                .collect::<Vec<_>>()
                .join(", ")
        };
        use Semantic::*;
        let did = match entry.semantic_type.parse() {
            Ok(CreateCase) => format!("created the case for {}", named("attributedTo")),
            Ok(AddNoteToCase) => "added a note".into(),
            Ok(AddReportToCase) => format!("added the report {}", field("name")),
            Ok(AddObjectToCase) => format!("added a {} {}", field("type"), field("name")),
            Ok(InviteActorToCase) => format!("invited {}", named("object")),
            Ok(CreateCaseParticipant) => format!("recorded the key of {}", field("attributedTo")),
            Ok(UpdateCaseParticipant) => format!("recorded a new key or a revocation of {}", field("attributedTo")),
            Ok(AcceptInviteActorToCase) => "joined".into(),
            Ok(RejectInviteActorToCase) => "declined to join".into(),
            Ok(InviteActorToFullCase) => format!("asked {} to judge the report", named("to")),
            Ok(AcceptInviteActorToFullCase) => "judged the report valid".into(),
            Ok(TentativeRejectInviteActorToFullCase) => "judged the report invalid".into(),
            Ok(RejectInviteActorToFullCase) => "rejected the report, and left".into(),
            Ok(InviteToEmbargoOnCase) => format!("proposed an embargo until {}", field("endTime")),
            Ok(AcceptInviteToEmbargoOnCase) => "agreed to the embargo".into(),
            Ok(RejectInviteToEmbargoOnCase) => "turned down the embargo".into(),
            Ok(ActivateEmbargoOnCase) => "activated the embargo".into(),
            Ok(RejectEmbargoProposalOnCase) => "dropped the embargo proposal".into(),
            Ok(RemoveEmbargoEventFromCase) => "ended the embargo".into(),
            Ok(WithdrawFromEmbargoOnCase) => "withdrew from the embargo".into(),
            Ok(AddParticipantStatusToParticipant) => format!("set its status to {}", states()),
            Ok(AddCaseStatusToCase) => format!("set the case's status to {}", states()),
            Ok(RemoveCaseParticipantFromCase) => format!("removed {}", named("object")),
            Ok(OfferCaseOwnershipTransfer) => format!("offered the case to {}", named("target")),
            Ok(AcceptCaseOwnershipTransfer) => "took over the case".into(),
            Ok(RejectCaseOwnershipTransfer) => "declined to take over the case".into(),
            Ok(CloseCase) => "left".into(),
            Err(_) => entry.semantic_type.clone(),
        };
        let content = object.get("content").or(activity.get("content")).filter(|_| object.get("encoding").is_none());
        let mut text = content.and_then(Json::string).map(|text| cut(&text, TEXT_BYTES_MAX)).unwrap_or_default();
        for (name, label) in [("inReplyTo", "In reply to"), ("attachment", "Attachment:")] {
            text.extend(
                object
                    .get(name)
                    .map(|value| format!("\n{label} {}", cut(&link(value).unwrap_or(value.text().into()), 512))),
            );
        }
        let (stamp, is_signed) = (Act::stamp_of(entry), activity.get("proof").is_some());
        let is_split = stamp.is_some_and(|stamp| stamp.index == entry.index - 1 && stamp != entry.predecessor());
        let knew = stamp.map(|stamp| stamp.index);
        Self { actor: named("actor"), did: did.trim_end().into(), text, knew, is_split, is_signed }
    }
}

fn cut(text: &str, bytes_max: usize) -> String {
    let start = &text[..text.floor_char_boundary(bytes_max)];
    if start.len() < text.len() { format!("{start}...") } else { start.into() }
}
