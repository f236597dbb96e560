//! The messages on a replica's link and on a gossip connection, as the cores see them.

use uuid::Uuid;

use crate::{
    case::{Draft, Received},
    chain::{ActorId, CaseId, Entry, NodeId, Position, Seed, Standing, Time},
    identity::{SecretKey, UncheckedManifest, UncheckedValidation},
    refusal::{Refusal, Result},
    summary::{Differences, Summary},
};

/// Keeps one batch from holding a node's lock for long, and its results inside one message.
pub const BATCH_ACTS_MAX: usize = 1024;

/// The answer to an admitted act.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub id: String,
    /// None if the sender may not see its own entry.
    pub position: Option<Position>,
    pub standing: Option<Standing>,
    pub duplicate: bool,
}

/// An act as it leaves the parse edge.
#[derive(Clone, Debug)]
pub struct Submission {
    /// None if the case id itself was malformed.
    pub case: Option<CaseId>,
    pub draft: Result<Draft>,
    /// Whether the stamp is the forwarding node's own position.
    pub stamped_by_node: bool,
}

impl Submission {
    /// What an act costs in memory beyond its text.
    pub const OVERHEAD_BYTES: usize = 512;

    /// `new_id` names an act that has no id of its own.
    pub fn parse(case: &str, activity: Result<String>, sender: &ActorId, now: Time, new_id: fn() -> Uuid) -> Self {
        let id = case.parse::<CaseId>();
        let case = id.as_ref().ok().copied();
        let draft = id.and_then(|id| Draft::parse(id, &activity?, sender, now, new_id));
        Self { case, draft, stamped_by_node: false }
    }

    pub fn bytes(&self) -> usize {
        self.draft.as_ref().map_or(0, |draft| draft.activity.as_str().len()) + Self::OVERHEAD_BYTES
    }
}

impl From<Draft> for Submission {
    fn from(draft: Draft) -> Self {
        Self { case: Some(draft.case), draft: Ok(draft), stamped_by_node: false }
    }
}

/// Says how far the manager's log had got, in a form that only the manager can read. A replica keeps it, and shows it
/// again on its next link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeadToken(pub Vec<u8>);

impl HeadToken {
    pub const BYTES_MAX: usize = 512;
}

#[derive(Clone, Debug)]
pub struct Hello {
    pub node: NodeId,
    /// How many Reads the replica opens with.
    pub cases_held: u32,
    /// The newest that it has: at most [`Hello::HEAD_TOKENS_MAX`].
    pub head_tokens: Vec<HeadToken>,
    /// The replica's wall clock. One that leaves it out is sent neither head tokens nor the manager's clock.
    pub clock: Option<Time>,
    /// Of its tails. With one, it opens with Reads only once it has been told the differences.
    pub summary: Option<Summary>,
}

impl Hello {
    /// After a start, a replica cannot tell which is newer: the one in its log, or the one beside it.
    pub const HEAD_TOKENS_MAX: usize = 2;
}

/// A replica's durable tail in a case; none if it has no seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Statement {
    pub case: CaseId,
    pub position: Option<Position>,
}

/// Asks for entries that are damaged or lost, from the highest down.
#[derive(Clone, Copy, Debug)]
pub struct Fetch {
    pub case: CaseId,
    pub highest: i32,
    pub count: u32,
}

impl Fetch {
    /// One answer holds this much, or one entry. The asker then asks for the rest.
    pub const BYTES_MAX: usize = 512 << 10;
}

#[derive(Clone, Debug)]
pub enum ToManager {
    Read(Statement),
    Reject(Statement),
    Fault {
        case: CaseId,
        detail: String,
    },
    Acts {
        number: u64,
        acts: Vec<Submission>,
    },
    Fetch(Fetch),
    /// An entry that the manager has asked for.
    Offer(Box<Entry>),
    /// The replica's wall clock, in answer to the manager's.
    Clock(Time),
    /// The fine one, if the manager has asked for it.
    Summary(Summary),
    /// After the differences: this many opening Reads follow.
    OpeningReads(u32),
}

impl ToManager {
    pub fn act_count(&self) -> usize {
        if let Self::Acts { acts, .. } = self { acts.len() } else { 0 }
    }

    /// Signs the acts in it. It is done as they leave, with the link's own key, so that an act which crosses a
    /// rotation is signed again on the next link.
    pub fn sign(&mut self, key: &SecretKey) {
        if let Self::Acts { acts, .. } = self {
            acts.iter_mut().flat_map(|act| &mut act.draft).for_each(|draft| draft.sign(key));
        }
    }
}

#[derive(Clone, Debug)]
pub struct Reseed {
    pub seed: Seed,
    pub position: Position,
    pub provoked_by: Position,
}

/// `Entries` is what stands for entries: a manager names those to read, and a replica gets one that it has checked.
#[derive(Clone, Debug)]
pub enum ToReplica<Entries = Announced> {
    Seed(Seed),
    Announce(Entries),
    /// The standing and the manager's position, or nothing if it has no such case for this actor.
    ReadAnswer {
        case: CaseId,
        verdict: Option<(Standing, Position)>,
    },
    /// The answer to a Read while the manager is taking entries back.
    Paused(CaseId),
    Reseed(Reseed),
    Fetch(Fetch),
    Results {
        number: u64,
        results: Vec<Result<Receipt>>,
    },
    /// It covers all that follows it, up to the next.
    HeadToken(HeadToken),
    /// The time that the manager believes.
    Clock(Time),
    Differences(Differences),
    Progress(LinkProgress),
}

/// How far the manager has got with one link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkProgress {
    /// The entries that the replica may see and has not acknowledged.
    pub lag: u64,
    /// All that it lacked when the link opened has been sent before this.
    pub is_caught_up: bool,
    /// The manager serves nobody for now.
    pub is_paused: bool,
}

/// An entry whose hash recomputes, or the case and the fault of one that does not.
pub type Announced = Result<Box<Received>, (CaseId, Refusal)>;

#[derive(Clone, Debug)]
pub enum Gossip {
    /// Paired with its manifest, or naked.
    Validation(Box<(UncheckedValidation, Option<UncheckedManifest>)>),
    /// One is a singleton, and more are a batch.
    Manifests(Vec<UncheckedManifest>),
    /// Asks again for the validations of a case, which came before its entries.
    Want(CaseId),
    /// Of the validations of the shared cases, from the node that has dialled.
    Summary(Summary),
    Differences(Differences),
}
