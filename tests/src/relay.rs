//! A proxy in front of a node that records, drops, alters and adds messages on its two-way streams.

use std::{convert::Infallible, sync::Arc};

use caseledger_proto::{self as pb, MESSAGE_BYTES_MAX};
use caseledger_shared::refusal::Result;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::mpsc, task::JoinHandle};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Request, Response, Status, Streaming,
    body::Body,
    transport::{Channel, Endpoint, Server, server::TcpIncoming},
};
use tower::{ServiceExt, service_fn};

use crate::process::Port;

type Filter<T> = Box<dyn FnMut(&mut T) + Send>;

/// One direction of a stream.
pub struct Tap<T> {
    filter: Mutex<Filter<T>>,
    crossed: Mutex<Vec<T>>,
    injector: Mutex<Option<mpsc::UnboundedSender<Result<T, Status>>>>,
}

impl<T> Default for Tap<T> {
    fn default() -> Self {
        Self { filter: Mutex::new(Box::new(|_| {})), crossed: Mutex::default(), injector: Mutex::default() }
    }
}

impl<T: Clone> Tap<T> {
    /// Has `filter` change each message from now on.
    pub fn filter(&self, filter: impl FnMut(&mut T) + Send + 'static) {
        *self.filter.lock() = Box::new(filter);
    }

    /// Every message that has left the relay in this direction.
    pub fn crossed(&self) -> Vec<T> {
        self.crossed.lock().clone()
    }

    pub fn is_open(&self) -> bool {
        self.injector.lock().as_ref().is_some_and(|injector| !injector.is_closed())
    }

    /// Adds a message to the newest stream.
    pub fn inject(&self, message: T) {
        self.send(Ok(message));
    }

    /// Ends the newest stream with an error that no node has sent, as a proxy does.
    pub fn break_off(&self, why: &str) {
        self.send(Err(Status::internal(why)));
    }

    fn send(&self, message: Result<T, Status>) {
        assert!(
            self.injector.lock().as_ref().is_some_and(|injector| injector.send(message).is_ok()),
            "no stream is open"
        );
    }

    fn pass(self: Arc<Self>, source: Streaming<T>) -> impl futures_util::Stream<Item = Result<T, Status>> {
        let (injector, injected) = mpsc::unbounded_channel();
        *self.injector.lock() = Some(injector);
        let tap = self.clone();
        let filtered = source.map(move |mut message| {
            message.iter_mut().for_each(|message| tap.filter.lock()(message));
            message
        });
        let filtered = filtered.chain(stream::iter([Err(Status::unavailable("the stream has ended"))]));
        let all = stream::select(filtered, UnboundedReceiverStream::new(injected));
        all.inspect(move |message| self.crossed.lock().extend(message.as_ref().ok().cloned()))
    }
}

pub struct Relay {
    pub url: String,
    pub sync_up: Arc<Tap<pb::SyncRequest>>,
    pub sync_down: Arc<Tap<pb::SyncResponse>>,
    pub gossip_up: Arc<Tap<pb::GossipBatch>>,
    pub gossip_down: Arc<Tap<pb::GossipBatch>>,
    server: JoinHandle<()>,
    _port: Port,
}

impl Relay {
    pub fn start(upstream: &str) -> Self {
        Self::start_on(Server::builder(), upstream)
    }

    pub fn start_on(server: Server, upstream: &str) -> Self {
        let (port, upstream) = (Port::reserve(), Endpoint::from_shared(upstream.to_owned()).unwrap().connect_lazy());
        let (sync_up, sync_down) = (Arc::<Tap<_>>::default(), Arc::<Tap<_>>::default());
        let (gossip_up, gossip_down) = (Arc::<Tap<_>>::default(), Arc::<Tap<_>>::default());
        let (sync, gossip) = ((sync_up.clone(), sync_down.clone()), (gossip_up.clone(), gossip_down.clone()));
        let route = service_fn(move |request: http::Request<Body>| {
            let (upstream, sync, gossip) = (upstream.clone(), sync.clone(), gossip.clone());
            async move {
                Ok::<_, Infallible>(match request.uri().path() {
                    "/caseledger.v1.CaseManager/Sync" => tapped(upstream, request, sync).await,
                    "/caseledger.v1.Trust/Gossip" => tapped(upstream, request, gossip).await,
                    _ => upstream
                        .oneshot(request)
                        .await
                        .unwrap_or_else(|_| Status::unavailable("no upstream").into_http()),
                })
            }
        });
        let incoming = TcpIncoming::bind(port.address()).unwrap().with_nodelay(Some(true));
        let server = tokio::spawn(async { server.serve_with_incoming(route, incoming).await.unwrap() });
        Self {
            url: format!("http://{}", port.address()),
            sync_up,
            sync_down,
            gossip_up,
            gossip_down,
            server,
            _port: port,
        }
    }

    /// What the replica has said, in order.
    pub fn said(&self) -> Vec<pb::replica_message::Kind> {
        self.sync_up
            .crossed()
            .into_iter()
            .flat_map(|request| request.messages)
            .filter_map(|message| message.kind)
            .collect()
    }

    /// Sends the replica these as if they came from the manager.
    pub fn announce(&self, kinds: impl IntoIterator<Item = pb::manager_message::Kind>) {
        self.sync_down.inject(pb::SyncResponse {
            messages: kinds.into_iter().map(|kind| pb::ManagerMessage { kind: Some(kind) }).collect(),
        });
    }

    /// From now on, lets only those of the manager's messages through that `keep` says to, and none of its gossip.
    pub fn let_through(&self, mut keep: impl FnMut(&pb::manager_message::Kind) -> bool + Send + 'static) {
        self.gossip_down.filter(|batch| batch.messages.clear());
        self.sync_down
            .filter(move |response| response.messages.retain(|message| message.kind.as_ref().is_some_and(&mut keep)));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn tapped<Up, Down>(
    upstream: Channel,
    request: http::Request<Body>,
    taps: (Arc<Tap<Up>>, Arc<Tap<Down>>),
) -> http::Response<Body>
where
    Up: Message + Default + Clone + 'static,
    Down: Message + Default + Clone + 'static,
{
    let path = request.uri().path_and_query().unwrap().clone();
    let forward = service_fn(move |request: Request<Streaming<Up>>| {
        let (upstream, path, (up, down)) = (upstream.clone(), path.clone(), taps.clone());
        async move {
            let mut client = tonic::client::Grpc::new(upstream).max_decoding_message_size(MESSAGE_BYTES_MAX);
            client.ready().await.map_err(|_| Status::unavailable("no upstream"))?;
            let request = request.map(|source| tokio_stream::StreamExt::map_while(up.pass(source), Result::ok));
            let response: Response<Streaming<Down>> =
                client.streaming(request, path, pb::ClientCodec::default()).await?;
            Ok(response.map(|source| down.pass(source)))
        }
    });
    tonic::server::Grpc::new(pb::ClientCodec::default())
        .max_decoding_message_size(MESSAGE_BYTES_MAX)
        .streaming(forward, request)
        .await
}
