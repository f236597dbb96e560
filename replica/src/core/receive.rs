//! The one path by which seeds and entries come in, from the link or by hand.

use caseledger_shared::{
    case::Received,
    chain::{CaseId, Now, Position, Seed},
    core::Base,
    protocol::{Announced, ToManager},
    refusal::{Reason, Refusal, Result},
    trust::Manifest,
};

use super::Replica;

#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    Applied,
    AlreadyStored,
    Held,
    /// Farther ahead than all that fills the buffer, or of a case that is being mended.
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
fn commit(base: &mut Base, Received { entry, act }: Received) -> Result<Result<Position>> {
    let committed = act.and_then(|act| base.store.append(&entry, &act, None).map(|_| act));
    let act = match committed {
        Err(failure) if failure.reason == Reason::Damaged => return Err(failure),
        Err(refusal) => return Ok(Err(Refusal { message: format!("entry {}: {refusal}", entry.index), ..refusal })),
        Ok(act) => act,
    };
    list_all(base, entry.case, act.deed.manifests());
    Ok(Ok(entry.position()))
}

pub(super) fn list_all<'a>(base: &mut Base, case: CaseId, manifests: impl IntoIterator<Item = &'a Manifest>) {
    for manifest in manifests {
        if !base.contradicts_pin(manifest)
            && let Err(refusal) = base.list(manifest)
        {
            tracing::warn!(%case, "a participant's manifest is left out of the wallet: {refusal}");
        }
    }
}

impl Replica {
    pub fn receive_seed(&mut self, seed: Seed, now: Now) -> Result<Outcome> {
        let (case, genesis) = (seed.case, seed.genesis());
        match self.base.store.case(case)?.map(|held| held.state.seed == seed) {
            Some(true) => {
                // The manager repeats a seed that has drawn no word.
                self.read_afresh(case, now);
                Ok(Outcome::AlreadyStored)
            }
            Some(false) => self.note_conflict(case, now).map(|()| Outcome::Conflicts),
            None => {
                self.base.store.seed(seed);
                self.drain(case, genesis, now)?;
                self.read_afresh(case, now);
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
        let Some(tail) = self.tail(case)? else { return Ok(self.hold(received, None, now)) };
        if let Some(outcome) = self.mend(&received.entry, now)? {
            return Ok(outcome);
        }
        if self.base.is_forked(case) {
            return Ok(Outcome::Forked);
        }
        if predecessor != tail {
            self.base.note_rival_entry(&received.entry)?;
        }
        if predecessor.index > tail.index {
            return Ok(self.hold(received, Some(tail), now));
        }
        if predecessor != tail {
            if self.base.store.holds(case, position)? {
                return Ok(Outcome::AlreadyStored);
            }
            if !self.rewind_for(&received.entry, now)? {
                return self.note_conflict(case, now).map(|()| Outcome::Conflicts);
            }
        }
        match commit(&mut self.base, received)? {
            Ok(tail) => self.drain(case, tail, now).map(|()| Outcome::Applied),
            Err(refusal) => {
                // The tail may just have been rewound, and a held entry may extend it.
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
        let (base, mut refusals) = (&mut self.base, Vec::new());
        self.buffer.drain(case, tail, |held| {
            let committed = commit(base, held)?;
            match &committed {
                Ok(position) => tail = *position,
                Err(refusal) => refusals.push((tail, refusal.clone())),
            }
            Ok::<_, Refusal>(committed.is_ok())
        })?;
        self.note_progress(case, tail, now);
        if let Some(track) = self.tracks.get_mut(&case) {
            track.stuck = None;
        }
        for (at, refusal) in refusals {
            match at == tail {
                true => self.note_stuck(case, &refusal, now),
                false => self.report_fault(case, &refusal, now),
            }
        }
        Ok(())
    }

    fn hold(&mut self, received: Received, tail: Option<Position>, now: Now) -> Outcome {
        let (case, position) = (received.entry.case, received.entry.position());
        self.counters.held += 1;
        // The Reject still goes out: it is the backstop for what was lost rather than late.
        self.note_gap(case, position.index, now);
        let dropped = self.buffer.hold(received, tail.map(|tail| tail.index), now.uptime);
        if !dropped.is_empty() && self.log_allowance.take(now.uptime) {
            tracing::warn!(case = %dropped[0].entry.case, "the gap buffer is full, and drops the entry farthest ahead");
        }
        dropped.iter().for_each(|dropped| self.forget_if_idle(dropped.entry.case));
        if dropped.iter().any(|dropped| dropped.entry.position() == position) {
            Outcome::Dropped
        } else {
            Outcome::Held
        }
    }

    fn note_stuck(&mut self, case: CaseId, refusal: &Refusal, now: Now) {
        self.tracks.entry(case).or_default().stuck = Some(refusal.message.as_str().into());
        self.report_fault(case, refusal, now);
    }

    fn report_fault(&mut self, case: CaseId, fault: &Refusal, now: Now) {
        self.counters.faults += 1;
        if self.log_allowance.take(now.uptime) {
            tracing::error!(%case, "dropped an entry: {fault}");
        }
        self.add_errand(ToManager::Fault { case, detail: fault.message.clone() });
    }
}
