//! What can go wrong with a node's storage.

use std::{io, path::PathBuf};

use crate::offset::LogOffset;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The disk has failed, or has refused. The bytes may well be intact.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The log no longer reaches this place.
    #[error("nothing is stored at {0}")]
    Missing(LogOffset),
    #[error("log/{file} has format version {version}, and this release reads up to {readable}; upgrade it")]
    NewerFormat { file: String, version: u32, readable: u32 },
    #[error("cannot open the data folder {}", .0.display())]
    Inaccessible(PathBuf, #[source] io::Error),
    #[error("cannot make the index in {}", .0.display())]
    NoIndex(PathBuf, #[source] io::Error),
    #[error("another process is using the data folder {}; each node needs its own", .0.display())]
    InUse(PathBuf),
    /// The folder cannot serve as it was asked to. The text says what to do.
    #[error("{0}")]
    Unfit(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
