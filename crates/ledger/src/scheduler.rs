//! Which cases to look at next for a signature, and for a quorum.
//!
//! Every signature is verified by each of the case's nodes, and answered by each validator. So a case that keeps moving
//! is signed now and then, and not at every entry. What is signed, and whether it may be, is for the core to say.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use caseledger_shared::{
    chain::{ActorId, CaseId},
    refusal::Result,
    timing::{SIGN_WHEN_BUSY_FOR, SIGN_WHEN_QUIET_FOR, SIGNING_RETRY},
};

use crate::store::{CaseStore, CaseWalk};

/// When a case that may need a signature is looked at: at the first of these.
#[derive(Clone, Copy, Default)]
struct Due {
    /// Zero for one that is to be looked at without waiting for it to go quiet.
    when_quiet: Duration,
    at_the_latest: Duration,
}

#[derive(Default)]
pub struct SigningScheduler {
    due: BTreeMap<CaseId, Due>,
    by_quiet: BTreeSet<(Duration, CaseId)>,
    by_latest: BTreeSet<(Duration, CaseId)>,
    /// After a start or a rotation, every case is looked at, since one may stay quiet for weeks.
    sweep: Option<CaseWalk>,
    /// The cases that may not be signed yet, and when to look at them again.
    put_off: BTreeSet<CaseId>,
    retrying: BTreeSet<CaseId>,
    retry_at: Duration,
    /// How many more may be looked at before the next tick.
    allowance: usize,
    /// The cases that have had a new validation.
    untallied: BTreeSet<CaseId>,
}

impl SigningScheduler {
    /// How many cases a node that has little else to do looks at in one tick.
    pub const CASES_PER_TICK: usize = 100;

    /// Lets this many cases be looked at until the next tick.
    pub fn allow(&mut self, cases: usize) {
        self.allowance = cases;
    }

    pub fn is_idle(&self) -> bool {
        self.due.is_empty()
            && self.sweep.is_none()
            && [&self.put_off, &self.retrying, &self.untallied].iter().all(|cases| cases.is_empty())
    }

    pub fn look_at(&mut self, case: CaseId) {
        if !self.due.contains_key(&case) {
            self.insert(case, Due::default());
        }
    }

    /// Like [`SigningScheduler::look_at`], but only once the case has gone quiet or has waited long enough.
    pub fn note_moved(&mut self, case: CaseId, now: Duration) {
        let fresh = Due { when_quiet: now + SIGN_WHEN_QUIET_FOR, at_the_latest: now + SIGN_WHEN_BUSY_FOR };
        let due = match self.remove(case) {
            Some(due) if due.when_quiet.is_zero() => due,
            Some(due) => Due { when_quiet: fresh.when_quiet, ..due },
            None => fresh,
        };
        self.insert(case, due);
    }

    fn insert(&mut self, case: CaseId, due: Due) {
        self.due.insert(case, due);
        self.by_quiet.insert((due.when_quiet, case));
        self.by_latest.insert((due.at_the_latest, case));
    }

    fn remove(&mut self, case: CaseId) -> Option<Due> {
        let due = self.due.remove(&case)?;
        self.by_quiet.remove(&(due.when_quiet, case));
        self.by_latest.remove(&(due.at_the_latest, case));
        Some(due)
    }

    /// Has the case looked at again shortly.
    pub fn put_off(&mut self, case: CaseId) {
        self.put_off.insert(case);
    }

    /// A node's own actor has a seat in each of its cases.
    pub(crate) fn look_at_all(&mut self, own: &ActorId) {
        self.sweep = Some(CaseWalk::of(own.clone()));
    }

    pub(crate) fn note_untallied(&mut self, case: CaseId) {
        self.untallied.insert(case);
    }

    pub(crate) fn next_untallied(&mut self) -> Option<CaseId> {
        self.untallied.pop_first()
    }

    /// The quiet cases come first, then those that have waited longest, and then the rest.
    pub(crate) fn next_due(&mut self, store: &CaseStore, now: Duration) -> Result<Option<CaseId>> {
        let Some(allowance) = self.allowance.checked_sub(1) else { return Ok(None) };
        if self.retrying.is_empty() && now >= self.retry_at {
            (self.retrying, self.retry_at) = (std::mem::take(&mut self.put_off), now + SIGNING_RETRY);
        }
        let ready =
            [&self.by_quiet, &self.by_latest].into_iter().filter_map(BTreeSet::first).find(|(at, _)| *at <= now);
        let next = match (ready.copied(), &mut self.sweep) {
            (Some((_, case)), _) => self.remove(case).map(|_| case),
            (None, Some(sweep)) => {
                sweep.next(store)?.or_else(|| self.sweep.take().and_then(|_| self.retrying.pop_first()))
            }
            (None, None) => self.retrying.pop_first(),
        };
        if next.is_some() {
            self.allowance = allowance;
        }
        Ok(next)
    }
}
