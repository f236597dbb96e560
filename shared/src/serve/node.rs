//! A core behind its lock, and the barrier that holds back whatever is not durable yet.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Poll, Waker},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::{
    process::{Stop, now},
    watch::Watchers,
};
use crate::{
    chain::Now,
    core::{Core, LinkId},
    refusal,
    refusal::{Refusal, Result},
    store::{Disk, Mark},
};

/// Past this, writers wait for the disk, and flow control passes the wait on to their senders.
const PENDING_BYTES_MAX: usize = 4 << 20;

/// Stands for all that the store held at some moment.
#[derive(Clone, Copy, Debug)]
#[must_use = "what was learned from the core must not leave the node before its ticket is settled"]
pub struct Ticket(Mark);

pub struct Node<C> {
    pub(super) core: Mutex<C>,
    pub(super) disk: Arc<dyn Disk>,
    /// Wakes the writer.
    pub(super) work: Condvar,
    /// How far the log is durable; nothing once the writer has stopped.
    pub(super) durable: watch::Sender<Option<Mark>>,
    /// The high-water mark on disk.
    pub(super) marked: Mutex<Mark>,
    pub(super) is_crowded: AtomicBool,
    pub(super) watchers: Watchers,
    pub(super) key_epoch: watch::Sender<u64>,
    pub(super) stop: Stop,
    links: AtomicU64,
}

pub(super) fn stopping() -> Refusal {
    refusal!(Stopping, "this node is stopping, and a write may or may not have been made; retry it with the same id")
}

impl<C: Core> Node<C> {
    pub(super) fn new(mut core: C, stop: Stop) -> Self {
        let base = core.base();
        let (disk, key_epoch) = (base.store.disk().clone(), watch::Sender::new(base.key_epoch()));
        let durable = Mark(base.store.end().0 - base.store.pending_bytes() as u64);
        let (work, marked, is_crowded, watchers, links) = Default::default();
        let (core, durable) = (Mutex::new(core), watch::Sender::new(Some(durable)));
        Self { core, disk, work, durable, marked, is_crowded, watchers, key_epoch, stop, links }
    }

    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    pub fn new_link_id(&self) -> LinkId {
        self.links.fetch_add(1, Ordering::Relaxed)
    }

    /// Runs `step` on the core, and hands whatever it appended to the writer.
    pub fn enter<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> (T, Ticket) {
        let mut core = self.core.lock();
        let result = step(&mut core, now());
        let base = core.base();
        let (end, pending_bytes, key_epoch) = (base.store.end(), base.store.pending_bytes(), base.key_epoch());
        if pending_bytes > PENDING_BYTES_MAX {
            self.is_crowded.store(true, Ordering::Relaxed);
        }
        if *self.key_epoch.borrow() != key_epoch {
            self.key_epoch.send_replace(key_epoch);
        }
        drop(core);
        if pending_bytes > 0 {
            self.work.notify_one();
        }
        (result, Ticket(end))
    }

    /// For a step whose result stays inside the node.
    pub fn step<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> T {
        self.enter(step).0
    }

    pub async fn settle(&self, Ticket(mark): Ticket) -> Result<()> {
        let mut durable = self.durable.subscribe();
        let reached = durable.wait_for(|durable| durable.is_none_or(|durable| durable >= mark)).await;
        reached.ok().and_then(|durable| *durable).map(drop).ok_or_else(stopping)
    }

    /// Runs `step`, and returns its result or its refusal once all that it may rest on is durable.
    pub async fn run<T>(&self, step: impl FnOnce(&mut C, Now) -> Result<T>) -> Result<T> {
        let (result, ticket) = self.enter(step);
        self.settle(ticket).await?;
        result
    }

    /// Like [`Node::run`], for a step that may have nothing yet and will wake `waker` when it has.
    pub async fn poll<T>(&self, mut step: impl FnMut(&mut C, Now, &Waker) -> Poll<Result<T>>) -> Result<T> {
        let (result, ticket) = std::future::poll_fn(|context| {
            let (poll, ticket) = self.enter(|core, now| step(core, now, context.waker()));
            poll.map(|result| (result, ticket))
        })
        .await;
        self.settle(ticket).await?;
        result
    }

    /// Waits while too much is waiting for the disk. Call it before a step that appends.
    pub async fn room(&self) {
        if self.is_crowded.load(Ordering::Relaxed) {
            let has_room = |durable: &Option<Mark>| durable.is_none() || !self.is_crowded.load(Ordering::Relaxed);
            _ = self.durable.subscribe().wait_for(has_room).await;
        }
    }
}
