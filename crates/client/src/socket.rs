//! A TCP connection that never stops reading while it writes, and that knows when it has last heard something.
//!
//! HTTP/2 libraries and proxies may stop reading while their own writes are blocked. If both ends do, neither goes on.

use std::{
    collections::VecDeque,
    io::{self, IoSlice, Read},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
};

use caseledger_shared::timing::SILENCE_MAX;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::{Instant, Sleep, sleep},
};

/// Flow control keeps the two streams of a link within this.
const READ_AHEAD_BYTES_MAX: usize = 4 << 20;
/// Anyone can open a connection, so all of a process's together read no further ahead than this.
const ALL_READ_AHEAD_BYTES_MAX: usize = 32 << 20;
static ALL_READ_AHEAD_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Counts the bytes that a connection has received.
#[derive(Clone, Default)]
pub struct Received(Arc<AtomicUsize>);

impl Received {
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

pub struct Socket {
    stream: TcpStream,
    /// What arrived while a write was blocked.
    read_ahead: VecDeque<u8>,
    received: Received,
    heard_at: Instant,
    /// When to look next whether the other end has been silent for too long.
    watchdog: Option<Pin<Box<Sleep>>>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let (read_ahead, received) = Default::default();
        Ok(Self { stream, read_ahead, received, heard_at: Instant::now(), watchdog: None })
    }

    /// Has reads fail once nothing has arrived for [`SILENCE_MAX`].
    pub fn failing_on_silence(mut self) -> Self {
        self.watchdog = Some(Box::pin(sleep(SILENCE_MAX)));
        self
    }

    pub fn received(&self) -> Received {
        self.received.clone()
    }

    fn poll_stream(&mut self, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        if Pin::new(&mut self.stream).poll_read(context, into)?.is_ready() {
            self.received.0.fetch_add(into.filled().len() - before, Ordering::Relaxed);
            self.heard_at = Instant::now();
            return Poll::Ready(Ok(()));
        }
        let Some(watchdog) = &mut self.watchdog else { return Poll::Pending };
        while watchdog.as_mut().poll(context).is_ready() {
            if self.heard_at.elapsed() >= SILENCE_MAX {
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the other end has fallen silent")));
            }
            watchdog.as_mut().reset(self.heard_at + SILENCE_MAX);
        }
        Poll::Pending
    }

    /// Takes in what has arrived. It returns only a failure, or that there is no more to take.
    fn poll_read_ahead(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut bytes = [0; 16 << 10];
        while self.read_ahead.len() < READ_AHEAD_BYTES_MAX
            && ALL_READ_AHEAD_BYTES.load(Ordering::Relaxed) < ALL_READ_AHEAD_BYTES_MAX
        {
            let mut arrived = ReadBuf::new(&mut bytes);
            ready!(self.poll_stream(context, &mut arrived))?;
            if arrived.filled().is_empty() {
                break;
            }
            self.read_ahead.extend(arrived.filled());
            ALL_READ_AHEAD_BYTES.fetch_add(arrived.filled().len(), Ordering::Relaxed);
            // The task may have found nothing to read just before.
            context.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        ALL_READ_AHEAD_BYTES.fetch_sub(self.read_ahead.len(), Ordering::Relaxed);
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.read_ahead.is_empty() {
            return self.poll_stream(context, into);
        }
        let wanted = into.remaining().min(self.read_ahead.len());
        let count = self.read_ahead.read(into.initialize_unfilled_to(wanted))?;
        into.advance(count);
        ALL_READ_AHEAD_BYTES.fetch_sub(count, Ordering::Relaxed);
        if self.read_ahead.is_empty() {
            self.read_ahead.shrink_to_fit();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        if written.is_pending() {
            _ = self.poll_read_ahead(context)?;
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpSocket,
    };

    use super::*;

    #[tokio::test]
    async fn two_ends_that_both_write_before_they_read_get_through() {
        let small = || {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_send_buffer_size(64 << 10).and(socket.set_recv_buffer_size(64 << 10)).unwrap();
            socket
        };
        let listener = small();
        listener.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = listener.listen(1).unwrap();
        let ours = Socket::new(small().connect(listener.local_addr().unwrap()).await.unwrap()).unwrap();
        let theirs = listener.accept().await.unwrap().0;
        async fn exchange(mut end: impl AsyncRead + AsyncWrite + Unpin) {
            let sent: Vec<_> = (0..=250).cycle().take(2 << 20).collect();
            let mut arrived = vec![0; sent.len()];
            end.write_all(&sent).await.unwrap();
            end.read_exact(&mut arrived).await.unwrap();
            assert!(arrived == sent);
        }
        let both = async { tokio::join!(exchange(ours), exchange(theirs)) };
        tokio::time::timeout(SILENCE_MAX, both).await.expect("neither end goes on");
    }
}
