//! The two threads behind a node: one commits the log's batches, the other keeps the index and the high-water mark.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use parking_lot::MutexGuard;

use super::{Node, node::stopping};
use crate::{
    core::Core,
    refusal::Refusal,
    store::{Checkpoint, Mark},
};

const HIGH_WATER_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Committer<C> {
    node: Arc<Node<C>>,
    is_finishing: Arc<AtomicBool>,
    writer: JoinHandle<Result<()>>,
    keeper: JoinHandle<()>,
}

impl<C: Core> Committer<C> {
    pub fn start(node: Arc<Node<C>>) -> Result<Self> {
        let (checkpoints, due) = mpsc::channel();
        let is_finishing = Arc::new(AtomicBool::new(false));
        let (writing, keeping, finishing) = (node.clone(), node.clone(), is_finishing.clone());
        let writer = thread::Builder::new().name("log".into()).spawn(move || {
            let written = writing.write_batches(&checkpoints, &finishing);
            writing.durable.send_replace(None);
            writing.stop.cancel();
            written
        })?;
        let keeper = thread::Builder::new().name("index".into()).spawn(move || keeping.keep_up(&due))?;
        Ok(Self { node, is_finishing, writer, keeper })
    }

    /// Writes what is left, and brings the index and the high-water mark up to the log.
    pub fn finish(self) -> Result<()> {
        let flushed = self.node.step(|core, _| {
            self.is_finishing.store(true, Ordering::Relaxed);
            core.flush()
        });
        self.node.work.notify_one();
        self.writer.join().map_err(|_| anyhow!("the log's writer panicked"))??;
        self.keeper.join().map_err(|_| anyhow!("the index's writer panicked"))?;
        if let Some(checkpoint) = self.node.step(|core, _| core.base().store.begin_checkpoint(true)) {
            self.node.write_checkpoint(checkpoint);
        }
        Ok(flushed?)
    }
}

impl<C: Core> Node<C> {
    fn write_batches(&self, checkpoints: &Sender<Checkpoint>, is_finishing: &AtomicBool) -> Result<()> {
        let mut core = self.core.lock();
        loop {
            let store = &mut core.base().store;
            let Some((batch, cases)) = store.take_batch() else {
                if is_finishing.load(Ordering::Relaxed) {
                    return Ok(self.disk.set_high_water(store.end())?);
                }
                self.work.wait(&mut core);
                continue;
            };
            let checkpoint = store.begin_checkpoint(false);
            if self.is_crowded.swap(false, Ordering::Relaxed) {
                self.durable.send_modify(|_| {});
            }
            MutexGuard::unlocked(&mut core, || {
                batch.commit(self.disk()).context("cannot write the log")?;
                self.durable.send_replace(Some(batch.end()));
                self.watchers.announce(cases);
                checkpoint
                    .into_iter()
                    .try_for_each(|due| checkpoints.send(due).map_err(|_| anyhow!("the index's writer is gone")))
            })?;
            core.base().store.batch_written(batch);
        }
    }

    fn keep_up(&self, checkpoints: &Receiver<Checkpoint>) {
        loop {
            match checkpoints.recv_timeout(HIGH_WATER_INTERVAL) {
                Ok(checkpoint) => self.write_checkpoint(checkpoint),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if let Err(error) = self.mark_high_water(self.durable_mark()) {
                tracing::warn!(%error, "cannot write the high-water mark");
            }
        }
    }

    fn durable_mark(&self) -> Mark {
        self.durable.borrow().unwrap_or_default()
    }

    fn mark_high_water(&self, at_least: Mark) -> std::io::Result<()> {
        let mut marked = self.marked.lock();
        if *marked < at_least {
            let durable = self.durable_mark().max(at_least);
            self.disk.set_high_water(durable)?;
            *marked = durable;
        }
        Ok(())
    }

    /// Call it before this node's own validation leaves. A node that then loses what it signed knows it at its next
    /// start, and does not take the loss for a torn end.
    pub(super) async fn raise_high_water(self: &Arc<Self>) -> Result<(), Refusal> {
        let (node, durable) = (self.clone(), self.durable_mark());
        Ok(tokio::task::spawn_blocking(move || node.mark_high_water(durable)).await.map_err(|_| stopping())??)
    }

    fn write_checkpoint(&self, checkpoint: Checkpoint) {
        let covered = checkpoint.write().inspect_err(|error| tracing::warn!(%error, "cannot write the index"));
        self.step(|core, _| core.base().store.end_checkpoint(covered.ok()));
    }
}
