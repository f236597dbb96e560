//! Who sees what. Every call, link and page gets a case's entries, state and signatures from here.
//!
//! The rule itself is [`CaseState::cut_off`]: an active participant sees everything, and one that has left, been
//! removed or not agreed to the embargo sees up to the entry that made it inactive. This file applies that to every
//! read.

use caseledger_shared::{
    case::{CaseState, Invitation, Participant, PresentEmbargo, Version, not_found},
    chain::{ActorId, CaseId, Position, Seed, Standing},
    identity::{Manifest, Validation},
    messages::Fetch,
    refusal::Result,
};

use crate::{
    forks::Forks,
    keys::Keys,
    schema::{Kind, Prefix},
    store::{Case, CaseStore, ReadPlan},
    validations::{Signed, Validations},
};

/// One case, as one actor may see it. Nothing that it gives lies past the actor's cut-off, except
/// [`CaseView::present_embargo`].
///
/// ```
/// # use caseledger_ledger::{Ledger, ReadPlan};
/// # use caseledger_shared::{chain::{ActorId, CaseId}, refusal::Result};
/// fn replay(ledger: &mut Ledger, case: CaseId, caller: &ActorId) -> Result<ReadPlan> {
///     ledger.view(case, caller)?.plan(-1, 99, 4096)
/// }
/// ```
///
/// There is no way to plan a read but through a view:
///
/// ```compile_fail,E0624
/// # use caseledger_ledger::{Ledger, ReadPlan};
/// # use caseledger_shared::{chain::CaseId, refusal::Result};
/// fn replay(ledger: &mut Ledger, case: CaseId) -> Result<ReadPlan> {
///     ledger.store.plan(case, -1, 99, 4096)
/// }
/// ```
///
/// Nor can a read get at the store's own entries or states:
///
/// ```compile_fail,E0596
/// # use caseledger_ledger::{Core, Reader};
/// # use caseledger_shared::chain::CaseId;
/// fn read<C: Core>(reader: &mut Reader<'_, C>, case: CaseId) {
///     reader.ledger().store.unfiltered().entry(case, 0).unwrap();
/// }
/// ```
pub struct CaseView<'a> {
    store: &'a mut CaseStore,
    keys: &'a Keys,
    case: CaseId,
    actor: &'a ActorId,
    cut_off: Position,
    generation: u32,
}

impl<'a> CaseView<'a> {
    pub(crate) fn open(store: &'a mut CaseStore, keys: &'a Keys, case: CaseId, actor: &'a ActorId) -> Result<Self> {
        let (generation, cut_off) = store.visible(case, actor).map(|(case, cut_off)| (case.generation, cut_off))?;
        Ok(Self { store, keys, case, actor, cut_off, generation })
    }

    pub(crate) fn try_open(
        store: &'a mut CaseStore,
        keys: &'a Keys,
        case: CaseId,
        actor: &'a ActorId,
    ) -> Result<Option<Self>> {
        let shown = store.case(case)?.and_then(|case| Some((case.generation, case.cut_off(actor)?)));
        Ok(shown.map(|(generation, cut_off)| Self { store, keys, case, actor, cut_off, generation }))
    }

    /// The last entry that the actor may see. For an active participant, that is the tail.
    pub fn cut_off(&self) -> Position {
        self.cut_off
    }

    /// Whether the cut-off moves with the tail.
    pub fn is_active(&mut self) -> Result<bool> {
        let actor = self.actor;
        Ok(self.whole()?.state.participant(actor).is_some_and(Participant::is_active))
    }

    /// Changes whenever entries of the case are set aside.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    fn whole(&mut self) -> Result<&Case> {
        self.store.case(self.case)?.ok_or_else(|| not_found(self.case))
    }

    pub fn seed(&mut self) -> Result<Seed> {
        Ok(self.whole()?.state.seed.clone())
    }

    /// Shows `look` the case's state as it was at the cut-off.
    pub fn with_state<T>(&mut self, look: impl FnOnce(&CaseState) -> T) -> Result<T> {
        let cut_off = self.cut_off.index;
        let present = self.whole()?.state.clone();
        self.store.count_work((present.participants.len() + present.reports.len()) as u64);
        if present.milestones.last().is_none_or(|last| *last <= cut_off) {
            return Ok(look(&present));
        }
        Ok(look(&self.store.shown_state_at(self.case, cut_off)?))
    }

    /// When the embargo that binds the actor ends. An inactive participant is told this from past its cut-off.
    pub fn present_embargo(&mut self) -> Result<Option<PresentEmbargo>> {
        let actor = self.actor;
        Ok(self.whole()?.state.present_embargo(actor))
    }

    /// Plans to read the entries after `after` and up to `through`: as many as fit in `bytes_max`, and at least one.
    pub fn plan(&mut self, after: i32, through: i32, bytes_max: usize) -> Result<ReadPlan> {
        self.store.plan(self.case, after, through.min(self.cut_off.index), bytes_max)
    }

    /// The last entry that can be read on from `after`, before any that is known to be damaged.
    pub fn readable_after(&mut self, after: i32) -> Result<i32> {
        Ok(self.whole()?.readable_after(after).min(self.cut_off.index))
    }

    /// One plan for each of the first entries that were asked for, from the highest down.
    pub fn plan_fetch(&mut self, highest: i32, count: u32) -> Result<Vec<ReadPlan>> {
        if highest > self.cut_off.index {
            return Ok(Vec::new());
        }
        self.store.plan_downwards(Fetch { case: self.case, highest, count })
    }

    /// The next page of the entries that a replica has set aside, and the token to go on from. They were sent to the
    /// replica's own actor, and only it is shown them.
    pub fn plan_set_aside(&self, after: &str) -> Result<Option<(String, ReadPlan)>> {
        if self.actor == self.keys.actor() { self.store.plan_set_aside(self.case, after) } else { Ok(None) }
    }

    pub fn holds(&mut self, position: Position) -> Result<bool> {
        Ok(position.index <= self.cut_off.index && self.store.holds(self.case, position)?)
    }

    /// How `position` stands against the chain as it was at `end`, or at the cut-off if that is earlier.
    pub fn standing(&mut self, position: Position, end: Position) -> Result<Standing> {
        self.store.standing(self.case, position, end.min(self.cut_off))
    }

    pub fn signed(&mut self) -> Result<Signed> {
        Validations::new(self.store, self.keys).signed(self.case, self.cut_off)
    }

    /// Each with its manifest, if that is at hand.
    pub fn validations(&mut self) -> Result<Vec<(Validation, Option<Manifest>)>> {
        Validations::new(self.store, self.keys).visible_to(self.case, self.actor)
    }

    pub fn validator_count(&mut self) -> Result<usize> {
        let cut_off = self.cut_off.index;
        Ok(self.whole()?.state.validators_at(cut_off).count())
    }

    /// The validators that have not signed the last entry. Only an active participant is told of them.
    pub fn awaited_validators(&mut self) -> Result<Vec<ActorId>> {
        if !self.is_active()? {
            return Ok(Vec::new());
        }
        Validations::new(self.store, self.keys).awaited(self.case)
    }

    pub fn has_fork_evidence(&self) -> Result<bool> {
        Ok(Forks::describe(self.store, self.case)?.is_some())
    }

    /// The next page of the evidence of forks, as lines of an export, and the token to go on from. Only a replica keeps
    /// any, and only its own actor is shown it.
    pub fn evidence(&self, after: &str) -> Result<Option<(String, Vec<String>)>> {
        if self.actor != self.keys.actor() {
            return Ok(None);
        }
        Ok(self.store.scan(&Prefix::of_case(Kind::Evidence, self.case), after, 1)?.pop())
    }
}

/// What an actor is asked in a case. An invitee sees this before it sees any entry.
#[derive(Default)]
pub struct Invitations<'a> {
    pub open: Vec<Invitation<'a>>,
    /// The embargo that last bound the actor, if it is no longer active and that embargo has ended.
    pub ended_embargo: Option<&'a Version>,
}

impl<'a> Invitations<'a> {
    pub(crate) fn of(store: &'a mut CaseStore, case: CaseId, actor: &ActorId) -> Result<Self> {
        Ok(match store.case(case)?.filter(|case| case.is_shown_to(actor)) {
            Some(case) => Self { open: case.state.invitations(actor), ended_embargo: case.state.ended_embargo(actor) },
            None => Self::default(),
        })
    }
}
