//! Places in the log.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A place in the log: a segment's number, then an offset in it. Later places compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogOffset(pub u64);

impl LogOffset {
    pub fn start_of(segment: u32) -> Self {
        Self(u64::from(segment) << 32)
    }

    pub fn segment(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn offset(self) -> u64 {
        self.0 & u64::from(u32::MAX)
    }

    pub fn file_name(self) -> String {
        format!("{:08}.log", self.segment())
    }
}

impl std::ops::Add<usize> for LogOffset {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl fmt::Display for LogOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "byte {} of log/{}", self.offset(), self.file_name())
    }
}
