//! When a case records an actor's new keys.

use caseledger_shared::{
    case::{Membership, Participant, SystemAct},
    chain::{ActorId, CaseId, Now},
    identity::Manifest,
    refusal::Result,
};

use super::Sequencer;
use crate::core::write_gate::Permit;

/// Of an actor's newest. One case that comes back is enough, and a rotation must not hold the manager up for long.
const SPREAD_CASES_MAX: usize = 64;

impl Sequencer<'_> {
    /// A revocation, a new master or a new policy reaches every case at once and in the same batch, since who may read
    /// and sign them depends on it. Behind a shut gate it waits, and the keyring alone shuts the actor out.
    pub fn record_new_masters(&mut self, now: Now) -> Result<()> {
        self.backlog.unrecorded.extend(self.ledger.keys.take_changed_masters());
        while self.gate.is_open(self.ledger)
            && let Some(actor) = self.backlog.unrecorded.pop_first()
        {
            for (_, case) in self.ledger.store.cases_of(&actor, "", usize::MAX)? {
                // A case that has no permit now is brought up to date when it resumes.
                if let Some(permit) = self.gate.permit(self.ledger, case, now)? {
                    self.update_key(&permit, &actor)?;
                }
            }
        }
        Ok(())
    }

    /// A rotation reaches the other cases with the actor's next act in each.
    pub fn record_rotation(&mut self, manifest: &Manifest, now: Now) -> Result<()> {
        let actor = &manifest.actor;
        // Every command of a rotated actor publishes its manifest again.
        if self.backlog.rotations.get(actor) == Some(manifest) {
            return Ok(());
        }
        let mut is_done = self.gate.is_open(self.ledger);
        for (_, case) in self.ledger.store.cases_of(actor, "", SPREAD_CASES_MAX)? {
            match self.gate.permit(self.ledger, case, now)? {
                Some(permit) => self.update_members_key(&permit, actor)?,
                None => is_done = false,
            }
        }
        self.backlog.rotations.extend(is_done.then(|| (actor.clone(), manifest.clone())));
        Ok(())
    }

    /// Like [`Sequencer::update_key`], but one that has left or been removed draws no entry.
    pub(super) fn update_members_key(&mut self, permit: &Permit, actor: &ActorId) -> Result<()> {
        let is_in = |seat: &Participant| matches!(seat.membership, Membership::Joined | Membership::Invited);
        let case = self.ledger.store.case(permit.case())?;
        let is_member = case.is_some_and(|case| case.state.participant(actor).is_some_and(is_in));
        if is_member { self.update_key(permit, actor) } else { Ok(()) }
    }

    /// Brings what an open case holds of the actor's keys up to the keyring.
    pub(super) fn update_key(&mut self, permit: &Permit, actor: &ActorId) -> Result<()> {
        while let Some(newer) = self.newer_manifest(permit.case(), actor)? {
            self.write_system_act(permit, &SystemAct::UpdateKey(newer))?;
        }
        Ok(())
    }

    fn newer_manifest(&mut self, id: CaseId, actor: &ActorId) -> Result<Option<Manifest>> {
        let (store, keyring) = (&mut self.ledger.store, self.ledger.keys.keyring());
        let case = store.case(id)?.filter(|case| !case.state.closed);
        let held = case.and_then(|case| case.state.participant(actor)?.manifest.as_ref());
        let newer = held.and_then(|held| match held.is_revocation() {
            false => keyring.of_master(&held.master_key).filter(|retained| retained.sequence > held.sequence),
            true => keyring.of_actor(actor).filter(|successor| !successor.is_revocation()),
        });
        Ok(newer.cloned())
    }
}
