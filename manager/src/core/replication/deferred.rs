//! The positions that a link has stated while the manager could not answer. They are answered once it can, so that
//! neither an opening gate nor a case that comes back costs a replica its link.

use std::collections::{BTreeMap, BTreeSet};

use caseledger_shared::{
    chain::{CaseId, Position},
    messages::Statement,
};

#[derive(Default)]
pub struct Deferred {
    /// The last in each case.
    positions: BTreeMap<CaseId, Option<Position>>,
    /// Those that may have an answer by now.
    due: BTreeSet<CaseId>,
}

impl Deferred {
    pub fn keep(&mut self, statement: Statement) {
        self.positions.insert(statement.case, statement.position);
    }

    pub fn forget(&mut self, case: CaseId) {
        self.positions.remove(&case);
        self.due.remove(&case);
    }

    pub fn contains(&self, case: CaseId) -> bool {
        self.positions.contains_key(&case)
    }

    /// Returns whether the case has a statement to answer.
    pub fn resume(&mut self, case: CaseId) -> bool {
        self.contains(case) && self.due.insert(case)
    }

    pub fn resume_all(&mut self) {
        self.due = self.positions.keys().copied().collect();
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn next_due(&mut self) -> Option<Statement> {
        let case = self.due.pop_first()?;
        Some(Statement { case, position: *self.positions.get(&case)? })
    }
}
