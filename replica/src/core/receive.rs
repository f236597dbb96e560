//! The one path by which seeds and entries come in, from the link or by hand.

use caseledger_ledger::{Ledger, Repaired};
use caseledger_shared::{
    case::Received,
    chain::{CaseId, Entry, Now, Position, Seed},
    identity::Manifest,
    messages::{Announced, ToManager},
    refusal::{Reason, Refusal, Result},
};

use super::Replica;

#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    Applied,
    AlreadyStored,
    /// It waits in the gap buffer for its predecessor or its seed.
    Buffered,
    /// Farther ahead than all that fills the buffer, or of a case that is being repaired.
    Dropped,
    Conflicts,
    /// The case takes nothing until its operator decides.
    Forked,
    /// It does not hash to what it claims, or is malformed.
    False(Refusal),
    /// It extends the tail, and `apply` refuses it.
    Refused(Refusal),
}

/// Applies and stores an entry that extends the tail. Its effects and its record are one change to the store, so
/// neither can outlast a crash without the other. The inner error is `apply`'s refusal.
fn commit(ledger: &mut Ledger, Received { entry, act }: Received) -> Result<Result<Position>> {
    let committed = act.and_then(|act| ledger.store.append(&entry, &act, None).map(|_| act));
    let act = match committed {
        Err(failure) if matches!(failure.reason, Reason::Damaged | Reason::DiskFailed) => return Err(failure),
        Err(refusal) => return Ok(Err(Refusal { message: format!("entry {}: {refusal}", entry.index), ..refusal })),
        Ok(act) => act,
    };
    list_all(ledger, entry.case, act.command.manifests());
    Ok(Ok(entry.position()))
}

fn list_all<'a>(ledger: &mut Ledger, case: CaseId, manifests: impl IntoIterator<Item = &'a Manifest>) {
    for manifest in manifests {
        if !ledger.keys.contradicts_pin(manifest)
            && let Err(refusal) = ledger.list(manifest)
        {
            tracing::warn!(%case, "a participant's manifest is left out of the keyring: {refusal}");
        }
    }
}

impl Replica {
    pub fn receive_seed(&mut self, seed: Seed, now: Now) -> Result<Outcome> {
        let (case, genesis) = (seed.case, seed.genesis());
        match self.ledger.store.case(case)?.map(|stored| stored.state.seed == seed) {
            Some(true) => {
                // The manager repeats a seed that has drawn no word.
                self.sync.read_afresh(case, now);
                Ok(Outcome::AlreadyStored)
            }
            Some(false) => self.note_conflict(case, now).map(|()| Outcome::Conflicts),
            None => {
                self.ledger.store.seed(seed);
                self.drain(case, genesis, now)?;
                self.sync.read_afresh(case, now);
                Ok(Outcome::Applied)
            }
        }
    }

    pub fn receive_entry(&mut self, announced: Announced, now: Now) -> Result<Outcome> {
        let received = match announced {
            Ok(received) => *received,
            // No Reject: a replay would bring the same bytes.
            Err((case, fault)) => {
                self.report_fault(case, &fault, now);
                return Ok(Outcome::False(fault));
            }
        };
        let (case, position, predecessor) =
            (received.entry.case, received.entry.position(), received.entry.predecessor());
        let Some(tail) = self.tail(case)? else { return Ok(self.buffer_early(received, None, now)) };
        if let Some(outcome) = self.repair(&received.entry, now)? {
            return Ok(outcome);
        }
        if self.ledger.forks.is_forked(case) {
            return Ok(Outcome::Forked);
        }
        if predecessor != tail {
            self.ledger.note_rival_entry(&received.entry)?;
        }
        if predecessor.index > tail.index {
            return Ok(self.buffer_early(received, Some(tail), now));
        }
        if predecessor != tail {
            if self.ledger.store.holds(case, position)? {
                return Ok(Outcome::AlreadyStored);
            }
            if !self.rewind_for(&received.entry, now)? {
                return self.note_conflict(case, now).map(|()| Outcome::Conflicts);
            }
        }
        match commit(&mut self.ledger, received)? {
            Ok(tail) => self.drain(case, tail, now).map(|()| Outcome::Applied),
            Err(refusal) => {
                // The tail may just have been rewound, and a buffered entry may extend it.
                if predecessor != tail {
                    self.drain(case, predecessor, now)?;
                }
                self.note_stuck(case, &refusal, now);
                Ok(Outcome::Refused(refusal))
            }
        }
    }

    /// Goes on from a new tail with whatever the buffer holds.
    pub(super) fn drain(&mut self, case: CaseId, mut tail: Position, now: Now) -> Result<()> {
        let (ledger, mut refusals) = (&mut self.ledger, Vec::new());
        self.buffer.drain(case, tail, |buffered| {
            let committed = commit(ledger, buffered)?;
            match &committed {
                Ok(position) => tail = *position,
                Err(refusal) => refusals.push((tail, refusal.clone())),
            }
            Ok::<_, Refusal>(committed.is_ok())
        })?;
        self.sync.note_progress(&self.buffer, case, tail, now);
        if let Some(state) = self.sync.cases.get_mut(&case) {
            state.stuck = None;
        }
        for (at, refusal) in refusals {
            match at == tail {
                true => self.note_stuck(case, &refusal, now),
                false => self.report_fault(case, &refusal, now),
            }
        }
        Ok(())
    }

    fn buffer_early(&mut self, received: Received, tail: Option<Position>, now: Now) -> Outcome {
        let (case, position) = (received.entry.case, received.entry.position());
        self.counters.buffered += 1;
        // The Reject still goes out: it is the backstop for what was lost rather than late.
        self.sync.note_gap(case, position.index, now);
        let dropped = self.buffer.insert(received, tail.map(|tail| tail.index), now.uptime);
        if !dropped.is_empty() && self.log_limiter.take(now.uptime) {
            tracing::warn!(case = %dropped[0].entry.case, "the gap buffer is full, and drops the entry farthest ahead");
        }
        for dropped in &dropped {
            self.sync.forget_if_idle(dropped.entry.case, &self.buffer, |case| self.forwarder.concerns(case));
        }
        if dropped.iter().any(|dropped| dropped.entry.position() == position) {
            Outcome::Dropped
        } else {
            Outcome::Buffered
        }
    }

    fn note_stuck(&mut self, case: CaseId, refusal: &Refusal, now: Now) {
        self.sync.state(case).stuck = Some(refusal.message.as_str().into());
        self.report_fault(case, refusal, now);
    }

    fn report_fault(&mut self, case: CaseId, fault: &Refusal, now: Now) {
        self.counters.faults += 1;
        if self.log_limiter.take(now.uptime) {
            tracing::error!(%case, "dropped an entry: {fault}");
        }
        self.send(ToManager::Fault { case, detail: fault.message.clone() });
    }

    /// Deals with an entry of a case that lacks some. Returns nothing if the entry is to take the usual path.
    fn repair(&mut self, entry: &Entry, now: Now) -> Result<Option<Outcome>> {
        let Some(case) = self.ledger.store.case(entry.case)?.filter(|case| case.highest_missing().is_some()) else {
            return Ok(None);
        };
        let is_usable = case.incomplete.is_none() && entry.index > case.tail.index;
        Ok(match self.ledger.store.repair(entry, None)? {
            Repaired::No if is_usable => None,
            Repaired::No => Some(Outcome::Dropped),
            Repaired::Yes => Some(Outcome::Applied),
            Repaired::Completed(manifests) => {
                list_all(&mut self.ledger, entry.case, &manifests);
                self.sync.read_afresh(entry.case, now);
                self.tail(entry.case)?.map(|tail| self.drain(entry.case, tail, now)).transpose()?;
                Some(Outcome::Applied)
            }
        })
    }
}
