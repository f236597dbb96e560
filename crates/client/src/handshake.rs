//! The handshake: a node proves its key before it is sent a token, since it could pass the token on.
//!
//! The dialler sends a nonce on a health check. The answer carries the node's manifest, and its signature of the nonce.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use caseledger_proto::{self as pb, trust_client::TrustClient};
use caseledger_shared::{
    chain::Hex,
    identity::{Identity, Manifest, Scope, TokenTerms},
    timing::{DIAL_TIMEOUT, NEXT_ADDRESS_WAIT},
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};
use tonic::{
    Request,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{
    dial::{Authorized, authorized, host, status_error},
    socket::{Received, Socket},
    system::{now, random},
};

pub const NONCE_HEADER: &str = "caseledger-nonce";
pub const MANIFEST_HEADER: &str = "caseledger-manifest";
pub const PROOF_HEADER: &str = "caseledger-proof";

/// A connection to a node that holds the signing key of `manifest`. Check that manifest before you
/// [authorize](Proven::authorize) calls. The channel never reconnects, since it could reach someone else.
pub struct Proven {
    pub channel: Channel,
    pub manifest: Manifest,
    pub received: Received,
}

impl Proven {
    pub async fn connect(endpoint: &Endpoint) -> Result<Self> {
        let uri = endpoint.uri();
        let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
        let greeting = async { Self::connect_to_any(endpoint, lookup_host((host(uri), port)).await?).await };
        let greeted = timeout(DIAL_TIMEOUT, greeting).await.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        greeted.with_context(|| format!("cannot connect to {uri}"))
    }

    /// Connects to the first of the endpoint's addresses that answers. One that is silent does not hold up the next.
    pub async fn connect_to_any(endpoint: &Endpoint, mut addresses: impl Iterator<Item = SocketAddr>) -> Result<Self> {
        let mut attempts = FuturesUnordered::new();
        let mut failures = Vec::new();
        loop {
            attempts.extend(addresses.next().map(|address| Self::greet(endpoint, address)));
            match timeout(NEXT_ADDRESS_WAIT, attempts.next()).await {
                Ok(Some(Ok(node))) => return Ok(node),
                Ok(Some(Err(failure))) => failures.push(format!("{failure:#}")),
                Ok(None) => break,
                Err(_) => {}
            }
        }
        failures.dedup();
        Err(anyhow!(failures.join("; ")))
    }

    async fn greet(endpoint: &Endpoint, address: SocketAddr) -> Result<Self> {
        let socket = Socket::new(TcpStream::connect(address).await?)?.failing_on_silence();
        let received = socket.received();
        let mut socket = Some(TokioIo::new(socket));
        let once = tower::service_fn(move |_| {
            std::future::ready(socket.take().ok_or(io::Error::from(io::ErrorKind::ConnectionReset)))
        });
        let channel = endpoint.connect_with_connector(once).await?;
        let nonce = Hex(random());
        let mut request = Request::new(HealthCheckRequest::default());
        request.metadata_mut().insert(NONCE_HEADER, nonce.to_string().parse()?);
        let response = HealthClient::new(channel.clone()).check(request).await.map_err(status_error)?;
        let header = |name| {
            response.metadata().get(name).and_then(|value| value.to_str().ok()).context("it does not prove its key")
        };
        let manifest = Manifest::parse(header(MANIFEST_HEADER)?)?;
        ensure!(
            manifest.answered_challenge(&nonce, &header(PROOF_HEADER)?.parse()?),
            "it cannot prove the key that it shows"
        );
        Ok(Self { channel, manifest, received })
    }

    /// Shows the node a manifest that it may not have yet. Returns a newer one of the same master, if the node tells of
    /// one. A failure is not reported: if the node does not know the key, it refuses the token and says so.
    pub async fn announce(&self, manifest: &Manifest) -> Option<Manifest> {
        let request = pb::SubmitManifestRequest { manifest_json: manifest.to_json() };
        let mut trust = TrustClient::new(self.channel.clone());
        let answer = timeout(DIAL_TIMEOUT, trust.submit_manifest(request)).await.ok()?.ok()?;
        Manifest::parse(&answer.get_ref().newer_manifest_json).ok()
    }

    /// The channel, with a new token for the node's actor on every call.
    pub fn authorize(&self, identity: &Identity, lifetime: Duration) -> Result<Authorized> {
        let audience = std::slice::from_ref(&self.manifest.actor);
        let token = identity.token(&TokenTerms { audience, lifetime, scope: Scope::Unlimited }, now().wall);
        authorized(self.channel.clone(), &token)
    }
}
