//! The values that a `Key` names: those in the index, overlaid with those that it does not hold yet.

use std::{collections::BTreeMap, sync::Arc};

use caseledger_shared::refusal::Result;
use caseledger_store::Index;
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

pub(super) fn from_json<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
    serde_json::from_slice(value).map_err(|_| damaged_index())
}

/// No value means that the name was forgotten.
pub(super) type Layer = BTreeMap<String, Option<Vec<u8>>>;

pub(super) struct Metadata {
    index: Arc<dyn Index>,
    /// Those that checkpoints have taken and not yet written, oldest first, and those since.
    frozen: Vec<Arc<Layer>>,
    newest: Layer,
}

impl Metadata {
    pub fn new(index: Arc<dyn Index>) -> Self {
        Self { index, frozen: Vec::new(), newest: Layer::new() }
    }

    fn layers(&self) -> impl DoubleEndedIterator<Item = &Layer> {
        self.frozen.iter().map(|layer| &**layer).chain([&self.newest])
    }

    pub fn set(&mut self, name: String, value: Vec<u8>) {
        self.newest.insert(name, (!value.is_empty()).then_some(value));
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        if let Some(value) = self.layers().rev().find_map(|layer| layer.get(name)) {
            return value.as_deref().map(from_json).transpose();
        }
        let value = self.index.get(&index_key::metadata(name)).map_err(disk_failure)?;
        value.as_deref().map(from_json).transpose()
    }

    pub fn scan<T>(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
        decode: fn(&[u8]) -> Result<T>,
    ) -> Result<Vec<(String, T)>> {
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
            for layer in self.layers() {
                let newer = layer.range(from.clone()..to.clone()).take(wanted);
                page.extend(newer.map(|(name, value)| (name.into(), value.as_deref())));
            }
            // Every source is complete as far as the first `wanted` names of their union.
            for (name, value) in page.iter().take(wanted) {
                from = format!("{name}\0");
                if let Some(value) = value {
                    found.push((name[prefix.len()..].to_owned(), decode(value)?));
                }
            }
            if page.len() < wanted {
                break;
            }
        }
        Ok(found)
    }

    /// All that the index lacks.
    pub fn freeze(&mut self) -> Vec<Arc<Layer>> {
        self.frozen.push(Arc::new(std::mem::take(&mut self.newest)));
        self.frozen.clone()
    }

    pub fn forget_frozen(&mut self) {
        self.frozen.clear();
    }
}
