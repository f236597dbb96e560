//! Bringing the index up to the log, and forgetting what it then holds.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Index, Mark, Store, index::key, log::Seal};
use crate::chain::CaseId;

/// Raise it whenever the index's rows or a case's state change shape. Nodes then rebuild their indexes.
const INDEX_VERSION: u32 = 3;
/// Bounds the time to open when records are large.
const TRAILING_BYTES_MAX: usize = 512 << 20;
/// What a case's first change counts for, in records: it pins the case in memory until the next checkpoint.
pub(super) const CASE_RECORDS: usize = 12;
/// Likewise for a fact.
pub(super) const FACT_RECORDS: usize = 4;

/// How far the index trails the log.
#[derive(Default)]
pub(super) struct Trailing {
    pub records: usize,
    pub bytes: usize,
    is_catching_up: bool,
}

#[derive(Serialize, Deserialize)]
struct Cover {
    version: u32,
    last_batch: Seal,
}

/// The last batch that the index covers.
pub(super) fn covered_by(index: &dyn Index) -> io::Result<Option<Seal>> {
    let Some(cover) = index.get(key::CHECKPOINT)? else { return Ok(None) };
    let cover = postcard::from_bytes::<Cover>(&cover).ok().filter(|cover| cover.version == INDEX_VERSION);
    cover.map(|cover| Some(cover.last_batch)).ok_or_else(|| io::Error::other("the index is of another version"))
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("the index holds plain data")
}

/// All that the index lacks as of one batch. It may be written once that batch is durable.
pub struct Checkpoint {
    index: Arc<dyn Index>,
    end: Mark,
    rows: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    retries: Vec<([u8; 17], [u8; 20])>,
}

impl Checkpoint {
    /// Returns the place up to which the index now covers the log. A failure only leaves the index behind.
    pub fn write(mut self) -> Option<Mark> {
        self.rows.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        self.retries.sort_unstable_by_key(|(key, _)| key.last_chunk().copied().map(u128::from_be_bytes));
        // The retries' keys sort after all others.
        let rows = self.rows.iter().map(|(key, value)| (&key[..], value.as_deref()));
        let retries = self.retries.iter().map(|(key, value)| (&key[..], Some(&value[..])));
        let written = self.index.ingest(&mut rows.chain(retries));
        written.inspect_err(|error| tracing::warn!(%error, "cannot write the index")).ok().map(|()| self.end)
    }
}

/// The case, and the entry's index in it.
fn retry_row(case: CaseId, index: i32) -> [u8; 20] {
    let mut row = [0; 20];
    row[..16].copy_from_slice(case.0.as_bytes());
    row[16..].copy_from_slice(&index.to_le_bytes());
    row
}

pub(super) fn read_retry_row(row: &[u8]) -> Option<(CaseId, i32)> {
    let (case, index) = row.split_first_chunk()?;
    Some((CaseId(Uuid::from_bytes(*case)), i32::from_le_bytes(index.try_into().ok()?)))
}

impl Store {
    /// Call it straight after [`Store::take_batch`]. With `eagerly`, any difference from the index is enough.
    pub fn begin_checkpoint(&mut self, eagerly: bool) -> Option<Checkpoint> {
        let Trailing { records, bytes, is_catching_up } = self.trailing;
        let is_due = records >= self.tuning.checkpoint_records || bytes >= TRAILING_BYTES_MAX || eagerly && records > 0;
        let last_batch = self.log.seal.filter(|_| is_due && !is_catching_up && self.pending_bytes() == 0)?;
        self.trailing = Trailing { is_catching_up: true, ..Trailing::default() };
        let mut rows = vec![(key::CHECKPOINT.to_vec(), Some(encode(&Cover { version: INDEX_VERSION, last_batch })))];
        rows.extend(self.facts.iter().map(|(name, (_, value))| (key::fact(name), value.clone())));
        self.cases.unindexed_rows(&mut |key, value| rows.push((key, Some(value))));
        let retries = self
            .retries
            .iter()
            .map(|(retry, (_, case, index))| (key::retry(*retry), retry_row(*case, *index)))
            .collect();
        Some(Checkpoint { index: self.index.clone(), end: last_batch.end(), rows, retries })
    }

    /// Both steps at once, if a checkpoint is due, for a store that nobody else is using yet.
    pub fn checkpoint(&mut self) -> io::Result<()> {
        let Some(checkpoint) = self.begin_checkpoint(false) else { return Ok(()) };
        let synced = self.disk().sync(self.end().segment());
        self.end_checkpoint(synced.as_ref().ok().and_then(|()| checkpoint.write()));
        synced
    }

    /// Reports how far the index now covers the log, or that the checkpoint failed.
    pub fn end_checkpoint(&mut self, covered: Option<Mark>) {
        self.trailing.is_catching_up = false;
        if let Some(covered) = covered {
            self.facts.retain(|_, (at, _)| *at >= covered);
            self.retries.retain(|_, (at, ..)| *at >= covered);
            self.cases.indexed_up_to(covered, self.tuning.case_cache_bytes);
        }
    }
}
