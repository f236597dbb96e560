//! What both services do about a log that is not whole.

use std::{collections::BTreeMap, time::Duration};

use super::Base;
use crate::{
    chain::{CaseId, Now},
    protocol::Fetch,
    refusal::Result,
};

/// A peer that has not answered is asked again after this long.
const FETCH_WAIT: Duration = Duration::from_secs(1);
/// The cases that lack entries are looked at in turn, this many a tick. That keeps a tick short, and asks for 20,000
/// cases in four seconds.
pub const FETCHES_PER_TICK: usize = 256;

/// The fact that says where a manager's log was last written, which no copy of it shares.
pub const HOME: &str = "home";

#[derive(Default)]
pub(super) struct Mending {
    /// The highest index that each case was last asked for, and when.
    asked: BTreeMap<CaseId, (i32, Duration)>,
    /// The last case that was looked at in this round.
    cursor: Option<CaseId>,
    has_new_damage: bool,
    torn: Vec<u8>,
}

impl Base {
    /// Names what opening the log found.
    pub(super) fn examine_log(&mut self) -> Result<()> {
        let findings = self.store.take_findings();
        self.mending.torn = findings.torn;
        for damage in findings.damage {
            if !self.store.has_dealt_with(&damage)? {
                tracing::error!("the log is damaged or lost from {} to {}", damage.from, damage.to);
                self.store.note_damage_found(&damage);
                self.mending.has_new_damage = true;
            }
        }
        for id in self.store.cases_to_mend().collect::<Vec<_>>() {
            if let Some((first, last)) = self.store.case(id)?.and_then(|case| case.highest_missing()) {
                tracing::error!("entries {first} to {last} of {id} are missing; a peer is asked for a copy");
            }
        }
        Ok(())
    }

    /// Whether opening the log found damage that could have cost anything.
    pub fn has_new_damage(&self) -> bool {
        self.mending.has_new_damage
    }

    /// The bytes of a last batch that was cut off as torn.
    pub fn take_torn(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.mending.torn)
    }

    /// What to ask peers for now.
    pub fn fetches_due(&mut self, now: Now) -> Result<Vec<Fetch>> {
        let cases: Vec<_> = self.store.cases_to_mend_after(self.mending.cursor).take(FETCHES_PER_TICK).collect();
        self.mending.cursor = cases.get(FETCHES_PER_TICK - 1).copied();
        if self.mending.cursor.is_none() {
            self.mending.asked.retain(|case, _| self.store.needs_mending(*case));
        }
        let mut due = Vec::new();
        for case in cases {
            let before = self.mending.asked.get(&case).copied();
            if let Some((first, highest)) = self.store.case(case)?.and_then(|case| case.highest_missing())
                && before.is_none_or(|(index, at)| index != highest || now.uptime >= at + FETCH_WAIT)
            {
                self.mending.asked.insert(case, (highest, now.uptime));
                due.push(Fetch { case, highest, count: highest.abs_diff(first) + 1 });
            }
        }
        Ok(due)
    }
}
