//! The cases of which the manager has signed two histories: it lost entries that it had signed, and wrote on.
//!
//! The lost history may have removed a participant or extended an embargo. So such a case is served to nobody but the
//! operator, until the operator decides to go on with the history that the manager has.

use std::collections::BTreeMap;

use caseledger_ledger::{
    Change, Ledger,
    schema::{Key, Kind, Prefix},
};
use caseledger_shared::{
    chain::{CaseId, Position},
    refusal,
    refusal::Result,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct OwnFork {
    /// A position that the manager has signed, and that is not on its chain.
    other: Position,
    is_decided: bool,
}

#[derive(Default)]
pub struct OwnForks(BTreeMap<CaseId, OwnFork>);

impl OwnForks {
    pub fn load(ledger: &mut Ledger) -> Result<Self> {
        let mut forks = Self::default();
        for (case, fork) in ledger.store.scan_all(&Prefix::all(Kind::OwnFork))? {
            forks.follow(ledger, case.parse()?, fork);
        }
        Ok(forks)
    }

    /// Follows a fork, or a decision, that another manager has written. Returns its case.
    pub fn absorb(&mut self, ledger: &mut Ledger, change: &Change) -> Result<CaseId> {
        let case = change.rest.parse()?;
        if let Some(fork) = ledger.store.get_changed(change)? {
            self.follow(ledger, case, fork);
        }
        Ok(case)
    }

    fn follow(&mut self, ledger: &mut Ledger, case: CaseId, fork: OwnFork) {
        let only_for = (!fork.is_decided).then(|| ledger.keys.actor().clone());
        ledger.store.show_only_to(case, only_for);
        self.0.insert(case, fork);
    }

    fn save(&mut self, ledger: &mut Ledger, case: CaseId, fork: OwnFork) {
        ledger.store.put(Key::OwnFork(case), &fork);
        self.follow(ledger, case, fork);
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

    pub fn record(&mut self, ledger: &mut Ledger, case: CaseId, other: Position) {
        tracing::error!(
            %case,
            "FORK: the manager has signed {other}, and has since written another history; the case is served to \
             nobody until `caseledger recovery release {case}`"
        );
        self.save(ledger, case, OwnFork { other, is_decided: false });
    }

    pub fn decide(&mut self, ledger: &mut Ledger, case: CaseId) -> Result<()> {
        let fork = self.0.get(&case).filter(|fork| !fork.is_decided).copied();
        let fork = fork.ok_or_else(|| refusal!(WrongState, "the manager does not hold {case} back as forked"))?;
        self.save(ledger, case, OwnFork { is_decided: true, ..fork });
        Ok(())
    }
}
