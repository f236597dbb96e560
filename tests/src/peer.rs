//! A replica's end of `Sync`, played by a test.

use std::collections::VecDeque;

use caseledger_client::system::random_uuid;
use caseledger_proto::{self as pb, manager_message::Kind as Down, replica_message::Kind as Up};
use caseledger_shared::{chain::Position, refusal::Result};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::{client::Client, soon};

pub struct Peer {
    pub node: String,
    requests: mpsc::UnboundedSender<pb::SyncRequest>,
    responses: Streaming<pb::SyncResponse>,
    arrived: VecDeque<Down>,
}

fn statement(case: &str, position: Option<Position>) -> pb::Statement {
    pb::Statement { case_id: case.into(), ledger_position: position.map(Into::into) }
}

impl Peer {
    /// A new node that claims to hold this many cases.
    pub async fn connect(client: &Client, cases_held: u32) -> Self {
        Self::connect_as(client, &random_uuid().to_string(), cases_held).await
    }

    pub async fn connect_as(client: &Client, node: &str, cases_held: u32) -> Self {
        Self::greet(client, pb::Hello { node_id: node.into(), cases_held, ..Default::default() }).await
    }

    pub async fn greet(client: &Client, hello: pb::Hello) -> Self {
        let (node, (requests, sent)) = (hello.node_id.clone(), mpsc::unbounded_channel());
        requests.send(pb::SyncRequest { hello: Some(hello), ..Default::default() }).unwrap();
        let responses = client.manager().sync(UnboundedReceiverStream::new(sent)).await.unwrap().into_inner();
        Self { node, requests, responses, arrived: VecDeque::new() }
    }

    pub fn send(&self, kind: Up) {
        self.requests
            .send(pb::SyncRequest { messages: vec![pb::ReplicaMessage { kind: Some(kind) }], ..Default::default() })
            .unwrap();
    }

    pub fn read(&self, case: &str, position: Option<Position>) {
        self.send(Up::Read(statement(case, position)));
    }

    pub fn reject(&self, case: &str, position: Option<Position>) {
        self.send(Up::Reject(statement(case, position)));
    }

    pub fn forward(&self, case: &str, activity: &serde_json::Value, stamped_by_node: bool) {
        let act = pb::ForwardedAct { case_id: case.into(), activity_json: activity.to_string(), stamped_by_node };
        self.send(Up::Acts(pb::ForwardedActs { number: 0, acts: vec![act] }));
    }

    pub async fn try_next(&mut self) -> Result<Down, tonic::Status> {
        loop {
            if let Some(message) = self.arrived.pop_front() {
                return Ok(message);
            }
            let response = soon("a message on the link", self.responses.message()).await?.expect("the link stays open");
            self.arrived.extend(response.messages.into_iter().filter_map(|message| message.kind));
        }
    }

    /// All that the manager has to say about what was sent so far, provided that it fits one of its polls.
    pub async fn drain(&mut self) -> Vec<Down> {
        let mut messages = Vec::new();
        // Answers overtake entries within a poll, so it takes a second round to be sure of having them all.
        for _ in 0..2 {
            let unknown = random_uuid().urn().to_string();
            self.read(&unknown, None);
            loop {
                match self.try_next().await.unwrap() {
                    Down::ReadAnswer(answer) if answer.case_id == unknown => break,
                    message => messages.push(message),
                }
            }
        }
        messages
    }

    /// [`Peer::drain`], with each message as a word or two.
    pub async fn heard(&mut self) -> Vec<String> {
        let describe = |message| match message {
            Down::Seed(_) => "seed".into(),
            Down::Announce(entry) => format!("entry {}", entry.log_index()),
            Down::ReadAnswer(answer) => format!("{:?}", answer.standing()),
            Down::Fetch(_) => "fetch".into(),
            Down::Reseed(_) => "reseed".into(),
            Down::HeadToken(_) => "head token".into(),
            Down::Clock(_) => "clock".into(),
            Down::Differences(_) => "differences".into(),
            Down::Progress(_) => "progress".into(),
            Down::Results(results) => match &results.results[0].outcome {
                Some(pb::submit_result::Outcome::Receipt(receipt)) => format!("receipt {:?}", receipt.standing()),
                refusal => format!("{refusal:?}"),
            },
        };
        self.drain().await.into_iter().map(describe).collect()
    }
}
