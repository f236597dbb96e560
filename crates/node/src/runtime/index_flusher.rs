//! The thread that keeps the index and the high-water mark up with the log.

use std::{
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use caseledger_ledger::{Checkpoint, Core, LogOnce};
use caseledger_shared::refusal::Refusal;
use caseledger_store::LogOffset;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::{Node, Writing, stopping};

const HIGH_WATER_INTERVAL: Duration = Duration::from_secs(1);
/// What only the index keeps is written at most this often, unless the log brings a checkpoint about.
const CACHED_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct IndexFlusher<C> {
    node: Arc<Node<C>>,
    /// The checkpoint to write next. Holding this lock keeps the index and the mark still.
    due: Arc<Mutex<Option<Checkpoint>>>,
    /// Says whether to go on.
    wake: mpsc::Sender<bool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl<C: Core> IndexFlusher<C> {
    pub fn start(node: Arc<Node<C>>) -> io::Result<Self> {
        let (due, (wake, woken)) = (Arc::<Mutex<Option<Checkpoint>>>::default(), mpsc::channel());
        let (own, own_due) = (node.clone(), due.clone());
        let (mut failure, mut cached_at) = (LogOnce::default(), Instant::now());
        let thread = thread::Builder::new().name("index".into()).spawn(move || {
            while woken.recv_timeout(HIGH_WATER_INTERVAL).unwrap_or_else(|why| why == mpsc::RecvTimeoutError::Timeout) {
                let mut due = own_due.lock();
                if due.is_none() && cached_at.elapsed() >= CACHED_INTERVAL {
                    (*due, cached_at) =
                        own.checkpoint_of_cached().map_or((None, cached_at), |due| (Some(due), Instant::now()));
                }
                match own.keep_up(&mut due).map_err(|error| format!("{error:#}")) {
                    Ok(()) => _ = failure.clear(),
                    Err(error) if failure.is_new(&error) => tracing::warn!("{error}"),
                    Err(_) => {}
                }
            }
        })?;
        Ok(Self { node, due, wake, thread: Mutex::new(Some(thread)) })
    }

    /// The log must be durable as far as the checkpoint reaches.
    pub fn offer(&self, checkpoint: Option<Checkpoint>) {
        if checkpoint.is_some() {
            *self.due.lock() = checkpoint;
            _ = self.wake.send(true);
        }
    }

    /// For opening the store again. A checkpoint of the old one is dropped.
    pub fn hold_still<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut due = self.due.lock();
        *due = None;
        work()
    }

    /// Call it once the whole log is durable.
    pub fn finish(&self) -> Result<()> {
        _ = self.wake.send(false);
        self.thread
            .lock()
            .take()
            .map_or(Ok(()), JoinHandle::join)
            .map_err(|_| anyhow!("the index's writer panicked"))?;
        self.node.keep_up(&mut self.due.lock())?;
        self.node.keep_up(&mut self.node.enter(|core, _| core.ledger_mut().store.begin_checkpoint(true)).result)
    }
}

impl<C: Core> Node<C> {
    fn checkpoint_of_cached(&self) -> Option<Checkpoint> {
        let mut core = self.core.lock("begin a checkpoint");
        let store = &mut core.ledger_mut().store;
        let is_due = store.has_cached() && store.end() == self.durable() && self.writing() != Writing::Refused;
        is_due.then(|| store.begin_checkpoint(true)).flatten()
    }

    fn keep_up(&self, due: &mut Option<Checkpoint>) -> Result<()> {
        let marked = self.mark_high_water(self.durable()).context("cannot write the high-water mark");
        if let Some(checkpoint) = due.take() {
            let covered = marked.as_ref().ok().and_then(|()| checkpoint.write());
            self.core.lock("end a checkpoint").ledger_mut().store.end_checkpoint(covered);
        }
        marked
    }

    fn mark_high_water(&self, at_least: LogOffset) -> io::Result<()> {
        let mut marked = self.marked.lock();
        if *marked < at_least {
            let durable = self.durable();
            if self.lease_requests.is_some() {
                // What is durable is the shared log, and not yet its copy here.
                self.disk.sync(durable.segment())?;
            }
            self.disk.set_high_water(durable)?;
            *marked = durable;
        }
        Ok(())
    }

    /// Call it before this node's own validation leaves. A node that then loses what it signed knows it at its next
    /// start, and does not take the loss for a torn end.
    pub(crate) async fn raise_high_water(self: &Arc<Self>) -> Result<(), Refusal> {
        let (node, durable) = (self.clone(), self.durable());
        let marked = spawn_blocking(move || node.mark_high_water(durable)).await.map_err(|_| stopping())?;
        marked.map_err(|error| {
            tracing::error!(%error, "cannot write the high-water mark");
            self.store_failure()
        })
    }
}
