//! Validations and gossip, to and from protobuf.

use crate::gossip_message::Kind;

use caseledger_shared::{
    identity::{UncheckedManifest, UncheckedValidation, ValidationType},
    messages::Gossip,
    refusal::{Refusal, Result},
    require,
    summary::Summary,
};

use super::chain::required;
use crate as pb;

const BATCH_MANIFESTS_MAX: usize = 100;

pub fn validation_to_wire(validation: &UncheckedValidation, manifest: Option<&UncheckedManifest>) -> pb::Validation {
    pb::Validation {
        case_id: validation.case_id.to_string(),
        genesis_hash: validation.genesis_hash.to_string(),
        ledger_position: Some(validation.ledger_position.into()),
        master_key: validation.master_key.to_string(),
        sequence: validation.sequence,
        signing_key: validation.signing_key.to_string(),
        signature: validation.signature.to_string(),
        manifest_json: manifest.map(|manifest| manifest.to_canonical().into_string()).unwrap_or_default(),
    }
}

pub fn validation_from_wire(validation: pb::Validation) -> Result<(UncheckedValidation, Option<UncheckedManifest>)> {
    let manifest = Some(&validation.manifest_json)
        .filter(|text| !text.is_empty())
        .map(|text| UncheckedManifest::parse(text))
        .transpose()?;
    let validation = UncheckedValidation {
        kind: ValidationType::Validation,
        case_id: validation.case_id.parse()?,
        genesis_hash: validation.genesis_hash.parse()?,
        ledger_position: required(validation.ledger_position, "ledger_position")?.try_into()?,
        master_key: validation.master_key.parse()?,
        sequence: validation.sequence,
        signing_key: validation.signing_key.parse()?,
        signature: validation.signature.parse()?,
    };
    Ok((validation, manifest))
}

impl From<Gossip> for pb::GossipMessage {
    fn from(message: Gossip) -> Self {
        let kind = match message {
            Gossip::Validation(paired) => Kind::Validation(validation_to_wire(&paired.0, paired.1.as_ref())),
            Gossip::Manifests(all) => Kind::Manifests(pb::Manifests {
                manifest_json: all.iter().map(|each| each.to_canonical().into_string()).collect(),
            }),
            Gossip::Summary(summary) => Kind::Summary(summary.to_bytes()),
            Gossip::Differences(differences) => Kind::Differences(differences.into()),
            Gossip::Want(case) => Kind::WantCaseId(case.to_string()),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<pb::GossipMessage> for Gossip {
    type Error = Refusal;

    fn try_from(message: pb::GossipMessage) -> Result<Self> {
        Ok(match required(message.kind, "kind")? {
            Kind::Validation(validation) => Self::Validation(Box::new(validation_from_wire(validation)?)),
            Kind::Manifests(pb::Manifests { manifest_json: all }) => {
                require!(
                    all.len() <= BATCH_MANIFESTS_MAX,
                    TooLarge,
                    "a batch holds at most {BATCH_MANIFESTS_MAX} manifests"
                );
                Self::Manifests(all.iter().map(|text| UncheckedManifest::parse(text)).collect::<Result<_>>()?)
            }
            Kind::Summary(bytes) => Self::Summary(Summary::from_bytes(&bytes)?),
            Kind::Differences(differences) => Self::Differences(differences.into()),
            Kind::WantCaseId(case) => Self::Want(case.parse()?),
        })
    }
}
