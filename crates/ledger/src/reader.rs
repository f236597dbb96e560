//! What a read is given in place of the core.

use std::{
    ops::Deref,
    task::{Poll, Waker},
};

use caseledger_shared::{
    chain::{ActorId, CaseId, Now},
    identity::Manifest,
    messages::Gossip,
    refusal::Result,
};

use crate::{
    core::{Core, Health, Measure},
    gossip::{End, LinkId, Prefiltered, may_know_of},
    ledger::Ledger,
    store::ColdCases,
    view::{CaseView, Invitations},
};

/// A core that cannot be made to append. It still loads cases, and moves cursors that only memory holds.
///
/// ```
/// # use caseledger_ledger::{Core, Reader, schema::Key};
/// fn read<C: Core>(reader: &mut Reader<'_, C>) {
///     reader.ledger().store.get::<bool>(Key::Released).unwrap();
/// }
/// ```
///
/// ```compile_fail,E0596
/// # use caseledger_ledger::{Core, Reader, schema::Key};
/// fn read<C: Core>(reader: &mut Reader<'_, C>) {
///     reader.ledger_mut().store.put(Key::Released, &true);
/// }
/// ```
pub struct Reader<'a, C>(&'a mut C);

impl<C> Deref for Reader<'_, C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.0
    }
}

impl<'a, C: Core> Reader<'a, C> {
    pub fn new(core: &'a mut C) -> Self {
        Self(core)
    }

    /// The reads that only this role has.
    pub fn role(&mut self) -> C::Reader<'_> {
        C::Reader::from(self.0)
    }

    /// See [`crate::Ledger::view`].
    pub fn view<'b>(&'b mut self, case: CaseId, actor: &'b ActorId) -> Result<CaseView<'b>> {
        self.0.ledger_mut().view(case, actor)
    }

    /// See [`crate::Ledger::try_view`].
    pub fn try_view<'b>(&'b mut self, case: CaseId, actor: &'b ActorId) -> Result<Option<CaseView<'b>>> {
        self.0.ledger_mut().try_view(case, actor)
    }

    pub fn invitations(&mut self, case: CaseId, actor: &ActorId) -> Result<Invitations<'_>> {
        Invitations::of(&mut self.0.ledger_mut().store, case, actor)
    }

    pub fn warning(&mut self, case: CaseId) -> Result<Option<String>> {
        self.0.warning(case)
    }

    pub fn health(&mut self) -> Result<Health> {
        self.0.health()
    }

    /// See [`Core::tick_if_idle`].
    pub fn tick_if_idle(&mut self, now: Now) -> bool {
        self.0.tick_if_idle(now)
    }

    /// See [`crate::CaseStore::take_in`].
    pub fn take_in(&mut self, cases: &mut ColdCases) {
        self.0.ledger_mut().store.take_in(cases);
    }

    pub fn measures(&mut self) -> Vec<Measure> {
        self.0.measures()
    }

    /// Has an entry repaired that a [`crate::ReadPlan`] has found damaged.
    pub fn report_damage(&mut self, case: CaseId, index: i32) {
        // Reading it again logs and notes whatever is wrong.
        _ = self.0.ledger_mut().store.entry(case, index);
    }

    /// Taking or making a gossip connection shows the peer that this node's actor shares a case with it.
    pub fn may_gossip_with(&mut self, peer: &ActorId) -> Result<bool> {
        let Ledger { store, keys, .. } = self.0.ledger_mut();
        may_know_of(store, keys, peer, keys.actor())
    }

    /// `peer` is the manifest whose key the other end has proved. `end` is this node's, if the peer takes summaries.
    pub fn open_gossip(&mut self, link: LinkId, peer: &Manifest, end: Option<End>) {
        let ledger = self.0.ledger_mut();
        ledger.gossip.open(&ledger.keys, link, peer, end);
    }

    pub fn close_gossip(&mut self, link: LinkId) {
        self.0.ledger_mut().gossip.close(link);
    }

    /// Drops the messages that cannot matter, before their signatures are checked.
    pub fn prefilter(&mut self, link: LinkId, messages: Vec<Gossip>, now: Now) -> Result<Prefiltered> {
        let Ledger { store, keys, gossip, .. } = self.0.ledger_mut();
        gossip.prefilter(store, keys, link, messages, now)
    }

    /// What to send next on a gossip connection. An error ends the connection.
    pub fn poll_gossip(&mut self, link: LinkId, now: Now, waker: &Waker) -> Poll<Result<Vec<Gossip>>> {
        let is_serving = self.0.check_serving().is_ok();
        let Ledger { store, keys, gossip, .. } = self.0.ledger_mut();
        gossip.poll(store, keys, link, is_serving, now, waker)
    }
}
