//! The cases that are in memory. Each load drops a few that have not been used lately, and that the index holds.

use std::{collections::VecDeque, sync::Arc};

use caseledger_shared::{case::not_found, chain::CaseId, refusal::Result};
use caseledger_store::LogOffset;
use foldhash::HashMap;

use super::case::{Case, Unindexed};

/// How many cases one load looks at. It is more than one, so that the cache also shrinks.
const LOOKS_PER_LOAD: usize = 8;

#[derive(Default)]
pub(super) struct Cache {
    loaded: HashMap<CaseId, Box<Case>>,
    /// Each loaded case, with what it counts for, in the order in which they are looked at.
    turns: VecDeque<(CaseId, usize)>,
    bytes: usize,
    /// Is replaced whenever cases that have changed become free to go. What was read before that may be stale.
    pub index_version: Arc<()>,
}

impl Cache {
    pub fn get(&mut self, id: CaseId) -> Option<&mut Case> {
        self.loaded.get_mut(&id).map(|case| &mut **case)
    }

    pub fn contains(&self, id: CaseId) -> bool {
        self.loaded.contains_key(&id)
    }

    pub fn ids(&self) -> impl Iterator<Item = CaseId> {
        self.loaded.keys().copied()
    }

    /// A case that was just loaded and changed.
    pub fn applied(&mut self, id: CaseId) -> Result<&mut Case> {
        self.get(id).ok_or_else(|| not_found(id))
    }

    pub fn insert(&mut self, id: CaseId, case: Case, budget_bytes: usize) {
        self.shrink(budget_bytes);
        let bytes = case.estimated_bytes();
        if self.loaded.insert(id, Box::new(case)).is_none() {
            self.turns.push_back((id, bytes));
            self.bytes += bytes;
        }
    }

    fn shrink(&mut self, budget_bytes: usize) {
        for _ in 0..LOOKS_PER_LOAD {
            let Some((id, counted)) = self.turns.pop_front_if(|_| self.bytes > budget_bytes) else { return };
            self.bytes -= counted;
            let Some(case) = self.get(id) else { continue };
            if std::mem::take(&mut case.is_used) || case.changed.is_some() || !case.missing.is_empty() {
                let bytes = case.estimated_bytes();
                self.turns.push_back((id, bytes));
                self.bytes += bytes;
            } else {
                self.loaded.remove(&id);
            }
        }
    }

    pub fn unindexed(&self) -> Vec<Unindexed> {
        self.loaded.iter().filter(|(_, case)| case.changed.is_some()).map(|(id, case)| case.unindexed(*id)).collect()
    }

    pub fn indexed_up_to(&mut self, covered: LogOffset) {
        for case in self.loaded.values_mut().filter(|case| case.changed.is_some()) {
            // A rewind or a repair after the checkpoint began has changed locations from what the index now holds.
            if case.state_changed.is_none_or(|at| at < covered) && case.incomplete.is_none() {
                let indexed = case.recent.partition_point(|(location, _)| location.at < covered);
                case.recent = case.recent.split_off(indexed);
            }
            case.changed.take_if(|at| *at < covered && case.incomplete.is_none());
            case.state_changed.take_if(|at| *at < covered);
        }
        self.index_version = Arc::default();
    }
}
