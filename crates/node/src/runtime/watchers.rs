//! Waiting for cases to move.

use std::{
    collections::{BTreeSet, hash_map::Entry},
    sync::Arc,
};

use caseledger_ledger::CaseStore;
use caseledger_shared::chain::{ActorId, CaseId};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::Node;

#[derive(Default)]
pub(crate) struct Watchers {
    of_case: Mutex<HashMap<CaseId, watch::Sender<()>>>,
    of_actor: Mutex<HashMap<ActorId, Vec<Arc<Moves>>>>,
}

/// The cases that have moved since one watch last looked.
#[derive(Default)]
struct Moves {
    cases: Mutex<BTreeSet<CaseId>>,
    news: Notify,
}

impl Watchers {
    /// Says that a batch which touched these cases is durable. Only the watches of their participants hear of it.
    pub fn announce(&self, store: &mut CaseStore, cases: &[CaseId]) {
        let (of_case, of_actor) = (self.of_case.lock(), self.of_actor.lock());
        if !of_case.is_empty() {
            cases.iter().filter_map(|case| of_case.get(case)).for_each(|watched| watched.send_replace(()));
        }
        for id in cases.iter().take_while(|_| !of_actor.is_empty()) {
            let Ok(Some(case)) = store.case(*id) else { continue };
            let tell = |moves: &Arc<Moves>| {
                if moves.cases.lock().insert(*id) {
                    moves.news.notify_one();
                }
            };
            if of_actor.len() < case.state.participants.len() {
                let seated = of_actor.iter().filter(|(actor, _)| case.state.participant(actor).is_some());
                seated.flat_map(|(_, watches)| watches).for_each(tell);
            } else {
                case.state.participants.iter().filter_map(|seat| of_actor.get(&seat.actor)).flatten().for_each(tell);
            }
        }
    }
}

/// Of all the cases in which an actor has a seat. Take it before looking at them, so that no move is missed.
pub(crate) struct ActorWatch<'a> {
    watchers: &'a Watchers,
    actor: &'a ActorId,
    moves: Arc<Moves>,
}

impl ActorWatch<'_> {
    /// Up to `count` cases that have moved, once there is one.
    pub async fn moved(&self, count: usize) -> Vec<CaseId> {
        loop {
            let moved: Vec<_> = {
                let mut cases = self.moves.cases.lock();
                std::iter::from_fn(|| cases.pop_first()).take(count).collect()
            };
            if !moved.is_empty() {
                return moved;
            }
            self.moves.news.notified().await;
        }
    }
}

impl Drop for ActorWatch<'_> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut watches) = self.watchers.of_actor.lock().entry(self.actor.clone()) {
            watches.get_mut().retain(|moves| !Arc::ptr_eq(moves, &self.moves));
            if watches.get().is_empty() {
                watches.remove();
            }
        }
    }
}

/// Take it before looking at the case, so that no move is missed.
pub struct CaseWatch<'a> {
    watchers: &'a Watchers,
    case: CaseId,
    moves: watch::Receiver<()>,
}

impl<C> Node<C> {
    pub(crate) fn watch_actor<'a>(&'a self, actor: &'a ActorId) -> ActorWatch<'a> {
        let moves = Arc::<Moves>::default();
        self.watchers.of_actor.lock().entry(actor.clone()).or_default().push(moves.clone());
        ActorWatch { watchers: &self.watchers, actor, moves }
    }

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
