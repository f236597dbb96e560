//! Appending entries, finding them and reading them back.

use std::sync::Arc;

use caseledger_shared::{
    case::{Act, Context, Semantic},
    chain::{CaseId, Entry, Position, Standing},
    refusal,
    refusal::{Reason, Result},
    require,
};
use caseledger_store::Location;

use super::{
    CaseStore,
    error::{damaged_index, disk_failure, unless_damaged},
    index_key::{self, decode},
    lookup::Listed,
    read_plan::{ReadPlan, decode_entry, unread},
    record::{Record, RetryKey, StoredEntry},
    work,
};

const PAGE_BYTES: usize = 512 << 10;

impl CaseStore {
    /// Applies the entry's act and appends the entry, or refuses it and changes nothing. Returns whether the case's
    /// state changed. The manager gives the `retry` under which a repeat is to find this entry.
    pub fn append(&mut self, entry: &Entry, act: &Act, retry: Option<RetryKey>) -> Result<bool> {
        let case = self.existing(entry.case)?;
        require!(case.incomplete.is_none(), Recovering, "entries of {} are missing here", entry.case);
        entry.check_follows(case.tail, case.received_at)?;
        let stamp_is_held = self.holds_stamp(entry.case, act)?;
        let changes_state = self.apply(entry, act, stamp_is_held)?;
        let location = self.log.append(|out| Record::Entry(StoredEntry::new(entry, retry)).encode(out));
        self.index_entry(&StoredEntry::new(entry, retry), location, changes_state)?;
        self.appended += 1;
        Ok(changes_state)
    }

    pub(super) fn holds_stamp(&mut self, case: CaseId, act: &Act) -> Result<bool> {
        act.stamp.filter(|_| act.may_answer_full_case()).map_or(Ok(false), |stamp| self.holds(case, stamp))
    }

    pub(super) fn apply(&mut self, entry: &Entry, act: &Act, stamp_is_held: bool) -> Result<bool> {
        self.count_work(work::APPEND);
        let state = Arc::make_mut(&mut self.existing(entry.case)?.state);
        // `apply` refuses an entry whose type is not that of its act.
        let listed = entry.semantic_type.parse().is_ok_and(Semantic::changes_state).then(|| Listed::of(state));
        state.apply(act, Context { entry, stamp_is_held })?;
        let Some(listed) = listed else { return Ok(false) };
        let (rows, participants) = (listed.rows_to_reach(state), state.participants.len() as u64);
        self.count_work(work::SCAN + participants / 4);
        self.add_rows(rows);
        self.keep_state_if_due(entry);
        Ok(true)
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
        self.retries.add(entry);
        self.trailing.bytes += location.bytes as usize;
        self.note_change(entry.case, location.at, changes_state);
        Ok(())
    }

    /// The entry that was appended under `retry`, which is made from `id`.
    pub fn retried(&mut self, retry: RetryKey, id: &str) -> Result<Option<Entry>> {
        let Some((case, index)) = self.retries.find(retry)? else { return Ok(None) };
        // An entry that came back from a peer and did not fit has left its key behind.
        let is_held = self.case(case)?.is_some_and(|case| index <= case.tail.index);
        let stored = is_held.then(|| self.entry(case, index)).transpose()?;
        Ok(stored.filter(|entry| entry.object_id == id))
    }

    /// Damage that it finds is noted, so that a peer is asked for a copy.
    pub(crate) fn entry(&mut self, case: CaseId, index: i32) -> Result<Entry> {
        self.read_entry(case, index)?.or_else(|damage| self.note_damage(case, index, &damage).and(Err(damage)))
    }

    /// The inner error is damage.
    pub(super) fn read_entry(&mut self, case: CaseId, index: i32) -> Result<Result<Entry>> {
        let location = self.plan(case, index - 1, index, 0)?.locations.pop();
        let location = location.ok_or_else(|| refusal!(PastTail, "{case} has no entry {index}"))?;
        self.count_work(work::reading(location.bytes as usize));
        let bytes = self.log.read(location).map_err(|error| unread(error, case, index, location));
        match bytes.and_then(|bytes| decode_entry(&bytes, case, index, location)) {
            Err(failure) if failure.reason != Reason::Damaged => Err(failure),
            read => Ok(read),
        }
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
            None => match unless_damaged(self.entry(id, index))? {
                Some(entry) => entry.position(),
                None => Position { index, hash: self.expected_hash(id, index)? },
            },
        };
        self.existing(id)?.confirmed = Some(position);
        Ok(Some(position))
    }

    /// Whether the position is on the case's chain.
    pub fn holds(&mut self, case: CaseId, position: Position) -> Result<bool> {
        Ok(self.position_at(case, position.index)? == Some(position))
    }

    /// How `position` stands against the chain as if it ended at `cut_off`.
    pub(crate) fn standing(&mut self, case: CaseId, position: Position, cut_off: Position) -> Result<Standing> {
        Ok(match position {
            _ if position == cut_off => Standing::AtTail,
            _ if position.index < cut_off.index && self.holds(case, position)? => Standing::Lag,
            _ => Standing::Split,
        })
    }

    /// Plans to read the entries after `after` and up to `through`: as many as fit in `bytes_max`, and at least one.
    pub(crate) fn plan(&mut self, id: CaseId, after: i32, through: i32, bytes_max: usize) -> Result<ReadPlan> {
        let index = self.index.clone();
        let case = self.existing(id)?;
        if i64::from(after) + 1 < case.first_recent() {
            self.count_work(work::SCAN);
        }
        let case = self.existing(id)?;
        let wanted = usize::try_from(i64::from(through.min(case.tail.index)) - i64::from(after)).unwrap_or(0);
        let (mut plan, mut bytes) = (ReadPlan { case: id, after, locations: Vec::new() }, 0);
        while plan.locations.len() < wanted {
            let next = plan.through() + 1;
            let run: Vec<Location>;
            let locations: &mut dyn Iterator<Item = &Location> =
                match usize::try_from(i64::from(next) - case.first_recent()) {
                    Ok(place) => &mut case.recent[place..].iter().map(|(location, _)| location),
                    Err(_) => {
                        let row = index
                            .last(
                                &index_key::locations(id, case.generation, 0),
                                &index_key::locations(id, case.generation, next),
                            )
                            .map_err(disk_failure)?;
                        let (key, row) = row.unwrap_or_default();
                        let first = key.last_chunk().map_or(0, |first| i32::from_be_bytes(*first));
                        run = decode(&row)?;
                        let rest = run.get((next - first) as usize..).filter(|rest| !rest.is_empty());
                        &mut rest.ok_or_else(damaged_index)?.iter()
                    }
                };
            for location in locations.take(wanted - plan.locations.len()) {
                let location = case.repaired.get(&(plan.through() + 1)).unwrap_or(location);
                bytes += location.bytes as usize;
                if bytes > bytes_max && !plan.is_empty() {
                    return Ok(plan);
                }
                plan.locations.push(*location);
            }
        }
        Ok(plan)
    }

    /// Like [`CaseStore::plan`], for all of those entries, a page at a time.
    pub(crate) fn plan_pages(&mut self, id: CaseId, mut after: i32, through: i32) -> Result<Vec<ReadPlan>> {
        let mut pages = Vec::new();
        loop {
            let page = self.plan(id, after, through, PAGE_BYTES)?;
            if page.is_empty() {
                return Ok(pages);
            }
            after = page.through();
            pages.push(page);
        }
    }
}
