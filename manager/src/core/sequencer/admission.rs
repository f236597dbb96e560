//! Admitting an act: retries, the manager's own checks, the entry, and the receipt.

use caseledger_ledger::{LinkId, RetryKey};
use caseledger_shared::{
    case::{Act, Command, Draft, not_found},
    chain::{ActorId, CaseId, Entry, Now, Position},
    messages::{Receipt, Statement, Submission},
    refusal::{Reason, Refusal, Result, quote},
    require,
};

use super::{Sequencer, seal};
use crate::core::{directory::seatable, write_gate::Permit};

impl Sequencer<'_> {
    /// Judges the next acts in order, for one slice, and at least one. `link` is the one that they came over, if a node
    /// forwarded them.
    pub fn submit(
        &mut self,
        sender: &ActorId,
        link: Option<LinkId>,
        acts: impl IntoIterator<Item = Submission>,
        now: Now,
    ) -> Vec<Result<Receipt>> {
        let (slice, mut results) = (self.ledger.store.begin_slice(), Vec::new());
        for Submission { case, draft, stamped_by_node } in acts {
            let result = draft.and_then(|draft| self.submit_one(sender, link.filter(|_| stamped_by_node), draft, now));
            if let Some((case, id)) = case.zip(link)
                && let Ok(link) = self.replication.links.link(id)
            {
                link.enqueue_awaited(case);
            }
            results.push(result.map_err(|refusal| self.with_stamp_to_paste(refusal, case, sender)));
            if !slice.has_room(&self.ledger.store) {
                break;
            }
        }
        results
    }

    fn submit_one(&mut self, sender: &ActorId, stamper: Option<LinkId>, draft: Draft, now: Now) -> Result<Receipt> {
        let (case, stamp, retry) = (draft.case, draft.act.stamp, RetryKey::new(sender, &draft.act.id));
        self.note_new_masters();
        let permit = self.gate.permit_for(self.ledger, sender, case, now)?;
        if let Some(first) = self.ledger.store.retried(retry, &draft.act.id)? {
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
        if stamp.is_some() {
            // A failure to read the entry at the stamp has been logged.
            _ = self.replication.handle_stamp(self.ledger, sender, stamper, Statement { case, position: stamp }, now);
        }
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
        self.update_before_writing(permit)?;
        self.end_embargo_if_due(permit)?;
        self.update_members_key(permit, sender)?;
        let is_operator = sender == self.ledger.keys.actor();
        let case = self.ledger.store.case(id)?.ok_or_else(|| not_found(id))?;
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
        if let Command::Invite { invitee, .. } = &draft.act.command {
            require!(
                seatable(&self.ledger.keys, invitee).is_some(),
                UnknownObject,
                "{invitee} is not enrolled with this manager, or is revoked{}",
                self.directory.twin_hint(&self.ledger.keys, invitee)
            );
        }
        id.check_ids_of(&draft.act)?;
        let (entry, act) = seal(semantic, draft, tail, received_at)?;
        if self.append(permit, &entry, &act, Some(retry))? {
            self.write_system_acts(permit)?;
        }
        Ok((entry, act.stamp))
    }

    fn receipt(&mut self, sender: &ActorId, entry: Entry, stamp: Option<Position>, duplicate: bool) -> Result<Receipt> {
        let view = self.ledger.try_view(entry.case, sender)?.filter(|view| entry.index <= view.cut_off().index);
        let position = view.is_some().then(|| entry.position());
        // The act is in the ledger even if the entry at its stamp cannot be read.
        let standing = view.zip(stamp).and_then(|(mut view, stamp)| view.standing(stamp, entry.predecessor()).ok());
        Ok(Receipt { id: entry.into_fields().object_id, position, standing, duplicate })
    }

    fn with_stamp_to_paste(&mut self, mut refusal: Refusal, case: Option<CaseId>, sender: &ActorId) -> Refusal {
        if refusal.reason == Reason::BadStamp
            && let Some(Ok(cut_off)) = case.map(|case| self.ledger.view(case, sender).map(|view| view.cut_off()))
        {
            refusal.message += &format!(r#"; if you have read this far, add "ledgerPosition":{cut_off}"#);
        }
        refusal
    }
}
