//! Cases and metadata, kept in a log, which is the only truth, and an index, which is a cache.
//!
//! A change takes effect in memory at once, and joins the next batch. Whoever drives the store takes that batch, writes
//! it and reports back. Nothing that was learned from the store may leave the node until the log is durable up to
//! [`CaseStore::end`] as it was then. That one rule covers receipts, refusals, reads and replication alike.
//!
//! | File | Does |
//! |---|---|
//! | `entries` | Appends an entry once `apply` has admitted it, and finds it again |
//! | `cases`, `lookup`, `past_states` | Find a case, the cases of an actor, and the state at a cut-off |
//! | `cache`, `metadata`, `retries` | Hold what the index does not have yet. `checkpoint` moves it there |
//! | `open` | Replays the log from where the index ends |
//! | `repair` | Backfills entries that are damaged or lost. `damage` tracks the stretches of log |
//! | `rewind` | Sets entries aside after a split |
//! | `sharing` | Takes in another manager's batches |
//! | `work` | Counts work, so that long jobs are done in slices |
//!
//! It leaves out who may ask: a caller reads through a [`crate::CaseView`].

mod cache;
mod case;
mod cases;
mod checkpoint;
mod damage;
mod entries;
mod error;
mod index_key;
mod lookup;
mod metadata;
mod open;
mod past_states;
mod read_plan;
mod record;
mod repair;
mod retries;
mod rewind;
mod sharing;
mod unfiltered;
pub(crate) mod work;

use std::{cell::Cell, collections::BTreeSet, sync::Arc};

use caseledger_shared::{
    chain::{ActorId, CaseId},
    refusal::Result,
};
use caseledger_store::{Batch, Disk, Index, Log, LogOffset};
use foldhash::HashMap;
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use self::{
    cache::Cache,
    checkpoint::{METADATA_RECORDS, Trailing},
    metadata::{IndexRow, Metadata, from_json, to_json},
    record::Record,
    retries::Retries,
};
use crate::schema::{Key, Kind, Prefix};

pub use case::{Case, Incomplete};
pub use cases::ColdCases;
pub use checkpoint::Checkpoint;
pub use damage::Damage;
pub use error::{disk_failure, unless_damaged};
pub use lookup::CaseWalk;
pub use open::Findings;
pub use read_plan::ReadPlan;
pub use record::{RetryKey, mentioned_entries};
pub use repair::Repaired;
pub use rewind::SetAside;
pub use sharing::{Absorbed, Change};
pub use unfiltered::Unfiltered;
pub use work::Slice;

/// Sizes that only the simulation changes, to reach in a few steps what takes a node days.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// A new segment starts with the first batch past this size.
    pub segment_bytes: u32,
    /// How many records the index may trail the log by. It bounds memory, and the time to open.
    pub checkpoint_records: usize,
    /// Roughly what loaded cases may take.
    pub case_cache_bytes: usize,
    /// The units of work in one [`Slice`].
    pub slice_work: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            segment_bytes: 256 << 20,
            checkpoint_records: 150_000,
            case_cache_bytes: 32 << 20,
            slice_work: work::SLICE,
        }
    }
}

pub struct CaseStore {
    tuning: Tuning,
    log: Log,
    index: Arc<dyn Index>,
    cases: Cache,
    metadata: Metadata,
    retries: Retries,
    trailing: Trailing,
    /// The cases that the next batch touches.
    touched: Vec<CaseId>,
    /// The cases that have moved since [`CaseStore::take_moved`].
    moved: Vec<CaseId>,
    appended: u64,
    /// The cases that lack entries.
    to_repair: BTreeSet<CaseId>,
    /// The cases that one actor alone may see.
    withheld: HashMap<CaseId, ActorId>,
    findings: Findings,
    work: Cell<u64>,
}

impl CaseStore {
    fn new(log: Log, index: Arc<dyn Index>, tuning: Tuning) -> Self {
        Self {
            tuning,
            log,
            cases: Cache::default(),
            metadata: Metadata::new(index.clone()),
            retries: Retries::new(index.clone()),
            index,
            trailing: Trailing::default(),
            touched: Vec::new(),
            moved: Vec::new(),
            appended: 0,
            to_repair: BTreeSet::new(),
            withheld: HashMap::default(),
            findings: Findings::default(),
            work: Cell::new(0),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, key: Key<'_>) -> Result<Option<T>> {
        self.count_work(work::LOOK_UP);
        self.metadata.get(&key.to_string())
    }

    /// Up to `limit` values, in order, each with what follows the prefix in its name. It starts after `after`.
    pub fn scan<T: DeserializeOwned>(&self, prefix: &Prefix, after: &str, limit: usize) -> Result<Vec<(String, T)>> {
        let rows = self.metadata.scan(prefix.as_str(), after, limit, from_json)?;
        self.count_work(work::SCAN + work::LOOK_UP * rows.len() as u64);
        Ok(rows)
    }

    pub fn scan_all<T: DeserializeOwned>(&self, prefix: &Prefix) -> Result<Vec<(String, T)>> {
        self.scan(prefix, "", usize::MAX)
    }

    pub fn put(&mut self, key: Key<'_>, value: &impl Serialize) {
        self.write_metadata(key.to_string(), to_json(value));
    }

    /// Like [`CaseStore::put`], but the log does not grow: only the index keeps the value, and may lose it.
    pub fn cache(&mut self, key: Key<'_>, value: &impl Serialize) {
        self.trailing.has_cached = true;
        self.index_metadata(key.to_string(), to_json(value));
    }

    pub fn forget(&mut self, key: Key<'_>) {
        self.write_metadata(key.to_string(), Vec::new());
    }

    pub fn forget_all(&mut self, kind: Kind) -> Result<()> {
        for (rest, _) in self.scan_all::<IgnoredAny>(&Prefix::all(kind))? {
            self.write_metadata(format!("{}{rest}", kind.prefix()), Vec::new());
        }
        Ok(())
    }

    fn write_metadata(&mut self, name: String, value: Vec<u8>) {
        self.log.append(|out| Record::Metadata { name: &name, value: &value }.encode(out));
        self.index_metadata(name, value);
    }

    fn index_metadata(&mut self, name: String, value: Vec<u8>) {
        self.count_work(work::APPEND);
        // Memory holds each value until a checkpoint has taken it.
        self.trailing.records += METADATA_RECORDS + value.len() / 256;
        self.trailing.bytes += value.len();
        self.metadata.set(name, value);
    }

    fn add_rows(&mut self, rows: Vec<IndexRow>) {
        rows.into_iter().for_each(|(name, value)| self.index_metadata(name, value));
    }

    /// Where the log will end once all that has been appended is written.
    pub fn end(&self) -> LogOffset {
        self.log.end()
    }

    /// Where the batches that have been taken end.
    pub fn written_end(&self) -> LogOffset {
        self.log.last_batch.map_or(LogOffset::default(), |header| header.end())
    }

    pub fn disk(&self) -> &Arc<dyn Disk> {
        &self.log.disk
    }

    /// The same log and index, opened again as they were at `durable`.
    pub fn reopen(&self, durable: LogOffset) -> anyhow::Result<Self> {
        Self::open_up_to(self.log.disk.clone(), self.index.clone(), self.tuning, durable)
    }

    /// The bytes that wait for their batch.
    pub fn pending_bytes(&self) -> usize {
        self.log.pending_bytes()
    }

    /// Takes all that has been appended, to be written as one batch. The batch before must have been reported.
    pub fn take_batch(&mut self) -> Option<(Batch, Vec<CaseId>)> {
        Some((self.log.take()?, std::mem::take(&mut self.touched)))
    }

    /// How many entries have been appended since the store was opened.
    pub fn appended(&self) -> u64 {
        self.appended
    }

    /// Reports that the batch is durable.
    pub fn batch_written(&mut self, batch: Batch) {
        self.log.written(batch);
    }
}
