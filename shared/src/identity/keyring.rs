//! The manifests that a node retains, and the masters that it lists.

use foldhash::{HashMap, HashSet};

use super::{keys::PublicKey, manifest::Manifest};
use crate::{chain::ActorId, refusal::Result, require};

/// - A master's retained sequence never falls, so a revocation is kept for ever.
/// - No key belongs to two masters, and no master to two actors.
#[derive(Default)]
pub struct Keyring {
    retained: HashMap<PublicKey, Manifest>,
    listed: HashSet<PublicKey>,
    /// The master whose tokens count as the actor's.
    masters: HashMap<ActorId, PublicKey>,
    /// The master of every signing key seen.
    signing_keys: HashMap<PublicKey, PublicKey>,
}

impl Keyring {
    /// Lists the manifest's master as the actor's, unless the actor has another that is not revoked, and retains
    /// the manifest if it is newer.
    pub fn list(&mut self, manifest: &Manifest) -> Result<bool> {
        let is_newer = self.retain(manifest)?;
        self.listed.insert(manifest.master_key);
        if self.of_actor(&manifest.actor).is_none_or(Manifest::is_revocation) {
            self.masters.insert(manifest.actor.clone(), manifest.master_key);
        }
        Ok(is_newer)
    }

    /// Takes a manifest from a peer. Strangers must not be able to fill a keyring, so its master must be listed.
    pub fn admit(&mut self, manifest: &Manifest) -> Result<bool> {
        if self.is_listed(&manifest.master_key) { self.retain(manifest) } else { Ok(false) }
    }

    /// Retains the manifest if it is newer, whether or not its master is listed. Returns whether it was, and so must
    /// be saved.
    pub fn retain(&mut self, manifest: &Manifest) -> Result<bool> {
        let (actor, master) = (&manifest.actor, manifest.master_key);
        if let Some(held) = self.retained.get(&master) {
            require!(
                held.actor == *actor,
                KeyInUse,
                "the master key of {actor} is another actor's; make a new identity"
            );
            if manifest.sequence <= held.sequence {
                return Ok(false);
            }
        }
        let is_taken =
            |key| self.retained.contains_key(&key) || self.signing_keys.get(&key).is_some_and(|of| *of != master);
        require!(
            !self.signing_keys.contains_key(&master) && !manifest.signing_key.is_some_and(is_taken),
            KeyInUse,
            "a key of {actor} already serves another actor or purpose; make a new one"
        );
        self.signing_keys.extend(manifest.signing_key.map(|key| (key, master)));
        self.retained.insert(master, manifest.clone());
        Ok(true)
    }

    pub fn retained(&self) -> impl Iterator<Item = &Manifest> {
        self.retained.values()
    }

    pub fn is_listed(&self, master: &PublicKey) -> bool {
        self.listed.contains(master)
    }

    pub fn of_master(&self, master: &PublicKey) -> Option<&Manifest> {
        self.retained.get(master)
    }

    pub fn of_actor(&self, actor: &ActorId) -> Option<&Manifest> {
        self.retained.get(self.masters.get(actor)?)
    }
}
