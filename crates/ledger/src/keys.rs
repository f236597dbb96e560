//! A node's identity, its keyring as the log keeps it, and the masters that its configuration vouches for.

use caseledger_shared::{
    case::CaseState,
    chain::{ActorId, NodeId},
    identity::{Identity, Keyring, Manifest, PublicKey, UncheckedManifest},
    refusal::Result,
    require,
};
use serde::de::IgnoredAny;

use crate::{
    schema::{Key, Kind, Prefix},
    store::{CaseStore, Change},
};

/// What a node is told at its start.
#[derive(Clone)]
pub struct Setup {
    pub identity: Identity,
    pub node: NodeId,
    /// The manifest of the manager of the node's cases. A manager gives its own.
    pub manager: Manifest,
    /// Other actors whose master keys its operator vouches for.
    pub pins: Vec<Manifest>,
    pub revocations: Vec<Manifest>,
    pub disclosure: Disclosure,
}

/// What a node may tell its peers beyond what their cases show them. By default, nothing.
#[derive(Clone, Copy, Default)]
pub struct Disclosure {
    /// Which actors it knows is no secret.
    pub names_any_actor: bool,
    /// A participant that may not see the position that it has signed gets its signature on the cut-off.
    pub signs_cut_offs: bool,
}

pub struct Keys {
    identity: Identity,
    manager: Manifest,
    /// Its own manifest, its manager's, and the setup's others.
    pins: Vec<Manifest>,
    /// The setup's revocations.
    announced: Vec<Manifest>,
    disclosure: Disclosure,
    keyring: Keyring,
    changed_masters: Vec<ActorId>,
    /// Those that gossip has still to pass on.
    new_revocations: Vec<Manifest>,
    /// Whether tokens that counted before may have stopped counting.
    has_access_changed: bool,
}

impl Keys {
    pub(crate) fn load(store: &mut CaseStore, setup: Setup) -> Result<Self> {
        let Setup { identity, manager, pins, revocations, disclosure, .. } = setup;
        let mut keys = Self {
            pins: [identity.manifest().clone(), manager.clone()].into_iter().chain(pins).collect(),
            identity,
            manager,
            announced: revocations,
            disclosure,
            keyring: Keyring::default(),
            changed_masters: Vec::new(),
            new_revocations: Vec::new(),
            has_access_changed: false,
        };
        for (_, text) in store.scan_all::<String>(&Prefix::all(Kind::Manifest))? {
            keys.keyring.retain(&Manifest::parse(&text)?)?;
        }
        for revocation in keys.announced.clone() {
            if keys.keyring.retain(&revocation)? {
                keys.save(store, &revocation)?;
            }
        }
        // The configuration's masters come first, so that no case can put another in their place.
        for pin in keys.pins.clone() {
            keys.list_until_restart(store, &pin)?;
        }
        for (_, master) in store.scan_all::<PublicKey>(&Prefix::all(Kind::Listed))? {
            if let Some(manifest) = keys.keyring.of_master(&master).cloned()
                && !keys.contradicts_pin(&manifest)
            {
                keys.list_until_restart(store, &manifest)?;
            }
        }
        Ok(keys)
    }

    pub fn actor(&self) -> &ActorId {
        self.identity.actor()
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The manager's manifest, as the configuration has it.
    pub fn manager(&self) -> &Manifest {
        &self.manager
    }

    pub fn keyring(&self) -> &Keyring {
        &self.keyring
    }

    pub fn disclosure(&self) -> Disclosure {
        self.disclosure
    }

    pub(crate) fn announced(&self) -> &[Manifest] {
        &self.announced
    }

    /// Whether this node's manifest is still its master's newest.
    pub fn may_sign(&self) -> bool {
        let own = self.identity.manifest();
        self.keyring.of_master(&own.master_key).is_some_and(|retained| retained.sequence == own.sequence)
    }

    /// Not even a revocation lets another master take a pinned actor's place. Only the configuration does.
    pub fn contradicts_pin(&self, manifest: &Manifest) -> bool {
        self.pins.iter().any(|pin| pin.actor == manifest.actor && pin.master_key != manifest.master_key)
    }

    /// Why this node does not trust a case: its ledger binds a pinned actor to another master, or has another manager.
    /// The manager writes the manifests into the ledger, so it could seat a master of its own under another's URI.
    pub fn dispute(&self, state: &CaseState) -> Option<String> {
        if let Some(seated) = state.manager().filter(|seated| seated.actor != self.manager.actor) {
            return Some(format!("the case's manager is {}, not {}", seated.actor, self.manager.actor));
        }
        self.pins.iter().find_map(|pin| {
            let seated = state.participant(&pin.actor)?.manifest.as_ref()?.master_key;
            (seated != pin.master_key).then(|| {
                format!("the ledger binds {} to the master key {seated}, not to {}", pin.actor, pin.master_key)
            })
        })
    }

    /// Whether the manifest claims to be newer than the retained one of a listed master.
    pub(crate) fn could_admit(&self, manifest: &UncheckedManifest) -> bool {
        self.keyring.is_listed(&manifest.master_key)
            && self.keyring.of_master(&manifest.master_key).is_none_or(|retained| retained.sequence < manifest.sequence)
    }

    /// The retained manifest, if `manifest` is strictly below it. Its signatures need no check: a forged one can draw
    /// only what a true one could, and the repair ledger bounds that.
    pub fn correction_of(&self, manifest: &UncheckedManifest) -> Option<Manifest> {
        self.keyring.of_master(&manifest.master_key).filter(|retained| manifest.sequence < retained.sequence).cloned()
    }

    pub(crate) fn manifest_at(&self, store: &CaseStore, master: PublicKey, sequence: u32) -> Result<Option<Manifest>> {
        match self.keyring.of_master(&master).filter(|retained| retained.sequence == sequence) {
            Some(retained) => Ok(Some(retained.clone())),
            None => store.get::<String>(Key::Manifest(master, sequence))?.as_deref().map(Manifest::parse).transpose(),
        }
    }

    /// Lists a master for good, so that its later manifests are taken from peers.
    pub(crate) fn list(&mut self, store: &mut CaseStore, manifest: &Manifest) -> Result<()> {
        require!(
            !self.contradicts_pin(manifest),
            KeyInUse,
            "this node's configuration gives {} another master key",
            manifest.actor
        );
        let master = manifest.master_key;
        let was_listed = self.keyring.is_listed(&master);
        self.list_until_restart(store, manifest)?;
        let is_pinned = self.pins.iter().any(|pin| pin.master_key == master);
        if !was_listed || is_pinned && store.get::<PublicKey>(Key::Listed(master))?.is_none() {
            store.put(Key::Listed(master), &master);
        }
        Ok(())
    }

    fn list_until_restart(&mut self, store: &mut CaseStore, manifest: &Manifest) -> Result<()> {
        self.update(store, manifest, Keyring::list)
    }

    /// Takes a manifest from a peer.
    pub(crate) fn admit(&mut self, store: &mut CaseStore, manifest: &Manifest) -> Result<()> {
        self.update(store, manifest, Keyring::admit)
    }

    /// `take` puts the manifest in the keyring, and says whether it is newer than what was there.
    fn update(
        &mut self,
        store: &mut CaseStore,
        manifest: &Manifest,
        take: fn(&mut Keyring, &Manifest) -> Result<bool>,
    ) -> Result<()> {
        let before = self.keyring.of_master(&manifest.master_key).map(Manifest::policy);
        if !take(&mut self.keyring, manifest)? {
            return Ok(());
        }
        // A rotation that changes who must sign has to reach every case, and not only those that the actor acts in.
        if before.is_some_and(|before| before != manifest.policy()) {
            self.changed_masters.push(manifest.actor.clone());
        }
        self.save(store, manifest)
    }

    fn save(&mut self, store: &mut CaseStore, manifest: &Manifest) -> Result<()> {
        let is_first = store.scan::<IgnoredAny>(&Prefix::manifests_of(&manifest.master_key), "", 1)?.is_empty();
        store.put(Key::Manifest(manifest.master_key, manifest.sequence), &manifest.to_json());
        self.has_access_changed |= !is_first;
        if is_first || manifest.is_revocation() {
            self.changed_masters.push(manifest.actor.clone());
        }
        if manifest.is_revocation() {
            tracing::info!(actor = %manifest.actor, master = %manifest.master_key, "a master key is revoked");
            self.new_revocations.push(manifest.clone());
        }
        Ok(())
    }

    /// Takes the identity files as they are now. Returns whether they hold a rotated key.
    pub(crate) fn adopt(&mut self, store: &mut CaseStore, identity: Identity) -> Result<bool> {
        let (new, old) = (identity.manifest(), self.identity.manifest());
        if new.master_key != old.master_key || new.sequence <= old.sequence {
            return Ok(false);
        }
        self.list_until_restart(store, new)?;
        tracing::info!(sequence = new.sequence, "now using the rotated signing key");
        self.identity = identity;
        self.has_access_changed = true;
        Ok(true)
    }

    /// Follows a manifest that another node has written.
    pub(crate) fn absorb_manifest(&mut self, store: &CaseStore, change: &Change) -> Result<()> {
        let Some(text) = store.get_changed::<String>(change)? else { return Ok(()) };
        let manifest = Manifest::parse(&text)?;
        if self.keyring.retain(&manifest)? {
            self.has_access_changed = true;
            if manifest.is_revocation() {
                // The other node may stop before all the actor's cases have recorded it.
                self.changed_masters.push(manifest.actor.clone());
                self.new_revocations.push(manifest);
            }
        }
        Ok(())
    }

    /// Follows another node's listing of a master.
    pub(crate) fn absorb_listed(&mut self, change: &Change) -> Result<()> {
        if let Some(manifest) = self.keyring.of_master(&change.rest.parse()?).cloned() {
            self.keyring.list(&manifest)?;
        }
        Ok(())
    }

    /// The actors whose master has been revoked, has first been seen, or has changed its policy since the last call.
    pub fn take_changed_masters(&mut self) -> Vec<ActorId> {
        std::mem::take(&mut self.changed_masters)
    }

    pub fn has_changed_masters(&self) -> bool {
        !self.changed_masters.is_empty()
    }

    pub(crate) fn take_new_revocations(&mut self) -> Vec<Manifest> {
        std::mem::take(&mut self.new_revocations)
    }

    /// Has every token checked again.
    pub fn note_access_changed(&mut self) {
        self.has_access_changed = true;
    }

    pub fn take_access_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_access_changed)
    }
}
