//! The operator's say: enrolling actors, and ending a wait or a recovery.

use std::ops::Bound;

use caseledger_ledger::Core;
use caseledger_shared::{
    chain::{ActorId, CaseId, Now, Time},
    identity::{Grant, Manifest},
    refusal::Result,
    require,
};

use super::{Manager, directory::Enrolment, replication::Nodes};

impl Manager {
    pub fn check_operator(&self, caller: &Grant) -> Result<()> {
        let operator = self.ledger.keys.actor();
        require!(caller.actor == *operator, NotOperator, "only the operator, {operator}, may do this");
        Ok(())
    }

    /// Enrols the actor. If it is enrolled already and no `enrolment` is given, its terms stay as they are.
    pub fn enrol(&mut self, manifest: &Manifest, enrolment: Option<Enrolment>, now: Now) -> Result<()> {
        self.directory.enrol(&mut self.ledger, manifest, enrolment)?;
        self.follow_up_keys(now)
    }

    /// The enrolled actors from `from` on.
    pub fn actors(&self, from: Bound<&str>) -> impl Iterator<Item = (&Manifest, Enrolment)> {
        self.directory.actors(&self.ledger.keys, from)
    }

    /// Takes back the unsigned suffix of one case, or of all. With `claimants`, only one that those actors claim.
    pub fn accept_unsigned(&mut self, only: Option<CaseId>, claimants: &[String]) -> Result<()> {
        self.recovery.accept_unsigned(&mut self.ledger.store, only, claimants)
    }

    /// Ends a recovery, or else the wait for witnesses.
    pub fn release(&mut self, discard_unsigned: bool, now: Now) -> Result<()> {
        let witnesses = &self.gate.witnesses;
        let awaits_someone = witnesses.all().into_iter().any(|actor| witnesses.is_awaited(actor));
        require!(
            awaits_someone || !self.gate.is_open(&self.ledger),
            WrongState,
            "the manager is not in recovery, and waits for nobody"
        );
        let was_recovering = self.gate.recovery().is_some();
        if was_recovering {
            self.recovery.end(&mut self.ledger.store, discard_unsigned)?;
            self.gate.set_recovery(&mut self.ledger.store, None);
            tracing::info!("released from recovery");
            // A restart during the recovery has forgotten which cases came back.
            self.note_resumed(None);
        }
        self.gate.end_wait(&mut self.ledger, &self.replication.links, now);
        self.review_gate(now)?;
        if was_recovering {
            // Every replica dials again, and states its positions afresh.
            self.replication.links.close_all();
        }
        self.follow_up_keys(now)
    }

    /// Serves a forked case again, with the history that the manager has.
    pub fn release_fork(&mut self, case: CaseId, now: Now) -> Result<()> {
        self.gate.own_forks.decide(&mut self.ledger, case)?;
        self.note_resumed(Some(case));
        self.replication.resume(&mut self.ledger, case)?;
        self.resume_cases(now)
    }

    /// Forgets the actor's replica whose id starts with `node`. With none it forgets all, and waits for the actor no
    /// more.
    pub fn forget_nodes(&mut self, actor: &ActorId, node: Option<&str>, now: Now) -> Result<()> {
        let forgotten = Nodes::forget(&mut self.ledger.store, &self.replication.links, actor, node)?;
        if node.is_none() {
            let is_witness = self.gate.witnesses.all().contains(actor);
            require!(
                is_witness || forgotten > 0,
                UnknownObject,
                "{actor} is no witness of this manager, and has no replica here"
            );
            self.gate.witnesses.forget(&mut self.ledger.store, actor);
        }
        self.review_gate(now)
    }

    /// `time` is the present by the operator's clock.
    pub fn confirm_clock(&mut self, time: Time, now: Now) -> Result<()> {
        self.gate.confirm_clock(&mut self.ledger, time, now)?;
        self.review_gate(now)
    }
}
