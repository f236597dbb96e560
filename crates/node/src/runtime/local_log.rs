//! Committing to the node's own disk, and outlasting its failures.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use caseledger_ledger::{Core, Handover, LogOnce, Origin};
use caseledger_store::LogOffset;
use tokio::task::{block_in_place, spawn_blocking};

use super::{Writing, committer::Committer};

/// While commits are this quick, a small one is made in place. Handing it to another thread and back adds about 10% to
/// the benchmark's `latency`.
const QUICK_COMMIT: Duration = Duration::from_millis(1);
const QUICK_BATCH_BYTES: usize = 128 << 10;
/// After a failure, the disk is tried this often, with enough bytes that one more batch will not fail it again.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const PROBE_BYTES: usize = 4 << 20;

impl<C: Core> Committer<C> {
    /// Commits to the node's own disk, until it is finishing and nothing is left.
    pub async fn write_batches(self: &Arc<Self>, origin: &Origin) -> Result<()> {
        let node = &self.node;
        let mut took = Duration::MAX;
        loop {
            let is_finishing = self.is_finishing.load(Ordering::Acquire);
            let Some(taken) = self.take(&mut node.core.lock("commit").ledger_mut().store) else {
                if is_finishing {
                    return Ok(());
                }
                node.work.notified().await;
                continue;
            };
            let (own, start) = (self.clone(), taken.batch.start());
            let is_quick = took < QUICK_COMMIT && taken.batch.bytes().len() <= QUICK_BATCH_BYTES;
            let commit = move || taken.batch.commit(&*own.node.disk).map(|()| own.publish(taken));
            match if is_quick { commit() } else { spawn_blocking(commit).await? } {
                Ok(time) => took = time,
                Err(error) => block_in_place(|| self.outlast_failure(&error, start, origin))?,
            }
        }
    }

    /// Nothing of the failed batch was acknowledged, but memory is ahead of the disk, and an index that it has used
    /// could be used again for another entry. So the core is rebuilt from what is durable, and only reads until the
    /// batch has been cut off and the disk takes writes.
    fn outlast_failure(&self, error: &io::Error, failed_at: LogOffset, origin: &Origin) -> Result<()> {
        tracing::error!(%error, "cannot write the log; writes are refused until the disk takes them again");
        // The log is the only copy, so nothing vouches for it but what it has recorded.
        let origin =
            Origin { handover: Some(Handover { was_serving: false, ..self.refuse_writes() }), ..origin.clone() };
        let durable = self.node.durable();
        let reopen = |writing| {
            self.flusher.hold_still(|| {
                let store = self
                    .node
                    .core
                    .lock("commit")
                    .ledger()
                    .store
                    .reopen(durable)
                    .context("cannot open the log again")?;
                self.replace_core(store, origin.clone(), writing)
            })
        };
        reopen(Writing::Refused)?;
        let disk = &self.node.disk;
        let probe = || {
            disk.cut(failed_at)
                .and_then(|()| disk.write(failed_at, &vec![0; PROBE_BYTES]))
                .and_then(|()| disk.sync(failed_at.segment()))
        };
        // The zeros go again whether or not they fitted.
        let mut failure = LogOnce::default();
        while let Err(error) = probe().and(disk.cut(failed_at)) {
            if failure.is_new(&error.to_string()) {
                tracing::warn!(%error, "the disk still takes no writes");
            }
            ensure!(!self.is_finishing.load(Ordering::Relaxed), "stopped while the disk still took no writes");
            std::thread::sleep(PROBE_INTERVAL);
        }
        tracing::info!("the disk takes writes again");
        reopen(Writing::Freely)
    }
}
