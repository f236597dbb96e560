//! How much one stream has carried. A proxy that ends a stream at its limit gives no reason, and this shows it.

use std::{
    fmt,
    sync::atomic::{AtomicUsize, Ordering},
    time::Instant,
};

use prost::Message;

pub struct Tally {
    opened: Instant,
    bytes_sent: AtomicUsize,
}

impl Tally {
    pub fn new() -> Self {
        Self { opened: Instant::now(), bytes_sent: AtomicUsize::new(0) }
    }

    pub fn count<T: Message>(&self, sent: T) -> T {
        self.bytes_sent.fetch_add(sent.encoded_len(), Ordering::Relaxed);
        sent
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, kib) = (self.opened.elapsed().as_secs(), self.bytes_sent.load(Ordering::Relaxed) >> 10);
        write!(f, "after {seconds} s and {kib} KiB sent")
    }
}
