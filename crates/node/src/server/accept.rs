//! Taking connections. One that says nothing, or never finishes its TLS handshake, is dropped.

use std::{io, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::{Stream, StreamExt};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::coalesce::Coalesced;

const GREETING_WAIT: Duration = Duration::from_secs(10);
const GREETINGS_MAX: usize = 8192;

/// It offers HTTP/1.1 as well as HTTP/2, for browsers and scrapers, which tonic's own does not.
pub(crate) fn tls_acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .with_context(|| certificate.display().to_string())?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| key.display().to_string())?;
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?;
    let mut config = config.with_no_client_auth().with_single_cert(chain, key).context("cannot use the certificate")?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}

pub(crate) fn connections<T, F>(
    listener: TcpListener,
    greet: impl Fn(TcpStream) -> F,
) -> impl Stream<Item = io::Result<Coalesced<T>>>
where
    F: Future<Output = io::Result<T>>,
{
    let sockets = async_stream::stream! {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => yield socket,
                // Most likely the process is out of files, and some will be closed soon.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    };
    let greeted = sockets.map(move |socket| {
        _ = socket.set_nodelay(true);
        tokio::time::timeout(GREETING_WAIT, greet(socket))
    });
    greeted
        .buffer_unordered(GREETINGS_MAX)
        .filter_map(|greeted| std::future::ready(greeted.ok().and_then(Result::ok).map(Coalesced::new).map(Ok)))
}
