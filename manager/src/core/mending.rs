//! Taking lost and damaged entries back from the replicas, and giving a replica those that it lacks.

use caseledger_shared::{
    case::{Act, Deed},
    chain::{ActorId, CaseId, Entry, Now, Position, Seed},
    core::{CLOCK_SKEW_MAX, LinkId},
    protocol::{Fetch, ToReplica},
    refusal::Result,
    store::{Case, Mended, RetryKey},
};

use super::{
    Manager,
    recovery::{CLAIMS, RELEASED, UnsignedRest},
};

/// What a retry of the entry's act would look for.
fn retry_key(entry: &Entry) -> Option<RetryKey> {
    let act = Act::of_stored(entry).ok()?;
    let creator = || entry.payload.json().object()?.get("attributedTo")?.string()?.parse().ok();
    let sender = if matches!(act.deed, Deed::CreateCase { .. }) { creator()? } else { act.actor };
    (!entry.case.reserves(&act.id)).then(|| RetryKey::new(&sender, &act.id))
}

impl Manager {
    pub(super) fn note_known(&mut self, case: CaseId, actor: &ActorId, index: i32) {
        self.recovery
            .known
            .entry((case, actor.clone()))
            .and_modify(|known| *known = index.max(*known))
            .or_insert(index);
    }

    pub(super) fn take_back(
        &mut self,
        case: CaseId,
        position: Position,
        holder: &ActorId,
        is_unvouched: bool,
    ) -> Result<()> {
        // What is signed never waits behind what is not, and the two are never mixed.
        if !is_unvouched && !self.recovery.tried.contains(&position) {
            self.drop_unsigned(case)?;
        }
        self.note_known(case, holder, position.index);
        let is_due = |case: &Case| case.tail.index < position.index && !(is_unvouched && case.incomplete.is_some());
        if self.base.store.case(case)?.is_none_or(is_due) && (is_unvouched || self.recovery.tried.insert(position)) {
            self.base.store.extend(case, position, is_unvouched)?;
        }
        Ok(())
    }

    /// If the case waits for an unsigned rest that was accepted: its seed, and the last index before that rest.
    pub(super) fn unsigned_rest(&mut self, id: CaseId) -> Result<Option<(Seed, i32)>> {
        Ok(self.base.store.case(id)?.and_then(|case| {
            case.incomplete.filter(|rest| rest.is_unvouched).map(|rest| (case.state.seed.clone(), rest.applied.index))
        }))
    }

    pub(super) fn drop_unsigned(&mut self, id: CaseId) -> Result<()> {
        self.unsigned_rest(id)?.map_or(Ok(()), |(seed, keep)| self.base.store.rewind(seed, keep))
    }

    /// Acts on the manager's own validations of what it does not hold.
    pub(super) fn follow_up_losses(&mut self, now: Now) -> Result<()> {
        self.base
            .take_lost()
            .try_for_each(|(holder, vote)| self.follow_up_loss(&holder, vote.case_id, vote.ledger_position, now))
    }

    fn follow_up_loss(&mut self, holder: &ActorId, case: CaseId, signed: Position, now: Now) -> Result<()> {
        // Replicas keep the other history of a forked case for good. Only a recovery has reason to look past that.
        if self.own_forks.proof(case).is_some_and(|proof| proof == signed || self.recovery.reason.is_none()) {
            return Ok(());
        }
        let held = self.base.store.case(case)?.map(|case| (case.tail, case.incomplete.is_some()));
        let is_new_loss = match held {
            Some((_, true)) => false,
            Some((tail, false)) if signed.index <= tail.index => {
                // Where an entry cannot be read, nothing is known.
                let is_fork = self.base.store.holds(case, signed) == Ok(false);
                if is_fork {
                    self.own_forks.record(&mut self.base, case, signed);
                }
                is_fork
            }
            _ => true,
        };
        // Once the gate is open, a replica that holds its validations back could stop the manager with each in turn.
        let is_wiped = held.is_none() && self.base.store.get::<bool>(RELEASED)?.is_none();
        if is_wiped {
            self.enter_recovery("a replica has shown its signature on a case that its log lacks");
        } else if is_new_loss && self.witnesses.is_waiting() {
            self.enter_recovery("a replica has shown its signature on an entry that its log lacks");
        } else if is_new_loss && self.recovery.reason.is_none() && self.log_allowance.take(now.uptime) {
            tracing::warn!(%case, "it has signed entry {}, which its log lacks; the case is paused", signed.index);
        }
        self.take_back(case, signed, holder, false)
    }

    /// Asks for the next missing entries of each case, from the nodes that have shown that they know them.
    pub(super) fn fetch_missing(&mut self, now: Now) -> Result<()> {
        let is_open = self.is_gate_open();
        for fetch in self.base.fetches_due(now)? {
            // Another manager may have accepted the claim of a node that is linked here.
            for (_, rest) in self.base.store.scan_all::<UnsignedRest>(&format!("{CLAIMS}{}/", fetch.case))? {
                if self.base.store.holds(rest.case, rest.claimed).unwrap_or(false) {
                    self.note_known(rest.case, &rest.actor, rest.claimed.index);
                }
            }
            let Some(case) = self.base.store.case(fetch.case)? else { continue };
            let is_holder = |actor: &ActorId| {
                self.recovery.known.get(&(fetch.case, actor.clone())).is_some_and(|known| *known >= fetch.highest)
                    || is_open && case.horizon(actor).is_some_and(|horizon| horizon.index >= fetch.highest)
            };
            self.links.fetch_from_each(is_holder, fetch);
        }
        Ok(())
    }

    pub(super) fn handle_fetch(&mut self, link: LinkId, actor: &ActorId, fetch: Fetch, now: Now) -> Result<()> {
        if self.permit(fetch.case, now)?.is_some()
            && self.base.store.visible(fetch.case, actor).is_ok_and(|(_, horizon)| fetch.highest <= horizon.index)
        {
            for plan in self.base.store.plan_downwards(fetch.case, fetch.highest, fetch.count, Fetch::BYTES_MAX)? {
                self.links.send(link, ToReplica::Announce(plan))?;
            }
        }
        Ok(())
    }

    pub(super) fn handle_offer(&mut self, entry: &Entry, now: Now) -> Result<()> {
        // No later entry could be dated before it.
        let time = self.base.belief().latest_time(now);
        if entry.received_at > time + CLOCK_SKEW_MAX && self.unsigned_rest(entry.case)?.is_some() {
            if self.log_allowance.take(now.uptime) {
                tracing::warn!(case = %entry.case, "an unsigned entry dated {} is not taken, since it is {time} here", entry.received_at);
            }
            return Ok(());
        }
        let signed =
            self.base.store.case(entry.case)?.filter(|case| case.incomplete.is_some_and(|rest| !rest.is_unvouched));
        let signed = signed.map(|case| case.tail);
        let Mended::Completed(manifests) = self.base.store.mend(entry, retry_key(entry))? else {
            self.links.case_moved(entry.case);
            return Ok(());
        };
        tracing::info!(case = %entry.case, "the case is whole again");
        // What it had signed does not follow from what it has written since.
        if let Some(signed) = signed
            && self.base.store.holds(entry.case, signed) == Ok(false)
        {
            self.own_forks.record(&mut self.base, entry.case, signed);
        }
        // Its ledger may know of enrolments, rotations and revocations that the wallet has lost.
        for manifest in manifests {
            if let Err(refusal) = self.enrol_as_it_is(&manifest, None, now) {
                tracing::warn!(case = %entry.case, "a participant's manifest is left out of the wallet: {refusal}");
            }
        }
        if self.recovery.reason.is_none() {
            self.recovery.to_resume.push(entry.case);
            self.resume_sending(entry.case);
        }
        self.resume_cases(now)
    }
}
