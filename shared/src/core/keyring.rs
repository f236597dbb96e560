//! A node's wallet, kept in its log, and the masters that its configuration vouches for.

use super::Base;
use crate::{
    chain::ActorId,
    refusal::Result,
    require,
    trust::{Identity, Manifest, Policy, PublicKey},
};

/// Every manifest that was ever retained, since a validation is proved by the manifest of its day.
const MANIFESTS: &str = "manifest/";
const LISTED: &str = "listed/";

fn manifest_name(master: &PublicKey, sequence: u32) -> String {
    format!("{MANIFESTS}{master}/{sequence:08x}")
}

impl Base {
    pub(super) fn load_wallet(&mut self) -> Result<()> {
        for (_, manifest) in self.store.scan_all::<Manifest>(MANIFESTS)? {
            _ = self.wallet.retain(&manifest)?;
        }
        for revocation in self.announced.clone() {
            let is_newer = self.wallet.retain(&revocation)?;
            self.save(&revocation, is_newer)?;
        }
        // The configuration's masters come first, so that no case can put another in their place.
        for pin in self.pins.clone() {
            self.list_for_now(&pin)?;
        }
        for (_, master) in self.store.scan_all::<PublicKey>(LISTED)? {
            if let Some(manifest) =
                self.wallet.of_master(&master).filter(|listed| !self.contradicts_pin(listed)).cloned()
            {
                self.list_for_now(&manifest)?;
            }
        }
        Ok(())
    }

    /// Follows a fact that another node has written, if it is one of the wallet's.
    pub(super) fn absorb_key(&mut self, name: &str) -> Result<()> {
        if name.starts_with(MANIFESTS)
            && let Some(manifest) = self.store.get::<Manifest>(name)?
            && self.wallet.retain(&manifest)?
        {
            self.has_access_changed = true;
            if manifest.is_revocation() {
                // The other node may stop before all the actor's cases have recorded it.
                self.rebound.push(manifest.actor.clone());
                self.relay_revocation(&manifest)?;
            }
        } else if let Some(master) = name.strip_prefix(LISTED)
            && let Some(manifest) = self.wallet.of_master(&master.parse()?).cloned()
        {
            _ = self.wallet.list(&manifest)?;
        }
        Ok(())
    }

    fn list_for_now(&mut self, manifest: &Manifest) -> Result<()> {
        let before = self.wallet.of_master(&manifest.master_key).map(Manifest::policy);
        let is_newer = self.wallet.list(manifest)?;
        self.note_policy(manifest, before.filter(|_| is_newer));
        self.save(manifest, is_newer)
    }

    /// Not even a revocation lets another master take a pinned actor's place. Only the configuration does.
    pub fn contradicts_pin(&self, manifest: &Manifest) -> bool {
        self.pins.iter().any(|pin| pin.actor == manifest.actor && pin.master_key != manifest.master_key)
    }

    /// Lists a master for good.
    pub fn list(&mut self, manifest: &Manifest) -> Result<()> {
        require!(
            !self.contradicts_pin(manifest),
            KeyInUse,
            "this node's configuration gives {} another master key",
            manifest.actor
        );
        let was_listed = self.wallet.is_listed(&manifest.master_key);
        self.list_for_now(manifest)?;
        let name = format!("{LISTED}{}", manifest.master_key);
        if !was_listed
            || self.pins.iter().any(|pin| pin.master_key == manifest.master_key)
                && self.store.get::<PublicKey>(&name)?.is_none()
        {
            self.store.put(name, &manifest.master_key);
        }
        Ok(())
    }

    /// Takes a manifest from a peer.
    pub fn admit(&mut self, manifest: &Manifest) -> Result<()> {
        let before = self.wallet.of_master(&manifest.master_key).map(Manifest::policy);
        let is_newer = self.wallet.admit(manifest)?;
        self.note_policy(manifest, before.filter(|_| is_newer));
        self.save(manifest, is_newer)
    }

    /// A rotation that changes who must sign has to reach every case, and not only those that the actor acts in.
    fn note_policy(&mut self, manifest: &Manifest, before: Option<Policy>) {
        if before.is_some_and(|before| before != manifest.policy()) {
            self.rebound.push(manifest.actor.clone());
        }
    }

    fn save(&mut self, manifest: &Manifest, is_newer: bool) -> Result<()> {
        if !is_newer {
            return Ok(());
        }
        let is_first = self.store.scan::<Manifest>(&format!("{MANIFESTS}{}/", manifest.master_key), "", 1)?.is_empty();
        self.store.put(manifest_name(&manifest.master_key, manifest.sequence), manifest);
        self.has_access_changed |= !is_first;
        if is_first || manifest.is_revocation() {
            self.rebound.push(manifest.actor.clone());
        }
        if manifest.is_revocation() {
            tracing::info!(actor = %manifest.actor, master = %manifest.master_key, "a master key is revoked");
            self.relay_revocation(manifest)?;
        }
        Ok(())
    }

    /// The actors whose master has been revoked, has first been seen, or has changed its policy since the last call.
    pub fn take_rebound(&mut self) -> Vec<ActorId> {
        std::mem::take(&mut self.rebound)
    }

    pub(super) fn manifest_at(&self, master: &PublicKey, sequence: u32) -> Result<Option<Manifest>> {
        match self.wallet.of_master(master).filter(|retained| retained.sequence == sequence) {
            Some(retained) => Ok(Some(retained.clone())),
            None => self.store.get(&manifest_name(master, sequence)),
        }
    }

    /// Takes the identity files as they are now.
    pub fn adopt(&mut self, identity: Identity) -> Result<()> {
        let (new, old) = (identity.manifest(), self.identity.manifest());
        if new.master_key == old.master_key && new.sequence > old.sequence {
            self.list_for_now(new)?;
            tracing::info!(sequence = new.sequence, "now using the rotated signing key");
            self.identity = identity;
            self.has_access_changed = true;
            self.notary.sweep = self.store.case_ids()?;
            self.announce_own_manifest();
        }
        Ok(())
    }
}
