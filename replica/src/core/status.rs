//! How a replica is doing.

use std::ops::Bound;

use caseledger_ledger::{Forks, Health, Measure, SetAside};
use caseledger_shared::{
    case::Received,
    chain::{CaseId, Now, Position},
    refusal::Result,
};

use super::{LinkState, Replica, sync_state::Heard};

/// Since the start. On a healthy link they all stay at zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub buffered: u64,
    pub rejects: u64,
    pub faults: u64,
    pub repairs: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "title_case")]
pub enum Condition {
    Following,
    AwaitingSeed,
    Gap,
    #[strum(to_string = "Stuck: {0}")]
    Stuck(String),
    Split,
    UnknownToManager,
    ManagerRecovering,
    #[strum(to_string = "Damaged: {0}")]
    Damaged(String),
    #[strum(to_string = "FORKED: {0}")]
    Forked(String),
    #[strum(to_string = "Disputed: {0}")]
    Disputed(String),
    #[strum(to_string = "Clocks differ: {0}")]
    ClocksDiffer(String),
}

#[derive(Clone, Debug)]
pub struct CaseStatus {
    pub case: CaseId,
    pub tail: Option<Position>,
    pub buffered: usize,
    pub condition: Condition,
    pub set_aside: Vec<SetAside>,
}

impl Replica {
    pub fn link_state(&self) -> &LinkState {
        &self.link
    }

    /// Says so if the link keeps ending.
    pub fn link_warning(&self, now: Now) -> Option<String> {
        self.link_drops.warning(now)
    }

    /// Says so if this replica's clock and the manager's differ.
    pub fn clock_warning(&self) -> Option<&str> {
        self.clocks.warning.as_deref()
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn buffer_bytes(&self) -> usize {
        self.buffer.bytes()
    }

    /// The entries that wait in the gap buffer. The simulation checks them after every step.
    pub fn buffered(&self, case: CaseId) -> impl Iterator<Item = &Received> {
        self.buffer.buffered(case)
    }

    /// The cases that have a seed or buffered entries here.
    pub fn cases(&self, range: (Bound<CaseId>, Bound<CaseId>)) -> impl Iterator<Item = CaseId> {
        let tracks =
            self.sync.cases.range(range).filter(|(case, state)| state.is_seeded || self.buffer.count(**case) > 0);
        tracks.map(|(case, _)| *case)
    }

    /// Those of them that are not simply following.
    pub fn troubled_cases(&self, range: (Bound<CaseId>, Bound<CaseId>)) -> Vec<CaseId> {
        let damaged: Vec<_> = self.ledger.store.cases_to_repair().collect();
        self.cases(range)
            .filter(|case| {
                damaged.binary_search(case).is_ok()
                    || self.ledger.is_doubted(*case)
                    || self.progress(*case) != Condition::Following
            })
            .collect()
    }

    pub fn condition(&mut self, case: CaseId) -> Result<Condition> {
        if let Some((first, last)) = self.ledger.store.case(case)?.and_then(|case| case.highest_missing()) {
            return Ok(Condition::Damaged(format!("entries {first} to {last} cannot be read")));
        }
        if self.ledger.forks.is_forked(case) {
            return Ok(Condition::Forked(Forks::describe(&self.ledger.store, case)?.unwrap_or_default()));
        }
        Ok(self.ledger.dispute(case)?.map_or_else(|| self.progress(case), Condition::Disputed))
    }

    fn progress(&self, case: CaseId) -> Condition {
        let Some(state) = self.sync.cases.get(&case).filter(|state| state.is_seeded) else {
            return Condition::AwaitingSeed;
        };
        match (&state.stuck, state.heard) {
            (Some(reason), _) => Condition::Stuck(reason.to_string()),
            (_, Some(Heard::Split)) => Condition::Split,
            (_, Some(Heard::NoSuchCase)) => Condition::UnknownToManager,
            (_, Some(Heard::Paused)) => Condition::ManagerRecovering,
            _ if state.gap.is_some() => Condition::Gap,
            _ if self.clocks.unsigned.contains(&case) => Condition::ClocksDiffer(
                "the last entry is dated over 5 minutes ahead of this replica's clock, so it withholds its signature"
                    .into(),
            ),
            _ => Condition::Following,
        }
    }

    pub(super) fn own_measures(&mut self) -> Vec<Measure> {
        let Counters { buffered, rejects, faults, repairs } = self.counters;
        let conditions: Vec<_> = self
            .troubled_cases((Bound::Unbounded, Bound::Unbounded))
            .into_iter()
            .flat_map(|case| self.condition(case))
            .collect();
        let count = |is_it: fn(&&Condition) -> bool| conditions.iter().filter(is_it).count() as u64;
        vec![
            Measure("held_entries_total", "Entries that had to wait for their predecessor or their seed.", buffered),
            Measure("rejects_total", "Rejects sent or received.", rejects),
            Measure("faults_total", "Entries that a replica dropped as false or refused.", faults),
            Measure("repairs_total", "Splits repaired.", repairs),
            Measure("held_bytes", "What the entries that wait now take.", self.buffer.bytes() as u64),
            Measure("link_drops_total", "Links that have ended by a failure.", self.link_drops.total),
            Measure("links", "Links that are up.", (self.link == LinkState::Connected).into()),
            Measure(
                "stuck_cases",
                "Cases whose next entry breaks their rules.",
                count(|case| matches!(case, Condition::Stuck(_))),
            ),
            Measure(
                "forked_cases",
                "Cases of which the manager has signed two histories.",
                count(|case| matches!(case, Condition::Forked(_))),
            ),
            Measure(
                "clock_in_doubt",
                "1 while this replica's clock and the manager's differ.",
                self.clocks.warning.is_some().into(),
            ),
            Measure("troubled_cases", "Cases that are not simply following.", conditions.len() as u64),
        ]
    }

    pub(super) fn own_health(&mut self) -> Result<Health> {
        let link = match &self.link {
            LinkState::Down(why) => format!("down: {why}"),
            LinkState::Connecting | LinkState::Connected => "up".into(),
        };
        let troubled = self.troubled_cases((Bound::Unbounded, Bound::Unbounded));
        let row = |case: &CaseId| {
            Ok(vec![case.to_string(), self.condition(*case)?.to_string(), self.buffer.count(*case).to_string()])
        };
        Ok(Health {
            summary: format!("The link to the manager is {link}. {} cases need attention.", troubled.len()),
            header: &["Case", "State", "Held entries"],
            rows: troubled.iter().take(Health::ROWS_MAX).map(row).collect::<Result<_>>()?,
        })
    }

    pub(super) fn own_warning(&mut self, case: CaseId) -> Result<Option<String>> {
        Ok(match (self.condition(case)?, &self.link) {
            (Condition::Following | Condition::Gap, LinkState::Down(why)) => {
                Some(format!("This may be out of date: the link to the manager is down ({why})."))
            }
            (Condition::Following | Condition::Gap, _) => None,
            (Condition::ManagerRecovering, _) => {
                Some("This may be out of date: the manager is making sure that it has all of the case.".into())
            }
            (condition, _) => Some(format!("This replica's copy of the case is in doubt. {condition}.")),
        })
    }

    pub fn case_status(&mut self, case: CaseId) -> Result<CaseStatus> {
        let was_rewound = self.ledger.store.case(case)?.is_some_and(|case| case.generation > 0);
        let set_aside = if was_rewound { self.ledger.store.set_aside(case)? } else { Vec::new() };
        Ok(CaseStatus {
            case,
            tail: self.tail(case)?,
            buffered: self.buffer.count(case),
            condition: self.condition(case)?,
            set_aside,
        })
    }
}
