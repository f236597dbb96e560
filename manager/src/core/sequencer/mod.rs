//! The sequencer: the only place where the manager adds an entry to a chain, or signs one.
//!
//! Both take a [`Permit`] from the write gate. An entry comes from one of these:
//!
//! | File | Writes |
//! |---|---|
//! | `admission` | A participant's act, once it has passed every check and is no retry |
//! | `creation` | A case's seed and entry 0 |
//! | `system_acts` | What the manager owes a case: seating an invitee, ending an embargo |
//! | `keys` | Rotations and revocations |
//!
//! What follows from an act joins the same batch, so no crash can come between them.
//!
//! It leaves out the case's own rules, which `apply` has, and entries that come back in a recovery.

mod admission;
mod creation;
mod keys;
mod system_acts;

use std::collections::{BTreeMap, BTreeSet};

use caseledger_ledger::{CaseStore, Ledger, RetryKey, SigningScheduler};
use caseledger_shared::{
    case::{Act, Draft, Semantic},
    chain::{ActorId, CaseId, Entry, EntryFields, Now, Position, Time},
    identity::{Keyring, Manifest},
    refusal,
    refusal::Result,
};

use super::{
    directory::Directory,
    replication::Replication,
    write_gate::{Permit, WriteGate},
};

pub use creation::NewCase;

/// The entry that holds `draft` and follows `tail`.
fn seal(semantic: Semantic, draft: Draft, tail: Position, received_at: Time) -> Result<(Entry, Act)> {
    let index = tail.index.checked_add(1);
    let fields = EntryFields {
        case: draft.case,
        index: index.ok_or_else(|| refusal!(CaseLimit, "the case has reached the limit of 2^31 entries"))?,
        object_id: draft.act.id.clone(),
        semantic_type: <&str>::from(semantic).to_owned(),
        received_at,
        previous: tail.hash,
        payload: draft.activity,
    };
    Ok((fields.seal(), draft.act))
}

/// The actors that have had a master revoked, even if they have come back under a new one.
fn revoked_actors(keyring: &Keyring) -> BTreeSet<ActorId> {
    keyring.retained().filter(|manifest| manifest.is_revocation()).map(|manifest| manifest.actor.clone()).collect()
}

/// Under load the manager signs only this many cases a tick, which keeps validations under a tenth of the CPU.
const SIGNATURES_PER_LOADED_TICK: usize = 6;
/// A tick with more entries than this is loaded.
const LOADED_TICK_ENTRIES: u64 = 200;

/// The entries that the manager has still to write of its own accord.
#[derive(Default)]
pub struct Backlog {
    /// When embargoes end. One that has been replaced stays here until its time, and is then passed over.
    expiries: BTreeSet<(Time, CaseId)>,
    /// The cases whose embargo is over, and waits for their owner's replica.
    pub overdue: BTreeSet<CaseId>,
    /// Actors whose revocation or new master some of their cases may not show yet.
    unrecorded: BTreeSet<ActorId>,
    /// The rotations that have been recorded since cases last came back.
    rotations: BTreeMap<ActorId, Manifest>,
    /// Cases that may be owed entries which could not be written at the time.
    pub to_resume: Vec<CaseId>,
    appended_at_last_tick: u64,
}

impl Backlog {
    pub fn load(ledger: &Ledger) -> Result<Self> {
        // The last run may have ended while a revocation had to wait.
        let mut backlog = Self { unrecorded: revoked_actors(ledger.keys.keyring()), ..Self::default() };
        backlog.reload(&ledger.store).map(|()| backlog)
    }

    /// For when cases may have come back through another manager.
    pub fn reload(&mut self, store: &CaseStore) -> Result<()> {
        self.rotations.clear();
        self.expiries = store.expiries()?.into_iter().collect();
        Ok(())
    }
}

/// The parts of the manager that a write needs, for one step.
pub struct Sequencer<'a> {
    pub backlog: &'a mut Backlog,
    pub ledger: &'a mut Ledger,
    pub gate: &'a WriteGate,
    pub directory: &'a Directory,
    pub replication: &'a mut Replication,
}

impl Sequencer<'_> {
    /// Returns whether the case's state changed.
    fn append(&mut self, permit: &Permit, entry: &Entry, act: &Act, retry: Option<RetryKey>) -> Result<bool> {
        debug_assert_eq!(permit.case(), entry.case);
        let changes_state = self.ledger.store.append(entry, act, retry)?;
        self.follow_case(entry.case, changes_state).map(|()| changes_state)
    }

    pub fn sign_what_is_due(&mut self, now: Now) -> Result<()> {
        // The cases stay due until the gate opens.
        if !self.gate.is_open(self.ledger) {
            return Ok(());
        }
        let appended = self.ledger.store.appended();
        let is_loaded =
            appended - std::mem::replace(&mut self.backlog.appended_at_last_tick, appended) > LOADED_TICK_ENTRIES;
        let budget = if is_loaded { SIGNATURES_PER_LOADED_TICK } else { SigningScheduler::CASES_PER_TICK };
        let tail = |ledger: &mut Ledger, case| Ok(ledger.store.case(case)?.map(|case| case.tail));
        for (case, position) in self.ledger.due_to_sign(budget, now, tail)? {
            match self.gate.permit(self.ledger, case, now)? {
                Some(permit) => self.ledger.sign(permit.case(), position)?,
                None => self.ledger.scheduler.put_off(case),
            }
        }
        Ok(())
    }

    /// Once the gate is open, writes what the manager owes the cases that had no permit for a while.
    pub fn resume_cases(&mut self, now: Now) -> Result<()> {
        if self.backlog.to_resume.is_empty() || !self.gate.is_open(self.ledger) {
            return Ok(());
        }
        let revoked = revoked_actors(self.ledger.keys.keyring());
        for case in std::mem::take(&mut self.backlog.to_resume) {
            let Some(permit) = self.gate.permit(self.ledger, case, now)? else { continue };
            self.backlog.rotations.clear();
            revoked.iter().try_for_each(|actor| self.update_key(&permit, actor))?;
            self.write_system_acts(&permit)?;
            self.follow_case(case, true)?;
        }
        Ok(())
    }

    /// Does what follows from a new entry, whichever manager wrote it.
    pub fn follow_case(&mut self, id: CaseId, changes_state: bool) -> Result<()> {
        if changes_state && let Some(case) = self.ledger.store.case(id)? {
            self.backlog.expiries.extend(case.state.expiry().map(|end| (end, id)));
            self.replication.links.follow_participants(&case.state);
        }
        self.replication.links.case_moved(id);
        if changes_state {
            // Another manager may have taken the case's last missing entry back.
            self.replication.links.resume_case(id);
        }
        Ok(())
    }
}
