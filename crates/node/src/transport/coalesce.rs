//! When a connection lets other tasks go first: amid a long read, and to send many small answers with one system call.
//!
//! Tokio runs a task that has just been woken before the others that are ready. So a connection would write each of a
//! batch's receipts by itself, before the next had been made. On a busy connection it lets the others go first.
//! Without this, the benchmark's `writers` row is about 8% slower.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A caller that waits for each answer cannot draw the next this soon, so it is never held up.
const BUSY_WITHIN: Duration = Duration::from_micros(80);
const SMALL_BYTES: usize = 4096;
/// A connection that has read this much lets its calls take it, or refuse it, before it reads on.
const READ_AT_ONCE_BYTES: usize = 256 << 10;

pub(crate) struct Coalesced<T> {
    io: T,
    /// None once the next write has let the others go first.
    written_at: Option<Instant>,
    bytes_read: usize,
}

impl<T> Coalesced<T> {
    pub fn new(io: T) -> Self {
        Self { io, written_at: None, bytes_read: 0 }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Coalesced<T> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let is_small = parts.iter().map(|part| part.len()).sum::<usize>() < SMALL_BYTES;
        if self.written_at.take().is_some_and(|at| is_small && at.elapsed() < BUSY_WITHIN) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let written = Pin::new(&mut self.io).poll_write_vectored(context, parts);
        self.written_at = Some(Instant::now());
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Coalesced<T> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.bytes_read >= READ_AT_ONCE_BYTES {
            self.bytes_read = 0;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = into.filled().len();
        let read = Pin::new(&mut self.io).poll_read(context, into);
        self.bytes_read = if read.is_ready() { self.bytes_read + into.filled().len() - before } else { 0 };
        read
    }
}
