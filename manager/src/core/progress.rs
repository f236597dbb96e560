//! What the operator is shown of a start or a recovery.

use std::collections::BTreeMap;

use caseledger_shared::{
    chain::{ActorId, CaseId, NodeId, Now, Time},
    refusal::Result,
};

use super::{
    Manager,
    recovery::{REPORTED, UnsignedRest},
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
    pub unsigned: Vec<UnsignedRest>,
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
        let mut nodes: BTreeMap<_, _> = self.node_contacts()?.into_keys().map(|node| (node, false)).collect();
        nodes.extend(self.links.greetings());
        nodes.extend(self.base.store.scan_all(REPORTED)?.into_iter().map(|(_, node)| (node, true)));
        let witness = |actor: &ActorId| Witness {
            actor: actor.clone(),
            has_vouched: !self.witnesses.is_awaited(actor),
            is_linked: self.links.is_linked(actor),
        };
        let (witnesses, belief) = (self.witnesses.all().into_iter().map(witness).collect(), self.base.belief());
        Ok(Progress {
            reason: self.recovery.reason.clone(),
            nodes,
            incomplete: self.base.store.cases_to_mend().collect(),
            unsigned: self.unsigned_rests()?,
            waiting_for: self.waiting_for(),
            witnesses,
            clock: now.wall,
            believed_time: belief.doubts(now).then(|| belief.time(now)),
            forked: self.own_forks.undecided().collect(),
            overdue_embargoes: self.overdue.iter().copied().collect(),
        })
    }
}
