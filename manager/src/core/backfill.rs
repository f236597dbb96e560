//! Getting lost entries back: what shows that some are lost, and what follows once a case is whole again.

use caseledger_ledger::{Core, LinkId, Repaired, RetryKey, schema::Key};
use caseledger_shared::{
    case::{Act, Command},
    chain::{ActorId, CaseId, Entry, Now, Position},
    messages::Statement,
    refusal::Result,
    timing::CLOCK_SKEW_MAX,
};

use super::{
    Manager,
    recovery::{UnsignedSuffix, awaited_suffix},
};

/// What a retry of the entry's act would look for.
fn retry_key(entry: &Entry) -> Option<RetryKey> {
    let act = Act::of_stored(entry).ok()?;
    let creator = || entry.payload.json().object()?.get("attributedTo")?.string()?.parse().ok();
    let sender = if matches!(act.command, Command::CreateCase { .. }) { creator()? } else { act.actor };
    (!entry.case.reserves(&act.id)).then(|| RetryKey::new(&sender, &act.id))
}

impl Manager {
    /// Takes note of a position that a linked node has stated, for what it may have to give back.
    pub(super) fn note_claim(&mut self, id: LinkId, Statement { case, position }: Statement) -> Result<()> {
        let Some(position) = position else { return Ok(()) };
        let link = self.replication.links.link(id)?;
        let (actor, node) = (link.grant.actor.clone(), link.node);
        let is_past_tail = self.ledger.store.case(case)?.map_or(-1, |case| case.tail.index) < position.index;
        if is_past_tail && self.recovery.was_torn(case, position) {
            self.enter_recovery("a replica holds an entry of a last batch that was cut off as torn");
            self.recovery.backfill(&mut self.ledger.store, case, position, &actor, false)?;
            // Entering a recovery closes every link.
            self.replication.links.link(id)?;
        }
        self.recovery.note_position(&mut self.ledger.store, &actor, case, position)?;
        if is_past_tail && self.gate.recovery().is_some() {
            let claim = UnsignedSuffix { case, actor, node, claimed: position, held: None };
            self.recovery.record_claim(&mut self.ledger.store, &claim)?;
        }
        Ok(())
    }

    /// Acts on the manager's own signature on a position that it does not hold. `holder` has shown it.
    pub(super) fn follow_up_loss(&mut self, holder: &ActorId, case: CaseId, signed: Position, now: Now) -> Result<()> {
        // Replicas keep the other history of a forked case for good. Only a recovery has reason to look past that.
        if self.gate.own_forks.proof(case).is_some_and(|proof| proof == signed || self.gate.recovery().is_none()) {
            return Ok(());
        }
        let held = self.ledger.store.case(case)?.map(|case| (case.tail, case.incomplete.is_some()));
        let is_new_loss = match held {
            Some((_, true)) => false,
            Some((tail, false)) if signed.index <= tail.index => {
                // Where an entry cannot be read, nothing is known.
                let is_fork = self.ledger.store.holds(case, signed) == Ok(false);
                if is_fork {
                    self.gate.own_forks.record(&mut self.ledger, case, signed);
                }
                is_fork
            }
            _ => true,
        };
        // Once the gate is open, a replica that holds its validations back could stop the manager with each in turn.
        let is_wiped = held.is_none() && self.ledger.store.get::<bool>(Key::Released)?.is_none();
        if is_wiped {
            self.enter_recovery("a replica has shown its signature on a case that its log lacks");
        } else if is_new_loss && self.gate.witnesses.is_waiting() {
            self.enter_recovery("a replica has shown its signature on an entry that its log lacks");
        } else if is_new_loss && self.gate.recovery().is_none() && self.log_limiter.take(now.uptime) {
            tracing::warn!(%case, "it has signed entry {}, which its log lacks; the case is paused", signed.index);
        }
        self.recovery.backfill(&mut self.ledger.store, case, signed, holder, false)
    }

    pub(super) fn handle_offer(&mut self, entry: &Entry, now: Now) -> Result<()> {
        // No later entry could be dated before it.
        let time = self.ledger.belief().latest_time(now);
        if entry.received_at > time + CLOCK_SKEW_MAX && awaited_suffix(&mut self.ledger.store, entry.case)?.is_some() {
            if self.log_limiter.take(now.uptime) {
                tracing::warn!(case = %entry.case, "an unsigned entry dated {} is not taken, since it is {time} here", entry.received_at);
            }
            return Ok(());
        }
        let signed = self
            .ledger
            .store
            .case(entry.case)?
            .filter(|case| case.incomplete.is_some_and(|suffix| !suffix.is_unvouched));
        let signed = signed.map(|case| case.tail);
        let Repaired::Completed(manifests) = self.ledger.store.repair(entry, retry_key(entry))? else {
            if let Some(case) = self.ledger.store.case(entry.case)?.filter(|case| case.incomplete.is_none()) {
                self.replication.links.case_changed(case);
            }
            return Ok(());
        };
        tracing::info!(case = %entry.case, "the case is whole again");
        // What it had signed does not follow from what it has written since.
        if let Some(signed) = signed
            && self.ledger.store.holds(entry.case, signed) == Ok(false)
        {
            self.gate.own_forks.record(&mut self.ledger, entry.case, signed);
        }
        // Its ledger may know of enrolments, rotations and revocations that the keyring has lost.
        for manifest in manifests {
            if let Err(refusal) = self.directory.enrol_as_it_is(&mut self.ledger, &manifest, None) {
                tracing::warn!(case = %entry.case, "a participant's manifest is left out of the keyring: {refusal}");
            }
        }
        self.follow_up_keys(now)?;
        if self.gate.recovery().is_none() {
            self.note_resumed(Some(entry.case));
            self.replication.resume(&mut self.ledger, entry.case)?;
        }
        self.resume_cases(now)
    }
}
