//! What the log needs of a disk.

use std::io;

use crate::{
    error::{Error, Result},
    offset::LogOffset,
};

/// Numbered segments, and two small values that are kept apart from them and written over.
pub trait Disk: Send + Sync {
    /// Where each segment ends, in order. A segment may end in filler or zeros that were never part of a batch.
    fn segment_ends(&self) -> io::Result<Vec<LogOffset>>;

    fn read(&self, at: LogOffset, into: &mut [u8]) -> io::Result<()>;

    /// Writes, creating the segment if need be. A crash may keep any part of what has not been synced.
    fn write(&self, at: LogOffset, bytes: &[u8]) -> io::Result<()>;

    fn sync(&self, segment: u32) -> io::Result<()>;

    /// Durably ends the segment at `at`.
    fn cut(&self, at: LogOffset) -> io::Result<()>;

    /// Keeps bytes that are about to be cut off, and says where.
    fn keep_aside(&self, at: LogOffset, bytes: &[u8]) -> io::Result<String>;

    /// A place up to which the log was once durable. It tells a torn end from a lost one.
    fn high_water(&self) -> io::Result<LogOffset>;

    fn set_high_water(&self, mark: LogOffset) -> io::Result<()>;

    /// What a replica last gave to [`Disk::set_head_token`], or nothing.
    fn head_token(&self) -> io::Result<Vec<u8>>;

    /// Keeps a head token that came with no entry, so that an idle log does not grow. A power cut may lose or spoil it.
    fn set_head_token(&self, token: &[u8]) -> io::Result<()>;
}

/// Reads bytes that the log should hold, and tells a segment that is short or gone from a disk that fails.
pub fn read_stored(disk: &dyn Disk, at: LogOffset, into: &mut [u8]) -> Result<()> {
    disk.read(at, into).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound => Error::Missing(at),
        _ => Error::Io(error),
    })
}
