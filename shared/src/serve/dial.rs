//! Calling a node.

use std::{io, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{
    auth::{MANIFEST, NONCE, PROOF},
    process::random,
};
use crate::{
    chain::Hex,
    refusal::{plain, quote},
    trust::Manifest,
};

/// What one stream may have on its way unread. It keeps a fast link busy, and bounds what a stalled one holds.
const WINDOW_BYTES: u32 = 2 << 20;
pub(super) const FRAME_BYTES: u32 = 256 << 10;
/// A peer that misses a ping for twice this long is taken for dead.
pub(super) const KEEPALIVE: Duration = Duration::from_secs(5);
/// For connecting, and for each step of a greeting.
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, clap::Args)]
pub struct DialArgs {
    /// Trust this PEM certificate authority for https:// URLs, in place of the system's
    #[arg(long, env = "CASELEDGER_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// Allow plaintext off loopback. Tokens and cases then cross the network unencrypted
    #[arg(long, env = "CASELEDGER_PLAINTEXT", value_parser = clap::builder::BoolishValueParser::new())]
    pub plaintext: bool,
}

impl DialArgs {
    pub fn endpoint(&self, url: &str) -> Result<Endpoint> {
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.with_context(|| {
            format!("{} is not a URL such as https://host:50051 or http://127.0.0.1:50051", quote(url))
        })?;
        let host = host(&uri).to_owned();
        let is_tls = uri.scheme_str() == Some("https");
        let endpoint = Endpoint::from(uri)
            .connect_timeout(DIAL_TIMEOUT)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(2 * KEEPALIVE);
        if !is_tls {
            ensure!(
                self.plaintext || is_loopback(&host),
                "refusing to dial {url} in plaintext, since it is not loopback; use https://, or --plaintext on a \
                 network that you trust"
            );
            return Ok(endpoint);
        }
        let tls = match &self.tls_ca {
            Some(path) => {
                let pem = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        };
        endpoint.tls_config(tls.domain_name(host)).context("cannot set up TLS")
    }
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// Connects, and has the listener prove that it holds the signing key of the manifest that it shows. The caller must
/// check that manifest before it sends a token. The channel never reconnects, since it could reach someone else.
pub async fn connect_proven(endpoint: &Endpoint) -> Result<(Channel, Manifest)> {
    let uri = endpoint.uri();
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
    let greet = async {
        let socket = TcpStream::connect((host(uri), port)).await?;
        socket.set_nodelay(true)?;
        let mut socket = Some(TokioIo::new(socket));
        let once = tower::service_fn(move |_| {
            std::future::ready(socket.take().ok_or(io::Error::from(io::ErrorKind::ConnectionReset)))
        });
        let channel = endpoint.connect_with_connector(once).await?;
        let (nonce, mut request) = (Hex(random()), Request::new(HealthCheckRequest::default()));
        request.metadata_mut().insert(NONCE, nonce.to_string().parse()?);
        let response = HealthClient::new(channel.clone()).check(request).await.map_err(status_error)?;
        let header = |name| {
            response.metadata().get(name).and_then(|value| value.to_str().ok()).context("it does not prove its key")
        };
        let manifest = Manifest::parse(header(MANIFEST)?)?;
        ensure!(manifest.answered_challenge(&nonce, &header(PROOF)?.parse()?), "it cannot prove the key that it shows");
        Ok((channel, manifest))
    };
    let greeted =
        tokio::time::timeout(DIAL_TIMEOUT, greet).await.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
    greeted.with_context(|| format!("cannot connect to {uri}"))
}

/// Another node's status as an error that is safe to log or print.
pub fn status_error(status: Status) -> anyhow::Error {
    anyhow!("{}", plain(&status.message()[..status.message().floor_char_boundary(1000)]))
}

/// The waits between attempts to dial.
pub fn redial_waits() -> impl Iterator<Item = Duration> {
    let waits =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(25)).with_max_delay(Duration::from_millis(500));
    waits.with_jitter().without_max_times().build()
}

/// Adds a token to each call.
#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

pub type Authorized = InterceptedService<Channel, Bearer>;

pub fn authorized(channel: Channel, token: &str) -> Result<Authorized> {
    let mut header: AsciiMetadataValue = format!("Bearer {token}").parse()?;
    header.set_sensitive(true);
    Ok(InterceptedService::new(channel, Bearer(header)))
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}
