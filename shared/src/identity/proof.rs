//! W3C Data Integrity proofs on acts, with the cryptosuite `eddsa-jcs-2022`.
//!
//! A proof names its key as a `did:key`, so its signature can be checked before anything is known of the case.
//! Whether that key was the actor's is for `apply` to say.

use super::keys::{PublicKey, SecretKey};
use crate::{
    chain::{Hash, Hex},
    json::{Canonical, Json, Object, json_string},
    refusal,
    refusal::Result,
    require,
};

const FIXED: [(&str, &str); 3] =
    [("cryptosuite", "eddsa-jcs-2022"), ("proofPurpose", "assertionMethod"), ("type", "DataIntegrityProof")];
/// The multicodec prefix of an Ed25519 public key.
const KEY_PREFIX: [u8; 2] = [0xed, 0x01];

/// Returns `document` with a `proof` that covers every other member. `created` is a time as JSON, which the
/// W3C's vectors have and our own proofs leave out.
pub fn sign(document: &Object<'_>, key: &SecretKey, created: Option<Json<'_>>) -> Canonical {
    let multikey = bs58::encode([&KEY_PREFIX[..], &key.public().0.0].concat()).into_string();
    let method = json_string(&format!("did:key:z{multikey}#z{multikey}"));
    let fixed = FIXED.map(|(name, value)| (name, json_string(value)));
    let mut options = Object::default();
    fixed.iter().for_each(|(name, value)| options.set(name, value.json()));
    options.set("verificationMethod", method.json());
    for (name, value) in [("@context", document.get("@context")), ("created", created)] {
        value.into_iter().for_each(|value| options.set(name, value));
    }
    let signature = key.sign(&signed_bytes(document, &options));
    let value = json_string(&format!("z{}", bs58::encode(signature.0).into_string()));
    options.set("proofValue", value.json());
    let (proof, mut signed) = (options.to_canonical(), document.clone());
    signed.set("proof", proof.json());
    signed.to_canonical()
}

/// Returns the key that signed `document`, or nothing if it has no proof.
pub fn verify(document: &Object<'_>) -> Result<Option<PublicKey>> {
    let Some(proof) = document.get("proof") else { return Ok(None) };
    let proof = proof.object().ok_or_else(|| refusal!(BadProof, "`proof` must be one object"))?;
    let text = |name| proof.get(name).and_then(Json::string).unwrap_or_default();
    for (name, value) in FIXED {
        require!(text(name) == value, BadProof, "the proof's `{name}` must be \"{value}\"");
    }
    // The suite would let a document add contexts that the proof does not cover. Here every member is covered.
    require!(
        proof.get("@context").is_none_or(|context| document.get("@context") == Some(context)),
        BadProof,
        "the proof's `@context` must be the activity's"
    );
    let key = did_key(&text("verificationMethod")).ok_or_else(|| {
        refusal!(BadProof, "the proof's `verificationMethod` must be the signing key, as did:key:z6Mk...#z6Mk...")
    })?;
    let verifies = base58(&text("proofValue"))
        .is_some_and(|signature| key.verifies(&signed_bytes(document, &proof), &Hex(signature)));
    require!(
        verifies,
        BadProof,
        "the proof does not verify; sign the activity last, with its stamp and all its members"
    );
    Ok(Some(key))
}

/// The key that the proof names, unchecked.
pub fn claimed_key(document: &Object<'_>) -> Option<PublicKey> {
    did_key(&document.get("proof")?.object()?.get("verificationMethod")?.string()?)
}

fn signed_bytes(document: &Object<'_>, options: &Object<'_>) -> Vec<u8> {
    let hash = |object: &Object<'_>, without| {
        Hash::of(&[object.clone().without(&[without]).to_canonical().as_str().as_bytes()]).0
    };
    [hash(options, "proofValue"), hash(document, "proof")].concat()
}

fn did_key(method: &str) -> Option<PublicKey> {
    let (multikey, _) = method.strip_prefix("did:key:")?.split_once('#').filter(|(key, fragment)| key == fragment)?;
    Some(PublicKey(Hex(base58::<34>(multikey)?.strip_prefix(&KEY_PREFIX)?.try_into().ok()?)))
}

fn base58<const N: usize>(multibase: &str) -> Option<[u8; N]> {
    // Decoding is quadratic, so the length is checked first.
    let digits = multibase.strip_prefix('z').filter(|digits| digits.len() <= 2 * N)?;
    bs58::decode(digits).into_vec().ok()?.try_into().ok()
}
