//! A log that several managers share. Each keeps a copy, follows it, and writes in its turn.
//!
//! A turn only spares work. What keeps the log one chain is that an append names the batch that it follows, and fails
//! if that is not the last. A manager whose append fails rebuilds its core, as it does after a failed disk.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::{
    sync::{Notify, watch},
    task::block_in_place,
    time::{sleep, timeout},
};

use super::{
    Node,
    commit::{Committer, PROBE_INTERVAL},
    node::Writing,
};
use crate::{
    core::{Core, HOME, Origin},
    refusal::Refusal,
    store::{Batch, Mark, Seal, Shelf, Store, write_private},
};

/// How long a busy manager keeps its turn while another waits.
const TURN: Duration = Duration::from_millis(10);
/// How long a turn outlasts the last write, which gives the writers that waited for it time to run.
const LINGER: Duration = Duration::from_millis(1);
/// Far less than the silence after which another manager may take the turn away.
const TURN_TRUSTED_FOR: Duration = Duration::from_millis(100);
/// A manager that has been without the log for longer may have missed what others wrote, so its copy proves nothing.
const COPY_CURRENT_FOR: Duration = Duration::from_secs(30);

#[tonic::async_trait]
pub trait SharedLog: Send {
    /// Connects afresh, and says where the log is. `moved` is notified when another manager has
    /// appended. Only with `may_create` is a log made where there is none.
    async fn connect(&mut self, moved: Arc<Notify>, may_create: bool) -> Result<Origin>;

    /// The next batches, and whether there are more. None if the log does not hold `last`.
    async fn after(&mut self, last: Option<Seal>) -> Result<Option<(Vec<Batch>, bool)>>;

    /// Waits until no other manager has the turn.
    async fn begin_turn(&mut self) -> Result<()>;

    async fn end_turn(&mut self) -> Result<()>;

    /// Returns once the batch is durable, with whether another manager is waiting. Fails unless `last` is the last.
    async fn append(&mut self, last: Option<Seal>, batch: &Batch) -> Result<bool>;

    /// Lets go of the connection, and of the turn with it.
    fn disconnect(&mut self);
}

/// What the node's tasks are waiting for.
#[derive(Default)]
pub(super) struct Wishes {
    turn: AtomicBool,
    /// Counts the calls that have asked to see the log's end, and those that have been shown it.
    asked: AtomicU64,
    answered: watch::Sender<u64>,
}

impl<C: Core> Node<C> {
    pub(super) async fn await_turn(&self) {
        let mut writing = self.writing.subscribe();
        if *writing.borrow_and_update() == Writing::AfterWaiting
            && let Some(wishes) = &self.wishes
        {
            wishes.turn.store(true, Ordering::Release);
            self.work.notify_one();
            _ = writing.changed().await;
        }
    }

    /// Returns once the node holds all that any manager had acknowledged when this was called. So nothing is refused,
    /// called split or let through on stale state.
    pub(super) async fn catch_up(&self) -> Result<(), Refusal> {
        let Some(wishes) = &self.wishes else { return Ok(()) };
        if matches!(self.writing(), Writing::InTurn(at) if at.elapsed() < TURN_TRUSTED_FOR) {
            return Ok(());
        }
        let (number, mut answered, mut writing) =
            (wishes.asked.fetch_add(1, Ordering::AcqRel), wishes.answered.subscribe(), self.writing.subscribe());
        self.work.notify_one();
        tokio::select! {
            _ = answered.wait_for(|answered| *answered > number) => Ok(()),
            _ = writing.wait_for(|writing| *writing == Writing::Refused) => Err(self.store_failure()),
        }
    }
}

/// Brings a copy up to the log's end. Returns false if the log does not hold all of the copy.
pub async fn copy_log(log: &mut dyn SharedLog, store: &mut Store) -> Result<bool> {
    let mut reported = store.end().segment();
    while let Some((batches, is_more)) = log.after(store.last_seal()).await? {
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
pub(super) struct Sharing {
    pub log: Box<dyn SharedLog>,
    pub shelf: Shelf,
}

impl Sharing {
    /// Returns an up-to-date store and its origin, in this manager's turn.
    pub async fn join(&mut self, moved: Arc<Notify>) -> Result<(Store, Origin)> {
        let (log, mut store) = (&mut *self.log, block_in_place(|| self.shelf.open_store())?);
        let (origin, marker) = (log.connect(moved, store.last_seal().is_none()).await?, self.shelf.loss_marker());
        let (is_damaged, has_lost) =
            (!store.take_findings().damage.is_empty(), log.after(store.last_seal()).await?.is_none());
        if has_lost {
            ensure!(log.after(None).await?.is_some_and(|(batches, _)| !batches.is_empty()), "the database is empty");
            write_private(&marker, b"")?;
        }
        if has_lost || is_damaged {
            let (kept_in, why) =
                (self.shelf.set_aside()?, if has_lost { "holds what the database has lost" } else { "is damaged" });
            tracing::warn!(kept_in = %kept_in.display(), "this manager's copy of the log {why}, and is made anew");
            store = self.shelf.open_store()?;
        }
        copy_log(log, &mut store).await?;
        log.begin_turn().await?;
        ensure!(copy_log(log, &mut store).await?, "the database has been replaced");
        // A database can be put back under its own name. With that name gone, whoever opens it starts a recovery.
        if marker.try_exists()? {
            let last = store.last_seal();
            store.put(HOME.into(), &"");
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
    /// Follows and writes the shared log, until the node is finishing and nothing is left. It starts in its turn.
    pub async fn take_turns(&self, mut sharing: Sharing, wishes: &Wishes) -> Result<()> {
        while let Err(error) = self.follow_and_write(&mut *sharing.log, wishes).await {
            tracing::error!(
                "cannot use the database, or the copy of it here, and calls are refused until that is over: {error:#}"
            );
            let failed = Instant::now();
            let mut handover = {
                let mut core = self.node.core.lock();
                self.begin_anew(self.node.last_durable_batch(), Writing::Refused);
                core.handover()
            };
            // The store that failed must leave the index and the mark alone from here on.
            block_in_place(|| self.keeper.hold_still(|| *self.node.marked.lock() = Mark(u64::MAX)));
            let (mut said, mut waits) = (String::new(), super::dial::redial_waits());
            let (store, origin) = loop {
                sharing.log.disconnect();
                ensure!(!self.is_finishing.load(Ordering::Acquire), "stopped while the database was away");
                match sharing.join(self.node.work.clone()).await.map_err(|error| format!("{error:#}")) {
                    Ok(joined) => break joined,
                    Err(error) if std::mem::replace(&mut said, error.clone()) != error => tracing::warn!("{error}"),
                    Err(_) => {}
                }
                sleep(waits.next().unwrap_or(PROBE_INTERVAL)).await;
            };
            handover.was_serving &= failed.elapsed() < COPY_CURRENT_FOR;
            let handover = Some(handover);
            let mut anew = block_in_place(|| (self.open_core)(store, Origin { handover, ..origin }))?;
            let (last_batch, mut core) = (anew.base().store.last_seal(), self.node.core.lock());
            *core = anew;
            self.begin_anew(last_batch, Writing::InTurn(Instant::now()));
            *self.node.marked.lock() = Mark::default();
            tracing::info!("the database is back");
        }
        Ok(())
    }

    async fn follow_and_write(&self, log: &mut dyn SharedLog, wishes: &Wishes) -> Result<()> {
        loop {
            self.write_in_turn(log, wishes).await?;
            log.end_turn().await?;
            while !wishes.turn.swap(false, Ordering::AcqRel) {
                if self.is_finishing.load(Ordering::Acquire) {
                    return Ok(());
                }
                // The core's ticks ask for a turn, and so are the poll that backs the notifications up.
                self.follow(log, wishes).await?;
                if !wishes.turn.load(Ordering::Acquire) {
                    self.node.work.notified().await;
                }
            }
            log.begin_turn().await?;
            self.follow(log, wishes).await?;
            let _core = self.node.core.lock();
            self.node.writing.send_replace(Writing::InTurn(Instant::now()));
        }
    }

    async fn follow(&self, log: &mut dyn SharedLog, wishes: &Wishes) -> Result<()> {
        let (node, asked) = (&self.node, wishes.asked.load(Ordering::Acquire));
        loop {
            let last = node.core.lock().base().store.last_seal();
            let (batches, is_more) = log.after(last).await?.context("it has lost what this manager has seen")?;
            for batch in batches {
                let absorb = |core: &mut C, _| {
                    let absorbed = core.base().store.absorb(&batch)?;
                    node.progress.send_modify(|progress| progress.last_batch = Some(batch.seal()));
                    core.absorb(&absorbed)?;
                    anyhow::Ok((absorbed.cases, core.base().store.begin_checkpoint(false)))
                };
                let (cases, checkpoint) = node.step(absorb)?;
                node.watchers.announce(cases.into_iter().map(|(case, _)| case).collect());
                self.keeper.offer(checkpoint);
            }
            if !is_more {
                wishes.answered.send_replace(asked);
                return Ok(());
            }
        }
    }

    /// Returns when the turn is over, with all that was appended in it durable.
    async fn write_in_turn(&self, log: &mut dyn SharedLog, wishes: &Wishes) -> Result<()> {
        let (node, began, mut busy_at, mut is_over) = (&self.node, Instant::now(), Instant::now(), false);
        loop {
            self.gather().await;
            let (asked, confirmed) = (wishes.asked.load(Ordering::Acquire), Instant::now());
            let (last, taken) = {
                let mut core = node.core.lock();
                if is_over {
                    node.writing.send_replace(Writing::AfterWaiting);
                }
                let store = &mut core.base().store;
                (store.last_seal(), self.take(store))
            };
            let is_wanted = match taken {
                Some(taken) => {
                    let is_wanted = log.append(last, &taken.batch).await?;
                    node.disk
                        .write(taken.batch.start(), taken.batch.bytes())
                        .context("cannot write this manager's copy")?;
                    self.publish(taken);
                    wishes.answered.send_replace(asked);
                    node.writing.send_if_modified(|writing| {
                        *writing = if is_over { *writing } else { Writing::InTurn(confirmed) };
                        false
                    });
                    busy_at = Instant::now();
                    is_wanted && began.elapsed() >= TURN
                }
                None => is_over || busy_at.elapsed() >= LINGER || timeout(LINGER, node.work.notified()).await.is_err(),
            };
            if std::mem::replace(&mut is_over, is_wanted) {
                return Ok(());
            }
        }
    }
}
