//! Ed25519 keys and signatures.

use std::sync::LazyLock;

use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use crate::{chain::Hex, refusal::Result};

pub type Signature = Hex<64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PublicKey(pub Hex<32>);

/// Decompressing a key costs a tenth of a verification, and few keys sign nearly everything.
static DECOMPRESSED: LazyLock<Cache<PublicKey, VerifyingKey>> = LazyLock::new(|| Cache::new(256));

impl PublicKey {
    #[must_use]
    pub fn verifies(&self, message: &[u8], signature: &Signature) -> bool {
        let signature = ed25519_dalek::Signature::from_bytes(&signature.0);
        DECOMPRESSED
            .get_or_insert_with(self, || VerifyingKey::from_bytes(&self.0.0))
            .is_ok_and(|key| key.verify_strict(message, &signature).is_ok())
    }
}

impl std::str::FromStr for PublicKey {
    type Err = crate::refusal::Refusal;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl std::fmt::Display for PublicKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone)]
pub struct SecretKey(SigningKey);

impl SecretKey {
    /// `seed` must be random.
    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self(SigningKey::from_bytes(&seed))
    }

    pub fn seed(&self) -> Hex<32> {
        Hex(self.0.to_bytes())
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(Hex(self.0.verifying_key().to_bytes()))
    }

    pub fn sign(&self, message: &[u8]) -> Signature {
        Hex(self.0.sign(message).to_bytes())
    }
}
