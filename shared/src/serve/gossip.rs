//! One gossip connection, from either end.

use std::sync::Arc;

use caseledger_proto::{self as pb, gossip_message::Kind};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use super::{Node, explain_undecoded, wire::required};
use crate::{
    core::{Core, LinkId},
    protocol::Gossip,
    refusal::{Refusal, Result},
    require,
    trust::{Manifest, UncheckedManifest, UncheckedValidation, ValidationType},
};

const BATCH_MESSAGES_MAX: usize = 1024;
const BATCH_MANIFESTS_MAX: usize = 100;

pub fn validation_to_wire(vote: &UncheckedValidation, manifest: Option<&UncheckedManifest>) -> pb::Validation {
    pb::Validation {
        case_id: vote.case_id.to_string(),
        genesis_hash: vote.genesis_hash.to_string(),
        ledger_position: Some(vote.ledger_position.into()),
        master_key: vote.master_key.to_string(),
        sequence: vote.sequence,
        signing_key: vote.signing_key.to_string(),
        signature: vote.signature.to_string(),
        manifest_json: manifest.map(|manifest| manifest.to_canonical().into_string()).unwrap_or_default(),
    }
}

pub fn validation_from_wire(vote: pb::Validation) -> Result<(UncheckedValidation, Option<UncheckedManifest>)> {
    let manifest = Some(&vote.manifest_json)
        .filter(|text| !text.is_empty())
        .map(|text| UncheckedManifest::parse(text))
        .transpose()?;
    let vote = UncheckedValidation {
        kind: ValidationType::Validation,
        case_id: vote.case_id.parse()?,
        genesis_hash: vote.genesis_hash.parse()?,
        ledger_position: required(vote.ledger_position, "ledger_position")?.try_into()?,
        master_key: vote.master_key.parse()?,
        sequence: vote.sequence,
        signing_key: vote.signing_key.parse()?,
        signature: vote.signature.parse()?,
    };
    Ok((vote, manifest))
}

impl From<Gossip> for pb::GossipMessage {
    fn from(message: Gossip) -> Self {
        let kind = match message {
            Gossip::Validation(paired) => Kind::Validation(validation_to_wire(&paired.0, paired.1.as_ref())),
            Gossip::Manifests(all) => Kind::Manifests(pb::Manifests {
                manifest_json: all.iter().map(|each| each.to_canonical().into_string()).collect(),
            }),
            Gossip::Want(case) => Kind::WantCaseId(case.to_string()),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<pb::GossipMessage> for Gossip {
    type Error = Refusal;

    fn try_from(message: pb::GossipMessage) -> Result<Self> {
        Ok(match required(message.kind, "kind")? {
            Kind::Validation(vote) => Self::Validation(Box::new(validation_from_wire(vote)?)),
            Kind::Manifests(pb::Manifests { manifest_json: all }) => {
                require!(
                    all.len() <= BATCH_MANIFESTS_MAX,
                    TooLarge,
                    "a batch holds at most {BATCH_MANIFESTS_MAX} manifests"
                );
                Self::Manifests(all.iter().map(|text| UncheckedManifest::parse(text)).collect::<Result<_>>()?)
            }
            Kind::WantCaseId(case) => Self::Want(case.parse()?),
        })
    }
}

/// Closes the connection however it ends.
struct Connection<C: Core> {
    node: Arc<Node<C>>,
    id: LinkId,
}

impl<C: Core> Drop for Connection<C> {
    fn drop(&mut self) {
        self.node.step(|core, _| core.base().close_gossip(self.id));
    }
}

/// Gossips with the node that has proved `peer`'s key, until either end fails. `wrap` makes a batch fit `outgoing`.
pub async fn converse<C: Core, T>(
    node: Arc<Node<C>>,
    peer: &Manifest,
    mut incoming: Streaming<pb::GossipBatch>,
    outgoing: mpsc::Sender<T>,
    wrap: fn(pb::GossipBatch) -> T,
) -> Result<(), Status> {
    let connection = Connection { id: node.new_link_id(), node };
    connection.node.step(|core, _| core.base().open_gossip(connection.id, peer));
    let receiving = async {
        while let Some(batch) = incoming.message().await.map_err(explain_undecoded)? {
            connection.receive(batch).await?;
        }
        // grpcurl closes its side at the end of its input, which must not end the output.
        outgoing.closed().await;
        Ok(())
    };
    let sending = async {
        while !outgoing.is_closed() {
            for messages in connection.next_messages().await?.chunks(BATCH_MESSAGES_MAX) {
                _ = outgoing.send(wrap(pb::GossipBatch { messages: messages.to_vec() })).await;
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = receiving => ended,
        ended = sending => ended,
    }
}

impl<C: Core> Connection<C> {
    async fn receive(&self, batch: pb::GossipBatch) -> Result<()> {
        require!(
            batch.messages.len() <= BATCH_MESSAGES_MAX,
            TooLarge,
            "a batch holds at most {BATCH_MESSAGES_MAX} messages"
        );
        // What is malformed draws nothing, and does not cost the rest their place.
        let mut messages = batch.messages.into_iter().flat_map(Gossip::try_from).peekable();
        while messages.peek().is_some() {
            let some = messages.by_ref().take(32).collect();
            let verified = self.node.step(|core, now| core.base().sift(self.id, some, now))?.verify();
            // What cannot be stored now comes again, since the connection ends when the disk is back.
            if let Ok((accepted, _)) = self.node.write(|core, now| core.accept_gossip(self.id, verified, now)).await {
                accepted?;
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn next_messages(&self) -> Result<Vec<pb::GossipMessage>> {
        let mut own = None;
        let poll = |core: &mut C, _, waker: &_| {
            own = Some(core.base().identity().manifest().master_key);
            core.poll_gossip(self.id, waker)
        };
        let messages = self.node.poll(poll).await?;
        if messages
            .iter()
            .any(|message| matches!(message, Gossip::Validation(paired) if Some(paired.0.master_key) == own))
        {
            self.node.raise_high_water().await?;
        }
        Ok(messages.into_iter().map(Into::into).collect())
    }
}
