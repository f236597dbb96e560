//! What must hold after every step, and once the faults have stopped.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    rc::Rc,
    time::Duration,
};

use case_manager::core::Outgoing;
use case_replica::core::{Condition, LinkState};
use caseledger_ledger::{CaseStore, Core, Purpose};
use caseledger_shared::{
    case::{Act, CaseState, Consent, Context, Membership},
    chain::{ActorId, CaseId, Hash, Position, Time},
    messages::{Gossip, Receipt, ToReplica},
    refusal::{Reason, Result},
    timing::CLOCK_SKEW_MAX,
};
use caseledger_store::LogOffset;
use caseledger_tests::note;

use crate::{
    paths::Path,
    world::{PROTECTED, World, grant},
};

/// What follows from a chain, worked out by applying each of its entries exactly once.
pub struct Truth {
    state: CaseState,
    /// The last index that each actor may see.
    pub seen: BTreeMap<ActorId, i32>,
    active: Vec<ActorId>,
    /// The position before, unless this is the genesis.
    predecessor: Option<Position>,
    dated: Time,
    is_embargos_end: bool,
}

#[derive(Default)]
pub struct Oracle {
    truths: HashMap<Hash, Rc<Truth>>,
    /// The entries of the manager's history.
    pub canonical: HashSet<Hash>,
    /// Those that it has made and then lost for good.
    lost: HashSet<Hash>,
    receipts: Vec<(CaseId, Receipt)>,
    /// The running manager lacks entries or metadata records, and the replicas can show it. It must serve nobody.
    pub is_stale: bool,
    /// Without this, a manager has no reason to be in recovery.
    pub has_had_loss: bool,
    /// Each head token of the present history: where the log ended, and the sequence of the manager's key.
    pub head_tokens: HashMap<Vec<u8>, (LogOffset, u32)>,
    /// The organisations that have been revoked, although the manager may have lost that since.
    pub revoked: BTreeSet<usize>,
    /// Each position that the manager has sent a site its signature on.
    signatures_sent: BTreeSet<(usize, CaseId, Position)>,
    /// The replicas, by site, that a loss has left with what the manager cannot take back or take away.
    pub stranded: HashSet<(usize, CaseId)>,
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
    pub fn was_written(&self, entry: &Hash) -> bool {
        self.canonical.contains(entry) || self.lost.contains(entry)
    }

    /// Whether the site cannot be expected to follow the manager in the case.
    pub fn is_exempt(&self, place: usize, case: CaseId) -> bool {
        self.cheated.contains(&(place, case)) || self.stranded.contains(&(place, case))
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
    fn extend_history(&mut self, tail: Position) -> Vec<Rc<Truth>> {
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

    /// Checks a node's copy if it has changed, and returns its tail and what follows from it. An incomplete copy has none.
    fn check_copy(&mut self, node: usize, store: &mut CaseStore, case: CaseId) -> Option<(Position, Rc<Truth>)> {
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
            assert!(store.case(case).unwrap().unwrap().state == truth.state, "equal positions, but unequal states");
        }
        Some((tail, truth))
    }
}

const MANAGER: usize = usize::MAX;

impl World {
    pub fn check(&mut self) {
        self.check_gate();
        self.check_answers();
        for case in self.cases.clone() {
            let truth = self.check_managers_copy(case);
            for place in 0..self.sites.len() {
                self.check_replicas_copy(place, case, truth.as_deref());
            }
        }
    }

    fn check_gate(&mut self) {
        let now = self.manager.now(self.now);
        let Some(manager) = &mut self.manager.core else { return };
        if self.oracle.is_stale {
            let is_served = |organisation| manager.check_grant(&grant(organisation), Purpose::Ledger, now).is_ok();
            assert!(!self.organisations.iter().any(is_served), "a stale manager serves a participant");
            assert_eq!(manager.ledger_mut().store.appended(), 0, "a stale manager writes an entry");
        } else if let Err(refusal) = manager.check_serving() {
            assert!(self.oracle.has_had_loss || !refusal.message.contains("in recovery"), "a whole log is accused");
        }
    }

    fn check_answers(&mut self) {
        use Reason::*;
        for (case, organisation, answer) in std::mem::take(&mut *self.answers.lock()) {
            let path = match answer.as_ref().map_err(|refusal| refusal.reason) {
                Ok(receipt) if receipt.duplicate => Path::ActRepeated,
                Ok(_) if organisation == PROTECTED => Path::SignedActAdmitted,
                Ok(_) => Path::ActAdmitted,
                Err(Recovering) => Path::ActRefusedAtGate,
                Err(BadProof) => Path::UnsignedActRefused,
                Err(CaseNotFound | NotActive | NotAllowed | WrongState | UnknownObject | CaseClosed | BelowFloor) => {
                    Path::ActRefusedByRules
                }
                // A replica that has lost the case, or has not got it yet, cannot stamp the act.
                Err(ManagerAway | KeySuperseded | Forked | BadStamp | CaseLimit) => continue,
                Err(Damaged) if self.is_in_disaster => continue,
                Err(_) => panic!("an act is refused for no reason that the run gives: {answer:?}"),
            };
            self.paths.reach(path);
            self.oracle.receipts.extend(answer.ok().map(|receipt| (case, receipt)));
        }
    }

    /// Returns what follows from the manager's chain, if that is the whole truth now.
    fn check_managers_copy(&mut self, case: CaseId) -> Option<Rc<Truth>> {
        let (is_skewed, manager) = (self.manager.skew_seconds != 0, self.manager.core.as_mut()?);
        let (tail, truth) = self.oracle.check_copy(MANAGER, &mut manager.ledger_mut().store, case)?;
        for entry in self.oracle.extend_history(tail) {
            // `apply` lets the manager end an embargo only in an entry dated at its end. So none has ended early.
            assert!(entry.dated <= self.now.wall + CLOCK_SKEW_MAX, "an entry is dated ahead of its time");
            self.paths.reach_if(entry.is_embargos_end, Path::EmbargoEndedOnTime);
            self.paths.reach_if(is_skewed, Path::EntryWrittenInDoubt);
        }
        Some(truth).filter(|_| !self.oracle.is_stale)
    }

    fn check_replicas_copy(&mut self, place: usize, case: CaseId, truth: Option<&Truth>) {
        let site = &mut self.sites[place];
        let Some(replica) = &mut site.machine.core else {
            self.oracle.checked.remove(&(place, case));
            return;
        };
        let tail = self.oracle.check_copy(place, &mut replica.ledger_mut().store, case).map(|(tail, _)| tail);
        assert!(
            replica.buffered(case).all(|held| Some(held.entry.predecessor()) != tail),
            "a held entry extends the tail"
        );
        if let Some(truth) = truth.filter(|_| !self.oracle.stranded.contains(&(place, case))) {
            let may_see = truth.seen.get(site.machine.identity.actor()).copied();
            for position in replica.buffered(case).map(|held| held.entry.position()).chain(tail) {
                let is_allowed = may_see.is_some_and(|last| position.index <= last);
                assert!(
                    is_allowed || !self.oracle.canonical.contains(&position.hash),
                    "a node holds what its actor may not see"
                );
            }
        }
        let is_holding = replica.buffered(case).next().is_some();
        let condition = replica.condition(case).unwrap();
        if is_holding && *replica.link_state() == LinkState::Connected && !replica.ledger().forks.is_forked(case) {
            assert!(replica.owes_reject(case) || site.rejected.contains(&case), "a gap has had no Reject");
        } else if condition == Condition::Following {
            site.rejected.remove(&case);
        }
        self.paths.reach_if(is_holding, Path::EntryHeld);
        self.paths.reach_if(replica.counters().repairs > 0, Path::SplitRepaired);
        self.paths.reach_if(matches!(condition, Condition::ClocksDiffer(_)), Path::SignatureWithheld);
    }

    /// Takes what the manager has now for the whole history, as its operator does by releasing it.
    pub fn accept_losses(&mut self) {
        self.check();
        let oracle = &mut self.oracle;
        oracle.lost.extend(std::mem::take(&mut oracle.canonical));
        oracle.head_tokens.clear();
        let store = &mut self.manager.core.as_mut().unwrap().ledger_mut().store;
        for &case in &self.cases {
            let whole = oracle.check_copy(MANAGER, store, case);
            whole.iter().for_each(|(tail, _)| drop(oracle.extend_history(*tail)));
            for (place, site) in self.sites.iter().enumerate() {
                let was_signed = |(to, of, position): &(usize, CaseId, Position)| {
                    (*to, *of) == (place, case) && !oracle.canonical.contains(&position.hash)
                };
                // The entry that let it in may be among the lost ones.
                let is_seen =
                    whole.as_ref().is_some_and(|(_, truth)| truth.seen.contains_key(site.machine.identity.actor()));
                let is_holding =
                    site.machine.core.as_ref().is_some_and(|replica| replica.buffered(case).next().is_some());
                let has_copy = is_holding
                    || site
                        .machine
                        .disk
                        .0
                        .lock()
                        .segments
                        .values()
                        .any(|(bytes, _)| bytes.windows(16).any(|window| window == case.0.as_bytes()));
                if whole.is_none() || has_copy && !is_seen || oracle.signatures_sent.iter().any(was_signed) {
                    oracle.stranded.insert((place, case));
                }
            }
        }
        let (canonical, receipts) = (&oracle.canonical, &mut oracle.receipts);
        receipts.retain(|(_, receipt)| receipt.position.is_some_and(|position| canonical.contains(&position.hash)));
        (oracle.is_stale, self.snapshot) = (false, None);
    }

    /// Mends what is down, leaves the links that are up as they are, and lets the time pass that the waits may take.
    pub fn settle(&mut self) {
        self.boot_manager();
        (0..self.sites.len()).for_each(|place| self.connect(place));
        self.operate();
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
        let (messages, entries) = (self.messages - before, self.check_receipts());
        let bound = self.sites.len() * (6 * entries + 150 * self.cases.len());
        assert!(messages <= bound, "converging took {messages} messages, over the bound of {bound}");

        // Validations go once per connection, so those that the network lost come with the next.
        self.manager.keep_up();
        self.disconnect_all();
        self.operate();
        self.check_owners_can_write();
        // The long wait sees out every embargo, so that nothing is written while the last signatures spread.
        for wait in [0, 500, 1, 1, 1, 1, 1] {
            self.pass_time(Duration::from_secs(wait));
            self.run_until_quiet();
        }
        (0..self.sites.len()).for_each(|place| self.check_signed(place));
        self.check_validations();
    }

    /// Each acknowledged act has the one entry that its receipt names. Returns how many entries there are.
    fn check_receipts(&mut self) -> usize {
        let store = &mut self.manager.core.as_mut().unwrap().ledger_mut().store;
        let (mut ids, mut incomplete) = (HashMap::new(), Vec::new());
        for &case in &self.cases {
            let Some(held) = store.case(case).unwrap() else { continue };
            if held.incomplete.is_some() {
                assert!(self.oracle.has_second_history(case), "entries have not come back");
                incomplete.push(case);
                continue;
            }
            for entry in (0..=held.tail.index).map(|index| store.unfiltered().entry(case, index).unwrap()) {
                assert!(
                    ids.insert(entry.object_id.clone(), (case, entry.position())).is_none(),
                    "an act has two entries"
                );
            }
        }
        for (case, receipt) in self.oracle.receipts.iter().filter(|(case, _)| !incomplete.contains(case)) {
            let (found_in, position) = ids.get(&receipt.id).expect("an acknowledged act is in the final chain");
            assert!(
                found_in == case && receipt.position.is_none_or(|claimed| claimed == *position),
                "a receipt names another entry"
            );
        }
        ids.len()
    }

    /// A manager that refused everything would break no other rule.
    fn check_owners_can_write(&mut self) {
        for case in self.cases.clone() {
            let store = &mut self.manager.core.as_mut().unwrap().ledger_mut().store;
            let open = store.case(case).unwrap().filter(|case| case.incomplete.is_none() && !case.state.closed);
            let owner =
                open.and_then(|case| self.organisations.iter().position(|each| each.actor() == case.state.owner()));
            if let Some(owner) = owner.filter(|owner| !self.oracle.revoked.contains(owner)) {
                let mut last = note("the last");
                last["id"] = format!("last-in-{case}").into();
                self.submit_directly(owner, case, &last.to_string(), true).expect("the owner's note is admitted");
            }
        }
    }

    /// A replica that does not hold exactly what it may see. One that is revoked, or is exempt, cannot be expected to.
    fn straggler(&mut self) -> Option<String> {
        let store = &mut self.manager.core.as_mut().unwrap().ledger_mut().store;
        for (place, site) in self.sites.iter_mut().enumerate().filter(|(_, site)| site.link.is_some()) {
            for &case in self.cases.iter().filter(|case| !self.oracle.is_exempt(place, **case)) {
                let held = store.case(case).unwrap();
                let is_whole = held.is_none_or(|case| case.incomplete.is_none());
                let cut_off = held.and_then(|case| case.cut_off(site.machine.identity.actor()));
                let status = site.machine.core.as_mut().unwrap().case_status(case).unwrap();
                if is_whole && status.tail != cut_off {
                    return Some(format!("site {place} should be at {cut_off:?}, but has {status:?}"));
                }
            }
        }
        None
    }
}
