//! A case's state: a function of its seed and its entries alone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use super::machines::{DeploymentState, FixState, PublicState, ReportState, VersionState};
use crate::{
    chain::{ActorId, Position, Seed, Time},
    identity::{Manifest, PublicKey},
};

/// Large cases notify hundreds of vendors. The manager's own seat is not counted.
pub const PARTICIPANTS_MAX: usize = 2000;

/// A place in [`CaseState::participants`].
pub(super) type SeatNumber = usize;
/// A place in [`CaseState::versions`].
pub(super) type VersionNumber = usize;

pub(super) const MANAGER: SeatNumber = 0;

/// - Only [`CaseState::apply`] changes it, and not at all when it refuses.
/// - Nothing in it grows with notes, so an append costs the same at any length.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaseState {
    pub seed: Seed,
    pub name: String,
    /// The manager first. Empty until entry 0.
    pub participants: Vec<Participant>,
    pub(super) seats: BTreeMap<ActorId, SeatNumber>,
    pub(super) owner: SeatNumber,
    pub closed: bool,
    pub public: PublicState,
    pub reports: Vec<Report>,
    pub(super) versions: Vec<Version>,
    pub(super) in_force: Option<VersionNumber>,
    pub(super) offer: Option<(String, SeatNumber)>,
    /// The id of every state-changing act and embargo version, so that none is used twice.
    pub(super) named: BTreeMap<String, ObjectRef>,
    pub(super) terms: Vec<Term>,
    /// The indexes of the entries that changed the state. They alone give the state at any earlier position.
    pub milestones: Vec<i32>,
}

/// What an id stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ObjectRef {
    Act,
    CaseInvite(SeatNumber),
    FullCaseInvite(SeatNumber),
    EmbargoInvite(VersionNumber),
    Embargo(VersionNumber),
    Offer,
    Participant(SeatNumber),
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, VariantArray, Serialize, Deserialize,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Role {
    Owner,
    Reporter,
    Vendor,
    Deployer,
    Coordinator,
    Observer,
    Manager,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Membership {
    Invited,
    Declined,
    Joined,
    Left,
    Removed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Consent {
    Pending,
    Agreed,
    Declined,
    Withdrawn,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Participant {
    pub actor: ActorId,
    pub roles: Vec<Role>,
    pub membership: Membership,
    pub access: Access,
    /// The index of the entry that first named it, and of the last that changed its access.
    pub seated: i32,
    pub access_changed: i32,
    /// How many of its acts have changed the state.
    pub(super) changes: u32,
    /// Its open term as a validator.
    pub(super) term: Option<usize>,
    /// Its newest manifest in the ledger. None only between its first Invite and the manager's entry that follows.
    #[serde(with = "crate::identity::compact")]
    pub manifest: Option<Manifest>,
    /// What the last manifest before any revocation said, so that a revocation cannot shrink the quorum.
    pub validates: bool,
    pub vouched_for: bool,
    pub report: ReportState,
    pub fix: FixState,
    pub deployment: DeploymentState,
    pub(super) consents: BTreeMap<VersionNumber, Consent>,
    pub(super) invite: Option<CaseInvite>,
    pub(super) full_case: FullCase,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CaseInvite {
    pub id: String,
    pub inviter: SeatNumber,
    pub roles: Vec<Role>,
    pub message: String,
    /// The embargo in force when it was sent, which an Accept agrees to.
    pub shown: Option<VersionNumber>,
    /// Whether the manager has followed it with the invitee's manifest.
    pub is_seated: bool,
}

/// Where a participant stands with the full-case Invite.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum FullCase {
    NotDue,
    /// It has joined, and gets the Invite once it is active.
    Due,
    Invited {
        id: String,
        floor: Position,
        is_answered: bool,
    },
}

/// One version of the embargo.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub id: String,
    pub invite_id: String,
    pub proposer: ActorId,
    pub end: Time,
    pub terms: String,
    pub state: VersionState,
    /// The version that it superseded without ending later, and whose consents it therefore keeps.
    pub(super) inherits: Option<VersionNumber>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub id: String,
    pub name: String,
    pub actor: ActorId,
    pub index: i32,
}

impl Participant {
    pub(super) fn new(actor: ActorId, membership: Membership) -> Self {
        Self {
            actor,
            roles: Vec::new(),
            membership,
            access: Access::Nothing,
            seated: i32::MAX,
            access_changed: -1,
            changes: 0,
            term: None,
            manifest: None,
            validates: false,
            vouched_for: false,
            report: ReportState::Received,
            fix: FixState::Unaware,
            deployment: DeploymentState::Pending,
            consents: BTreeMap::new(),
            invite: None,
            full_case: FullCase::NotDue,
        }
    }

    pub fn is_active(&self) -> bool {
        self.access == Access::Everything
    }

    pub fn is_revoked(&self) -> bool {
        self.manifest.as_ref().is_some_and(Manifest::is_revocation)
    }

    pub(super) fn consent(&self, version: VersionNumber) -> Consent {
        self.consents.get(&version).copied().unwrap_or(Consent::Pending)
    }
}

impl CaseState {
    pub fn new(seed: Seed) -> Self {
        Self {
            seed,
            name: String::new(),
            participants: Vec::new(),
            seats: BTreeMap::new(),
            owner: MANAGER,
            closed: false,
            public: PublicState::Unknown,
            reports: Vec::new(),
            versions: Vec::new(),
            in_force: None,
            offer: None,
            named: BTreeMap::new(),
            terms: Vec::new(),
            milestones: Vec::new(),
        }
    }

    /// The state without what grows with its history. It shows the same, and takes the same entries, but no longer
    /// refuses one for an id that has been used.
    pub fn without_history(&self) -> Self {
        let named = self.named.iter().filter(|(_, named)| **named != ObjectRef::Act);
        Self {
            seed: self.seed.clone(),
            name: self.name.clone(),
            participants: self.participants.clone(),
            seats: self.seats.clone(),
            reports: self.reports.clone(),
            versions: self.versions.clone(),
            offer: self.offer.clone(),
            named: named.map(|(id, named)| (id.clone(), *named)).collect(),
            terms: self.terms.clone(),
            milestones: Vec::new(),
            ..*self
        }
    }

    pub fn participant(&self, actor: &ActorId) -> Option<&Participant> {
        self.participants.get(*self.seats.get(actor)?)
    }

    pub fn manager(&self) -> Option<&Participant> {
        self.participants.get(MANAGER)
    }

    pub fn owner(&self) -> &ActorId {
        self.participants.get(self.owner).map_or(&self.seed.owner, |owner| &owner.actor)
    }

    /// The id of the open Offer of ownership, and who may accept it.
    pub fn offer(&self) -> Option<(&str, &ActorId)> {
        self.offer.as_ref().map(|(id, target)| (id.as_str(), &self.participants[*target].actor))
    }

    /// The id that the manager gives the actor's CaseParticipant.
    pub(super) fn participant_id(&self, seat: SeatNumber) -> String {
        format!("{}/participants/{seat}", self.seed.case)
    }

    /// The participant with this actor URI or CaseParticipant id.
    pub(super) fn seat_named(&self, id: &str) -> Option<SeatNumber> {
        let numbered = || id.rsplit_once('/')?.1.parse().ok().filter(|seat| self.participant_id(*seat) == id);
        self.seats.get(id).copied().or_else(numbered).filter(|seat| *seat < self.participants.len())
    }
}

/// Which entries a participant may see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// It has never been active.
    Nothing,
    /// It was active until this entry made it otherwise.
    Through(Position),
    /// It is active.
    Everything,
}

/// A stretch of entries through which one master is a validator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term {
    pub first: i32,
    /// `i32::MAX` while it lasts.
    pub last: i32,
    pub master: PublicKey,
    /// It cannot sign, and still counts among the validators, so that revocations cannot lower the bar.
    pub is_revoked: bool,
}
