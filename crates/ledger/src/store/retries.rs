//! Finding the entry that an actor's id has made, so that a retry makes no second one.

use std::sync::Arc;

use caseledger_shared::{chain::CaseId, refusal::Result};
use caseledger_store::{Index, LogOffset};
use foldhash::HashMap;
use uuid::Uuid;

use super::{
    error::{damaged_index, disk_failure},
    index_key,
    record::{RetryKey, StoredEntry},
};

/// A key of the index, and its value: the case, and the entry's index in it.
pub(super) type RetryRow = ([u8; 17], [u8; 20]);

pub(super) struct Retries {
    index: Arc<dyn Index>,
    /// Each with where in the log it was added.
    unindexed: HashMap<RetryKey, (LogOffset, CaseId, i32)>,
}

impl Retries {
    pub fn new(index: Arc<dyn Index>) -> Self {
        Self { index, unindexed: HashMap::default() }
    }

    pub fn add(&mut self, entry: &StoredEntry<'_>, at: LogOffset) {
        if let Some(retry) = entry.retry {
            self.unindexed.insert(retry, (at, entry.case, entry.position.index));
        }
    }

    /// The entry's case and index.
    pub fn find(&self, retry: RetryKey) -> Result<Option<(CaseId, i32)>> {
        if let Some((_, case, index)) = self.unindexed.get(&retry) {
            return Ok(Some((*case, *index)));
        }
        let Some(row) = self.index.get(&index_key::retry(retry)).map_err(disk_failure)? else { return Ok(None) };
        let (case, index) = row.split_first_chunk().ok_or_else(damaged_index)?;
        let index = index.try_into().map_err(|_| damaged_index())?;
        Ok(Some((CaseId(Uuid::from_bytes(*case)), i32::from_le_bytes(index))))
    }

    pub fn unindexed_rows(&self) -> Vec<RetryRow> {
        let row = |(retry, (_, case, index)): (&RetryKey, &(LogOffset, CaseId, i32))| {
            let mut value = [0; 20];
            value[..16].copy_from_slice(case.0.as_bytes());
            value[16..].copy_from_slice(&index.to_le_bytes());
            (index_key::retry(*retry), value)
        };
        self.unindexed.iter().map(row).collect()
    }

    pub fn indexed_up_to(&mut self, covered: LogOffset) {
        self.unindexed.retain(|_, (at, ..)| *at >= covered);
    }
}
