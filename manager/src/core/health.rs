//! How the manager is doing, for its metrics and its operator's page.

use caseledger_ledger::{Health, Measure};
use caseledger_shared::refusal::Result;

use super::{Manager, replication::Counters};

impl Manager {
    pub(super) fn own_measures(&mut self) -> Vec<Measure> {
        let Counters { rejects, replays, reseeds, faults } = self.replication.counters;
        let lag = self.replication.links.all().map(|link| link.lag()).max().unwrap_or(0);
        vec![
            Measure("rejects_total", "Rejects sent or received.", rejects),
            Measure("replays_total", "Times that entries or a seed were pushed again.", replays),
            Measure("reseeds_total", "Re-seeds sent.", reseeds),
            Measure("faults_total", "Entries that a replica dropped as false or refused.", faults),
            Measure("links", "Links that are up.", self.link_count() as u64),
            Measure("lag_entries", "Entries that the slowest linked replica has not acknowledged.", lag),
            Measure("recovering", "1 while the manager is in recovery.", self.gate.recovery().is_some().into()),
            Measure(
                "waiting",
                "1 while the manager waits for its witnesses.",
                self.gate.waiting_for(&self.ledger).is_some().into(),
            ),
            Measure(
                "clock_in_doubt",
                "1 while the manager does not believe its clock.",
                self.gate.clock.is_in_doubt().into(),
            ),
            Measure(
                "forked_cases",
                "Cases of which the manager has signed two histories.",
                self.gate.own_forks.undecided().count() as u64,
            ),
            Measure(
                "overdue_embargoes",
                "Embargoes that are over, and wait for their owner's replica.",
                self.backlog.overdue().len() as u64,
            ),
        ]
    }

    pub(super) fn own_health(&mut self) -> Result<Health> {
        let Counters { rejects, replays, reseeds, faults } = self.replication.counters;
        let mut lags: Vec<_> =
            self.replication.links.all().map(|link| (&link.grant.actor, link.node, link.lag())).collect();
        lags.sort_by_key(|(.., lag)| std::cmp::Reverse(*lag));
        let troubles = [
            self.gate.recovery().map(|reason| format!("In recovery, since {reason}. ")),
            self.gate.waiting_for(&self.ledger).map(|awaited| format!("Waiting for {awaited}. ")),
            self.gate.clock.is_in_doubt().then(|| "The clock is in doubt. ".into()),
            self.gate
                .own_forks
                .undecided()
                .next()
                .map(|_| "A case is forked; see `caseledger recovery status`. ".into()),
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
