//! The entries that the manager writes of its own accord. Those that follow from an act join its batch.

use caseledger_ledger::Slice;
use caseledger_shared::{
    case::{SystemAct, not_found},
    chain::Now,
    refusal::Result,
};

use super::{Sequencer, seal};
use crate::core::write_gate::Permit;

const RETRIES_PER_TICK: usize = 1024;

impl Sequencer<'_> {
    pub(super) fn write_system_acts(&mut self, permit: &Permit) -> Result<()> {
        loop {
            let (store, keyring) = (&mut self.ledger.store, self.ledger.keys.keyring());
            let case = store.case(permit.case())?;
            match case.and_then(|case| case.state.next_system_act(|actor| keyring.of_actor(actor).cloned())) {
                Some(system_act) => self.write_system_act(permit, &system_act)?,
                None => return Ok(()),
            }
        }
    }

    pub(super) fn write_system_act(&mut self, permit: &Permit, system_act: &SystemAct) -> Result<()> {
        let case = self.ledger.store.case(permit.case())?.ok_or_else(|| not_found(permit.case()))?;
        let received_at = permit.time().max(case.received_at);
        let draft = case.state.draft_system_act(system_act, case.tail, received_at)?;
        let (entry, act) = seal(case.state.classify(&draft.act)?, draft, case.tail, received_at)?;
        self.append(permit, &entry, &act, None).map(drop)
    }

    /// Takes up the next overdue embargoes again whose owners no longer hold them back.
    pub fn review_overdue(&mut self, now: Now) {
        let may_end = |owner: &_, end| self.gate.may_end_embargo(&self.replication.links, owner, end, now.uptime);
        self.backlog.retry_overdue(RETRIES_PER_TICK, may_end);
    }

    pub fn end_due_embargoes(&mut self, slice: Slice, now: Now) -> Result<()> {
        let time = self.ledger.belief().time(now);
        while self.gate.is_open(self.ledger)
            && let Some((end, case)) = self.backlog.expiries.first().copied().filter(|(end, _)| *end <= time)
            && slice.has_room(&self.ledger.store)
        {
            // A case that has no permit gets its expiry back when it resumes.
            if let Some(permit) = self.gate.permit(self.ledger, case, now)? {
                self.update_before_writing(&permit)?;
                self.end_embargo_if_due(&permit)?;
            }
            self.backlog.expiries.remove(&(end, case));
        }
        Ok(())
    }

    pub(super) fn end_embargo_if_due(&mut self, permit: &Permit) -> Result<()> {
        let case = permit.case();
        let state = self.ledger.store.case(case)?.map(|case| &case.state);
        let due = state.filter(|state| state.expiry().is_some_and(|end| end <= permit.time()));
        let Some((owner, embargo)) = due.and_then(|state| Some((state.owner(), state.embargo()?))) else {
            return Ok(());
        };
        if !self.gate.may_end_embargo(&self.replication.links, owner, embargo.end, permit.uptime()) {
            if self.backlog.note_overdue(case, owner, embargo.end) {
                tracing::warn!(%case, %owner, "the embargo is over, and ends once a replica of its owner confirms that; `caseledger recovery status` lists all that wait");
            }
            return Ok(());
        }
        let system_act = SystemAct::EndEmbargo(embargo.id.clone());
        self.write_system_act(permit, &system_act)?;
        self.write_system_acts(permit)
    }
}
