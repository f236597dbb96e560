//! Which cases to look at next for a signature, and for a quorum.
//!
//! Every signature is verified by each of the case's nodes, and answered by each validator. So a case that keeps moving
//! is signed now and then, and not at every entry. What is signed, and whether it may be, is for the core to say.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use caseledger_shared::{
    chain::CaseId,
    timing::{SIGN_WHEN_BUSY_FOR, SIGN_WHEN_QUIET_FOR, SIGNING_RETRY},
};

/// A case that may need a signature.
#[derive(Default)]
struct Due {
    /// Zero for one that is to be looked at without waiting for it to go quiet.
    since: Duration,
    last_moved: Duration,
}

#[derive(Default)]
pub struct SigningScheduler {
    due: BTreeMap<CaseId, Due>,
    /// After a start or a rotation, every case is looked at, since one may stay quiet for weeks.
    sweep: Vec<CaseId>,
    /// The cases that may not be signed yet, and when to look at them again.
    put_off: BTreeSet<CaseId>,
    retry_at: Duration,
    /// The cases that have had a new validation.
    untallied: BTreeSet<CaseId>,
}

impl SigningScheduler {
    /// How many cases a node that has little else to do looks at in one tick.
    pub const CASES_PER_TICK: usize = 100;

    pub fn look_at(&mut self, case: CaseId) {
        self.due.entry(case).or_default();
    }

    /// Like [`SigningScheduler::look_at`], but only once the case has gone quiet or has waited long enough.
    pub fn note_moved(&mut self, case: CaseId, now: Duration) {
        self.due.entry(case).or_insert(Due { since: now, last_moved: now }).last_moved = now;
    }

    /// Has the case looked at again shortly.
    pub fn put_off(&mut self, case: CaseId) {
        self.put_off.insert(case);
    }

    pub(crate) fn look_at_all(&mut self, cases: Vec<CaseId>) {
        self.sweep = cases;
    }

    pub(crate) fn note_untallied(&mut self, case: CaseId) {
        self.untallied.insert(case);
    }

    pub(crate) fn take_untallied(&mut self) -> BTreeSet<CaseId> {
        std::mem::take(&mut self.untallied)
    }

    /// Up to `budget` cases: the quiet ones first, and then those that have waited longest.
    pub(crate) fn take_due(&mut self, budget: usize, now: Duration) -> Vec<CaseId> {
        if self.sweep.is_empty() && now >= self.retry_at {
            self.retry_at = now + SIGNING_RETRY;
            self.sweep.extend(std::mem::take(&mut self.put_off));
        }
        while self.due.len() < budget
            && let Some(case) = self.sweep.pop()
        {
            self.look_at(case);
        }
        let rank = |(case, due): (&CaseId, &Due)| {
            let is_busy = due.since != Duration::ZERO && now < due.last_moved + SIGN_WHEN_QUIET_FOR;
            (!is_busy || now >= due.since + SIGN_WHEN_BUSY_FOR).then_some((is_busy, due.since, *case))
        };
        let mut ready: Vec<_> = self.due.iter().filter_map(rank).collect();
        if ready.len() > budget {
            ready.select_nth_unstable(budget);
        }
        ready.into_iter().take(budget).filter_map(|(.., case)| self.due.remove(&case).map(|_| case)).collect()
    }
}
