//! A log that several managers share. Each keeps a copy, follows it, and writes while it holds the *writer lease*.
//!
//! The lease only spares work. What keeps the log one chain is that an append names the batch that it follows, and
//! fails if that is not the last. A manager whose append fails rebuilds its core, as it does after a failed disk.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use caseledger_client::dial::redial_waits;
use caseledger_ledger::{CaseStore, Core, LogOnce, Origin, schema::Key};
use caseledger_store::{Batch, BatchHeader, LogOffset, StorageHandles, write_private};
use tokio::{
    sync::Notify,
    task::block_in_place,
    time::{sleep, timeout},
};

use super::{Writing, committer::Committer, lease::LeaseRequests};

/// How long a busy manager keeps its lease while another waits.
const LEASE_TERM: Duration = Duration::from_millis(10);
/// How long a lease outlasts the last write, which gives the writers that waited for it time to run.
const LINGER: Duration = Duration::from_millis(1);
/// A manager that has been without the log for longer may have missed what others wrote, so its copy proves nothing.
const COPY_CURRENT_FOR: Duration = Duration::from_secs(30);

#[tonic::async_trait]
pub trait SharedLog: Send {
    /// Connects afresh, and says where the log is. `moved` is notified when another manager has
    /// appended. Only with `may_create` is a log made where there is none.
    async fn connect(&mut self, moved: Arc<Notify>, may_create: bool) -> Result<Origin>;

    /// The next batches, and whether there are more. None if the log does not hold `last`.
    async fn after(&mut self, last: Option<BatchHeader>) -> Result<Option<(Vec<Batch>, bool)>>;

    /// Waits until no other manager has the lease.
    async fn acquire_lease(&mut self) -> Result<()>;

    async fn release_lease(&mut self) -> Result<()>;

    /// Returns once the batch is durable, with whether another manager is waiting. Fails unless `last` is the last.
    async fn append(&mut self, last: Option<BatchHeader>, batch: &Batch) -> Result<bool>;

    /// Lets go of the connection, and of the lease with it.
    fn disconnect(&mut self);

    /// Whether one of these calls has failed only because the log cannot be reached for now.
    fn is_away(&self, error: &anyhow::Error) -> bool;
}

/// Brings a copy up to the log's end. Returns false if the log does not hold all of the copy.
pub async fn copy_log(log: &mut dyn SharedLog, store: &mut CaseStore) -> Result<bool> {
    let mut reported = store.end().segment();
    while let Some((batches, is_more)) = log.after(store.last_batch()).await? {
        block_in_place(|| {
            batches.iter().try_for_each(|batch| store.absorb(batch).map(drop))?;
            store.take_moved();
            anyhow::Ok(store.checkpoint()?)
        })?;
        if std::mem::replace(&mut reported, store.end().segment()) != reported {
            tracing::info!("copying the log from the database: now at {}", store.end());
        }
        if !is_more {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A shared log, and the node's copy of it.
pub(crate) struct Sharing {
    pub log: Box<dyn SharedLog>,
    pub storage: StorageHandles,
}

impl Sharing {
    /// Like [`Sharing::join`], but it waits for a log that is away.
    pub async fn join_when_up(&mut self, moved: Arc<Notify>) -> Result<(CaseStore, Origin)> {
        let (mut failure, mut waits) = (LogOnce::default(), redial_waits());
        loop {
            match self.join(moved.clone()).await {
                Err(error) if self.log.is_away(&error) => {
                    if failure.is_new(&format!("{error:#}")) {
                        tracing::warn!("waiting for the database: {error:#}");
                    }
                    self.log.disconnect();
                    sleep(waits.next().unwrap_or_default()).await;
                }
                joined => return joined,
            }
        }
    }

    /// Returns an up-to-date store and its origin, with the lease.
    pub async fn join(&mut self, moved: Arc<Notify>) -> Result<(CaseStore, Origin)> {
        let (log, mut store) = (&mut *self.log, block_in_place(|| CaseStore::open_in(&self.storage))?);
        let (origin, marker) = (log.connect(moved, store.last_batch().is_none()).await?, self.storage.loss_marker());
        let (is_damaged, has_lost) =
            (!store.take_findings().damage.is_empty(), log.after(store.last_batch()).await?.is_none());
        if has_lost {
            ensure!(log.after(None).await?.is_some_and(|(batches, _)| !batches.is_empty()), "the database is empty");
            write_private(&marker, b"")?;
        }
        if has_lost || is_damaged {
            let (kept_in, why) =
                (self.storage.set_aside()?, if has_lost { "holds what the database has lost" } else { "is damaged" });
            tracing::warn!(kept_in = %kept_in.display(), "this manager's copy of the log {why}, and is made anew");
            store = CaseStore::open_in(&self.storage)?;
        }
        copy_log(log, &mut store).await?;
        log.acquire_lease().await?;
        ensure!(copy_log(log, &mut store).await?, "the database has been replaced");
        // A database can be put back under its own name. With that name gone, whoever opens it starts a recovery.
        if marker.try_exists()? {
            let last = store.last_batch();
            store.put(Key::Home, &"");
            let (batch, _) = store.take_batch().context("there is nothing to append")?;
            log.append(last, &batch).await?;
            batch.commit(&**store.disk())?;
            store.batch_written(batch);
            std::fs::remove_file(marker)?;
        }
        Ok((store, origin))
    }
}

impl<C: Core> Committer<C> {
    /// Follows and writes the shared log, until the node is finishing and nothing is left. It starts with the lease.
    pub(super) async fn write_shared_log(&self, mut sharing: Sharing, lease_requests: &LeaseRequests) -> Result<()> {
        while let Err(error) = self.follow_and_write(&mut *sharing.log, lease_requests).await {
            tracing::error!(
                "cannot use the database, or the copy of it here, and calls are refused until that is over: {error:#}"
            );
            let failed = Instant::now();
            let mut handover = self.refuse_writes();
            // The store that failed must leave the index and the mark alone from here on.
            block_in_place(|| self.flusher.hold_still(|| *self.node.marked.lock() = LogOffset(u64::MAX)));
            let mut failure = LogOnce::default();
            let mut waits = redial_waits();
            let (store, origin) = loop {
                sharing.log.disconnect();
                ensure!(!self.is_finishing.load(Ordering::Acquire), "stopped while the database was away");
                match sharing.join(self.node.work.clone()).await.map_err(|error| format!("{error:#}")) {
                    Ok(joined) => break joined,
                    Err(error) if failure.is_new(&error) => tracing::warn!("{error}"),
                    Err(_) => {}
                }
                sleep(waits.next().unwrap_or_default()).await;
            };
            handover.was_serving &= failed.elapsed() < COPY_CURRENT_FOR;
            let origin = Origin { handover: Some(handover), ..origin };
            block_in_place(|| self.replace_core(store, origin, Writing::WithLease(Instant::now())))?;
            *self.node.marked.lock() = LogOffset::default();
            tracing::info!("the database is back");
        }
        Ok(())
    }

    async fn follow_and_write(&self, log: &mut dyn SharedLog, lease_requests: &LeaseRequests) -> Result<()> {
        loop {
            self.write_with_lease(log, lease_requests).await?;
            log.release_lease().await?;
            while !lease_requests.is_lease_wanted.swap(false, Ordering::AcqRel) {
                if self.is_finishing.load(Ordering::Acquire) {
                    return Ok(());
                }
                // The core's ticks ask for a lease, and so are the poll that backs the notifications up.
                self.follow(log, lease_requests).await?;
                if !lease_requests.is_lease_wanted.load(Ordering::Acquire) {
                    self.node.work.notified().await;
                }
            }
            log.acquire_lease().await?;
            self.follow(log, lease_requests).await?;
            let _core = self.node.core.lock("commit");
            self.node.writing.send_replace(Writing::WithLease(Instant::now()));
        }
    }

    async fn follow(&self, log: &mut dyn SharedLog, lease_requests: &LeaseRequests) -> Result<()> {
        let (node, asked) = (&self.node, lease_requests.asked.load(Ordering::Acquire));
        loop {
            let last = node.core.lock("commit").ledger_mut().store.last_batch();
            let (batches, is_more) = log.after(last).await?.context("it has lost what this manager has seen")?;
            for batch in batches {
                let absorb = |core: &mut C, _| {
                    let absorbed = core.ledger_mut().store.absorb(&batch)?;
                    node.progress.send_modify(|progress| progress.last_batch = Some(batch.header()));
                    core.absorb(&absorbed)?;
                    let cases: Vec<_> = absorbed.cases.iter().map(|(case, _)| *case).collect();
                    node.watchers.announce(&mut core.ledger_mut().store, &cases);
                    anyhow::Ok(core.ledger_mut().store.begin_checkpoint(false))
                };
                self.flusher.offer(node.enter(absorb).result?);
            }
            if !is_more {
                lease_requests.answered.send_replace(asked);
                return Ok(());
            }
        }
    }

    /// Returns when the lease is over, with all that was appended in it durable.
    async fn write_with_lease(&self, log: &mut dyn SharedLog, lease_requests: &LeaseRequests) -> Result<()> {
        let (node, began, mut busy_at, mut is_over) = (&self.node, Instant::now(), Instant::now(), false);
        loop {
            let (asked, confirmed) = (lease_requests.asked.load(Ordering::Acquire), Instant::now());
            let (last, taken) = {
                let mut core = node.core.lock("commit");
                if is_over {
                    node.writing.send_replace(Writing::NeedsLease);
                }
                let store = &mut core.ledger_mut().store;
                (store.last_batch(), self.take(store))
            };
            let is_wanted = match taken {
                Some(taken) => {
                    let is_wanted = log.append(last, &taken.batch).await?;
                    node.disk
                        .write(taken.batch.start(), taken.batch.bytes())
                        .context("cannot write this manager's copy")?;
                    self.publish(taken);
                    lease_requests.answered.send_replace(asked);
                    node.writing.send_if_modified(|writing| {
                        *writing = if is_over { *writing } else { Writing::WithLease(confirmed) };
                        false
                    });
                    busy_at = Instant::now();
                    is_wanted && began.elapsed() >= LEASE_TERM
                }
                None => is_over || busy_at.elapsed() >= LINGER || timeout(LINGER, node.work.notified()).await.is_err(),
            };
            if std::mem::replace(&mut is_over, is_wanted) {
                return Ok(());
            }
        }
    }
}
