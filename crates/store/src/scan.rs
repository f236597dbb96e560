//! Reads a log batch by batch, and tells its end from a tear and from damage.

use crate::{
    disk::Disk,
    error::{Error, Result},
    format::{
        BATCH_HEADER_BYTES, BATCH_MAGIC, BatchHeader, FILLER, FORMAT_VERSION, Location, RECORD_HEADER_BYTES,
        SEGMENT_HEADER_BYTES, SEGMENT_MAGIC, split_record,
    },
    offset::LogOffset,
};

const SEARCH_BYTES: usize = 1 << 20;
/// No record has this much filler in a row, not even in a hash.
const FILLER_RUN: [u8; 16] = [FILLER; 16];

/// What comes next in the log.
pub enum Found {
    /// A whole batch. [`Scan::records`] has its records.
    Batch(BatchHeader),
    /// Bytes that are no batch, or are missing, where the log once had one.
    Damage {
        from: LogOffset,
        to: LogOffset,
    },
    /// What follows the log's end, and is to be cut off: the start of a batch that was never durable, or all that a
    /// copy of a running log has after a hole. The scan goes on as if it had been cut.
    Torn {
        from: LogOffset,
        bytes: Vec<u8>,
    },
    End,
}

fn is_written(byte: &u8) -> bool {
    ![0, FILLER].contains(byte)
}

/// Reads a log batch by batch.
pub struct Scan<'a> {
    disk: &'a dyn Disk,
    ends: Vec<LogOffset>,
    high_water: LogOffset,
    at: LogOffset,
    is_after_damage: bool,
    body: Vec<u8>,
    records: Vec<Location>,
}

impl<'a> Scan<'a> {
    pub fn new(disk: &'a dyn Disk, from: LogOffset) -> Result<Self> {
        let ends = disk.segment_ends()?;
        for end in ends.iter().filter(|end| end.offset() >= SEGMENT_HEADER_BYTES as u64) {
            let mut header = [0; SEGMENT_HEADER_BYTES];
            disk.read(LogOffset::start_of(end.segment()), &mut header)?;
            let version = u32::from_le_bytes(header.as_chunks().0[3]);
            if header.starts_with(SEGMENT_MAGIC) && version > FORMAT_VERSION {
                return Err(Error::NewerFormat { file: end.file_name(), version, readable: FORMAT_VERSION });
            }
        }
        Ok(Self {
            disk,
            ends,
            high_water: disk.high_water()?,
            at: from,
            is_after_damage: false,
            body: Vec::new(),
            records: Vec::new(),
        })
    }

    pub fn at(&self) -> LogOffset {
        self.at
    }

    /// The bytes still to be read.
    pub fn remaining_bytes(&self) -> u64 {
        let later = self.ends.iter().filter(|end| **end > self.at);
        later.map(|end| end.0 - self.at.max(LogOffset::start_of(end.segment())).0).sum()
    }

    /// The records of the batch that was just found, with their bodies.
    pub fn records(&self) -> impl Iterator<Item = (Location, &[u8])> {
        let mut rest = &self.body[..];
        self.records.iter().filter_map(move |location| {
            Some((*location, &rest.split_off(..location.bytes as usize)?[RECORD_HEADER_BYTES..]))
        })
    }

    /// The start of a segment that lies past everything that was ever written.
    pub fn unused_segment(&self) -> LogOffset {
        LogOffset::start_of(self.ends.last().copied().unwrap_or_default().max(self.high_water).segment() + 1)
    }

    /// Finds the records that are still whole in a damaged stretch, for [`Scan::records`]. No activity can pose as one:
    /// a record's length has a zero byte, and no text in the log has.
    pub fn salvage(&mut self, from: LogOffset, to: LogOffset) -> Result<()> {
        self.body.clear();
        self.records.clear();
        for end in self.ends.iter().filter(|end| **end > from && LogOffset::start_of(end.segment()) < to) {
            let start = from.max(LogOffset::start_of(end.segment()));
            let mut bytes = vec![0; (to.min(*end).0 - start.0) as usize];
            self.disk.read(start, &mut bytes)?;
            let mut place = 0;
            while place < bytes.len() {
                let whole = split_record(&mut &bytes[place..]).map(|(_, body)| RECORD_HEADER_BYTES + body.len());
                if let Some(length) = whole {
                    self.records.push(Location { at: start + place, bytes: length as u32 });
                    self.body.extend_from_slice(&bytes[place..][..length]);
                }
                place += whole.unwrap_or(1);
            }
        }
        Ok(())
    }

    pub fn next(&mut self, segment_bytes: u32) -> Result<Found> {
        // The writer moves on to a new segment at this same point, so a missing end or a missing segment shows.
        if self.at.offset() >= segment_bytes.into() && self.batch_at(self.at)?.is_none() {
            let next = LogOffset::start_of(self.at.segment() + 1);
            if self.ends.last().is_some_and(|end| *end >= next) {
                self.at = next;
            }
        }
        let from = self.at;
        if let Some(header) = self.batch_at(if from.offset() == 0 { from + SEGMENT_HEADER_BYTES } else { from })? {
            (self.at, self.is_after_damage) = (header.end(), false);
            return Ok(Found::Batch(header));
        }
        let (later_batch, last_written) = self.search(from)?;
        // What follows damage with no batch between is part of it.
        let last_written = last_written.filter(|_| !self.is_after_damage);
        if let Some(to) = later_batch.or(last_written)
            && self.is_hole(from, to)?
        {
            return self.end_at(from);
        }
        // One batch is written at a time, so a later one proves that this one was once durable.
        let in_later_segment = last_written.filter(|to| to.segment() > from.segment());
        if let Some(to) = later_batch.or((from < self.high_water).then_some(self.high_water).max(in_later_segment)) {
            (self.at, self.is_after_damage) = (to, true);
            return Ok(Found::Damage { from, to });
        }
        if last_written.is_some() { self.end_at(from) } else { Ok(Found::End) }
    }

    /// Whether a copier read the stretch before its batches were written, and read on later. All that was durable when
    /// the copy began lies before such a hole. Only the segment that was being written can have one.
    fn is_hole(&self, from: LogOffset, to: LogOffset) -> Result<bool> {
        if self.ends.last().is_none_or(|end| end.segment() != from.segment()) {
            return Ok(false);
        }
        let mut bytes = vec![0; (to.0 - from.0) as usize];
        self.disk.read(from, &mut bytes)?;
        // Release 0.1 filled with zeros. Damage leaves zeros too, but seldom from exactly where a batch starts.
        let starts_unwritten = bytes.starts_with(&[FILLER]) || from.offset() > 0 && bytes.starts_with(&[0; 4]);
        Ok(starts_unwritten && from >= self.high_water || memchr::memmem::find(&bytes, &FILLER_RUN).is_some())
    }

    /// Ends the last segment at `from`.
    fn end_at(&mut self, from: LogOffset) -> Result<Found> {
        let Some(end) = self.ends.iter_mut().find(|end| end.segment() == from.segment()) else { return Ok(Found::End) };
        let mut rest = vec![0; (std::mem::replace(end, from).0 - from.0) as usize];
        self.disk.read(from, &mut rest)?;
        rest.truncate(rest.iter().rposition(is_written).map_or(0, |last| last + 1));
        Ok(Found::Torn { from, bytes: rest })
    }

    fn holds(&self, at: LogOffset, bytes: usize) -> bool {
        self.ends.iter().any(|end| end.segment() == at.segment() && at + bytes <= *end)
    }

    fn batch_at(&mut self, at: LogOffset) -> Result<Option<BatchHeader>> {
        let mut bytes = [0; BATCH_HEADER_BYTES];
        if !self.holds(at, bytes.len()) {
            return Ok(None);
        }
        self.disk.read(at, &mut bytes)?;
        let body_at = at + bytes.len();
        let Some(header) = BatchHeader::verify(at, bytes).filter(|header| self.holds(body_at, header.body_bytes()))
        else {
            return Ok(None);
        };
        self.body.resize(header.body_bytes(), 0);
        self.disk.read(body_at, &mut self.body)?;
        Ok(header.locate(&self.body).map(|records| self.records = records).map(|()| header))
    }

    /// Looks on from `from` for a whole batch. Failing that, finds where the last byte that was written ends.
    fn search(&mut self, from: LogOffset) -> Result<(Option<LogOffset>, Option<LogOffset>)> {
        let (mut chunk, mut last_written) = (Vec::new(), None);
        for end in self.ends.clone().into_iter().filter(|end| *end > from) {
            let mut at = from.max(LogOffset::start_of(end.segment()));
            while at < end {
                chunk.resize(SEARCH_BYTES.min((end.0 - at.0) as usize), 0);
                self.disk.read(at, &mut chunk)?;
                for place in memchr::memchr_iter(BATCH_MAGIC[0], &chunk) {
                    if self.batch_at(at + place)?.is_some() {
                        return Ok((Some(at + place), None));
                    }
                }
                last_written = chunk.iter().rposition(is_written).map(|last| at + last + 1).or(last_written);
                at = at + chunk.len();
            }
        }
        Ok((None, last_written))
    }
}
