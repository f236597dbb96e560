//! The actors that the manager serves.

use std::{collections::BTreeMap, ops::Bound};

use caseledger_shared::{
    chain::{ActorId, Now},
    core::{Base, Core},
    refusal,
    refusal::Result,
    require,
    trust::{Grant, Manifest},
};
use serde::{Deserialize, Serialize};

use super::Manager;

const ACTORS: &str = "actor/";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Enrolment {
    /// A reporter may name it as a new case's owner.
    pub takes_reports: bool,
}

#[derive(Default)]
pub(super) struct Enrolled {
    terms: BTreeMap<ActorId, Enrolment>,
    /// By [`ActorId::address`]. Only a log of release 0.1, or a revocation, leaves two at one address.
    spellings: BTreeMap<String, Vec<ActorId>>,
}

impl Enrolled {
    pub fn load(base: &Base) -> Result<Self> {
        let mut enrolled = Self::default();
        enrolled.insert(base.actor().clone(), Enrolment::default());
        for (actor, enrolment) in base.store.scan_all(ACTORS)? {
            enrolled.insert(actor.parse()?, enrolment);
        }
        Ok(enrolled)
    }

    fn insert(&mut self, actor: ActorId, enrolment: Enrolment) {
        if self.terms.insert(actor.clone(), enrolment).is_none() {
            self.spellings.entry(actor.address()).or_default().push(actor);
        }
    }

    pub fn get(&self, actor: &ActorId) -> Option<Enrolment> {
        self.terms.get(actor).copied()
    }
}

impl Manager {
    pub fn check_operator(&self, caller: &Grant) -> Result<()> {
        require!(
            caller.actor == *self.base.actor(),
            NotOperator,
            "only the operator, {}, may do this",
            self.base.actor()
        );
        Ok(())
    }

    /// Enrols the actor. If it is enrolled already and no `enrolment` is given, its terms stay as they are.
    pub fn enrol(&mut self, manifest: &Manifest, enrolment: Option<Enrolment>, now: Now) -> Result<()> {
        let actor = &manifest.actor;
        if self.seatable(actor).is_none()
            && !manifest.is_revocation()
            && let Some(twin) = self.twin_of(actor)
        {
            return Err(refusal!(
                KeyInUse,
                "{actor} reads the same as {twin}, which is enrolled; use that identity, or give this one another URI"
            ));
        }
        self.enrol_as_it_is(manifest, enrolment, now)
    }

    /// The enrolled actor, not revoked, whose URI is another spelling of this one.
    fn twin_of(&self, actor: &ActorId) -> Option<&ActorId> {
        let spellings = self.enrolled.spellings.get(&actor.address())?;
        spellings.iter().find(|twin| *twin != actor && self.seatable(twin).is_some())
    }

    /// What to add to the refusal of an actor that is not enrolled.
    pub(super) fn twin_hint(&self, actor: &ActorId) -> String {
        self.twin_of(actor).map(|twin| format!("; did you mean {twin}?")).unwrap_or_default()
    }

    /// Like [`Manager::enrol`], for an actor that has a seat already, and so is taken even beside a twin.
    pub(super) fn enrol_as_it_is(&mut self, manifest: &Manifest, enrolment: Option<Enrolment>, now: Now) -> Result<()> {
        let (actor, wallet) = (&manifest.actor, self.base.wallet());
        require!(
            wallet.is_listed(&manifest.master_key) || wallet.of_actor(actor).is_none_or(Manifest::is_revocation),
            KeyInUse,
            "{actor} is enrolled with another master key; submit that key's revocation first"
        );
        require!(
            enrolment.is_none() || !wallet.of_master(&manifest.master_key).is_some_and(Manifest::is_revocation),
            KeyInUse,
            "this master key of {actor} is revoked; make a new identity, with a new --master-key file"
        );
        let is_rival = |held: &Manifest| (&held.actor, held.sequence) == (actor, manifest.sequence) && held != manifest;
        require!(
            enrolment.is_none() || !wallet.of_master(&manifest.master_key).is_some_and(is_rival),
            KeyInUse,
            "{actor} has another manifest with the sequence {} here, which stays in force; rotate to replace it",
            manifest.sequence
        );
        self.base.list(manifest)?;
        let before = self.enrolled.get(actor);
        let enrolment = enrolment.or(before).unwrap_or_default();
        if before != Some(enrolment) {
            self.enrolled.insert(actor.clone(), enrolment);
            self.base.store.put(format!("{ACTORS}{actor}"), &enrolment);
        }
        self.follow_up_keys(now)
    }

    pub(super) fn absorb_enrolment(&mut self, name: &str) -> Result<()> {
        if let Some(actor) = name.strip_prefix(ACTORS)
            && let Some(enrolment) = self.base.store.get(name)?
        {
            self.enrolled.insert(actor.parse()?, enrolment);
        }
        Ok(())
    }

    pub(super) fn enrolled_manifest(&self, actor: &ActorId) -> Option<&Manifest> {
        self.base.wallet().of_actor(actor)
    }

    /// The manifest with which an actor can take a seat.
    pub(super) fn seatable(&self, actor: &ActorId) -> Option<Manifest> {
        self.enrolled_manifest(actor).filter(|manifest| !manifest.is_revocation()).cloned()
    }

    /// The enrolled actors from `from` on.
    pub fn actors(&self, from: Bound<&str>) -> impl Iterator<Item = (&Manifest, Enrolment)> {
        let actors = self.enrolled.terms.range::<str, _>((from, Bound::Unbounded));
        actors.filter_map(|(actor, enrolment)| Some((self.enrolled_manifest(actor)?, *enrolment)))
    }
}
