//! A node from its flags to its clean stop.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::time::MissedTickBehavior;
use tonic::{
    service::Routes,
    transport::{self, Server, ServerTlsConfig, server::TcpIncoming},
};
use tower::util::MapResponseLayer;
use tower_http::trace::TraceLayer;

use super::{
    Node,
    auth::{AuthLayer, Gate},
    commit::Committer,
    dial::{DialArgs, FRAME_BYTES, KEEPALIVE, WINDOW_BYTES},
    identity_files::{read_identity, read_revocation},
    limits::explain_response,
    process::{LogArgs, Stop, random_uuid},
    trust::TrustService,
};
use crate::{
    core::{Base, Core, Setup},
    store::Folder,
    trust::Manifest,
};

const TICK: Duration = Duration::from_millis(50);
const IDENTITY_CHECK_TICKS: u32 = 10;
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

/// A node that has its folder, its core and its port, and is about to serve.
pub struct Listener<C> {
    pub node: Arc<Node<C>>,
    server: Server,
    incoming: TcpIncoming,
    identity_folder: PathBuf,
    _folder: Folder,
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

impl<C: Core> Listener<C> {
    /// A replica gives its manager's manifest, and those that it pins.
    pub fn open(
        args: &NodeArgs,
        listen: SocketAddr,
        stop: Stop,
        (manager, pins): (Option<Manifest>, Vec<Manifest>),
        open_core: impl FnOnce(Base) -> Result<C>,
    ) -> Result<Self> {
        let mut server = Server::builder()
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(2 * KEEPALIVE));
        match args.tls_cert.as_ref().zip(args.tls_key.as_ref()) {
            Some((certificate, key)) => {
                let identity = transport::Identity::from_pem(read_pem(certificate)?, read_pem(key)?);
                server = server
                    .tls_config(ServerTlsConfig::new().identity(identity))
                    .context("cannot use the certificate")?;
            }
            None => ensure!(
                listen.ip().is_loopback() || args.dial.plaintext,
                "refusing to serve plaintext on {listen}, which is not loopback; give --tls-cert and --tls-key, or \
                 --plaintext on a network that you trust"
            ),
        }
        let identity = read_identity(&args.identity)?;
        let revocations = args.revocation.iter().map(|path| read_revocation(path)).collect::<Result<_>>()?;
        let folder = Folder::lock(&args.data)?;
        let setup = Setup { identity, node: folder.node_id(random_uuid())?, manager, pins, revocations };
        let core = open_core(Base::open(folder.open_store()?, setup)?)?;
        let incoming = TcpIncoming::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
        Ok(Self {
            node: Arc::new(Node::new(core, stop.child_token())),
            server,
            incoming: incoming.with_nodelay(Some(true)),
            identity_folder: args.identity.clone(),
            _folder: folder,
        })
    }

    /// Serves `routes`, with `Trust`, health and reflection, until the node is stopped. `services` names them, and
    /// `background` runs beside them.
    pub async fn serve(self, routes: Routes, services: &[&str], background: impl Future<Output = ()>) -> Result<()> {
        let Self { node, server, incoming, identity_folder, _folder } = self;
        let services = &[services, &[caseledger_proto::trust_server::SERVICE_NAME]].concat();
        let routes = routes.add_service(TrustService::server(node.clone()));
        let (health, health_service) = tonic_health::server::health_reporter();
        for service in services {
            health.set_service_status(service, tonic_health::ServingStatus::Serving).await;
        }
        let reflection = || {
            let sets = [
                caseledger_proto::DESCRIPTORS,
                tonic_health::pb::FILE_DESCRIPTOR_SET,
                tonic_types::pb::FILE_DESCRIPTOR_SET,
            ];
            let builder = sets.into_iter().fold(tonic_reflection::server::Builder::configure(), |builder, set| {
                builder.register_encoded_file_descriptor_set(set)
            });
            services
                .iter()
                .chain(&["grpc.health.v1.Health"])
                .fold(builder, |builder, name| builder.with_service_name(*name))
        };
        let routes = routes
            .add_service(health_service)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        let committer = Committer::start(node.clone())?;
        let actor = node.step(|core, _| core.base().actor().clone());
        tracing::info!(address = %incoming.local_addr()?, %actor, "the {} is listening", C::SERVICE);
        let serving = server
            .layer(TraceLayer::new_for_grpc().on_failure(()).on_body_chunk(()))
            .layer(MapResponseLayer::new(explain_response))
            .layer(AuthLayer(Arc::new(Gate::new(node.clone()))))
            .add_routes(routes)
            .serve_with_incoming_shutdown(incoming, node.stop.cancelled());
        let grace = async {
            node.stop.run_until_cancelled(async { tokio::join!(background, node.keep_time(&identity_folder)) }).await;
            tokio::time::sleep(GRACE).await;
        };
        let served = tokio::select! {
            served = serving => served,
            () = grace => Ok(()),
        };
        tokio::task::spawn_blocking(|| committer.finish()).await??;
        Ok(served?)
    }
}

impl<C: Core> Node<C> {
    async fn keep_time(&self, identity_folder: &Path) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for count in (0..IDENTITY_CHECK_TICKS).cycle() {
            ticks.tick().await;
            if count == 0 {
                self.notice_identity(identity_folder);
            }
            if let Err(refusal) = self.step(|core, now| core.tick(now)) {
                tracing::error!("{refusal}");
            }
        }
    }

    /// Takes up a rotated key. Files that do not fit each other are half-way through being replaced.
    pub fn notice_identity(&self, folder: &Path) {
        if let Ok(identity) = read_identity(folder)
            && let Err(refusal) = self.step(|core, _| core.base().adopt(identity))
        {
            tracing::warn!("cannot use the new identity files: {refusal}");
        }
    }
}
