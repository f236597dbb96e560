//! What the log needs of a disk.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// A place in the log: a segment's number, then an offset in it. Later places compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark(pub u64);

impl Mark {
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

impl std::ops::Add<usize> for Mark {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "byte {} of log/{}", self.offset(), self.file_name())
    }
}

/// Numbered segments, and two small values that are kept apart from them and written over.
pub trait Disk: Send + Sync {
    /// Where each segment ends, in order. A segment may end in filler or zeros that were never part of a batch.
    fn segment_ends(&self) -> io::Result<Vec<Mark>>;

    fn read(&self, at: Mark, into: &mut [u8]) -> io::Result<()>;

    /// Writes, creating the segment if need be. A crash may keep any part of what has not been synced.
    fn write(&self, at: Mark, bytes: &[u8]) -> io::Result<()>;

    fn sync(&self, segment: u32) -> io::Result<()>;

    /// Durably ends the segment at `at`.
    fn cut(&self, at: Mark) -> io::Result<()>;

    /// Keeps bytes that are about to be cut off, and says where.
    fn keep_aside(&self, at: Mark, bytes: &[u8]) -> io::Result<String>;

    /// A place up to which the log was once durable. It tells a torn end from a lost one.
    fn high_water(&self) -> io::Result<Mark>;

    fn set_high_water(&self, mark: Mark) -> io::Result<()>;

    /// What a replica last gave to [`Disk::set_head_token`], or nothing.
    fn head_token(&self) -> io::Result<Vec<u8>>;

    /// Keeps a head token that came with no entry, so that an idle log does not grow. A power cut may lose or spoil it.
    fn set_head_token(&self, token: &[u8]) -> io::Result<()>;
}
