//! Dialling another node: it proves its key before it is sent a token. And gossip over such a connection.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use caseledger_client::{
    dial::{Authorized, redial_waits, status_error},
    handshake::Proven,
    socket::Received,
};
use caseledger_ledger::{Core, End, LogOnce};
use caseledger_node::{CallError, Gossiper, Node, Taken, for_links};
use caseledger_proto::{
    self as pb,
    convert::refusal_of,
    node::trust_client::TrustClient,
    version::{state_version, takes_summaries},
};
use caseledger_shared::{
    chain::ActorId,
    identity::{Identity, Manifest},
    refusal::Reason,
    timing::REOPEN_GOSSIP,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, transport::Endpoint};

use crate::{core::Replica, tally::Tally};

pub struct Dialler {
    pub node: Arc<Node<Replica>>,
    pub identity_folder: PathBuf,
    pub token_lifetime: Duration,
}

/// A connection to a node that has proved its actor's current key.
#[derive(Clone)]
pub struct Trusted {
    pub channel: Authorized,
    /// The identity whose token the connection carries.
    pub own: Identity,
    pub received: Received,
    peer: Manifest,
}

/// The failure of the first call with a token that was only just made.
pub fn new_token_error(status: Status) -> anyhow::Error {
    if refusal_of(&status).is_some_and(|refusal| refusal.reason == Reason::TokenExpired) {
        return anyhow!("the clocks differ: the other node's is so far ahead that a new token has expired there");
    }
    status_error(status)
}

impl Dialler {
    pub async fn connect(&self, endpoint: &Endpoint, actor: &ActorId) -> Result<Trusted> {
        let other = Proven::connect(&for_links(endpoint)).await?;
        // Another replica of this actor may have announced a rotation that this one has not noticed yet. If the files
        // cannot be read, the next tick logs that.
        _ = self.node.notice_identity(&self.identity_folder).await;
        let admit = |replica: &mut Replica, _| {
            let (ledger, uri) = (replica.ledger_mut(), endpoint.uri());
            let master = ledger.keys.keyring().of_actor(actor).map(|known| known.master_key);
            ensure!(master == Some(other.manifest.master_key), "{uri} cannot prove the pinned key of {actor}");
            ledger.admit_manifest(&other.manifest)?;
            ensure!(
                ledger.keys.correction_of(&other.manifest).is_none(),
                "{uri} proves a key that has been superseded or revoked"
            );
            let own = ledger.keys.identity().clone();
            Ok((ledger.keys.correction_of(own.manifest()).unwrap_or_else(|| own.manifest().clone()), own))
        };
        let (newest, own) = self.node.when_durable(self.node.write(admit).await?).await??;
        // The other node may not know of this key or its revocation yet, or may know that it is no longer good.
        if let Some(newer) = other.announce(&newest).await {
            self.node.commit(|replica, _| replica.ledger_mut().admit_manifest(&newer)).await?;
        }
        ensure!(
            self.node.peek(|replica, _| replica.ledger().keys.may_sign()),
            "this node's own manifest has been superseded or revoked"
        );
        Ok(Trusted {
            channel: other.authorize(&own, self.token_lifetime)?,
            own,
            received: other.received,
            peer: other.manifest,
        })
    }

    pub async fn has_rotated_since(&self, connection: &Trusted) -> bool {
        _ = self.node.notice_identity(&self.identity_folder).await;
        self.node.peek(|replica, _| replica.ledger().keys.identity().manifest() != connection.own.manifest())
    }

    /// Gossips until the connection fails, or is due to be renewed. A stream that breaks on its way, as at a proxy's
    /// limit, is opened again on the same connection, so that it costs no write.
    pub async fn gossip(&self, connection: &Trusted) -> Result<()> {
        let gossiping = async {
            let mut wait = Duration::ZERO;
            loop {
                let tally = Tally::new();
                let cause = match self.gossip_once(connection, &tally).await? {
                    status if refusal_of(&status).is_none() => status_error(status),
                    refusal => return Err(status_error(refusal)),
                };
                let warning = format!(
                    "the gossip with {} has broken {tally}, and is opened again: {cause}",
                    connection.peer.actor
                );
                // If the whole connection has gone, the link says so meanwhile.
                wait = REOPEN_GOSSIP.after(wait);
                sleep(wait).await;
                tracing::warn!("{warning}");
            }
        };
        timeout(self.token_lifetime.mul_f32(0.8), gossiping).await.unwrap_or(Ok(()))
    }

    /// Returns why the stream has ended, if it could be opened.
    async fn gossip_once(&self, connection: &Trusted, tally: &Tally) -> Result<Status> {
        let (outgoing, sent) = mpsc::channel(1);
        let mut taken = Taken::default();
        let reports = taken.reports().map(|taken| pb::GossipBatch { taken, ..Default::default() });
        let mut request = Request::new(stream::select(ReceiverStream::new(sent), reports));
        state_version(request.metadata_mut());
        let response = TrustClient::new(connection.channel.clone()).gossip(request).await;
        let (headers, mut incoming, _) = response.map_err(new_token_error)?.into_parts();
        let gossiper =
            Gossiper::open(self.node.clone(), &connection.peer, takes_summaries(&headers).then_some(End::Dialler));
        let sending = gossiper.clone().batches().try_for_each(async |batch| {
            // If the stream has gone, the receiving side learns why.
            _ = outgoing.send(tally.count(batch)).await;
            Ok(())
        });
        let receiving = async {
            while let Some(batch) = incoming.message().await? {
                taken.note(batch.encoded_len());
                gossiper.receive(batch).await?;
            }
            Ok(())
        };
        let ended: Result<(), CallError> = tokio::select! {
            ended = sending => ended,
            ended = receiving => ended,
        };
        ended.err().map(|CallError(status)| status).context("the other node ended the gossip")
    }

    /// Keeps a gossip connection to another actor's replica, once this one shares a case with it.
    pub async fn keep_peer(&self, actor: &ActorId, endpoint: &Endpoint) {
        let (mut waits, mut last_failure) = (redial_waits(), LogOnce::default());
        loop {
            if self.node.peek(|replica, _| replica.may_gossip_with(actor)).unwrap_or(false) {
                let ended = async { self.gossip(&self.connect(endpoint, actor).await?).await }.await;
                match ended
                    .with_context(|| format!("no gossip with {actor}, and trying again"))
                    .map_err(|error| format!("{error:#}"))
                {
                    Ok(()) => {
                        waits = redial_waits();
                        last_failure.clear();
                    }
                    Err(failure) if last_failure.is_new(&failure) => {
                        tracing::warn!("{failure}")
                    }
                    Err(_) => {}
                }
            }
            sleep(waits.next().unwrap_or_default()).await;
        }
    }
}
