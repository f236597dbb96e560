//! The entries that the manager has still to write of its own accord.

use std::collections::{BTreeMap, BTreeSet};

use caseledger_ledger::{
    CaseStore, CaseWalk,
    schema::{Key, Kind, Prefix},
};
use caseledger_shared::{
    chain::{ActorId, CaseId, Time},
    identity::Manifest,
    refusal::Result,
};

#[derive(Default)]
pub struct Backlog {
    /// When embargoes end. One that has been replaced stays here until its time, and is then passed over.
    pub(super) expiries: BTreeSet<(Time, CaseId)>,
    /// The embargoes that are over and wait for their owner's replica, each with that owner and its end.
    overdue: BTreeMap<CaseId, (ActorId, Time)>,
    /// The same, by owner.
    overdue_of: BTreeMap<ActorId, BTreeSet<(Time, CaseId)>>,
    /// The actors whose revocation, new master or new policy is being recorded, each with how far that has got.
    pub(super) unrecorded: BTreeMap<ActorId, CaseWalk>,
    /// The rotations that have been recorded since cases last came back.
    pub(super) rotations: BTreeMap<ActorId, Manifest>,
    /// Cases that may be owed entries which could not be written at the time: these, and all that the walk comes to.
    pub(super) to_resume: Vec<CaseId>,
    pub(super) resuming_all: Option<CaseWalk>,
    /// Whether the log says that there are such cases.
    pub(super) is_resuming: bool,
    pub(super) appended_at_last_tick: u64,
}

impl Backlog {
    pub fn load(store: &CaseStore, own: &ActorId) -> Result<Self> {
        let mut backlog = Self::default();
        backlog.follow_resuming(store, own)?;
        for (actor, _) in store.scan_all::<bool>(&Prefix::all(Kind::Unrecorded))? {
            backlog.follow_unrecorded(actor.parse()?, true);
        }
        backlog.reload(store).map(|()| backlog)
    }

    /// For when cases may have come back through another manager.
    pub fn reload(&mut self, store: &CaseStore) -> Result<()> {
        self.rotations.clear();

        self.expiries = store.expiries()?.into_iter().collect();
        Ok(())
    }

    pub fn note_unrecorded(&mut self, store: &mut CaseStore, actor: ActorId) {
        store.put(Key::Unrecorded(&actor), &true);
        self.follow_unrecorded(actor, true);
    }

    /// Follows the log, in which any manager may have begun or finished that work.
    pub fn follow_unrecorded(&mut self, actor: ActorId, is_unrecorded: bool) {
        if is_unrecorded {
            self.unrecorded.insert(actor.clone(), CaseWalk::of(actor));
        } else {
            self.unrecorded.remove(&actor);
        }
    }

    /// Has one case resumed, or with none all those of `own`, the manager's actor.
    pub fn note_resumed(&mut self, store: &mut CaseStore, own: &ActorId, case: Option<CaseId>) {
        match case {
            Some(case) => self.to_resume.push(case),
            None => self.resuming_all = Some(CaseWalk::of(own.clone())),
        }
        self.is_resuming = true;
        store.put(Key::Resuming, &true);
    }

    /// The log does not say which cases, so after a start, or at another manager, all are looked at.
    pub fn follow_resuming(&mut self, store: &CaseStore, own: &ActorId) -> Result<()> {
        self.is_resuming = store.get::<bool>(Key::Resuming)?.is_some();
        self.resuming_all = self.is_resuming.then(|| CaseWalk::of(own.clone()));
        Ok(())
    }

    pub fn overdue(&self) -> impl ExactSizeIterator<Item = CaseId> {
        self.overdue.keys().copied()
    }

    /// Returns whether it is the first of that owner's.
    pub(super) fn note_overdue(&mut self, case: CaseId, owner: &ActorId, end: Time) -> bool {
        let is_first = !self.overdue_of.contains_key(owner);
        self.overdue.insert(case, (owner.clone(), end));
        self.overdue_of.entry(owner.clone()).or_default().insert((end, case));
        is_first
    }

    pub(super) fn forget_overdue(&mut self, case: CaseId) {
        let Some((owner, end)) = self.overdue.remove(&case) else { return };
        let of_owner = self.overdue_of.entry(owner.clone()).or_default();
        of_owner.remove(&(end, case));
        if of_owner.is_empty() {
            self.overdue_of.remove(&owner);
        }
    }

    /// Has up to `count` overdue embargoes looked at again, of those that `may_end`.
    pub(super) fn retry_overdue(&mut self, count: usize, may_end: impl Fn(&ActorId, Time) -> bool) {
        let may_end = &may_end;
        let free = self
            .overdue_of
            .iter()
            .flat_map(|(owner, embargoes)| embargoes.iter().take_while(move |(end, _)| may_end(owner, *end)));
        let free: Vec<_> = free.take(count).copied().collect();
        free.iter().for_each(|(_, case)| self.forget_overdue(*case));
        self.expiries.extend(free);
    }

    /// Whether nothing is due at this time. An overdue embargo is looked at again in any case.
    pub fn is_idle(&self, time: Time) -> bool {
        self.expiries.first().is_none_or(|(end, _)| *end > time)
            && self.unrecorded.is_empty()
            && self.to_resume.is_empty()
            && !self.is_resuming
    }
}
