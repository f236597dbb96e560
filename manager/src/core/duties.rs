//! The entries that the manager writes of its own accord. Those that follow from an act join its batch.

use std::time::Duration;

use caseledger_shared::{
    case::{Duty, not_found},
    chain::{CaseId, Now},
    refusal::Result,
};

use super::{Manager, appending::seal};

/// After a start, an entry that no act calls for waits this long for the case's nodes. One of them may hold entries that
/// this log lacks, such as an embargo's extension.
pub(super) const REPORTS_WAIT: Duration = Duration::from_secs(30);

impl Manager {
    pub(super) fn do_duties(&mut self, id: CaseId, now: Now) -> Result<()> {
        loop {
            let (store, wallet) = self.base.store_and_wallet();
            match store
                .case(id)?
                .filter(|case| case.incomplete.is_none())
                .and_then(|case| case.state.next_duty(|actor| wallet.of_actor(actor).cloned()))
            {
                Some(duty) => self.write_duty(id, &duty, now)?,
                None => return Ok(()),
            }
        }
    }

    pub(super) fn write_duty(&mut self, id: CaseId, duty: &Duty, now: Now) -> Result<()> {
        let case = self.base.store.case(id)?.ok_or_else(|| not_found(id))?;
        let received_at = now.wall.max(case.received_at);
        let draft = case.state.draft_duty(duty, case.tail, received_at)?;
        let (entry, act) = seal(case.state.classify(&draft.act)?, draft, case.tail, received_at)?;
        self.append(&entry, &act, None).map(drop)
    }

    pub(super) fn may_write_unasked(&mut self, id: CaseId, now: Now) -> Result<bool> {
        Ok(!self.is_paused(id)? && (now.uptime >= self.started + REPORTS_WAIT || self.all_nodes_have_reported(id)?))
    }

    pub(super) fn end_due_embargoes(&mut self, now: Now) -> Result<()> {
        let due: Vec<_> = self.expiries.iter().take_while(|(end, _)| *end <= now.wall).copied().collect();
        for expiry in due {
            if self.end_embargo_if_due(expiry.1, now)? {
                self.expiries.remove(&expiry);
            }
        }
        Ok(())
    }

    /// Returns false if the embargo is due to end, and must wait.
    pub(super) fn end_embargo_if_due(&mut self, id: CaseId, now: Now) -> Result<bool> {
        let state = self.base.store.case(id)?.map(|case| &case.state);
        let due =
            state.filter(|state| state.expiry().is_some_and(|end| end <= now.wall)).and_then(|state| state.embargo());
        let Some(duty) = due.map(|embargo| Duty::EndEmbargo(embargo.id.clone())) else { return Ok(true) };
        if !self.may_write_unasked(id, now)? {
            return Ok(false);
        }
        self.write_duty(id, &duty, now)?;
        self.do_duties(id, now).map(|()| true)
    }
}
