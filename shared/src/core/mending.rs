//! What both services do about a log that is not whole.

use std::{collections::BTreeMap, time::Duration};

use super::Base;
use crate::{
    chain::{CaseId, Now},
    protocol::Fetch,
    refusal::Result,
    store::Mark,
};

/// A peer that has not answered is asked again after this long.
const FETCH_WAIT: Duration = Duration::from_secs(1);
const FETCHES_PER_TICK: usize = 32;

/// The fact that says where the log was last written, which no copy of it shares.
pub const HOME: &str = "home";

/// The fact that says that a node has dealt with the damage at `from`.
pub fn damage_name(from: Mark) -> String {
    format!("damage/{:016x}", from.0)
}

#[derive(Default)]
pub(super) struct Mending {
    /// The highest index that each case was last asked for, and when.
    asked: BTreeMap<CaseId, (i32, Duration)>,
    /// Why the log may lack what this node once wrote.
    doubt: Option<&'static str>,
    torn: Vec<u8>,
}

impl Base {
    /// Names what opening the log found.
    pub(super) fn examine_log(&mut self, home: &str) -> Result<()> {
        let findings = self.store.take_findings();
        self.mending.torn = findings.torn;
        for (from, to) in findings.damage {
            let name = damage_name(from);
            if self.store.get::<u64>(&name)?.is_none() {
                tracing::error!("the log is damaged or lost from {from} to {to}");
                self.store.put(name, &to.0);
                self.mending.doubt = Some("part of its log is damaged or lost");
            }
        }
        for id in self.store.cases_to_mend().collect::<Vec<_>>() {
            if let Some((first, last)) = self.store.case(id)?.and_then(|case| case.highest_missing()) {
                tracing::error!("entries {first} to {last} of {id} are missing; a peer is asked for a copy");
            }
        }
        let before = self.store.get::<String>(HOME)?;
        if before.as_deref() != Some(home) {
            self.mending.doubt =
                self.mending.doubt.or(before.map(|_| "its log is a copy, not the one that it last wrote"));
            self.store.put(HOME.into(), &home);
        }
        Ok(())
    }

    pub fn doubt(&self) -> Option<&'static str> {
        self.mending.doubt
    }

    /// The bytes of a last batch that was cut off as torn.
    pub fn take_torn(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.mending.torn)
    }

    /// What to ask peers for now.
    pub fn fetches_due(&mut self, now: Now) -> Result<Vec<Fetch>> {
        let (mut due, mut asked) = (Vec::new(), BTreeMap::new());
        for case in self.store.cases_to_mend().collect::<Vec<_>>() {
            let before = self.mending.asked.get(&case).copied();
            asked.extend(before.map(|before| (case, before)));
            if due.len() < FETCHES_PER_TICK
                && let Some((first, highest)) = self.store.case(case)?.and_then(|case| case.highest_missing())
                && before.is_none_or(|(index, at)| index != highest || now.uptime >= at + FETCH_WAIT)
            {
                asked.insert(case, (highest, now.uptime));
                due.push(Fetch { case, highest, count: highest.abs_diff(first) + 1 });
            }
        }
        self.mending.asked = asked;
        Ok(due)
    }
}
