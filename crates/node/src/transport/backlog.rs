//! Bounds the streams whose bytes nobody is reading. Each of those may have a whole window in memory.
//!
//! A stream counts as waiting whenever it is not listening for more. If too many wait when its bytes come, it is
//! refused.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use caseledger_shared::refusal::Result;

use super::memory::{Memory, Waiting};

/// Whether a stream is listening. If so it must not wait for a turn at the processor, since it would not be counted.
pub(crate) struct Listening {
    is_listening: AtomicBool,
    has_skipped_turn: AtomicBool,
}

impl Listening {
    /// Whether the stream's next stretch of work skips the turn that it needs, if it needs one.
    pub fn skips_turn(&self, needs_turn: bool) -> bool {
        let skips = needs_turn && self.is_listening.load(Relaxed);
        self.has_skipped_turn.store(skips, Relaxed);
        skips
    }
}

pub(super) struct Backlog {
    memory: Memory,
    waiting: Option<Waiting>,
    listening: Arc<Listening>,
}

/// Counts the stream again when it stops listening, even if nothing has come.
struct Listen<'a>(&'a mut Backlog);

impl Drop for Listen<'_> {
    fn drop(&mut self) {
        self.0.listening.is_listening.store(false, Relaxed);
        self.0.waiting = Some(self.0.memory.wait());
    }
}

impl Backlog {
    pub fn new(memory: Memory) -> Self {
        let listening = Arc::new(Listening { is_listening: true.into(), has_skipped_turn: false.into() });
        Self { memory, waiting: None, listening }
    }

    pub fn listening(&self) -> Arc<Listening> {
        self.listening.clone()
    }

    pub async fn listen<T>(&mut self, arrival: impl Future<Output = Option<T>>) -> Result<Option<T>> {
        // A stream that has its place keeps it while there is more to read.
        let mut arrival = std::pin::pin!(arrival);
        if self.waiting.is_some()
            && let std::task::Poll::Ready(arrived) = futures_util::poll!(&mut arrival)
        {
            return Ok(arrived);
        }
        self.waiting = None;
        self.listening.is_listening.store(true, Relaxed);
        let listen = Listen(self);
        let arrived = arrival.await;
        drop(listen);
        self.waiting.iter().filter(|_| arrived.is_some()).try_for_each(Waiting::check)?;
        Ok(arrived)
    }

    /// Call it before working on what has come.
    pub async fn take_skipped_turn(&self) {
        if self.listening.has_skipped_turn.swap(false, Relaxed) {
            tokio::task::yield_now().await;
        }
    }
}
