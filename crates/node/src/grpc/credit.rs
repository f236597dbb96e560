//! Flow control of our own, for what a listener sends on a link or in gossip.
//!
//! HAProxy 2.6 stops reading a whole connection while one of its streams has no HTTP/2 window. If that happens
//! in both directions, each end's window update waits behind data for ever. So the dialler has a window that it never
//! fills, says how many messages it has taken, and the listener keeps only so much in flight.

use std::collections::VecDeque;

use caseledger_proto::{MESSAGE_BYTES_MAX, version::takes_summaries};
use futures_util::{Stream, stream};
use tokio::sync::watch;
use tonic::{metadata::MetadataMap, transport::Endpoint};

/// It keeps a fast link busy. An entry that a caller waits for has no more than this ahead of it.
const IN_FLIGHT_BYTES_MAX: usize = 2 << 20;
/// The dialler reports each time that it has taken this much.
const REPORT_BYTES: usize = IN_FLIGHT_BYTES_MAX / 8;
/// Past this many messages, the oldest counts as taken.
const UNREPORTED_MAX: usize = 1024;
/// One message may go past the limit, and HTTP/2 returns a window only when a part of it is used.
const WINDOW_BYTES: u32 = 2 * MESSAGE_BYTES_MAX as u32;

pub fn for_links(endpoint: &Endpoint) -> Endpoint {
    endpoint.clone().initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(4 * WINDOW_BYTES)
}

#[derive(Default)]
struct InFlight {
    sizes: VecDeque<usize>,
    bytes: usize,
    taken: u64,
}

impl InFlight {
    /// Counts the oldest message as taken, and returns whether there was one.
    fn take_one(&mut self) -> bool {
        let Some(bytes) = self.sizes.pop_front() else { return false };
        (self.taken, self.bytes) = (self.taken + 1, self.bytes - bytes);
        true
    }
}

/// The listener's account of one stream. A dialler of protocol version 1 reports nothing, and always has credit.
#[derive(Clone)]
pub struct Credit(Option<watch::Sender<InFlight>>);

impl Credit {
    pub fn of(request: &MetadataMap) -> Self {
        Self(takes_summaries(request).then(watch::Sender::default))
    }

    /// Whether the stream opens with an empty message, which this counts. Nginx holds a response's headers back until
    /// its first message, and the dialler waits for them.
    pub fn greets(&self) -> bool {
        self.note_sent(0);
        self.0.is_some()
    }

    pub fn note_sent(&self, bytes: usize) {
        let Some(in_flight) = &self.0 else { return };
        in_flight.send_if_modified(|in_flight| {
            in_flight.sizes.push_back(bytes);
            in_flight.bytes += bytes;
            // Answers go out even with no credit, so a dialler that never reports must not make this grow.
            if in_flight.sizes.len() > UNREPORTED_MAX {
                in_flight.take_one();
            }
            false
        });
    }

    /// `taken` counts messages from the stream's start.
    pub fn note_taken(&self, taken: u64) {
        let Some(in_flight) = self.0.as_ref().filter(|_| taken > 0) else { return };
        in_flight.send_modify(|in_flight| while in_flight.taken < taken && in_flight.take_one() {});
    }

    pub fn is_left(&self) -> bool {
        self.0.as_ref().is_none_or(|in_flight| in_flight.borrow().bytes < IN_FLIGHT_BYTES_MAX)
    }

    pub async fn regained(&self) {
        if let Some(in_flight) = &self.0 {
            _ = in_flight.subscribe().wait_for(|in_flight| in_flight.bytes < IN_FLIGHT_BYTES_MAX).await;
        }
    }
}

/// The dialler's count of one stream's messages.
#[derive(Default)]
pub struct Taken {
    count: u64,
    unreported_bytes: usize,
    reported: watch::Sender<u64>,
}

impl Taken {
    /// The counts to send to the listener. It ends when this is dropped.
    pub fn reports(&self) -> impl Stream<Item = u64> + use<> {
        stream::unfold(self.reported.subscribe(), async |mut reported| {
            reported.changed().await.ok()?;
            let count = *reported.borrow_and_update();
            Some((count, reported))
        })
    }

    pub fn note(&mut self, bytes: usize) {
        self.count += 1;
        self.unreported_bytes += bytes;
        if self.unreported_bytes >= REPORT_BYTES {
            self.unreported_bytes = 0;
            self.reported.send_replace(self.count);
        }
    }
}
