//! How far one link has been sent one case, and when to send some of it again.

use std::time::Duration;

const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// The index before the seed, which counts as -1.
pub const NOTHING: i32 = -2;

/// What was sent counts as in flight, and is not sent again, until the replica has stood still for `wait`.
#[derive(Debug)]
pub struct Cursor {
    pub sent: i32,
    /// The highest index that the replica has stated on this link.
    stated: Option<i32>,
    /// When it stated that, or when something later was first sent, whichever came last.
    waiting_since: Duration,
    wait: Duration,
    last_sent: Duration,
    /// The replica's chain has split, so nothing that is sent could fit.
    pub is_parked: bool,
    /// The case is in its link's queue.
    pub is_queued: bool,
    /// The last entry of a re-seed. Until that is sent, another would only start it over.
    pub reseed_through: i32,
}

impl Default for Cursor {
    fn default() -> Self {
        let (stated, waiting_since, last_sent, is_parked, is_queued) = Default::default();
        Self {
            sent: NOTHING,
            stated,
            waiting_since,
            wait: FIRST_WAIT,
            last_sent,
            is_parked,
            is_queued,
            reseed_through: NOTHING,
        }
    }
}

impl Cursor {
    pub fn has_heard(&self) -> bool {
        self.stated.is_some()
    }

    pub fn acknowledged(&self) -> i32 {
        self.stated.unwrap_or(-1).max(-1)
    }

    /// Whether the replica has shown that it holds the seed.
    pub fn has_seed(&self) -> bool {
        self.stated > Some(NOTHING)
    }

    pub fn note_sent(&mut self, through: i32, now: Duration) {
        if self.sent <= self.stated.unwrap_or(NOTHING) {
            self.waiting_since = now;
        }
        (self.sent, self.last_sent) = (through, now);
    }

    /// Takes a position that the ledger holds. Returns whether entries are now to be sent a second time.
    pub fn note_stated(&mut self, index: i32, is_reject: bool, is_backed_up: bool, now: Duration) -> bool {
        let was_parked = std::mem::take(&mut self.is_parked);
        let has_advanced = self.stated.is_none_or(|stated| index > stated);
        let is_lost = if has_advanced {
            (self.stated, self.waiting_since, self.wait) = (Some(index), now, FIRST_WAIT);
            self.sent = self.sent.max(index);
            // A slow replica also advances long after the send. Only a Reject shows a gap.
            is_reject && now >= self.last_sent + FIRST_WAIT
        } else {
            // What a backed-up link repeats is old by the time that it is heard, and shows no loss.
            (is_reject || was_parked || !is_backed_up) && now >= self.waiting_since + self.wait
        };
        if !is_lost || index >= self.sent {
            return false;
        }
        if !has_advanced {
            self.wait = LONGEST_WAIT.min(self.wait * 2);
        }
        (self.sent, self.waiting_since) = (index, now);
        true
    }

    /// Starts again after the seed, for a replica whose position is about to fall.
    pub fn reseed(&mut self, through: i32, now: Duration) {
        *self =
            Self { sent: -1, last_sent: now, is_queued: self.is_queued, reseed_through: through, ..Self::default() };
    }
}
