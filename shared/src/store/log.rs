//! The log's framing and its group commit: a batch is whatever was appended during the last sync.

use std::{borrow::Cow, io, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Disk, Mark, record::Record};

pub(super) const SEGMENT_MAGIC: &[u8; 12] = b"caseledger\0\0";
pub(super) const FORMAT_VERSION: u32 = 1;
pub(super) const SEGMENT_HEADER_BYTES: usize = 16;
/// 0xFF is in no UTF-8 text, so an activity cannot pose as a batch.
pub(super) const BATCH_MAGIC: [u8; 4] = [0xff, b'C', b'L', b'B'];
pub(super) const BATCH_HEADER_BYTES: usize = 16;
pub(super) const RECORD_HEADER_BYTES: usize = 8;
/// What a segment holds where no batch has been written yet. It is in no UTF-8 text, is six bit flips away from a
/// batch's first byte, and is not what a failing disk leaves behind. So it tells "not written yet" from "damaged".
pub(super) const FILLER: u8 = 0xc0;
/// A burst should not leave its buffer behind for good.
const SPARE_BYTES_MAX: usize = 8 << 20;

/// Where a record lies, with its header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Location {
    pub at: Mark,
    pub bytes: u32,
}

impl Location {
    pub fn end(self) -> Mark {
        self.at + self.bytes as usize
    }
}

/// A batch's header and its place. It tells one log from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    pub at: Mark,
    pub header: [u8; BATCH_HEADER_BYTES],
}

impl Seal {
    /// `digest` is the checksum of the records' checksums.
    pub fn new(at: Mark, body_bytes: u32, digest: u32) -> Self {
        let mut header = [0; BATCH_HEADER_BYTES];
        header[..4].copy_from_slice(&BATCH_MAGIC);
        header[4..8].copy_from_slice(&body_bytes.to_le_bytes());
        header[8..12].copy_from_slice(&digest.to_le_bytes());
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&at.0.to_le_bytes());
        checksum.update(&header[..12]);
        header[12..].copy_from_slice(&checksum.finalize().to_le_bytes());
        Self { at, header }
    }

    /// Takes bytes that were read at `at`, if they are a header that was written there.
    pub fn verify(at: Mark, header: [u8; BATCH_HEADER_BYTES]) -> Option<Self> {
        let read = Self { at, header };
        (read == Self::new(at, read.word(1), read.digest())).then_some(read)
    }

    fn word(&self, place: usize) -> u32 {
        u32::from_le_bytes(self.header.as_chunks().0[place])
    }

    pub fn body_bytes(&self) -> usize {
        self.word(1) as usize
    }

    fn digest(&self) -> u32 {
        self.word(2)
    }

    pub fn end(&self) -> Mark {
        self.at + BATCH_HEADER_BYTES + self.body_bytes()
    }

    /// Where the records of `body` lie, if it is the whole of this batch.
    pub(super) fn locate(&self, mut body: &[u8]) -> Option<Vec<Location>> {
        let (mut records, mut at, mut digest) = (Vec::new(), self.at + BATCH_HEADER_BYTES, crc32fast::Hasher::new());
        while let Some((checksum, record)) = split_record(&mut body) {
            records.push(Location { at, bytes: (RECORD_HEADER_BYTES + record.len()) as u32 });
            digest.update(&checksum);
            at = at + RECORD_HEADER_BYTES + record.len();
        }
        (at == self.end() && body.is_empty() && digest.finalize() == self.digest()).then_some(records)
    }
}

pub(super) fn segment_header() -> Vec<u8> {
    [&SEGMENT_MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat()
}

/// Splits off the first record of `bytes`, if it is whole, and returns its checksum and its body.
pub(super) fn split_record<'a>(bytes: &mut &'a [u8]) -> Option<([u8; 4], &'a [u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    if body.is_empty() || crc32fast::hash(body).to_le_bytes() != *checksum {
        return None;
    }
    *bytes = rest;
    Some((*checksum, body))
}

/// Bytes to write with one write and one sync. After a crash the log has all of a batch or none of it.
#[derive(Clone)]
pub struct Batch {
    at: Mark,
    seal: Seal,
    bytes: Arc<Vec<u8>>,
}

impl Batch {
    /// Takes a batch that another node wrote. Its records are checked when a store takes it in.
    pub fn copied(seal: Seal, bytes: Vec<u8>) -> Self {
        let is_first = seal.at.offset() == SEGMENT_HEADER_BYTES as u64;
        Self { at: if is_first { Mark::start_of(seal.at.segment()) } else { seal.at }, seal, bytes: Arc::new(bytes) }
    }

    pub fn seal(&self) -> Seal {
        self.seal
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn start(&self) -> Mark {
        self.at
    }

    pub fn end(&self) -> Mark {
        self.at + self.bytes.len()
    }

    /// Returns once the batch is durable.
    pub fn commit(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.write(self.at, &self.bytes)?;
        disk.sync(self.at.segment())
    }
}

pub(super) struct Log {
    pub disk: Arc<dyn Disk>,
    segment_bytes: u32,
    /// The next batch, with room for its header, and where it will lie.
    pending: Vec<u8>,
    pending_at: Mark,
    digest: crc32fast::Hasher,
    writing: Option<Batch>,
    spare: Vec<u8>,
    /// Of the last batch that was taken.
    pub seal: Option<Seal>,
}

impl Log {
    pub fn new(disk: Arc<dyn Disk>, segment_bytes: u32) -> Self {
        let (pending, spare, digest) = Default::default();
        Self { disk, segment_bytes, pending, pending_at: Mark::default(), digest, writing: None, spare, seal: None }
    }

    /// While opening: the log goes on after this batch.
    pub fn resume_after(&mut self, seal: Seal) {
        (self.seal, self.pending_at) = (Some(seal), seal.end());
    }

    pub fn resume_at(&mut self, at: Mark) {
        self.pending_at = at;
    }

    pub fn end(&self) -> Mark {
        self.pending_at + self.pending.len()
    }

    pub fn pending_bytes(&self) -> usize {
        self.pending.len()
    }

    pub fn append(&mut self, record: &Record<'_>) -> Location {
        if self.pending.is_empty() {
            self.begin_batch();
        }
        let start = self.pending.len();
        self.pending.extend([0; RECORD_HEADER_BYTES]);
        record.encode(&mut self.pending);
        let (header, body) = self.pending[start..].split_at_mut(RECORD_HEADER_BYTES);
        let checksum = crc32fast::hash(body).to_le_bytes();
        header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        header[4..].copy_from_slice(&checksum);
        self.digest.update(&checksum);
        Location { at: self.pending_at + start, bytes: (self.pending.len() - start) as u32 }
    }

    /// Where the next batch will start.
    pub fn next_start(&self) -> Mark {
        let is_full = self.pending_at.offset() >= self.segment_bytes.into();
        if is_full { Mark::start_of(self.pending_at.segment() + 1) } else { self.pending_at }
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
        let (header, body) = bytes[header_at..].split_at_mut(BATCH_HEADER_BYTES);
        let seal =
            Seal::new(self.pending_at + header_at, body.len() as u32, std::mem::take(&mut self.digest).finalize());
        header.copy_from_slice(&seal.header);
        self.writing = Some(Batch { at: self.pending_at, seal, bytes: Arc::new(bytes) });
        self.resume_after(seal);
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
    pub fn read(&self, location: Location) -> io::Result<Cow<'_, [u8]>> {
        let writing = self.writing.as_ref().map(|batch| (batch.at, &*batch.bytes));
        for (at, bytes) in [(self.pending_at, &self.pending)].into_iter().chain(writing) {
            if let Some(start) = location.at.0.checked_sub(at.0) {
                return Ok(Cow::Borrowed(&bytes[start as usize..][..location.bytes as usize]));
            }
        }
        let mut bytes = vec![0; location.bytes as usize];
        self.disk.read(location.at, &mut bytes)?;
        Ok(Cow::Owned(bytes))
    }
}
