//! Co-signing: making a validation, hearing one, passing it on, and never giving up what the manager has signed.

use caseledger_shared::{
    case::{Access, not_found},
    chain::{ActorId, CaseId, Entry, Now, Position, Seed},
    identity::{UncheckedValidation, Validation},
    refusal::Result,
};

use super::Ledger;
use crate::{
    forks::Forks,
    gossip::{LinkId, Verified},
    schema::Key,
    store::{Case, Change, Slice, work},
    validations::Fit,
};

/// In a case with at most this many validators, a replica logs every validation.
const LOGGED_VALIDATORS_MAX: usize = 8;

/// Whether the case ends with the entry that has cut the actor off.
fn is_cut_off(case: &Case, actor: &ActorId) -> bool {
    case.state.participant(actor).is_some_and(|seat| seat.access == Access::Through(case.tail))
}

impl Ledger {
    /// Takes note of the cases that have moved since the last call, and returns them.
    pub fn follow_moves(&mut self) -> Result<Vec<CaseId>> {
        let moved = self.store.take_moved();
        for case in &moved {
            self.review(*case)?;
            self.log_validations_if_cut_off(*case)?;
            self.gossip.note_moved(&mut self.store, *case)?;
        }
        let stale = "this node's manifest has been superseded or revoked, so it signs nothing until it has a newer one";
        if self.keys.may_sign() {
            self.stale_key.clear();
        } else if self.stale_key.is_new(stale) {
            tracing::error!("{stale}");
        }
        Ok(moved)
    }

    /// Sees whether the case has come into doubt, or out of it.
    fn review(&mut self, case: CaseId) -> Result<()> {
        self.examine_rival(case)?;
        match self.dispute(case)? {
            Some(dispute) if self.disputed.insert(case) => tracing::warn!(%case, "disputed: {dispute}"),
            Some(_) => {}
            None => _ = self.disputed.remove(&case),
        }
        Ok(())
    }

    /// See [`crate::Keys::dispute`].
    pub fn dispute(&mut self, case: CaseId) -> Result<Option<String>> {
        Ok(self.store.case(case)?.and_then(|case| self.keys.dispute(&case.state)))
    }

    /// Whether the case is forked, or was disputed when it last moved.
    pub fn is_doubted(&self, case: CaseId) -> bool {
        self.forks.is_forked(case) || self.disputed.contains(&case)
    }

    /// The next cases that this node is due to sign, each with the position that `choose` has picked in it.
    pub fn due_to_sign(
        &mut self,
        slice: Slice,
        now: Now,
        choose: impl Fn(&mut Self, CaseId) -> Result<Option<Position>>,
    ) -> Result<Vec<(CaseId, Position)>> {
        let own = self.keys.identity().manifest().clone();
        let mut due = Vec::new();
        while slice.has_room(&self.store)
            && let Some(case) = self.scheduler.next_due(&self.store, now.uptime)?
        {
            // A crash may have come between a validation and its tally.
            self.scheduler.note_untallied(case);
            self.review(case)?;
            let is_validator =
                |case: &Case| case.incomplete.is_none() && case.state.has_validated_with(&own.master_key, i32::MAX);
            if !self.keys.may_sign() || self.is_doubted(case) || !self.store.case(case)?.is_some_and(is_validator) {
                continue;
            }
            let signed = self
                .validations()
                .validation(case, &own.master_key)?
                .map(|validation| (validation.index(), validation.sequence));
            if let Some(position) = choose(self, case)?
                && signed < Some((position.index, own.sequence))
            {
                self.store.count_work(work::SIGNATURE);
                due.push((case, position));
            }
        }
        Ok(due)
    }

    /// Signs a position that [`Ledger::due_to_sign`] gave, and passes the validation on.
    pub fn sign(&mut self, id: CaseId, position: Position) -> Result<()> {
        let case = self.store.case(id)?.ok_or_else(|| not_found(id))?;
        let validation = self.keys.identity().validate(&case.state.seed, position);
        self.count(&validation, None)
    }

    /// Moves on the validated position of the cases that have had a new validation, and passes revocations on.
    pub fn work(&mut self, slice: Slice) -> Result<()> {
        while slice.has_room(&self.store)
            && let Some(case) = self.scheduler.next_untallied()
        {
            self.validations().tally(case)?;
        }
        self.gossip.relay_revocations(&mut self.store, slice)
    }

    /// Whether [`Ledger::follow_moves`], [`Ledger::due_to_sign`] and [`Ledger::work`] have nothing to do.
    pub fn is_idle(&self) -> bool {
        self.store.moved().is_empty()
            && self.scheduler.is_idle()
            && self.gossip.is_idle()
            && self.store.cases_to_repair().next().is_none()
    }

    /// Takes gossip whose signatures have been checked. Returns the manager's validations that the chains here do not
    /// hold.
    pub(crate) fn accept_gossip(&mut self, link: LinkId, verified: Verified, now: Now) -> Result<Vec<Validation>> {
        for manifest in &verified.manifests {
            // One whose key already serves another is dropped like any other that cannot be used.
            _ = self.admit_manifest(manifest);
        }
        let mut unheld = Vec::new();
        for (validation, is_naked) in verified.validations {
            let retained = self.keys.keyring().of_master(&validation.master_key);
            let Some(retained) = retained.filter(|retained| validation.is_under(retained)) else { continue };
            if is_naked {
                self.gossip.send_repair(&mut self.store, &self.keys, link, retained.clone(), now.uptime)?;
            }
            match self.validations().fit(&validation)? {
                Fit::News => self.count_heard(&validation, Some(link))?,
                Fit::Ahead | Fit::OtherChain if self.is_managers(&validation) => unheld.push(validation),
                _ => {}
            }
        }
        Ok(unheld)
    }

    fn is_managers(&self, validation: &Validation) -> bool {
        validation.master_key == self.keys.manager().master_key
    }

    /// Like [`Ledger::count`], for another node's validation. The manager's is the cue to co-sign.
    fn count_heard(&mut self, validation: &Validation, source: Option<LinkId>) -> Result<()> {
        if self.is_managers(validation) {
            self.scheduler.look_at(validation.case_id);
        }
        self.count(validation, source)
    }

    /// Keeps and relays a validation that is news. `source` is the connection that brought it.
    fn count(&mut self, validation: &Validation, source: Option<LinkId>) -> Result<()> {
        let key = Key::Validation(validation.case_id, validation.master_key);
        let before = if self.is_managers(validation) { self.store.get(key)? } else { None };
        if self.must_log(validation)? {
            self.store.put(key, validation)
        } else {
            self.store.cache(key, validation)
        }
        self.relay(validation, before, source)
    }

    /// A large case draws a validation from each of its validators for each entry. The manager logs them all, so a
    /// replica can ask for them again. It logs only those on which its own safety rests, until it is cut off.
    fn must_log(&mut self, validation: &Validation) -> Result<bool> {
        let (own, managers) = (self.keys.identity().manifest().master_key, self.keys.manager().master_key);
        let actor = self.keys.actor();
        let logs_all = |case: &Case| {
            case.state.validators_at(case.tail.index).count() <= LOGGED_VALIDATORS_MAX || is_cut_off(case, actor)
        };
        Ok(own == managers
            || [own, managers].contains(&validation.master_key)
            || self.store.case(validation.case_id)?.is_some_and(logs_all))
    }

    /// The manager keeps only each master's latest validation, which will soon lie past the cut-off.
    fn log_validations_if_cut_off(&mut self, id: CaseId) -> Result<()> {
        let actor = self.keys.actor();
        if self.store.case(id)?.is_some_and(|case| is_cut_off(case, actor)) {
            for validation in self.validations().validations(id)? {
                self.store.put(Key::Validation(id, validation.master_key), &validation);
            }
        }
        Ok(())
    }

    /// Relays a validation that another node has written.
    pub(super) fn absorb_validation(&mut self, change: &Change) -> Result<()> {
        let Some(validation) = self.store.get_changed::<UncheckedValidation>(change)? else { return Ok(()) };
        let before = change.before.clone().and_then(|before| serde_json::from_value(before).ok());
        self.relay(&validation.assume_verified(), before, None)
    }

    /// `before` is the validation that `validation` replaces.
    fn relay(
        &mut self,
        validation: &Validation,
        before: Option<UncheckedValidation>,
        source: Option<LinkId>,
    ) -> Result<()> {
        self.scheduler.note_untallied(validation.case_id);
        // How far peers have been sent the manager's signature. One under an earlier key may have been refused as
        // stale.
        let signed_before = match before {
            _ if !self.is_managers(validation) => i32::MAX,
            Some(before) if before.sequence == validation.sequence => before.index(),
            _ => -1,
        };
        self.gossip.relay(&mut self.store, validation, signed_before, source)
    }

    /// Takes note of a validation by the manager that does not fit this chain. It may prove a fork.
    pub fn note_rival_validation(&mut self, validation: Validation) -> Result<()> {
        let case = validation.case_id;
        self.forks.note_rival_validation(&mut self.store, validation)?;
        self.examine_rival(case)
    }

    /// Takes note of an entry that does not fit this chain. It may be part of the proof of a fork.
    pub fn note_rival_entry(&mut self, entry: &Entry) -> Result<()> {
        let Some(signed) = self.validations().managers_validation(entry.case)? else { return Ok(()) };
        if self.forks.note_rival_entry(entry, signed.ledger_position) { self.examine_rival(entry.case) } else { Ok(()) }
    }

    fn examine_rival(&mut self, case: CaseId) -> Result<()> {
        match self.forks.examine_rival(&mut self.store, &self.keys, case)? {
            Some(validation) => self.count_heard(&validation, None),
            None => Ok(()),
        }
    }

    /// Sets aside the entries after `keep`, unless the manager has signed any of them. Returns whether it did.
    pub fn rewind(&mut self, seed: Seed, keep: Position) -> Result<bool> {
        let case = seed.case;
        let by_manager = self.validations().managers_validation(case)?.map(|validation| validation.ledger_position);
        let signed = by_manager.max(self.validations().validated(case)?);
        if signed.is_some_and(|signed| signed.index > keep.index) && signed != Forks::waived(&self.store, case)? {
            return Ok(false);
        }
        self.store.rewind(seed, keep.index)?;
        self.validations().drop_validations_after(case, keep)?;
        self.forks.drop_rival_entries(case);
        self.gossip.miss_everywhere(case, keep.index + 1);
        Ok(true)
    }
}
