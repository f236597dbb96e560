//! When a case records an actor's new keys.

use caseledger_ledger::{Slice, schema::Key};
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
    /// A revocation, a new master or a new policy must reach every case of its actor, since who may read and sign them
    /// depends on it. That is done a slice at a time, and in each case before anything else is written to it. Until
    /// then, and behind a shut gate, the keyring alone shuts the actor out.
    pub fn record_new_masters(&mut self, slice: Slice, now: Now) -> Result<()> {
        self.note_new_masters();
        while self.gate.is_open(self.ledger)
            && slice.has_room(&self.ledger.store)
            && let Some(mut first) = self.backlog.unrecorded.first_entry()
        {
            let actor = first.key().clone();
            let Some(case) = first.get_mut().next(&self.ledger.store)? else {
                first.remove();
                self.ledger.store.forget(Key::Unrecorded(&actor));
                continue;
            };
            // A case that has no permit now is brought up to date when it resumes.
            if let Some(permit) = self.gate.permit(self.ledger, case, now)? {
                self.update_key(&permit, &actor)?;
            }
        }
        Ok(())
    }

    /// Logs whose cases are to be brought up to date, so that a start goes on with that.
    pub fn note_new_masters(&mut self) {
        for actor in self.ledger.keys.take_changed_masters() {
            if !self.ledger.store.cases_of(&actor, "", 1).is_ok_and(|cases| cases.is_empty()) {
                self.backlog.note_unrecorded(&mut self.ledger.store, actor);
            }
        }
    }

    /// Records the revocations and new masters that a case has missed.
    pub(super) fn update_revoked_keys(&mut self, permit: &Permit) -> Result<()> {
        let (store, keyring) = (&mut self.ledger.store, self.ledger.keys.keyring());
        let seats = store.case(permit.case())?.into_iter().flat_map(|case| &case.state.participants);
        let is_revoked = |seat: &&Participant| {
            seat.manifest
                .as_ref()
                .and_then(|held| keyring.of_master(&held.master_key))
                .is_some_and(Manifest::is_revocation)
        };
        let revoked: Vec<_> = seats.filter(is_revoked).map(|seat| seat.actor.clone()).collect();
        revoked.iter().try_for_each(|actor| self.update_key(permit, actor))
    }

    /// Brings one case up to date ahead of its turn.
    pub(super) fn update_before_writing(&mut self, permit: &Permit) -> Result<()> {
        if !self.backlog.to_resume.is_empty() || self.backlog.resuming_all.is_some() {
            self.update_revoked_keys(permit)?;
            self.write_system_acts(permit)?;
        }
        if self.backlog.unrecorded.is_empty() {
            return Ok(());
        }
        let Some(case) = self.ledger.store.case(permit.case())? else { return Ok(()) };
        let seated = self.backlog.unrecorded.keys().filter(|actor| case.state.participant(actor).is_some());
        seated.cloned().collect::<Vec<_>>().iter().try_for_each(|actor| self.update_key(permit, actor))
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
