//! What a node does unasked: it ticks its core, and looks for a rotated key.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use caseledger_client::files::read_identity;
use caseledger_ledger::{Core, LogOnce};
use caseledger_shared::{
    refusal::{Reason, Refusal},
    timing::TICK,
};
use tokio::time::{MissedTickBehavior, sleep};

use super::{Node, Writing, is_store_failure};

const IDENTITY_CHECK_TICKS: u32 = 10;
/// An idle manager on a shared log takes the lease this often, in case it has missed a notification.
const WHOLE_TICK_INTERVAL: Duration = Duration::from_secs(5);

impl<C: Core> Node<C> {
    pub(crate) async fn keep_time(&self, identity_folder: &Path) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut identity_failure, mut last_whole) = (LogOnce::default(), Instant::now());
        for count in (0..IDENTITY_CHECK_TICKS).cycle() {
            ticks.tick().await;
            if count == 0
                && let Some(failure) = identity_failure.if_lasting(self.notice_identity(identity_folder).await)
            {
                tracing::error!("cannot use the identity files, so a rotation would not be taken up: {failure}");
            }
            let may_spare_lease = self.writing() == Writing::NeedsLease && last_whole.elapsed() < WHOLE_TICK_INTERVAL;
            if may_spare_lease && self.peek(|core, now| core.tick_if_idle(now)) {
                continue;
            }
            last_whole = Instant::now();
            // Damage and failures of the disk are logged where they are found.
            if let Err(refusal) = self.tick().await
                && refusal.reason != Reason::Damaged
                && !is_store_failure(&refusal)
            {
                tracing::error!("{refusal}");
            }
        }
    }

    /// Ticks the core, and then works on its long jobs until they are done or the next tick is due.
    async fn tick(&self) -> Result<(), Refusal> {
        let (began, mut is_more) = (Instant::now(), false);
        self.apply(|core, now| core.tick(now).and(core.work(now)).map(|more| is_more = more)).await?;
        while is_more && began.elapsed() < TICK {
            // It sleeps until the timer's next millisecond, in which calls have the lock to themselves.
            sleep(Duration::from_micros(1)).await;
            self.apply(|core, now| core.work(now).map(|more| is_more = more)).await?;
        }
        Ok(())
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
