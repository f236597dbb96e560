//! The two ways in which a read fails. Damage is repaired from a peer. A disk that does not answer says nothing about
//! the data, so it is only reported.

use std::fmt;

use caseledger_shared::{
    refusal,
    refusal::{Reason, Refusal, Result},
};

/// Logs the failure here, so that no caller can drop it unlogged.
pub fn disk_failure(error: impl fmt::Display) -> Refusal {
    tracing::error!(%error, "cannot read this node's data");
    refusal!(DiskFailed, "this node cannot read its data: {error}")
}

pub(super) fn damaged_index() -> Refusal {
    let refusal = refusal!(Damaged, "the index is damaged; stop the node and delete index/");
    tracing::error!("{refusal}");
    refusal
}

/// None in place of damage, which has been logged and is being repaired. Any other failure stays one.
pub fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(refusal) if refusal.reason == Reason::Damaged => Ok(None),
        result => result.map(Some),
    }
}
