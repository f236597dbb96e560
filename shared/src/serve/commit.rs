//! The two threads behind a node: one commits the log's batches, the other keeps the index and the high-water mark.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use parking_lot::{Mutex, MutexGuard};

use super::{
    Node,
    node::{Progress, stopping},
};
use crate::{
    core::Core,
    refusal::Refusal,
    store::{Checkpoint, Mark, Store},
};

const HIGH_WATER_INTERVAL: Duration = Duration::from_secs(1);
/// After a failure, the disk is tried this often, with enough bytes that one more batch will not fail it again.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const PROBE_BYTES: usize = 4 << 20;

/// Makes a core from a store, as at the start.
pub(super) type OpenCore<C> = Box<dyn Fn(Store) -> Result<C> + Send + Sync>;

struct Shared<C> {
    node: Arc<Node<C>>,
    open_core: OpenCore<C>,
    /// The checkpoint to write next. Holding this lock keeps the index still.
    checkpoint: Mutex<Option<Checkpoint>>,
    is_finishing: AtomicBool,
}

pub(super) struct Committer<C> {
    shared: Arc<Shared<C>>,
    writer: JoinHandle<Result<JoinHandle<()>>>,
}

impl<C: Core> Committer<C> {
    pub fn start(node: Arc<Node<C>>, open_core: OpenCore<C>) -> Result<Self> {
        let shared =
            Arc::new(Shared { node, open_core, checkpoint: Mutex::new(None), is_finishing: AtomicBool::new(false) });
        let (writing, keeping) = (shared.clone(), shared.clone());
        let keeper = thread::Builder::new().name("index".into()).spawn(move || keeping.keep_up())?;
        let writer = thread::Builder::new().name("log".into()).spawn(move || {
            let written = writing.write_batches(keeper.thread());
            writing.node.stop.cancel();
            writing.node.progress.send_modify(|progress| progress.opening = u64::MAX);
            written.map(|()| keeper)
        })?;
        Ok(Self { shared, writer })
    }

    /// Writes what is left, and brings the index and the high-water mark up to the log.
    pub fn finish(self) -> Result<()> {
        let (shared, node) = (&self.shared, &self.shared.node);
        let flushed = node.step(|core, _| {
            shared.is_finishing.store(true, Ordering::Relaxed);
            core.flush()
        });
        node.work.notify_one();
        let keeper = self.writer.join().map_err(|_| anyhow!("the log's writer panicked"))??;
        keeper.thread().unpark();
        keeper.join().map_err(|_| anyhow!("the index's writer panicked"))?;
        shared.write_checkpoint();
        *shared.checkpoint.lock() = node.step(|core, _| core.base().store.begin_checkpoint(true));
        shared.write_checkpoint();
        node.mark_high_water(node.durable()).context("cannot write the high-water mark")?;
        Ok(flushed?)
    }
}

impl<C: Core> Shared<C> {
    fn write_batches(&self, keeper: &thread::Thread) -> Result<()> {
        let (node, mut core) = (&self.node, self.node.core.lock());
        loop {
            let store = &mut core.base().store;
            let Some((batch, cases)) = store.take_batch() else {
                if self.is_finishing.load(Ordering::Relaxed) {
                    return Ok(());
                }
                node.work.wait(&mut core);
                continue;
            };
            let checkpoint = store.begin_checkpoint(false);
            if node.is_crowded.swap(false, Ordering::Relaxed) {
                node.progress.send_modify(|_| {});
            }
            let committed = MutexGuard::unlocked(&mut core, || {
                let began = Instant::now();
                batch.commit(&*node.disk)?;
                node.progress.send_modify(|progress| progress.durable = batch.end());
                node.watchers.announce(cases);
                node.meters.note_commit(began.elapsed());
                if checkpoint.is_some() {
                    *self.checkpoint.lock() = checkpoint;
                    keeper.unpark();
                }
                io::Result::Ok(())
            });
            match committed {
                Ok(()) => core.base().store.batch_written(batch),
                Err(error) => MutexGuard::unlocked(&mut core, || self.outlast_failure(&error, batch.start()))?,
            }
        }
    }

    /// Nothing of the failed batch was acknowledged, but memory is ahead of the disk, and an index that it has used
    /// could be used again for another entry. So the core is rebuilt from what is durable, and only reads until the
    /// batch has been cut off and the disk takes writes.
    fn outlast_failure(&self, error: &io::Error, failed_at: Mark) -> Result<()> {
        tracing::error!(%error, "cannot write the log; writes are refused until the disk takes them again");
        self.reopen(false)?;
        let disk = &self.node.disk;
        let probe = || {
            disk.cut(failed_at)
                .and_then(|()| disk.write(failed_at, &vec![0; PROBE_BYTES]))
                .and_then(|()| disk.sync(failed_at.segment()))
        };
        // The zeros go again whether or not they fitted.
        while probe().and(disk.cut(failed_at)).is_err() {
            if self.is_finishing.load(Ordering::Relaxed) {
                return Err(anyhow!("stopped while the disk still took no writes"));
            }
            thread::sleep(PROBE_INTERVAL);
        }
        tracing::info!("the disk takes writes again");
        self.reopen(true)
    }

    fn reopen(&self, is_writable: bool) -> Result<()> {
        let (node, mut checkpoint) = (&self.node, self.checkpoint.lock());
        *checkpoint = None;
        let mut core = node.core.lock();
        let store = core.base().store.reopen(node.durable()).context("cannot open the log again")?;
        let progress =
            Progress { opening: node.opening.fetch_add(1, Ordering::Relaxed) + 1, durable: store.written_end() };
        *core = (self.open_core)(store)?;
        node.is_writable.send_replace(is_writable);
        node.is_crowded.store(false, Ordering::Relaxed);
        node.progress.send_replace(progress);
        node.access_epoch.send_modify(|epoch| *epoch += 1);
        Ok(())
    }

    fn keep_up(&self) {
        let mut has_warned = false;
        while !self.is_finishing.load(Ordering::Relaxed) {
            thread::park_timeout(HIGH_WATER_INTERVAL);
            self.write_checkpoint();
            match self.node.mark_high_water(self.node.durable()) {
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!(%error, "cannot write the high-water mark")
                }
                marked => has_warned = marked.is_err(),
            }
        }
    }

    fn write_checkpoint(&self) {
        let mut due = self.checkpoint.lock();
        if let Some(checkpoint) = due.take() {
            let covered = checkpoint.write().inspect_err(|error| tracing::warn!(%error, "cannot write the index"));
            self.node.step(|core, _| core.base().store.end_checkpoint(covered.ok()));
        }
    }
}

impl<C: Core> Node<C> {
    fn durable(&self) -> Mark {
        self.progress.borrow().durable
    }

    fn mark_high_water(&self, at_least: Mark) -> io::Result<()> {
        let mut marked = self.marked.lock();
        if *marked < at_least {
            let durable = self.durable();
            self.disk.set_high_water(durable)?;
            *marked = durable;
        }
        Ok(())
    }

    /// Call it before this node's own validation leaves. A node that then loses what it signed knows it at its next
    /// start, and does not take the loss for a torn end.
    pub(super) async fn raise_high_water(self: &Arc<Self>) -> Result<(), Refusal> {
        let (node, durable) = (self.clone(), self.durable());
        Ok(tokio::task::spawn_blocking(move || node.mark_high_water(durable)).await.map_err(|_| stopping())??)
    }
}
