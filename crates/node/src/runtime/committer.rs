//! Group commit: a batch is whatever has been appended since the last one was taken. There is no timer.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use caseledger_ledger::{CaseStore, Checkpoint, Core, Handover, Origin};
use caseledger_shared::chain::CaseId;
use caseledger_store::{Batch, BatchHeader};

use super::{LARGE_BATCH_BYTES, Node, Progress, Writing, index_flusher::IndexFlusher};

/// Makes a core from a store, as at the start.
pub(crate) type OpenCore<C> = Box<dyn Fn(CaseStore, Origin) -> Result<C> + Send + Sync>;

pub(crate) struct Committer<C> {
    pub(super) node: Arc<Node<C>>,
    pub(super) flusher: IndexFlusher<C>,
    open_core: OpenCore<C>,
    pub(super) is_finishing: AtomicBool,
}

/// A batch on its way to the disk, and what waits for it.
pub(super) struct Taken {
    pub batch: Batch,
    cases: Vec<CaseId>,
    checkpoint: Option<Checkpoint>,
    began: Instant,
}

impl<C: Core> Committer<C> {
    pub fn new(node: Arc<Node<C>>, open_core: OpenCore<C>) -> io::Result<Self> {
        Ok(Self { flusher: IndexFlusher::start(node.clone())?, node, open_core, is_finishing: false.into() })
    }

    /// Has the committer return once nothing is left to write.
    pub fn begin_to_finish(&self) {
        self.is_finishing.store(true, Ordering::Release);
        self.node.work.notify_one();
    }

    /// Brings the index up to the log. Call it once the committer has returned.
    pub fn finish(&self) -> Result<()> {
        self.flusher.finish()
    }

    pub(super) fn take(&self, store: &mut CaseStore) -> Option<Taken> {
        let (batch, cases) = store.take_batch()?;
        if self.node.pending_bytes.swap(0, Ordering::Relaxed) >= LARGE_BATCH_BYTES {
            self.node.progress.send_modify(|_| {});
        }
        Some(Taken { batch, cases, checkpoint: store.begin_checkpoint(false), began: Instant::now() })
    }

    /// Lets out all that rests on the batch, which is durable. Returns how long it took to make it so.
    pub(super) fn publish(&self, Taken { batch, cases, checkpoint, began }: Taken) -> Duration {
        let (node, took) = (&self.node, began.elapsed());
        node.progress.send_modify(|progress| progress.last_batch = Some(batch.header()));

        node.commit_times.observe(took.as_secs_f64());
        self.flusher.offer(checkpoint);
        let mut core = node.core.lock("commit");
        core.ledger_mut().store.batch_written(batch);
        node.watchers.announce(&mut core.ledger_mut().store, &cases);
        took
    }

    /// Voids every result that is waiting, and takes no more writes. Returns what the next core must be told.
    pub(super) fn refuse_writes(&self) -> Handover {
        let core = self.node.core.lock("commit");
        self.begin_epoch(self.node.last_durable_batch(), Writing::Refused);
        core.handover()
    }

    /// Puts a core that is made from `store` in the place of the one whose log has failed.
    pub(super) fn replace_core(&self, store: CaseStore, origin: Origin, writing: Writing) -> Result<()> {
        let replacement = (self.open_core)(store, origin)?;
        let mut core = self.node.core.lock("commit");
        *core = replacement;
        self.begin_epoch(core.ledger().store.last_batch(), writing);
        Ok(())
    }

    /// Call it with the core locked.
    fn begin_epoch(&self, last_batch: Option<BatchHeader>, writing: Writing) {
        let node = &self.node;
        node.writing.send_replace(writing);
        node.pending_bytes.store(0, Ordering::Relaxed);
        node.progress.send_replace(Progress { epoch: node.epoch() + 1, last_batch });
        node.access_epoch.send_modify(|epoch| *epoch += 1);
    }
}
