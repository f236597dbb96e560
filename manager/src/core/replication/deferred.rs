//! The positions that a link has stated while the manager could not answer. They are answered once it can, so that
//! neither an opening gate nor a case that comes back costs a replica its link.

use std::collections::BTreeMap;

use caseledger_shared::{
    chain::{CaseId, Position},
    messages::Statement,
};

/// The last in each case.
#[derive(Default)]
pub struct Deferred {
    waiting: BTreeMap<CaseId, Option<Position>>,
    /// Those that may have an answer by now.
    due: BTreeMap<CaseId, Option<Position>>,
}

impl Deferred {
    pub fn keep(&mut self, statement: Statement) {
        self.due.remove(&statement.case);
        self.waiting.insert(statement.case, statement.position);
    }

    pub fn forget(&mut self, case: CaseId) {
        self.waiting.remove(&case);
        self.due.remove(&case);
    }

    pub fn contains(&self, case: CaseId) -> bool {
        self.waiting.contains_key(&case) || self.due.contains_key(&case)
    }

    /// Returns whether the case has a statement to answer.
    pub fn resume(&mut self, case: CaseId) -> bool {
        self.waiting.remove(&case).map(|position| self.due.insert(case, position)).is_some()
    }

    pub fn resume_all(&mut self) {
        self.due.append(&mut self.waiting);
    }

    pub fn is_due(&self, case: CaseId) -> bool {
        self.due.contains_key(&case)
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn next_due(&mut self) -> Option<Statement> {
        self.due.pop_first().map(|(case, position)| Statement { case, position })
    }
}
