//! Entries with no cut-off, for the two readers that are no callers: a check of the data folder, and a replica that
//! gives its manager back what the manager once sent.

use caseledger_shared::{
    chain::{CaseId, Entry},
    messages::Fetch,
    refusal::Result,
};

use super::{CaseStore, error::unless_damaged, read_plan::ReadPlan};

/// A read never gets one: [`crate::Reader`] has no way to it.
pub struct Unfiltered<'a>(&'a mut CaseStore);

impl CaseStore {
    pub fn unfiltered(&mut self) -> Unfiltered<'_> {
        Unfiltered(self)
    }
}

impl Unfiltered<'_> {
    pub fn entry(self, case: CaseId, index: i32) -> Result<Entry> {
        self.0.entry(case, index)
    }

    /// Where all the case's entries lie.
    pub fn plan_all(self, case: CaseId) -> Result<Vec<ReadPlan>> {
        self.0.plan_pages(case, -1, i32::MAX)
    }

    /// The first of the entries that were asked for, from the highest down. It stops at one that is damaged.
    pub fn fetch(self, fetch: Fetch) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for plan in self.0.plan_downwards(fetch)? {
            let Some(entry) = unless_damaged(self.0.entry(fetch.case, plan.through()))? else { break };
            entries.push(entry);
        }
        Ok(entries)
    }
}
