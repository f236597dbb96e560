//! A node's wallet, kept in its log.

use super::Base;
use crate::{
    refusal::Result,
    trust::{Admission, Identity, Manifest, PublicKey},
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
            // One that the wallet refused when it came is kept only to prove old validations.
            _ = self.wallet.retain(&manifest);
        }
        self.pin(&self.identity.manifest().clone())?;
        Ok(())
    }

    /// Lists the masters that were listed for good. Call it after those of the configuration, which come first.
    pub fn load_listed(&mut self) -> Result<()> {
        for (_, master) in self.store.scan_all::<PublicKey>(LISTED)? {
            if let Some(manifest) = self.wallet.of_master(&master).cloned() {
                _ = self.wallet.list(&manifest)?;
            }
        }
        Ok(())
    }

    /// Lists a master for as long as this process runs.
    pub fn pin(&mut self, manifest: &Manifest) -> Result<()> {
        let admission = self.wallet.list(manifest)?;
        self.save(manifest, admission);
        Ok(())
    }

    /// Lists a master for good.
    pub fn list(&mut self, manifest: &Manifest) -> Result<()> {
        self.pin(manifest)?;
        let name = format!("{LISTED}{}", manifest.master_key);
        if self.store.get::<PublicKey>(&name)?.is_none() {
            self.store.put(name, &manifest.master_key);
        }
        Ok(())
    }

    /// Takes a manifest from a peer.
    pub fn admit(&mut self, manifest: &Manifest) -> Result<Admission> {
        let admission = self.wallet.admit(manifest)?;
        self.save(manifest, admission);
        Ok(admission)
    }

    fn save(&mut self, manifest: &Manifest, admission: Admission) {
        if admission == Admission::Newer {
            self.store.put(manifest_name(&manifest.master_key, manifest.sequence), manifest);
            self.key_epoch += 1;
        }
    }

    /// Takes the identity files as they are now. Returns whether they hold a new manifest.
    pub fn adopt(&mut self, identity: Identity) -> Result<bool> {
        let (new, old) = (identity.manifest(), self.identity.manifest());
        if new.master_key != old.master_key || new.sequence <= old.sequence {
            return Ok(false);
        }
        self.pin(new)?;
        tracing::info!(sequence = new.sequence, "now using the rotated signing key");
        self.identity = identity;
        Ok(true)
    }
}
