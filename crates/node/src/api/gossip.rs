//! One gossip connection, from either end.

use std::sync::Arc;

use caseledger_ledger::{Core, End, LinkId, Reader};
use caseledger_proto as pb;
use caseledger_shared::{identity::Manifest, messages::Gossip, refusal::Result, require};
use futures_util::Stream;

use crate::{
    call_error::CallError,
    runtime::{Node, is_store_failure},
};

const BATCH_MESSAGES_MAX: usize = 1024;

/// A gossip connection with the node that has proved a key. Dropping it closes it.
pub struct Gossiper<C: Core> {
    node: Arc<Node<C>>,
    id: LinkId,
}

impl<C: Core> Drop for Gossiper<C> {
    fn drop(&mut self) {
        self.node.peek(|core, _| core.close_gossip(self.id));
    }
}

impl<C: Core> Gossiper<C> {
    /// `end` is this node's, if the peer takes summaries.
    pub fn open(node: Arc<Node<C>>, peer: &Manifest, end: Option<End>) -> Arc<Self> {
        let id = node.new_link_id();
        node.peek(|core, _| core.open_gossip(id, peer, end));
        Arc::new(Self { node, id })
    }

    /// All that this node has to say, as it comes up. It ends only with a failure.
    pub fn batches(self: Arc<Self>) -> impl Stream<Item = Result<pb::GossipBatch, CallError>> {
        async_stream::try_stream! {
            loop {
                for messages in self.next_messages().await?.chunks(BATCH_MESSAGES_MAX) {
                    yield pb::GossipBatch { messages: messages.to_vec(), taken: 0 };
                }
            }
        }
    }

    pub async fn receive(&self, batch: pb::GossipBatch) -> Result<()> {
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
            if !verified.is_empty()
                && let Err(refusal) = self.node.apply(|core, now| core.accept_gossip(self.id, verified, now)).await
                && !is_store_failure(&refusal)
            {
                return Err(refusal);
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn next_messages(&self) -> Result<Vec<pb::GossipMessage>> {
        let mut own = None;
        let poll = |core: &mut Reader<'_, C>, now, waker: &_| {
            own = Some(core.ledger().keys.identity().manifest().master_key);
            core.poll_gossip(self.id, now, waker)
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
