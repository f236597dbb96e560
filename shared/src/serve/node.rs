//! A core behind its lock, and the barrier that holds back whatever is not durable yet.

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    task::{Poll, Waker},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{
    commit::LARGE_BATCH_BYTES,
    metrics::Meters,
    page::Sessions,
    process::{Stop, now},
    replay::Upstream,
    turns::Wishes,
    watch::Watchers,
};
use crate::{
    chain::{ActorId, Entry, Now, Time},
    core::{Belief, Core, LinkId},
    refusal,
    refusal::{Refusal, Result},
    store::{Disk, Mark, Plan, Seal},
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
    /// Counts the times that the log has been opened again. A ticket of an earlier opening is void. It changes
    /// only under the core's lock.
    pub opening: u64,
    /// The last batch that is durable.
    pub last_batch: Option<Seal>,
}

impl Progress {
    pub fn durable(&self) -> Mark {
        self.last_batch.map_or(Mark::default(), |batch| batch.end())
    }
}

/// Whether a step may append. It changes only under the core's lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Writing {
    Freely,
    /// It is this node's turn at a shared log, as the log last confirmed at this time.
    InTurn(Instant),
    AfterWaiting,
    /// The disk or the shared log has failed.
    Refused,
}

pub struct Node<C> {
    pub(super) core: Mutex<C>,
    pub(super) actor: ActorId,
    pub(super) disk: Arc<dyn Disk>,
    /// Wakes the committer.
    pub(super) work: Arc<Notify>,
    /// As of the last step.
    pub(super) pending_bytes: AtomicUsize,
    pub(super) progress: watch::Sender<Progress>,
    pub(super) writing: watch::Sender<Writing>,
    /// Only where the log is shared.
    pub(super) wishes: Option<Wishes>,
    /// The high-water mark on disk.
    pub(super) marked: Mutex<Mark>,
    pub(super) watchers: Watchers,
    /// Rises whenever a token that counted may have stopped counting.
    pub(super) access_epoch: watch::Sender<u64>,
    /// The core's, as of the last step. Whoever needs only the time does not wait for the core's lock.
    pub(super) belief: Mutex<Belief>,
    pub(super) meters: Meters,
    pub(super) sessions: Sessions,
    pub(super) stop: Stop,
    /// Only at a replica.
    pub upstream: OnceLock<Weak<dyn Upstream>>,
    links: AtomicU64,
}

pub(super) fn stopping() -> Refusal {
    refusal!(Stopping, "this node is stopping, and a write may or may not have been made; retry it with the same id")
}

impl<C: Core> Node<C> {
    /// A node with a shared log starts in its turn.
    pub(super) fn new(mut core: C, work: Arc<Notify>, is_shared: bool, stop: Stop) -> Self {
        let store = &core.base().store;
        let (disk, progress) =
            (store.disk().clone(), watch::Sender::new(Progress { opening: 0, last_batch: store.last_seal() }));
        let (actor, belief) = (core.base().actor().clone(), Mutex::new(core.base().belief()));
        let (pending_bytes, marked, watchers, access_epoch, meters, sessions, links) = Default::default();
        let writing = watch::Sender::new(if is_shared { Writing::InTurn(Instant::now()) } else { Writing::Freely });
        let (core, wishes) = (Mutex::new(core), is_shared.then(Wishes::default));
        Self {
            core,
            actor,
            disk,
            work,
            pending_bytes,
            progress,
            writing,
            wishes,
            marked,
            watchers,
            access_epoch,
            belief,
            meters,
            sessions,
            stop,
            upstream: OnceLock::new(),
            links,
        }
    }

    pub(super) fn writing(&self) -> Writing {
        *self.writing.borrow()
    }

    pub(super) fn opening(&self) -> u64 {
        self.progress.borrow().opening
    }

    /// The time that the node believes.
    pub fn time(&self) -> Time {
        self.belief.lock().time(now())
    }

    pub fn last_durable_batch(&self) -> Option<Seal> {
        self.progress.borrow().last_batch
    }

    /// Why the store takes no write, or has voided a ticket.
    pub fn store_failure(&self) -> Refusal {
        match self.wishes {
            _ if self.stop.is_cancelled() => stopping(),
            Some(_) => refusal!(
                DatabaseAway,
                "the manager's database is away, so the outcome of a write is unknown; retry with the same id"
            ),
            None => refusal!(
                DiskFailed,
                "this node cannot write to its disk, so the outcome of a write is unknown; retry with the same id"
            ),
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
        let (end, pending_bytes, opening) = (base.store.end(), base.store.pending_bytes(), self.opening());
        self.pending_bytes.store(pending_bytes, Ordering::Relaxed);
        if base.take_access_changed() {
            *self.belief.lock() = base.belief();
            self.access_epoch.send_modify(|epoch| *epoch += 1);
        }
        drop(core);
        if pending_bytes > 0 {
            self.work.notify_one();
        }
        (result, Ticket { opening, end })
    }

    /// For a step whose result stays inside the node. Once the node serves, it must append nothing.
    pub fn step<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> T {
        self.enter(step).0
    }

    /// For a step that may append. It waits while too much is waiting for the disk, and for its turn at a shared log.
    pub async fn write<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> Result<(T, Ticket)> {
        self.room().await;
        let mut step = Some(step);
        loop {
            let (result, ticket) = self.enter(|core, now| match self.writing() {
                Writing::Refused => Err(self.store_failure()),
                Writing::AfterWaiting => Ok(None),
                Writing::Freely | Writing::InTurn(_) => Ok(step.take().map(|step| step(core, now))),
            });
            match result? {
                Some(result) => return Ok((result, ticket)),
                None => self.await_turn().await,
            }
        }
    }

    pub async fn settle(&self, ticket: Ticket) -> Result<()> {
        let mut progress = self.progress.subscribe();
        let is_durable = |progress: &Progress| progress.opening == ticket.opening && progress.durable() >= ticket.end;
        // While the disk is away nothing becomes durable, not even what a core appends as it is opened again.
        let is_lost = |progress: &Progress| progress.opening > ticket.opening || self.writing() == Writing::Refused;
        let reached = progress.wait_for(|progress| is_durable(progress) || is_lost(progress)).await;
        match reached.map(|progress| is_durable(&progress)) {
            Ok(true) => Ok(()),
            _ => Err(self.store_failure()),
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
        let pending_bytes = || self.pending_bytes.load(Ordering::Relaxed);
        if pending_bytes() >= LARGE_BATCH_BYTES {
            // The committer may be next in line on this very thread.
            tokio::task::yield_now().await;
            _ = self
                .progress
                .subscribe()
                .wait_for(|_| pending_bytes() <= PENDING_BYTES_MAX || self.writing() == Writing::Refused)
                .await;
        }
    }

    /// Returns once the core has been replaced by one that knows nothing of the present connections.
    pub fn reopened(&self) -> impl Future<Output = ()> + use<C> {
        let mut progress = self.progress.subscribe();
        let opening = progress.borrow().opening;
        async move { _ = progress.wait_for(|progress| progress.opening != opening).await }
    }

    /// Reads durable entries with no lock held. Damage is reported to the store, which has it mended.
    pub fn read_each(&self, plan: Plan) -> impl Iterator<Item = Result<Entry>> {
        let (case, first) = (plan.case, plan.after + 1);
        let report = move |index| self.step(|core, _| core.base().store.entry(case, index));
        plan.read(&*self.disk).zip(first..).map(move |(entry, index)| entry.inspect_err(|_| _ = report(index)))
    }

    pub fn read(&self, plan: Plan) -> Result<Vec<Entry>> {
        self.read_each(plan).collect()
    }
}
