//! Setting entries aside, when a replica's chain has split from the canonical one. They stay in the log.

use caseledger_shared::{
    case::CaseState,
    chain::{CaseId, Position, Seed},
    refusal::{Reason, Result},
};
use caseledger_store::LogOffset;
use serde::{Deserialize, Serialize};

use super::{
    CaseStore,
    case::Incomplete,
    lookup::{Listed, rows_to_remove},
    metadata::to_json,
    past_states,
    read_plan::ReadPlan,
    record::Record,
};
use crate::schema::{Key, Kind, Prefix};

/// A run of entries that was taken off the chain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetAside {
    pub first_index: i32,
    pub last: Position,
}

impl CaseStore {
    /// Sets aside the entries after `keep`, and takes the case's state back to there. `seed` is the case's own,
    /// unless no entry is kept.
    pub fn rewind(&mut self, seed: Seed, keep: i32) -> Result<()> {
        // Everything that can fail is done before the record joins the log.
        self.index_rewind(seed.clone(), keep, self.end())?;
        let location = self.log.append(|out| Record::Rewind { seed: seed.clone(), keep }.encode(out));
        self.note_change(seed.case, location.at, true);
        Ok(())
    }

    pub(super) fn index_rewind(&mut self, seed: Seed, keep: i32, at: LogOffset) -> Result<()> {
        let id = seed.case;
        // Replaying a damaged log can come to a rewind before the entries below it are back.
        let case = self.existing(id)?;
        let mut incomplete = case.incomplete.filter(|incomplete| incomplete.applied.index < keep);
        let (state, tail, received_at) = match keep {
            -1 => (CaseState::new(seed.clone()), seed.genesis(), seed.published),
            _ if incomplete.is_some() => {
                let (state, received_at) = ((*case.state).clone(), case.received_at);
                (state, Position { index: keep, hash: self.expected_hash(id, keep)? }, received_at)
            }
            _ => match self.entry(id, keep).and_then(|last| Ok((self.state_at(id, keep)?, last))) {
                Ok((state, last)) => (state, last.position(), last.received_at),
                // The state is worked out afresh once the damaged entries are back.
                Err(refusal) if refusal.reason == Reason::Damaged => {
                    incomplete = Some(Incomplete { applied: seed.genesis(), is_unvouched: false });
                    let tail = Position { index: keep, hash: self.expected_hash(id, keep)? };
                    (CaseState::new(seed.clone()), tail, seed.published)
                }
                Err(refusal) => return Err(refusal),
            },
        };
        let kept = self.plan(id, -1, keep, usize::MAX)?;
        let (last, generation) = self.existing(id).map(|case| (case.tail, case.generation + 1))?;
        let mut rows = Vec::new();
        for page in self.plan_pages(id, keep, last.index)? {
            let key = Key::SetAsidePage(id, generation, page.after + 1);
            rows.push((key.to_string(), to_json(&(page.after, &page.locations))));
        }
        if keep < last.index {
            rows.push((Key::SetAside(id, generation).to_string(), to_json(&SetAside { first_index: keep + 1, last })));
        }
        let case = self.existing(id)?;
        let before = std::mem::replace(&mut case.state, state.into());
        rows.extend(rows_to_remove(&before));
        rows.extend(past_states::rows_to_remove(&before, keep));
        rows.extend(Listed::default().rows_to_reach(&case.state));
        (case.tail, case.received_at, case.generation, case.confirmed) = (tail, received_at, generation, None);
        case.recent = kept.locations.into_iter().map(|location| (location, None)).collect();
        case.missing = case
            .missing
            .iter()
            .map(|(last, first)| (keep.min(*last), *first))
            .filter(|(last, first)| first <= last)
            .collect();
        (case.incomplete, case.repaired) = (incomplete, Default::default());
        if incomplete.is_some() {
            rows.push((Key::Missing(id).to_string(), to_json(&id)));
        } else if case.missing.is_empty() && self.to_repair.remove(&id) {
            rows.push((Key::Missing(id).to_string(), Vec::new()));
        }
        self.note_change(id, at, true);
        self.add_rows(rows);
        Ok(())
    }

    pub fn set_aside(&self, case: CaseId) -> Result<Vec<SetAside>> {
        Ok(self.scan(&Prefix::of_case(Kind::SetAside, case), "", 100)?.into_iter().map(|(_, run)| run).collect())
    }

    /// The next page of the entries that were set aside, and the token to go on from.
    pub(crate) fn plan_set_aside(&self, case: CaseId, after: &str) -> Result<Option<(String, ReadPlan)>> {
        let page = self.scan(&Prefix::of_case(Kind::SetAsidePage, case), after, 1)?.pop();
        Ok(page.map(|(token, (after, locations))| (token, ReadPlan { case, after, locations })))
    }
}
