//! The name of everything that a node stores besides its entries.
//!
//! Each key names one small JSON value. Most are *metadata records*, which the log holds, so their names never change.
//! The others are *index rows*, which follow from the entries and are worked out again when the index is rebuilt.

use std::fmt;

use caseledger_shared::{
    chain::{ActorId, CaseId, Hash, Hex, NodeId, Time, as_people_read},
    identity::PublicKey,
};
use caseledger_store::LogOffset;
use strum::{EnumDiscriminants, VariantArray};

#[derive(Clone, Copy, Debug, EnumDiscriminants)]
#[strum_discriminants(name(Kind), derive(VariantArray))]
pub enum Key<'a> {
    /// Whose log this is.
    Owner,
    /// Where a manager's log was last written. No copy of the log has the same.
    Home,
    /// A start has found the damage that begins here.
    Damage(LogOffset),
    /// How many records of that damaged stretch were whole or repaired when it was found.
    Salvaged(LogOffset),
    /// Where the damaged record that begins here ends, once a peer's copy has replaced it.
    Repaired(LogOffset),
    /// Every manifest that was ever retained, since a validation is proved by the manifest of its day.
    Manifest(PublicKey, u32),
    /// A master whose manifests the node takes from peers.
    Listed(PublicKey),
    /// A master's latest validation of a case.
    Validation(CaseId, PublicKey),
    /// The position that a quorum has signed.
    Validated(CaseId),
    /// This node's validation of a chain that it has since left.
    Abandoned(CaseId),
    /// The case's latest fork, as a replica has seen it.
    Fork(CaseId),
    /// One page of the proof of one fork, as lines of an export.
    Evidence(CaseId, u32, u32),
    /// A replica's newest head token that came with an entry.
    HeadToken,
    /// The terms on which an actor is enrolled.
    Actor(&'a ActorId),
    /// The position that a node, or an actor with no node, has acknowledged.
    Peer(CaseId, &'a ActorId, Option<NodeId>),
    /// A replica that has linked, and when it was last known to have a link.
    Node(&'a ActorId, NodeId),
    /// The last time that a manager believed.
    BelievedTime,
    /// A manager doubts its clock. Another on the same database answers with the time that it believes.
    TimeWanted,
    /// The key of the head tokens.
    TokenEpoch,
    /// Head tokens of this epoch prove nothing any more.
    RetiredEpoch(Hex<16>),
    /// The manager's last start, and whether it still waits for witnesses.
    LastStart,
    /// Stands from a clean stop until a manager runs again.
    StoppedCleanly,
    /// An actor that runs a replica.
    Witness(&'a ActorId),
    /// A witness that has not vouched for the log since the last start.
    Awaited(&'a ActorId),
    /// An actor whose revocation, new master or new policy some of its cases do not show yet.
    Unrecorded(&'a ActorId),
    /// The manager has signed two histories of the case.
    OwnFork(CaseId),
    /// Why the manager is in recovery.
    Recovery,
    /// Some cases have had no permit for a while, and may still be owed entries.
    Resuming,
    /// The operator has ended a recovery of this log.
    Released,
    /// At a replica: it began with no case, and has never yet held all that the manager had for it.
    CatchingUp,
    /// In a recovery: a node that has stated all its cases.
    Reported(&'a ActorId, NodeId),
    /// In a recovery: a position that a node has stated past the ledger's tail.
    Claim(CaseId, &'a ActorId, NodeId),
    /// Index only: a case that lacks entries.
    Missing(CaseId),
    /// Index only: when the case's embargo ends.
    Expiry(CaseId),
    /// Index only: an actor's cases, newest first.
    MemberByAge(&'a ActorId, Time, CaseId),
    /// Index only: an actor's cases, by id.
    MemberById(&'a ActorId, CaseId),
    /// Index only: an actor's cases, by name.
    MemberByName(&'a ActorId, &'a str, CaseId),
    /// Index only: the cases in which an actor has something to answer or to be told, newest first.
    Asked(&'a ActorId, Time, CaseId),
    /// Index only: a case's state after an entry that cut someone off. It is not JSON.
    PastState(CaseId, i32),
    /// Index only: a run of entries that was taken off the chain.
    SetAside(CaseId, u32),
    /// Index only: where some of those entries lie.
    SetAsidePage(CaseId, u32, i32),
}

impl Kind {
    /// What the names of this kind start with. One with no slash is the whole name.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Home => "home",
            Self::Damage => "damage/",
            Self::Salvaged => "salvaged/",
            Self::Repaired => "repaired/",
            Self::Manifest => "manifest/",
            Self::Listed => "listed/",
            Self::Validation => "vote/",
            Self::Validated => "validated/",
            Self::Abandoned => "abandoned/",
            Self::Fork => "fork/",
            Self::Evidence => "evidence/",
            Self::HeadToken => "head-token",
            Self::Actor => "actor/",
            Self::Peer => "peer/",
            Self::Node => "node/",
            Self::Unrecorded => "unrecorded/",
            Self::BelievedTime => "believed-time",
            Self::TimeWanted => "time-wanted",
            Self::TokenEpoch => "token-epoch",
            Self::RetiredEpoch => "retired-epoch/",
            Self::LastStart => "last-start",
            Self::StoppedCleanly => "stopped-cleanly",
            Self::Witness => "witness/",
            Self::Awaited => "awaited/",
            Self::OwnFork => "own-fork/",
            Self::Recovery => "recovery",
            Self::Released => "released",
            Self::Resuming => "resuming",
            Self::CatchingUp => "catching-up",
            Self::Reported => "reported/",
            Self::Claim => "claim/",
            Self::Missing => "missing/",
            Self::Expiry => "expiry/",
            Self::MemberByAge => "member/",
            Self::MemberById => "member-id/",
            Self::MemberByName => "member-name/",
            Self::Asked => "asked/",
            Self::PastState => "past-state/",
            Self::SetAside => "aside/",
            Self::SetAsidePage => "aside-page/",
        }
    }

    /// The kind of a name, and what follows its prefix. None for a name that only a later release knows.
    pub fn of(name: &str) -> Option<(Self, &str)> {
        let (prefix, rest) = name.split_at(name.find('/').map_or(name.len(), |slash| slash + 1));
        Self::VARIANTS.iter().find(|kind| kind.prefix() == prefix).map(|kind| (*kind, rest))
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Kind::from(self).prefix())?;
        match self {
            Self::Owner
            | Self::Home
            | Self::HeadToken
            | Self::BelievedTime
            | Self::TimeWanted
            | Self::TokenEpoch
            | Self::LastStart
            | Self::StoppedCleanly
            | Self::Recovery
            | Self::CatchingUp
            | Self::Resuming
            | Self::Released => Ok(()),
            Self::Damage(at) | Self::Salvaged(at) | Self::Repaired(at) => write!(f, "{:016x}", at.0),
            Self::Manifest(master, sequence) => write!(f, "{master}/{sequence:08x}"),
            Self::Listed(master) => write!(f, "{master}"),
            Self::Validation(case, master) => write!(f, "{case}/{master}"),
            Self::Validated(case)
            | Self::Abandoned(case)
            | Self::Fork(case)
            | Self::OwnFork(case)
            | Self::Missing(case)
            | Self::Expiry(case) => write!(f, "{case}"),
            Self::Evidence(case, fork, page) => write!(f, "{case}/{fork:08x}{page:08x}"),
            Self::Actor(actor) | Self::Witness(actor) | Self::Awaited(actor) | Self::Unrecorded(actor) => {
                write!(f, "{actor}")
            }
            Self::Peer(case, actor, node) => {
                write!(f, "{case}/{actor} {}", node.map(|node| node.to_string()).unwrap_or_default())
            }
            Self::RetiredEpoch(id) => write!(f, "{id}"),
            Self::Reported(actor, node) | Self::Node(actor, node) => write!(f, "{actor} {node}"),
            Self::Claim(case, actor, node) => write!(f, "{case}/{actor} {node}"),
            Self::PastState(case, index) => write!(f, "{case}/{}", newest_first(*index)),
            Self::MemberByAge(actor, published, case) | Self::Asked(actor, published, case) => {
                write!(f, "{actor} {:016x}{}", i64::MAX - published.0, case.0.simple())
            }
            Self::MemberById(actor, case) => write!(f, "{actor} {}.", case.0),
            Self::MemberByName(actor, name, case) => write!(f, "{actor} {}{}", name_hash(name), case.0.simple()),
            Self::SetAside(case, generation) => write!(f, "{case}/{generation:08x}"),
            Self::SetAsidePage(case, generation, first) => write!(f, "{case}/{generation:08x}{first:08x}"),
        }
    }
}

/// An index, spelled so that later ones sort first.
pub(crate) fn newest_first(index: i32) -> String {
    format!("{:08x}", i32::MAX - index)
}

fn name_hash(name: &str) -> String {
    Hash::of(&[as_people_read(name).as_bytes()]).digits().as_str()[..24].to_owned()
}

/// The keys whose names start alike, for a scan.
pub struct Prefix(String);

impl Prefix {
    pub fn all(kind: Kind) -> Self {
        Self(kind.prefix().into())
    }

    /// For a kind whose keys start with a case.
    pub fn of_case(kind: Kind, case: CaseId) -> Self {
        Self(format!("{}{case}/", kind.prefix()))
    }

    pub(crate) fn manifests_of(master: &PublicKey) -> Self {
        Self(format!("{}{master}/", Kind::Manifest.prefix()))
    }

    /// No URI has a space, so one actor's names never start with another's.
    pub(crate) fn cases_of(actor: &ActorId) -> Self {
        Self(format!("{}{actor} ", Kind::MemberByAge.prefix()))
    }

    pub(crate) fn cases_asking(actor: &ActorId) -> Self {
        Self(format!("{}{actor} ", Kind::Asked.prefix()))
    }

    pub fn nodes_of(actor: &ActorId) -> Self {
        Self(format!("{}{actor} ", Kind::Node.prefix()))
    }

    pub(crate) fn cases_with_id(actor: &ActorId, start: &str) -> Self {
        Self(format!("{}{actor} {start}", Kind::MemberById.prefix()))
    }

    pub(crate) fn cases_with_name(actor: &ActorId, name: &str) -> Self {
        Self(format!("{}{actor} {}", Kind::MemberByName.prefix(), name_hash(name)))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}
