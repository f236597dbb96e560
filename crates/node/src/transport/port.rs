//! The node's one port. It opens before the log is read, so that a long start shows as live and not ready.

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::response::IntoResponse;
use caseledger_client::{dial::FRAME_BYTES, socket::Socket};
use caseledger_shared::{
    refusal,
    timing::{KEEPALIVE, SILENCE_MAX, TRANSFER_MAX},
};
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{rt::Executor, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto,
};
use rustix::{
    net::sockopt,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};
use tonic::body::Body;

use super::{coalesce::Coalesced, task::Spawner};
use crate::{call_error::status_of, process::Stop};

/// What one stream may have sent that the node has not taken.
const WINDOW_BYTES: u32 = 512 << 10;
const STREAMS_MAX: u32 = 1024;
/// A connection that says nothing for this long, or does not finish its TLS handshake, is dropped.
const GREETING_WAIT: Duration = Duration::from_secs(10);
/// Most starts are over within this time, so all but a probe waits for it before it is refused.
const START_WAIT: Duration = Duration::from_secs(1);

type Handler = Box<dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync>;

pub(crate) struct Port {
    pub address: SocketAddr,
    server: Arc<Server>,
    _accepting: AbortOnDropHandle<()>,
}

struct Server {
    http: auto::Builder<Spawner>,
    tls: Option<TlsAcceptor>,
    /// Set once the node has started.
    handler: OnceLock<Handler>,
    has_started: CancellationToken,
    stop: Stop,
    connections: TaskTracker,
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    // The usual soft limit of 1,024 files would let idle connections keep the log from opening its next segment.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// Has the kernel end a connection whose other end is gone. Unlike a ping, it counts a slow transfer as life.
fn watch_for_death(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE / 3)?;
    #[cfg(target_os = "linux")]
    {
        sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
        sockopt::set_tcp_user_timeout(stream, SILENCE_MAX.as_millis() as u32)?;
    }
    Ok(())
}

impl Port {
    /// Takes connections until `stop`. Until [`Port::serve`], it only says that the node is starting.
    pub fn open(address: SocketAddr, tls: Option<TlsAcceptor>, stop: Stop) -> io::Result<Self> {
        let listener = bind(address)?;
        let mut http = auto::Builder::new(Spawner);
        http.http1().timer(TokioTimer::new());
        http.http2()
            .timer(TokioTimer::new())
            .initial_stream_window_size(WINDOW_BYTES)
            // Streams that wait for memory must not use up the window of those that have it.
            .initial_connection_window_size(STREAMS_MAX * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(STREAMS_MAX)
            // All of a caller's calls may time out together.
            .max_pending_accept_reset_streams(STREAMS_MAX as usize)
            .keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(TRANSFER_MAX);
        let (handler, has_started, connections) = Default::default();
        let server = Arc::new(Server { http, tls, handler, has_started, stop, connections });
        let address = listener.local_addr()?;
        let accepting = AbortOnDropHandle::new(tokio::spawn(server.clone().accept(listener)));
        Ok(Self { address, server, _accepting: accepting })
    }

    /// Each request has its caller's [`SocketAddr`] as an extension.
    pub fn serve(&self, handler: Handler) {
        _ = self.server.handler.set(handler);
        self.server.has_started.cancel();
    }

    /// Returns once the node is stopping, and every connection has ended.
    pub async fn closed(&self) {
        self.server.connections.wait().await;
    }
}

impl Server {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Some(accepted) = self.stop.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, caller)) => {
                    Spawner.execute(self.connections.track_future(self.clone().greet(stream, caller)))
                }
                // Most likely the process is out of files, and some will be closed soon.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
        self.connections.close();
    }

    async fn greet(self: Arc<Self>, stream: TcpStream, caller: SocketAddr) -> io::Result<()> {
        watch_for_death(&stream)?;
        timeout(GREETING_WAIT, stream.readable()).await??;
        let socket = Socket::new(stream)?;
        match &self.tls {
            Some(tls) => self.converse(timeout(GREETING_WAIT, tls.accept(socket)).await??, caller).await,
            None => self.converse(socket, caller).await,
        }
        Ok(())
    }

    async fn converse(self: &Arc<Self>, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, caller: SocketAddr) {
        let server = self.clone();
        let service = service_fn(move |mut request: Request<_>| {
            request.extensions_mut().insert(caller);
            server.clone().answer(request.map(Body::new))
        });
        let mut connection = std::pin::pin!(self.http.serve_connection(TokioIo::new(Coalesced::new(io)), service));
        if self.stop.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let is_grpc = is_grpc(request.headers());
        let is_probe = ["/livez", "/readyz"].contains(&request.uri().path());
        if self.handler.get().is_none() && !is_probe {
            _ = timeout(START_WAIT, self.has_started.cancelled()).await;
        }
        Ok(match self.handler.get() {
            Some(handler) => handler(request).await,
            None if is_grpc => status_of(refusal!(Starting, "this node is starting; see its log")).into_http(),
            None if request.uri().path() == "/livez" => "live\n".into_response().map(Body::new),
            None => (StatusCode::SERVICE_UNAVAILABLE, "starting\n").into_response().map(Body::new),
        })
    }
}
