//! How the manager is doing, for its metrics and its operator's page.

use caseledger_shared::{
    core::{Health, Measure},
    refusal::Result,
};

use super::{Counters, Manager};

impl Manager {
    pub(super) fn own_measures(&mut self) -> Vec<Measure> {
        let Counters { rejects, replays, reseeds, faults } = self.counters;
        let lag = self.link_lags().unwrap_or_default().into_iter().map(|(.., lag)| lag).max().unwrap_or(0);
        vec![
            Measure("rejects_total", "Rejects sent or received.", rejects),
            Measure("replays_total", "Times that entries or a seed were pushed again.", replays),
            Measure("reseeds_total", "Re-seeds sent.", reseeds),
            Measure("faults_total", "Entries that a replica dropped as false or refused.", faults),
            Measure("links", "Links that are up.", self.link_count() as u64),
            Measure("lag_entries", "Entries that the slowest linked replica has not acknowledged.", lag),
            Measure("recovering", "1 while the manager is in recovery.", self.recovery.reason.is_some().into()),
            Measure("waiting", "1 while the manager waits for its witnesses.", self.waiting_for().is_some().into()),
            Measure(
                "clock_in_doubt",
                "1 while the manager does not believe its clock.",
                self.clock.is_in_doubt().into(),
            ),
            Measure(
                "forked_cases",
                "Cases of which the manager has signed two histories.",
                self.own_forks.undecided().count() as u64,
            ),
            Measure(
                "overdue_embargoes",
                "Embargoes that are over, and wait for their owner's replica.",
                self.overdue.len() as u64,
            ),
        ]
    }

    pub(super) fn own_health(&mut self) -> Result<Health> {
        let (Counters { rejects, replays, reseeds, faults }, mut lags) = (self.counters, self.link_lags()?);
        lags.sort_by_key(|(.., lag)| std::cmp::Reverse(*lag));
        let troubles = [
            self.recovery.reason.as_ref().map(|reason| format!("In recovery, since {reason}. ")),
            self.waiting_for().map(|awaited| format!("Waiting for {awaited}. ")),
            self.clock.is_in_doubt().then(|| "The clock is in doubt. ".into()),
            self.own_forks.undecided().next().map(|_| "A case is forked; see `caseledger recovery status`. ".into()),
        ];
        let troubles: String = troubles.into_iter().flatten().collect();
        Ok(Health {
            summary: format!(
                "{troubles}{} replicas are linked. Since the start: {rejects} Rejects, {replays} replays, {reseeds} re-seeds, {faults} faults.",
                lags.len()
            ),
            header: &["Replica of", "Node", "Lag in entries"],
            rows: lags
                .into_iter()
                .take(Health::ROWS_MAX)
                .map(|(actor, node, lag)| vec![actor.to_string(), node.to_string(), lag.to_string()])
                .collect(),
        })
    }
}
