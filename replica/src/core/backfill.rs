//! Giving the manager back the entries that it has lost.

use std::collections::VecDeque;

use caseledger_ledger::{CaseStore, FETCHES_PER_TICK};
use caseledger_shared::{
    messages::{Fetch, ToManager},
    refusal::Result,
};

/// Whatever is dropped past this is asked for again.
const REQUESTS_MAX: usize = 4 * FETCHES_PER_TICK;

/// What an entry takes in a message besides its texts.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// What the manager has asked for.
#[derive(Default)]
pub(super) struct Backfill(VecDeque<Fetch>);

impl Backfill {
    pub fn request(&mut self, fetch: Fetch) {
        self.0.retain(|earlier| earlier.case != fetch.case);
        if self.0.len() < REQUESTS_MAX {
            self.0.push_back(fetch);
        }
    }

    /// Answers the next requests, as far as this replica can, with about one message's worth of entries.
    pub fn take_offers(&mut self, store: &mut CaseStore, messages: &mut Vec<ToManager>) -> Result<()> {
        let mut bytes = 0;
        while bytes < Fetch::BYTES_MAX
            && let Some(fetch) = self.0.pop_front()
        {
            if store.case(fetch.case)?.is_some_and(|case| case.tail.index >= fetch.highest) {
                for entry in store.unfiltered().fetch(fetch)? {
                    bytes += entry.text_bytes() + ENTRY_OVERHEAD_BYTES;
                    messages.push(ToManager::Offer(Box::new(entry)));
                }
            }
        }
        Ok(())
    }
}
