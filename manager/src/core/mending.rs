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
    recovery::{CLAIMS, TORN_WAIT, UnsignedRest},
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

    /// Acts on the manager's own validations of what it no longer holds.
    pub(super) fn follow_up_losses(&mut self, now: Now) -> Result<()> {
        for (holder, vote) in self.base.take_lost() {
            let (case, position) = (vote.case_id, vote.ledger_position);
            match self.base.store.case(case)?.map(|case| (case.tail, case.incomplete.is_some())) {
                None => self.enter_recovery("a replica has shown its signature on a case that its log lacks"),
                Some((tail, false)) if self.log_allowance.take(now.uptime) => match tail.index < position.index {
                    true => {
                        tracing::warn!(%case, "it has signed entry {} and holds up to {}; the case is paused", position.index, tail.index)
                    }
                    false => {
                        tracing::error!(%case, "FORK: it has signed {position}, and has since written another entry there")
                    }
                },
                Some(_) => {}
            }
            self.take_back(case, position, &holder, false)?;
        }
        Ok(())
    }

    /// Asks for the next missing entries of each case, from the nodes that have shown that they know them.
    pub(super) fn fetch_missing(&mut self, now: Now) -> Result<()> {
        if now.uptime >= self.started + TORN_WAIT {
            self.recovery.torn = Vec::new();
        }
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
                    || self.recovery.reason.is_none()
                        && case.horizon(actor).is_some_and(|horizon| horizon.index >= fetch.highest)
            };
            self.links.send_to_each(is_holder, || ToReplica::Fetch(fetch));
        }
        Ok(())
    }

    pub(super) fn handle_fetch(&mut self, link: LinkId, actor: &ActorId, fetch: Fetch) -> Result<()> {
        if !self.is_paused(fetch.case)?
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
        if entry.received_at > now.wall + CLOCK_SKEW_MAX && self.unsigned_rest(entry.case)?.is_some() {
            if self.log_allowance.take(now.uptime) {
                tracing::warn!(case = %entry.case, "an unsigned entry dated {} is not taken, since it is {} here", entry.received_at, now.wall);
            }
            return Ok(());
        }
        let Mended::Completed(manifests) = self.base.store.mend(entry, retry_key(entry))? else {
            self.links.case_moved(entry.case);
            return Ok(());
        };
        tracing::info!(case = %entry.case, "the case is whole again");
        // Its ledger may know of enrolments, rotations and revocations that the wallet has lost.
        for manifest in manifests {
            if let Err(refusal) = self.enrol(&manifest, None, now) {
                tracing::warn!(case = %entry.case, "a participant's manifest is left out of the wallet: {refusal}");
            }
        }
        self.recovery.completed.insert(entry.case);
        if self.recovery.reason.is_none() {
            self.resume(now)?;
        }
        Ok(())
    }
}
