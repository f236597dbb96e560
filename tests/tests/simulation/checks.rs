//! What must hold after every step, and once the faults have stopped.

use std::collections::HashMap;
use std::rc::Rc;

use std::time::Duration;

use case_replica::core::{Condition, LinkState};
use caseledger_ledger::{Core, Purpose};
use caseledger_shared::{
    chain::{CaseId, Position},
    refusal::Reason,
    timing::CLOCK_SKEW_MAX,
};
use caseledger_tests::note;

use crate::{
    oracle::Truth,
    paths::Path,
    world::{PROTECTED, World, grant},
};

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
            "a buffered entry extends the tail"
        );
        if let Some(truth) = truth.filter(|_| !self.oracle.stranded.contains(&(place, case))) {
            let may_see = truth.seen.get(site.machine.identity.actor()).copied();
            for position in replica.buffered(case).map(|held| held.entry.position()).chain(tail) {
                let is_allowed = may_see.is_some_and(|last| position.index <= last);
                assert!(
                    is_allowed || !self.oracle.canonical.contains(&position.hash),
                    "site {place} holds entry {} of {case}, and its actor may see only up to {may_see:?}",
                    position.index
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
        self.paths.reach_if(is_holding, Path::EntryBuffered);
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
                // The entry that let it in, or let it in again, may be among the lost ones.
                let actor = site.machine.identity.actor();
                let is_seen = whole.as_ref().is_some_and(|(tail, truth)| match truth.seen.get(actor) {
                    Some(last) => *last == tail.index || oracle.most_ever_seen(case, actor) <= Some(*last),
                    None => false,
                });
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
