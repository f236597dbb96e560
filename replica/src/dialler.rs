//! Dialling another node: it proves its key before it is sent a token. And gossip over such a connection.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use caseledger_proto::{self as pb, trust_client::TrustClient};
use caseledger_shared::{
    chain::ActorId,
    core::Core,
    refusal::{Reason, Refusal},
    serve::{
        Node,
        dial::{Authorized, DIAL_TIMEOUT, authorized, connect_proven, redial_waits, status_error},
        gossip::converse,
        process::now,
    },
    trust::{Identity, Manifest, Scope, TokenTerms},
};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, transport::Endpoint};

use crate::core::Replica;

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
    peer: Manifest,
}

/// The failure of the first call with a token that was only just made.
pub fn new_token_error(status: Status) -> anyhow::Error {
    if Refusal::of_status(&status).is_some_and(|refusal| refusal.reason == Reason::TokenExpired) {
        return anyhow!("the clocks differ: the other node's is so far ahead that a new token has expired there");
    }
    status_error(status)
}

impl Dialler {
    pub async fn connect(&self, endpoint: &Endpoint, actor: &ActorId) -> Result<Trusted> {
        let (channel, peer) = connect_proven(endpoint).await?;
        // Another replica of this actor may have announced a rotation that this one has not noticed yet.
        _ = self.node.notice_identity(&self.identity_folder).await;
        let admitted = self.node.write(|replica, _| {
            let (base, uri) = (replica.base(), endpoint.uri());
            let master = base.wallet().of_actor(actor).map(|known| known.master_key);
            ensure!(master == Some(peer.master_key), "{uri} cannot prove the pinned key of {actor}");
            base.admit(&peer)?;
            ensure!(base.correction_of(&peer).is_none(), "{uri} proves a key that has been superseded or revoked");
            let own = base.identity().clone();
            Ok((base.correction_of(own.manifest()).unwrap_or_else(|| own.manifest().clone()), own))
        });
        let (newest, own) = admitted.await?.0?;
        // The other node may not know of this key or its revocation yet, or may know that it is no longer good. A refusal
        // here is no failure: if the key is unknown, the token will be refused in its turn.
        let request = pb::SubmitManifestRequest { manifest_json: newest.to_json() };
        if let Ok(Ok(answer)) = timeout(DIAL_TIMEOUT, TrustClient::new(channel.clone()).submit_manifest(request)).await
            && let Ok(newer) = Manifest::parse(&answer.get_ref().newer_manifest_json)
        {
            self.node.commit(|replica, _| replica.base().admit(&newer)).await?;
        }
        ensure!(
            self.node.step(|replica, _| replica.base().may_sign()),
            "this node's own manifest has been superseded or revoked"
        );
        let terms = TokenTerms {
            audience: std::slice::from_ref(actor),
            lifetime: self.token_lifetime,
            scope: Scope::Unlimited,
        };
        Ok(Trusted { channel: authorized(channel, &own.token(&terms, now().wall))?, own, peer })
    }

    pub async fn has_rotated_since(&self, connection: &Trusted) -> bool {
        _ = self.node.notice_identity(&self.identity_folder).await;
        self.node.step(|replica, _| replica.base().identity().manifest() != connection.own.manifest())
    }

    /// Gossips until the connection fails, or is due to be renewed.
    pub async fn gossip(&self, connection: &Trusted) -> Result<()> {
        let gossiping = async {
            let (outgoing, sent) = mpsc::channel(1);
            let incoming = TrustClient::new(connection.channel.clone())
                .gossip(ReceiverStream::new(sent))
                .await
                .map_err(new_token_error)?;
            converse(self.node.clone(), &connection.peer, incoming.into_inner(), outgoing, |batch| batch)
                .await
                .map_err(status_error)?;
            bail!("the other node ended the gossip")
        };
        timeout(self.token_lifetime.mul_f32(0.8), gossiping).await.unwrap_or(Ok(()))
    }

    /// Keeps a gossip connection to another actor's replica, once this one shares a case with it.
    pub async fn keep_peer(&self, actor: &ActorId, endpoint: &Endpoint) {
        let (mut waits, mut last_failure) = (redial_waits(), None);
        loop {
            if self.node.step(|replica, _| replica.base().may_gossip_with(actor)).unwrap_or(false) {
                let ended = async { self.gossip(&self.connect(endpoint, actor).await?).await }.await;
                match ended
                    .with_context(|| format!("no gossip with {actor}, and trying again"))
                    .map_err(|error| format!("{error:#}"))
                {
                    Ok(()) => (waits, last_failure) = (redial_waits(), None),
                    Err(failure) if last_failure.replace(failure.clone()).as_ref() != Some(&failure) => {
                        tracing::warn!("{failure}")
                    }
                    Err(_) => {}
                }
            }
            sleep(waits.next().unwrap_or_default()).await;
        }
    }
}
