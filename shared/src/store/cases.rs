//! Cases in memory: loaded on demand, and dropped again once the index holds them.

use std::{
    collections::{BTreeMap, hash_map},
    io,
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::{
    Incomplete, Mark, Store,
    checkpoint::{CASE_RECORDS, encode},
    index::key,
    log::Location,
    record::Record,
};
use crate::{
    case::{CaseState, not_found},
    chain::{ActorId, CaseId, Hash, Position, Seed, Time},
    refusal,
    refusal::Result,
};

/// How many locations one row of the index holds.
const RUN_ENTRIES_MAX: usize = 512;

pub struct Case {
    pub state: CaseState,
    pub tail: Position,
    /// Of the last entry, or the seed's time.
    pub received_at: Time,
    /// Rises whenever entries are set aside, so that a reader can tell that the history under it was replaced.
    pub generation: u32,
    /// Set while the state stops short of the tail, because entries in between are missing.
    pub incomplete: Option<Incomplete>,
    /// Set while this actor alone may see the case.
    only_for: Option<ActorId>,
    /// Each run of entries that cannot be read: its last index, then its first.
    pub(super) missing: BTreeMap<i32, i32>,
    /// Where the copies of damaged entries lie.
    pub(super) mended: BTreeMap<i32, Location>,
    /// The last entries, which the index does not hold yet, and their hashes where known.
    pub(super) recent: Vec<(Location, Option<Hash>)>,
    /// An earlier position that was found to be held. A busy sender repeats its stamp.
    pub(super) confirmed: Option<Position>,
    /// The last record of the case, and the last that changed its state, if the index lacks them.
    changed: Option<Mark>,
    pub(super) state_changed: Option<Mark>,
    has_moved: bool,
    used: u64,
}

#[derive(Serialize, Deserialize)]
struct Head {
    tail: Position,
    received_at: Time,
    generation: u32,
    incomplete: Option<Incomplete>,
    missing: BTreeMap<i32, i32>,
    mended: BTreeMap<i32, Location>,
}

impl Case {
    fn new(state: CaseState, Head { tail, received_at, generation, incomplete, missing, mended }: Head) -> Self {
        let (recent, confirmed, changed, state_changed, has_moved, used) = Default::default();
        Self {
            state,
            tail,
            received_at,
            generation,
            incomplete,
            only_for: None,
            missing,
            mended,
            recent,
            confirmed,
            changed,
            state_changed,
            has_moved,
            used,
        }
    }

    /// The last entry that `actor` may see.
    pub fn horizon(&self, actor: &ActorId) -> Option<Position> {
        self.state.horizon(actor, self.tail).filter(|_| self.is_shown_to(actor))
    }

    /// False while the case is incomplete, or is withheld from `actor`. Not even an invitation is shown then.
    pub fn is_shown_to(&self, actor: &ActorId) -> bool {
        self.incomplete.is_none() && self.only_for.as_ref().is_none_or(|only| only == actor)
    }

    /// The index of the first entry in `recent`.
    pub(super) fn first_recent(&self) -> i64 {
        i64::from(self.tail.index) + 1 - self.recent.len() as i64
    }

    fn estimated_bytes(&self) -> usize {
        1536 + 768 * self.state.participants.len() + 128 * self.state.milestones.len()
    }
}

#[derive(Default)]
pub(super) struct Cache {
    loaded: HashMap<CaseId, Box<Case>>,
    clock: u64,
    /// Loaded since cases were last dropped.
    added_bytes: usize,
}

impl Cache {
    /// A case that was just loaded and changed. Loading it again could drop it first, and the change with it.
    pub fn applied(&mut self, id: CaseId) -> Result<&mut Case> {
        self.loaded.get_mut(&id).map(|case| &mut **case).ok_or_else(|| not_found(id))
    }

    pub fn unindexed_rows(&self, add: &mut dyn FnMut(Vec<u8>, Vec<u8>)) {
        for (id, case) in self.loaded.iter().filter(|(_, case)| case.changed.is_some()) {
            let Case { tail, received_at, generation, incomplete, .. } = **case;
            let (missing, mended) = (case.missing.clone(), case.mended.clone());
            add(key::head(*id), encode(&Head { tail, received_at, generation, incomplete, missing, mended }));
            if case.state_changed.is_some() {
                add(key::state(*id), encode(&case.state));
            }
            for (first, run) in
                (case.first_recent()..).step_by(RUN_ENTRIES_MAX).zip(case.recent.chunks(RUN_ENTRIES_MAX))
            {
                let run: Vec<_> = run.iter().map(|(location, _)| location).collect();
                add(key::locations(*id, case.generation, first as i32), encode(&run));
            }
        }
    }

    pub fn indexed_up_to(&mut self, covered: Mark, budget_bytes: usize) {
        for case in self.loaded.values_mut().filter(|case| case.changed.is_some()) {
            // A rewind or a mend after the checkpoint began has changed locations from what the index now holds.
            if case.state_changed.is_none_or(|at| at < covered) && case.incomplete.is_none() {
                let indexed = case.recent.partition_point(|(location, _)| location.at < covered);
                case.recent = case.recent.split_off(indexed);
            }
            case.changed.take_if(|at| *at < covered && case.incomplete.is_none());
            case.state_changed.take_if(|at| *at < covered);
        }
        self.shrink(budget_bytes);
    }

    /// Keeps the most recently used cases that fit the budget, and those that the index lacks.
    fn shrink(&mut self, budget_bytes: usize) {
        let mut uses: Vec<_> = self.loaded.values().map(|case| (case.used, case.estimated_bytes())).collect();
        uses.sort_unstable();
        let mut bytes = 0;
        let newest_dropped = uses.into_iter().rfind(|(_, size)| {
            bytes += size;
            bytes > budget_bytes
        });
        if let Some((used, _)) = newest_dropped {
            self.loaded.retain(|_, case| case.used > used || case.changed.is_some() || !case.missing.is_empty());
        }
        self.added_bytes = 0;
    }
}

pub(super) fn decode<T: DeserializeOwned>(row: &[u8]) -> io::Result<T> {
    postcard::from_bytes(row).map_err(|_| damaged_index())
}

pub(super) fn damaged_index() -> io::Error {
    io::Error::other("the index is damaged; stop the node and delete index/")
}

impl Store {
    pub fn case(&mut self, id: CaseId) -> Result<Option<&Case>> {
        Ok(self.load(id)?.map(|case| &*case))
    }

    /// The case and the last entry of it that `actor` may see. It is the same refusal whether there is no such case
    /// or the actor may not know of it.
    pub fn visible(&mut self, id: CaseId, actor: &ActorId) -> Result<(&Case, Position)> {
        let case = self
            .case(id)?
            .filter(|case| case.state.horizon(actor, case.tail).is_some())
            .ok_or_else(|| not_found(id))?;
        let not_shown = || match case.incomplete {
            Some(_) => {
                refusal!(Recovering, "entries of {id} are damaged or lost here, and are being taken back from peers")
            }
            None => refusal!(Recovering, "the manager serves {id} to nobody until its operator has looked into it"),
        };
        Ok((case, case.horizon(actor).ok_or_else(not_shown)?))
    }

    /// Shows the case to this actor alone, or with none to all its participants again. The log does not record it.
    pub fn show_only_to(&mut self, id: CaseId, actor: Option<ActorId>) {
        if let Some(case) = self.cases.loaded.get_mut(&id) {
            case.only_for.clone_from(&actor);
        }
        match actor {
            Some(actor) => self.withheld.insert(id, actor),
            None => self.withheld.remove(&id),
        };
    }

    pub(super) fn existing(&mut self, id: CaseId) -> Result<&mut Case> {
        self.load(id)?.ok_or_else(|| not_found(id))
    }

    fn load(&mut self, id: CaseId) -> io::Result<Option<&mut Case>> {
        let cache = &mut self.cases;
        if cache.added_bytes > self.tuning.case_cache_bytes / 2 {
            cache.shrink(self.tuning.case_cache_bytes);
        }
        let case = match cache.loaded.entry(id) {
            hash_map::Entry::Occupied(loaded) => loaded.into_mut(),
            hash_map::Entry::Vacant(place) => {
                let Some(head) = self.index.get(&key::head(id))? else { return Ok(None) };
                let state = decode(&self.index.get(&key::state(id))?.unwrap_or_default())?;
                let case = Case { only_for: self.withheld.get(&id).cloned(), ..Case::new(state, decode(&head)?) };
                cache.added_bytes += case.estimated_bytes();
                // Damage that a read has found is in no record, and so in no listing.
                self.to_mend.extend((!case.missing.is_empty()).then_some(id));
                place.insert(Box::new(case))
            }
        };
        cache.clock += 1;
        case.used = cache.clock;
        Ok(Some(case))
    }

    /// Every case here, in order of id.
    pub fn case_ids(&self) -> Result<Vec<CaseId>> {
        let heads = self.index.scan(&[key::HEAD], &[key::HEAD + 1], usize::MAX)?;
        let indexed = heads.iter().filter_map(|(key, _)| Uuid::from_slice(&key[1..]).ok().map(CaseId));
        let mut ids: Vec<_> = indexed.chain(self.cases.loaded.keys().copied()).collect();
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// Starts a case that is not here yet.
    pub fn seed(&mut self, seed: Seed) {
        let location = self.log.append(&Record::Seed(seed.clone()));
        self.index_seed(seed, location.at);
    }

    pub(super) fn index_seed(&mut self, seed: Seed, at: Mark) {
        let (missing, mended) = Default::default();
        let (id, head) = (
            seed.case,
            Head {
                tail: seed.genesis(),
                received_at: seed.published,
                generation: 0,
                incomplete: None,
                missing,
                mended,
            },
        );
        self.cases.loaded.insert(id, Box::new(Case::new(CaseState::new(seed), head)));
        self.note_change(id, at, true);
    }

    /// Records that the record at `at` has changed a loaded case.
    pub(super) fn note_change(&mut self, id: CaseId, at: Mark, changes_state: bool) {
        let batch_start = Mark(self.log.end().0 - self.log.pending_bytes() as u64);
        let Some(case) = self.cases.loaded.get_mut(&id) else { return };
        self.trailing.records += if case.changed.is_none() { CASE_RECORDS } else { 1 };
        if case.changed.replace(at).is_none_or(|before| before < batch_start) {
            self.touched.push(id);
        }
        if changes_state {
            case.state_changed = Some(at);
        }
        if !std::mem::replace(&mut case.has_moved, true) {
            self.moved.push(id);
        }
    }

    pub fn take_moved(&mut self) -> Vec<CaseId> {
        for id in &self.moved {
            self.cases.loaded.entry(*id).and_modify(|case| case.has_moved = false);
        }
        std::mem::take(&mut self.moved)
    }
}
