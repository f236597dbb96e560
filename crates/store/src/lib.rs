//! A node's storage, as bytes: an append-only log, a sorted index, and the data folder that holds both.
//!
//! The log is a row of segment files. A segment holds *batches*, and a batch holds *records*, each with its checksum.
//! [`Log`] gathers records into the next [`Batch`], which is written with one write and one sync. [`Scan`] reads a log
//! back. The [`Index`] is a cache that trails the log, and can be deleted at any time.
//!
//! - After a crash, the log has all of a batch or none of it.
//! - Nothing that was once durable is written over, or dropped unnoticed: a scan tells a torn end from damage.
//! - Bytes that are wrong or gone are *damage*. A disk that fails to answer is [`Error::Io`], and never that.
//!
//! The disk is reached only through [`Disk`] and [`Index`], so tests can put memory in its place. `docs/storage.md`
//! has the format.
//!
//! It leaves out what a record or a row means, which is for `caseledger-ledger`. It has no threads and no clock.

mod disk;
mod error;
mod files;
mod folder;
mod format;
mod index;
mod log;
mod offset;
mod scan;

pub use disk::{Disk, read_stored};
pub use error::{Error, Result};
pub use files::{Files, write_private};
pub use folder::{Folder, FolderMode, StorageHandles};
pub use format::{BATCH_HEADER_BYTES, BatchHeader, Location, split_record};
pub use index::{FjallIndex, Index, Row};
pub use log::{Batch, Log};
pub use offset::LogOffset;
pub use scan::{Found, Scan};
