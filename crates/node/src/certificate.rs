//! The node's TLS certificate, which is read again whenever its files change. Open connections are left alone.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use caseledger_ledger::LogOnce;
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;
use x509_cert::der::Decode;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Certificate {
    chain_file: PathBuf,
    key_file: PathBuf,
    current: Mutex<Loaded>,
}

#[derive(Debug)]
struct Loaded {
    key: Arc<CertifiedKey>,
    /// Since 1970.
    expiry: Duration,
}

/// Fails unless the key is the certificate's.
fn read(chain_file: &Path, key_file: &Path) -> Result<Loaded> {
    let chain = CertificateDer::pem_file_iter(chain_file)
        .and_then(Iterator::collect)
        .with_context(|| chain_file.display().to_string())?;
    let key = PrivateKeyDer::from_pem_file(key_file).with_context(|| key_file.display().to_string())?;
    let key =
        CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).context("cannot use the certificate")?;
    let own = x509_cert::Certificate::from_der(key.end_entity_cert()?).context("cannot read the certificate")?;
    Ok(Loaded { key: key.into(), expiry: own.tbs_certificate.validity.not_after.to_unix_duration() })
}

impl Certificate {
    pub fn load(chain_file: &Path, key_file: &Path) -> Result<Arc<Self>> {
        let current = read(chain_file, key_file)?.into();
        Ok(Arc::new(Self { chain_file: chain_file.into(), key_file: key_file.into(), current }))
    }

    /// Since 1970.
    pub fn expiry(&self) -> Duration {
        self.current.lock().expiry
    }

    /// It offers HTTP/1.1 as well as HTTP/2, for browsers and scrapers, which tonic's own does not.
    pub fn acceptor(self: Arc<Self>) -> Result<TlsAcceptor> {
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?;
        let mut config = config.with_no_client_auth().with_cert_resolver(self);
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(TlsAcceptor::from(Arc::new(config)))
    }

    pub async fn keep_current(&self) {
        let mut failure = LogOnce::default();
        loop {
            tokio::time::sleep(LOOK_INTERVAL).await;
            if let Some(failure) = failure.if_lasting(self.reload()) {
                tracing::error!("the certificate's files cannot be used, so the last one stays: {failure}");
            }
        }
    }

    fn reload(&self) -> Result<()> {
        let loaded = read(&self.chain_file, &self.key_file)?;
        let mut current = self.current.lock();
        if current.key.cert != loaded.key.cert {
            *current = loaded;
            tracing::info!("now using the renewed certificate");
        }
        Ok(())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.lock().key.clone())
    }
}
