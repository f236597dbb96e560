//! A replica with no process, port or disk: the real core, on a real link. A thousand of them fit beside a manager.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use anyhow::{Context, Result};
use case_replica::core::Replica;
use caseledger_client::{
    handshake::Proven,
    system::{now, random_uuid},
};
use caseledger_ledger::{CaseStore, Core, Disclosure, End, Reader, Setup, Tuning};
use caseledger_proto::{
    self as pb,
    case_manager_client::CaseManagerClient,
    convert::{down_from_wire, up_to_wire},
    trust_client::TrustClient,
    version::state_version,
};
use caseledger_shared::{
    chain::BufferLimits,
    identity::{Identity, Manifest},
    messages::Gossip,
};
use caseledger_tests::{FakeDisk, FakeIndex};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, transport::Endpoint};

/// A tenth as often as a real replica's, so that the ticks of all leave the manager its processor.
const TICK: Duration = Duration::from_millis(500);

pub struct LightReplica {
    core: Replica,
    identity: Identity,
}

impl LightReplica {
    pub fn new(identity: Identity, manager: Manifest) -> Result<Self> {
        let store = CaseStore::open(Arc::new(FakeDisk::default()), Arc::new(FakeIndex::default()), Tuning::default())?;
        let (pins, revocations, disclosure) = (Vec::new(), Vec::new(), Disclosure::default());
        let setup = Setup { identity: identity.clone(), node: random_uuid(), manager, pins, revocations, disclosure };
        Ok(Self { core: Replica::open(store, setup, BufferLimits::default())?, identity })
    }

    /// Keeps one link, until that fails.
    pub async fn link(&mut self, endpoint: &Endpoint) -> Result<()> {
        let manager = Proven::connect(endpoint).await?;
        let channel = manager.authorize(&self.identity, Duration::from_secs(3600))?;
        let ((up, sent), (gossip_up, gossiped)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let mut down =
            CaseManagerClient::new(channel.clone()).sync(UnboundedReceiverStream::new(sent)).await?.into_inner();
        let mut request = Request::new(UnboundedReceiverStream::new(gossiped));
        state_version(request.metadata_mut());
        let mut gossip_down = TrustClient::new(channel).gossip(request).await?.into_inner();

        let mut reader = Reader::new(&mut self.core);
        reader.role().link_closed(None);
        reader.close_gossip(0);
        reader.open_gossip(0, &manager.manifest, Some(End::Dialler));
        up.send(pb::SyncRequest { hello: Some(reader.role().link_opened(true, now())?.into()), ..Default::default() })?;
        let (mut ticks, mut taken) = (tokio::time::interval(TICK), 0);
        loop {
            tokio::select! {
                response = down.message() => for message in response?.context("the link has ended")?.messages {
                    self.core.handle(down_from_wire(message)?, now())?;
                },
                batch = gossip_down.message() => {
                    taken += 1;
                    self.hear(batch?.context("the gossip has ended")?)?
                }
                _ = ticks.tick() => self.tick()?,
                said = poll_fn(|context| self.say(context.waker())) => match said? {
                    Said::OnLink(messages) => up.send(pb::SyncRequest { messages, ..Default::default() })?,
                    Said::InGossip(messages) => gossip_up.send(pb::GossipBatch { messages, taken })?,
                },
            }
        }
    }

    fn hear(&mut self, batch: pb::GossipBatch) -> Result<()> {
        let messages = batch.messages.into_iter().flat_map(Gossip::try_from).collect();
        let verified = Reader::new(&mut self.core).prefilter(0, messages, now())?.verify();
        Ok(self.core.accept_gossip(0, verified, now())?)
    }

    fn tick(&mut self) -> Result<()> {
        self.core.tick(now())?;
        while self.core.work(now())? {}
        let store = &mut self.core.ledger_mut().store;
        if let Some((batch, _)) = store.take_batch() {
            batch.commit(&**store.disk())?;
            store.batch_written(batch);
        }
        Ok(())
    }

    fn say(&mut self, waker: &Waker) -> Poll<Result<Said>> {
        let mut reader = Reader::new(&mut self.core);
        if let Poll::Ready(messages) = reader.role().poll_link(now(), waker)? {
            return Poll::Ready(Ok(Said::OnLink(messages.into_iter().map(up_to_wire).collect())));
        }
        reader
            .poll_gossip(0, now(), waker)?
            .map(|messages| Ok(Said::InGossip(messages.into_iter().map(Into::into).collect())))
    }
}

enum Said {
    OnLink(Vec<pb::ReplicaMessage>),
    InGossip(Vec<pb::GossipMessage>),
}
