//! Entries that the log should hold and does not: damaged ones, and those that a restored manager has lost.
//!
//! They are backfilled from the highest down, since each entry's successor says what its hash must be. So a copy from
//! any peer can be trusted. Where they were never applied, the case's state stops short of them, and the case is
//! *incomplete*: it shows nothing and takes nothing until all are back.

use std::ops::Bound;

use caseledger_shared::{
    case::{Act, CaseState, Command, Semantic},
    chain::{CaseId, Entry, Hash, Position, Seed, Time},
    identity::Manifest,
    messages::Fetch,
    refusal::{Reason, Refusal, Result},
    require,
};
use caseledger_store::{Location, LogOffset};

use super::{
    CaseStore,
    case::Incomplete,
    error::unless_damaged,
    metadata::to_json,
    read_plan::ReadPlan,
    record::{Record, RetryKey, StoredEntry},
};
use crate::schema::Key;

/// Stands where an entry's location is not known. Reading it fails as reading damage does.
const NOWHERE: Location = Location { at: LogOffset(0), bytes: 0 };

/// What became of an entry that a peer offered.
#[derive(Debug)]
pub enum Repaired {
    /// It is not the next one that is missing.
    No,
    Yes,
    /// It was the last of an incomplete case. These are the manifests in the vouched entries now applied.
    Completed(Vec<Manifest>),
}

impl CaseStore {
    /// The cases that lack entries.
    pub fn cases_to_repair(&self) -> impl Iterator<Item = CaseId> {
        self.to_repair.iter().copied()
    }

    /// Those of them after `case`, in order.
    pub fn cases_to_repair_after(&self, case: Option<CaseId>) -> impl Iterator<Item = CaseId> {
        self.to_repair.range((case.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).copied()
    }

    pub fn needs_repair(&self, case: CaseId) -> bool {
        self.to_repair.contains(&case)
    }

    /// Takes note of an entry that cannot be read, with those straight after it that cannot either.
    pub(super) fn note_damage(&mut self, id: CaseId, index: i32, damage: &Refusal) -> Result<()> {
        let case = self.existing(id)?;
        let (readable, tail) = (case.readable_after(index - 1), case.tail.index);
        if readable < index {
            return Ok(());
        }
        let mut last = index;
        while last < readable.min(tail) && self.read_entry(id, last + 1)?.is_err() {
            last += 1;
        }
        tracing::error!("{damage}, with {} after it; a peer is asked for a copy", last - index);
        self.existing(id)?.missing.insert(last, index);
        self.to_repair.insert(id);
        Ok(())
    }

    /// The hash that the chain gives the entry at `index`, whether or not that entry can be read.
    pub(super) fn expected_hash(&mut self, id: CaseId, index: i32) -> Result<Hash> {
        let case = self.existing(id)?;
        let recent =
            usize::try_from(i64::from(index) - case.first_recent()).ok().and_then(|place| case.recent.get(place)?.1);
        match recent.or((index == case.tail.index).then_some(case.tail.hash)) {
            Some(hash) => Ok(hash),
            None => self.entry(id, index + 1).map(|successor| successor.previous),
        }
    }

    /// Declares that the case reaches `position`, although the entries up to there are not here. It may be a case that
    /// is not here at all.
    pub fn extend(&mut self, case: CaseId, position: Position, is_unvouched: bool) -> Result<()> {
        require!(
            self.case(case)?.is_none_or(|case| case.tail.index < position.index),
            WrongState,
            "{case} reaches that far already"
        );
        let location = self.log.append(|out| Record::Extend { case, position, is_unvouched }.encode(out));
        self.index_extension(case, position, is_unvouched, location.at)
    }

    pub(super) fn index_extension(
        &mut self,
        id: CaseId,
        position: Position,
        is_unvouched: bool,
        at: LogOffset,
    ) -> Result<()> {
        if self.case(id)?.is_none() {
            // Entry 0 will bring the true seed.
            self.index_seed(Seed { case: id, published: Time(0), owner: "urn:unknown".parse()? }, at);
        }
        let case = self.existing(id)?;
        if position.index <= case.tail.index {
            return Ok(());
        }
        case.incomplete.get_or_insert(Incomplete { applied: case.tail, is_unvouched }).is_unvouched |= is_unvouched;
        case.missing.insert(position.index, case.tail.index + 1);
        if let Some((_, hash)) = case.recent.last_mut() {
            *hash = Some(case.tail.hash);
        }
        case.recent.extend(
            (case.tail.index + 1..position.index).map(|_| (NOWHERE, None)).chain([(NOWHERE, Some(position.hash))]),
        );
        case.tail = position;
        self.note_change(id, at, true);
        self.to_repair.insert(id);
        self.add_rows(vec![(Key::Missing(id).to_string(), to_json(&id))]);
        Ok(())
    }

    /// Stores a peer's copy of an entry, if it is the last of a missing run and has the hash that the chain gives it.
    pub fn repair(&mut self, entry: &Entry, retry: Option<RetryKey>) -> Result<Repaired> {
        let is_missing = self.case(entry.case)?.is_some_and(|case| case.missing.contains_key(&entry.index));
        if !is_missing || unless_damaged(self.expected_hash(entry.case, entry.index))? != Some(entry.position().hash) {
            return Ok(Repaired::No);
        }
        let damaged = self.plan(entry.case, entry.index - 1, entry.index, 0)?.locations.pop();
        if let Some(damaged) = damaged.filter(|location| *location != NOWHERE) {
            self.note_repaired(damaged);
        }
        let location = self.log.append(|out| Record::Repair(StoredEntry::new(entry, retry)).encode(out));
        self.index_repair(&StoredEntry::new(entry, retry), location)
    }

    pub(super) fn index_repair(&mut self, entry: &StoredEntry<'_>, location: Location) -> Result<Repaired> {
        let (id, index) = (entry.case, entry.position.index);
        self.index_extension(id, entry.position, false, location.at)?;
        let case = self.existing(id)?;
        match usize::try_from(i64::from(index) - case.first_recent()) {
            Ok(place) => case.recent[place] = (location, Some(entry.position.hash)),
            Err(_) => _ = case.repaired.insert(index, location),
        }
        if let Some((last, first)) =
            case.missing.range(index..).next().map(|(last, first)| (*last, *first)).filter(|run| run.1 <= index)
        {
            case.missing.remove(&last);
            case.missing
                .extend([(index - 1, first), (last, index + 1)].into_iter().filter(|(last, first)| first <= last));
        }
        let is_whole = case.missing.is_empty();
        self.retries.add(entry);
        self.note_change(id, location.at, true);
        if !is_whole {
            return Ok(Repaired::Yes);
        }
        let repaired = self.complete(id, location.at);
        if self.existing(id)?.missing.is_empty() {
            self.to_repair.remove(&id);
            self.add_rows(vec![(Key::Missing(id).to_string(), Vec::new())]);
        }
        repaired
    }

    /// Applies the entries that the state stopped short of. The chain ends before the first that does not fit.
    fn complete(&mut self, id: CaseId, at: LogOffset) -> Result<Repaired> {
        let (mut manifests, tail) = (Vec::new(), self.existing(id)?.tail);
        while let Some(incomplete) = self.existing(id)?.incomplete.filter(|incomplete| incomplete.applied != tail) {
            let next = incomplete.applied.index + 1;
            let applied = self.entry(id, next).and_then(|entry| Ok((self.apply_late(&entry, incomplete)?, entry)));
            let entry = match applied {
                Ok((seated, entry)) => {
                    manifests.extend(seated);
                    entry
                }
                // The entry is asked for again, and the work goes on from it once it is back.
                Err(failure) if matches!(failure.reason, Reason::Damaged | Reason::DiskFailed) => {
                    let missing = &mut self.existing(id)?.missing;
                    if missing.is_empty() {
                        missing.insert(next, next);
                    }
                    return Ok(Repaired::Yes);
                }
                Err(refusal) => {
                    tracing::error!(case = %id, "entry {next} came back and does not fit, so the chain ends before it: {refusal}");
                    let seed = self.existing(id)?.state.seed.clone();
                    self.index_rewind(seed, incomplete.applied.index, at)?;
                    return Ok(Repaired::Completed(manifests));
                }
            };
            let case = self.cases.applied(id)?;
            (case.incomplete, case.received_at) =
                (Some(Incomplete { applied: entry.position(), ..incomplete }), entry.received_at);
        }
        Ok(self.existing(id)?.incomplete.take().map_or(Repaired::Yes, |_| Repaired::Completed(manifests)))
    }

    fn apply_late(&mut self, entry: &Entry, Incomplete { applied, is_unvouched }: Incomplete) -> Result<Vec<Manifest>> {
        let received_at = self.existing(entry.case)?.received_at;
        if !is_unvouched && entry.index > 0 && !entry.semantic_type.parse().is_ok_and(Semantic::changes_state) {
            return entry.check_follows(applied, received_at).map(|()| Vec::new());
        }
        let act = Act::of_entry(entry)?;
        let (applied, received_at) = match &act.command {
            Command::CreateCase { seed, .. } if entry.index == 0 && seed.case == entry.case => {
                self.existing(entry.case)?.state = CaseState::new(seed.clone()).into();
                (seed.genesis(), seed.published)
            }
            _ => (applied, received_at),
        };
        entry.check_follows(applied, received_at)?;
        if is_unvouched {
            // An act of the manager's needs no proof, so whoever offers it could have made it up.
            let manager = self.existing(entry.case)?.state.manager();
            require!(
                act.signer.is_some() || manager.is_none_or(|manager| manager.actor != act.actor),
                BadProof,
                "it is in the manager's name, and nothing proves it"
            );
            // Entry 0 has such an id, unless its creator chose another.
            if entry.index > 0 {
                entry.case.check_ids_of(&act)?;
            }
        }
        let stamp_is_held = self.holds_stamp(entry.case, &act)?;
        self.apply(entry, &act, stamp_is_held)?;
        Ok(act.command.manifests().into_iter().filter(|_| !is_unvouched).cloned().collect())
    }

    /// One plan for each of the first entries that were asked for, from the highest down: as many as fit in one
    /// answer, and at least one.
    pub(crate) fn plan_downwards(&mut self, Fetch { case, highest, count }: Fetch) -> Result<Vec<ReadPlan>> {
        let all = self.plan(case, highest.saturating_sub_unsigned(count.min(1024)).max(-1), highest, usize::MAX)?;
        let (mut plans, mut bytes) = (Vec::new(), 0);
        for (after, location) in (all.after..all.through()).zip(all.locations).rev() {
            bytes += location.bytes as usize;
            if bytes > Fetch::BYTES_MAX && !plans.is_empty() {
                break;
            }
            plans.push(ReadPlan { case, after, locations: vec![location] });
        }
        Ok(plans)
    }
}
