//! Opening a store: replaying the part of the log that the index does not cover.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::{
    Disk, Index, Mark, Store, Tuning,
    checkpoint::covered_by,
    log::{Location, Log},
    record::Record,
    scan::{Found, Scan},
};
use crate::case::{Act, Semantic};

/// A replay this long is a rebuild, which takes long enough to report on.
const PROGRESS_STEP_BYTES: u64 = 512 << 20;

impl Store {
    /// Whether the index is empty, or was made by this release from this very log.
    pub fn index_fits(disk: &dyn Disk, index: &dyn Index) -> bool {
        covered_by(index).is_ok_and(|covered| {
            covered.is_none_or(|seal| {
                let (mut header, mut last) = (seal.header, [0]);
                disk.read(seal.at, &mut header).and(disk.read(Mark(seal.end().0 - 1), &mut last)).is_ok()
                    && header == seal.header
            })
        })
    }

    /// The index must fit.
    pub fn open(disk: Arc<dyn Disk>, index: Arc<dyn Index>, tuning: Tuning) -> Result<Self> {
        let mut log = Log::new(disk.clone(), tuning.segment_bytes);
        if let Some(seal) = covered_by(&*index)? {
            log.resume_after(seal);
        }
        let (cases, facts, retries, trailing, touched, moved, appended) = Default::default();
        let mut store = Self { tuning, log, index, cases, facts, retries, trailing, touched, moved, appended };
        // A process that was killed may have left a whole batch that only the page cache holds.
        if let Some(end) = disk.segment_ends()?.last() {
            disk.sync(end.segment())?;
        }
        let mut scan = Scan::new(&*disk, store.end())?;
        let (is_rebuild, total) = (store.log.seal.is_none(), scan.remaining_bytes());
        let mut reported = total + PROGRESS_STEP_BYTES * u64::from(is_rebuild);
        loop {
            match scan.next(tuning.segment_bytes)? {
                Found::Batch(seal) => {
                    store.log.resume_after(seal);
                    for (location, body) in scan.records() {
                        store.replay(location, body).with_context(|| format!("the record at {}", location.at))?;
                    }
                    store.touched.clear();
                    store.take_moved();
                    if let Some(checkpoint) = store.begin_checkpoint(false) {
                        let written = checkpoint.write();
                        store.end_checkpoint(written.as_ref().ok().copied());
                        written?;
                    }
                    if reported - scan.remaining_bytes() >= PROGRESS_STEP_BYTES {
                        reported = scan.remaining_bytes();
                        tracing::info!("indexing the log: {}% of {} MiB", 100 - reported * 100 / total, total >> 20);
                    }
                }
                Found::Damage { from, to } => bail!("the log is damaged from {from} to {to}"),
                Found::Torn { from, to } => {
                    ensure!(from.segment() == to.segment(), "the log is damaged from {from} to {to}");
                    let mut bytes = vec![0; (to.0 - from.0) as usize];
                    disk.read(from, &mut bytes)?;
                    let kept_in = disk.keep_aside(from, &bytes)?;
                    disk.cut(from)?;
                    tracing::warn!(kept_in, "cut off a torn last batch of {} bytes at {from}", bytes.len());
                    return Ok(store);
                }
                Found::End => return Ok(store),
            }
        }
    }

    fn replay(&mut self, location: Location, body: &[u8]) -> Result<()> {
        match Record::decode(body).context("is of no known kind")? {
            Record::Seed(seed) => self.index_seed(seed, location.at),
            Record::Entry(stored) => {
                let tail = self.existing(stored.case)?.tail;
                ensure!(
                    (tail.index + 1, tail.hash) == (stored.position.index, stored.previous),
                    "does not follow {tail}"
                );
                let changes_state = stored.semantic_type.parse().is_ok_and(Semantic::changes_state);
                if changes_state {
                    let entry = stored.to_entry()?;
                    self.apply(&entry, &Act::of_entry(&entry)?, true)?;
                }
                self.index_entry(&stored, location, changes_state)?;
            }
            Record::Rewind { seed, keep } => self.index_rewind(seed, keep, location.at)?,
            Record::Fact { name, value } => self.index_fact(name.to_owned(), value.to_vec(), location.at),
        }
        Ok(())
    }
}
