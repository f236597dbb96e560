//! Bringing the index up to the log, and forgetting what it then holds.

use std::{borrow::Cow, collections::BTreeMap, io, sync::Arc};

use caseledger_store::{BatchHeader, Index, LogOffset};
use serde::{Deserialize, Serialize};

use super::{
    CaseStore,
    case::Unindexed,
    index_key::{self, encode},
    metadata, retries,
};

/// Raise it whenever the index's rows or a case's state change shape. Nodes then rebuild their indexes.
const INDEX_VERSION: u32 = 4;
/// Bounds the time to open when records are large.
const TRAILING_BYTES_MAX: usize = 512 << 20;
/// What a case's first change counts for, in records: it pins the case in memory until the next checkpoint.
pub(super) const CASE_RECORDS: usize = 12;
/// Likewise for a metadata record.
pub(super) const METADATA_RECORDS: usize = 4;

/// How far the index trails the log.
#[derive(Default)]
pub(super) struct Trailing {
    pub records: usize,
    pub bytes: usize,
    pub has_cached: bool,
    is_catching_up: bool,
}

#[derive(Serialize, Deserialize)]
struct Cover {
    version: u32,
    last_batch: BatchHeader,
}

/// How much of the log an index covers.
pub(super) enum Covered {
    Nothing,
    Through(BatchHeader),
    OtherVersion,
}

pub(super) fn covered_by(index: &dyn Index) -> io::Result<Covered> {
    let Some(cover) = index.get(index_key::CHECKPOINT)? else { return Ok(Covered::Nothing) };
    let cover = postcard::from_bytes::<Cover>(&cover).ok().filter(|cover| cover.version == INDEX_VERSION);
    Ok(cover.map_or(Covered::OtherVersion, |cover| Covered::Through(cover.last_batch)))
}

/// All that the index lacks as of one batch. It may be written once that batch is durable.
pub struct Checkpoint {
    index: Arc<dyn Index>,
    cover: Cover,
    cases: Vec<Unindexed>,
    metadata: Vec<Arc<metadata::Layer>>,
    retries: Vec<Arc<retries::Layer>>,
}

impl Checkpoint {
    /// Returns the place up to which the index now covers the log. A failure only leaves the index behind. Drop the
    /// checkpoint after [`CaseStore::end_checkpoint`] and with no lock held, since it then frees a lot.
    pub fn write(&self) -> Option<LogOffset> {
        let own =
            self.cases.iter().flat_map(Unindexed::rows).chain([(index_key::CHECKPOINT.to_vec(), encode(&self.cover))]);
        let mut rows: BTreeMap<_, _> = own.map(|(key, value)| (key, Some(Cow::Owned(value)))).collect();
        for (name, value) in self.metadata.iter().flat_map(|layer| layer.iter()) {
            rows.insert(index_key::metadata(name), value.as_deref().map(Cow::Borrowed));
        }
        // The retries' keys sort after all others.
        let retries = retries::rows(&self.retries);
        let retries = retries.iter().map(|(key, value)| (&key[..], Some(&value[..])));
        let written =
            self.index.ingest(&mut rows.iter().map(|(key, value)| (&key[..], value.as_deref())).chain(retries));
        written
            .inspect_err(|error| tracing::warn!(%error, "cannot write the index"))
            .ok()
            .map(|()| self.cover.last_batch.end())
    }
}

impl CaseStore {
    /// Call it straight after [`CaseStore::take_batch`]. With `eagerly`, any difference from the index is enough.
    pub fn begin_checkpoint(&mut self, eagerly: bool) -> Option<Checkpoint> {
        let Trailing { records, bytes, is_catching_up, .. } = self.trailing;
        let is_due = records >= self.tuning.checkpoint_records || bytes >= TRAILING_BYTES_MAX || eagerly && records > 0;
        let last_batch = self.log.last_batch.filter(|_| is_due && !is_catching_up && self.pending_bytes() == 0)?;
        self.trailing = Trailing { is_catching_up: true, ..Trailing::default() };
        Some(Checkpoint {
            index: self.index.clone(),
            cover: Cover { version: INDEX_VERSION, last_batch },
            cases: self.cases.unindexed(),
            metadata: self.metadata.freeze(),
            retries: self.retries.freeze(),
        })
    }

    /// Whether something has been [cached](CaseStore::cache) that no checkpoint has taken.
    pub fn has_cached(&self) -> bool {
        self.trailing.has_cached
    }

    /// Both steps at once, if a checkpoint is due, for a store that nobody else is using yet.
    pub fn checkpoint(&mut self) -> io::Result<()> {
        let Some(checkpoint) = self.begin_checkpoint(false) else { return Ok(()) };
        let synced = self.disk().sync(self.end().segment());
        self.end_checkpoint(synced.as_ref().ok().and_then(|()| checkpoint.write()));
        synced
    }

    /// Reports how far the index now covers the log, or that the checkpoint failed.
    pub fn end_checkpoint(&mut self, covered: Option<LogOffset>) {
        self.trailing.is_catching_up = false;
        if let Some(covered) = covered {
            self.metadata.forget_frozen();
            self.retries.forget_frozen();
            self.cases.indexed_up_to(covered);
        }
    }
}
