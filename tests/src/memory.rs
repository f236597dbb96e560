//! A disk and an index in memory. A crash keeps any part of what was not synced.

use std::{collections::BTreeMap, io};

use caseledger_store::{Disk, Index, LogOffset, Row};
use fastrand::Rng;
use parking_lot::Mutex;

#[derive(Default)]
pub struct FakeDisk(pub Mutex<Platters>);

#[derive(Clone, Default)]
pub struct Platters {
    /// Each segment's bytes, and how many of them are synced.
    pub segments: BTreeMap<u32, (Vec<u8>, usize)>,
    pub high_water: LogOffset,
    pub head_token: Vec<u8>,
    pub kept_aside: Vec<Vec<u8>>,
    /// The power fails during the next sync.
    pub fails_next_sync: bool,
    pub fails_reads: bool,
}

impl FakeDisk {
    pub fn lose_power(&self, random: &mut Rng) {
        let mut disk = self.0.lock();
        disk.fails_next_sync = false;
        for (bytes, synced) in disk.segments.values_mut() {
            let somewhere = random.usize(*synced..=bytes.len());
            match random.u8(..4) {
                0 => bytes.truncate(*synced),
                1 => bytes.truncate(somewhere),
                2 => bytes[*synced..somewhere].fill(0),
                _ => {}
            }
            *synced = bytes.len();
        }
    }
}

impl Disk for FakeDisk {
    fn segment_ends(&self) -> io::Result<Vec<LogOffset>> {
        Ok(self
            .0
            .lock()
            .segments
            .iter()
            .map(|(segment, (bytes, _))| LogOffset::start_of(*segment) + bytes.len())
            .collect())
    }

    fn read(&self, at: LogOffset, into: &mut [u8]) -> io::Result<()> {
        let disk = self.0.lock();
        if disk.fails_reads {
            return Err(io::Error::other("the disk does not answer"));
        }
        let bytes = disk
            .segments
            .get(&at.segment())
            .and_then(|(bytes, _)| bytes.get(at.offset() as usize..)?.get(..into.len()));
        into.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, at: LogOffset, new: &[u8]) -> io::Result<()> {
        let (mut disk, start) = (self.0.lock(), at.offset() as usize);
        let (bytes, synced) = disk.segments.entry(at.segment()).or_default();
        assert!(
            bytes.get(start..).unwrap_or_default().iter().all(|byte| *byte == 0),
            "the log is written over at {at}"
        );
        bytes.resize(start, 0);
        bytes.extend_from_slice(new);
        *synced = start.min(*synced);
        Ok(())
    }

    fn sync(&self, segment: u32) -> io::Result<()> {
        let mut disk = self.0.lock();
        if disk.fails_next_sync {
            return Err(io::Error::other("the power has failed"));
        }
        disk.segments.entry(segment).and_modify(|(bytes, synced)| *synced = bytes.len());
        Ok(())
    }

    fn cut(&self, at: LogOffset) -> io::Result<()> {
        self.0.lock().segments.entry(at.segment()).and_modify(|(bytes, _)| bytes.truncate(at.offset() as usize));
        self.sync(at.segment())
    }

    fn keep_aside(&self, _: LogOffset, bytes: &[u8]) -> io::Result<String> {
        self.0.lock().kept_aside.push(bytes.to_vec());
        Ok("memory".into())
    }

    fn high_water(&self) -> io::Result<LogOffset> {
        Ok(self.0.lock().high_water)
    }

    fn set_high_water(&self, mark: LogOffset) -> io::Result<()> {
        self.0.lock().high_water = mark;
        Ok(())
    }

    fn head_token(&self) -> io::Result<Vec<u8>> {
        Ok(self.0.lock().head_token.clone())
    }

    fn set_head_token(&self, token: &[u8]) -> io::Result<()> {
        self.0.lock().head_token = token.to_vec();
        Ok(())
    }
}

#[derive(Default)]
pub struct FakeIndex(Mutex<BTreeMap<Vec<u8>, Vec<u8>>>);

fn row((key, value): (&Vec<u8>, &Vec<u8>)) -> Row {
    (key.clone(), value.clone())
}

impl Index for FakeIndex {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }

    fn last(&self, from: &[u8], to: &[u8]) -> io::Result<Option<Row>> {
        Ok(self.0.lock().range(from.to_vec()..=to.to_vec()).next_back().map(row))
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> io::Result<Vec<Row>> {
        Ok(self.0.lock().range(from.to_vec()..to.to_vec()).take(limit).map(row).collect())
    }

    fn ingest(&self, rows: &mut dyn Iterator<Item = (&[u8], Option<&[u8]>)>) -> io::Result<()> {
        let (mut index, mut last) = (self.0.lock(), Vec::new());
        for (key, value) in rows {
            assert!(*key > last[..], "a run's keys must ascend");
            last = key.to_vec();
            match value {
                Some(value) => index.insert(last.clone(), value.to_vec()),
                None => index.remove(key),
            };
        }
        Ok(())
    }
}
