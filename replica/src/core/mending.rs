//! Asking the manager for damaged entries, and giving it those that it has lost.

use caseledger_shared::{
    chain::{Entry, Now},
    protocol::{Fetch, ToManager},
    refusal::Result,
    store::Mended,
};

use super::{ERRANDS_MAX, LinkState, Outcome, Replica, receive::list_all};

impl Replica {
    pub(super) fn fetch_missing(&mut self, now: Now) -> Result<()> {
        if self.link == LinkState::Connected {
            self.base.fetches_due(now)?.into_iter().for_each(|fetch| self.add_errand(ToManager::Fetch(fetch)));
        }
        Ok(())
    }

    pub(super) fn handle_fetch(&mut self, fetch: Fetch) {
        self.wanted.retain(|earlier| earlier.case != fetch.case);
        if self.wanted.len() < ERRANDS_MAX {
            self.wanted.push_back(fetch);
            self.sender.wake();
        }
    }

    /// Answers the next of the manager's requests, as far as this replica can. Offers have a message to themselves.
    pub(super) fn take_offers(&mut self, messages: &mut Vec<ToManager>) -> Result<()> {
        let mut bytes = if messages.is_empty() { 0 } else { Fetch::BYTES_MAX };
        while bytes < Fetch::BYTES_MAX
            && let Some(Fetch { case, highest, count }) = self.wanted.pop_front()
        {
            if self.tail(case)?.is_some_and(|tail| tail.index >= highest) {
                for plan in self.base.store.plan_downwards(case, highest, count, Fetch::BYTES_MAX)? {
                    let Ok(entry) = self.base.store.entry(case, plan.through()) else { break };
                    bytes += plan.bytes();
                    messages.push(ToManager::Offer(Box::new(entry)));
                }
            }
        }
        Ok(())
    }

    /// Deals with an entry of a case that lacks some. Returns nothing if the entry is to take the usual path.
    pub(super) fn mend(&mut self, entry: &Entry, now: Now) -> Result<Option<Outcome>> {
        let Some(case) = self.base.store.case(entry.case)?.filter(|case| case.highest_missing().is_some()) else {
            return Ok(None);
        };
        let is_usable = case.incomplete.is_none() && entry.index > case.tail.index;
        Ok(match self.base.store.mend(entry, None)? {
            Mended::No if is_usable => None,
            Mended::No => Some(Outcome::Dropped),
            Mended::Yes => Some(Outcome::Applied),
            Mended::Completed(manifests) => {
                list_all(&mut self.base, entry.case, &manifests);
                self.read_afresh(entry.case, now);
                self.tail(entry.case)?.map(|tail| self.drain(entry.case, tail, now)).transpose()?;
                Some(Outcome::Applied)
            }
        })
    }
}
