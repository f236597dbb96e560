//! Appending entries, finding them and reading them back.

use std::sync::Arc;

use super::{
    Disk, Mark, RetryKey, Store,
    cases::{damaged_index, decode},
    checkpoint::read_retry_row,
    index::key,
    log::{Location, split_record},
    record::{Record, StoredEntry},
};
use crate::{
    case::{Act, CaseState, Context},
    chain::{CaseId, Entry, Position, Standing},
    refusal,
    refusal::{Refusal, Result},
    require,
};

/// Reading this much that is not wanted costs less than another system call.
const READ_GAP_BYTES_MAX: u64 = 4096;

/// A participant that is no longer active asks for the same earlier state again and again.
pub(super) struct PastStates(quick_cache::unsync::Cache<(CaseId, u32, usize), Arc<CaseState>>);

impl Default for PastStates {
    fn default() -> Self {
        Self(quick_cache::unsync::Cache::new(16))
    }
}

/// Where some consecutive entries lie. They can be read with no lock once they are durable.
#[derive(Clone, Debug)]
pub struct Plan {
    pub case: CaseId,
    /// The index of the entry before the first.
    pub after: i32,
    pub(super) locations: Vec<Location>,
}

impl Plan {
    /// The index of the last entry.
    pub fn through(&self) -> i32 {
        self.after + self.locations.len() as i32
    }

    pub fn is_empty(&self) -> bool {
        self.locations.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.locations.iter().map(|location| location.bytes as usize).sum()
    }

    /// The entries, one at a time, so that each is used while the processor's cache still holds it.
    pub fn read(self, disk: &dyn Disk) -> impl Iterator<Item = Result<Entry>> {
        let (mut span_at, mut span, mut span_last) = (Mark::default(), Vec::new(), None);
        (0..self.locations.len()).map(move |place| {
            let (location, index) = (self.locations[place], self.after + 1 + place as i32);
            if span_last < Some(place) {
                let is_near = |[a, b]: &&[Location; 2]| {
                    b.at.0.checked_sub(a.end().0).is_some_and(|gap| gap <= READ_GAP_BYTES_MAX)
                };
                let last = place + self.locations[place..].array_windows().take_while(is_near).count();
                span.resize((self.locations[last].end().0 - location.at.0) as usize, 0);
                disk.read(location.at, &mut span).map_err(|_| damaged(self.case, index, location))?;
                (span_at, span_last) = (location.at, Some(last));
            }
            decode_entry(&span[(location.at.0 - span_at.0) as usize..], self.case, index, location)
        })
    }
}

fn damaged(case: CaseId, index: i32, location: Location) -> Refusal {
    refusal!(Damaged, "entry {index} of {case} is damaged at {}", location.at)
}

fn decode_entry(mut bytes: &[u8], case: CaseId, index: i32, location: Location) -> Result<Entry> {
    let entry = match split_record(&mut bytes).and_then(|(_, body)| Record::decode(body)) {
        Some(Record::Entry(stored) | Record::Mend(stored)) if (stored.case, stored.position.index) == (case, index) => {
            stored.to_entry().ok()
        }
        _ => None,
    };
    entry.ok_or_else(|| damaged(case, index, location))
}

impl Store {
    /// Applies the entry's act and appends the entry, or refuses it and changes nothing. Returns whether the case's
    /// state changed. The manager gives the `retry` under which a repeat is to find this entry.
    pub fn append(&mut self, entry: &Entry, act: &Act, retry: Option<RetryKey>) -> Result<bool> {
        let case = self.existing(entry.case)?;
        require!(case.incomplete.is_none(), Recovering, "entries of {} are missing here", entry.case);
        entry.check_follows(case.tail, case.received_at)?;
        let stamp_is_held = self.holds_stamp(entry.case, act)?;
        let changes_state = self.apply(entry, act, stamp_is_held)?;
        let location = self.log.append(&Record::Entry(StoredEntry::new(entry, retry)));
        self.index_entry(&StoredEntry::new(entry, retry), location, changes_state)?;
        self.appended += 1;
        Ok(changes_state)
    }

    pub(super) fn holds_stamp(&mut self, case: CaseId, act: &Act) -> Result<bool> {
        act.stamp.filter(|_| act.may_answer_full_case()).map_or(Ok(false), |stamp| self.holds(case, stamp))
    }

    pub(super) fn apply(&mut self, entry: &Entry, act: &Act, stamp_is_held: bool) -> Result<bool> {
        let state = &mut self.existing(entry.case)?.state;
        let (known, expiry) = (state.participants.len(), state.expiry());
        let changes_state = state.apply(act, Context { entry, stamp_is_held })?.changes_state();
        if changes_state {
            let listings = Self::listings(state, known, expiry);
            self.list(listings);
        }
        Ok(changes_state)
    }

    pub(super) fn index_entry(
        &mut self,
        entry: &StoredEntry<'_>,
        location: Location,
        changes_state: bool,
    ) -> Result<()> {
        let case = self.cases.applied(entry.case)?;
        (case.tail, case.received_at) = (entry.position, entry.received_at);
        case.recent.push((location, Some(entry.position.hash)));
        self.retries.extend(entry.retry.map(|retry| (retry, (location.at, entry.case, entry.position.index))));
        self.trailing.bytes += location.bytes as usize;
        self.note_change(entry.case, location.at, changes_state);
        Ok(())
    }

    /// The entry that was appended under `retry`, which is made from `id`.
    pub fn retried(&mut self, retry: RetryKey, id: &str) -> Result<Option<Entry>> {
        let (case, index) = match self.retries.get(&retry) {
            Some((_, case, index)) => (*case, *index),
            None => {
                let Some(row) = self.index.get(&key::retry(retry))? else { return Ok(None) };
                read_retry_row(&row).ok_or_else(damaged_index)?
            }
        };
        // An entry that came back from a peer and did not fit has left its key behind.
        let is_held = self.case(case)?.is_some_and(|case| index <= case.tail.index);
        let stored = is_held.then(|| self.entry(case, index)).transpose()?;
        Ok(stored.filter(|entry| entry.object_id == id))
    }

    pub fn entry(&mut self, case: CaseId, index: i32) -> Result<Entry> {
        self.read_entry(case, index)?.or_else(|damage| self.note_damage(case, index, &damage).and(Err(damage)))
    }

    /// The inner error is damage.
    pub(super) fn read_entry(&mut self, case: CaseId, index: i32) -> Result<Result<Entry>> {
        let location = self.plan(case, index - 1, index, 0)?.locations.pop();
        let location = location.ok_or_else(|| refusal!(PastTail, "{case} has no entry {index}"))?;
        let bytes = self.log.read(location).map_err(|_| damaged(case, index, location));
        Ok(bytes.and_then(|bytes| decode_entry(&bytes, case, index, location)))
    }

    /// The position at `index`, if the case reaches it.
    pub fn position_at(&mut self, id: CaseId, index: i32) -> Result<Option<Position>> {
        let case = self.existing(id)?;
        let known = [Some(case.tail), case.confirmed].into_iter().flatten().find(|known| known.index == index);
        if known.is_some() || !(-1..case.tail.index).contains(&index) {
            return Ok(known);
        }
        let recent =
            usize::try_from(i64::from(index) - case.first_recent()).ok().and_then(|place| case.recent[place].1);
        let position = match recent {
            Some(hash) => Position { index, hash },
            None if index == -1 => case.state.seed.genesis(),
            None => self
                .entry(id, index)
                .map(|entry| entry.position().hash)
                .or_else(|_| self.expected_hash(id, index))
                .map(|hash| Position { index, hash })?,
        };
        self.existing(id)?.confirmed = Some(position);
        Ok(Some(position))
    }

    pub fn holds(&mut self, case: CaseId, position: Position) -> Result<bool> {
        Ok(self.position_at(case, position.index)? == Some(position))
    }

    /// How `position` stands against the chain as if it ended at `horizon`.
    pub fn standing(&mut self, case: CaseId, position: Position, horizon: Position) -> Result<Standing> {
        Ok(match position {
            _ if position == horizon => Standing::AtTail,
            _ if position.index < horizon.index && self.holds(case, position)? => Standing::Lag,
            _ => Standing::Split,
        })
    }

    /// Plans to read the entries after `after` and up to `through`: as many as fit in `bytes_max`, and at least one.
    pub fn plan(&mut self, id: CaseId, after: i32, through: i32, bytes_max: usize) -> Result<Plan> {
        let index = self.index.clone();
        let case = self.existing(id)?;
        let wanted = usize::try_from(i64::from(through.min(case.tail.index)) - i64::from(after)).unwrap_or(0);
        let (mut plan, mut bytes) = (Plan { case: id, after, locations: Vec::new() }, 0);
        while plan.locations.len() < wanted {
            let next = plan.through() + 1;
            let run: Vec<Location>;
            let locations: &mut dyn Iterator<Item = &Location> =
                match usize::try_from(i64::from(next) - case.first_recent()) {
                    Ok(place) => &mut case.recent[place..].iter().map(|(location, _)| location),
                    Err(_) => {
                        let row = index.last(
                            &key::locations(id, case.generation, 0),
                            &key::locations(id, case.generation, next),
                        )?;
                        let (key, row) = row.unwrap_or_default();
                        let first = key.last_chunk().map_or(0, |first| i32::from_be_bytes(*first));
                        run = decode(&row)?;
                        let rest = run.get((next - first) as usize..).filter(|rest| !rest.is_empty());
                        &mut rest.ok_or_else(damaged_index)?.iter()
                    }
                };
            for location in locations.take(wanted - plan.locations.len()) {
                let location = case.mended.get(&(plan.through() + 1)).unwrap_or(location);
                bytes += location.bytes as usize;
                if bytes > bytes_max && !plan.is_empty() {
                    return Ok(plan);
                }
                plan.locations.push(*location);
            }
        }
        Ok(plan)
    }

    /// The case's state as it was after the entry at `index`.
    pub fn state_at(&mut self, id: CaseId, index: i32) -> Result<Arc<CaseState>> {
        let case = self.existing(id)?;
        let milestones =
            case.state.milestones[..case.state.milestones.partition_point(|milestone| *milestone <= index)].to_vec();
        let (name, mut then) = ((id, case.generation, milestones.len()), CaseState::new(case.state.seed.clone()));
        if let Some(known) = self.past_states.0.get(&name) {
            return Ok(known.clone());
        }
        for milestone in milestones {
            let entry = self.entry(id, milestone)?;
            then.apply(&Act::of_stored(&entry)?, Context { entry: &entry, stamp_is_held: true })?;
        }
        let then = Arc::new(then);
        self.past_states.0.insert(name, then.clone());
        Ok(then)
    }
}
