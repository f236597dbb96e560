//! How far one link has been sent one case, and when to send some of it again.

use std::time::Duration;

use caseledger_shared::timing::RESEND;

/// How far along a case something has got. The seed counts as the entry at index -1.
pub type Reach = Option<i32>;

const SEED: Reach = Some(-1);

/// What was sent counts as in flight, and is not sent again, until the replica has stood still for `wait`.
#[derive(Debug, Default)]
pub struct Cursor {
    /// None until the seed has been sent.
    pub sent: Reach,
    /// The furthest that the replica has stated on this link, once it has stated anything.
    stated: Option<Reach>,
    /// When it stated that, or when something later was first sent, whichever came last.
    waiting_since: Duration,
    /// Zero stands for the first wait.
    wait: Duration,
    last_sent: Duration,
    /// The replica's chain has split, so nothing that is sent could fit.
    pub is_parked: bool,
    /// The link is still opening, and does not know yet what the replica holds of the case.
    pub is_held_back: bool,
    /// The last entry that the replica may see, and whether that moves with the tail.
    pub cut_off: i32,
    pub is_active: bool,
    /// The cut-off when the link had opened, if the replica did not hold it.
    pub catch_up_through: Reach,
    /// The case is in its link's queue of those that a caller waits for, and in that of the others.
    pub is_awaited: bool,
    pub is_queued: bool,
    /// A timer runs for what has been sent and not acknowledged.
    pub has_timer: bool,
    /// The last entry of a re-seed. Until that is sent, another would only start it over.
    reseed_through: Reach,
}

impl Cursor {
    pub fn has_heard(&self) -> bool {
        self.stated.is_some()
    }

    /// The last entry that the replica has stated; -1 if it has stated none.
    pub fn acknowledged(&self) -> i32 {
        self.stated.flatten().unwrap_or(-1)
    }

    /// Whether the replica has shown that it holds the seed.
    pub fn has_seed(&self) -> bool {
        self.stated.flatten().is_some()
    }

    pub fn lag(&self) -> u64 {
        u64::try_from(i64::from(self.cut_off) - i64::from(self.acknowledged())).unwrap_or(0)
    }

    /// Whether the link's catch-up waits for this case.
    pub fn is_catching_up(&self) -> bool {
        self.sent < self.catch_up_through && !self.is_parked
    }

    pub fn has_unsent(&self) -> bool {
        self.sent < Some(self.cut_off)
    }

    /// Since when the replica has stood still, if it has not acknowledged all that was sent.
    pub fn unacknowledged_since(&self) -> Option<Duration> {
        (self.stated.flatten() < self.sent).then_some(self.waiting_since)
    }

    pub fn is_reseeding(&self) -> bool {
        self.sent < self.reseed_through
    }

    pub fn note_sent(&mut self, through: i32, now: Duration) {
        if self.sent <= self.stated.flatten() {
            self.waiting_since = now;
        }
        self.sent = Some(through);
        self.last_sent = now;
    }

    /// Takes a position that the ledger holds. Returns whether entries are now to be sent a second time.
    pub fn note_stated(&mut self, reach: Reach, is_reject: bool, is_backed_up: bool, now: Duration) -> bool {
        self.is_held_back = false;
        let was_parked = std::mem::take(&mut self.is_parked);
        let has_advanced = self.stated < Some(reach);
        let wait = self.wait.max(RESEND.first);
        let is_lost = if has_advanced {
            self.stated = Some(reach);
            self.waiting_since = now;
            self.wait = Duration::ZERO;
            self.sent = self.sent.max(reach);
            // A slow replica also advances long after the send. Only a Reject shows a gap.
            is_reject && now >= self.last_sent + RESEND.first
        } else {
            // What a backed-up link repeats is old by the time that it is heard, and shows no loss.
            (is_reject || was_parked || !is_backed_up) && now >= self.waiting_since + wait
        };
        if !is_lost || reach >= self.sent {
            return false;
        }
        if !has_advanced {
            self.wait = RESEND.after(wait);
        }
        self.sent = reach;
        self.waiting_since = now;
        true
    }

    /// Starts again after the seed, for a replica whose position is about to fall.
    pub fn reseed(&mut self, through: i32, now: Duration) {
        *self = Self {
            sent: SEED,
            last_sent: now,
            reseed_through: Some(through),
            stated: None,
            waiting_since: Duration::ZERO,
            wait: Duration::ZERO,
            is_parked: false,
            is_held_back: false,
            ..*self
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    /// The replica has stated entry 3, and has been sent up to entry 9, both at time zero.
    fn in_flight() -> Cursor {
        let mut cursor = Cursor::default();
        assert!(!cursor.note_stated(Some(3), false, false, at(0)));
        cursor.note_sent(9, at(0));
        cursor
    }

    #[test]
    fn what_is_in_flight_is_not_sent_again_until_the_wait_is_over() {
        let mut cursor = in_flight();
        assert!(!cursor.note_stated(Some(3), true, false, at(1)));
        assert_eq!(cursor.sent, Some(9));
        assert!(cursor.note_stated(Some(3), true, false, at(2)));
        assert_eq!(cursor.sent, Some(3));
    }

    #[test]
    fn a_replica_that_stands_still_is_sent_the_same_ever_more_rarely() {
        let mut cursor = in_flight();
        let mut resent_at = Vec::new();
        for second in 1..=2300 {
            if cursor.note_stated(Some(3), true, false, at(second)) {
                cursor.note_sent(9, at(second));
                resent_at.push(second);
            }
        }
        assert_eq!(resent_at, [2, 6, 14, 30, 62, 126, 254, 510, 1022, 1622, 2222]);
    }

    #[test]
    fn a_slow_replica_that_advances_is_sent_nothing_twice() {
        let mut cursor = in_flight();
        assert!((4..=9).all(|index| !cursor.note_stated(Some(index), false, false, at(60 * index as u64))));
        assert_eq!((cursor.sent, cursor.acknowledged()), (Some(9), 9));
    }

    #[test]
    fn on_a_backed_up_link_only_a_reject_shows_a_loss() {
        let mut cursor = in_flight();
        assert!(!cursor.note_stated(Some(3), false, true, at(60)));
        assert!(cursor.note_stated(Some(3), true, true, at(60)));
    }

    #[test]
    fn a_replica_with_no_seed_is_sent_the_seed_again() {
        let mut cursor = Cursor::default();
        cursor.note_sent(5, at(0));
        assert!(cursor.note_stated(None, true, false, at(2)));
        assert!(cursor.sent.is_none() && cursor.has_heard() && !cursor.has_seed());
    }

    #[test]
    fn a_reseed_lasts_until_its_last_entry_has_been_sent() {
        let mut cursor = in_flight();
        cursor.reseed(7, at(1));
        cursor.note_sent(6, at(1));
        assert!(cursor.is_reseeding() && !cursor.has_heard());
        cursor.note_sent(7, at(1));
        assert!(!cursor.is_reseeding());
    }
}
