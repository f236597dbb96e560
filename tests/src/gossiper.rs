//! One end of `Gossip`, played by a test.

use caseledger_proto::{self as pb, convert::validation_to_wire, gossip_message::Kind};
use caseledger_shared::{
    chain::{Position, Seed},
    identity::{Identity, Manifest, UncheckedManifest},
    refusal::Result,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::{client::Client, soon};

/// A singleton, or a batch.
pub fn manifests<'a>(all: impl IntoIterator<Item = &'a UncheckedManifest>) -> Kind {
    Kind::Manifests(pb::Manifests {
        manifest_json: all.into_iter().map(|manifest| manifest.to_canonical().into_string()).collect(),
    })
}

/// The identity's validation, paired.
pub fn validation(identity: &Identity, seed: &pb::CaseSeed, position: Position) -> pb::Validation {
    validation_to_wire(&identity.validate(&Seed::try_from(seed.clone()).unwrap(), position), Some(identity.manifest()))
}

pub struct Gossiper {
    batches: mpsc::UnboundedSender<pb::GossipBatch>,
    heard: Streaming<pb::GossipBatch>,
    /// What the node opened with.
    pub greeting: Vec<Kind>,
}

impl Gossiper {
    pub async fn connect(client: &Client) -> Self {
        let (batches, sent) = mpsc::unbounded_channel();
        let heard = client.trust().gossip(UnboundedReceiverStream::new(sent)).await.unwrap().into_inner();
        let mut gossiper = Self { batches, heard, greeting: Vec::new() };
        gossiper.greeting = gossiper.next().await.unwrap();
        gossiper
    }

    pub fn send(&self, kinds: impl IntoIterator<Item = Kind>) {
        let messages: Vec<_> = kinds.into_iter().map(|kind| pb::GossipMessage { kind: Some(kind) }).collect();
        messages
            .chunks(1000)
            .for_each(|messages| self.batches.send(pb::GossipBatch { messages: messages.into(), taken: 0 }).unwrap());
    }

    pub async fn next(&mut self) -> Result<Vec<Kind>, Status> {
        let batch = soon("gossip", self.heard.message()).await?.expect("the gossip goes on");
        Ok(batch.messages.into_iter().filter_map(|message| message.kind).collect())
    }

    /// All that the node has said, up to the correction of a stale copy of `retained`, which shows that it has dealt
    /// with all that was sent before. Each master serves for this once per connection.
    pub async fn until_corrected(&mut self, retained: &Manifest) -> Vec<Kind> {
        let (mut stale, mut heard) = ((**retained).clone(), std::mem::take(&mut self.greeting));
        stale.sequence = 0;
        self.send([manifests([&stale])]);
        loop {
            let mut batch = self.next().await.unwrap();
            let correction =
                batch.iter().rposition(|kind| *kind == manifests([&**retained])).map(|place| batch.remove(place));
            heard.extend(batch);
            if correction.is_some() {
                return heard;
            }
        }
    }
}
