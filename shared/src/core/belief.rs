//! What time a node takes it to be. A manager does not believe a wall clock that has jumped.

use std::time::Duration;

use super::Purpose;
use crate::chain::{Now, Time};

/// Two clocks agree if they are no further apart than this.
pub const CLOCK_SKEW_MAX: Duration = Duration::from_secs(300);

pub fn clocks_agree(one: Time, other: Time) -> bool {
    one.until(other).max(other.until(one)) <= CLOCK_SKEW_MAX
}

/// An anchor is a time that was believed, with the uptime at which it was. Uptime can run slow, as in a suspended
/// machine, but never fast. So a time that is worked out from an anchor may be late, and is never early.
#[derive(Clone, Copy, Debug, Default)]
pub enum Belief {
    /// It believes its wall clock, as a replica does.
    #[default]
    WallClock,
    /// It has just started. The anchor is the last time that its log records, which may be long ago.
    Unconfirmed(Now),
    Anchored(Now),
}

impl Belief {
    /// The wall clock, while that agrees with the anchor. Otherwise the time by the anchor.
    pub fn time(self, now: Now) -> Time {
        let (Self::Unconfirmed(anchor) | Self::Anchored(anchor)) = self else { return now.wall };
        let expected = anchor.wall_at(now.uptime);
        if clocks_agree(expected, now.wall) { now.wall } else { expected }
    }

    pub fn doubts(self, now: Now) -> bool {
        self.time(now) != now.wall
    }

    /// The time by which a token has expired or not.
    pub fn token_time(self, purpose: Purpose, now: Now) -> Time {
        let time = self.time(now);
        match (purpose, self) {
            // Whichever of the two is wrong, it must not shut out the replicas that could correct it.
            (Purpose::Link | Purpose::Gossip, _) => time.min(now.wall),
            // An old anchor must not bring an expired token back to life.
            (_, Self::Unconfirmed(_)) => time.max(now.wall),
            _ => time,
        }
    }
}
