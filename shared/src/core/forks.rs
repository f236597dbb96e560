//! Catching a manager that signs two histories, and never giving up what it has signed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Base, LinkId, Service, votes::Fit};
use crate::{
    chain::{ActorId, CaseId, Entry, Position, Seed},
    export::Line,
    refusal::Result,
    require,
    trust::{ForkProof, Validation},
};

const FORKS: &str = "fork/";
/// What may be kept, in all, of other chains' entries while their validation is awaited.
const RIVAL_BYTES_MAX: usize = 32 << 20;
const PAGE_BYTES: usize = 256 << 10;

/// What has been seen of a chain that may not be this node's.
#[derive(Default)]
struct Rival {
    /// The nearest validation by the manager that this chain does not hold, or not yet.
    vote: Option<Validation>,
    /// A run that leaves this chain at or before its signed position, from the index after that.
    entries: Vec<Entry>,
}

#[derive(Default)]
pub(super) struct Forks {
    rivals: BTreeMap<CaseId, Rival>,
    rival_bytes: usize,
    /// The cases that await their operator's decision.
    undecided: BTreeSet<CaseId>,
    /// At a manager: its own validations of what it no longer holds, by who has shown them.
    lost: BTreeMap<(ActorId, CaseId), Validation>,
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

impl Base {
    pub(super) fn load_forks(&mut self) -> Result<()> {
        for (case, _) in self.store.scan_all::<Fork>(FORKS)?.into_iter().filter(|(_, fork)| !fork.is_decided) {
            self.forks.undecided.insert(case.parse()?);
        }
        Ok(())
    }

    fn fork(&self, case: CaseId) -> Result<Option<Fork>> {
        self.store.get(&format!("{FORKS}{case}"))
    }

    pub fn is_forked(&self, case: CaseId) -> bool {
        self.forks.undecided.contains(&case)
    }

    pub fn describe_fork(&self, case: CaseId) -> Result<Option<String>> {
        let describe = |Fork { own, other, .. }| {
            format!("the manager has signed both {own} and {other}, which cannot lie on one chain")
        };
        Ok(self.fork(case)?.map(describe))
    }

    /// The operator's way out: follow whichever chain the manager serves. The evidence stays.
    pub fn decide_fork(&mut self, case: CaseId) -> Result<()> {
        let fork = self.fork(case)?.filter(|_| self.forks.undecided.remove(&case));
        require!(fork.is_some(), WrongState, "{case} is not forked here");
        self.store.put(format!("{FORKS}{case}"), &fork.map(|fork| Fork { is_decided: true, ..fork }));
        self.notary.look_at(case);
        Ok(())
    }

    /// Sets aside the entries after `keep`, unless the manager has signed any of them. Returns whether it did.
    pub fn rewind(&mut self, seed: Seed, keep: Position) -> Result<bool> {
        let case = seed.case;
        let waived = self.fork(case)?.filter(|fork| fork.is_decided).map(|fork| fork.own);
        let signed = self.managers_vote(case)?.map(|vote| vote.ledger_position).max(self.validated(case)?);
        if signed.is_some_and(|signed| signed.index > keep.index) && signed != waived {
            return Ok(false);
        }
        self.store.rewind(seed, keep.index)?;
        self.drop_votes_after(case, keep)?;
        self.drop_rival_entries(case);
        self.miss_everywhere(case, keep.index + 1);
        Ok(true)
    }

    pub fn take_lost(&mut self) -> impl Iterator<Item = (ActorId, Validation)> + use<> {
        std::mem::take(&mut self.forks.lost).into_iter().map(|((holder, _), vote)| (holder, vote))
    }

    pub(super) fn note_rival_vote(&mut self, vote: Validation, source: LinkId) -> Result<()> {
        let case = vote.case_id;
        if self.service == Service::Manager {
            self.forks.lost.insert((self.peer_of(source)?, case), vote);
        } else if self.store.case(case)?.is_some() && !self.is_forked(case) {
            let is_known = self.fork(case)?.is_some_and(|fork| vote.index() <= fork.own.index.max(fork.other.index));
            let nearest = &mut self.forks.rivals.entry(case).or_default().vote;
            if !is_known && nearest.as_ref().is_none_or(|nearest| vote.index() < nearest.index()) {
                *nearest = Some(vote);
            }
            self.examine_rival(case)?;
        }
        Ok(())
    }

    /// Takes note of an entry that does not fit this chain. It may be part of a proof.
    pub fn note_rival_entry(&mut self, entry: &Entry) -> Result<()> {
        let case = entry.case;
        let Some(signed) = self.managers_vote(case)?.map(|vote| vote.ledger_position) else { return Ok(()) };
        if entry.predecessor().index == signed.index && entry.predecessor() != signed {
            self.drop_rival_entries(case);
        } else if self.forks.rivals.get(&case).and_then(|rival| rival.entries.last()).map(Entry::position)
            != Some(entry.predecessor())
        {
            return Ok(());
        }
        if self.forks.rival_bytes + rival_cost(entry) <= RIVAL_BYTES_MAX {
            self.forks.rival_bytes += rival_cost(entry);
            self.forks.rivals.entry(case).or_default().entries.push(entry.clone());
        }
        self.examine_rival(case)
    }

    fn drop_rival_entries(&mut self, case: CaseId) {
        if let Some(rival) = self.forks.rivals.get_mut(&case) {
            self.forks.rival_bytes -= std::mem::take(&mut rival.entries).iter().map(rival_cost).sum::<usize>();
        }
    }

    fn drop_rival(&mut self, case: CaseId) {
        self.drop_rival_entries(case);
        self.forks.rivals.remove(&case);
    }

    /// Sees whether the waiting validation has turned out to be on this chain, or provably on another.
    pub(super) fn examine_rival(&mut self, case: CaseId) -> Result<()> {
        let Some(other) = self.forks.rivals.get(&case).and_then(|rival| rival.vote.clone()) else { return Ok(()) };
        let fit = self.fit(&other)?;
        if matches!(fit, Fit::News | Fit::Idle) {
            self.drop_rival(case);
            return if fit == Fit::News { self.count(&other, None) } else { Ok(()) };
        }
        let is_readable = self.store.case(case)?.is_some_and(|case| case.highest_missing().is_none());
        let Some(own) = self.managers_vote(case)?.filter(|own| is_readable && own.master_key == other.master_key)
        else {
            return Ok(());
        };
        if ForkProof::new(&own, &other).is_ok_and(|proof| proof.is_complete()) {
            self.record_fork(&own, &other, Vec::new())
        } else if other.index() < own.index() {
            // Too long a proof is not copied. While this replica keeps its chain, that chain is the proof.
            let is_short = self.store.plan(case, other.index(), own.index(), RIVAL_BYTES_MAX)?.through() == own.index();
            let indexes = (other.index() + 1..=own.index()).take_while(|_| is_short);
            let entries = indexes.map(|index| self.store.entry(case, index)).collect::<Result<_>>()?;
            self.record_fork(&own, &other, entries)
        } else {
            let (run, count) = (&self.forks.rivals[&case].entries, other.index().abs_diff(own.index()) as usize);
            let is_proof = run.get(count.wrapping_sub(1)).map(Entry::position) == Some(other.ledger_position)
                && run[0].predecessor() != own.ledger_position;
            if is_proof { self.record_fork(&own, &other, run[..count].to_vec()) } else { Ok(()) }
        }
    }

    fn record_fork(&mut self, own: &Validation, other: &Validation, entries: Vec<Entry>) -> Result<()> {
        let (case, (low, high)) = (own.case_id, if own.index() <= other.index() { (own, other) } else { (other, own) });
        let number = self.fork(case)?.map_or(1, |before| before.number + 1);
        let mut lines = Vec::new();
        for vote in [low, high] {
            lines.extend(self.manifest_at(&vote.master_key, vote.sequence)?.map(Line::Manifest));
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
            self.store.put(format!("evidence/{case}/{number:08x}{page:08x}"), &some);
        }
        self.store.put(
            format!("{FORKS}{case}"),
            &Fork { number, own: own.ledger_position, other: other.ledger_position, is_decided: false },
        );
        self.forks.undecided.insert(case);
        self.drop_rival(case);
        tracing::error!(%case, "FORKED: {}; this replica keeps its chain until its operator decides", self.describe_fork(case)?.unwrap_or_default());
        Ok(())
    }

    /// The next page of the case's evidence, as lines of an export, and the token to go on from.
    pub fn evidence(&self, case: CaseId, after: &str) -> Result<Option<(String, Vec<String>)>> {
        Ok(self.store.scan(&format!("evidence/{case}/"), after, 1)?.pop())
    }
}

fn rival_cost(entry: &Entry) -> usize {
    entry.text_bytes() + 256
}
