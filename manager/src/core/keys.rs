//! When a case records an actor's new keys.

use caseledger_shared::{
    case::{Duty, Membership, Participant},
    chain::{ActorId, CaseId, Now},
    refusal::Result,
    trust::Manifest,
};

use super::Manager;

/// Of an actor's newest. One case that comes back is enough, and a rotation must not hold the manager up for long.
const SPREAD_CASES_MAX: usize = 64;

impl Manager {
    /// A revocation, or a new master, reaches every case at once and in the same batch, since who may read them depends
    /// on it.
    pub(super) fn record_new_masters(&mut self, now: Now) -> Result<()> {
        for actor in self.base.take_rebound() {
            for (_, case) in self.base.store.cases_of(&actor, "", usize::MAX)? {
                self.update_key(case, &actor, now)?;
            }
        }
        Ok(())
    }

    /// A rotation reaches the other cases with the actor's next act in each.
    pub(super) fn record_rotation(&mut self, manifest: &Manifest, now: Now) -> Result<()> {
        let actor = &manifest.actor;
        // Every command of a rotated actor publishes its manifest again.
        if self.rotations_recorded.get(actor) == Some(manifest) {
            return Ok(());
        }
        let mut is_done = true;
        for (_, case) in self.base.store.cases_of(actor, "", SPREAD_CASES_MAX)? {
            match self.may_write_unasked(case, now)? {
                true => self.update_members_key(case, actor, now)?,
                false => is_done = false,
            }
        }
        self.rotations_recorded.extend(is_done.then(|| (actor.clone(), manifest.clone())));
        Ok(())
    }

    /// Like [`Manager::update_key`], but one that has left or been removed draws no entry.
    pub(super) fn update_members_key(&mut self, id: CaseId, actor: &ActorId, now: Now) -> Result<()> {
        let is_in = |seat: &Participant| matches!(seat.membership, Membership::Joined | Membership::Invited);
        let is_member = self.base.store.case(id)?.is_some_and(|case| case.state.participant(actor).is_some_and(is_in));
        if is_member { self.update_key(id, actor, now) } else { Ok(()) }
    }

    /// Brings what an open case holds of the actor's keys up to the wallet.
    pub(super) fn update_key(&mut self, id: CaseId, actor: &ActorId, now: Now) -> Result<()> {
        loop {
            let (store, wallet) = self.base.store_and_wallet();
            let case = store.case(id)?.filter(|case| !case.state.closed && case.incomplete.is_none());
            let Some(held) = case.and_then(|case| case.state.participant(actor)?.manifest.as_ref()) else {
                return Ok(());
            };
            let newer = match held.is_revocation() {
                false => wallet.of_master(&held.master_key).filter(|retained| retained.sequence > held.sequence),
                true => wallet.of_actor(actor).filter(|successor| !successor.is_revocation()),
            };
            let Some(newer) = newer.cloned() else { return Ok(()) };
            self.write_duty(id, &Duty::UpdateKey(newer), now)?;
        }
    }
}
