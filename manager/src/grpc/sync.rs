//! `Sync`: one replica's link.

use std::sync::Arc;

use caseledger_client::system::random_uuid;
use caseledger_ledger::{LinkId, ReadPlan};
use caseledger_node::{Answer, CallError, Node, ResponseStream, count_refusal, duplex};
use caseledger_proto::{
    self as pb,
    convert::{down_to_wire, required, up_from_wire},
};
use caseledger_shared::{
    identity::Grant,
    messages::{Hello, ToReplica},
    refusal::Result,
};
use tonic::Streaming;

use crate::core::{Manager, Outgoing};

/// Closes the link however the call ends.
struct Link {
    node: Arc<Node<Manager>>,
    id: LinkId,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.node.peek(|manager, _| manager.role().close_link(self.id));
    }
}

pub fn serve(
    node: Arc<Node<Manager>>,
    grant: Grant,
    mut requests: Streaming<pb::SyncRequest>,
) -> Answer<ResponseStream<pb::Packed>> {
    duplex(async move |responses| {
        let first = requests.message().await?.unwrap_or_default();
        let hello = Hello::try_from(required(first.hello, "hello")?)?;
        let link = Link { id: node.new_link_id(), node };
        link.node.apply(|manager, now| manager.open_link(link.id, grant.clone(), hello, now)).await?;
        let receiving = async {
            link.receive(&grant, first.messages).await?;
            while let Some(request) = requests.message().await? {
                link.receive(&grant, request.messages).await?;
            }
            // grpcurl closes its side at the end of its input, which must not end the output.
            std::future::pending().await
        };
        let sending = async {
            while let Ok(room) = responses.reserve().await {
                room.send(Ok(link.next_response().await?));
            }
            Ok::<(), CallError>(())
        };
        tokio::select! {
            ended = receiving => ended,
            ended = sending => ended,
        }
    })
}

impl Link {
    async fn receive(&self, grant: &Grant, messages: Vec<pb::ReplicaMessage>) -> Result<()> {
        for message in messages {
            let message = up_from_wire(message, &grant.actor, self.node.time(), random_uuid)?;
            std::future::poll_fn(|context| {
                self.node.peek(|manager, now| manager.role().poll_room(self.id, now, context.waker()))
            })
            .await?;
            let has_acts = message.act_count() > 0;
            self.node.apply(|manager, now| manager.handle(self.id, message, now)).await?;
            if has_acts {
                // Their entries leave while the next proofs are checked, so that the replica need not wait for work.
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    async fn next_response(&self) -> Result<pb::Packed> {
        let Outgoing { head_token, mut messages } =
            self.node.poll(|manager, now, waker| manager.role().poll_link(self.id, now, waker)).await?;
        if let Some((blank, last_batch)) = head_token.zip(self.node.last_durable_batch()) {
            messages.insert(0, ToReplica::HeadToken(blank.fill(last_batch)));
        }
        for message in &messages {
            if let ToReplica::Results { results, .. } = message {
                results
                    .iter()
                    .filter_map(|result| result.as_ref().err())
                    .for_each(|refusal| count_refusal(refusal.reason));
            }
        }
        let bytes =
            |message: &ToReplica<ReadPlan>| if let ToReplica::Announce(plan) = message { plan.bytes() } else { 0 };
        let mut response = pb::Packed::new(&(), messages.iter().map(bytes).sum::<usize>() * 5 / 4);
        let read = |plan: ReadPlan| {
            let (case, after) = (plan.case, plan.after);
            let unsend = move |_| self.node.peek(|manager, _| manager.role().unsend(self.id, case, after));
            self.node.read_each(plan).map_while(move |entry| entry.map_err(unsend).ok())
        };
        messages.into_iter().for_each(|message| down_to_wire(message, read, |message| response.push(&message)));
        Ok(response)
    }
}
