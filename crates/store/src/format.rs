//! The log's framing: the headers of segments, batches and records.

use serde::{Deserialize, Serialize};

use crate::{
    disk::{Disk, read_stored},
    error::{Error, Result},
    offset::LogOffset,
};

pub const SEGMENT_MAGIC: &[u8; 12] = b"caseledger\0\0";
pub const FORMAT_VERSION: u32 = 1;
pub const SEGMENT_HEADER_BYTES: usize = 16;
/// 0xFF is in no UTF-8 text, so an activity cannot pose as a batch.
pub const BATCH_MAGIC: [u8; 4] = [0xff, b'C', b'L', b'B'];
pub const BATCH_HEADER_BYTES: usize = 16;
pub const RECORD_HEADER_BYTES: usize = 8;
/// What a segment holds where no batch has been written yet. It is in no UTF-8 text, is six bit flips away from a
/// batch's first byte, and is not what a failing disk leaves behind. So it tells "not written yet" from "damaged".
pub const FILLER: u8 = 0xc0;

/// Where a record lies, with its header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub at: LogOffset,
    pub bytes: u32,
}

impl Location {
    pub fn end(self) -> LogOffset {
        self.at + self.bytes as usize
    }
}

/// A batch's header and its place. It tells one log from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchHeader {
    pub at: LogOffset,
    pub bytes: [u8; BATCH_HEADER_BYTES],
}

impl BatchHeader {
    /// `digest` is the checksum of the records' checksums.
    pub fn new(at: LogOffset, body_bytes: u32, digest: u32) -> Self {
        let mut header = [0; BATCH_HEADER_BYTES];
        header[..4].copy_from_slice(&BATCH_MAGIC);
        header[4..8].copy_from_slice(&body_bytes.to_le_bytes());
        header[8..12].copy_from_slice(&digest.to_le_bytes());
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&at.0.to_le_bytes());
        checksum.update(&header[..12]);
        header[12..].copy_from_slice(&checksum.finalize().to_le_bytes());
        Self { at, bytes: header }
    }

    /// Takes bytes that were read at `at`, if they are a header that was written there.
    pub fn verify(at: LogOffset, header: [u8; BATCH_HEADER_BYTES]) -> Option<Self> {
        let read = Self { at, bytes: header };
        (read == Self::new(at, read.word(1), read.digest())).then_some(read)
    }

    fn word(&self, place: usize) -> u32 {
        u32::from_le_bytes(self.bytes.as_chunks().0[place])
    }

    pub fn body_bytes(&self) -> usize {
        self.word(1) as usize
    }

    fn digest(&self) -> u32 {
        self.word(2)
    }

    pub fn end(&self) -> LogOffset {
        self.at + BATCH_HEADER_BYTES + self.body_bytes()
    }

    /// Whether the disk has this very batch, as far as its header and its length show.
    pub fn is_stored_on(&self, disk: &dyn Disk) -> Result<bool> {
        let mut header = [0; BATCH_HEADER_BYTES];
        let last_byte = LogOffset(self.end().0 - 1);
        match read_stored(disk, self.at, &mut header).and_then(|()| read_stored(disk, last_byte, &mut [0])) {
            Err(Error::Missing(_)) => Ok(false),
            read => read.map(|()| header == self.bytes),
        }
    }

    /// Where the records of `body` lie, if it is the whole of this batch.
    pub fn locate(&self, mut body: &[u8]) -> Option<Vec<Location>> {
        let (mut records, mut at, mut digest) = (Vec::new(), self.at + BATCH_HEADER_BYTES, crc32fast::Hasher::new());
        while let Some((checksum, record)) = split_record(&mut body) {
            records.push(Location { at, bytes: (RECORD_HEADER_BYTES + record.len()) as u32 });
            digest.update(&checksum);
            at = at + RECORD_HEADER_BYTES + record.len();
        }
        (at == self.end() && body.is_empty() && digest.finalize() == self.digest()).then_some(records)
    }
}

pub fn segment_header() -> Vec<u8> {
    [&SEGMENT_MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat()
}

/// Splits off the first record of `bytes`, if it is whole, and returns its checksum and its body.
pub fn split_record<'a>(bytes: &mut &'a [u8]) -> Option<([u8; 4], &'a [u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    if body.is_empty() || crc32fast::hash(body).to_le_bytes() != *checksum {
        return None;
    }
    *bytes = rest;
    Some((*checksum, body))
}
