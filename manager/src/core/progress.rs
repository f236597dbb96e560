//! What the operator is shown of a start or a recovery.

use std::collections::BTreeMap;

use caseledger_ledger::schema::{Kind, Prefix};
use caseledger_shared::{
    chain::{ActorId, CaseId, NodeId, Now, Time},
    refusal::Result,
};

use super::{
    Manager,
    recovery::{Recovery, UnsignedSuffix},
    replication::Nodes,
    write_gate::Replicas,
};

pub struct Witness {
    pub actor: ActorId,
    pub has_vouched: bool,
    pub is_linked: bool,
}

pub struct Progress {
    /// Why the manager is in recovery, if it is.
    pub reason: Option<String>,
    /// Every node that the log knows of or that has a link, with whether it has stated all its cases.
    pub nodes: BTreeMap<(ActorId, NodeId), bool>,
    /// The cases whose entries are still to come back.
    pub incomplete: Vec<CaseId>,
    pub unsigned: Vec<UnsignedSuffix>,
    pub waiting_for: Option<String>,
    pub witnesses: Vec<Witness>,
    pub clock: Time,
    /// What the manager goes by, if it doubts that clock.
    pub believed_time: Option<Time>,
    pub forked: Vec<CaseId>,
    pub overdue_embargoes: Vec<CaseId>,
}

impl Manager {
    pub fn recovery_progress(&mut self, now: Now) -> Result<Progress> {
        let mut nodes: BTreeMap<_, _> =
            Nodes::all(&self.ledger.store)?.into_iter().map(|known| ((known.actor, known.node), false)).collect();
        nodes.extend(self.replication.links.greetings());
        nodes.extend(
            self.ledger.store.scan_all(&Prefix::all(Kind::Reported))?.into_iter().map(|(_, node)| (node, true)),
        );
        let witness = |actor: &ActorId| Witness {
            actor: actor.clone(),
            has_vouched: !self.gate.witnesses.is_awaited(actor),
            is_linked: self.replication.links.is_linked(actor),
        };
        let (witnesses, belief) = (self.gate.witnesses.all().into_iter().map(witness).collect(), self.ledger.belief());
        Ok(Progress {
            reason: self.gate.recovery().map(String::from),
            nodes,
            incomplete: self.ledger.store.cases_to_repair().collect(),
            unsigned: Recovery::unsigned_suffixes(&mut self.ledger.store)?,
            waiting_for: self.gate.waiting_for(&self.ledger),
            witnesses,
            clock: now.wall,
            believed_time: belief.doubts(now).then(|| belief.time(now)),
            forked: self.gate.own_forks.undecided().collect(),
            overdue_embargoes: self.backlog.overdue().collect(),
        })
    }
}
