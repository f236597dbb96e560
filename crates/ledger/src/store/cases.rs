//! Finding a case: in memory, or else in the index.

use std::sync::Arc;

use caseledger_shared::{
    case::not_found,
    chain::{ActorId, CaseId, Position, Seed},
    refusal,
    refusal::Result,
};
use caseledger_store::{Index, LogOffset};
use uuid::Uuid;

use super::{
    CaseStore,
    case::{Case, Head},
    checkpoint::CASE_RECORDS,
    error::disk_failure,
    index_key::{self, decode},
    record::Record,
    work,
};

/// The case as the index has it, and the work that it took to read.
fn read_case(index: &dyn Index, id: CaseId) -> Result<Option<(Case, u64)>> {
    let Some(head) = index.get(&index_key::head(id)).map_err(disk_failure)? else { return Ok(None) };
    let state = index.get(&index_key::state(id)).map_err(disk_failure)?.unwrap_or_default();
    Ok(Some((Case::new(decode(&state)?, decode(&head)?), work::reading(head.len()) + work::reading(state.len()))))
}

/// Cases that are about to be needed, and are not in memory. They can be read with no lock held.
pub struct ColdCases {
    index: Arc<dyn Index>,
    index_version: Arc<()>,
    ids: Vec<CaseId>,
    read: Vec<(CaseId, Case)>,
}

impl ColdCases {
    /// Reads the next few, for [`CaseStore::take_in`]. Returns whether more are left. A failure is left to the step
    /// that needs the case.
    pub fn read_some(&mut self) -> bool {
        let mut work = 0;
        while work < work::SLICE
            && let Some(id) = self.ids.pop()
        {
            let read = read_case(&*self.index, id).ok().flatten();
            work += read.as_ref().map_or(work::LOOK_UP, |(_, work)| *work);
            self.read.extend(read.map(|(case, _)| (id, case)));
        }
        !self.ids.is_empty()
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
        if let Some(case) = self.cases.get(id) {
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
        if !self.cases.contains(id) {
            self.count_work(work::LOOK_UP);
            let Some((case, work)) = read_case(&*self.index, id)? else { return Ok(None) };
            self.count_work(work);
            self.keep(id, case);
        }
        let case = self.cases.applied(id)?;
        case.is_used = true;
        Ok(Some(case))
    }

    fn keep(&mut self, id: CaseId, case: Case) {
        // Damage that a read has found is in no record, and so in no index row.
        self.to_repair.extend((!case.missing.is_empty()).then_some(id));
        let case = Case { only_for: self.withheld.get(&id).cloned(), ..case };
        self.cases.insert(id, case, self.tuning.case_cache_bytes);
    }

    /// Those of these cases that are not in memory, if there are any.
    pub fn cold_cases(&self, ids: impl Iterator<Item = CaseId>) -> Option<ColdCases> {
        let mut ids: Vec<_> = ids.filter(|id| !self.cases.contains(*id)).collect();
        ids.sort_unstable();
        ids.dedup();
        (!ids.is_empty()).then(|| ColdCases {
            index: self.index.clone(),
            index_version: self.cases.index_version.clone(),
            ids,
            read: Vec::new(),
        })
    }

    /// Keeps the cases that have been read, unless they may have changed since.
    pub fn take_in(&mut self, cold: &mut ColdCases) {
        if !Arc::ptr_eq(&cold.index_version, &self.cases.index_version) {
            return cold.ids.clear();
        }
        for (id, case) in cold.read.drain(..) {
            if !self.cases.contains(id) {
                self.keep(id, case);
            }
        }
    }

    /// Every case here, in order of id. It takes time in proportion, so it is for a node that does not serve yet.
    pub fn case_ids(&self) -> Result<Vec<CaseId>> {
        let heads = self.index.scan(&[index_key::HEAD], &[index_key::HEAD + 1], usize::MAX).map_err(disk_failure)?;
        let indexed = heads.iter().filter_map(|(key, _)| Uuid::from_slice(&key[1..]).ok().map(CaseId));
        let mut ids: Vec<_> = indexed.chain(self.cases.ids()).collect();
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// A case's tail, without loading its state.
    pub fn tail(&mut self, id: CaseId) -> Result<Option<Position>> {
        if let Some(case) = self.cases.get(id) {
            return Ok(Some(case.tail));
        }
        self.count_work(work::LOOK_UP);
        let head = self.index.get(&index_key::head(id)).map_err(disk_failure)?;
        head.map(|head| decode(&head).map(|head: Head| head.tail)).transpose()
    }

    /// Starts a case that is not here yet.
    pub fn seed(&mut self, seed: Seed) {
        let location = self.log.append(|out| Record::Seed(seed.clone()).encode(out));
        self.index_seed(seed, location.at);
    }

    pub(super) fn index_seed(&mut self, seed: Seed, at: LogOffset) {
        let id = seed.case;
        self.cases.insert(id, Case::seeded(seed), self.tuning.case_cache_bytes);
        self.note_change(id, at, true);
    }

    /// Records that the record at `at` has changed a loaded case.
    pub(super) fn note_change(&mut self, id: CaseId, at: LogOffset, changes_state: bool) {
        let batch_start = LogOffset(self.log.end().0 - self.log.pending_bytes() as u64);
        let Some(case) = self.cases.get(id) else { return };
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

    /// What [`CaseStore::take_moved`] would return.
    pub fn moved(&self) -> &[CaseId] {
        &self.moved
    }

    /// The cases that have changed since the last call.
    pub fn take_moved(&mut self) -> Vec<CaseId> {
        for id in &self.moved {
            self.cases.get(*id).into_iter().for_each(|case| case.has_moved = false);
        }
        std::mem::take(&mut self.moved)
    }
}
