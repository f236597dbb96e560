//! The replica's steps that append nothing.

use std::task::{Poll, Waker};

use caseledger_shared::{
    chain::{CaseId, Now, Position},
    messages::{Hello, Submission, ToManager},
    refusal::Result,
};

use super::{LinkState, Replica, forward::Reply, status::CaseStatus};

pub struct ReplicaReader<'a>(&'a mut Replica);

impl<'a> From<&'a mut Replica> for ReplicaReader<'a> {
    fn from(replica: &'a mut Replica) -> Self {
        Self(replica)
    }
}

impl ReplicaReader<'_> {
    /// Returns what the new link opens with.
    pub fn link_opened(self, takes_summaries: bool, now: Now) -> Result<Hello> {
        self.0.hello(takes_summaries, now)
    }

    /// Data is arriving on the link, so whatever has not come may be waiting behind it.
    pub fn link_flows(self, now: Now) {
        self.0.forwarder.flowed_at = now.uptime;
    }

    /// Is ready once the catch-up after a start is over.
    pub fn poll_caught_up(self, waker: &Waker) -> Poll<Result<()>> {
        self.0.poll_caught_up(waker)
    }

    /// Has the case sent ahead of those that nobody waits for, if it is not here yet.
    pub fn ask_for(self, case: CaseId, now: Now) {
        if !self.0.sync.cases.contains_key(&case) {
            self.0.sync.read_afresh(case, now);
        }
    }

    /// With a `failure`, an attempt to open a link has failed, and the manager counts as away.
    pub fn link_closed(self, failure: Option<String>) {
        self.0.forwarder.link_closed(failure.as_deref());
        self.0.link = failure.map_or(LinkState::Connecting, LinkState::Down);
        self.0.opening.waiter.wake();
    }

    /// A link that was up has ended, and not because it was due to be renewed.
    pub fn link_dropped(self, cause: String, now: Now) {
        self.0.link_drops.record(cause, now);
    }

    /// What to send next. Acts come stamped, and are still to be signed with the link's key.
    pub fn poll_link(self, now: Now, waker: &Waker) -> Poll<Result<Vec<ToManager>>> {
        let mut messages = Vec::from_iter(self.0.outbox.drain(..));
        if self.0.link == LinkState::Connected {
            self.0.forwarder.take_acts(&mut self.0.ledger, &mut self.0.sync, &mut messages, now)?;
        }
        self.0.take_statements(&mut messages, now)?;
        // Offers have a message to themselves.
        if messages.is_empty() {
            self.0.backfill.take_offers(&mut self.0.ledger.store, &mut messages)?;
        }
        if messages.is_empty() {
            self.0.sync.sender.wait(waker);
            return Poll::Pending;
        }
        Poll::Ready(Ok(messages))
    }

    /// Queues acts of the replica's actor for the manager. `reply` is given their results.
    pub fn forward(self, acts: Vec<Submission>, reply: Reply, now: Now) {
        let Replica { forwarder, ledger, sync, link, .. } = self.0;
        let failure = if let LinkState::Down(failure) = link { Some(failure.as_str()) } else { None };
        forwarder.forward(ledger, sync, failure, acts, reply, now);
    }

    /// Whether the position is on this replica's chain, which need not be one that it serves.
    pub fn holds(self, case: CaseId, position: Position) -> Result<bool> {
        Ok(self.0.tail(case)?.is_some() && self.0.ledger.store.holds(case, position)?)
    }

    pub fn case_status(self, case: CaseId) -> Result<CaseStatus> {
        self.0.case_status(case)
    }
}
