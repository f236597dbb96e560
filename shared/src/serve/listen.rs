//! A node from its flags to its clean stop.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Notify,
};
use tokio_rustls::TlsAcceptor;
use tonic::{body::Body, service::Routes, transport::Server};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::{layer::layer_fn, service_fn};
use tower_http::trace::TraceLayer;

use super::{
    Node,
    accept::{connections, tls_acceptor},
    auth::Gate,
    commit::{Committer, OpenCore},
    dial::{DialArgs, FRAME_BYTES, KEEPALIVE},
    identity_files::{read_identity, read_revocation},
    keeper::Keeper,
    layer::answer,
    node::Writing,
    page,
    process::{LogArgs, Stop, random_uuid},
    quota::Quotas,
    trust::TrustService,
    turns::{SharedLog, Sharing},
};
use crate::{
    core::{Base, Core, Origin, Setup},
    refusal::Result as Refused,
    store::{Folder, Holding},
    trust::Manifest,
};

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
    #[command(flatten)]
    pub dial: DialArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

/// What only one of the services is told.
pub enum Kind {
    /// With the log that it shares with other managers, if any.
    Manager(Option<Box<dyn SharedLog>>),
    Replica {
        manager: Manifest,
        pins: Vec<Manifest>,
    },
}

/// A node that has its folder, its core and its port, and is about to serve.
pub struct Listener<C> {
    pub node: Arc<Node<C>>,
    open_core: OpenCore<C>,
    origin: Origin,
    sharing: Option<Sharing>,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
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
    pub async fn open(
        args: &NodeArgs,
        listen: SocketAddr,
        stop: Stop,
        kind: Kind,
        open_core: fn(Base, Origin) -> Refused<C>,
    ) -> Result<Self> {
        let tls = args
            .tls_cert
            .as_ref()
            .zip(args.tls_key.as_ref())
            .map(|(certificate, key)| tls_acceptor(certificate, key))
            .transpose()?;
        ensure!(
            tls.is_some() || listen.ip().is_loopback() || args.dial.plaintext,
            "refusing to serve plaintext on {listen}, which is not loopback; give --tls-cert and --tls-key, or \
             --plaintext on a network that you trust"
        );
        let identity = read_identity(&args.identity)?;
        let revocations = args.revocation.iter().map(|path| read_revocation(path)).collect::<Result<_>>()?;
        let (manager, pins, log) = match kind {
            Kind::Manager(log) => (None, Vec::new(), log),
            Kind::Replica { manager, pins } => (Some(manager), pins, None),
        };
        let (folder, work) = (Folder::lock(&args.data)?, Arc::<Notify>::default());
        let is_folder_new = folder.holding()? == Holding::Nothing;
        let (shelf, mut sharing) = (folder.shelf(log.is_some())?, None);
        let (store, origin) = match log {
            Some(log) => sharing.insert(Sharing { log, shelf }).join(work.clone()).await?,
            None => {
                (shelf.open_store()?, Origin { home: folder.home()?, run: random_uuid().to_string(), handover: None })
            }
        };
        let setup = Setup { identity, node: folder.node_id(random_uuid())?, manager, pins, revocations };
        let identity_folder = args.identity.clone();
        let open_core: OpenCore<C> = Box::new(move |store, origin| {
            let identity = read_identity(&identity_folder).unwrap_or_else(|_| setup.identity.clone());
            Ok(open_core(Base::open(store, Setup { identity, ..setup.clone() })?, origin)?)
        });
        let node = Arc::new(Node::new(open_core(store, origin.clone())?, work, sharing.is_some(), stop.child_token()));
        let socket = bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
        Ok(Self {
            node,
            open_core,
            origin,
            sharing,
            socket,
            tls,
            identity_folder: args.identity.clone(),
            is_folder_new,
            _folder: folder,
        })
    }

    /// Serves `routes`, with `Trust`, health, reflection and the pages, until the node is stopped. `services` names
    /// them, and `background` runs beside them.
    pub async fn serve(self, routes: Routes, services: &[&str], background: impl Future<Output = ()>) -> Result<()> {
        let Self { node, open_core, origin, sharing, socket, tls, identity_folder, is_folder_new, _folder } = self;
        let services = &[services, &[caseledger_proto::node::trust_server::SERVICE_NAME]].concat();
        let (health, health_service) = tonic_health::server::health_reporter();
        report_health(&health, services, true).await;
        let (gate, quotas) = (Arc::new(Gate::new(node.clone())), Arc::<Quotas>::default());
        let routes = routes.add_service(TrustService::server(node.clone())).add_service(health_service);
        let routes =
            routes.add_service(reflection(services).build_v1()?).add_service(reflection(services).build_v1alpha()?);
        let routes =
            routes.into_axum_router().merge(page::routes(gate.clone(), tls.is_some())).fallback(page::fallback);
        // A query may hold a sign-in code, so only the path is traced.
        let span = |request: &http::Request<Body>| tracing::debug_span!("call", path = request.uri().path());
        let layer = layer_fn(move |routes: Routes| {
            let (gate, quotas) = (gate.clone(), quotas.clone());
            service_fn(move |request| answer(gate.clone(), quotas.clone(), routes.clone(), request))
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
        let committer = Arc::new(Committer {
            node: node.clone(),
            keeper: Keeper::start(node.clone())?,
            open_core,
            is_finishing: false.into(),
        });
        let ((), first_batch) = node.write(|_, _| ()).await?;
        let committing = tokio::spawn(commit(committer.clone(), sharing, origin));
        // It holds what the flags have asked for, which a node that lost it would never do again.
        node.settle(first_batch).await?;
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
        let watching_the_disk = async {
            let (mut writing, mut is_serving) = (node.writing.subscribe(), true);
            while writing.wait_for(|writing| is_serving == (*writing == Writing::Refused)).await.is_ok() {
                is_serving = !is_serving;
                report_health(&health, services, is_serving).await;
            }
        };
        let grace = async {
            node.stop
                .run_until_cancelled(async {
                    tokio::join!(background, watching_the_disk, node.keep_time(&identity_folder))
                })
                .await;
            tokio::time::sleep(GRACE).await;
        };
        let served = tokio::select! {
            served = serving => served,
            () = grace => Ok(()),
        };
        let flushed = node.write(|core, now| core.flush(now)).await;
        committer.is_finishing.store(true, Ordering::Release);
        node.work.notify_one();
        committing.await??;
        tokio::task::spawn_blocking(move || committer.keeper.finish()).await??;
        flushed?.0?;
        Ok(served?)
    }
}

/// Makes the node's batches durable. However that ends, the node stops, and nothing is left waiting.
async fn commit<C: Core>(committer: Arc<Committer<C>>, sharing: Option<Sharing>, origin: Origin) -> Result<()> {
    let node = &committer.node;
    let ended = match sharing.zip(node.wishes.as_ref()) {
        Some((sharing, wishes)) => committer.take_turns(sharing, wishes).await,
        None => committer.write_batches(&origin).await,
    };
    node.stop.cancel();
    let _core = node.core.lock();
    committer.begin_anew(node.last_durable_batch(), Writing::Refused);
    ended
}

async fn report_health(health: &HealthReporter, services: &[&str], is_serving: bool) {
    for service in services.iter().chain(&[""]) {
        health
            .set_service_status(service, if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing })
            .await;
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
