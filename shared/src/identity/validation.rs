//! Validations: a validator's signature on a position in a case.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use super::{
    keys::{PublicKey, Signature},
    manifest::UncheckedManifest,
    own::Identity,
};
use crate::{
    chain::{CaseId, Entry, Hash, Hex, Position, Seed},
    refusal::Result,
    require,
};

const DOMAIN: &str = "caseledger/validation/v1\n";

/// A validation whose signature has not been checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct UncheckedValidation {
    #[serde(rename = "type")]
    pub kind: ValidationType,
    pub case_id: CaseId,
    pub genesis_hash: Hash,
    pub ledger_position: Position,
    pub master_key: PublicKey,
    pub sequence: u32,
    pub signing_key: PublicKey,
    pub signature: Signature,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ValidationType {
    Validation,
}

impl UncheckedValidation {
    /// The domain tag, and the RFC 8785 form of every member but the signature.
    fn signed_bytes(&self) -> String {
        let Self { case_id, genesis_hash, ledger_position, master_key, sequence, signing_key, .. } = self;
        format!(
            r#"{DOMAIN}{{"caseId":"{case_id}","genesisHash":"{genesis_hash}","ledgerPosition":{ledger_position},"masterKey":"{master_key}","sequence":{sequence},"signingKey":"{signing_key}","type":"Validation"}}"#
        )
    }

    pub fn verify(self) -> Result<Validation> {
        let verifies = self.signing_key.verifies(self.signed_bytes().as_bytes(), &self.signature);
        require!(verifies, BadProof, "the signature on the validation of entry {} does not verify", self.index());
        Ok(Validation(self))
    }

    /// For one that this node verified before it stored it, and that has passed its checksum since.
    pub fn assume_verified(self) -> Validation {
        Validation(self)
    }

    pub fn index(&self) -> i32 {
        self.ledger_position.index
    }

    /// Whether `manifest` is the one that names this validation's keys.
    pub fn is_under(&self, manifest: &UncheckedManifest) -> bool {
        (manifest.master_key, manifest.sequence, manifest.signing_key)
            == (self.master_key, self.sequence, Some(self.signing_key))
    }
}

/// A validation that its signing key has signed. Whether that key is its master's is for a manifest to say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Validation(UncheckedValidation);

impl Deref for Validation {
    type Target = UncheckedValidation;

    fn deref(&self) -> &UncheckedValidation {
        &self.0
    }
}

impl Identity {
    pub fn validate(&self, seed: &Seed, position: Position) -> Validation {
        let mut validation = UncheckedValidation {
            kind: ValidationType::Validation,
            case_id: seed.case,
            genesis_hash: seed.genesis().hash,
            ledger_position: position,
            master_key: self.manifest().master_key,
            sequence: self.manifest().sequence,
            signing_key: self.key().public(),
            signature: Hex([0; 64]),
        };
        validation.signature = self.key().sign(validation.signed_bytes().as_bytes());
        Validation(validation)
    }
}

/// Follows the proof that one master has signed two positions which cannot lie on one chain. The proof is the entries
/// after `low`'s index, up to `high`, on `high`'s chain. Positions of one index, or of two geneses, need none.
pub struct ForkProof {
    low: Position,
    high: Position,
    /// Where `high`'s chain has been followed to.
    reached: Option<Position>,
    is_evident: bool,
}

impl ForkProof {
    pub fn new(low: &Validation, high: &Validation) -> Result<Self> {
        require!(
            (low.case_id, low.master_key) == (high.case_id, high.master_key),
            BadProof,
            "the two validations are not one master's in one case"
        );
        let is_evident = low.genesis_hash != high.genesis_hash
            || low.index() == high.index() && low.ledger_position != high.ledger_position;
        Ok(Self { low: low.ledger_position, high: high.ledger_position, reached: None, is_evident })
    }

    pub fn follow(&mut self, entry: &Entry) -> Result<()> {
        let before = entry.predecessor();
        let follows =
            self.reached.map_or(before.index == self.low.index && before != self.low, |reached| before == reached);
        require!(follows, BadProof, "entry {} does not continue the evidence", entry.index);
        self.reached = Some(entry.position());
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.reached.map_or(self.is_evident, |reached| reached == self.high)
    }
}
