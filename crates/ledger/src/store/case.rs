//! One case in memory: its state, its tail, and where its latest entries lie.

use std::{collections::BTreeMap, sync::Arc};

use caseledger_shared::{
    case::CaseState,
    chain::{ActorId, CaseId, Hash, Position, Seed, Time},
};
use caseledger_store::{Location, LogOffset};
use serde::{Deserialize, Serialize};

use super::index_key::{self, encode};

/// How many locations one row of the index holds.
const RUN_ENTRIES_MAX: usize = 512;

/// What a core knows of a case. It is for the core's own decisions: a caller is shown a [`crate::CaseView`].
pub struct Case {
    /// A checkpoint shares it, and encodes it with no lock held.
    pub state: Arc<CaseState>,
    pub tail: Position,
    /// Of the last entry, or the seed's time.
    pub received_at: Time,
    /// Rises whenever entries are set aside, so that a reader can tell that the history under it was replaced.
    pub generation: u32,
    /// Set while the state stops short of the tail, because entries in between are missing.
    pub incomplete: Option<Incomplete>,
    /// Set while this actor alone may see the case.
    pub(super) only_for: Option<ActorId>,
    /// Each run of entries that cannot be read: its last index, then its first.
    pub(super) missing: BTreeMap<i32, i32>,
    /// Where the copies of damaged entries lie.
    pub(super) repaired: BTreeMap<i32, Location>,
    /// The last entries, which the index does not hold yet, and their hashes where known.
    pub(super) recent: Vec<(Location, Option<Hash>)>,
    /// An earlier position that was found to be held. A busy sender repeats its stamp.
    pub(super) confirmed: Option<Position>,
    /// The last record of the case, and the last that changed its state, if the index lacks them.
    pub(super) changed: Option<LogOffset>,
    pub(super) state_changed: Option<LogOffset>,
    pub(super) has_moved: bool,
    /// Since the cache last looked at it.
    pub(super) is_used: bool,
}

/// Where an incomplete case's state stops.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Incomplete {
    pub applied: Position,
    /// No signature of the manager's vouches for the later entries, so every proof in them is to be checked.
    pub is_unvouched: bool,
}

/// What the index holds of a case besides its state.
#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    pub tail: Position,
    received_at: Time,
    generation: u32,
    incomplete: Option<Incomplete>,
    missing: BTreeMap<i32, i32>,
    repaired: BTreeMap<i32, Location>,
}

/// What the index lacks of a case.
pub(super) struct Unindexed {
    id: CaseId,
    head: Head,
    state: Option<Arc<CaseState>>,
    /// Of the entries up to the tail.
    recent: Vec<Location>,
}

impl Unindexed {
    pub fn rows(&self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        let Self { id, head, state, recent } = self;
        let firsts = (i64::from(head.tail.index) + 1 - recent.len() as i64..).step_by(RUN_ENTRIES_MAX);
        let runs = firsts.zip(recent.chunks(RUN_ENTRIES_MAX));
        let runs = runs.map(|(first, run)| (index_key::locations(*id, head.generation, first as i32), encode(&run)));
        let state = state.iter().map(|state| (index_key::state(*id), encode(state)));
        runs.chain(state).chain([(index_key::head(*id), encode(head))])
    }
}

impl Case {
    pub(super) fn new(state: CaseState, head: Head) -> Self {
        Self {
            state: Arc::new(state),
            tail: head.tail,
            received_at: head.received_at,
            generation: head.generation,
            incomplete: head.incomplete,
            only_for: None,
            missing: head.missing,
            repaired: head.repaired,
            recent: Vec::new(),
            confirmed: None,
            changed: None,
            state_changed: None,
            has_moved: false,
            is_used: true,
        }
    }

    /// A case with no entry yet.
    pub(super) fn seeded(seed: Seed) -> Self {
        let head = Head {
            tail: seed.genesis(),
            received_at: seed.published,
            generation: 0,
            incomplete: None,
            missing: BTreeMap::new(),
            repaired: BTreeMap::new(),
        };
        Self::new(CaseState::new(seed), head)
    }

    pub(super) fn unindexed(&self, id: CaseId) -> Unindexed {
        Unindexed {
            id,
            head: self.head(),
            state: self.state_changed.map(|_| self.state.clone()),
            recent: self.recent.iter().map(|(location, _)| *location).collect(),
        }
    }

    fn head(&self) -> Head {
        let Self { tail, received_at, generation, incomplete, .. } = *self;
        Head {
            tail,
            received_at,
            generation,
            incomplete,
            missing: self.missing.clone(),
            repaired: self.repaired.clone(),
        }
    }

    /// The last entry that `actor` may see.
    pub fn cut_off(&self, actor: &ActorId) -> Option<Position> {
        self.state.cut_off(actor, self.tail).filter(|_| self.is_shown_to(actor))
    }

    /// False while the case is incomplete, or is withheld from `actor`. Not even an invitation is shown then.
    pub fn is_shown_to(&self, actor: &ActorId) -> bool {
        self.incomplete.is_none() && self.only_for.as_ref().is_none_or(|only| only == actor)
    }

    /// The highest run of missing entries: its first index and its last.
    pub fn highest_missing(&self) -> Option<(i32, i32)> {
        self.missing.last_key_value().map(|(last, first)| (*first, *last))
    }

    /// The last index up to which the entries after `after` can be read, as far as is known.
    pub fn readable_after(&self, after: i32) -> i32 {
        self.missing.range(after.saturating_add(1)..).next().map_or(i32::MAX, |(_, first)| first - 1)
    }

    /// The index of the first entry in `recent`.
    pub(super) fn first_recent(&self) -> i64 {
        i64::from(self.tail.index) + 1 - self.recent.len() as i64
    }

    pub(super) fn estimated_bytes(&self) -> usize {
        1536 + 768 * self.state.participants.len() + 128 * self.state.milestones.len()
    }
}
