//! Group commit: a batch is whatever the tasks that were ready have appended. There is no timer.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::task::{block_in_place, spawn_blocking, yield_now};

use super::{
    Node,
    keeper::Keeper,
    node::{Progress, Writing},
};
use crate::{
    chain::CaseId,
    core::{Core, Handover, Origin},
    store::{Batch, Checkpoint, Mark, Seal, Store},
};

/// A batch this large is worth a sync of its own, on another thread.
pub(super) const LARGE_BATCH_BYTES: usize = 512 << 10;
/// While commits are this quick, handing a small one to another thread and back would cost a good part of it again.
const QUICK_COMMIT: Duration = Duration::from_millis(1);
const QUICK_BATCH_BYTES: usize = 128 << 10;
const GATHERING_ROUNDS_MAX: usize = 4;
const LONE_BATCHES: u32 = 8;
const LONE_BYTES: usize = 2 << 10;
/// After a failure, the disk is tried this often, with enough bytes that one more batch will not fail it again.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const PROBE_BYTES: usize = 4 << 20;

/// Makes a core from a store, as at the start.
pub(super) type OpenCore<C> = Box<dyn Fn(Store, Origin) -> Result<C> + Send + Sync>;

pub(super) struct Committer<C> {
    pub node: Arc<Node<C>>,
    pub keeper: Keeper<C>,
    pub open_core: OpenCore<C>,
    pub is_finishing: AtomicBool,
}

/// A batch on its way to the disk, and what waits for it.
pub(super) struct Taken {
    pub batch: Batch,
    cases: Vec<CaseId>,
    checkpoint: Option<Checkpoint>,
    began: Instant,
}

impl<C: Core> Committer<C> {
    /// Lets the tasks that are ready add to the batch.
    pub async fn gather(&self) {
        let (node, mut before) = (&self.node, 0);
        for _ in 0..GATHERING_ROUNDS_MAX {
            let pending = node.pending_bytes.load(Ordering::Relaxed);
            if pending == std::mem::replace(&mut before, pending) || pending >= LARGE_BATCH_BYTES {
                return;
            }
            tokio::select! {
                () = yield_now() => {}
                () = async { while node.pending_bytes.load(Ordering::Relaxed) < LARGE_BATCH_BYTES { node.work.notified().await } } => {}
            }
        }
    }

    pub fn take(&self, store: &mut Store) -> Option<Taken> {
        let (batch, cases) = store.take_batch()?;
        if self.node.pending_bytes.swap(0, Ordering::Relaxed) >= LARGE_BATCH_BYTES {
            self.node.progress.send_modify(|_| {});
        }
        Some(Taken { batch, cases, checkpoint: store.begin_checkpoint(false), began: Instant::now() })
    }

    /// Lets out all that rests on the batch, which is durable. Returns how long it took to make it so.
    pub fn publish(&self, Taken { batch, cases, checkpoint, began }: Taken) -> Duration {
        let (node, took) = (&self.node, began.elapsed());
        node.progress.send_modify(|progress| progress.last_batch = Some(batch.seal()));
        node.watchers.announce(cases);
        node.meters.note_commit(took);
        self.keeper.offer(checkpoint);
        node.core.lock().base().store.batch_written(batch);
        took
    }

    /// Commits to the node's own disk, until it is finishing and nothing is left.
    pub async fn write_batches(self: &Arc<Self>, origin: &Origin) -> Result<()> {
        let (node, mut took, mut lone_batches) = (&self.node, Duration::MAX, 0_u32);
        loop {
            // A lone writer has nobody to wait for. Now and then it is checked that it is still alone.
            let before = node.pending_bytes.load(Ordering::Relaxed);
            if lone_batches % LONE_BATCHES == 0 {
                self.gather().await;
            }
            let is_finishing = self.is_finishing.load(Ordering::Acquire);
            let Some(taken) = self.take(&mut node.core.lock().base().store) else {
                if is_finishing {
                    return Ok(());
                }
                node.work.notified().await;
                continue;
            };
            lone_batches = if taken.batch.bytes().len() == before && before <= LONE_BYTES {
                lone_batches.wrapping_add(1)
            } else {
                0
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
    fn outlast_failure(&self, error: &io::Error, failed_at: Mark, origin: &Origin) -> Result<()> {
        tracing::error!(%error, "cannot write the log; writes are refused until the disk takes them again");
        let durable = self.node.durable();
        let reopen = |writing| {
            self.keeper.hold_still(|| {
                let mut core = self.node.core.lock();
                let store = core.base().store.reopen(durable).context("cannot open the log again")?;
                // The log is the only copy, so nothing vouches for it but what it has recorded.
                let handover = Handover { was_serving: false, ..core.handover() };
                *core = (self.open_core)(store, Origin { handover: Some(handover), ..origin.clone() })?;
                self.begin_anew(core.base().store.last_seal(), writing);
                anyhow::Ok(())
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
        while probe().and(disk.cut(failed_at)).is_err() {
            ensure!(!self.is_finishing.load(Ordering::Relaxed), "stopped while the disk still took no writes");
            std::thread::sleep(PROBE_INTERVAL);
        }
        tracing::info!("the disk takes writes again");
        reopen(Writing::Freely)
    }

    /// Voids every ticket. Call it with the core locked.
    pub fn begin_anew(&self, last_batch: Option<Seal>, writing: Writing) {
        let node = &self.node;
        node.writing.send_replace(writing);
        node.pending_bytes.store(0, Ordering::Relaxed);
        node.progress.send_replace(Progress { opening: node.opening() + 1, last_batch });
        node.access_epoch.send_modify(|epoch| *epoch += 1);
    }
}
