//! Keeps one holder's costly calls from standing between another's call and the processor.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::poll;
use tokio::sync::Semaphore;

use crate::transport::Listening;

/// A holder whose calls work this long in one go, on average, has them take turns.
const HEAVY_WORK: Duration = Duration::from_micros(200);
/// A longer stretch counts as this, since the system may just have run another process.
const STRETCH_MAX: Duration = Duration::from_millis(2);

/// Places in which heavy work may be done: one for each thread.
pub(super) fn turns() -> Semaphore {
    Semaphore::new(tokio::runtime::Handle::current().metrics().num_workers())
}

/// One holder's. Its heavy work waits for one of its own turns, and then for one of those that all holders share.
pub(super) struct Pacer {
    own_turns: Semaphore,
    shared_turns: Arc<Semaphore>,
    /// A moving average of the stretches of work, in nanoseconds.
    stretch: AtomicU64,
}

impl Pacer {
    pub fn new(shared_turns: Arc<Semaphore>) -> Self {
        Self { own_turns: turns(), shared_turns, stretch: AtomicU64::new(0) }
    }

    pub async fn run<F: Future>(&self, work: F, stream: Option<&Listening>) -> F::Output {
        let mut work = pin!(work);
        loop {
            let average = self.stretch.load(Ordering::Relaxed);
            let mut turn = None;
            let needs_turn = average > HEAVY_WORK.as_nanos() as u64;
            let skips_turn = stream.is_some_and(|stream| stream.skips_turn(needs_turn));
            if needs_turn && !skips_turn {
                turn = Some((self.own_turns.acquire().await, self.shared_turns.acquire().await));
                // Whatever else is ready goes first.
                tokio::task::yield_now().await;
            }
            let began = Instant::now();
            let polled = poll!(&mut work);
            let stretch = began.elapsed().min(STRETCH_MAX).as_nanos() as u64;
            // It rises faster than it falls.
            let weight = if stretch > average { 4 } else { 16 };
            if !skips_turn {
                self.stretch.store((average * (weight - 1) + stretch) / weight, Ordering::Relaxed);
            }
            drop(turn);
            match polled {
                std::task::Poll::Ready(output) => return output,
                std::task::Poll::Pending => futures_util::pending!(),
            }
        }
    }
}
