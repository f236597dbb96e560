//! `caseledger health`: a probe for supervisors and scripts.

use std::sync::Arc;

use anyhow::Result;
use caseledger_client::{
    dial::{DialArgs, host, is_loopback},
    handshake::Proven,
};
use caseledger_node::READINESS;
use rustls::{
    DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tonic::{
    Status,
    transport::{ClientTlsConfig, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::{context::ServerArgs, output::say};

/// Exit 0 if a node is serving. It needs no identity
#[derive(clap::Args)]
pub struct HealthArgs {
    /// Exit 0 only if it is also ready for calls: a replica must have caught up
    #[arg(long)]
    ready: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn run(args: HealthArgs) -> Result<()> {
    let config = args.server.resolve()?.config();
    let (Proven { channel, manifest: shown, .. }, url) = config.reach_with(probe_endpoint).await?;
    let says_serving = async |service: &str| {
        let answer = HealthClient::new(channel.clone()).check(HealthCheckRequest { service: service.into() }).await?;
        anyhow::Ok(answer.get_ref().status() == ServingStatus::Serving)
    };
    if !says_serving("").await? {
        return Err(Status::unavailable(format!("{url} is up, but cannot write, or is stopping; see its log")).into());
    }
    if args.ready && !says_serving(READINESS).await? {
        return Err(Status::unavailable(format!("{url} is up, but not ready; see `caseledger node status`")).into());
    }
    Ok(say!("{url} is serving, as a node of {}", shown.actor)?)
}

/// A probe runs beside its node, whose certificate is for a public name. It sends no token, and on loopback even
/// plaintext is allowed. So there it takes any certificate.
fn probe_endpoint(dial: &DialArgs, url: &str) -> Result<Endpoint> {
    match url.parse::<tonic::transport::Uri>() {
        Ok(uri) if uri.scheme_str() == Some("https") && is_loopback(host(&uri)) => {
            let tls = ClientTlsConfig::new().domain_name("localhost");
            Ok(Endpoint::from(uri).tls_config_with_verifier(tls, Arc::new(AnyCertificate))?)
        }
        _ => dial.endpoint(url),
    }
}

#[derive(Debug)]
struct AnyCertificate;

type Checked<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Checked<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
