//! Admitting an act: retries, the manager's own checks, the entry, and the receipt.

use caseledger_shared::{
    case::{Act, Deed, Draft, Semantic, not_found},
    chain::{ActorId, CaseId, Entry, EntryFields, Now, Position, Standing, Time},
    core::LinkId,
    protocol::{Receipt, Submission},
    refusal,
    refusal::{Reason, Refusal, Result, quote},
    require,
    store::RetryKey,
};

use super::Manager;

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
    /// Judges the acts in order. `link` is the one that they came over, if a node forwarded them.
    pub fn submit(
        &mut self,
        sender: &ActorId,
        link: Option<LinkId>,
        acts: Vec<Submission>,
        now: Now,
    ) -> Vec<Result<Receipt>> {
        let judge = |Submission { case, draft, stamped_by_node }| {
            let result = draft.and_then(|draft| self.submit_one(sender, link.filter(|_| stamped_by_node), draft, now));
            result.map_err(|refusal| self.with_stamp_to_paste(refusal, case, sender))
        };
        acts.into_iter().map(judge).collect()
    }

    fn submit_one(&mut self, sender: &ActorId, stamper: Option<LinkId>, draft: Draft, now: Now) -> Result<Receipt> {
        let (case, stamp, retry) = (draft.case, draft.act.stamp, RetryKey::new(sender, &draft.act.id));
        self.check_may_write(case, sender, now)?;
        if let Some(first) = self.base.store.retried(retry, &draft.act.id)? {
            require!(
                first.case == case && draft.repeats(&first.payload),
                IdReused,
                "the id {} was used for a different act; a new act needs a new id",
                quote(&draft.act.id)
            );
            let stamp = Act::stamp_of(&first);
            let is_held = stamp.map(|stamp| self.base.store.holds(case, stamp)).transpose()?;
            return self.receipt(sender, first, stamp.zip(is_held), true);
        }
        let admitted = self.admit(sender, draft, retry, now);
        // The stamp is a statement of position whatever becomes of the act, and never decides what does.
        let standing = stamp.map(|stamp| self.handle_stamp(case, sender, stamper, stamp, now)).transpose();
        let is_held = standing.ok().flatten().flatten().map(|standing| standing != Standing::Split);
        let (entry, recorded) = admitted?;
        // The manager's own stamp is its tail.
        self.receipt(sender, entry, recorded.zip(is_held.or(stamp.is_none().then_some(true))), false)
    }

    /// Returns the act's entry, and the stamp that it records.
    fn admit(
        &mut self,
        sender: &ActorId,
        mut draft: Draft,
        retry: RetryKey,
        now: Now,
    ) -> Result<(Entry, Option<Position>)> {
        let id = draft.case;
        self.end_embargo_if_due(id, now)?;
        self.update_members_key(id, sender, now)?;
        let is_operator = sender == self.base.actor();
        let case = self.base.store.case(id)?.ok_or_else(|| not_found(id))?;
        if is_operator && draft.takes_stamp() {
            draft.stamp(case.tail)?;
        }
        let (semantic, tail, received_at) =
            (case.state.classify(&draft.act)?, case.tail, now.wall.max(case.received_at));
        require!(
            !(is_operator && case.state.is_managers_own(&draft.act)),
            NotAllowed,
            "the manager writes {semantic} of its own accord; nobody submits it"
        );
        let embargo_id = match &draft.act.deed {
            Deed::Invite { invitee, .. } => {
                require!(
                    self.seatable(invitee).is_some(),
                    UnknownObject,
                    "{invitee} is not enrolled with this manager, or is revoked"
                );
                ""
            }
            Deed::ProposeEmbargo { id, .. } => id,
            _ => "",
        };
        require!(
            !id.reserves(&draft.act.id) && !id.reserves(embargo_id),
            NotAllowed,
            "ids under {id}/manager/ are the manager's"
        );
        let (entry, act) = seal(semantic, draft, tail, received_at)?;
        if self.append(&entry, &act, Some(retry))? {
            self.do_duties(id, now)?;
        }
        Ok((entry, act.stamp))
    }

    /// Returns whether the case's state changed.
    pub(super) fn append(&mut self, entry: &Entry, act: &Act, retry: Option<RetryKey>) -> Result<bool> {
        let changes_state = self.base.store.append(entry, act, retry)?;
        self.follow_case(entry.case, changes_state).map(|()| changes_state)
    }

    /// Does what follows from a new entry, whichever manager wrote it.
    pub(super) fn follow_case(&mut self, id: CaseId, changes_state: bool) -> Result<()> {
        if changes_state && let Some(case) = self.base.store.case(id)? {
            self.expiries.extend(case.state.expiry().map(|end| (end, id)));
            self.links.follow_participants(&case.state);
        }
        self.links.case_moved(id);
        Ok(())
    }

    /// `stamp` comes with whether the ledger holds it.
    fn receipt(
        &mut self,
        sender: &ActorId,
        entry: Entry,
        stamp: Option<(Position, bool)>,
        duplicate: bool,
    ) -> Result<Receipt> {
        let horizon = self.base.store.case(entry.case)?.and_then(|case| case.horizon(sender));
        let position = Some(entry.position()).filter(|own| horizon.is_some_and(|horizon| own.index <= horizon.index));
        let standing = position.and(stamp).map(|(stamp, is_held)| match is_held && stamp.index < entry.index {
            true if stamp == entry.predecessor() => Standing::AtTail,
            true => Standing::Lag,
            false => Standing::Split,
        });
        Ok(Receipt { id: entry.into_fields().object_id, position, standing, duplicate })
    }

    fn with_stamp_to_paste(&mut self, mut refusal: Refusal, case: Option<CaseId>, sender: &ActorId) -> Refusal {
        if refusal.reason == Reason::BadStamp
            && let Some(Ok((_, horizon))) = case.map(|case| self.base.store.visible(case, sender))
        {
            refusal.message += &format!(r#"; if you have read this far, add "ledgerPosition":{horizon}"#);
        }
        refusal
    }
}
