//! When a case records an actor's new keys.

use std::collections::{BTreeMap, BTreeSet};

use caseledger_shared::{
    case::{Duty, Membership, Participant},
    chain::{ActorId, CaseId, Now},
    refusal::Result,
    trust::{Manifest, Wallet},
};

use super::{Manager, gate::Permit};

/// Of an actor's newest. One case that comes back is enough, and a rotation must not hold the manager up for long.
const SPREAD_CASES_MAX: usize = 64;

pub(super) struct Keys {
    /// Those that have been recorded since cases last came back.
    pub rotations: BTreeMap<ActorId, Manifest>,
    /// Actors whose revocation or new master some of their cases may not show yet.
    unrecorded: BTreeSet<ActorId>,
}

impl Keys {
    /// The last run may have ended while a revocation had to wait.
    pub fn new(wallet: &Wallet) -> Self {
        Self { rotations: BTreeMap::new(), unrecorded: revoked_actors(wallet) }
    }
}

/// With those that have come back under a new master.
pub(super) fn revoked_actors(wallet: &Wallet) -> BTreeSet<ActorId> {
    wallet.retained().filter(|manifest| manifest.is_revocation()).map(|manifest| manifest.actor.clone()).collect()
}

impl Manager {
    /// A revocation, a new master or a new policy reaches every case at once and in the same batch, since who may read
    /// and sign them depends on it. Behind a shut gate it waits, and the wallet alone shuts the actor out.
    pub(super) fn record_new_masters(&mut self, now: Now) -> Result<()> {
        self.keys.unrecorded.extend(self.base.take_rebound());
        while self.is_gate_open()
            && let Some(actor) = self.keys.unrecorded.pop_first()
        {
            for (_, case) in self.base.store.cases_of(&actor, "", usize::MAX)? {
                // A case that has no permit now is brought up to date when it resumes.
                if let Some(permit) = self.permit(case, now)? {
                    self.update_key(&permit, &actor)?;
                }
            }
        }
        Ok(())
    }

    /// A rotation reaches the other cases with the actor's next act in each.
    pub(super) fn record_rotation(&mut self, manifest: &Manifest, now: Now) -> Result<()> {
        let actor = &manifest.actor;
        // Every command of a rotated actor publishes its manifest again.
        if self.keys.rotations.get(actor) == Some(manifest) {
            return Ok(());
        }
        let mut is_done = self.is_gate_open();
        for (_, case) in self.base.store.cases_of(actor, "", SPREAD_CASES_MAX)? {
            match self.permit(case, now)? {
                Some(permit) => self.update_members_key(&permit, actor)?,
                None => is_done = false,
            }
        }
        self.keys.rotations.extend(is_done.then(|| (actor.clone(), manifest.clone())));
        Ok(())
    }

    /// Like [`Manager::update_key`], but one that has left or been removed draws no entry.
    pub(super) fn update_members_key(&mut self, permit: &Permit, actor: &ActorId) -> Result<()> {
        let is_in = |seat: &Participant| matches!(seat.membership, Membership::Joined | Membership::Invited);
        let case = self.base.store.case(permit.case())?;
        let is_member = case.is_some_and(|case| case.state.participant(actor).is_some_and(is_in));
        if is_member { self.update_key(permit, actor) } else { Ok(()) }
    }

    /// Brings what an open case holds of the actor's keys up to the wallet.
    pub(super) fn update_key(&mut self, permit: &Permit, actor: &ActorId) -> Result<()> {
        while let Some(newer) = self.newer_manifest(permit.case(), actor)? {
            self.write_duty(permit, &Duty::UpdateKey(newer))?;
        }
        Ok(())
    }

    fn newer_manifest(&mut self, id: CaseId, actor: &ActorId) -> Result<Option<Manifest>> {
        let (store, wallet) = self.base.store_and_wallet();
        let case = store.case(id)?.filter(|case| !case.state.closed);
        let held = case.and_then(|case| case.state.participant(actor)?.manifest.as_ref());
        let newer = held.and_then(|held| match held.is_revocation() {
            false => wallet.of_master(&held.master_key).filter(|retained| retained.sequence > held.sequence),
            true => wallet.of_actor(actor).filter(|successor| !successor.is_revocation()),
        });
        Ok(newer.cloned())
    }
}
