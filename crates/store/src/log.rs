//! Appending to the log. A batch is whatever was appended while the one before was being synced.

use std::{borrow::Cow, io, sync::Arc};

use crate::{
    disk::{Disk, read_stored},
    error::Result,
    format::{BATCH_HEADER_BYTES, BatchHeader, Location, RECORD_HEADER_BYTES, SEGMENT_HEADER_BYTES, segment_header},
    offset::LogOffset,
};

/// A burst should not leave its buffer behind for good.
const SPARE_BYTES_MAX: usize = 8 << 20;

/// Bytes to write with one write and one sync. After a crash the log has all of a batch or none of it.
#[derive(Clone)]
pub struct Batch {
    at: LogOffset,
    header: BatchHeader,
    bytes: Arc<Vec<u8>>,
}

impl Batch {
    /// Takes a batch that another node wrote. Its records are checked when a store takes it in.
    pub fn copied(header: BatchHeader, bytes: Vec<u8>) -> Self {
        let is_first = header.at.offset() == SEGMENT_HEADER_BYTES as u64;
        Self {
            at: if is_first { LogOffset::start_of(header.at.segment()) } else { header.at },
            header,
            bytes: Arc::new(bytes),
        }
    }

    pub fn header(&self) -> BatchHeader {
        self.header
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn start(&self) -> LogOffset {
        self.at
    }

    pub fn end(&self) -> LogOffset {
        self.at + self.bytes.len()
    }

    /// Its records with their bodies, if every checksum holds.
    pub fn records(&self) -> Option<impl Iterator<Item = (Location, &[u8])>> {
        let prefix = if self.at.offset() == 0 { segment_header() } else { Vec::new() };
        let body = self.bytes.strip_prefix(&prefix[..])?.strip_prefix(&self.header.bytes)?;
        Some(self.header.locate(body)?.into_iter().map(|location| {
            let start = (location.at.0 - self.at.0) as usize;
            (location, &self.bytes[start..][RECORD_HEADER_BYTES..location.bytes as usize])
        }))
    }

    /// Returns once the batch is durable.
    pub fn commit(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.write(self.at, &self.bytes)?;
        disk.sync(self.at.segment())
    }
}

/// The end of a log: the batch that is being gathered, and the one that is being written.
pub struct Log {
    pub disk: Arc<dyn Disk>,
    segment_bytes: u32,
    /// The next batch, with room for its header, and where it will lie.
    pending: Vec<u8>,
    pending_at: LogOffset,
    digest: crc32fast::Hasher,
    writing: Option<Batch>,
    spare: Vec<u8>,
    /// Of the last batch that was taken.
    pub last_batch: Option<BatchHeader>,
}

impl Log {
    pub fn new(disk: Arc<dyn Disk>, segment_bytes: u32) -> Self {
        Self {
            disk,
            segment_bytes,
            pending: Vec::new(),
            pending_at: LogOffset::default(),
            digest: crc32fast::Hasher::new(),
            writing: None,
            spare: Vec::new(),
            last_batch: None,
        }
    }

    /// While opening: the log goes on after this batch.
    pub fn resume_after(&mut self, header: BatchHeader) {
        (self.last_batch, self.pending_at) = (Some(header), header.end());
    }

    pub fn resume_at(&mut self, at: LogOffset) {
        self.pending_at = at;
    }

    pub fn end(&self) -> LogOffset {
        self.pending_at + self.pending.len()
    }

    pub fn pending_bytes(&self) -> usize {
        self.pending.len()
    }

    /// Adds a record to the next batch. `encode` appends its body to the bytes that it is given.
    pub fn append(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> Location {
        if self.pending.is_empty() {
            self.begin_batch();
        }
        let start = self.pending.len();
        self.pending.extend([0; RECORD_HEADER_BYTES]);
        encode(&mut self.pending);
        let (header, body) = self.pending[start..].split_at_mut(RECORD_HEADER_BYTES);
        let checksum = crc32fast::hash(body).to_le_bytes();
        header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        header[4..].copy_from_slice(&checksum);
        self.digest.update(&checksum);
        Location { at: self.pending_at + start, bytes: (self.pending.len() - start) as u32 }
    }

    /// Where the next batch will start.
    pub fn next_start(&self) -> LogOffset {
        let is_full = self.pending_at.offset() >= self.segment_bytes.into();
        if is_full { LogOffset::start_of(self.pending_at.segment() + 1) } else { self.pending_at }
    }

    fn begin_batch(&mut self) {
        self.pending_at = self.next_start();
        if self.pending_at.offset() == 0 {
            self.pending.extend(segment_header());
        }
        self.pending.extend([0; BATCH_HEADER_BYTES]);
    }

    pub fn take(&mut self) -> Option<Batch> {
        if self.pending.is_empty() || self.writing.is_some() {
            return None;
        }
        let mut bytes = std::mem::replace(&mut self.pending, std::mem::take(&mut self.spare));
        let header_at = if self.pending_at.offset() == 0 { SEGMENT_HEADER_BYTES } else { 0 };
        let (room, body) = bytes[header_at..].split_at_mut(BATCH_HEADER_BYTES);
        let header = BatchHeader::new(
            self.pending_at + header_at,
            body.len() as u32,
            std::mem::take(&mut self.digest).finalize(),
        );
        room.copy_from_slice(&header.bytes);
        self.writing = Some(Batch { at: self.pending_at, header, bytes: Arc::new(bytes) });
        self.resume_after(header);
        self.writing.clone()
    }

    pub fn written(&mut self, batch: Batch) {
        self.writing = None;
        if let Some(mut bytes) = Arc::into_inner(batch.bytes).filter(|bytes| bytes.capacity() <= SPARE_BYTES_MAX) {
            bytes.clear();
            self.spare = bytes;
        }
    }

    /// A record's bytes, whether or not they have reached the disk.
    pub fn read(&self, location: Location) -> Result<Cow<'_, [u8]>> {
        let writing = self.writing.as_ref().map(|batch| (batch.at, &*batch.bytes));
        for (at, bytes) in [(self.pending_at, &self.pending)].into_iter().chain(writing) {
            if let Some(start) = location.at.0.checked_sub(at.0) {
                return Ok(Cow::Borrowed(&bytes[start as usize..][..location.bytes as usize]));
            }
        }
        let mut bytes = vec![0; location.bytes as usize];
        read_stored(&*self.disk, location.at, &mut bytes)?;
        Ok(Cow::Owned(bytes))
    }
}
