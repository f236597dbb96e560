//! What time a node takes it to be. A manager does not believe a wall clock that has jumped.

use caseledger_shared::{
    chain::{Now, Time},
    timing::CLOCK_SKEW_MAX,
};

/// What a caller wants of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Ledger,
    /// A replica's link to its manager.
    Link,
    Gossip,
    Metrics,
}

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

    /// The latest time that it may be, for all that the node knows.
    pub fn latest_time(self, now: Now) -> Time {
        if matches!(self, Self::Unconfirmed(_)) { self.time(now).max(now.wall) } else { self.time(now) }
    }

    /// The time by which a token has expired or not. An old anchor must not bring an expired one back to life. And
    /// whichever clock is wrong, it must not shut out those who could correct it: the replicas, and the operator.
    pub fn token_time(self, purpose: Purpose, is_operators: bool, now: Now) -> Time {
        match purpose {
            Purpose::Link | Purpose::Gossip => self.time(now).min(now.wall),
            _ if is_operators => self.latest_time(now).min(now.wall),
            _ => self.latest_time(now),
        }
    }
}
