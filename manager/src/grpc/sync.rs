//! `Sync`: one replica's link.

use std::{
    sync::Arc,
    task::{Context, Waker},
};

use caseledger_client::system::random_uuid;
use caseledger_ledger::{LinkId, ReadPlan, Reader};
use caseledger_node::{CallError, Credit, Incoming, Memory, Node, Room, count_refusal, duplex};
use caseledger_proto::{
    self as pb,
    convert::{down_to_wire, required, up_from_wire},
};
use caseledger_shared::{
    identity::Grant,
    messages::{Hello, ToManager, ToReplica},
    refusal::Result,
};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::task::yield_now;

use crate::core::{Manager, Outgoing};

/// Other calls get their turn after this many of a link's messages.
const MESSAGES_AT_ONCE: usize = 16;

/// Closes the link however the call ends.
struct Link {
    node: Arc<Node<Manager>>,
    id: LinkId,
    credit: Credit,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.node.peek(|manager, _| manager.role().close_link(self.id));
    }
}

pub fn serve(
    node: Arc<Node<Manager>>,
    grant: Grant,
    credit: Credit,
    memory: Memory,
    mut requests: Incoming,
) -> impl Stream<Item = Result<(pb::Packed, Room), CallError>> {
    async_stream::try_stream! {
        if credit.greets() {
            yield Default::default();
        }
        let (first, room) = requests.next::<pb::SyncRequest>().await?.unwrap_or_default();
        let hello = Hello::try_from(required(first.hello, "hello")?)?;
        let link = Arc::new(Link { id: node.new_link_id(), node, credit });
        link.node.apply(|manager, now| manager.open_link(link.id, grant.clone(), hello, now)).await?;
        let receiving = link.clone().keep_receiving(grant, (first.messages, room), requests);
        let sending = stream::repeat(()).then(|()| link.next_response(&memory)).err_into();
        for await response in duplex(receiving, sending) {
            yield response?;
        }
    }
}

impl Link {
    async fn keep_receiving(
        self: Arc<Self>,
        grant: Grant,
        first: (Vec<pb::ReplicaMessage>, Room),
        mut requests: Incoming,
    ) -> Result<(), CallError> {
        let mut next = Some(first);
        while let Some((messages, room)) = next {
            self.receive(&grant, messages).await?;
            drop(room);
            next = requests.next::<pb::SyncRequest>().await?.map(|(request, room)| {
                self.credit.note_taken(request.taken);
                (request.messages, room)
            });
        }
        Ok(())
    }

    async fn receive(&self, grant: &Grant, messages: Vec<pb::ReplicaMessage>) -> Result<()> {
        for (count, message) in (1..).zip(messages) {
            let message = up_from_wire(message, &grant.actor, self.node.time(), random_uuid)?;
            // After acts, their entries leave while the next proofs are checked, so that the replica need not wait for
            // work.
            let should_yield = message.act_count() > 0 || count % MESSAGES_AT_ONCE == 0;
            match message {
                // An idle link must not make a manager on a shared log take the writer lease.
                ToManager::Clock(wall) => {
                    self.node.peek(|manager, now| manager.role().note_clock(self.id, wall, now))?
                }
                message => self.handle(message).await?,
            }
            if should_yield {
                yield_now().await;
            }
        }
        Ok(())
    }

    async fn handle(&self, message: ToManager) -> Result<()> {
        std::future::poll_fn(|context| {
            self.node.peek(|manager, now| manager.role().poll_room(self.id, now, context.waker()))
        })
        .await?;
        if let ToManager::Acts { acts, .. } = &message {
            self.node.warm(acts.iter().filter_map(|act| act.case)).await;
        }
        let mut next = Some(message);
        while let Some(message) = next.take() {
            self.node.apply(|manager, now| manager.handle(self.id, message, now).map(|rest| next = rest)).await?;
            if next.is_some() {
                yield_now().await;
            }
        }
        Ok(())
    }

    /// Answers go out even with no credit. Otherwise the Reads that wait for them could hold up the report that
    /// brings it.
    async fn next_outgoing(&self) -> Result<Outgoing> {
        let mut regained = std::pin::pin!(self.credit.regained());
        let step = |manager: &mut Reader<'_, Manager>, now, waker: &Waker| match self.credit.is_left()
            || regained.as_mut().poll(&mut Context::from_waker(waker)).is_ready()
        {
            true => manager.role().poll_link(self.id, now, waker),
            false => manager.role().poll_answers(self.id, now, waker),
        };
        self.node.poll(step).await
    }

    async fn next_response(&self, memory: &Memory) -> Result<(pb::Packed, Room)> {
        let Outgoing { head_token, mut messages } = self.next_outgoing().await?;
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
            |message: &ToReplica<ReadPlan>| if let ToReplica::Announce(plan) = message { plan.wire_bytes() } else { 0 };
        let bytes = messages.iter().map(bytes).sum();
        let room = memory.room_to_send(bytes).await;
        let mut response = pb::Packed::new(&(), bytes);
        let read = |plan: ReadPlan| {
            let (case, after) = (plan.case, plan.after);
            let unsend = move |_| self.node.peek(|manager, _| manager.role().unsend(self.id, case, after));
            self.node.read_each(plan).map_while(move |entry| entry.map_err(unsend).ok())
        };
        messages.into_iter().for_each(|message| down_to_wire(message, read, |message| response.push(&message)));
        self.credit.note_sent(response.encoded_len());
        Ok((response, room))
    }
}
