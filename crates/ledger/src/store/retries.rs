//! Finding the entry that an actor's id has made, so that a retry makes no second one.

use std::sync::Arc;

use caseledger_shared::{chain::CaseId, refusal::Result};
use caseledger_store::Index;
use foldhash::HashMap;
use uuid::Uuid;

use super::{
    error::{damaged_index, disk_failure},
    index_key,
    record::{RetryKey, StoredEntry},
};

/// Each key's case, and the entry's index in it.
pub(super) type Layer = HashMap<RetryKey, (CaseId, i32)>;

/// The layers as rows of the index, in order. The last layer's value counts.
pub(super) fn rows(layers: &[Arc<Layer>]) -> Vec<([u8; 17], [u8; 20])> {
    let row = |(retry, (case, index)): (&RetryKey, &(CaseId, i32))| {
        let mut value = [0; 20];
        value[..16].copy_from_slice(case.0.as_bytes());
        value[16..].copy_from_slice(&index.to_le_bytes());
        (index_key::retry(*retry), value)
    };
    let mut rows: Vec<_> = layers.iter().rev().flat_map(|layer| layer.iter()).map(row).collect();
    rows.sort_by_key(|(key, _)| key.last_chunk().copied().map(u128::from_be_bytes));
    rows.dedup_by_key(|(key, _)| *key);
    rows
}

pub(super) struct Retries {
    index: Arc<dyn Index>,
    /// Those that checkpoints have taken and not yet written, oldest first, and those since.
    frozen: Vec<Arc<Layer>>,
    newest: Layer,
}

impl Retries {
    pub fn new(index: Arc<dyn Index>) -> Self {
        Self { index, frozen: Vec::new(), newest: Layer::default() }
    }

    pub fn add(&mut self, entry: &StoredEntry<'_>) {
        self.newest.extend(entry.retry.map(|retry| (retry, (entry.case, entry.position.index))));
    }

    /// The entry's case and index.
    pub fn find(&self, retry: RetryKey) -> Result<Option<(CaseId, i32)>> {
        let frozen = || self.frozen.iter().rev().find_map(|layer| layer.get(&retry));
        if let Some(found) = self.newest.get(&retry).or_else(frozen) {
            return Ok(Some(*found));
        }
        let Some(row) = self.index.get(&index_key::retry(retry)).map_err(disk_failure)? else { return Ok(None) };
        let (case, index) = row.split_first_chunk().ok_or_else(damaged_index)?;
        let index = index.try_into().map_err(|_| damaged_index())?;
        Ok(Some((CaseId(Uuid::from_bytes(*case)), i32::from_le_bytes(index))))
    }

    /// All that the index lacks.
    pub fn freeze(&mut self) -> Vec<Arc<Layer>> {
        let next = Layer::with_capacity_and_hasher(self.newest.len(), Default::default());
        self.frozen.push(Arc::new(std::mem::replace(&mut self.newest, next)));
        self.frozen.clone()
    }

    pub fn forget_frozen(&mut self) {
        self.frozen.clear();
    }
}
