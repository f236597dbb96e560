//! Waiting for cases to move.

use std::{collections::hash_map::Entry, sync::Arc};

use caseledger_shared::chain::CaseId;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

use super::Node;

/// A watcher of all cases that falls this many batches behind looks at all of its cases again.
const BATCHES_KEPT: usize = 256;

pub(crate) struct Watchers {
    of_case: Mutex<HashMap<CaseId, watch::Sender<()>>>,
    of_all: broadcast::Sender<Arc<[CaseId]>>,
}

impl Default for Watchers {
    fn default() -> Self {
        Self { of_case: Mutex::default(), of_all: broadcast::Sender::new(BATCHES_KEPT) }
    }
}

impl Watchers {
    /// Says that a batch which touched these cases is durable.
    pub fn announce(&self, cases: Vec<CaseId>) {
        let of_case = self.of_case.lock();
        if !of_case.is_empty() {
            cases.iter().filter_map(|case| of_case.get(case)).for_each(|watched| watched.send_replace(()));
        }
        if self.of_all.receiver_count() > 0 && !cases.is_empty() {
            _ = self.of_all.send(cases.into());
        }
    }

    pub fn all(&self) -> broadcast::Receiver<Arc<[CaseId]>> {
        self.of_all.subscribe()
    }
}

/// Take it before looking at the case, so that no move is missed.
pub struct CaseWatch<'a> {
    watchers: &'a Watchers,
    case: CaseId,
    moves: watch::Receiver<()>,
}

impl<C> Node<C> {
    pub fn watch(&self, case: CaseId) -> CaseWatch<'_> {
        let moves = self.watchers.of_case.lock().entry(case).or_default().subscribe();
        CaseWatch { watchers: &self.watchers, case, moves }
    }
}

impl CaseWatch<'_> {
    pub async fn moved(&mut self) {
        // The sender lives for as long as any watch of its case.
        _ = self.moves.changed().await;
    }
}

impl Drop for CaseWatch<'_> {
    fn drop(&mut self) {
        let mut of_case = self.watchers.of_case.lock();
        // The receiver goes while the lock is held, so that the last watch sees that it is the last.
        self.moves = watch::channel(()).1;
        if let Entry::Occupied(watched) = of_case.entry(self.case)
            && watched.get().receiver_count() == 0
        {
            watched.remove();
        }
    }
}
