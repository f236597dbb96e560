//! The write gate: the one decision on whether the manager may serve, write and sign.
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
//!
//! `start` leads from a start to an open gate. It asks `witnesses`, whose proof of a rollback is one of the
//! `head_tokens`, and `clock`. `own_forks` keeps the cases that have two histories. It leaves out getting lost entries
//! back, which is the recovery's part.

mod clock;
mod head_tokens;
mod own_forks;
mod start;
mod witnesses;

use std::time::Duration;

use caseledger_ledger::{Belief, CaseStore, Ledger, schema::Key};
use caseledger_shared::{
    case::{Participant, not_found},
    chain::{ActorId, CaseId, Now, Time},
    refusal,
    refusal::Result,
    timing::CLOCK_SKEW_MAX,
};

use self::{clock::Clock, head_tokens::HeadTokens, own_forks::OwnForks};

pub use head_tokens::{BlankToken, Verdict, epoch_retirement};
pub use witnesses::{Testimony, Witnesses};

/// Keeps a refusal short.
const NAMES_MAX: usize = 5;

/// Leave to append to one case and to sign it, for the present step.
pub struct Permit {
    case: CaseId,
    time: Time,
    uptime: Duration,
}

impl Permit {
    pub fn case(&self) -> CaseId {
        self.case
    }

    pub fn uptime(&self) -> Duration {
        self.uptime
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

pub struct WriteGate {
    /// Why the manager is in recovery, if it is.
    recovery: Option<String>,
    pub witnesses: Witnesses,
    pub clock: Clock,
    pub head_tokens: HeadTokens,
    pub own_forks: OwnForks,
    last_roll_call: Duration,
    /// Whether a linked actor may not be a witness yet.
    pub has_new_links: bool,
    /// When to say next what the manager waits for.
    reminder: Option<Duration>,
}

impl WriteGate {
    /// `entropy` is for the head tokens.
    pub fn load(ledger: &mut Ledger, entropy: [u8; 32], now: Now) -> Result<Self> {
        Ok(Self {
            recovery: ledger.store.get(Key::Recovery)?,
            witnesses: Witnesses::load(&ledger.store)?,
            clock: Clock::default(),
            head_tokens: HeadTokens::load(&ledger.store, entropy)?,
            own_forks: OwnForks::load(ledger)?,
            last_roll_call: now.uptime,
            has_new_links: false,
            reminder: None,
        })
    }

    /// Why the manager is in recovery, if it is.
    pub fn recovery(&self) -> Option<&str> {
        self.recovery.as_deref()
    }

    /// Enters recovery for this reason, or with none leaves it.
    pub fn set_recovery(&mut self, store: &mut CaseStore, reason: Option<&str>) {
        match reason {
            Some(reason) => store.put(Key::Recovery, &reason),
            None => store.forget(Key::Recovery),
        }
        self.recovery = reason.map(String::from);
    }

    /// Enters or leaves recovery with another manager.
    pub fn absorb_recovery(&mut self, store: &CaseStore) -> Result<()> {
        self.recovery = store.get(Key::Recovery)?;
        Ok(())
    }

    fn cause(&self, ledger: &Ledger) -> Option<Cause> {
        if self.recovery.is_some() {
            Some(Cause::Recovery)
        } else if self.witnesses.is_waiting() {
            Some(Cause::Witnesses)
        } else if matches!(ledger.belief(), Belief::Unconfirmed(_)) {
            Some(Cause::Clock)
        } else {
            None
        }
    }

    pub fn is_open(&self, ledger: &Ledger) -> bool {
        self.cause(ledger).is_none()
    }

    /// Whether a review would have nothing to do that cannot wait a few seconds.
    pub fn is_settled(&self, ledger: &Ledger, now: Now) -> bool {
        self.is_open(ledger) && !self.has_new_links && self.witnesses.is_settled() && self.clock.is_settled(ledger, now)
    }

    /// What the manager waits for, outside a recovery.
    pub fn waiting_for(&self, ledger: &Ledger) -> Option<String> {
        match self.cause(ledger)? {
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

    pub fn check_open(&self, ledger: &Ledger) -> Result<()> {
        if self.is_open(ledger) {
            return Ok(());
        }
        Err(match self.waiting_for(ledger) {
            Some(awaited) => {
                refusal!(Recovering, "the manager has started, and waits for {awaited}; try again shortly")
            }
            None => refusal!(Recovering, "the manager is in recovery until its operator releases it; try again later"),
        })
    }

    /// None while nothing may be written to the case, or said about it. The case need not exist.
    pub fn permit(&self, ledger: &mut Ledger, case: CaseId, now: Now) -> Result<Option<Permit>> {
        let is_open = self.is_open(ledger)
            && !self.own_forks.is_undecided(case)
            && ledger.store.case(case)?.is_none_or(|case| case.incomplete.is_none());
        Ok(is_open.then(|| Permit { case, time: ledger.belief().time(now), uptime: now.uptime }))
    }

    /// Like [`WriteGate::permit`], with a refusal that tells `sender` no more than it may know.
    pub fn permit_for(&self, ledger: &mut Ledger, sender: &ActorId, case: CaseId, now: Now) -> Result<Permit> {
        self.check_open(ledger)?;
        if let Some(permit) = self.permit(ledger, case, now)? {
            return Ok(permit);
        }
        let seat = ledger.store.case(case)?.and_then(|case| case.state.participant(sender));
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
    pub fn may_end_embargo(&self, replicas: &impl Replicas, owner: &ActorId, end: Time, uptime: Duration) -> bool {
        let is_over_for_owner = replicas.clock_of(owner, uptime).is_none_or(|time| end <= time + CLOCK_SKEW_MAX);
        is_over_for_owner && !self.witnesses.is_awaited(owner)
    }
}

/// What the gate needs to know of the links.
pub trait Replicas {
    /// Each link that can make its actor a witness, with what it has shown and whether it has stated all its cases.
    fn testimonies(&self) -> impl Iterator<Item = (&ActorId, &Testimony, bool)>;

    fn is_linked(&self, actor: &ActorId) -> bool;

    /// The latest time that the actor's linked replicas state.
    fn clock_of(&self, actor: &ActorId, uptime: Duration) -> Option<Time>;
}
