//! A node from its flags to its clean stop.
//!
//! [`Listener::open`] locks the data folder, opens the log, makes the core and binds the port. [`Listener::serve`]
//! starts the committer, waits until what the start has appended is durable, and takes calls. At a stop it drains,
//! gives calls a moment to finish, has the core save what it must, and brings the index up to the log. `accept` takes
//! the connections, and `health` answers the probes.
//!
//! It leaves out the role's own flags and services, which it is given.

mod accept;
mod coalesce;
mod health;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use caseledger_client::{
    dial::{DialArgs, FRAME_BYTES},
    files::{read_identity, read_revocation},
    system::random_uuid,
};
use caseledger_ledger::{CaseStore, Core, Disclosure, Origin, Setup};
use caseledger_proto as pb;
use caseledger_shared::{chain::Now, timing::KEEPALIVE};
use caseledger_store::{Folder, FolderMode};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Notify,
};
use tonic::{body::Body, service::Routes, transport::Server};
use tower::{layer::layer_fn, service_fn};
use tower_http::trace::TraceLayer;

use self::{accept::connections, health::Health};
use crate::{
    api::Backend,
    certificate::Certificate,
    grpc::{LedgerService, TrustService},
    middleware::{Authenticator, Quotas, answer, not_served},
    process::{LogArgs, Stop},
    runtime::{Committer, Node, OpenCore, SharedLog, Sharing, keep_committing},
    web::{self, Site, UsedCodes},
};
pub use health::READINESS;

/// What one stream may have sent that the node has not taken. With an actor's limit on streams, it bounds memory.
const WINDOW_BYTES: u32 = 512 << 10;
const STREAMS_MAX: u32 = 1024;
/// Calls get this long to finish at a stop. An idle connection would hold the server open for good.
const GRACE: Duration = Duration::from_secs(2);

/// The flags that both services take.
#[derive(Clone, Debug, clap::Args)]
pub struct NodeArgs {
    /// This node's data folder
    #[arg(long, env = "CASELEDGER_DATA", value_name = "DIR")]
    pub data: PathBuf,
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
    socket: TcpListener,
    certificate: Option<Arc<Certificate>>,
    /// Asks the node to drain, and then to stop.
    stop: Stop,
    drain: Duration,
    identity_folder: PathBuf,
    /// A mistyped `--data` shows as this.
    is_folder_new: bool,
    _folder: Folder,
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    // The usual soft limit of 1,024 files would let idle connections keep the log from opening its next segment.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, rustix::process::Rlimit { current: files.maximum, ..files });
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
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
        let (folder, work) = (Folder::lock(&args.data)?, Arc::<Notify>::default());
        let is_folder_new = folder.mode()? == FolderMode::Nothing;
        let (storage, mut sharing) = (folder.storage(log.is_some(), CaseStore::index_fits)?, None);
        let (store, origin) = match log {
            Some(log) => sharing.insert(Sharing { log, storage }).join(work.clone()).await?,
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
        let node = Arc::new(Node::new(open_core(store, origin.clone())?, work, sharing.is_some(), Stop::new()));
        let socket = bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
        Ok(Self {
            node,
            open_core,
            origin,
            sharing,
            socket,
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
        let Self {
            node,
            open_core,
            origin,
            sharing,
            socket,
            certificate,
            stop,
            drain,
            identity_folder,
            is_folder_new,
            _folder,
        } = self;
        let tls = certificate.clone().map(Certificate::acceptor).transpose()?;
        let services =
            &[services, &[pb::node::ledger_server::SERVICE_NAME, pb::node::trust_server::SERVICE_NAME]].concat();
        let (reporter, health_service) = tonic_health::server::health_reporter();
        let mut health = Health::new(reporter, services);
        health.report(&node).await;
        let (authenticator, quotas) = (Arc::new(Authenticator::new(node.clone())), Arc::<Quotas>::default());
        let routes = routes.add_service(LedgerService::server(backend.clone()));
        let routes = routes.add_service(TrustService::server(node.clone())).add_service(health_service);
        let routes =
            routes.add_service(reflection(services).build_v1()?).add_service(reflection(services).build_v1alpha()?);
        let site = Site {
            backend,
            authenticator: authenticator.clone(),
            used_codes: UsedCodes::new(node.time()),
            certificate: certificate.clone(),
        };
        let routes = routes
            .into_axum_router()
            .merge(web::routes(site))
            .fallback(async |headers: http::HeaderMap| not_served(&headers));
        // A query may hold a sign-in code, so only the path is traced.
        let span = |request: &http::Request<Body>| tracing::debug_span!("call", path = request.uri().path());
        let layer = layer_fn(move |routes: Routes| {
            let (authenticator, quotas) = (authenticator.clone(), quotas.clone());
            service_fn(move |request| answer(authenticator.clone(), quotas.clone(), routes.clone(), request))
        });
        let server = Server::builder()
            .accept_http1(true)
            .initial_stream_window_size(WINDOW_BYTES)
            // Streams that wait for their quota must not use up the window of those that have it.
            .initial_connection_window_size(STREAMS_MAX * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(STREAMS_MAX)
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(2 * KEEPALIVE))
            .layer(TraceLayer::new_for_grpc().make_span_with(span).on_failure(()).on_body_chunk(()))
            .layer(layer)
            .add_routes(routes.into());
        let committer = Arc::new(Committer::new(node.clone(), open_core)?);
        let first_batch = node.write(|_, _| ()).await?;
        let committing = tokio::spawn(keep_committing(committer.clone(), sharing, origin));
        // It holds what the flags have asked for, which a node that lost it would never do again.
        node.when_durable(first_batch).await?;
        tracing::info!(address = %socket.local_addr()?, actor = %node.actor, new_data_folder = is_folder_new, "the {} is listening", C::SERVICE);
        let serving = async {
            let has_spoken = async |socket: TcpStream| socket.readable().await.map(|()| socket);
            match tls {
                Some(tls) => {
                    server
                        .serve_with_incoming_shutdown(
                            connections(socket, move |socket| tls.accept(socket)),
                            node.stop.cancelled(),
                        )
                        .await
                }
                None => {
                    server.serve_with_incoming_shutdown(connections(socket, has_spoken), node.stop.cancelled()).await
                }
            }
        };
        let draining = async {
            stop.cancelled().await;
            node.begin_to_drain();
            tokio::time::sleep(drain).await;
            node.stop.cancel();
        };
        let renewing = async {
            if let Some(certificate) = &certificate {
                certificate.keep_current().await;
            }
        };
        let grace = async {
            node.stop
                .run_until_cancelled(async {
                    tokio::join!(
                        background,
                        draining,
                        renewing,
                        health.keep_reporting(&node),
                        node.keep_time(&identity_folder)
                    )
                })
                .await;
            tokio::time::sleep(GRACE).await;
        };
        let served = tokio::select! {
            served = serving => served,
            () = grace => Ok(()),
        };
        let flushed = node.commit(|core, now| core.flush(now)).await;
        committer.begin_to_finish();
        committing.await??;
        tokio::task::spawn_blocking(move || committer.finish()).await??;
        flushed?;
        Ok(served?)
    }
}

fn reflection(services: &[&str]) -> tonic_reflection::server::Builder<'static> {
    let sets =
        [caseledger_proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET, tonic_types::pb::FILE_DESCRIPTOR_SET];
    let builder = sets.into_iter().fold(tonic_reflection::server::Builder::configure(), |builder, set| {
        builder.register_encoded_file_descriptor_set(set)
    });
    services.iter().chain(&["grpc.health.v1.Health"]).fold(builder, |builder, name| builder.with_service_name(*name))
}
