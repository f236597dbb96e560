//! Cases whose ledger contradicts what this node's operator has pinned.

use super::Base;
use crate::{chain::CaseId, refusal::Result, trust::Manifest};

impl Base {
    /// Why this node does not trust the case: its ledger binds a pinned actor to another master, or has another manager.
    /// The manager writes the manifests into the ledger, so it could seat a master of its own under another's URI.
    pub fn dispute(&mut self, case: CaseId) -> Result<Option<String>> {
        let Some(state) = self.store.case(case)?.map(|case| &case.state) else { return Ok(None) };
        if let Some(seated) = state.manager().filter(|seated| seated.actor != self.manager.actor) {
            return Ok(Some(format!("the case's manager is {}, not {}", seated.actor, self.manager.actor)));
        }
        let substitute = |pin: &Manifest| {
            let seated = state
                .participant(&pin.actor)?
                .manifest
                .as_ref()
                .filter(|seated| seated.master_key != pin.master_key)?;
            Some(format!(
                "the ledger binds {} to the master key {}, not to {}",
                pin.actor, seated.master_key, pin.master_key
            ))
        };
        Ok(self.pins.iter().find_map(substitute))
    }

    /// Whether the case is forked, or was disputed when it last moved.
    pub fn is_doubted(&self, case: CaseId) -> bool {
        self.is_forked(case) || self.disputed.contains(&case)
    }

    pub(super) fn review_dispute(&mut self, case: CaseId) -> Result<()> {
        match self.dispute(case)? {
            Some(dispute) if self.disputed.insert(case) => tracing::warn!(%case, "disputed: {dispute}"),
            Some(_) => {}
            None => _ = self.disputed.remove(&case),
        }
        Ok(())
    }
}
