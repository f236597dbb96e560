//! One gossip connection, from either end.

use std::sync::Arc;

use caseledger_ledger::{Core, LinkId, Reader};
use caseledger_proto as pb;
use caseledger_shared::{identity::Manifest, messages::Gossip, refusal::Result, require};
use tokio::sync::mpsc;
use tonic::Streaming;

use crate::{
    call_error::CallError,
    runtime::{Node, is_store_failure},
};

const BATCH_MESSAGES_MAX: usize = 1024;

/// Closes the connection however it ends.
struct Connection<C: Core> {
    node: Arc<Node<C>>,
    id: LinkId,
}

impl<C: Core> Drop for Connection<C> {
    fn drop(&mut self) {
        self.node.peek(|core, _| core.close_gossip(self.id));
    }
}

/// Gossips with the node that has proved `peer`'s key, until either end fails. `wrap` makes a batch fit `outgoing`.
pub async fn converse<C: Core, T>(
    node: Arc<Node<C>>,
    peer: &Manifest,
    mut incoming: Streaming<pb::GossipBatch>,
    outgoing: mpsc::Sender<T>,
    wrap: fn(pb::GossipBatch) -> T,
) -> Result<(), CallError> {
    let connection = Connection { id: node.new_link_id(), node };
    connection.node.peek(|core, _| core.open_gossip(connection.id, peer));
    let receiving = async {
        while let Some(batch) = incoming.message().await? {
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
            let verified = self.node.peek(|core, now| core.prefilter(self.id, some, now))?.verify();
            // What cannot be stored now comes again, since the connection ends when the disk is back.
            match self.node.apply(|core, now| core.accept_gossip(self.id, verified, now)).await {
                Err(refusal) if is_store_failure(&refusal) => {}
                accepted => accepted?,
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn next_messages(&self) -> Result<Vec<pb::GossipMessage>> {
        let mut own = None;
        let poll = |core: &mut Reader<'_, C>, _, waker: &_| {
            own = Some(core.ledger().keys.identity().manifest().master_key);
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
