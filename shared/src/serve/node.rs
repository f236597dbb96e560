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
    metrics::Meters,
    page::Sessions,
    process::{Stop, now},
    watch::Watchers,
};
use crate::{
    chain::{Entry, Now},
    core::{Core, LinkId},
    refusal,
    refusal::{Refusal, Result},
    store::{Disk, Mark, Plan},
};

/// Past this, writers wait for the disk, and flow control passes the wait on to their senders.
const PENDING_BYTES_MAX: usize = 4 << 20;

/// Stands for all that the store held at some moment.
#[derive(Clone, Copy, Debug)]
#[must_use = "what was learned from the core must not leave the node before its ticket is settled"]
pub struct Ticket {
    opening: u64,
    end: Mark,
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    /// Counts the times that the log has been opened again. A ticket of an earlier opening is void.
    pub opening: u64,
    pub durable: Mark,
}

pub struct Node<C> {
    pub(super) core: Mutex<C>,
    pub(super) disk: Arc<dyn Disk>,
    /// Wakes the writer.
    pub(super) work: Condvar,
    pub(super) progress: watch::Sender<Progress>,
    /// The same as in `progress`. It changes only under the core's lock.
    pub(super) opening: AtomicU64,
    /// False from a failed write until the disk takes writes again. It changes only under the core's lock.
    pub(super) is_writable: watch::Sender<bool>,
    /// The high-water mark on disk.
    pub(super) marked: Mutex<Mark>,
    pub(super) is_crowded: AtomicBool,
    pub(super) watchers: Watchers,
    /// Rises whenever a token that counted may have stopped counting.
    pub(super) access_epoch: watch::Sender<u64>,
    pub(super) meters: Meters,
    pub(super) sessions: Sessions,
    pub(super) stop: Stop,
    links: AtomicU64,
}

pub(super) fn stopping() -> Refusal {
    refusal!(Stopping, "this node is stopping, and a write may or may not have been made; retry it with the same id")
}

impl<C: Core> Node<C> {
    pub(super) fn new(mut core: C, stop: Stop) -> Self {
        let store = &core.base().store;
        let (disk, progress) =
            (store.disk().clone(), watch::Sender::new(Progress { opening: 0, durable: store.written_end() }));
        let (work, opening, marked, is_crowded, watchers, access_epoch, meters, sessions, links) = Default::default();
        let (core, is_writable) = (Mutex::new(core), watch::Sender::new(true));
        Self {
            core,
            disk,
            work,
            progress,
            opening,
            is_writable,
            marked,
            is_crowded,
            watchers,
            access_epoch,
            meters,
            sessions,
            stop,
            links,
        }
    }

    pub fn new_link_id(&self) -> LinkId {
        self.links.fetch_add(1, Ordering::Relaxed)
    }

    /// Runs `step` on the core, and hands whatever it appended to the writer.
    fn enter<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> (T, Ticket) {
        let mut core = self.core.lock();
        let result = step(&mut core, now());
        let base = core.base();
        let (end, pending_bytes, opening) =
            (base.store.end(), base.store.pending_bytes(), self.opening.load(Ordering::Relaxed));
        if pending_bytes > PENDING_BYTES_MAX {
            self.is_crowded.store(true, Ordering::Relaxed);
        }
        if base.take_access_changed() {
            self.access_epoch.send_modify(|epoch| *epoch += 1);
        }
        drop(core);
        if pending_bytes > 0 {
            self.work.notify_one();
        }
        (result, Ticket { opening, end })
    }

    /// For a step that appends nothing, and whose result stays inside the node.
    pub fn step<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> T {
        self.enter(step).0
    }

    /// For a step that may append. It waits while too much is waiting for the disk.
    pub async fn write<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> Result<(T, Ticket)> {
        self.room().await;
        let (result, ticket) = self.enter(|core, now| { *self.is_writable.borrow() }.then(|| step(core, now)));
        Ok((
            result.ok_or_else(|| {
                refusal!(DiskFailed, "this node cannot write to its disk, and takes no write until it can")
            })?,
            ticket,
        ))
    }

    pub async fn settle(&self, ticket: Ticket) -> Result<()> {
        let mut progress = self.progress.subscribe();
        let reached =
            progress.wait_for(|progress| progress.opening > ticket.opening || progress.durable >= ticket.end).await;
        match reached.map(|progress| progress.opening == ticket.opening) {
            Ok(true) => Ok(()),
            _ if self.stop.is_cancelled() => Err(stopping()),
            _ => Err(refusal!(
                DiskFailed,
                "a write to this node's disk has failed, so the outcome is unknown; retry with the same id"
            )),
        }
    }

    /// Runs a step that appends nothing, and returns its result or its refusal once all that it may rest on is durable.
    pub async fn run<T>(&self, step: impl FnOnce(&mut C, Now) -> Result<T>) -> Result<T> {
        let (result, ticket) = self.enter(step);
        self.settle(ticket).await?;
        result
    }

    /// Like [`Node::run`], for a step that may append.
    pub async fn commit<T>(&self, step: impl FnOnce(&mut C, Now) -> Result<T>) -> Result<T> {
        let (result, ticket) = self.write(step).await?;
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

    pub(super) async fn room(&self) {
        if self.is_crowded.load(Ordering::Relaxed) {
            _ = self.progress.subscribe().wait_for(|_| !self.is_crowded.load(Ordering::Relaxed)).await;
        }
    }

    /// Returns once the core has been replaced by one that knows nothing of the present connections.
    pub fn reopened(&self) -> impl Future<Output = ()> + use<C> {
        let mut progress = self.progress.subscribe();
        let opening = progress.borrow().opening;
        async move { _ = progress.wait_for(|progress| progress.opening != opening).await }
    }

    /// Reads durable entries with no lock held. Damage is reported to the store, which has it mended.
    pub fn read(&self, plan: &Plan) -> Result<Vec<Entry>> {
        plan.read(&*self.disk).inspect_err(|_| {
            self.step(|core, _| {
                _ = (plan.after + 1..=plan.through())
                    .try_for_each(|index| core.base().store.entry(plan.case, index).map(drop))
            });
        })
    }
}
