//! Asking peers for the entries that are damaged or lost here.

use std::{collections::BTreeMap, time::Duration};

use caseledger_shared::{
    chain::{CaseId, Now},
    messages::Fetch,
    refusal::Result,
    timing::FETCH_WAIT,
};

use crate::store::CaseStore;

/// The cases that lack entries are looked at in turn, this many a tick. That keeps a tick short, and asks for 20,000
/// cases in four seconds.
pub const FETCHES_PER_TICK: usize = 256;

#[derive(Default)]
pub struct RepairRequests {
    /// The highest index that each case was last asked for, and when.
    asked: BTreeMap<CaseId, (i32, Duration)>,
    /// The last case that was looked at in this round.
    cursor: Option<CaseId>,
}

impl RepairRequests {
    /// What to ask peers for now.
    pub fn due(&mut self, store: &mut CaseStore, now: Now) -> Result<Vec<Fetch>> {
        let cases: Vec<_> = store.cases_to_repair_after(self.cursor).take(FETCHES_PER_TICK).collect();
        self.cursor = cases.get(FETCHES_PER_TICK - 1).copied();
        if self.cursor.is_none() {
            self.asked.retain(|case, _| store.needs_repair(*case));
        }
        let mut due = Vec::new();
        for case in cases {
            let before = self.asked.get(&case).copied();
            if let Some((first, highest)) = store.case(case)?.and_then(|case| case.highest_missing())
                && before.is_none_or(|(index, at)| index != highest || now.uptime >= at + FETCH_WAIT)
            {
                self.asked.insert(case, (highest, now.uptime));
                due.push(Fetch { case, highest, count: highest.abs_diff(first) + 1 });
            }
        }
        Ok(due)
    }
}
