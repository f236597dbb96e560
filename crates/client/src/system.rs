//! The system's clock and randomness, which the pure crates must be given.

use std::{
    sync::LazyLock,
    time::{Instant, SystemTime},
};

use caseledger_shared::chain::{Now, Time};
use uuid::Uuid;

pub fn now() -> Now {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Now { wall: Time::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), uptime: START.elapsed() }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system supplies randomness");
    bytes
}

pub fn random_uuid() -> Uuid {
    uuid::Builder::from_random_bytes(random()).into_uuid()
}
