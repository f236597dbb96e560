//! How a replica is doing.

use std::ops::Bound;

use caseledger_shared::{
    case::Received,
    chain::{CaseId, Position},
    refusal::Result,
    store::SetAside,
};

use super::{LinkState, Replica, track::Heard};

/// Since the start. On a healthy link they all stay at zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub held: u64,
    pub rejects: u64,
    pub faults: u64,
    pub repairs: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    Following,
    AwaitingSeed,
    Gap,
    Stuck(String),
    Split,
    UnknownToManager,
    Forked(String),
    Disputed(String),
}

#[derive(Clone, Debug)]
pub struct CaseStatus {
    pub case: CaseId,
    pub tail: Option<Position>,
    pub held: usize,
    pub condition: Condition,
    pub set_aside: Vec<SetAside>,
}

impl Replica {
    pub fn link_state(&self) -> &LinkState {
        &self.link
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn buffer_bytes(&self) -> usize {
        self.buffer.bytes()
    }

    pub fn held(&self, case: CaseId) -> impl Iterator<Item = &Received> {
        self.buffer.held(case)
    }

    /// The cases that have a seed or held entries here.
    pub fn cases(&self, range: (Bound<CaseId>, Bound<CaseId>)) -> impl Iterator<Item = CaseId> {
        let tracks = self.tracks.range(range).filter(|(case, track)| track.is_seeded || self.buffer.count(**case) > 0);
        tracks.map(|(case, _)| *case)
    }

    /// Those of them that are not simply following.
    pub fn troubled_cases(&self, range: (Bound<CaseId>, Bound<CaseId>)) -> Vec<CaseId> {
        self.cases(range)
            .filter(|case| self.base.is_doubted(*case) || self.progress(*case) != Condition::Following)
            .collect()
    }

    pub fn condition(&mut self, case: CaseId) -> Result<Condition> {
        if self.base.is_forked(case) {
            return Ok(Condition::Forked(self.base.describe_fork(case)?.unwrap_or_default()));
        }
        Ok(self.base.dispute(case)?.map_or_else(|| self.progress(case), Condition::Disputed))
    }

    fn progress(&self, case: CaseId) -> Condition {
        let Some(track) = self.tracks.get(&case).filter(|track| track.is_seeded) else {
            return Condition::AwaitingSeed;
        };
        match (&track.stuck, track.heard) {
            (Some(reason), _) => Condition::Stuck(reason.to_string()),
            (_, Some(Heard::Split)) => Condition::Split,
            (_, Some(Heard::NoSuchCase)) => Condition::UnknownToManager,
            _ if track.gap.is_some() => Condition::Gap,
            _ => Condition::Following,
        }
    }

    pub fn case_status(&mut self, case: CaseId) -> Result<CaseStatus> {
        let was_rewound = self.base.store.case(case)?.is_some_and(|case| case.generation > 0);
        let set_aside = if was_rewound { self.base.store.set_aside(case)? } else { Vec::new() };
        Ok(CaseStatus {
            case,
            tail: self.tail(case)?,
            held: self.buffer.count(case),
            condition: self.condition(case)?,
            set_aside,
        })
    }
}
