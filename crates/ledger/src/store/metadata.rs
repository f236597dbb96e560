//! The values that a `Key` names: those in the index, overlaid with those that it does not hold yet.

use std::{collections::BTreeMap, sync::Arc};

use caseledger_shared::refusal::Result;
use caseledger_store::{Index, LogOffset};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    error::{damaged_index, disk_failure},
    index_key,
};

/// A name and a value that follow from a case's entries. An empty value takes the name away.
pub(super) type IndexRow = (String, Vec<u8>);

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("metadata is plain data")
}

fn from_json<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
    serde_json::from_slice(value).map_err(|_| damaged_index())
}

pub(super) struct Metadata {
    index: Arc<dyn Index>,
    /// Each with where in the log it was set. No value means that it was forgotten.
    unindexed: BTreeMap<String, (LogOffset, Option<Vec<u8>>)>,
}

impl Metadata {
    pub fn new(index: Arc<dyn Index>) -> Self {
        Self { index, unindexed: BTreeMap::new() }
    }

    pub fn set(&mut self, name: String, value: Vec<u8>, at: LogOffset) {
        self.unindexed.insert(name, (at, (!value.is_empty()).then_some(value)));
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        if let Some((_, value)) = self.unindexed.get(name) {
            return value.as_deref().map(from_json).transpose();
        }
        let value = self.index.get(&index_key::metadata(name)).map_err(disk_failure)?;
        value.as_deref().map(from_json).transpose()
    }

    pub fn scan<T: DeserializeOwned>(&self, prefix: &str, after: &str, limit: usize) -> Result<Vec<(String, T)>> {
        let mut from = format!("{prefix}{after}\0");
        let to = format!("{prefix}\x7f");
        let mut found = Vec::new();
        while found.len() < limit && from < to {
            let wanted = limit - found.len();
            let indexed = self
                .index
                .scan(&index_key::metadata(&from), &index_key::metadata(&to), wanted)
                .map_err(disk_failure)?;
            let mut page: BTreeMap<_, _> =
                indexed.iter().map(|(key, value)| (String::from_utf8_lossy(&key[1..]), Some(&value[..]))).collect();
            let newer = self.unindexed.range(from.clone()..to.clone()).take(wanted);
            page.extend(newer.map(|(name, (_, value))| (name.into(), value.as_deref())));
            // Both sources are complete as far as the first `wanted` names of their union.
            for (name, value) in page.iter().take(wanted) {
                from = format!("{name}\0");
                if let Some(value) = value {
                    found.push((name[prefix.len()..].to_owned(), from_json(value)?));
                }
            }
            if page.len() < wanted {
                break;
            }
        }
        Ok(found)
    }

    pub fn unindexed_rows(&self) -> impl Iterator<Item = (Vec<u8>, Option<Vec<u8>>)> {
        self.unindexed.iter().map(|(name, (_, value))| (index_key::metadata(name), value.clone()))
    }

    pub fn indexed_up_to(&mut self, covered: LogOffset) {
        self.unindexed.retain(|_, (at, _)| *at >= covered);
    }
}
