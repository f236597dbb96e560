//! The keys of the index's rows, and how their values are encoded. Each kind of key starts with its own letter.

use caseledger_shared::{chain::CaseId, refusal::Result};
use serde::{Serialize, de::DeserializeOwned};

use super::{error::damaged_index, record::RetryKey};

pub const CHECKPOINT: &[u8] = b"c";
pub const METADATA: u8 = b'f';
pub const HEAD: u8 = b'h';

pub fn metadata(name: &str) -> Vec<u8> {
    [&[METADATA], name.as_bytes()].concat()
}

pub fn head(case: CaseId) -> Vec<u8> {
    [&[HEAD][..], case.0.as_bytes()].concat()
}

/// A run of entries' locations that starts at `first`.
pub fn locations(case: CaseId, generation: u32, first: i32) -> Vec<u8> {
    [&b"l"[..], case.0.as_bytes(), &generation.to_be_bytes(), &first.to_be_bytes()].concat()
}

pub fn state(case: CaseId) -> Vec<u8> {
    [&b"s"[..], case.0.as_bytes()].concat()
}

pub fn retry(retry: RetryKey) -> [u8; 17] {
    let mut key = [b't'; 17];
    key[1..].copy_from_slice(&retry.0);
    key
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("the index holds plain data")
}

pub fn decode<T: DeserializeOwned>(row: &[u8]) -> Result<T> {
    postcard::from_bytes(row).map_err(|_| damaged_index())
}
