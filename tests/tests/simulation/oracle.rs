//! What the run knows to be true, worked out apart from the code under test.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    rc::Rc,
};

use case_manager::core::Outgoing;
use caseledger_ledger::CaseStore;
use caseledger_shared::{
    case::{Act, CaseState, Consent, Context, Membership},
    chain::{ActorId, CaseId, Hash, Position, Time},
    messages::{Gossip, Receipt, ToReplica},
    refusal::Result,
};
use caseledger_store::LogOffset;

/// What follows from a chain, worked out by applying each of its entries exactly once.
pub struct Truth {
    state: CaseState,
    /// The last index that each actor may see.
    pub seen: BTreeMap<ActorId, i32>,
    active: Vec<ActorId>,
    /// The position before, unless this is the genesis.
    predecessor: Option<Position>,
    pub dated: Time,
    pub is_embargos_end: bool,
}

#[derive(Default)]
pub struct Oracle {
    truths: HashMap<Hash, Rc<Truth>>,
    /// The entries of the manager's history.
    pub canonical: HashSet<Hash>,
    /// Those that it has made and then lost for good.
    pub lost: HashSet<Hash>,
    pub receipts: Vec<(CaseId, Receipt)>,
    /// The running manager lacks entries or metadata records, and the replicas can show it. It must serve nobody.
    pub is_stale: bool,
    /// Without this, a manager has no reason to be in recovery.
    pub has_had_loss: bool,
    /// Each head token of the present history: where the log ended, and the sequence of the manager's key.
    pub head_tokens: HashMap<Vec<u8>, (LogOffset, u32)>,
    /// The organisations that have been revoked, although the manager may have lost that since.
    pub revoked: BTreeSet<usize>,
    /// Each position that the manager has sent a site its signature on.
    pub signatures_sent: BTreeSet<(usize, CaseId, Position)>,
    /// The replicas, by site, that a loss has left with what the manager cannot take back or take away.
    pub stranded: HashSet<(usize, CaseId)>,
    /// The replicas, by site, for which the manager has signed a second history of a case.
    pub cheated: HashSet<(usize, CaseId)>,
    /// The last manager-signed position that each replica has held since it started.
    pub signed: HashMap<(usize, CaseId), Position>,
    /// The tail at which each node's copy of each case was last checked.
    pub checked: HashMap<(usize, CaseId), Position>,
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
    pub fn was_written(&self, entry: &Hash) -> bool {
        self.canonical.contains(entry) || self.lost.contains(entry)
    }

    /// Whether the site cannot be expected to follow the manager in the case.
    pub fn is_exempt(&self, place: usize, case: CaseId) -> bool {
        self.cheated.contains(&(place, case)) || self.stranded.contains(&(place, case))
    }

    /// The last index that the actor was allowed to see in any history that the manager has given up.
    pub fn most_ever_seen(&self, case: CaseId, actor: &ActorId) -> Option<i32> {
        let lost = self.lost.iter().map(|hash| &self.truths[hash]).filter(|truth| truth.state.seed.case == case);
        lost.filter_map(|truth| truth.seen.get(actor).copied()).max()
    }

    pub fn has_second_history(&self, case: CaseId) -> bool {
        self.cheated.iter().chain(&self.stranded).any(|(_, other)| *other == case)
    }

    /// Looks at what the manager is about to send to a site.
    pub fn check_sent(&mut self, place: usize, outgoing: &Outgoing, gossip: &[Gossip]) {
        let is_of_a_case = |message: &ToReplica<_>| match message {
            ToReplica::Seed(_) | ToReplica::Announce(_) | ToReplica::Reseed(_) | ToReplica::ReadAnswer { .. } => true,
            ToReplica::Results { results, .. } => results.iter().any(Result::is_ok),
            _ => false,
        };
        let has_told = outgoing.head_token.is_some() || outgoing.messages.iter().any(is_of_a_case);
        assert!(!(self.is_stale && has_told), "a stale manager serves a replica");
        for message in gossip {
            if let Gossip::Validation(paired) = message {
                assert!(!self.is_stale, "a stale manager passes on a validation");
                self.signatures_sent.insert((place, paired.0.case_id, paired.0.ledger_position));
            }
        }
    }

    /// Takes the chain that ends at `tail` into the manager's history, and returns the entries that are new to it.
    pub fn extend_history(&mut self, tail: Position) -> Vec<Rc<Truth>> {
        let (mut new, mut next) = (Vec::new(), Some(tail));
        while let Some(at) = next.filter(|at| self.canonical.insert(at.hash)) {
            next = self.truths[&at.hash].predecessor;
            new.push(self.truths[&at.hash].clone());
        }
        new
    }

    fn truth(&mut self, store: &mut CaseStore, case: CaseId, at: Position) -> Rc<Truth> {
        if let Some(known) = self.truths.get(&at.hash) {
            return known.clone();
        }
        let truth = if at.index == -1 {
            let seed = store.case(case).unwrap().unwrap().state.seed.clone();
            assert_eq!(seed.genesis(), at, "the chain does not start at its genesis");
            let (dated, state) = (seed.published, CaseState::new(seed));
            Truth { state, seen: BTreeMap::new(), active: Vec::new(), predecessor: None, dated, is_embargos_end: false }
        } else {
            let entry = store.unfiltered().entry(case, at.index).unwrap();
            assert_eq!(entry.position(), at, "the chain is broken");
            let before = self.truth(store, case, entry.predecessor());
            let (mut state, mut seen) = (before.state.clone(), before.seen.clone());
            state
                .apply(&Act::of_entry(&entry).unwrap(), Context { entry: &entry, stamp_is_held: true })
                .expect("a stored entry applies");
            let active = active(&state);
            seen.extend(before.active.iter().chain(&active).map(|actor| (actor.clone(), at.index)));
            let is_embargos_end =
                entry.semantic_type == "remove_embargo_event_from_case" && case.reserves(&entry.object_id);
            Truth {
                state,
                seen,
                active,
                predecessor: Some(entry.predecessor()),
                dated: entry.received_at,
                is_embargos_end,
            }
        };
        self.truths.entry(at.hash).or_insert(Rc::new(truth)).clone()
    }

    /// Checks a node's copy if it has changed, and returns its tail and what follows from it. An incomplete copy has
    /// none.
    pub fn check_copy(&mut self, node: usize, store: &mut CaseStore, case: CaseId) -> Option<(Position, Rc<Truth>)> {
        let Some(tail) = store
            .case(case)
            .unwrap()
            .filter(|case| case.incomplete.is_none() && !case.state.seed.owner.as_str().starts_with("urn:"))
            .map(|case| case.tail)
        else {
            self.checked.remove(&(node, case));
            return None;
        };
        let truth = self.truth(store, case, tail);
        if self.checked.insert((node, case), tail) != Some(tail) {
            assert!(*store.case(case).unwrap().unwrap().state == truth.state, "equal positions, but unequal states");
        }
        Some((tail, truth))
    }
}
