//! What must hold after every step, and once the faults have stopped.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    rc::Rc,
    time::Duration,
};

use case_replica::core::{Condition, LinkState};
use caseledger_shared::{
    case::{Act, CaseState, Consent, Context, Membership},
    chain::{ActorId, CaseId, Hash, Position},
    core::Core,
    store::Store,
};

use crate::world::World;

/// What follows from a chain, worked out by applying each of its entries exactly once.
pub struct Truth {
    state: CaseState,
    /// The last index that each actor may see.
    pub seen: BTreeMap<ActorId, i32>,
    active: Vec<ActorId>,
}

#[derive(Default)]
pub struct Oracle {
    truths: HashMap<Hash, Rc<Truth>>,
    /// Every entry that the manager has ever made.
    pub canonical: HashSet<Hash>,
    /// The replicas, by site, for which the manager has signed a second history of a case.
    pub cheated: HashSet<(usize, CaseId)>,
    /// The last manager-signed position that each replica has held since it started.
    pub signed: HashMap<(usize, CaseId), Position>,
    /// The tail at which each node's copy of each case was last checked.
    checked: HashMap<(usize, CaseId), Position>,
}

/// The rule on who is active, restated from the manual rather than taken from the code under test.
fn active(state: &CaseState) -> Vec<ActorId> {
    let has_agreed = |participant| {
        state.embargo().is_none_or(|embargo| {
            state.consents(participant).any(|(version, consent)| version.id == embargo.id && consent == Consent::Agreed)
        })
    };
    let is_active = |participant: &&caseledger_shared::case::Participant| {
        participant.membership == Membership::Joined && !participant.is_revoked()
    };
    state
        .participants
        .iter()
        .filter(is_active)
        .filter(|participant| has_agreed(participant))
        .map(|participant| participant.actor.clone())
        .collect()
}

impl Oracle {
    fn truth(&mut self, store: &mut Store, case: CaseId, at: Position, is_manager: bool) -> Rc<Truth> {
        if let Some(known) = self.truths.get(&at.hash) {
            return known.clone();
        }
        let truth = if at.index == -1 {
            let seed = store.case(case).unwrap().unwrap().state.seed.clone();
            assert_eq!(seed.genesis(), at, "the chain does not start at its genesis");
            Truth { state: CaseState::new(seed), seen: BTreeMap::new(), active: Vec::new() }
        } else {
            let entry = store.entry(case, at.index).unwrap();
            assert_eq!(entry.position(), at, "the chain is broken");
            let before = self.truth(store, case, entry.predecessor(), is_manager);
            let (mut state, mut seen) = (before.state.clone(), before.seen.clone());
            state
                .apply(&Act::of_entry(&entry).unwrap(), Context { entry: &entry, stamp_is_held: true })
                .expect("a stored entry applies");
            let active = active(&state);
            seen.extend(before.active.iter().chain(&active).map(|actor| (actor.clone(), at.index)));
            Truth { state, seen, active }
        };
        self.canonical.extend(is_manager.then_some(at.hash));
        self.truths.entry(at.hash).or_insert(Rc::new(truth)).clone()
    }

    /// Checks a node's copy if it has changed, and returns its tail and what follows from it.
    fn check_copy(&mut self, node: usize, store: &mut Store, case: CaseId) -> Option<(Position, Rc<Truth>)> {
        let Some(tail) = store.case(case).unwrap().map(|case| case.tail) else {
            self.checked.remove(&(node, case));
            return None;
        };
        let truth = self.truth(store, case, tail, node == MANAGER);
        if self.checked.insert((node, case), tail) != Some(tail) {
            assert!(store.case(case).unwrap().unwrap().state == truth.state, "equal positions, but unequal states");
        }
        Some((tail, truth))
    }
}

const MANAGER: usize = usize::MAX;

impl World {
    pub fn check(&mut self) {
        for &case in &self.cases {
            let manager = self
                .manager
                .core
                .as_mut()
                .map(|manager| self.oracle.check_copy(MANAGER, &mut manager.base().store, case));
            for (place, site) in self.sites.iter_mut().enumerate() {
                let Some(replica) = &mut site.machine.core else {
                    self.oracle.checked.remove(&(place, case));
                    continue;
                };
                let tail = self.oracle.check_copy(place, &mut replica.base().store, case).map(|(tail, _)| tail);
                assert!(
                    replica.held(case).all(|held| Some(held.entry.predecessor()) != tail),
                    "a held entry extends the tail"
                );
                if let Some(manager) = &manager {
                    let may_see =
                        manager.as_ref().and_then(|(_, truth)| truth.seen.get(site.machine.identity.actor()).copied());
                    for position in replica.held(case).map(|held| held.entry.position()).chain(tail) {
                        let is_allowed = may_see.is_some_and(|last| position.index <= last);
                        assert!(
                            is_allowed || !self.oracle.canonical.contains(&position.hash),
                            "a node holds what its actor may not see"
                        );
                    }
                }
                if replica.held(case).next().is_some()
                    && *replica.link_state() == LinkState::Connected
                    && !replica.base().is_forked(case)
                {
                    assert!(replica.owes_reject(case) || site.rejected.contains(&case), "a gap has had no Reject");
                } else if replica.condition(case).unwrap() == Condition::Following {
                    site.rejected.remove(&case);
                }
            }
        }
    }

    /// Mends what is down, leaves the links that are up as they are, and lets the time pass that the waits may take.
    pub fn settle(&mut self) {
        self.boot_manager();
        (0..self.sites.len()).for_each(|place| self.connect(place));
        let (before, mut wait) = (self.messages, Duration::from_millis(100));
        for _ in 0..60 {
            self.run_until_quiet();
            if wait > Duration::from_secs(1) && self.straggler().is_none() {
                break;
            }
            self.pass_time(wait);
            wait = Duration::from_secs(1200).min(wait * 2);
        }
        assert_eq!(self.straggler(), None, "the replicas have not converged");
        let messages = self.messages - before;

        let store = &mut self.manager.core.as_mut().unwrap().base().store;
        let mut ids = HashMap::new();
        for &case in &self.cases {
            let Some(tail) = store.case(case).unwrap().map(|case| case.tail) else { continue };
            for entry in (0..=tail.index).map(|index| store.entry(case, index).unwrap()) {
                assert!(
                    ids.insert(entry.object_id.clone(), (case, entry.position())).is_none(),
                    "an act has two entries"
                );
            }
        }
        for (case, receipt) in self.receipts.lock().iter() {
            let (found_in, position) = ids.get(&receipt.id).expect("an acknowledged act is in the final chain");
            assert!(
                found_in == case && receipt.position.is_none_or(|claimed| claimed == *position),
                "a receipt names another entry"
            );
        }
        let bound = self.sites.len() * (6 * ids.len() + 150 * self.cases.len());
        assert!(messages <= bound, "converging took {messages} messages, over the bound of {bound}");

        // Validations go once per connection, so those that the network lost come with the next.
        self.manager.keep_up();
        (0..self.sites.len()).for_each(|place| self.disconnect(place));
        // The long wait sees out every embargo, so that nothing is written while the last signatures spread.
        for wait in [0, 500, 1, 1, 1, 1, 1] {
            self.pass_time(Duration::from_secs(wait));
            self.run_until_quiet();
        }
        (0..self.sites.len()).for_each(|place| self.check_signed(place));
        self.check_validations();
    }

    /// A replica that does not hold exactly what it may see. One that is revoked, or was cheated, cannot be expected to.
    fn straggler(&mut self) -> Option<String> {
        let store = &mut self.manager.core.as_mut().unwrap().base().store;
        for (place, site) in self.sites.iter_mut().enumerate().filter(|(_, site)| site.link.is_some()) {
            for &case in self.cases.iter().filter(|case| !self.oracle.cheated.contains(&(place, **case))) {
                let horizon = store.case(case).unwrap().and_then(|case| case.horizon(site.machine.identity.actor()));
                let status = site.machine.core.as_mut().unwrap().case_status(case).unwrap();
                if status.tail != horizon {
                    return Some(format!("site {place} should be at {horizon:?}, but has {status:?}"));
                }
            }
        }
        None
    }
}
