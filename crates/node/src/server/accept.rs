//! Taking connections. One that says nothing, or never finishes its TLS handshake, is dropped.

use std::{io, time::Duration};

use caseledger_shared::refusal::Result;
use futures_util::{Stream, StreamExt};
use tokio::net::{TcpListener, TcpStream};

use super::coalesce::Coalesced;

const GREETING_WAIT: Duration = Duration::from_secs(10);
const GREETINGS_MAX: usize = 8192;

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
