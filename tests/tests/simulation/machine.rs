//! One simulated node: a production core and store, and what the real shell does around them.

use std::{collections::VecDeque, sync::Arc};

use caseledger_ledger::{CaseStore, Checkpoint, Core, Disclosure, Setup, Tuning};
use caseledger_shared::{
    chain::{NodeId, Now, Time},
    identity::{Identity, Manifest},
};
use caseledger_store::{BatchHeader, Disk, LogOffset};
use caseledger_tests::{FakeDisk, FakeIndex, Platters};
use fastrand::Rng;

/// Small enough that a short run rolls segments, checkpoints, evicts cases and cuts jobs into slices.
pub const TUNING: Tuning =
    Tuning { segment_bytes: 24 << 10, checkpoint_records: 60, case_cache_bytes: 6 << 10, slice_work: 150 };

pub struct Machine<C, Output> {
    pub identity: Identity,
    pub node: NodeId,
    pub disk: Arc<FakeDisk>,
    pub index: Arc<FakeIndex>,
    pub core: Option<C>,
    /// How many seconds its wall clock is ahead.
    pub skew_seconds: i64,
    /// The last batch that is durable.
    pub durable: Option<BatchHeader>,
    checkpoint: Option<Checkpoint>,
    /// What the core has produced, each with the place up to which the log must be durable first.
    held_back: VecDeque<(LogOffset, Output)>,
}

impl<C: Core, Output> Machine<C, Output> {
    pub fn new(identity: Identity, node: NodeId) -> Self {
        let (disk, index, durable, held_back) = Default::default();
        Self { identity, node, disk, index, core: None, skew_seconds: 0, durable, checkpoint: None, held_back }
    }

    /// The present, by this machine's clock.
    pub fn now(&self, true_time: Now) -> Now {
        Now { wall: Time(true_time.wall.0 + self.skew_seconds * 1_000_000), ..true_time }
    }

    pub fn durable_end(&self) -> LogOffset {
        self.durable.map_or(LogOffset::default(), |batch| batch.end())
    }

    /// `manager` is None for the manager itself.
    pub fn boot(&mut self, manager: Option<Manifest>, open: impl FnOnce(CaseStore, Setup) -> C) {
        assert!(CaseStore::index_fits(&*self.disk, &*self.index).unwrap(), "the index is ahead of the log");
        let store = CaseStore::open(self.disk.clone(), self.index.clone(), TUNING).unwrap();
        self.durable = store.last_batch();
        let setup = Setup {
            identity: self.identity.clone(),
            node: self.node,
            manager: manager.unwrap_or_else(|| self.identity.manifest().clone()),
            pins: Vec::new(),
            revocations: Vec::new(),
            disclosure: Disclosure::default(),
        };
        self.core = Some(open(store, setup));
    }

    pub fn crash(&mut self, random: &mut Rng) {
        if let Some(core) = &mut self.core
            && random.bool()
            && let Some((batch, _)) = core.ledger_mut().store.take_batch()
        {
            self.disk.0.lock().fails_next_sync = true;
            _ = batch.commit(&*self.disk);
        }
        self.disk.lose_power(random);
        (self.core, self.checkpoint) = (None, None);
        self.held_back.clear();
        if random.u8(..5) == 0 {
            self.index = Arc::default();
        }
    }

    /// Stops as on SIGTERM.
    pub fn stop(&mut self, true_time: Now) {
        let now = self.now(true_time);
        self.core.iter_mut().for_each(|core| core.flush(now).unwrap());
        self.commit();
        self.keep_up();
        self.core = None;
        self.held_back.clear();
    }

    /// A stopped machine with the same identity, and this disk.
    pub fn with_disk(&self, platters: Platters) -> Self {
        Self { disk: Arc::new(FakeDisk(platters.into())), ..Self::new(self.identity.clone(), self.node) }
    }

    /// Loses the whole data folder.
    pub fn wipe(&mut self) {
        *self = Self::new(self.identity.clone(), self.node);
    }

    pub fn hold_back(&mut self, output: Output) {
        let core = self.core.as_mut().expect("only a running node has output");
        self.held_back.push_back((core.ledger_mut().store.end(), output));
    }

    pub fn release(&mut self) -> Option<Output> {
        let durable = self.durable_end();
        self.held_back.pop_front_if(|(mark, _)| *mark <= durable).map(|(_, output)| output)
    }

    pub fn commit(&mut self) {
        let Some(core) = &mut self.core else { return };
        let store = &mut core.ledger_mut().store;
        if let Some((batch, _)) = store.take_batch() {
            self.checkpoint = store.begin_checkpoint(false).or(self.checkpoint.take());
            batch.commit(&*self.disk).unwrap();
            self.durable = Some(batch.header());
            store.batch_written(batch);
        }
    }

    /// What a node does now and then: it notices new identity files, and keeps the index and the high-water mark.
    pub fn keep_up(&mut self) {
        let Some(core) = &mut self.core else { return };
        core.ledger_mut().adopt(self.identity.clone()).unwrap();
        if let Some(checkpoint) = self.checkpoint.take() {
            core.ledger_mut().store.end_checkpoint(Some(checkpoint.write().unwrap()));
        }
        self.disk.set_high_water(self.durable_end()).unwrap();
    }
}
