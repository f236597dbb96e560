//! The core's lock, which keeps the longest time that it has been held.
//!
//! That is processor time, so a thread that the system puts aside for a while does not show as a costly step.

use std::{
    cell::Cell,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use rustix::time::{ClockId, clock_gettime};

/// Reading a thread's processor time takes a system call, so it is read at most this often, and is this exact.
const RESOLUTION: Duration = Duration::from_micros(500);
/// A hold that takes this long is logged, at the debug level.
const LONG_HOLD: Duration = Duration::from_millis(8);

thread_local! {
    /// When this thread's processor time was last read, and what it was.
    static LAST_READING: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

pub(super) struct CoreLock<C> {
    core: Mutex<C>,
    longest_nanos: AtomicU64,
}

pub(super) struct Held<'a, C> {
    core: MutexGuard<'a, C>,
    longest_nanos: &'a AtomicU64,
    step: &'static str,
    began: Instant,
    processor_time_before: Duration,
}

impl<C> CoreLock<C> {
    pub fn new(core: C) -> Self {
        Self { core: Mutex::new(core), longest_nanos: AtomicU64::new(0) }
    }

    /// `step` names the holder in the log.
    pub fn lock(&self, step: &'static str) -> Held<'_, C> {
        let (core, began) = (self.core.lock(), Instant::now());
        let recent = LAST_READING.get().filter(|(at, _)| began < *at + RESOLUTION);
        let reading = recent.unwrap_or_else(|| (began, processor_time()));
        LAST_READING.set(Some(reading));
        Held { core, longest_nanos: &self.longest_nanos, step, began, processor_time_before: reading.1 }
    }

    pub fn longest_hold(&self) -> Duration {
        Duration::from_nanos(self.longest_nanos.load(Ordering::Relaxed))
    }
}

impl<C> Drop for Held<'_, C> {
    fn drop(&mut self) {
        let elapsed = self.began.elapsed();
        if elapsed > RESOLUTION {
            let took = elapsed.min(processor_time() - self.processor_time_before);
            self.longest_nanos.fetch_max(took.as_nanos() as u64, Ordering::Relaxed);
            if took > LONG_HOLD {
                tracing::debug!(step = self.step, "the lock was held for {took:?}");
            }
        }
    }
}

impl<C> Deref for Held<'_, C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.core
    }
}

impl<C> DerefMut for Held<'_, C> {
    fn deref_mut(&mut self) -> &mut C {
        &mut self.core
    }
}
