//! The manager's steps that append nothing.

use std::task::{Poll, Waker};

use caseledger_ledger::LinkId;
use caseledger_shared::{
    chain::{ActorId, CaseId, Now, Position, Standing, Time},
    messages::Statement,
    refusal::Result,
};

use super::{
    Manager,
    progress::Progress,
    replication::{Outgoing, Peer},
};

pub struct ManagerReader<'a>(&'a mut Manager);

impl<'a> From<&'a mut Manager> for ManagerReader<'a> {
    fn from(manager: &'a mut Manager) -> Self {
        Self(manager)
    }
}

impl ManagerReader<'_> {
    /// Judges the position of a caller that has no link. Returns how it stands, and the caller's cut-off.
    pub fn read(self, caller: &ActorId, statement: Statement, now: Now) -> Result<(Standing, Position)> {
        self.0.replication.read(&mut self.0.ledger, caller, statement, now)
    }

    /// The peers that `caller` may know of, each with its lag and whether it has a link.
    pub fn list_peers(self, case: CaseId, caller: &ActorId) -> Result<Vec<(Peer, i32, bool)>> {
        self.0.replication.list_peers(&mut self.0.ledger, case, caller)
    }

    pub fn recovery_progress(self, now: Now) -> Result<Progress> {
        self.0.recovery_progress(now)
    }

    /// What to send next. An error ends the link.
    pub fn poll_link(self, id: LinkId, now: Now, waker: &Waker) -> Poll<Result<Outgoing>> {
        self.0.grant_of(id, now)?;
        self.0.replication.poll(&mut self.0.ledger, &mut self.0.gate, id, true, now, waker)
    }

    /// Like [`ManagerReader::poll_link`], but it pushes no entries.
    pub fn poll_answers(self, id: LinkId, now: Now, waker: &Waker) -> Poll<Result<Outgoing>> {
        self.0.grant_of(id, now)?;
        self.0.replication.poll(&mut self.0.ledger, &mut self.0.gate, id, false, now, waker)
    }

    /// Takes the replica's answer to a heartbeat.
    pub fn note_clock(self, id: LinkId, wall: Time, now: Now) -> Result<()> {
        self.0.replication.links.link(id).map(|link| link.note_clock(wall, now))
    }

    /// Whether the link may be given more messages.
    pub fn poll_room(self, id: LinkId, now: Now, waker: &Waker) -> Poll<Result<()>> {
        self.0.replication.links.link(id)?.poll_room(now, waker).map(Ok)
    }

    /// Takes a link back to before entries that could not be read after all.
    pub fn unsend(self, id: LinkId, case: CaseId, after: i32) {
        self.0.replication.unsend(id, case, after);
    }

    pub fn close_link(self, id: LinkId) {
        self.0.replication.links.close(id);
    }
}
