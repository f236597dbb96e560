//! The actors that the manager serves.

use std::{collections::BTreeMap, ops::Bound};

use caseledger_ledger::{
    CaseStore, Change, Keys, Ledger,
    schema::{Key, Kind, Prefix},
};
use caseledger_shared::{chain::ActorId, identity::Manifest, refusal, refusal::Result, require};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Enrolment {
    /// A reporter may name it as a new case's owner.
    pub takes_reports: bool,
}

#[derive(Default)]
pub(super) struct Directory {
    terms: BTreeMap<ActorId, Enrolment>,
    /// By [`ActorId::address`]. Only a log of release 0.1, or a revocation, leaves two at one address.
    spellings: BTreeMap<String, Vec<ActorId>>,
}

/// The manifest with which an actor can take a seat.
pub(super) fn seatable<'a>(keys: &'a Keys, actor: &ActorId) -> Option<&'a Manifest> {
    keys.keyring().of_actor(actor).filter(|manifest| !manifest.is_revocation())
}

impl Directory {
    pub fn load(ledger: &Ledger) -> Result<Self> {
        let mut directory = Self::default();
        directory.insert(ledger.keys.actor().clone(), Enrolment::default());
        for (actor, enrolment) in ledger.store.scan_all(&Prefix::all(Kind::Actor))? {
            directory.insert(actor.parse()?, enrolment);
        }
        Ok(directory)
    }

    fn insert(&mut self, actor: ActorId, enrolment: Enrolment) {
        if self.terms.insert(actor.clone(), enrolment).is_none() {
            self.spellings.entry(actor.address()).or_default().push(actor);
        }
    }

    pub fn get(&self, actor: &ActorId) -> Option<Enrolment> {
        self.terms.get(actor).copied()
    }

    /// Enrols the actor. If it is enrolled already and no `enrolment` is given, its terms stay as they are.
    pub fn enrol(&mut self, ledger: &mut Ledger, manifest: &Manifest, enrolment: Option<Enrolment>) -> Result<()> {
        let actor = &manifest.actor;
        if seatable(&ledger.keys, actor).is_none()
            && !manifest.is_revocation()
            && let Some(twin) = self.twin_of(&ledger.keys, actor)
        {
            return Err(refusal!(
                KeyInUse,
                "{actor} reads the same as {twin}, which is enrolled; use that identity, or give this one another URI"
            ));
        }
        self.enrol_as_it_is(ledger, manifest, enrolment)
    }

    /// The enrolled actor, not revoked, whose URI is another spelling of this one.
    fn twin_of(&self, keys: &Keys, actor: &ActorId) -> Option<&ActorId> {
        let spellings = self.spellings.get(&actor.address())?;
        spellings.iter().find(|twin| *twin != actor && seatable(keys, twin).is_some())
    }

    /// What to add to the refusal of an actor that is not enrolled.
    pub fn twin_hint(&self, keys: &Keys, actor: &ActorId) -> String {
        self.twin_of(keys, actor).map(|twin| format!("; did you mean {twin}?")).unwrap_or_default()
    }

    /// Like [`Directory::enrol`], for an actor that has a seat already, and so is taken even beside a twin.
    pub fn enrol_as_it_is(
        &mut self,
        ledger: &mut Ledger,
        manifest: &Manifest,
        enrolment: Option<Enrolment>,
    ) -> Result<()> {
        let (actor, keyring) = (&manifest.actor, ledger.keys.keyring());
        require!(
            keyring.is_listed(&manifest.master_key) || keyring.of_actor(actor).is_none_or(Manifest::is_revocation),
            KeyInUse,
            "{actor} is enrolled with another master key; submit that key's revocation first"
        );
        require!(
            enrolment.is_none() || !keyring.of_master(&manifest.master_key).is_some_and(Manifest::is_revocation),
            KeyInUse,
            "this master key of {actor} is revoked; make a new identity, with a new --master-key file"
        );
        let is_rival = |held: &Manifest| (&held.actor, held.sequence) == (actor, manifest.sequence) && held != manifest;
        require!(
            enrolment.is_none() || !keyring.of_master(&manifest.master_key).is_some_and(is_rival),
            KeyInUse,
            "{actor} has another manifest with the sequence {} here, which stays in force; rotate to replace it",
            manifest.sequence
        );
        ledger.list(manifest)?;
        let before = self.get(actor);
        let enrolment = enrolment.or(before).unwrap_or_default();
        if before != Some(enrolment) {
            self.insert(actor.clone(), enrolment);
            ledger.store.put(Key::Actor(actor), &enrolment);
        }
        Ok(())
    }

    /// Follows an enrolment that another manager has written.
    pub fn absorb(&mut self, store: &CaseStore, change: &Change) -> Result<()> {
        if let Some(enrolment) = store.get_changed(change)? {
            self.insert(change.rest.parse()?, enrolment);
        }
        Ok(())
    }

    /// The enrolled actors from `from` on.
    pub fn actors<'a>(
        &'a self,
        keys: &'a Keys,
        from: Bound<&str>,
    ) -> impl Iterator<Item = (&'a Manifest, Enrolment)> + use<'a> {
        let actors = self.terms.range::<str, _>((from, Bound::Unbounded));
        actors.filter_map(|(actor, enrolment)| Some((keys.keyring().of_actor(actor)?, *enrolment)))
    }
}
