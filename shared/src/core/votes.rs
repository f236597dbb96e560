//! Each master's latest validation of each case, and the position that a quorum has reached.

use foldhash::{HashMap, HashSet};

use super::{Base, LinkId, Service};
use crate::{
    chain::{ActorId, CaseId, Position},
    refusal::Result,
    store::Case,
    trust::{Manifest, PublicKey, UncheckedValidation, Validation},
};

/// How far a case is signed, as far as one caller may see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signed {
    pub by_manager: Option<Position>,
    pub by_quorum: Option<Position>,
}

/// How a validation relates to this node's copy of its case.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    /// The case is not here, does not reach that far, or is damaged there.
    Ahead,
    OtherChain,
    /// It says nothing new, or its master is no validator of the case.
    Idle,
    News,
}

/// A validation shows its position, and that its master is in the case.
pub(super) fn may_see(case: &Case, horizon: Position, vote: &Validation) -> bool {
    vote.index() <= horizon.index && case.state.has_validated_with(&vote.master_key, horizon.index)
}

const VOTES: &str = "vote/";

fn votes_prefix(case: CaseId) -> String {
    format!("{VOTES}{case}/")
}

fn validated_name(case: CaseId) -> String {
    format!("validated/{case}")
}

impl Base {
    pub fn vote(&self, case: CaseId, master: &PublicKey) -> Result<Option<Validation>> {
        self.store.get(&format!("{}{master}", votes_prefix(case)))
    }

    pub(super) fn votes(&self, case: CaseId) -> Result<Vec<Validation>> {
        Ok(self.store.scan_all(&votes_prefix(case))?.into_iter().map(|(_, vote)| vote).collect())
    }

    /// The master of the case's manager, as its ledger has it.
    pub(super) fn manager_of(&mut self, case: CaseId) -> Result<Option<PublicKey>> {
        Ok(self.store.case(case)?.and_then(|case| Some(case.state.manager()?.manifest.as_ref()?.master_key)))
    }

    /// The manager's latest validation on this node's chain.
    pub fn managers_vote(&mut self, case: CaseId) -> Result<Option<Validation>> {
        // The pinned master comes first, since the ledger's is the manager's to change.
        match self.vote(case, &self.manager.master_key)? {
            None => self.manager_of(case)?.map_or(Ok(None), |master| self.vote(case, &master)),
            pinned => Ok(pinned),
        }
    }

    pub(super) fn fit(&mut self, vote: &UncheckedValidation) -> Result<Fit> {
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
        match self.store.holds(vote.case_id, vote.ledger_position) {
            Ok(true) => {}
            Ok(false) => return Ok(Fit::OtherChain),
            Err(_) => return Ok(Fit::Ahead),
        }
        let rank = |vote: &UncheckedValidation| (vote.index(), vote.sequence);
        let is_news =
            is_validator && self.vote(vote.case_id, &vote.master_key)?.is_none_or(|held| rank(&held) < rank(vote));
        Ok(if is_news { Fit::News } else { Fit::Idle })
    }

    /// Keeps and relays a validation that is news. `source` is the connection that brought it.
    pub(super) fn count(&mut self, vote: &Validation, source: Option<LinkId>) -> Result<()> {
        let case = vote.case_id;
        let is_managers = vote.master_key == self.manager.master_key;
        let signed_before =
            self.signed_before(vote, is_managers.then(|| self.vote(case, &vote.master_key)).transpose()?.flatten());
        self.store.put(format!("{}{}", votes_prefix(case), vote.master_key), vote);
        self.notary.untallied.insert(case);
        self.relay(vote, signed_before, source)?;
        if is_managers && self.service == Service::Replica {
            self.notary.look_at(case);
        }
        Ok(())
    }

    /// How far peers have been sent the manager's signature, if `vote` is the manager's and replaces `before`. One
    /// under an earlier key may have been refused as stale.
    fn signed_before(&self, vote: &Validation, before: Option<Validation>) -> i32 {
        match before.filter(|before| before.sequence == vote.sequence) {
            _ if vote.master_key != self.manager.master_key => i32::MAX,
            before => before.map_or(-1, |before| before.index()),
        }
    }

    /// Relays a fact that another node has written, if it is a validation.
    pub(super) fn absorb_vote(&mut self, name: &str, before: Option<&serde_json::Value>) -> Result<()> {
        if name.starts_with(VOTES)
            && let Some(vote) = self.store.get::<Validation>(name)?
        {
            let before = before.and_then(|before| serde_json::from_value(before.clone()).ok());
            self.notary.untallied.insert(vote.case_id);
            self.relay(&vote, self.signed_before(&vote, before), None)?;
        }
        Ok(())
    }

    /// Moves the validated position on, if a quorum has. It never moves back.
    pub(super) fn tally(&mut self, case: CaseId) -> Result<()> {
        let is_live = |vote: &Validation| !self.wallet.of_master(&vote.master_key).is_some_and(Manifest::is_revocation);
        let votes: HashMap<_, _> =
            self.votes(case)?.into_iter().filter(is_live).map(|vote| (vote.master_key, vote.index())).collect();
        let above = self.validated(case)?.map_or(-1, |validated| validated.index);
        let index = self
            .store
            .case(case)?
            .and_then(|case| case.state.validated_index(above, |master| votes.get(master).copied()));
        if let Some(position) = index.map(|index| self.store.position_at(case, index)).transpose()?.flatten() {
            self.store.put(validated_name(case), &position);
        }
        Ok(())
    }

    pub fn signed(&mut self, case: CaseId, horizon: Position) -> Result<Signed> {
        let visible = |position: Position| position.min(horizon);
        let by_manager = self.managers_vote(case)?.map(|vote| visible(vote.ledger_position));
        Ok(Signed { by_manager, by_quorum: self.validated(case)?.map(visible) })
    }

    /// The validators of the case's last entry that have not signed it. None if the manager is the only one.
    pub fn awaited_validators(&mut self, id: CaseId) -> Result<Vec<ActorId>> {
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

    /// The validations that `actor` may see, each with its manifest if that is at hand. The manager signs a cut-off
    /// for whoever may see no further.
    pub fn visible_votes(&mut self, id: CaseId, actor: &ActorId) -> Result<Vec<(Validation, Option<Manifest>)>> {
        let (seed, horizon) =
            self.store.visible(id, actor).map(|(case, horizon)| (case.state.seed.clone(), horizon))?;
        let mut visible = Vec::new();
        for vote in self.votes(id)? {
            if self.store.case(id)?.is_some_and(|case| may_see(case, horizon, &vote)) {
                visible.push(self.paired(vote)?);
            } else if self.service == Service::Manager
                && vote.master_key == self.identity.manifest().master_key
                && self.may_sign()
            {
                visible.push(self.paired(self.identity.validate(&seed, horizon))?);
            }
        }
        Ok(visible)
    }

    pub(super) fn paired(&self, vote: Validation) -> Result<(Validation, Option<Manifest>)> {
        let manifest = self.manifest_at(&vote.master_key, vote.sequence)?;
        Ok((vote, manifest))
    }

    pub(super) fn validated(&self, case: CaseId) -> Result<Option<Position>> {
        self.store.get(&validated_name(case))
    }

    /// Forgets the validations of entries after `keep`, which are about to be set aside.
    pub(super) fn drop_votes_after(&mut self, case: CaseId, keep: Position) -> Result<()> {
        for vote in self.votes(case)?.into_iter().filter(|vote| vote.index() > keep.index) {
            if vote.master_key == self.identity.manifest().master_key {
                self.store.put(super::signing::abandoned_name(case), &vote);
            }
            self.store.forget(format!("{}{}", votes_prefix(case), vote.master_key));
        }
        if self.validated(case)?.is_some_and(|validated| validated.index > keep.index) {
            self.store.forget(validated_name(case));
        }
        Ok(())
    }
}
