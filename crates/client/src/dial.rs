//! Endpoints, tokens on calls, and the waits between attempts.

use std::{error::Error, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use caseledger_shared::{
    refusal::{plain, quote},
    timing::{DIAL_TIMEOUT, KEEPALIVE, REDIAL, TRANSFER_MAX},
};
use http::Uri;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

/// What one stream may have on its way unread. It keeps a fast link busy, and bounds what a stalled one holds.
const WINDOW_BYTES: u32 = 2 << 20;
/// The largest HTTP/2 frame that either end takes.
pub const FRAME_BYTES: u32 = 256 << 10;

// Which servers to trust. A doc comment here would become the help of every command that has these flags.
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
            .keep_alive_while_idle(true)
            .keep_alive_timeout(TRANSFER_MAX);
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

pub fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// Another node's status as an error that is safe to log or print.
pub fn status_error(status: Status) -> anyhow::Error {
    // The transport's own failures have their cause beneath the message.
    let cause = std::iter::successors(status.source(), |error| (*error).source()).last().map(ToString::to_string);
    let text = match cause.filter(|cause| !status.message().contains(cause)) {
        Some(cause) => format!("{}: {cause}", status.message()),
        None => status.message().into(),
    };
    anyhow!("{}", plain(&text[..text.floor_char_boundary(1000)]))
}

/// The waits between attempts to dial.
pub fn redial_waits() -> impl Iterator<Item = Duration> {
    let waits = ExponentialBuilder::new().with_min_delay(REDIAL.first).with_max_delay(REDIAL.longest);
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
