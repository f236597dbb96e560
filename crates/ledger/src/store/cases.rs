//! Cases in memory: loaded on demand, and dropped again once the index holds them.

use std::collections::hash_map;

use caseledger_shared::{
    case::not_found,
    chain::{ActorId, CaseId, Position, Seed},
    refusal,
    refusal::Result,
};
use caseledger_store::LogOffset;
use foldhash::HashMap;
use uuid::Uuid;

use super::{
    CaseStore,
    case::Case,
    checkpoint::CASE_RECORDS,
    error::disk_failure,
    index_key::{self, decode, encode},
    record::Record,
};

/// How many locations one row of the index holds.
const RUN_ENTRIES_MAX: usize = 512;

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
            add(index_key::head(*id), encode(&case.head()));
            if case.state_changed.is_some() {
                add(index_key::state(*id), encode(&case.state));
            }
            for (first, run) in
                (case.first_recent()..).step_by(RUN_ENTRIES_MAX).zip(case.recent.chunks(RUN_ENTRIES_MAX))
            {
                let run: Vec<_> = run.iter().map(|(location, _)| location).collect();
                add(index_key::locations(*id, case.generation, first as i32), encode(&run));
            }
        }
    }

    pub fn indexed_up_to(&mut self, covered: LogOffset, budget_bytes: usize) {
        for case in self.loaded.values_mut().filter(|case| case.changed.is_some()) {
            // A rewind or a repair after the checkpoint began has changed locations from what the index now holds.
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

impl CaseStore {
    pub fn case(&mut self, id: CaseId) -> Result<Option<&Case>> {
        Ok(self.load(id)?.map(|case| &*case))
    }

    /// The case and the last entry of it that `actor` may see. It is the same refusal whether there is no such case
    /// or the actor may not know of it.
    pub(crate) fn visible(&mut self, id: CaseId, actor: &ActorId) -> Result<(&Case, Position)> {
        let case = self
            .case(id)?
            .filter(|case| case.state.cut_off(actor, case.tail).is_some())
            .ok_or_else(|| not_found(id))?;
        let not_shown = || match case.incomplete {
            Some(_) => {
                refusal!(Recovering, "entries of {id} are damaged or lost here, and are being taken back from peers")
            }
            None => refusal!(Recovering, "the manager serves {id} to nobody until its operator has looked into it"),
        };
        Ok((case, case.cut_off(actor).ok_or_else(not_shown)?))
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

    fn load(&mut self, id: CaseId) -> Result<Option<&mut Case>> {
        let cache = &mut self.cases;
        if cache.added_bytes > self.tuning.case_cache_bytes / 2 {
            cache.shrink(self.tuning.case_cache_bytes);
        }
        let case = match cache.loaded.entry(id) {
            hash_map::Entry::Occupied(loaded) => loaded.into_mut(),
            hash_map::Entry::Vacant(place) => {
                let Some(head) = self.index.get(&index_key::head(id)).map_err(disk_failure)? else { return Ok(None) };
                let state = decode(&self.index.get(&index_key::state(id)).map_err(disk_failure)?.unwrap_or_default())?;
                let case = Case { only_for: self.withheld.get(&id).cloned(), ..Case::new(state, decode(&head)?) };
                cache.added_bytes += case.estimated_bytes();
                // Damage that a read has found is in no record, and so in no index row.
                self.to_repair.extend((!case.missing.is_empty()).then_some(id));
                place.insert(Box::new(case))
            }
        };
        cache.clock += 1;
        case.used = cache.clock;
        Ok(Some(case))
    }

    /// Every case here, in order of id.
    pub fn case_ids(&self) -> Result<Vec<CaseId>> {
        let heads = self.index.scan(&[index_key::HEAD], &[index_key::HEAD + 1], usize::MAX).map_err(disk_failure)?;
        let indexed = heads.iter().filter_map(|(key, _)| Uuid::from_slice(&key[1..]).ok().map(CaseId));
        let mut ids: Vec<_> = indexed.chain(self.cases.loaded.keys().copied()).collect();
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// Starts a case that is not here yet.
    pub fn seed(&mut self, seed: Seed) {
        let location = self.log.append(|out| Record::Seed(seed.clone()).encode(out));
        self.index_seed(seed, location.at);
    }

    pub(super) fn index_seed(&mut self, seed: Seed, at: LogOffset) {
        let id = seed.case;
        self.cases.loaded.insert(id, Box::new(Case::seeded(seed)));
        self.note_change(id, at, true);
    }

    /// Records that the record at `at` has changed a loaded case.
    pub(super) fn note_change(&mut self, id: CaseId, at: LogOffset, changes_state: bool) {
        let batch_start = LogOffset(self.log.end().0 - self.log.pending_bytes() as u64);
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

    /// The cases that have changed since the last call.
    pub fn take_moved(&mut self) -> Vec<CaseId> {
        for id in &self.moved {
            self.cases.loaded.entry(*id).and_modify(|case| case.has_moved = false);
        }
        std::mem::take(&mut self.moved)
    }
}
