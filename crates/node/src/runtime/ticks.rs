//! What a node does unasked: it ticks its core, and looks for a rotated key.

use std::path::Path;

use anyhow::Result;
use caseledger_client::files::read_identity;
use caseledger_ledger::{Core, LogOnce};
use caseledger_shared::{refusal::Reason, timing::TICK};
use tokio::time::MissedTickBehavior;

use super::{Node, is_store_failure};

const IDENTITY_CHECK_TICKS: u32 = 10;

impl<C: Core> Node<C> {
    pub(crate) async fn keep_time(&self, identity_folder: &Path) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut identity_failure = LogOnce::default();
        let mut has_just_failed = false;
        for count in (0..IDENTITY_CHECK_TICKS).cycle() {
            ticks.tick().await;
            if count == 0 {
                let noticed = self.notice_identity(identity_folder).await.map_err(|failure| format!("{failure:#}"));
                match &noticed {
                    Ok(()) => _ = identity_failure.clear(),
                    // Files that do not fit each other only once are half-way through being replaced.
                    Err(failure) if has_just_failed && identity_failure.is_new(failure) => {
                        tracing::error!(
                            "cannot use the identity files, so a rotation would not be taken up: {failure}"
                        );
                    }
                    Err(_) => {}
                }
                has_just_failed = noticed.is_err();
            }
            // Damage and failures of the disk are logged where they are found.
            if let Err(refusal) = self.apply(|core, now| core.tick(now)).await
                && refusal.reason != Reason::Damaged
                && !is_store_failure(&refusal)
            {
                tracing::error!("{refusal}");
            }
        }
    }

    /// Takes up a rotated key.
    pub async fn notice_identity(&self, folder: &Path) -> Result<()> {
        let identity = read_identity(folder)?;
        if self.peek(|core, _| core.ledger().keys.identity().manifest() == identity.manifest()) {
            return Ok(());
        }
        match self.apply(|core, _| core.ledger_mut().adopt(identity)).await {
            // While the node takes no writes, the files wait for the next look.
            Err(refusal) if is_store_failure(&refusal) => Ok(()),
            adopted => Ok(adopted?),
        }
    }
}
