//! A case's state as it was at an earlier entry, which is what a participant that has been cut off is shown.
//!
//! The index keeps the state at each cut-off, so showing it takes no longer in a long history. In a large case that
//! would take room for every participant at every cut-off. There it keeps one now and then, and a few entries are
//! applied to that.

use caseledger_shared::{
    case::{Access, Act, CaseState, Context},
    chain::{CaseId, Entry},
    refusal::Result,
};
use serde::{Deserialize, Serialize};

use super::{
    CaseStore,
    index_key::{decode, encode},
    metadata::IndexRow,
    work,
};
use crate::schema::{Key, Kind, Prefix, newest_first};

/// A state is kept once there has been one change for every this many participants.
const PARTICIPANTS_PER_CHANGE: usize = 16;

#[derive(Serialize, Deserialize)]
struct Kept<State> {
    /// How many entries had changed it.
    changes: usize,
    state: State,
}

impl CaseStore {
    /// Call it once `entry` has changed its case's state. A state that is not kept is only slower to show.
    pub(super) fn keep_state_if_due(&mut self, entry: &Entry) {
        let Ok(state) = self.cases.applied(entry.case).map(|case| case.state.clone()) else { return };
        if !state.participants.iter().any(|participant| participant.access == Access::Through(entry.position())) {
            return;
        }
        let last = self.last_kept::<()>(entry.case, entry.index).ok().flatten().map_or(0, |kept| kept.changes);
        let changes = state.milestones.len();
        if changes.saturating_sub(last) * PARTICIPANTS_PER_CHANGE >= state.participants.len() {
            let kept = encode(&Kept { changes, state: state.without_history() });
            self.count_work(work::reading(kept.len()));
            self.add_rows(vec![(Key::PastState(entry.case, entry.index).to_string(), kept)]);
        }
    }

    /// The last that was kept at or before `index`.
    fn last_kept<State: for<'de> Deserialize<'de>>(&self, case: CaseId, index: i32) -> Result<Option<Kept<State>>> {
        self.count_work(work::SCAN);
        let after = index.checked_add(1).map(newest_first).unwrap_or_default();
        Ok(self
            .metadata
            .scan(Prefix::of_case(Kind::PastState, case).as_str(), &after, 1, decode)?
            .pop()
            .map(|(_, kept)| kept))
    }

    /// The state after the entry at `index`, [without its history](CaseState::without_history).
    pub(crate) fn shown_state_at(&mut self, id: CaseId, index: i32) -> Result<CaseState> {
        match self.last_kept(id, index)? {
            Some(kept) => self.apply_up_to(index, kept),
            None => self.state_at(id, index),
        }
    }

    /// The whole state after the entry at `index`. It takes time in proportion to the history.
    pub(super) fn state_at(&mut self, id: CaseId, index: i32) -> Result<CaseState> {
        let state = CaseState::new(self.existing(id)?.state.seed.clone());
        self.apply_up_to(index, Kept { changes: 0, state })
    }

    fn apply_up_to(&mut self, index: i32, Kept { changes, mut state }: Kept<CaseState>) -> Result<CaseState> {
        let present = self.existing(state.seed.case)?.state.clone();
        self.count_work(2 * state.participants.len() as u64);
        for milestone in present.milestones.iter().skip(changes).take_while(|milestone| **milestone <= index) {
            let entry = self.entry(state.seed.case, *milestone)?;
            state.apply(&Act::of_stored(&entry)?, Context { entry: &entry, stamp_is_held: true })?;
        }
        Ok(state)
    }
}

/// What takes away the states that were kept after `keep`, in a history that is given up.
pub(super) fn rows_to_remove(state: &CaseState, keep: i32) -> impl Iterator<Item = IndexRow> {
    let later = state.milestones.iter().filter(move |milestone| **milestone > keep);
    later.map(|milestone| (Key::PastState(state.seed.case, *milestone).to_string(), Vec::new()))
}
