//! The thread that keeps the index and the high-water mark up with the log.

use std::{
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;

use super::{Node, node::stopping};
use crate::{
    core::Core,
    refusal::Refusal,
    store::{Checkpoint, Mark},
};

const HIGH_WATER_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Keeper<C> {
    node: Arc<Node<C>>,
    /// The checkpoint to write next. Holding this lock keeps the index and the mark still.
    due: Arc<Mutex<Option<Checkpoint>>>,
    /// Says whether to go on.
    wake: mpsc::Sender<bool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl<C: Core> Keeper<C> {
    pub fn start(node: Arc<Node<C>>) -> io::Result<Self> {
        let (due, (wake, woken)) = (Arc::<Mutex<Option<Checkpoint>>>::default(), mpsc::channel());
        let (own, own_due, mut has_warned) = (node.clone(), due.clone(), false);
        let thread = thread::Builder::new().name("index".into()).spawn(move || {
            while woken.recv_timeout(HIGH_WATER_INTERVAL).unwrap_or_else(|why| why == mpsc::RecvTimeoutError::Timeout) {
                match own.keep_up(&mut own_due.lock()) {
                    Err(error) if !std::mem::replace(&mut has_warned, true) => tracing::warn!("{error:#}"),
                    kept => has_warned = kept.is_err(),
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
        self.node.keep_up(&mut self.node.step(|core, _| core.base().store.begin_checkpoint(true)))
    }
}

impl<C: Core> Node<C> {
    pub(super) fn durable(&self) -> Mark {
        self.progress.borrow().durable()
    }

    fn keep_up(&self, due: &mut Option<Checkpoint>) -> Result<()> {
        let marked = self.mark_high_water(self.durable()).context("cannot write the high-water mark");
        if let Some(checkpoint) = due.take() {
            let covered = marked.as_ref().ok().and_then(|()| checkpoint.write());
            self.step(|core, _| core.base().store.end_checkpoint(covered));
        }
        marked
    }

    fn mark_high_water(&self, at_least: Mark) -> io::Result<()> {
        let mut marked = self.marked.lock();
        if *marked < at_least {
            let durable = self.durable();
            if self.wishes.is_some() {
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
    pub(super) async fn raise_high_water(self: &Arc<Self>) -> Result<(), Refusal> {
        let (node, durable) = (self.clone(), self.durable());
        Ok(tokio::task::spawn_blocking(move || node.mark_high_water(durable)).await.map_err(|_| stopping())??)
    }
}
