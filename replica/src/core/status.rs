//! How a replica is doing.

use std::{ops::Bound, time::Duration};

use caseledger_ledger::{Forks, Health, Measure, SetAside};
use caseledger_shared::{
    case::Received,
    chain::{CaseId, Now, Position},
    refusal::Result,
};

use super::{
    LinkState, Replica,
    sync_state::{Heard, SyncState},
};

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
    /// What the acts take that the manager has not answered.
    pub fn unanswered_bytes(&self) -> usize {
        self.forwarder.unanswered_bytes()
    }

    /// Whether to stop waiting for something from the manager that should have come by this uptime.
    pub fn gives_up(&self, deadline: Duration, now: Now) -> bool {
        self.forwarder.gives_up(deadline, now.uptime)
    }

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
        let is_troubled = |(case, state): &(&CaseId, &SyncState)| match state.is_seeded {
            true => {
                self.ledger.store.needs_repair(**case)
                    || self.ledger.is_doubted(**case)
                    || self.progress(**case, state) != Condition::Following
            }
            false => self.buffer.count(**case) > 0,
        };
        self.sync.cases.range(range).filter(is_troubled).map(|(case, _)| *case).collect()
    }

    pub fn condition(&mut self, case: CaseId) -> Result<Condition> {
        if let Some((first, last)) = self.ledger.store.case(case)?.and_then(|case| case.highest_missing()) {
            return Ok(Condition::Damaged(format!("entries {first} to {last} cannot be read")));
        }
        if self.ledger.forks.is_forked(case) {
            return Ok(Condition::Forked(Forks::describe(&self.ledger.store, case)?.unwrap_or_default()));
        }
        let dispute = self.ledger.dispute(case)?.map(Condition::Disputed);
        let state = self.sync.cases.get(&case).filter(|state| state.is_seeded);
        Ok(dispute.or(state.map(|state| self.progress(case, state))).unwrap_or(Condition::AwaitingSeed))
    }

    fn progress(&self, case: CaseId, state: &SyncState) -> Condition {
        match (&state.stuck, state.heard) {
            (Some(reason), _) => Condition::Stuck(reason.to_string()),
            (_, Some(Heard::Split)) => Condition::Split,
            (_, Some(Heard::NoSuchCase)) => Condition::UnknownToManager,
            (_, Some(Heard::Paused)) => Condition::ManagerRecovering,
            _ if self.opening.progress.is_paused => Condition::ManagerRecovering,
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
        let troubled = self.troubled_cases((Bound::Unbounded, Bound::Unbounded));
        let stuck = self.sync.cases.values().filter(|state| state.stuck.is_some()).count();
        let forked = troubled.iter().filter(|case| self.ledger.forks.is_forked(**case)).count();
        vec![
            Measure("held_entries_total", "Entries that had to wait for their predecessor or their seed.", buffered),
            Measure("rejects_total", "Rejects sent or received.", rejects),
            Measure("faults_total", "Entries that a replica dropped as false or refused.", faults),
            Measure("repairs_total", "Splits repaired.", repairs),
            Measure("held_bytes", "What the entries that wait now take.", self.buffer.bytes() as u64),
            Measure(
                "lag_entries",
                "Entries that the manager last said this replica has not acknowledged.",
                self.opening.progress.lag,
            ),
            Measure("link_drops_total", "Links that have ended by a failure.", self.link_drops.total),
            Measure("links", "Links that are up.", (self.link == LinkState::Connected).into()),
            Measure("stuck_cases", "Cases whose next entry breaks their rules.", stuck as u64),
            Measure("forked_cases", "Cases of which the manager has signed two histories.", forked as u64),
            Measure(
                "clock_in_doubt",
                "1 while this replica's clock and the manager's differ.",
                self.clocks.warning.is_some().into(),
            ),
            Measure("troubled_cases", "Cases that are not simply following.", troubled.len() as u64),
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
