//! The activity types, the object types, and the table of which pairs mean what.

use strum::{Display, EnumString, IntoStaticStr, VariantNames};

use super::fields::resembles;
use crate::{
    refusal,
    refusal::{Refusal, Result, quote},
};

/// An activity's `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
pub enum Verb {
    Create,
    Add,
    Invite,
    Accept,
    TentativeReject,
    Reject,
    Remove,
    Leave,
    Offer,
    Update,
}

/// What an activity's `object` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
pub enum Noun {
    VulnerabilityCase,
    VulnerabilityReport,
    Note,
    CaseParticipant,
    EmbargoEvent,
    ParticipantStatus,
    CaseStatus,
    Invite,
    Offer,
    #[strum(serialize = "actor URI")]
    Actor,
    #[strum(serialize = "Invite to the full case")]
    FullCaseInvite,
    #[strum(serialize = "Invite to an embargo")]
    EmbargoInvite,
    #[strum(serialize = "any other object")]
    Other,
}

/// An entry's `semantic_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Semantic {
    CreateCase,
    AddNoteToCase,
    AddReportToCase,
    AddObjectToCase,
    InviteActorToCase,
    CreateCaseParticipant,
    AcceptInviteActorToCase,
    RejectInviteActorToCase,
    InviteActorToFullCase,
    AcceptInviteActorToFullCase,
    TentativeRejectInviteActorToFullCase,
    RejectInviteActorToFullCase,
    InviteToEmbargoOnCase,
    AcceptInviteToEmbargoOnCase,
    RejectInviteToEmbargoOnCase,
    ActivateEmbargoOnCase,
    RejectEmbargoProposalOnCase,
    RemoveEmbargoEventFromCase,
    WithdrawFromEmbargoOnCase,
    AddParticipantStatusToParticipant,
    AddCaseStatusToCase,
    RemoveCaseParticipantFromCase,
    OfferCaseOwnershipTransfer,
    AcceptCaseOwnershipTransfer,
    RejectCaseOwnershipTransfer,
    CloseCase,
    UpdateCaseParticipant,
}

impl Semantic {
    /// Notes and other objects are nearly all of a long case, and leave its state as it was.
    pub fn changes_state(self) -> bool {
        !matches!(self, Self::AddNoteToCase | Self::AddObjectToCase)
    }

    /// Completes "only the owner may".
    pub(super) fn owners_right(self) -> &'static str {
        match self {
            Self::InviteActorToCase => "invite an actor",
            Self::ActivateEmbargoOnCase => "put an embargo in force",
            Self::RejectEmbargoProposalOnCase => "drop a proposal",
            Self::RemoveEmbargoEventFromCase => "end the embargo",
            Self::AddCaseStatusToCase => "say what is public",
            Self::RemoveCaseParticipantFromCase => "remove a participant",
            Self::OfferCaseOwnershipTransfer => "hand the case over",
            _ => "do this",
        }
    }
}

/// Who may send an act.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Manager,
    Owner,
    OwnerOrManager,
    Active,
    Joined,
    /// Whoever the Invite is for.
    Invitee,
}

/// One row of the table of acts.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub verb: Verb,
    pub noun: Noun,
    pub semantic: Semantic,
    pub sender: Sender,
}

macro_rules! rules {
    ($($verb:ident($noun:ident) => $semantic:ident, $sender:ident;)+) => {
        &[$(Rule { verb: Verb::$verb, noun: Noun::$noun, semantic: Semantic::$semantic, sender: Sender::$sender }),+]
    };
}

const RULES: &[Rule] = rules! {
    Add(Note) => AddNoteToCase, Active;
    Create(Note) => AddNoteToCase, Active;
    Add(Other) => AddObjectToCase, Active;
    Add(VulnerabilityReport) => AddReportToCase, Active;
    Create(VulnerabilityCase) => CreateCase, Manager;
    Invite(Actor) => InviteActorToCase, Owner;
    Add(CaseParticipant) => CreateCaseParticipant, Manager;
    Accept(Invite) => AcceptInviteActorToCase, Invitee;
    Reject(Invite) => RejectInviteActorToCase, Invitee;
    Invite(VulnerabilityCase) => InviteActorToFullCase, Manager;
    Accept(FullCaseInvite) => AcceptInviteActorToFullCase, Active;
    TentativeReject(FullCaseInvite) => TentativeRejectInviteActorToFullCase, Active;
    Reject(FullCaseInvite) => RejectInviteActorToFullCase, Active;
    Invite(EmbargoEvent) => InviteToEmbargoOnCase, Active;
    Accept(EmbargoInvite) => AcceptInviteToEmbargoOnCase, Joined;
    Reject(EmbargoInvite) => RejectInviteToEmbargoOnCase, Joined;
    Add(EmbargoEvent) => ActivateEmbargoOnCase, Owner;
    Reject(EmbargoEvent) => RejectEmbargoProposalOnCase, Owner;
    Remove(EmbargoEvent) => RemoveEmbargoEventFromCase, OwnerOrManager;
    Leave(EmbargoEvent) => WithdrawFromEmbargoOnCase, Active;
    Add(ParticipantStatus) => AddParticipantStatusToParticipant, Active;
    Add(CaseStatus) => AddCaseStatusToCase, Owner;
    Remove(CaseParticipant) => RemoveCaseParticipantFromCase, Owner;
    Offer(VulnerabilityCase) => OfferCaseOwnershipTransfer, Owner;
    Accept(Offer) => AcceptCaseOwnershipTransfer, Active;
    Reject(Offer) => RejectCaseOwnershipTransfer, Active;
    Leave(VulnerabilityCase) => CloseCase, Joined;
    Update(CaseParticipant) => UpdateCaseParticipant, Manager;
};

impl Rule {
    pub fn find(verb: Verb, noun: Noun) -> Result<Self> {
        let rule = RULES.iter().find(|rule| (rule.verb, rule.noun) == (verb, noun));
        rule.copied().ok_or_else(|| unknown_pair(&verb.to_string(), &noun.to_string()))
    }
}

/// ActivityStreams' types for the actor that an Invite names.
const ACTOR_TYPES: [&str; 5] = ["Organization", "Person", "Service", "Group", "Application"];

impl Noun {
    /// The known type that `name` is but for its spacing, or for a prefix such as `as:`.
    pub(super) fn resembled_by(name: &str) -> Option<&'static str> {
        let name = name.rsplit([':', '#']).next().unwrap_or(name);
        Self::VARIANTS.iter().copied().find(|known| !known.contains(' ') && resembles(name, known))
    }

    /// What an inline object of this `type` is, when it is the object of `verb`.
    pub fn of_type(verb: Verb, name: &str) -> Result<Self> {
        if verb == Verb::Invite && ACTOR_TYPES.contains(&name) {
            return Ok(Self::Actor);
        }
        let types = Self::VARIANTS.iter().filter(|known| !known.contains(' '));
        match types.copied().find(|known| known.eq_ignore_ascii_case(name.trim())) {
            Some(known) if known == name => Ok(known.parse().unwrap_or(Self::Other)),
            // A ledger cannot forget a typo, and this one would be admitted as an object with no effect.
            Some(known) => {
                Err(refusal!(UnknownAct, "the object's type {} is misspelled; write \"{known}\"", quote(name)))
            }
            None if verb == Verb::Add && !name.trim().is_empty() => Ok(Self::Other),
            None => Err(unknown_pair(&verb.to_string(), name)),
        }
    }

    /// Whether an object whose inline type reads as `self` can be the thing `found`.
    pub fn covers(self, found: Self) -> bool {
        self == found || self == Self::Invite && matches!(found, Self::FullCaseInvite | Self::EmbargoInvite)
    }
}

pub fn unknown_pair(verb: &str, noun: &str) -> Refusal {
    let cut = |text: &str| text.chars().take(40).collect::<String>();
    let pair = format!("{}({})", cut(verb), cut(noun));
    let open = RULES.iter().filter(|rule| rule.sender != Sender::Manager);
    let mut known: Vec<_> = open.map(|rule| format!("{}({})", rule.verb, rule.noun)).collect();
    known.sort_by_cached_key(|known| strsim::levenshtein(&known.to_lowercase(), &pair.to_lowercase()));
    refusal!(UnknownAct, "{} is not an act; the nearest are {}", quote(&pair), known[..3].join(", "))
}
