//! A core behind its lock, and the barrier that holds back whatever is not durable yet.
//!
//! Every step on the core goes through [`Node`], in one of these ways:
//!
//! | Method | The step gets | Its result comes |
//! |---|---|---|
//! | [`Node::read`], [`Node::poll`] | A [`Reader`], which cannot append | Once all that the store held is durable |
//! | [`Node::peek`] | The same | At once. It must not leave the node, if it rests on the store |
//! | [`Node::write`] | The core | As a [`Pending`], which only [`Node::when_durable`] opens |
//! | [`Node::commit`] | The core | Once it is durable |
//!
//! The `committer` makes batches durable: on the node's own disk (`local_log`), or in a database that several managers
//! share (`shared_log`). After a failure it replaces the core with one that is rebuilt from what is durable. That
//! starts a new *epoch*, and voids every result that was waiting. The `index_flusher` and `ticks` work beside it.
//! `readiness` says whether the node should be sent calls.
//!
//! It leaves out who is calling, and what a step decides.

mod committer;
mod core_lock;
mod index_flusher;
mod lease;
mod local_log;
mod readiness;
mod shared_log;
mod ticks;
mod watchers;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use caseledger_client::system::now;
use caseledger_ledger::{Belief, Core, LinkId, Origin, ReadPlan, Reader};
use caseledger_shared::{
    chain::{ActorId, CaseId, Entry, Now, Time},
    refusal,
    refusal::{Reason, Refusal, Result},
};
use caseledger_store::{BatchHeader, Disk, LogOffset};
use parking_lot::Mutex;
use prometheus::{Histogram, HistogramOpts, exponential_buckets};
use tokio::sync::{Notify, watch};

use self::{
    core_lock::CoreLock,
    lease::LeaseRequests,
    readiness::{Readiness, without_claiming_absence},
    watchers::Watchers,
};
use crate::process::Stop;

pub(crate) use committer::{Committer, OpenCore};
pub(crate) use shared_log::Sharing;

pub use shared_log::{SharedLog, copy_log};

/// Past this, writers wait for the disk, and flow control passes the wait on to their senders.
const PENDING_BYTES_MAX: usize = 4 << 20;
/// A batch this large is worth a sync of its own, on another thread.
const LARGE_BATCH_BYTES: usize = 512 << 10;

/// Stands for all that the store held at some moment.
#[derive(Clone, Copy)]
struct Ticket {
    epoch: u64,
    end: LogOffset,
}

/// The result of a write that may not be durable yet.
///
/// ```
/// # use caseledger_ledger::Core;
/// # use caseledger_node::Node;
/// async fn write<C: Core>(node: &Node<C>) -> u8 {
///     let pending = node.write(|_, _| 7).await.unwrap();
///     node.when_durable(pending).await.unwrap()
/// }
/// ```
///
/// ```compile_fail,E0616
/// # use caseledger_ledger::Core;
/// # use caseledger_node::Node;
/// async fn write<C: Core>(node: &Node<C>) -> u8 {
///     node.write(|_, _| 7).await.unwrap().result
/// }
/// ```
#[must_use]
pub struct Pending<T> {
    result: T,
    ticket: Ticket,
}

#[derive(Clone, Copy)]
struct Progress {
    /// Counts the times that the log has been opened again. A ticket of an earlier epoch is void. It changes
    /// only under the core's lock.
    pub epoch: u64,
    /// The last batch that is durable.
    pub last_batch: Option<BatchHeader>,
}

impl Progress {
    pub fn durable(&self) -> LogOffset {
        self.last_batch.map_or(LogOffset::default(), |batch| batch.end())
    }
}

/// Whether a step may append. It changes only under the core's lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writing {
    Freely,
    /// This node holds the writer lease of a shared log, as the log last confirmed at this time.
    WithLease(Instant),
    NeedsLease,
    /// The disk or the shared log has failed.
    Refused,
}

/// A core, and what its threads share.
pub struct Node<C> {
    core: CoreLock<C>,
    pub(crate) actor: ActorId,
    disk: Arc<dyn Disk>,
    /// Wakes the committer.
    work: Arc<Notify>,
    /// As of the last step.
    pending_bytes: AtomicUsize,
    progress: watch::Sender<Progress>,
    pub(crate) writing: watch::Sender<Writing>,
    /// Only where the log is shared.
    lease_requests: Option<LeaseRequests>,
    /// The high-water mark on disk.
    marked: Mutex<LogOffset>,
    pub(crate) watchers: Watchers,
    /// Rises whenever a token that counted may have stopped counting.
    pub(crate) access_epoch: watch::Sender<u64>,
    /// The core's, as of the last step. Whoever needs only the time does not wait for the core's lock.
    pub(crate) belief: Mutex<Belief>,
    pub(crate) commit_times: Histogram,
    pub(crate) stop: Stop,
    readiness: Readiness,
    links: AtomicU64,
}

pub(crate) fn stopping() -> Refusal {
    refusal!(Stopping, "this node is stopping, and a write may or may not have been made; retry it with the same id")
}

impl<C: Core> Node<C> {
    /// A node with a shared log starts with the lease.
    pub(crate) fn new(core: C, work: Arc<Notify>, is_shared: bool, stop: Stop) -> Self {
        let ledger = core.ledger();
        let commit_times = exponential_buckets(0.000_125, 4.0, 8).and_then(|buckets| {
            Histogram::with_opts(
                HistogramOpts::new("sync_seconds", "The time to write and sync one batch.").buckets(buckets),
            )
        });
        Self {
            actor: ledger.keys.actor().clone(),
            disk: ledger.store.disk().clone(),
            work,
            pending_bytes: AtomicUsize::new(0),
            progress: watch::Sender::new(Progress { epoch: 0, last_batch: ledger.store.last_batch() }),
            writing: watch::Sender::new(if is_shared { Writing::WithLease(Instant::now()) } else { Writing::Freely }),
            lease_requests: is_shared.then(LeaseRequests::default),
            marked: Mutex::default(),
            watchers: Watchers::default(),
            access_epoch: watch::Sender::new(0),
            belief: Mutex::new(ledger.belief()),
            commit_times: commit_times.expect("the name and the buckets are valid"),
            stop,
            readiness: Readiness::default(),
            links: AtomicU64::new(0),
            core: CoreLock::new(core),
        }
    }

    pub(crate) fn writing(&self) -> Writing {
        *self.writing.borrow()
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.progress.borrow().epoch
    }

    pub(crate) fn longest_hold(&self) -> Duration {
        self.core.longest_hold()
    }

    /// The time that the node believes.
    pub fn time(&self) -> Time {
        self.belief.lock().time(now())
    }

    pub fn last_durable_batch(&self) -> Option<BatchHeader> {
        self.progress.borrow().last_batch
    }

    /// Why the store takes no write, or has voided a ticket.
    pub fn store_failure(&self) -> Refusal {
        match self.lease_requests {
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

    /// Runs `step` on the core, and hands whatever it appended to the committer.
    fn enter<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> Pending<T> {
        let mut core = self.core.lock(std::any::type_name_of_val(&step));
        let result = step(&mut core, now());
        let ledger = core.ledger_mut();
        let ticket = Ticket { epoch: self.epoch(), end: ledger.store.end() };
        let pending_bytes = ledger.store.pending_bytes();
        self.pending_bytes.store(pending_bytes, Ordering::Relaxed);
        if ledger.keys.take_access_changed() {
            *self.belief.lock() = ledger.belief();
            self.access_epoch.send_modify(|epoch| *epoch += 1);
        }
        drop(core);
        if pending_bytes > 0 {
            self.work.notify_one();
        }
        Pending { result, ticket }
    }

    fn enter_reading<T>(&self, step: impl FnOnce(&mut Reader<'_, C>, Now) -> T) -> Pending<T> {
        self.enter(|core, now| {
            let end = core.ledger().store.end();
            let result = step(&mut Reader::new(core), now);
            debug_assert_eq!(core.ledger().store.end(), end, "a read has appended");
            result
        })
    }

    /// For a step whose result stays inside the node, or does not rest on the store.
    pub fn peek<T>(&self, step: impl FnOnce(&mut Reader<'_, C>, Now) -> T) -> T {
        self.enter_reading(step).result
    }

    /// Returns the step's result, or its refusal, once all that it may rest on is durable.
    pub async fn read<T>(&self, step: impl FnOnce(&mut Reader<'_, C>, Now) -> Result<T>) -> Result<T> {
        let was_catching_up = self.is_catching_up();
        let result = self.when_durable(self.enter_reading(step)).await?;
        if was_catching_up { result.map_err(without_claiming_absence) } else { result }
    }

    /// Like [`Node::read`], for a step that may have nothing yet and will wake `waker` when it has.
    pub async fn poll<T>(&self, mut step: impl FnMut(&mut Reader<'_, C>, Now, &Waker) -> Poll<Result<T>>) -> Result<T> {
        let pending = std::future::poll_fn(|context| {
            let Pending { result, ticket } = self.enter_reading(|core, now| step(core, now, context.waker()));
            result.map(|result| Pending { result, ticket })
        });
        self.when_durable(pending.await).await?
    }

    /// For a step that may append. It waits while too much is waiting for the disk, and for a shared log's lease.
    pub async fn write<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> Result<Pending<T>> {
        self.room().await;
        let mut step = Some(step);
        loop {
            let Pending { result, ticket } = self.enter(|core, now| match self.writing() {
                Writing::Refused => Err(self.store_failure()),
                Writing::NeedsLease => Ok(None),
                Writing::Freely | Writing::WithLease(_) => Ok(step.take().map(|step| step(core, now))),
            });
            match result? {
                Some(result) => return Ok(Pending { result, ticket }),
                None => self.await_lease().await,
            }
        }
    }

    /// Fails if the log has been opened again since, in which case the write may or may not have been made.
    pub async fn when_durable<T>(&self, Pending { result, ticket }: Pending<T>) -> Result<T> {
        let mut progress = self.progress.subscribe();
        let is_durable = |progress: &Progress| progress.epoch == ticket.epoch && progress.durable() >= ticket.end;
        // While the disk is away nothing becomes durable, not even what a core appends as it is opened again.
        let is_lost = |progress: &Progress| progress.epoch > ticket.epoch || self.writing() == Writing::Refused;
        let reached = progress.wait_for(|progress| is_durable(progress) || is_lost(progress)).await;
        if reached.is_ok_and(|progress| is_durable(&progress)) { Ok(result) } else { Err(self.store_failure()) }
    }

    /// Writes, and waits until that is durable.
    pub async fn commit<T>(&self, step: impl FnOnce(&mut C, Now) -> Result<T>) -> Result<T> {
        self.when_durable(self.write(step).await?).await?
    }

    /// Like [`Node::commit`], for a step that has nothing to tell unless it fails. Only a refusal waits for the disk.
    pub async fn apply(&self, step: impl FnOnce(&mut C, Now) -> Result<()>) -> Result<()> {
        let pending = self.write(step).await?;
        if pending.result.is_ok() { Ok(()) } else { self.when_durable(pending).await? }
    }

    /// For a step before the node serves. What it appends is durable before the first call is taken.
    pub(crate) fn prepare<T>(&self, step: impl FnOnce(&mut C, Now) -> T) -> T {
        self.enter(step).result
    }

    /// Where the durable part of the log ends.
    fn durable(&self) -> LogOffset {
        self.progress.borrow().durable()
    }

    /// Waits while too much is waiting for the disk.
    pub(crate) async fn room(&self) {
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

    /// Loads those of these cases that are not in memory, with no lock held, so that the next step finds them there.
    pub async fn warm(&self, cases: impl Iterator<Item = CaseId>) {
        let Some(mut cold) = self.peek(|core, _| core.ledger().store.cold_cases(cases)) else { return };
        loop {
            let is_more = cold.read_some();
            self.peek(|core, _| core.take_in(&mut cold));
            if !is_more {
                return;
            }
            tokio::task::yield_now().await;
        }
    }

    /// Returns once the core has been replaced by one that knows nothing of the present connections.
    pub fn reopened(&self) -> impl Future<Output = ()> + use<C> {
        let mut progress = self.progress.subscribe();
        let epoch = progress.borrow().epoch;
        async move { _ = progress.wait_for(|progress| progress.epoch != epoch).await }
    }

    /// Reads durable entries with no lock held. Damage is reported to the store, which has it repaired.
    pub fn read_each(&self, plan: ReadPlan) -> impl Iterator<Item = Result<Entry>> {
        let (case, first) = (plan.case, plan.after + 1);
        let report = move |index| self.peek(|core, _| core.report_damage(case, index));
        plan.read(&*self.disk).zip(first..).map(move |(entry, index)| entry.inspect_err(|_| report(index)))
    }

    pub fn read_entries(&self, plan: ReadPlan) -> Result<Vec<Entry>> {
        self.read_each(plan).collect()
    }
}

/// Whether a write failed because the store takes none. The committer has logged why.
pub(crate) fn is_store_failure(refusal: &Refusal) -> bool {
    matches!(refusal.reason, Reason::DiskFailed | Reason::DatabaseAway | Reason::Stopping)
}

/// Makes the node's batches durable. However that ends, the node stops, and nothing is left waiting.
pub(crate) async fn keep_committing<C: Core>(
    committer: Arc<Committer<C>>,
    sharing: Option<Sharing>,
    origin: Origin,
) -> anyhow::Result<()> {
    let ended = match sharing.zip(committer.node.lease_requests.as_ref()) {
        Some((sharing, lease_requests)) => committer.write_shared_log(sharing, lease_requests).await,
        None => committer.write_batches(&origin).await,
    };
    committer.node.stop.cancel();
    committer.refuse_writes();
    ended
}
