//! What a replica does as its manager's witness: it keeps the manager's head tokens, and compares clocks with it.
//!
//! A head token lets a manager find out after a start whether its log has gone back in time. So a replica must never
//! hold an entry without a token that covers it: such a token goes into the log, in the same batch as the entry. One
//! that comes on an idle link goes into a file that is written over, so that an idle log does not grow.

use std::collections::BTreeSet;

use caseledger_ledger::{CaseStore, clocks_agree, disk_failure, schema::Key};
use caseledger_shared::{
    chain::{CaseId, Now, Time},
    messages::HeadToken,
    refusal::Result,
};

#[derive(Default)]
pub(super) struct HeadTokens {
    /// None until one has come since the start.
    newest: Option<HeadToken>,
    is_in_log: bool,
    is_saved: bool,
}

impl HeadTokens {
    pub fn receive(&mut self, token: HeadToken) {
        *self = Self { newest: Some(token), is_in_log: false, is_saved: false };
    }

    /// Call it before storing or passing on anything that the manager has sent.
    pub fn log(&mut self, store: &mut CaseStore) {
        if !self.is_in_log
            && let Some(token) = &self.newest
        {
            store.put(Key::HeadToken, &const_hex::encode(&token.0));
            (self.is_in_log, self.is_saved) = (true, true);
        }
    }

    /// Keeps a token that no entry has followed.
    pub fn save(&mut self, store: &CaseStore) {
        if !std::mem::replace(&mut self.is_saved, true)
            && let Some(token) = &self.newest
            && let Err(error) = store.disk().set_head_token(&token.0)
        {
            tracing::warn!(%error, "cannot save the manager's head token");
        }
    }

    /// What to show on a new link.
    pub fn to_show(&self, store: &CaseStore) -> Result<Vec<HeadToken>> {
        if let Some(token) = &self.newest {
            return Ok(vec![token.clone()]);
        }
        let logged = store.get::<String>(Key::HeadToken)?.and_then(|digits| const_hex::decode(digits).ok());
        let saved = [logged.unwrap_or_default(), store.disk().head_token().map_err(disk_failure)?];
        Ok(saved.into_iter().filter(|token| !token.is_empty()).map(HeadToken).collect())
    }
}

#[derive(Default)]
pub(super) struct Clocks {
    /// Set while this replica's clock and the manager's differ.
    pub warning: Option<String>,
    /// The cases that this replica does not sign, since their last entry is dated ahead of its clock.
    pub unsigned: BTreeSet<CaseId>,
}

impl Clocks {
    pub fn compare(&mut self, managers: Time, now: Now) {
        if clocks_agree(managers, now.wall) {
            self.warning = None;
            return;
        }
        let warning = format!("the clocks differ: it is {} here, and {managers} at the manager", now.wall);
        if self.warning.is_none() {
            tracing::error!("{warning}");
        }
        self.warning = Some(warning);
    }
}
