//! What a node or a command holds of its actor.

use super::{
    keys::{SecretKey, Signature},
    manifest::Manifest,
};
use crate::{
    chain::{ActorId, Hex},
    refusal::Result,
    require,
};

const CHALLENGE_DOMAIN: &[u8] = b"caseledger/listener/v1\n";

/// A signing key, and the manifest that names it.
#[derive(Clone)]
pub struct Identity {
    manifest: Manifest,
    key: SecretKey,
}

impl Identity {
    pub fn new(manifest: Manifest, key: SecretKey) -> Result<Self> {
        require!(
            manifest.signing_key == Some(key.public()),
            BadManifest,
            "the manifest does not name this signing key"
        );
        Ok(Self { manifest, key })
    }

    pub fn actor(&self) -> &ActorId {
        &self.manifest.actor
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn key(&self) -> &SecretKey {
        &self.key
    }

    /// Proves to a dialling node that this listener holds its key.
    pub fn answer_challenge(&self, nonce: &Hex<32>) -> Signature {
        self.key.sign(&challenge(nonce))
    }
}

impl Manifest {
    #[must_use]
    pub fn answered_challenge(&self, nonce: &Hex<32>, answer: &Signature) -> bool {
        self.signing_key.is_some_and(|key| key.verifies(&challenge(nonce), answer))
    }
}

fn challenge(nonce: &Hex<32>) -> Vec<u8> {
    [CHALLENGE_DOMAIN, nonce.digits().as_bytes()].concat()
}
