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
    store::{Case, CaseStore, unless_damaged, work},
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
pub(crate) fn may_see(case: &Case, cut_off: Position, validation: &Validation) -> bool {
    validation.index() <= cut_off.index && case.state.has_validated_with(&validation.master_key, cut_off.index)
}

/// Whether a participant that may not see this validation gets this node's signature on its cut-off.
pub(crate) fn signs_cut_off_in_place_of(keys: &Keys, validation: &Validation) -> bool {
    keys.disclosure().signs_cut_offs
        && validation.master_key == keys.identity().manifest().master_key
        && keys.may_sign()
}

/// The validations that a store holds. A *validation* is one master's latest.
pub struct Validations<'a> {
    store: &'a mut CaseStore,
    keys: &'a Keys,
}

impl<'a> Validations<'a> {
    pub(crate) fn new(store: &'a mut CaseStore, keys: &'a Keys) -> Self {
        Self { store, keys }
    }

    pub fn validation(&self, case: CaseId, master: &PublicKey) -> Result<Option<Validation>> {
        Ok(self.store.get(Key::Validation(case, *master))?.map(UncheckedValidation::assume_verified))
    }

    pub(crate) fn validations(&self, case: CaseId) -> Result<Vec<Validation>> {
        let validations = self.store.scan_all::<UncheckedValidation>(&Prefix::of_case(Kind::Validation, case))?;
        Ok(validations.into_iter().map(|(_, validation)| validation.assume_verified()).collect())
    }

    /// The master of the case's manager, as its ledger has it.
    pub(crate) fn manager_of(&mut self, case: CaseId) -> Result<Option<PublicKey>> {
        Ok(self.store.case(case)?.and_then(|case| Some(case.state.manager()?.manifest.as_ref()?.master_key)))
    }

    /// The manager's latest validation on this node's chain.
    pub fn managers_validation(&mut self, case: CaseId) -> Result<Option<Validation>> {
        // The pinned master comes first, since the ledger's is the manager's to change.
        match self.validation(case, &self.keys.manager().master_key)? {
            None => self.manager_of(case)?.map_or(Ok(None), |master| self.validation(case, &master)),
            pinned => Ok(pinned),
        }
    }

    pub(crate) fn fit(&mut self, validation: &UncheckedValidation) -> Result<Fit> {
        let Some(case) = self.store.case(validation.case_id)?.filter(|case| case.incomplete.is_none()) else {
            return Ok(Fit::Ahead);
        };
        let is_validator = case.state.has_validated_with(&validation.master_key, i32::MAX);
        if case.state.seed.genesis().hash != validation.genesis_hash {
            return Ok(Fit::OtherChain);
        }
        if validation.index() > case.tail.index {
            return Ok(Fit::Ahead);
        }
        match unless_damaged(self.store.holds(validation.case_id, validation.ledger_position))? {
            Some(true) => {}
            Some(false) => return Ok(Fit::OtherChain),
            None => return Ok(Fit::Ahead),
        }
        let rank = |validation: &UncheckedValidation| (validation.index(), validation.sequence);
        let is_news = is_validator
            && self
                .validation(validation.case_id, &validation.master_key)?
                .is_none_or(|held| rank(&held) < rank(validation));
        Ok(if is_news { Fit::News } else { Fit::Idle })
    }

    /// Moves the validated position on, if a quorum has. It never moves back.
    pub(crate) fn tally(&mut self, case: CaseId) -> Result<()> {
        let is_live = |validation: &Validation| {
            !self.keys.keyring().of_master(&validation.master_key).is_some_and(Manifest::is_revocation)
        };
        let validations: HashMap<_, _> = self
            .validations(case)?
            .into_iter()
            .filter(is_live)
            .map(|validation| (validation.master_key, validation.index()))
            .collect();
        let above = self.validated(case)?.map_or(-1, |validated| validated.index);
        let index = self
            .store
            .case(case)?
            .and_then(|case| case.state.validated_index(above, |master| validations.get(master).copied()));
        if let Some(position) = index.map(|index| self.store.position_at(case, index)).transpose()?.flatten() {
            self.store.put(Key::Validated(case), &position);
        }
        Ok(())
    }

    pub fn signed(&mut self, case: CaseId, cut_off: Position) -> Result<Signed> {
        let visible = |position: Position| position.min(cut_off);
        let by_manager = self.managers_validation(case)?.map(|validation| visible(validation.ledger_position));
        Ok(Signed { by_manager, by_quorum: self.validated(case)?.map(visible) })
    }

    /// The validators of the case's last entry that have not signed it. None if the manager is the only one.
    pub(crate) fn awaited(&mut self, id: CaseId) -> Result<Vec<ActorId>> {
        let signed: HashMap<_, _> =
            self.validations(id)?.into_iter().map(|validation| (validation.master_key, validation.index())).collect();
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
        for validation in self.validations(id)? {
            if self.store.case(id)?.is_some_and(|case| may_see(case, cut_off, &validation)) {
                visible.push(self.paired(validation)?);
            } else if signs_cut_off_in_place_of(self.keys, &validation) {
                self.store.count_work(work::SIGNATURE);
                visible.push(self.paired(self.keys.identity().validate(&seed, cut_off))?);
            }
        }
        Ok(visible)
    }

    pub(crate) fn paired(&self, validation: Validation) -> Result<(Validation, Option<Manifest>)> {
        let manifest = self.keys.manifest_at(self.store, validation.master_key, validation.sequence)?;
        Ok((validation, manifest))
    }

    pub(crate) fn validated(&self, case: CaseId) -> Result<Option<Position>> {
        self.store.get(Key::Validated(case))
    }

    /// Forgets the validations of entries after `keep`, which are about to be set aside.
    pub(crate) fn drop_validations_after(&mut self, case: CaseId, keep: Position) -> Result<()> {
        for validation in self.validations(case)?.into_iter().filter(|validation| validation.index() > keep.index) {
            if validation.master_key == self.keys.identity().manifest().master_key {
                self.store.put(Key::Abandoned(case), &validation);
            }
            self.store.forget(Key::Validation(case, validation.master_key));
        }
        if self.validated(case)?.is_some_and(|validated| validated.index > keep.index) {
            self.store.forget(Key::Validated(case));
        }
        Ok(())
    }
}
