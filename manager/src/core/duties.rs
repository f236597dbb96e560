//! The entries that the manager writes of its own accord. Those that follow from an act join its batch.

use caseledger_shared::{
    case::{Duty, not_found},
    chain::Now,
    refusal::Result,
};

use super::{Manager, appending::seal, gate::Permit};

impl Manager {
    pub(super) fn do_duties(&mut self, permit: &Permit) -> Result<()> {
        loop {
            let (store, wallet) = self.base.store_and_wallet();
            let case = store.case(permit.case())?;
            match case.and_then(|case| case.state.next_duty(|actor| wallet.of_actor(actor).cloned())) {
                Some(duty) => self.write_duty(permit, &duty)?,
                None => return Ok(()),
            }
        }
    }

    pub(super) fn write_duty(&mut self, permit: &Permit, duty: &Duty) -> Result<()> {
        let case = self.base.store.case(permit.case())?.ok_or_else(|| not_found(permit.case()))?;
        let received_at = permit.time().max(case.received_at);
        let draft = case.state.draft_duty(duty, case.tail, received_at)?;
        let (entry, act) = seal(case.state.classify(&draft.act)?, draft, case.tail, received_at)?;
        self.append(permit, &entry, &act, None).map(drop)
    }

    pub(super) fn end_due_embargoes(&mut self, now: Now) -> Result<()> {
        if !self.is_gate_open() {
            return Ok(());
        }
        let time = self.base.belief().time(now);
        let due: Vec<_> = self.expiries.iter().take_while(|(end, _)| *end <= time).copied().collect();
        for (end, case) in due {
            if let Some(permit) = self.permit(case, now)?
                && self.end_embargo_if_due(&permit)?
            {
                self.expiries.remove(&(end, case));
                self.overdue.remove(&case);
            }
        }
        Ok(())
    }

    /// Returns false if the embargo is due to end, and must wait.
    pub(super) fn end_embargo_if_due(&mut self, permit: &Permit) -> Result<bool> {
        let case = permit.case();
        let state = self.base.store.case(case)?.map(|case| &case.state);
        let due = state.filter(|state| state.expiry().is_some_and(|end| end <= permit.time()));
        let Some(embargo) = due.and_then(|state| state.embargo()) else { return Ok(true) };
        let duty = Duty::EndEmbargo(embargo.id.clone());
        if !self.may_end_embargo(permit)? {
            if self.overdue.insert(case) {
                tracing::warn!(%case, "the embargo is over, and ends once a replica of its owner confirms that; see `caseledger recovery status`");
            }
            return Ok(false);
        }
        self.write_duty(permit, &duty)?;
        self.do_duties(permit).map(|()| true)
    }
}
