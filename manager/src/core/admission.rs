//! Admitting an act: retries, the manager's own checks, the entry, and the receipt.

use caseledger_shared::{
    case::{Act, Deed, Draft, not_found},
    chain::{ActorId, CaseId, Entry, Now, Position},
    core::LinkId,
    protocol::{Receipt, Submission},
    refusal::{Reason, Refusal, Result, quote},
    require,
    store::RetryKey,
};

use super::{Manager, appending::seal, gate::Permit};

impl Manager {
    /// Judges the acts in order. `link` is the one that they came over, if a node forwarded them.
    pub fn submit(
        &mut self,
        sender: &ActorId,
        link: Option<LinkId>,
        acts: Vec<Submission>,
        now: Now,
    ) -> Vec<Result<Receipt>> {
        let judge = |Submission { case, draft, stamped_by_node }| {
            let result = draft.and_then(|draft| self.submit_one(sender, link.filter(|_| stamped_by_node), draft, now));
            result.map_err(|refusal| self.with_stamp_to_paste(refusal, case, sender))
        };
        acts.into_iter().map(judge).collect()
    }

    fn submit_one(&mut self, sender: &ActorId, stamper: Option<LinkId>, draft: Draft, now: Now) -> Result<Receipt> {
        let (case, stamp, retry) = (draft.case, draft.act.stamp, RetryKey::new(sender, &draft.act.id));
        self.record_new_masters(now)?;
        let permit = self.permit_for(sender, case, now)?;
        if let Some(first) = self.base.store.retried(retry, &draft.act.id)? {
            require!(
                first.case == case && draft.repeats(&first.payload),
                IdReused,
                "the id {} was used for a different act; a new act needs a new id",
                quote(&draft.act.id)
            );
            let stamp = Act::stamp_of(&first);
            return self.receipt(sender, first, stamp, true);
        }
        let admitted = self.admit(&permit, sender, draft, retry);
        // The stamp is a statement of position whatever becomes of the act, and never decides what does.
        _ = stamp.map(|stamp| self.handle_stamp(case, sender, stamper, stamp, now));
        let (entry, recorded) = admitted?;
        self.receipt(sender, entry, recorded, false)
    }

    /// Returns the act's entry, and the stamp that it records.
    fn admit(
        &mut self,
        permit: &Permit,
        sender: &ActorId,
        mut draft: Draft,
        retry: RetryKey,
    ) -> Result<(Entry, Option<Position>)> {
        let id = draft.case;
        self.end_embargo_if_due(permit)?;
        self.update_members_key(permit, sender)?;
        let is_operator = sender == self.base.actor();
        let case = self.base.store.case(id)?.ok_or_else(|| not_found(id))?;
        if is_operator && draft.takes_stamp() {
            draft.stamp(case.tail)?;
        }
        let (tail, received_at) = (case.tail, permit.time().max(case.received_at));
        let semantic = case.state.classify(&draft.act)?;
        require!(
            !(is_operator && case.state.is_managers_own(&draft.act)),
            NotAllowed,
            "the manager writes {semantic} of its own accord; nobody submits it"
        );
        case.state.check_intent(&draft.act, &draft.intent)?;
        if let Deed::Invite { invitee, .. } = &draft.act.deed {
            require!(
                self.seatable(invitee).is_some(),
                UnknownObject,
                "{invitee} is not enrolled with this manager, or is revoked{}",
                self.twin_hint(invitee)
            );
        }
        id.check_ids_of(&draft.act)?;
        let (entry, act) = seal(semantic, draft, tail, received_at)?;
        if self.append(permit, &entry, &act, Some(retry))? {
            self.do_duties(permit)?;
        }
        Ok((entry, act.stamp))
    }

    fn receipt(&mut self, sender: &ActorId, entry: Entry, stamp: Option<Position>, duplicate: bool) -> Result<Receipt> {
        let horizon = self.base.store.case(entry.case)?.and_then(|case| case.horizon(sender));
        let position = Some(entry.position()).filter(|own| horizon.is_some_and(|horizon| own.index <= horizon.index));
        // The act is in the ledger even if the entry at its stamp cannot be read.
        let standing =
            position.and(stamp).and_then(|stamp| self.base.store.standing(entry.case, stamp, entry.predecessor()).ok());
        Ok(Receipt { id: entry.into_fields().object_id, position, standing, duplicate })
    }

    fn with_stamp_to_paste(&mut self, mut refusal: Refusal, case: Option<CaseId>, sender: &ActorId) -> Refusal {
        if refusal.reason == Reason::BadStamp
            && let Some(Ok((_, horizon))) = case.map(|case| self.base.store.visible(case, sender))
        {
            refusal.message += &format!(r#"; if you have read this far, add "ledgerPosition":{horizon}"#);
        }
        refusal
    }
}
