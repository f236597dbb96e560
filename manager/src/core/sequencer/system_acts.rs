//! The entries that the manager writes of its own accord. Those that follow from an act join its batch.

use caseledger_shared::{
    case::{SystemAct, not_found},
    chain::Now,
    refusal::Result,
};

use super::{Sequencer, seal};
use crate::core::write_gate::Permit;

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

    pub fn end_due_embargoes(&mut self, now: Now) -> Result<()> {
        if !self.gate.is_open(self.ledger) {
            return Ok(());
        }
        let time = self.ledger.belief().time(now);
        let due: Vec<_> = self.backlog.expiries.iter().take_while(|(end, _)| *end <= time).copied().collect();
        for (end, case) in due {
            if let Some(permit) = self.gate.permit(self.ledger, case, now)?
                && self.end_embargo_if_due(&permit)?
            {
                self.backlog.expiries.remove(&(end, case));
                self.backlog.overdue.remove(&case);
            }
        }
        Ok(())
    }

    /// Returns false if the embargo is due to end, and must wait.
    pub(super) fn end_embargo_if_due(&mut self, permit: &Permit) -> Result<bool> {
        let case = permit.case();
        let state = self.ledger.store.case(case)?.map(|case| &case.state);
        let due = state.filter(|state| state.expiry().is_some_and(|end| end <= permit.time()));
        let Some(embargo) = due.and_then(|state| state.embargo()) else { return Ok(true) };
        let system_act = SystemAct::EndEmbargo(embargo.id.clone());
        if !self.gate.may_end_embargo(self.ledger, &self.replication.links, permit)? {
            if self.backlog.overdue.insert(case) {
                tracing::warn!(%case, "the embargo is over, and ends once a replica of its owner confirms that; see `caseledger recovery status`");
            }
            return Ok(false);
        }
        self.write_system_act(permit, &system_act)?;
        self.write_system_acts(permit).map(|()| true)
    }
}
