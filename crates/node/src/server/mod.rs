//! A node from its flags to its clean stop.
//!
//! [`Listener::open`] locks the data folder, opens the port and the log, and makes the core. [`Listener::serve`] starts
//! the committer, waits until what the start has appended is durable, and takes calls. At a stop it drains, gives calls
//! a moment to finish, has the core save what it must, and brings the index up to the log. `routes` joins the services
//! and the pages, and `health` answers the probes.
//!
//! It leaves out the role's own flags and services, which it is given.

mod health;
mod routes;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use caseledger_client::{
    dial::DialArgs,
    files::{read_identity, read_revocation},
    system::random_uuid,
};
use caseledger_ledger::{CaseStore, Core, Disclosure, Origin, Setup};
use caseledger_proto as pb;
use caseledger_shared::chain::Now;
use caseledger_store::{Folder, FolderMode};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tonic::service::Routes;

use self::{health::Health, routes::with_common_routes};
use crate::{
    api::Backend,
    certificate::Certificate,
    process::{LogArgs, Stop},
    runtime::{Committer, Node, OpenCore, SharedLog, Sharing, keep_committing},
    transport::Port,
};

pub use health::READINESS;

/// Calls get this long to finish at a stop. An idle connection would hold the server open for good.
const GRACE: Duration = Duration::from_secs(2);

/// The flags that both services take.
#[derive(Clone, Debug, clap::Args)]
pub struct NodeArgs {
    /// This node's data folder
    #[arg(long, env = "CASELEDGER_DATA", value_name = "DIR")]
    pub data: PathBuf,
    /// Whether `data` holds several data folders, of which the node takes the first that is free.
    #[arg(skip)]
    pub is_pool: bool,
    /// The folder with the signing.key and manifest.json of the actor that this node acts for
    #[arg(long, env = "CASELEDGER_IDENTITY", value_name = "DIR")]
    pub identity: PathBuf,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, env = "CASELEDGER_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, env = "CASELEDGER_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Admit this revocation.json at the start, and announce it. May be repeated
    #[arg(long, env = "CASELEDGER_REVOCATION", value_name = "FILE", value_delimiter = ',')]
    pub revocation: Vec<PathBuf>,
    /// After SIGTERM, go on serving for this long while not ready, so that a balancer can stop sending calls
    #[arg(long, env = "CASELEDGER_DRAIN_SECONDS", default_value_t = 2, value_name = "SECONDS")]
    pub drain_seconds: u8,
    #[command(flatten)]
    pub dial: DialArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

/// A node that has its folder, its core and its port, and is about to serve.
pub struct Listener<C> {
    pub node: Arc<Node<C>>,
    open_core: OpenCore<C>,
    origin: Origin,
    sharing: Option<Sharing>,
    port: Port,
    certificate: Option<Arc<Certificate>>,
    /// Asks the node to drain, and then to stop.
    stop: Stop,
    drain: Duration,
    identity_folder: PathBuf,
    /// A mistyped `--data` shows as this.
    is_folder_new: bool,
    _folder: Folder,
}

impl<C: Core> Listener<C> {
    /// `log` is one that the node shares with others. `open_core` is called again whenever the log has failed. Its
    /// setup names the node itself as the manager, and pins nobody.
    pub async fn open(
        args: &NodeArgs,
        listen: SocketAddr,
        stop: Stop,
        log: Option<Box<dyn SharedLog>>,
        open_core: impl Fn(CaseStore, Setup, Origin) -> Result<C> + Send + Sync + 'static,
    ) -> Result<Self> {
        let certificate = args
            .tls_cert
            .as_ref()
            .zip(args.tls_key.as_ref())
            .map(|(certificate, key)| Certificate::load(certificate, key))
            .transpose()?;
        ensure!(
            certificate.is_some() || listen.ip().is_loopback() || args.dial.plaintext,
            "refusing to serve plaintext on {listen}, which is not loopback; give --tls-cert and --tls-key, or \
             --plaintext on a network that you trust"
        );
        let identity = read_identity(&args.identity)?;
        let revocations = args.revocation.iter().map(|path| read_revocation(path)).collect::<Result<_>>()?;
        let folder = if args.is_pool { Folder::lock_first_free(&args.data) } else { Folder::lock(&args.data) }?;
        let (work, stopping) = (Arc::<Notify>::default(), Stop::new());
        let tls = certificate.clone().map(Certificate::acceptor).transpose()?;
        let port = Port::open(listen, tls, stopping.clone()).with_context(|| format!("cannot listen on {listen}"))?;
        let is_folder_new = folder.mode()? == FolderMode::Nothing;
        let (storage, mut sharing) = (folder.storage(log.is_some(), CaseStore::index_fits)?, None);
        let (store, origin) = match log {
            Some(log) => sharing.insert(Sharing { log, storage }).join_when_up(work.clone()).await?,
            None => (
                CaseStore::open_in(&storage)?,
                Origin { home: folder.home()?, run: random_uuid().to_string(), handover: None },
            ),
        };
        let setup = Setup {
            manager: identity.manifest().clone(),
            identity,
            node: folder.node_id(random_uuid())?,
            pins: Vec::new(),
            revocations,
            disclosure: Disclosure::default(),
        };
        let identity_folder = args.identity.clone();
        let open_core: OpenCore<C> = Box::new(move |store, origin| {
            let identity = read_identity(&identity_folder).unwrap_or_else(|_| setup.identity.clone());
            open_core(store, Setup { identity, ..setup.clone() }, origin)
        });
        let node = Arc::new(Node::new(open_core(store, origin.clone())?, work, sharing.is_some(), stopping));

        Ok(Self {
            node,
            open_core,
            origin,
            sharing,
            port,
            certificate,
            stop,
            drain: Duration::from_secs(args.drain_seconds.into()),
            identity_folder: args.identity.clone(),
            is_folder_new,
            _folder: folder,
        })
    }

    /// Runs a step on the core before the node serves. What it appends is durable before the first call is taken.
    pub fn prepare<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> T {
        self.node.prepare(step)
    }

    /// Serves `routes`, with `Ledger`, `Trust`, health, reflection and the pages, until the node is stopped. `services`
    /// names them, and `background` runs beside them.
    pub async fn serve(
        self,
        backend: Arc<impl Backend<Core = C>>,
        routes: Routes,
        services: &[&str],
        background: impl Future<Output = ()>,
    ) -> Result<()> {
        let Self { node, port, certificate, .. } = self;
        let services =
            &[services, &[pb::node::ledger_server::SERVICE_NAME, pb::node::trust_server::SERVICE_NAME]].concat();
        let reporter = tonic_health::server::HealthReporter::new();
        let mut health = Health::new(reporter.clone(), services);
        health.report(&node).await;
        let middleware = Arc::new(with_common_routes(routes, backend, services, reporter, certificate.clone())?);

        let committer = Arc::new(Committer::new(node.clone(), self.open_core)?);
        let first_batch = node.write(|_, _| ()).await?;
        let committing = tokio::spawn(keep_committing(committer.clone(), self.sharing, self.origin));
        // It holds what the flags have asked for, which a node that lost it would never do again.
        node.when_durable(first_batch).await?;
        port.serve(Box::new(move |request| Box::pin(middleware.clone().answer(request))));
        tracing::info!(address = %port.address, actor = %node.actor, new_data_folder = self.is_folder_new, "the {} is listening", C::SERVICE);

        let draining = async {
            self.stop.cancelled().await;
            node.begin_to_drain();
            sleep(self.drain).await;
            node.stop.cancel();
        };
        let renewing = async {
            if let Some(certificate) = &certificate {
                certificate.keep_current().await;
            }
        };
        let (reporting, ticking) = (health.keep_reporting(&node), node.keep_time(&self.identity_folder));
        node.stop.run_until_cancelled(async { tokio::join!(background, draining, renewing, reporting, ticking) }).await;
        _ = timeout(GRACE, port.closed()).await;

        let flushed = node.commit(|core, now| core.flush(now)).await;
        committer.begin_to_finish();
        committing.await??;
        tokio::task::spawn_blocking(move || committer.finish()).await??;
        Ok(flushed?)
    }
}
