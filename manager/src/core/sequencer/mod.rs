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
//! What follows from an act joins the same batch, so no crash can come between them. What does not waits in the
//! `backlog`, and is written a slice at a time.
//!
//! It leaves out the case's own rules, which `apply` has, and entries that come back in a recovery.

mod admission;
mod backlog;
mod creation;
mod keys;
mod system_acts;

use caseledger_ledger::{CaseWalk, Ledger, RetryKey, SigningScheduler, Slice, schema::Key};
use caseledger_shared::{
    case::{Act, Draft, Semantic},
    chain::{CaseId, Entry, EntryFields, Now, Position, Time},
    refusal,
    refusal::Result,
};

use super::{
    directory::Directory,
    replication::Replication,
    write_gate::{Permit, WriteGate},
};

pub use backlog::Backlog;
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

/// Under load the manager signs only this many cases a tick, which keeps validations under a tenth of the CPU.
const SIGNATURES_PER_LOADED_TICK: usize = 6;
/// A tick with more entries than this is loaded.
const LOADED_TICK_ENTRIES: u64 = 200;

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

    /// Says how many cases may be signed until the next tick.
    pub fn allow_signatures(&mut self) {
        let appended = self.ledger.store.appended();
        let is_loaded =
            appended - std::mem::replace(&mut self.backlog.appended_at_last_tick, appended) > LOADED_TICK_ENTRIES;
        self.ledger.scheduler.allow(if is_loaded {
            SIGNATURES_PER_LOADED_TICK
        } else {
            SigningScheduler::CASES_PER_TICK
        });
    }

    pub fn sign_what_is_due(&mut self, slice: Slice, now: Now) -> Result<()> {
        // The cases stay due until the gate opens.
        if !self.gate.is_open(self.ledger) {
            return Ok(());
        }
        for (case, position) in self.ledger.due_to_sign(slice, now, |ledger, case| ledger.store.tail(case))? {
            match self.gate.permit(self.ledger, case, now)? {
                Some(permit) => self.ledger.sign(permit.case(), position)?,
                None => self.ledger.scheduler.put_off(case),
            }
        }
        Ok(())
    }

    /// Once the gate is open, writes what the manager owes the next cases that had no permit for a while.
    pub fn resume_cases(&mut self, slice: Slice, now: Now) -> Result<()> {
        while self.gate.is_open(self.ledger) && slice.has_room(&self.ledger.store) {
            let walked = |walk: &mut CaseWalk| walk.next(&self.ledger.store).transpose();
            let next =
                self.backlog.to_resume.pop().map(Ok).or_else(|| self.backlog.resuming_all.as_mut().and_then(walked));
            let Some(case) = next.transpose()? else {
                self.backlog.resuming_all = None;
                if std::mem::take(&mut self.backlog.is_resuming) {
                    self.ledger.store.forget(Key::Resuming);
                }
                break;
            };
            self.resume_case(case, now)?;
        }
        Ok(())
    }

    fn resume_case(&mut self, id: CaseId, now: Now) -> Result<()> {
        let Some(permit) = self.gate.permit(self.ledger, id, now)? else { return Ok(()) };
        self.backlog.rotations.clear();
        self.update_revoked_keys(&permit)?;
        self.write_system_acts(&permit)?;
        self.follow_case(id, true)
    }

    /// Does what follows from a new entry, whichever manager wrote it.
    pub fn follow_case(&mut self, id: CaseId, changes_state: bool) -> Result<()> {
        let Some(case) = self.ledger.store.case(id)? else { return Ok(()) };
        if changes_state {
            // The embargo or its owner may have changed, so it is judged afresh.
            self.backlog.forget_overdue(id);
            self.backlog.expiries.extend(case.state.expiry().map(|end| (end, id)));
            self.replication.links.case_changed(case);
        } else {
            self.replication.links.case_moved(id, case.tail.index);
        }
        Ok(())
    }
}
