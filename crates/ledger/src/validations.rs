//! Each master's latest validation of each case, and the position that a quorum has reached.

use caseledger_shared::{
    chain::{ActorId, CaseId, Position},
    identity::{Manifest, PublicKey, UncheckedValidation, Validation},
    refusal::Result,
};
use foldhash::{HashMap, HashSet};

use crate::{
    keys::Keys,
    schema::{Key, Kind, Prefix},
    store::{Case, CaseStore, unless_damaged},
};

/// How far a case is signed, as far as one caller may see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signed {
    pub by_manager: Option<Position>,
    pub by_quorum: Option<Position>,
}

/// How a validation relates to this node's copy of its case.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fit {
    /// The case is not here, does not reach that far, or is damaged there.
    Ahead,
    OtherChain,
    /// It says nothing new, or its master is no validator of the case.
    Idle,
    News,
}

/// A validation shows its position, and that its master is in the case.
pub(crate) fn may_see(case: &Case, cut_off: Position, vote: &Validation) -> bool {
    vote.index() <= cut_off.index && case.state.has_validated_with(&vote.master_key, cut_off.index)
}

/// The validations that a store holds. A *vote* is one master's latest.
pub struct Validations<'a> {
    store: &'a mut CaseStore,
    keys: &'a Keys,
}

impl<'a> Validations<'a> {
    pub(crate) fn new(store: &'a mut CaseStore, keys: &'a Keys) -> Self {
        Self { store, keys }
    }

    pub fn vote(&self, case: CaseId, master: &PublicKey) -> Result<Option<Validation>> {
        Ok(self.store.get(Key::Vote(case, *master))?.map(UncheckedValidation::assume_verified))
    }

    pub(crate) fn votes(&self, case: CaseId) -> Result<Vec<Validation>> {
        let votes = self.store.scan_all::<UncheckedValidation>(&Prefix::of_case(Kind::Vote, case))?;
        Ok(votes.into_iter().map(|(_, vote)| vote.assume_verified()).collect())
    }

    /// The master of the case's manager, as its ledger has it.
    pub(crate) fn manager_of(&mut self, case: CaseId) -> Result<Option<PublicKey>> {
        Ok(self.store.case(case)?.and_then(|case| Some(case.state.manager()?.manifest.as_ref()?.master_key)))
    }

    /// The manager's latest validation on this node's chain.
    pub fn managers_vote(&mut self, case: CaseId) -> Result<Option<Validation>> {
        // The pinned master comes first, since the ledger's is the manager's to change.
        match self.vote(case, &self.keys.manager().master_key)? {
            None => self.manager_of(case)?.map_or(Ok(None), |master| self.vote(case, &master)),
            pinned => Ok(pinned),
        }
    }

    pub(crate) fn fit(&mut self, vote: &UncheckedValidation) -> Result<Fit> {
        let Some(case) = self.store.case(vote.case_id)?.filter(|case| case.incomplete.is_none()) else {
            return Ok(Fit::Ahead);
        };
        let is_validator = case.state.has_validated_with(&vote.master_key, i32::MAX);
        if case.state.seed.genesis().hash != vote.genesis_hash {
            return Ok(Fit::OtherChain);
        }
        if vote.index() > case.tail.index {
            return Ok(Fit::Ahead);
        }
        match unless_damaged(self.store.holds(vote.case_id, vote.ledger_position))? {
            Some(true) => {}
            Some(false) => return Ok(Fit::OtherChain),
            None => return Ok(Fit::Ahead),
        }
        let rank = |vote: &UncheckedValidation| (vote.index(), vote.sequence);
        let is_news =
            is_validator && self.vote(vote.case_id, &vote.master_key)?.is_none_or(|held| rank(&held) < rank(vote));
        Ok(if is_news { Fit::News } else { Fit::Idle })
    }

    /// Moves the validated position on, if a quorum has. It never moves back.
    pub(crate) fn tally(&mut self, case: CaseId) -> Result<()> {
        let is_live =
            |vote: &Validation| !self.keys.keyring().of_master(&vote.master_key).is_some_and(Manifest::is_revocation);
        let votes: HashMap<_, _> =
            self.votes(case)?.into_iter().filter(is_live).map(|vote| (vote.master_key, vote.index())).collect();
        let above = self.validated(case)?.map_or(-1, |validated| validated.index);
        let index = self
            .store
            .case(case)?
            .and_then(|case| case.state.validated_index(above, |master| votes.get(master).copied()));
        if let Some(position) = index.map(|index| self.store.position_at(case, index)).transpose()?.flatten() {
            self.store.put(Key::Validated(case), &position);
        }
        Ok(())
    }

    pub fn signed(&mut self, case: CaseId, cut_off: Position) -> Result<Signed> {
        let visible = |position: Position| position.min(cut_off);
        let by_manager = self.managers_vote(case)?.map(|vote| visible(vote.ledger_position));
        Ok(Signed { by_manager, by_quorum: self.validated(case)?.map(visible) })
    }

    /// The validators of the case's last entry that have not signed it. None if the manager is the only one.
    pub(crate) fn awaited(&mut self, id: CaseId) -> Result<Vec<ActorId>> {
        let signed: HashMap<_, _> = self.votes(id)?.into_iter().map(|vote| (vote.master_key, vote.index())).collect();
        let Some(case) = self.store.case(id)? else { return Ok(Vec::new()) };
        let validators: HashSet<_> = case.state.validators_at(case.tail.index).map(|term| term.master).collect();
        let is_awaited = |master: &PublicKey| {
            validators.len() > 1 && validators.contains(master) && signed.get(master) < Some(&case.tail.index)
        };
        let manifests = case.state.participants.iter().filter_map(|seat| seat.manifest.as_ref());
        Ok(manifests
            .filter(|manifest| is_awaited(&manifest.master_key))
            .map(|manifest| manifest.actor.clone())
            .collect())
    }

    /// The validations that `actor` may see, each with its manifest if that is at hand.
    pub(crate) fn visible_to(&mut self, id: CaseId, actor: &ActorId) -> Result<Vec<(Validation, Option<Manifest>)>> {
        let (seed, cut_off) =
            self.store.visible(id, actor).map(|(case, cut_off)| (case.state.seed.clone(), cut_off))?;
        let mut visible = Vec::new();
        for vote in self.votes(id)? {
            if self.store.case(id)?.is_some_and(|case| may_see(case, cut_off, &vote)) {
                visible.push(self.paired(vote)?);
            } else if self.keys.disclosure().signs_cut_offs
                && vote.master_key == self.keys.identity().manifest().master_key
                && self.keys.may_sign()
            {
                visible.push(self.paired(self.keys.identity().validate(&seed, cut_off))?);
            }
        }
        Ok(visible)
    }

    pub(crate) fn paired(&self, vote: Validation) -> Result<(Validation, Option<Manifest>)> {
        let manifest = self.keys.manifest_at(self.store, vote.master_key, vote.sequence)?;
        Ok((vote, manifest))
    }

    pub(crate) fn validated(&self, case: CaseId) -> Result<Option<Position>> {
        self.store.get(Key::Validated(case))
    }

    /// Forgets the validations of entries after `keep`, which are about to be set aside.
    pub(crate) fn drop_votes_after(&mut self, case: CaseId, keep: Position) -> Result<()> {
        for vote in self.votes(case)?.into_iter().filter(|vote| vote.index() > keep.index) {
            if vote.master_key == self.keys.identity().manifest().master_key {
                self.store.put(Key::Abandoned(case), &vote);
            }
            self.store.forget(Key::Vote(case, vote.master_key));
        }
        if self.validated(case)?.is_some_and(|validated| validated.index > keep.index) {
            self.store.forget(Key::Validated(case));
        }
        Ok(())
    }
}
