//! What a replica knows of a case beyond its entries. All of it is safe to lose.

use std::time::Duration;

use caseledger_shared::{
    chain::Position,
    summary::{Digest, digest_of},
};

#[derive(Debug, Default)]
pub struct SyncState {
    pub is_seeded: bool,
    /// Of its tail, as of the last tick.
    pub digest: Digest,
    /// What the manager last said of this replica's position. None until it has answered since the start.
    pub heard: Option<Heard>,
    /// None once the manager has answered that the replica is at the tail.
    pub next_read: Option<Duration>,
    /// How long after that the Read is repeated.
    pub repeat_wait: Duration,
    pub gap: Option<Box<Gap>>,
    /// Why `apply` refused the last entry that extended the tail.
    pub stuck: Option<Box<str>>,
    /// While a re-seed's entries are arriving: the position of this replica that the manager does not hold.
    pub repair: Option<Box<Position>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heard {
    Held,
    Split,
    NoSuchCase,
    Paused,
}

/// Something came that does not fit the tail. There is one Reject per gap, repeated while it stays open.
#[derive(Debug)]
pub struct Gap {
    /// Reaching this index closes it.
    pub closes_at: i32,
    /// The farthest entry that has come, buffered or not. If that is still ahead, another gap opens.
    pub farthest: i32,
    /// When something last showed the gap. An old one may have come from a false entry, and is forgotten.
    pub seen: Duration,
    pub next_reject: Duration,
    pub wait: Duration,
}

impl SyncState {
    pub fn seeded(tail: Position) -> Self {
        Self { is_seeded: true, digest: digest_of(tail.hash), ..Self::default() }
    }
}
