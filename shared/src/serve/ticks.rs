//! What a node does unasked: it ticks its core, and looks for a rotated key.

use std::{path::Path, time::Duration};

use anyhow::Result;
use tokio::time::MissedTickBehavior;

use super::{Node, identity_files::read_identity};
use crate::{core::Core, refusal::Reason};

const TICK: Duration = Duration::from_millis(50);
const IDENTITY_CHECK_TICKS: u32 = 10;

impl<C: Core> Node<C> {
    pub(super) async fn keep_time(&self, identity_folder: &Path) {
        let (mut ticks, mut failures) = (tokio::time::interval(TICK), 0);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for count in (0..IDENTITY_CHECK_TICKS).cycle() {
            ticks.tick().await;
            if count == 0 {
                // Files that do not fit each other only once are half-way through being replaced.
                let failure = self.notice_identity(identity_folder).await.err();
                failures = if failure.is_some() { failures + 1 } else { 0_u64 };
                if let Some(failure) = failure.filter(|_| failures == 2) {
                    tracing::error!("cannot use the identity files, so a rotation would not be taken up: {failure:#}");
                }
            }
            // Damage has been named where it was found.
            if let Ok((Err(refusal), _)) = self.write(|core, now| core.tick(now)).await
                && refusal.reason != Reason::Damaged
            {
                tracing::error!("{refusal}");
            }
        }
    }

    /// Takes up a rotated key.
    pub async fn notice_identity(&self, folder: &Path) -> Result<()> {
        let identity = read_identity(folder)?;
        if self.step(|core, _| core.base().identity().manifest() == identity.manifest()) {
            return Ok(());
        }
        // While the node takes no writes, the files wait for the next look.
        Ok(self.write(|core, _| core.base().adopt(identity)).await.map_or(Ok(()), |(adopted, _)| adopted)?)
    }
}
