//! The parts that both cores have, joined: a step here is one that takes several of them.
//!
//! This file opens them and keeps the keys. `cosigning` follows a validation from its signature to the quorum. Each
//! part keeps its own state and invariants, and a core uses it directly wherever one part is enough.

mod cosigning;

use std::collections::BTreeSet;

use anyhow::ensure;
use caseledger_shared::{
    chain::{ActorId, CaseId, NodeId},
    identity::{Identity, Manifest, PublicKey},
    refusal::Result,
};
use serde::{Deserialize, Serialize};

use crate::{
    clock::Belief,
    forks::Forks,
    gossip::Connections,
    keys::{Keys, Setup},
    log_once::LogOnce,
    repair_requests::RepairRequests,
    scheduler::SigningScheduler,
    schema::{Key, Kind},
    store::{Absorbed, CaseStore, Findings},
    validations::Validations,
    view::CaseView,
};

pub struct Ledger {
    pub node: NodeId,
    pub store: CaseStore,
    pub keys: Keys,
    pub gossip: Connections,
    pub scheduler: SigningScheduler,
    pub forks: Forks,
    pub repair_requests: RepairRequests,
    /// The cases that contradicted a pin when they last moved.
    disputed: BTreeSet<CaseId>,
    belief: Belief,
    stale_key: LogOnce,
}

/// Whose log it is.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Owner {
    service: String,
    actor: ActorId,
    master_key: PublicKey,
}

/// The [`crate::Core::SERVICE`] that has written this log.
pub fn service_of(store: &CaseStore) -> Result<Option<String>> {
    Ok(store.get::<Owner>(Key::Owner)?.map(|owner| owner.service))
}

/// Logs what opening the log found, and leaves out the damage that an earlier start has dealt with.
fn new_findings(store: &mut CaseStore) -> Result<Findings> {
    let mut findings = store.take_findings();
    for damage in std::mem::take(&mut findings.damage) {
        if !store.has_dealt_with(&damage)? {
            tracing::error!("the log is damaged or lost from {} to {}", damage.from, damage.to);
            store.note_damage_found(&damage)?;
            findings.damage.push(damage);
        }
    }
    for id in store.cases_to_repair().collect::<Vec<_>>() {
        if let Some((first, last)) = store.case(id)?.and_then(|case| case.highest_missing()) {
            tracing::error!("entries {first} to {last} of {id} are missing; a peer is asked for a copy");
        }
    }
    Ok(findings)
}

impl Ledger {
    /// Refuses the log of another service, actor or master key. Also returns what was newly found wrong with the log.
    pub fn open(mut store: CaseStore, service: &str, setup: Setup) -> anyhow::Result<(Self, Findings)> {
        let manifest = setup.identity.manifest();
        let own = Owner { service: service.into(), actor: manifest.actor.clone(), master_key: manifest.master_key };
        let owner = store.get::<Owner>(Key::Owner)?;
        if let Some(Owner { service: theirs, actor, .. }) = &owner {
            ensure!(
                theirs == service && *actor == own.actor,
                "the data folder is that of a {theirs} of {actor}, and this is a {service} of {}",
                own.actor
            );
        }
        let node = setup.node;
        let mut keys = Keys::load(&mut store, setup)?;
        // There is no connection yet, and each gets the revocations that concern it as it opens.
        keys.take_new_revocations();
        if owner.as_ref() != Some(&own) {
            ensure!(
                owner.is_none_or(|owner| keys
                    .keyring()
                    .of_master(&owner.master_key)
                    .is_some_and(Manifest::is_revocation)),
                "the data folder is that of another master key of {}; give that key's revocation with --revocation",
                own.actor
            );
            store.put(Key::Owner, &own);
        }
        let findings = new_findings(&mut store)?;
        let mut scheduler = SigningScheduler::default();
        scheduler.look_at_all(keys.actor());
        let ledger = Self {
            node,
            forks: Forks::load(&store)?,
            store,
            keys,
            gossip: Connections::default(),
            scheduler,
            repair_requests: RepairRequests::default(),
            disputed: BTreeSet::new(),
            belief: Belief::default(),
            stale_key: LogOnce::default(),
        };
        Ok((ledger, findings))
    }

    /// The case as `actor` may see it. It is the same refusal whether there is no such case, or the actor may not know
    /// of it.
    pub fn view<'a>(&'a mut self, case: CaseId, actor: &'a ActorId) -> Result<CaseView<'a>> {
        CaseView::open(&mut self.store, &self.keys, case, actor)
    }

    /// Like [`Ledger::view`], with nothing in place of a refusal.
    pub fn try_view<'a>(&'a mut self, case: CaseId, actor: &'a ActorId) -> Result<Option<CaseView<'a>>> {
        CaseView::try_open(&mut self.store, &self.keys, case, actor)
    }

    pub fn validations(&mut self) -> Validations<'_> {
        Validations::new(&mut self.store, &self.keys)
    }

    pub fn belief(&self) -> Belief {
        self.belief
    }

    pub fn set_belief(&mut self, belief: Belief) {
        self.belief = belief;
        self.keys.note_access_changed();
    }

    /// Lists a master for good, so that its later manifests are taken from peers.
    pub fn list(&mut self, manifest: &Manifest) -> Result<()> {
        self.keys.list(&mut self.store, manifest)?;
        self.relay_revocations()
    }

    /// Takes a manifest from a peer, if its master is listed.
    pub fn admit_manifest(&mut self, manifest: &Manifest) -> Result<()> {
        self.keys.admit(&mut self.store, manifest)?;
        self.relay_revocations()
    }

    /// Takes the identity files as they are now. After a rotation, every case is signed again.
    pub fn adopt(&mut self, identity: Identity) -> Result<()> {
        if self.keys.adopt(&mut self.store, identity)? {
            self.scheduler.look_at_all(self.keys.actor());
            self.gossip.announce_own_manifest(&self.keys);
        }
        Ok(())
    }

    fn relay_revocations(&mut self) -> Result<()> {
        for tombstone in self.keys.take_new_revocations() {
            self.gossip.note_revocation(&self.keys, tombstone);
            let slice = self.store.begin_slice();
            self.gossip.relay_revocations(&mut self.store, slice)?;
        }
        Ok(())
    }

    /// Follows the keys and validations that another node has written to the log that they share.
    pub fn absorb(&mut self, absorbed: &Absorbed) -> Result<()> {
        for change in &absorbed.changes {
            match change.kind {
                Kind::Manifest => self.keys.absorb_manifest(&self.store, change)?,
                Kind::Listed => self.keys.absorb_listed(change)?,
                Kind::Validation => self.absorb_validation(change)?,
                _ => {}
            }
        }
        self.relay_revocations()
    }
}
