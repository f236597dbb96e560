//! Putting an entry at the end of a case's chain, and signing it. Both take the gate's permit.

use caseledger_shared::{
    case::{Act, Draft, Semantic},
    chain::{CaseId, Entry, EntryFields, Now, Position, Time},
    refusal,
    refusal::Result,
    store::RetryKey,
};

use super::{Manager, gate::Permit};

/// The entry that holds `draft` and follows `tail`.
pub(super) fn seal(semantic: Semantic, draft: Draft, tail: Position, received_at: Time) -> Result<(Entry, Act)> {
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

impl Manager {
    /// Returns whether the case's state changed.
    pub(super) fn append(
        &mut self,
        permit: &Permit,
        entry: &Entry,
        act: &Act,
        retry: Option<RetryKey>,
    ) -> Result<bool> {
        debug_assert_eq!(permit.case(), entry.case);
        let changes_state = self.base.store.append(entry, act, retry)?;
        self.follow_case(entry.case, changes_state).map(|()| changes_state)
    }

    pub(super) fn sign_what_is_due(&mut self, now: Now) -> Result<()> {
        // The cases stay due until the gate opens.
        if !self.is_gate_open() {
            return Ok(());
        }
        for (case, position) in self.base.due_to_sign(now)? {
            match self.permit(case, now)? {
                Some(permit) => self.base.sign(permit.case(), position)?,
                None => self.base.put_off_signing(case),
            }
        }
        Ok(())
    }

    /// Does what follows from a new entry, whichever manager wrote it.
    pub(super) fn follow_case(&mut self, id: CaseId, changes_state: bool) -> Result<()> {
        if changes_state && let Some(case) = self.base.store.case(id)? {
            self.expiries.extend(case.state.expiry().map(|end| (end, id)));
            self.links.follow_participants(&case.state);
        }
        self.links.case_moved(id);
        if changes_state {
            // Another manager may have taken the case's last missing entry back.
            self.links.resume_case(id);
        }
        Ok(())
    }
}
