//! The start of a link: showing the manager what this replica holds, and knowing when it has caught up.

use std::task::{Poll, Waker};

use caseledger_ledger::{WakerSlot, schema::Key};
use caseledger_shared::{
    chain::{CaseId, Now},
    messages::{Hello, LinkProgress, ToManager},
    refusal::Result,
    summary::{Differences, Summary, digest_of},
};

use super::{LinkState, Replica};

#[derive(Default)]
pub(super) struct Opening {
    /// How many more summaries the manager may answer on this link.
    rounds_left: u8,
    /// What the manager has last said on a link.
    pub progress: LinkProgress,
    /// The manager is of a release that never says when a replica has caught up.
    is_untold: bool,
    /// Whoever waits for the catch-up's end.
    pub waiter: WakerSlot,
}

impl Replica {
    pub(super) fn hello(&mut self, takes_summaries: bool, now: Now) -> Result<Hello> {
        let head_tokens = self.head_tokens()?;
        self.link = LinkState::Connected;
        // They were for the last link, and the next manager may not know them.
        self.outbox.retain(|message| {
            !matches!(message, ToManager::Clock(_) | ToManager::Summary(_) | ToManager::OpeningReads(_))
        });
        (self.opening.rounds_left, self.opening.is_untold) = (2 * u8::from(takes_summaries), !takes_summaries);
        self.opening.progress.is_paused = false;
        self.opening.waiter.wake();
        self.sync.begin_link();
        self.forwarder.ask_again(&mut self.sync, now);
        self.update_digests(self.ledger.store.moved().to_vec())?;
        let (cases_held, summary) = match takes_summaries {
            true => (0, Some(Summary::coarse(self.sync.digests()))),
            false => (self.sync.open_with_reads(&Differences::ALL), None),
        };
        Ok(Hello { node: self.ledger.node, cases_held, head_tokens, clock: Some(now.wall), summary })
    }

    pub(super) fn update_digests(&mut self, moved: Vec<CaseId>) -> Result<()> {
        for case in moved {
            if let Some(tail) = self.ledger.store.tail(case)? {
                self.sync.cases.entry(case).and_modify(|state| state.digest = digest_of(tail.hash));
            }
        }
        Ok(())
    }

    pub(super) fn handle_differences(&mut self, differences: &Differences) -> Result<()> {
        let Some(rounds_left) = self.opening.rounds_left.checked_sub(1) else { return Ok(()) };
        let message = if rounds_left > 0 && differences.asks_for_fine_summary() {
            self.opening.rounds_left = rounds_left;
            self.update_digests(self.ledger.store.moved().to_vec())?;
            ToManager::Summary(Summary::fine(self.sync.digests()))
        } else {
            self.opening.rounds_left = 0;
            ToManager::OpeningReads(self.sync.open_with_reads(differences))
        };
        // Nothing would ask for it again, so it goes however full the outbox is.
        self.outbox.push_back(message);
        self.sync.sender.wake();
        Ok(())
    }

    pub(super) fn handle_progress(&mut self, progress: LinkProgress) -> Result<()> {
        if progress.is_caught_up && !self.has_caught_up_before()? {
            self.ledger.store.put(Key::CatchingUp, &false);
        }
        self.opening.progress = progress;
        self.opening.waiter.wake();
        Ok(())
    }

    /// Records that a log with no case has all of them still to come, so that a restart half-way does not hide that.
    pub fn note_first_start(&mut self) -> Result<()> {
        let store = &mut self.ledger.store;
        if self.sync.cases.is_empty() && store.get::<bool>(Key::CatchingUp)?.is_none() {
            store.put(Key::CatchingUp, &true);
        }
        Ok(())
    }

    fn has_caught_up_before(&self) -> Result<bool> {
        Ok(self.ledger.store.get(Key::CatchingUp)? != Some(true))
    }

    /// Is ready once the manager has sent all that this replica lacked. One that has caught up before does not wait for
    /// a manager that cannot say so.
    pub(super) fn poll_caught_up(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let Opening { progress, is_untold, .. } = self.opening;
        let is_unanswered = progress.is_paused || is_untold || matches!(self.link, LinkState::Down(_));
        if progress.is_caught_up || is_unanswered && self.has_caught_up_before()? {
            return Poll::Ready(Ok(()));
        }
        self.opening.waiter.wait(waker);
        Poll::Pending
    }
}
