//! The cases of which the manager has signed two histories: it lost entries that it had signed, and wrote on.
//!
//! The lost history may have removed a participant or extended an embargo. So such a case is served to nobody but the
//! operator, until the operator decides to go on with the history that the manager has.

use std::collections::BTreeMap;

use caseledger_shared::{
    chain::{CaseId, Position},
    core::Base,
    refusal,
    refusal::Result,
};
use serde::{Deserialize, Serialize};

const OWN_FORKS: &str = "own-fork/";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct OwnFork {
    /// A position that the manager has signed, and that is not on its chain.
    other: Position,
    is_decided: bool,
}

#[derive(Default)]
pub(super) struct OwnForks(BTreeMap<CaseId, OwnFork>);

impl OwnForks {
    pub fn load(base: &mut Base) -> Result<Self> {
        let mut forks = Self::default();
        for (case, fork) in base.store.scan_all(OWN_FORKS)? {
            forks.follow(base, case.parse()?, fork);
        }
        Ok(forks)
    }

    /// Follows a fact that another manager has written. Returns the case that it is about.
    pub fn absorb(&mut self, base: &mut Base, name: &str) -> Result<Option<CaseId>> {
        let Some(case) = name.strip_prefix(OWN_FORKS).map(str::parse).transpose()? else { return Ok(None) };
        if let Some(fork) = base.store.get(name)? {
            self.follow(base, case, fork);
        }
        Ok(Some(case))
    }

    fn follow(&mut self, base: &mut Base, case: CaseId, fork: OwnFork) {
        let only_for = (!fork.is_decided).then(|| base.actor().clone());
        base.store.show_only_to(case, only_for);
        self.0.insert(case, fork);
    }

    fn save(&mut self, base: &mut Base, case: CaseId, fork: OwnFork) {
        base.store.put(format!("{OWN_FORKS}{case}"), &fork);
        self.follow(base, case, fork);
    }

    pub fn is_undecided(&self, case: CaseId) -> bool {
        self.0.get(&case).is_some_and(|fork| !fork.is_decided)
    }

    pub fn undecided(&self) -> impl Iterator<Item = CaseId> {
        self.0.keys().copied().filter(|case| self.is_undecided(*case))
    }

    /// The position that proved the case's fork, if it has had one.
    pub fn proof(&self, case: CaseId) -> Option<Position> {
        self.0.get(&case).map(|fork| fork.other)
    }

    pub fn record(&mut self, base: &mut Base, case: CaseId, other: Position) {
        tracing::error!(
            %case,
            "FORK: the manager has signed {other}, and has since written another history; the case is served to \
             nobody until `caseledger recovery release {case}`"
        );
        self.save(base, case, OwnFork { other, is_decided: false });
    }

    pub fn decide(&mut self, base: &mut Base, case: CaseId) -> Result<()> {
        let fork = self.0.get(&case).filter(|fork| !fork.is_decided).copied();
        let fork = fork.ok_or_else(|| refusal!(WrongState, "the manager does not hold {case} back as forked"))?;
        self.save(base, case, OwnFork { is_decided: true, ..fork });
        Ok(())
    }
}
