//! The gate: the one decision on whether the manager may serve, write and sign.
//!
//! A manager on a stale log could serve someone since removed, or end an embargo since extended. Appending and signing
//! therefore take a [`Permit`], which only this file makes.
//!
//! | Cause | Stops | Until |
//! |---|---|---|
//! | It is in recovery | everything | the operator releases it |
//! | It has started, and too few witnesses have vouched | everything | enough have, or the operator releases it |
//! | It has started, and nobody has confirmed the time | everything | a witness, another manager or the operator has |
//! | Entries of a case are missing | that case | they are back |
//! | It has signed two histories of a case | that case | the operator releases the case |
//! | A case's owner was a witness, and has not vouched | its embargo's end | it has, or the operator releases it |
//! | By its owner's clock, an embargo is not over | its end | it is |
//!
//! Behind a shut gate, replicas may still link and report, keys may change, and the operator may read.

use std::time::Duration;

use caseledger_shared::{
    case::{Participant, not_found},
    chain::{ActorId, CaseId, Now, Time},
    core::{Belief, CLOCK_SKEW_MAX},
    refusal,
    refusal::Result,
};

use super::Manager;

/// Keeps a refusal short.
const NAMES_MAX: usize = 5;

/// Leave to append to one case and to sign it, for the present step.
pub(super) struct Permit {
    case: CaseId,
    time: Time,
    uptime: Duration,
}

impl Permit {
    pub fn case(&self) -> CaseId {
        self.case
    }

    /// The time that the manager believes. Entries are dated by it, and never by the wall clock itself.
    pub fn time(&self) -> Time {
        self.time
    }
}

/// Why the gate is shut for every case.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Recovery,
    Witnesses,
    Clock,
}

impl Manager {
    fn cause(&self) -> Option<Cause> {
        if self.recovery.reason.is_some() {
            Some(Cause::Recovery)
        } else if self.witnesses.is_waiting() {
            Some(Cause::Witnesses)
        } else if matches!(self.base.belief(), Belief::Unconfirmed(_)) {
            Some(Cause::Clock)
        } else {
            None
        }
    }

    pub(super) fn is_gate_open(&self) -> bool {
        self.cause().is_none()
    }

    /// What the manager waits for, outside a recovery.
    pub(super) fn waiting_for(&self) -> Option<String> {
        match self.cause()? {
            Cause::Recovery => None,
            Cause::Clock => Some("a replica to confirm its clock".into()),
            Cause::Witnesses => {
                let names: Vec<_> = self.witnesses.silent().take(NAMES_MAX).map(ActorId::as_str).collect();
                let others = self.witnesses.silent().count() - names.len();
                let others = if others > 0 { format!(" and {others} more") } else { String::new() };
                Some(format!("the replicas of {}{others} to confirm that its log is whole", names.join(", ")))
            }
        }
    }

    pub(super) fn check_gate(&self) -> Result<()> {
        if self.is_gate_open() {
            return Ok(());
        }
        Err(match self.waiting_for() {
            Some(awaited) => {
                refusal!(Recovering, "the manager has started, and waits for {awaited}; try again shortly")
            }
            None => refusal!(Recovering, "the manager is in recovery until its operator releases it; try again later"),
        })
    }

    /// None while nothing may be written to the case, or said about it. The case need not exist.
    pub(super) fn permit(&mut self, case: CaseId, now: Now) -> Result<Option<Permit>> {
        let is_open = self.is_gate_open()
            && !self.own_forks.is_undecided(case)
            && self.base.store.case(case)?.is_none_or(|case| case.incomplete.is_none());
        Ok(is_open.then(|| Permit { case, time: self.base.belief().time(now), uptime: now.uptime }))
    }

    /// Like [`Manager::permit`], with a refusal that tells `sender` no more than it may know.
    pub(super) fn permit_for(&mut self, sender: &ActorId, case: CaseId, now: Now) -> Result<Permit> {
        self.check_gate()?;
        if let Some(permit) = self.permit(case, now)? {
            return Ok(permit);
        }
        let seat = self.base.store.case(case)?.and_then(|case| case.state.participant(sender));
        Err(if !seat.is_some_and(Participant::knows_of_case) {
            not_found(case)
        } else if self.own_forks.is_undecided(case) {
            refusal!(Recovering, "the manager takes no act in this case until its operator has looked into it")
        } else {
            refusal!(Recovering, "the manager is taking entries of this case back from the replicas; try again shortly")
        })
    }

    /// A witness can lie with an old head token. But the owner has no reason to hide that it has extended an embargo.
    /// And where witnesses differ on the time, the owner's clock decides.
    pub(super) fn may_end_embargo(&mut self, permit: &Permit) -> Result<bool> {
        let Some(state) = self.base.store.case(permit.case)?.map(|case| &case.state) else { return Ok(false) };
        let owners_time = self.links.clock_of(state.owner(), permit.uptime);
        let is_over_for_owner = owners_time.is_none_or(|time| state.expiry() <= Some(time + CLOCK_SKEW_MAX));
        Ok(is_over_for_owner && !self.witnesses.is_awaited(state.owner()))
    }
}
