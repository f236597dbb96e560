//! Opening a store: replaying the part of the log that the index does not cover.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use caseledger_shared::{
    case::{Act, Semantic},
    chain::Position,
};
use caseledger_store::{Disk, Found, Index, Location, Log, LogOffset, Scan, StorageHandles};

use super::{
    CaseStore, Tuning,
    checkpoint::{Covered, covered_by},
    damage::Damage,
    record::{Record, StoredEntry},
};
use crate::schema::{Kind, Prefix};

/// A replay this long is a rebuild, which takes long enough to report on.
const PROGRESS_STEP_BYTES: u64 = 512 << 20;

/// What was wrong with the part of the log that was replayed.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// Each stretch that held batches once, and is damaged or gone.
    pub damage: Vec<Damage>,
    /// The last batch, if it was cut off as torn.
    pub torn: Vec<u8>,
}

impl CaseStore {
    /// Whether the index is empty, or was made by this release from this very log.
    pub fn index_fits(disk: &dyn Disk, index: &dyn Index) -> caseledger_store::Result<bool> {
        match covered_by(index)? {
            Covered::Nothing => Ok(true),
            Covered::Through(batch) => batch.is_stored_on(disk),
            Covered::OtherVersion => Ok(false),
        }
    }

    /// Opens the store in a data folder.
    pub fn open_in(storage: &StorageHandles) -> Result<Self> {
        let store = Self::open(storage.files.clone(), storage.index.clone(), Tuning::default());
        store.with_context(|| format!("cannot open the log in {}", storage.path.display()))
    }

    /// The index must fit.
    pub fn open(disk: Arc<dyn Disk>, index: Arc<dyn Index>, tuning: Tuning) -> Result<Self> {
        // A process that was killed may have left a whole batch that only the page cache holds.
        if let Some(end) = disk.segment_ends()?.last() {
            disk.sync(end.segment())?;
        }
        Self::open_up_to(disk, index, tuning, LogOffset(u64::MAX))
    }

    /// Opens the store as it was at `durable`, and neither reads nor changes what lies after that.
    pub(super) fn open_up_to(
        disk: Arc<dyn Disk>,
        index: Arc<dyn Index>,
        tuning: Tuning,
        durable: LogOffset,
    ) -> Result<Self> {
        let mut log = Log::new(disk.clone(), tuning.segment_bytes);
        if let Covered::Through(batch) = covered_by(&*index)? {
            log.resume_after(batch);
        }
        let mut store = Self::new(log, index, tuning);
        store.to_repair = store.scan_all(&Prefix::all(Kind::Missing))?.into_iter().map(|(_, case)| case).collect();
        let mut scan = Scan::new(&*disk, store.end())?;
        let (is_rebuild, total) = (store.log.last_batch.is_none(), scan.remaining_bytes());
        let mut reported = total + PROGRESS_STEP_BYTES * u64::from(is_rebuild);
        while scan.at() < durable {
            match scan.next(tuning.segment_bytes)? {
                Found::Batch(header) => {
                    store.log.resume_after(header);
                    store.replay_all(&scan)?;
                    // Until damage has been recorded, every start must come across it.
                    // What is replayed is durable already, and a disk that has begun to fail must still be read.
                    if store.findings.damage.is_empty()
                        && let Err(error) = store.checkpoint()
                    {
                        tracing::warn!(%error, "cannot sync the log, so the index stays behind it");
                    }
                    if reported - scan.remaining_bytes() >= PROGRESS_STEP_BYTES {
                        reported = scan.remaining_bytes();
                        tracing::info!(
                            "indexing the log: {}% of {} MiB",
                            100 - reported * 100 / total,
                            total.div_ceil(1 << 20)
                        );
                    }
                }
                Found::Damage { from, to } => {
                    // Unless a later batch follows, the log goes on in a segment of its own.
                    store.log.resume_at(scan.unused_segment());
                    scan.salvage(from, to)?;
                    store.findings.damage.push(Damage::around(from, to, scan.records().map(|(location, _)| location)));
                    store.replay_all(&scan)?;
                    continue;
                }
                Found::Torn { from, bytes } => {
                    let kept_in = disk.keep_aside(from, &bytes)?;
                    disk.cut(from)?;
                    tracing::warn!(kept_in, "cut off a torn last batch of {} bytes at {from}", bytes.len());
                    store.findings.torn = bytes;
                }
                Found::End => break,
            }
        }
        Ok(store)
    }

    pub fn take_findings(&mut self) -> Findings {
        std::mem::take(&mut self.findings)
    }

    fn replay_all(&mut self, scan: &Scan<'_>) -> Result<()> {
        for (location, body) in scan.records() {
            let replayed =
                Record::decode(body).context("is of no known kind").and_then(|record| self.replay(location, record));
            replayed.with_context(|| format!("the record at {}", location.at))?;
        }
        self.touched.clear();
        self.take_moved();
        Ok(())
    }

    pub(super) fn replay(&mut self, location: Location, record: Record<'_>) -> Result<()> {
        match record {
            Record::Seed(seed) => self.index_seed(seed, location.at),
            Record::Entry(stored) => self.replay_entry(&stored, location)?,
            Record::Repair(stored) => _ = self.index_repair(&stored, location)?,
            Record::Extend { case, position, is_unvouched } => {
                self.index_extension(case, position, is_unvouched, location.at)?
            }
            Record::Rewind { seed, keep } => self.index_rewind(seed, keep, location.at)?,
            Record::Metadata { name, value } => self.index_metadata(name.to_owned(), value.to_vec()),
        }
        Ok(())
    }

    fn replay_entry(&mut self, stored: &StoredEntry<'_>, location: Location) -> Result<()> {
        let predecessor = Position { index: stored.position.index - 1, hash: stored.previous };
        let Some(tail) = self
            .case(stored.case)?
            .filter(|case| case.incomplete.is_none())
            .map(|case| case.tail)
            .filter(|tail| tail.index >= predecessor.index)
        else {
            // Something before it was lost to damage, so it is kept without being applied. It was appended to a whole
            // case, so an unsigned suffix before it had been accepted, and must not be dropped as one that is awaited.
            if self.case(stored.case)?.is_some()
                && let Some(incomplete) = &mut self.existing(stored.case)?.incomplete
            {
                incomplete.is_unvouched = false;
            }
            return Ok(self.index_repair(stored, location).map(drop)?);
        };
        ensure!(tail == predecessor, "does not follow {tail}");
        let changes_state = stored.semantic_type.parse().is_ok_and(Semantic::changes_state);
        if changes_state {
            let entry = stored.to_entry()?;
            self.apply(&entry, &Act::of_stored(&entry)?, true)?;
        }
        Ok(self.index_entry(stored, location, changes_state)?)
    }
}
