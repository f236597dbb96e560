//! Manifests, which bind an actor's offline master key to the signing key that its nodes hold, and revocations.
//! The idea is xahaud's.

use std::{
    ops::Deref,
    sync::{Arc, LazyLock},
};

use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use super::keys::{PublicKey, SecretKey, Signature};
use crate::{
    chain::ActorId,
    json::Canonical,
    refusal,
    refusal::{Result, quote},
    require,
};

const MANIFEST_BYTES_MAX: usize = 4096;
const DOMAIN: &str = "caseledger/manifest/v1\n";
/// No later manifest can supersede a revocation.
const REVOKED_SEQUENCE: u32 = u32::MAX;

/// What an actor says about how it takes part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Its replicas co-sign the history of its cases.
    pub validates: bool,
    /// Acts in its name need no proof, so the manager could forge them.
    pub allow_unsigned: bool,
}

/// A manifest whose signatures have not been checked.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct UncheckedManifest {
    #[serde(rename = "type")]
    kind: Kind,
    pub actor: ActorId,
    pub master_key: PublicKey,
    pub sequence: u32,
    /// None in a revocation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signing_key: Option<PublicKey>,
    pub validates: bool,
    allow_unsigned: bool,
    /// Without it, only an actor that validates needs proofs. It is left out wherever that rule gives the same, since
    /// nodes of release 0.1 refuse a manifest that has it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    require_proofs: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    master_signature: Option<Signature>,
    #[serde(skip_serializing_if = "Option::is_none")]
    signature: Option<Signature>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Kind {
    Manifest,
}

/// The same manifests open every case, travel with every validation, and are read back with every case's state.
static VERIFIED: LazyLock<Cache<UncheckedManifest, Manifest>> = LazyLock::new(|| Cache::new(16_384));

impl UncheckedManifest {
    pub fn parse(text: &str) -> Result<Self> {
        require!(text.trim().len() <= MANIFEST_BYTES_MAX, TooLarge, "a manifest is at most {MANIFEST_BYTES_MAX} bytes");
        serde_json::from_str(Canonical::parse(text)?.as_str())
            .map_err(|error| refusal!(BadManifest, "this is not a manifest: {}", quote(&error.to_string())))
    }

    pub fn to_canonical(&self) -> Canonical {
        Canonical::of(self).expect("a manifest is flat, and its one number is small")
    }

    /// Whether an act in the actor's name is refused unless it has a proof.
    pub fn needs_proofs(&self) -> bool {
        self.require_proofs || self.validates && !self.allow_unsigned
    }

    fn signed_bytes(&self) -> Vec<u8> {
        let unsigned = Self { master_signature: None, signature: None, ..self.clone() };
        [DOMAIN, unsigned.to_canonical().as_str()].concat().into_bytes()
    }

    pub fn verify(self) -> Result<Manifest> {
        VERIFIED.get_or_insert_with(&self, || {
            let (actor, bytes) = (&self.actor, self.signed_bytes());
            require!(
                self.sequence > 0 && (self.sequence == REVOKED_SEQUENCE) == self.signing_key.is_none(),
                BadManifest,
                "the manifest of {actor} needs a signing key and a sequence from 1, or no key and the highest sequence"
            );
            require!(
                self.signing_key != Some(self.master_key),
                BadManifest,
                "the manifest of {actor} uses one key as both master and signing key"
            );
            let signers = [(Some(self.master_key), self.master_signature), (self.signing_key, self.signature)];
            let is_signed = signers.iter().all(|signer| match signer {
                (Some(key), Some(signature)) => key.verifies(&bytes, signature),
                (key, signature) => key.is_none() && signature.is_none(),
            });
            require!(is_signed, BadManifest, "a signature on the manifest of {actor} does not verify");
            Ok(Manifest(Arc::new(self.clone())))
        })
    }
}

/// A manifest or revocation whose signatures verify. [`UncheckedManifest::verify`] is the only way to get one:
///
/// ```
/// # use caseledger_shared::identity::{Manifest, UncheckedManifest};
/// fn read(text: &str) -> Manifest {
///     serde_json::from_str::<UncheckedManifest>(text).unwrap().verify().unwrap()
/// }
/// ```
///
/// ```compile_fail,E0277
/// # use caseledger_shared::identity::Manifest;
/// fn read(text: &str) -> Manifest {
///     serde_json::from_str::<Manifest>(text).unwrap()
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest(Arc<UncheckedManifest>);

impl Manifest {
    pub fn parse(text: &str) -> Result<Self> {
        UncheckedManifest::parse(text)?.verify()
    }

    pub fn issue(
        actor: ActorId,
        master: &SecretKey,
        sequence: u32,
        signing: &SecretKey,
        policy: Policy,
    ) -> Result<Self> {
        Self::sign(actor, master, sequence, Some(signing), policy)
    }

    pub fn revocation(actor: ActorId, master: &SecretKey) -> Result<Self> {
        Self::sign(actor, master, REVOKED_SEQUENCE, None, Policy::default())
    }

    fn sign(
        actor: ActorId,
        master: &SecretKey,
        sequence: u32,
        signing: Option<&SecretKey>,
        policy: Policy,
    ) -> Result<Self> {
        let mut manifest = UncheckedManifest {
            kind: Kind::Manifest,
            actor,
            master_key: master.public(),
            sequence,
            signing_key: signing.map(SecretKey::public),
            validates: policy.validates,
            allow_unsigned: policy.allow_unsigned,
            require_proofs: signing.is_some() && !policy.allow_unsigned && !policy.validates,
            master_signature: None,
            signature: None,
        };
        let bytes = manifest.signed_bytes();
        manifest.master_signature = Some(master.sign(&bytes));
        manifest.signature = signing.map(|key| key.sign(&bytes));
        manifest.verify()
    }

    pub fn is_revocation(&self) -> bool {
        self.signing_key.is_none()
    }

    /// Its signing key, unless it is a revocation.
    pub fn live_key(&self) -> Result<PublicKey> {
        self.signing_key.ok_or_else(|| refusal!(KeySuperseded, "the master key of {} is revoked", self.actor))
    }

    pub fn policy(&self) -> Policy {
        Policy { validates: self.validates, allow_unsigned: !self.needs_proofs() }
    }

    pub fn to_json(&self) -> String {
        self.to_canonical().into_string()
    }
}

impl Deref for Manifest {
    type Target = UncheckedManifest;

    fn deref(&self) -> &UncheckedManifest {
        &self.0
    }
}

/// How a case's state holds a manifest in a node's index: as bare fields, which are verified when they are read.
pub(crate) mod compact {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    use super::{Bare, Manifest, UncheckedManifest};

    #[derive(Serialize, Deserialize)]
    struct Fields(#[serde(with = "Bare")] UncheckedManifest);

    pub fn serialize<S: Serializer>(manifest: &Option<Manifest>, serializer: S) -> Result<S::Ok, S::Error> {
        manifest.as_deref().cloned().map(Fields).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Manifest>, D::Error> {
        let fields = Option::<Fields>::deserialize(deserializer)?;
        fields.map(|Fields(unchecked)| unchecked.verify()).transpose().map_err(D::Error::custom)
    }
}

/// A format without names cannot leave a field out.
#[derive(Serialize, Deserialize)]
#[serde(remote = "UncheckedManifest")]
struct Bare {
    kind: Kind,
    actor: ActorId,
    master_key: PublicKey,
    sequence: u32,
    signing_key: Option<PublicKey>,
    validates: bool,
    allow_unsigned: bool,
    require_proofs: bool,
    master_signature: Option<Signature>,
    signature: Option<Signature>,
}
