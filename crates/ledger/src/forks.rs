//! Catching a manager that signs two histories, and never giving up what it has signed.

use std::collections::{BTreeMap, BTreeSet};

use caseledger_shared::{
    chain::{CaseId, Entry, Position},
    identity::{ForkProof, Validation},
    refusal::Result,
    require,
    verify::Line,
};
use serde::{Deserialize, Serialize};

use crate::{
    keys::Keys,
    schema::{Key, Kind, Prefix},
    store::CaseStore,
    validations::{Fit, Validations},
};

/// What may be kept, in all, of other chains' entries while their validation is awaited.
const RIVAL_BYTES_MAX: usize = 32 << 20;
const PAGE_BYTES: usize = 256 << 10;

/// What has been seen of a chain that may not be this node's.
#[derive(Default)]
struct Rival {
    /// The nearest validation by the manager that this chain does not hold, or not yet.
    validation: Option<Validation>,
    /// A run that leaves this chain at or before its signed position, from the index after that.
    entries: Vec<Entry>,
}

/// What a replica knows of its manager's other histories.
#[derive(Default)]
pub struct Forks {
    rivals: BTreeMap<CaseId, Rival>,
    rival_bytes: usize,
    /// The cases that await their operator's decision.
    undecided: BTreeSet<CaseId>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fork {
    /// How many the case has had.
    number: u32,
    /// The manager-signed position on this node's chain, and the one that contradicts it.
    own: Position,
    other: Position,
    is_decided: bool,
}

impl Forks {
    pub(crate) fn load(store: &CaseStore) -> Result<Self> {
        let mut forks = Self::default();
        for (case, fork) in store.scan_all::<Fork>(&Prefix::all(Kind::Fork))? {
            if !fork.is_decided {
                forks.undecided.insert(case.parse()?);
            }
        }
        Ok(forks)
    }

    /// The case's latest fork in words, whether or not the operator has decided it.
    pub fn describe(store: &CaseStore, case: CaseId) -> Result<Option<String>> {
        let describe = |Fork { own, other, .. }| {
            format!("the manager has signed both {own} and {other}, which cannot lie on one chain")
        };
        Ok(store.get(Key::Fork(case))?.map(describe))
    }

    /// The operator's way out: follow whichever chain the manager serves. The evidence stays.
    pub fn decide(&mut self, store: &mut CaseStore, case: CaseId) -> Result<()> {
        let fork = store.get::<Fork>(Key::Fork(case))?;
        require!(fork.is_some() && self.undecided.remove(&case), WrongState, "{case} is not forked here");
        store.put(Key::Fork(case), &fork.map(|fork| Fork { is_decided: true, ..fork }));
        Ok(())
    }

    /// The signed position that the operator has agreed to give up.
    pub(crate) fn waived(store: &CaseStore, case: CaseId) -> Result<Option<Position>> {
        Ok(store.get::<Fork>(Key::Fork(case))?.filter(|fork| fork.is_decided).map(|fork| fork.own))
    }

    /// Keeps a validation by the manager that this chain does not hold, if it is the nearest.
    pub(crate) fn note_rival_validation(&mut self, store: &mut CaseStore, validation: Validation) -> Result<()> {
        let case = validation.case_id;
        if store.case(case)?.is_none() || self.is_forked(case) {
            return Ok(());
        }
        let fork = store.get::<Fork>(Key::Fork(case))?;
        let is_known = fork.is_some_and(|fork| validation.index() <= fork.own.index.max(fork.other.index));
        let nearest = &mut self.rivals.entry(case).or_default().validation;
        if !is_known && nearest.as_ref().is_none_or(|nearest| validation.index() < nearest.index()) {
            *nearest = Some(validation);
        }
        Ok(())
    }

    pub fn is_forked(&self, case: CaseId) -> bool {
        self.undecided.contains(&case)
    }

    /// Takes note of an entry that does not fit this chain. It may be part of a proof. `signed` is the manager's
    /// last signed position on this chain. Returns whether the entry starts or extends a run of another chain.
    pub(crate) fn note_rival_entry(&mut self, entry: &Entry, signed: Position) -> bool {
        let case = entry.case;
        if entry.predecessor().index == signed.index && entry.predecessor() != signed {
            self.drop_rival_entries(case);
        } else if self.rivals.get(&case).and_then(|rival| rival.entries.last()).map(Entry::position)
            != Some(entry.predecessor())
        {
            return false;
        }
        if self.rival_bytes + rival_cost(entry) <= RIVAL_BYTES_MAX {
            self.rival_bytes += rival_cost(entry);
            self.rivals.entry(case).or_default().entries.push(entry.clone());
        }
        true
    }

    pub(crate) fn drop_rival_entries(&mut self, case: CaseId) {
        if let Some(rival) = self.rivals.get_mut(&case) {
            self.rival_bytes -= std::mem::take(&mut rival.entries).iter().map(rival_cost).sum::<usize>();
        }
    }

    fn drop_rival(&mut self, case: CaseId) {
        self.drop_rival_entries(case);
        self.rivals.remove(&case);
    }

    /// Sees whether the waiting validation has turned out to be on this chain, or provably on another. Returns it
    /// if it is on this chain, and is still to be counted.
    pub(crate) fn examine_rival(
        &mut self,
        store: &mut CaseStore,
        keys: &Keys,
        case: CaseId,
    ) -> Result<Option<Validation>> {
        let Some(other) = self.rivals.get(&case).and_then(|rival| rival.validation.clone()) else { return Ok(None) };
        let fit = Validations::new(store, keys).fit(&other)?;
        if matches!(fit, Fit::News | Fit::Idle) {
            self.drop_rival(case);
            return Ok((fit == Fit::News).then_some(other));
        }
        self.prove_if_possible(store, keys, other).map(|()| None)
    }

    fn prove_if_possible(&mut self, store: &mut CaseStore, keys: &Keys, other: Validation) -> Result<()> {
        let case = other.case_id;
        let is_readable = store.case(case)?.is_some_and(|case| case.highest_missing().is_none());
        let Some(own) = Validations::new(store, keys)
            .managers_validation(case)?
            .filter(|own| is_readable && own.master_key == other.master_key)
        else {
            return Ok(());
        };
        if ForkProof::new(&own, &other).is_ok_and(|proof| proof.is_complete()) {
            self.record_fork(store, keys, &own, &other, Vec::new())
        } else if other.index() < own.index() {
            // Too long a proof is not copied. While this replica keeps its chain, that chain is the proof.
            let is_short = store.plan(case, other.index(), own.index(), RIVAL_BYTES_MAX)?.through() == own.index();
            let indexes = (other.index() + 1..=own.index()).take_while(|_| is_short);
            let entries = indexes.map(|index| store.entry(case, index)).collect::<Result<_>>()?;
            self.record_fork(store, keys, &own, &other, entries)
        } else {
            let (run, count) = (&self.rivals[&case].entries, other.index().abs_diff(own.index()) as usize);
            let is_proof = run.get(count.wrapping_sub(1)).map(Entry::position) == Some(other.ledger_position)
                && run[0].predecessor() != own.ledger_position;
            if is_proof { self.record_fork(store, keys, &own, &other, run[..count].to_vec()) } else { Ok(()) }
        }
    }

    fn record_fork(
        &mut self,
        store: &mut CaseStore,
        keys: &Keys,
        own: &Validation,
        other: &Validation,
        entries: Vec<Entry>,
    ) -> Result<()> {
        let (case, (low, high)) = (own.case_id, if own.index() <= other.index() { (own, other) } else { (other, own) });
        let number = store.get::<Fork>(Key::Fork(case))?.map_or(1, |before| before.number + 1);
        let mut lines = Vec::new();
        for validation in [low, high] {
            lines.extend(keys.manifest_at(store, validation.master_key, validation.sequence)?.map(Line::Manifest));
        }
        lines.push(Line::Fork { low: low.clone().into(), high: high.clone().into() });
        let mut lines = lines.into_iter().chain(entries.into_iter().map(Line::ForkEntry)).map(|line| line.to_json());
        for page in 0_u32.. {
            let (mut some, mut bytes) = (Vec::new(), 0);
            while bytes < PAGE_BYTES
                && let Some(line) = lines.next()
            {
                bytes += line.len();
                some.push(line);
            }
            if some.is_empty() {
                break;
            }
            store.put(Key::Evidence(case, number, page), &some);
        }
        store.put(
            Key::Fork(case),
            &Fork { number, own: own.ledger_position, other: other.ledger_position, is_decided: false },
        );
        self.undecided.insert(case);
        self.drop_rival(case);
        tracing::error!(%case, "FORKED: {}; this replica keeps its chain until its operator decides", Self::describe(store, case)?.unwrap_or_default());
        Ok(())
    }
}

fn rival_cost(entry: &Entry) -> usize {
    entry.text_bytes() + 256
}
