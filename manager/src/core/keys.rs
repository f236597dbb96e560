//! When a case records an actor's new keys.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use caseledger_shared::{
    case::{Duty, Membership, Participant},
    chain::{ActorId, CaseId, Now},
    refusal::Result,
    trust::{Manifest, Wallet},
};

use super::Manager;

/// Of an actor's newest. One case that comes back is enough, and a rotation must not hold the manager up for long.
const SPREAD_CASES_MAX: usize = 64;
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Keys {
    /// Those that have been recorded since cases last came back.
    pub rotations: BTreeMap<ActorId, Manifest>,
    /// Revoked actors that some of their cases may not show as such, and when to try those again.
    unrecorded: BTreeSet<ActorId>,
    retry_at: Duration,
}

impl Keys {
    /// The last run may have ended while a revocation had to wait.
    pub fn new(wallet: &Wallet) -> Self {
        let mut unrecorded = revoked_actors(wallet);
        unrecorded.retain(|actor| wallet.of_actor(actor).is_some_and(Manifest::is_revocation));
        Self { rotations: BTreeMap::new(), unrecorded, retry_at: Duration::ZERO }
    }
}

/// With those that have come back under a new master.
pub(super) fn revoked_actors(wallet: &Wallet) -> BTreeSet<ActorId> {
    wallet.retained().filter(|manifest| manifest.is_revocation()).map(|manifest| manifest.actor.clone()).collect()
}

impl Manager {
    /// A revocation, or a new master, reaches every case at once and in the same batch, since who may read them depends
    /// on it. Only a case that awaits its nodes' reports gets a revocation later: the wallet shuts the actor out already.
    pub(super) fn record_new_masters(&mut self, now: Now) -> Result<()> {
        let mut actors = BTreeSet::from_iter(self.base.take_rebound());
        if now.uptime >= self.keys.retry_at {
            actors.append(&mut self.keys.unrecorded);
        }
        for actor in actors {
            for (_, case) in self.base.store.cases_of(&actor, "", usize::MAX)? {
                self.record_master(case, &actor, now)?;
            }
        }
        Ok(())
    }

    pub(super) fn record_master(&mut self, id: CaseId, actor: &ActorId, now: Now) -> Result<()> {
        let is_revoked = self.enrolled_manifest(actor).is_some_and(Manifest::is_revocation);
        if is_revoked && self.newer_manifest(id, actor)?.is_some() && self.awaits_reports(id, None, now)? {
            self.keys.unrecorded.insert(actor.clone());
            self.keys.retry_at = now.uptime + RETRY_AFTER;
            return Ok(());
        }
        self.update_key(id, actor, now)
    }

    /// Records what must come before an act of the sender's.
    pub(super) fn record_keys_due(&mut self, id: CaseId, sender: &ActorId, now: Now) -> Result<()> {
        self.keys.unrecorded.clone().iter().try_for_each(|revoked| self.update_key(id, revoked, now))?;
        self.update_members_key(id, sender, now)
    }

    /// A rotation reaches the other cases with the actor's next act in each.
    pub(super) fn record_rotation(&mut self, manifest: &Manifest, now: Now) -> Result<()> {
        let actor = &manifest.actor;
        // Every command of a rotated actor publishes its manifest again.
        if self.keys.rotations.get(actor) == Some(manifest) {
            return Ok(());
        }
        let mut is_done = self.recovery.reason.is_none();
        for (_, case) in self.base.store.cases_of(actor, "", SPREAD_CASES_MAX)? {
            match self.may_write_unasked(case, now)? {
                true => self.update_members_key(case, actor, now)?,
                false => is_done = false,
            }
        }
        self.keys.rotations.extend(is_done.then(|| (actor.clone(), manifest.clone())));
        Ok(())
    }

    /// Like [`Manager::update_key`], but one that has left or been removed draws no entry.
    fn update_members_key(&mut self, id: CaseId, actor: &ActorId, now: Now) -> Result<()> {
        let is_in = |seat: &Participant| matches!(seat.membership, Membership::Joined | Membership::Invited);
        let is_member = self.base.store.case(id)?.is_some_and(|case| case.state.participant(actor).is_some_and(is_in));
        if is_member { self.update_key(id, actor, now) } else { Ok(()) }
    }

    /// Brings what an open case holds of the actor's keys up to the wallet.
    fn update_key(&mut self, id: CaseId, actor: &ActorId, now: Now) -> Result<()> {
        while let Some(newer) = self.newer_manifest(id, actor)? {
            self.write_duty(id, &Duty::UpdateKey(newer), now)?;
        }
        Ok(())
    }

    fn newer_manifest(&mut self, id: CaseId, actor: &ActorId) -> Result<Option<Manifest>> {
        let (store, wallet) = self.base.store_and_wallet();
        let case = store.case(id)?.filter(|case| !case.state.closed && case.incomplete.is_none());
        let held = case.and_then(|case| case.state.participant(actor)?.manifest.as_ref());
        let newer = held.and_then(|held| match held.is_revocation() {
            false => wallet.of_master(&held.master_key).filter(|retained| retained.sequence > held.sequence),
            true => wallet.of_actor(actor).filter(|successor| !successor.is_revocation()),
        });
        Ok(newer.cloned())
    }
}
