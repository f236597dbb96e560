//! When a node signs: the manager its tails, and a replica what the manager has signed.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Base, Service};
use crate::{
    case::not_found,
    chain::{CaseId, Now, Position},
    refusal::Result,
    trust::Validation,
};

/// Every signature is verified by each of the case's nodes, and answered by each validator. So under load the manager
/// signs few cases a tick, the quiet ones first, which keeps validations under a tenth of the CPU.
const SIGNATURES_PER_TICK: usize = 100;
const SIGNATURES_PER_LOADED_TICK: usize = 6;
const LOADED_TICK_ENTRIES: u64 = 200;
/// A case that has not moved for this long is quiet. One that keeps moving is signed after the second wait.
const QUIET_AFTER: Duration = Duration::from_millis(50);
const BUSY_WAIT: Duration = Duration::from_millis(400);

const PUT_OFF_FOR: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Notary {
    /// The cases that may not be signed yet, and when to look at them again.
    put_off: BTreeSet<CaseId>,
    retry_at: Duration,
    /// The cases that may need a signature: since when, and when they last moved.
    due: BTreeMap<CaseId, (Duration, Duration)>,
    /// After a start or a rotation, every case is looked at, since one may stay quiet for weeks.
    pub sweep: Vec<CaseId>,
    pub untallied: BTreeSet<CaseId>,
    appended_before: u64,
    has_said_stale: bool,
}

impl Notary {
    pub fn look_at(&mut self, case: CaseId) {
        self.due.entry(case).or_default();
    }

    fn take_due(&mut self, budget: usize, now: Duration) -> Vec<CaseId> {
        while self.due.len() < budget
            && let Some(case) = self.sweep.pop()
        {
            self.look_at(case);
        }
        let turn = |(case, (since, moved)): (&CaseId, &(Duration, Duration))| {
            let is_busy = *since != Duration::ZERO && now < *moved + QUIET_AFTER;
            (!is_busy || now >= *since + BUSY_WAIT).then_some((is_busy, *since, *case))
        };
        let mut ready: Vec<_> = self.due.iter().filter_map(turn).collect();
        if ready.len() > budget {
            ready.select_nth_unstable(budget);
        }
        ready.into_iter().take(budget).filter_map(|(.., case)| self.due.remove(&case).map(|_| case)).collect()
    }
}

/// Holds this node's validation of a chain that it has since left.
pub(super) fn abandoned_name(case: CaseId) -> String {
    format!("abandoned/{case}")
}

impl Base {
    /// Takes note of the cases that have moved.
    pub fn follow_moves(&mut self, now: Now) -> Result<()> {
        for case in self.store.take_moved() {
            self.note_moved(case)?;
            self.review_dispute(case)?;
            if self.service == Service::Manager {
                self.notary.due.entry(case).or_insert((now.uptime, now.uptime)).1 = now.uptime;
            }
        }
        if !self.may_sign() && !std::mem::replace(&mut self.notary.has_said_stale, true) {
            tracing::error!(
                "this node's manifest has been superseded or revoked, so it signs nothing until it has a newer one"
            );
        }
        self.notary.has_said_stale &= !self.may_sign();
        Ok(())
    }

    /// The positions that this node is due to sign now. Its core decides whether it may.
    pub fn due_to_sign(&mut self, now: Now) -> Result<Vec<(CaseId, Position)>> {
        if self.notary.sweep.is_empty() && now.uptime >= self.notary.retry_at {
            self.notary.retry_at = now.uptime + PUT_OFF_FOR;
            self.notary.sweep.extend(std::mem::take(&mut self.notary.put_off));
        }
        let appended =
            self.store.appended() - std::mem::replace(&mut self.notary.appended_before, self.store.appended());
        let is_loaded = self.service == Service::Manager && appended > LOADED_TICK_ENTRIES;
        let budget = if is_loaded { SIGNATURES_PER_LOADED_TICK } else { SIGNATURES_PER_TICK };
        let mut due = Vec::new();
        for case in self.notary.take_due(budget, now.uptime) {
            // A crash may have come between a vote and its tally.
            self.notary.untallied.insert(case);
            self.examine_rival(case)?;
            self.review_dispute(case)?;
            due.extend(self.position_to_sign(case)?.map(|position| (case, position)));
        }
        Ok(due)
    }

    /// Signs a position that [`Base::due_to_sign`] gave, and passes the validation on.
    pub fn sign(&mut self, id: CaseId, position: Position) -> Result<()> {
        let case = self.store.case(id)?.ok_or_else(|| not_found(id))?;
        let vote = self.identity.validate(&case.state.seed, position);
        self.count(&vote, None)
    }

    /// Has [`Base::due_to_sign`] look at the case again shortly.
    pub fn put_off_signing(&mut self, case: CaseId) {
        self.notary.put_off.insert(case);
    }

    /// Moves on the validated position of each case that has had a new validation.
    pub fn tally_votes(&mut self) -> Result<()> {
        std::mem::take(&mut self.notary.untallied).into_iter().try_for_each(|case| self.tally(case))
    }

    /// Whether this node's manifest is still its master's newest.
    pub fn may_sign(&self) -> bool {
        let own = self.identity.manifest();
        self.wallet.of_master(&own.master_key).is_some_and(|retained| retained.sequence == own.sequence)
    }

    fn position_to_sign(&mut self, id: CaseId) -> Result<Option<Position>> {
        let own = self.identity.manifest().clone();
        let Some(case) = self
            .store
            .case(id)?
            .filter(|case| case.incomplete.is_none() && case.state.has_validated_with(&own.master_key, i32::MAX))
        else {
            return Ok(None);
        };
        let tail = case.tail;
        let position = match self.service {
            _ if self.is_doubted(id) => None,
            Service::Manager => Some(tail),
            Service::Replica if !own.validates => None,
            // It never signs a chain other than the one that it has signed before.
            Service::Replica if self.store.get::<Validation>(&abandoned_name(id))?.is_some() => None,
            Service::Replica => self.managers_vote(id)?.map(|vote| vote.ledger_position),
        };
        let held = self.vote(id, &own.master_key)?.map(|held| (held.index(), held.sequence));
        Ok(position.filter(|position| self.may_sign() && held < Some((position.index, own.sequence))))
    }
}
