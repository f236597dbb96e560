//! What the organisations do: random acts, many of which are refused.

use std::time::Duration;

use case_manager::core::NewCase;
use caseledger_client::system::random_uuid;
use caseledger_ledger::{Core, Purpose, Reader};
use caseledger_shared::{
    case::Role,
    chain::CaseId,
    messages::{Receipt, Submission},
    refusal::Result,
};
use caseledger_tests::{add, note, on};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::world::{ManagerOutput, ORGANISATIONS, PROTECTED, World, grant};

impl World {
    pub fn create_case(&mut self) {
        let (creator, owner) = (self.random.usize(..ORGANISATIONS), self.random.usize(..ORGANISATIONS));
        let now = self.manager.now(self.now);
        let Some(manager) = self.manager.core.as_mut().filter(|_| self.cases.len() < 4) else { return };
        let (case, owner) =
            (CaseId(Uuid::from_u128(self.random.u128(..))), Some(self.organisations[owner].actor().clone()));
        let new = NewCase { case, name: "simulated".into(), id: None, owner, owner_roles: vec![Role::Vendor] };
        self.cases.extend(manager.create_case(self.organisations[creator].actor(), new, now));
    }

    /// The actor and the activity of a plausible next act.
    fn invent(&mut self, case: CaseId) -> Option<(usize, Value)> {
        let state = &self.manager.core.as_mut()?.ledger_mut().store.case(case).unwrap()?.state;
        let (anyone, other) =
            (self.random.usize(..ORGANISATIONS), self.organisations[self.random.usize(..ORGANISATIONS)].actor());
        let owner = self.organisations.iter().position(|organisation| organisation.actor() == state.owner())?;
        let invitations = state.invitations(self.organisations[anyone].actor());
        let embargo_id = format!("embargo-{}", self.sent.len());
        let end = (self.now.wall + Duration::from_secs(self.random.u64(5..400))).to_string();
        let in_force = state.embargo().map_or("none", |embargo| &embargo.id);
        Some(match self.random.u8(..40) {
            0..4 => (owner, json!({"type": "Invite", "object": other, "roles": ["vendor"]})),
            4..14 if !invitations.is_empty() => (
                anyone,
                on(if self.random.u8(..5) == 0 { "Reject" } else { "Accept" }, self.random.choice(&invitations)?.id),
            ),
            14..17 => (
                anyone,
                json!({"type": "Invite", "object": {"type": "EmbargoEvent", "id": embargo_id, "endTime": end}}),
            ),
            17..21 => (owner, on("Add", &state.proposals().last()?.id)),
            21 => (anyone, on("Leave", in_force)),
            22 => (owner, on("Remove", in_force)),
            23 => (owner, on("Remove", other.as_str())),
            24 if anyone != owner || self.random.u8(..4) == 0 => (anyone, on("Leave", &case.to_string())),
            25 => (owner, json!({"type": "Offer", "object": case.to_string(), "target": other})),
            26 => (anyone, on("Accept", state.offer()?.0)),
            27 => (
                anyone,
                add(
                    json!({"type": "ParticipantStatus", "rmState": self.random.choice(["VALID", "ACCEPTED", "INVALID"])}),
                ),
            ),
            28 => (anyone, add(json!({"type": "VulnerabilityReport"}))),
            _ => (if self.random.bool() { owner } else { anyone }, note("simulated")),
        })
    }

    pub fn act(&mut self) {
        let Some(case) = self.random.choice(&self.cases).copied() else { return };
        let Some((organisation, mut activity)) = self.invent(case) else { return };
        activity["id"] = format!("act-{}", self.sent.len()).into();
        self.sent.push((organisation, case, activity.to_string()));
        self.send(self.sent.len() - 1);
    }

    pub fn retry(&mut self) {
        if !self.sent.is_empty() {
            let number = self.random.usize(..self.sent.len());
            self.send(number);
        }
    }

    /// Through one of the actor's replicas, or straight to the manager.
    fn send(&mut self, number: usize) {
        let ((organisation, case, text), place) = (self.sent[number].clone(), self.random.usize(..self.sites.len()));
        let site = &mut self.sites[place];
        let now = site.machine.now(self.now);
        if let Some(replica) = site.machine.core.as_mut().filter(|_| site.organisation == organisation) {
            let act = Submission::parse(
                &case.to_string(),
                Ok(text),
                self.organisations[organisation].actor(),
                now.wall,
                random_uuid,
            );
            let answers = self.answers.clone();
            let keep = move |results: Result<Vec<_>>| {
                answers.lock().push((case, organisation, results.and_then(|mut results| results.remove(0))))
            };
            Reader::new(replica).role().forward(vec![act], Box::new(keep), now);
        } else if self.manager.core.is_some() {
            let is_signed = self.random.u8(..4) < if organisation == PROTECTED { 3 } else { 1 };
            let result = self.submit_directly(organisation, case, &text, is_signed);
            self.manager.hold_back(ManagerOutput::Results((case, organisation, result)));
        }
    }

    /// Stamps the act with the last entry that its sender may see, and has the manager judge it.
    pub fn submit_directly(
        &mut self,
        organisation: usize,
        case: CaseId,
        text: &str,
        is_signed: bool,
    ) -> Result<Receipt> {
        let (identity, true_time) = (self.organisations[organisation].clone(), self.now);
        let (manager, now) = self.manager();
        // The command publishes its manifest before each act.
        manager.ledger_mut().admit_manifest(identity.manifest()).unwrap();
        manager.check_grant(&grant(&identity), Purpose::Ledger, now)?;
        let mut act =
            Submission::parse(&case.to_string(), Ok(text.into()), identity.actor(), true_time.wall, random_uuid);
        if let Ok(draft) = &mut act.draft {
            if let Ok(cut_off) = manager.ledger_mut().view(case, identity.actor()).map(|view| view.cut_off()) {
                draft.stamp(cut_off).unwrap();
            }
            if is_signed {
                draft.sign(identity.key());
            }
        }
        let result = manager.submit(identity.actor(), vec![act], now).remove(0);
        let is_new = result.as_ref().is_ok_and(|receipt| !receipt.duplicate);
        assert!(!is_new || is_signed || organisation != PROTECTED, "a protected actor's act is admitted with no proof");
        result
    }
}
