//! The entries that the manager writes of its own accord, and their activities.

use serde_json::{Value, json};

use super::{
    act::Act,
    command::{Command, Seat},
    draft::Draft,
    state::{CaseState, Role},
};
use crate::{
    chain::{ActorId, CaseId, Position, Seed, Time},
    identity::Manifest,
    refusal,
    refusal::Result,
    require,
};

const CONTEXT: &str = "https://www.w3.org/ns/activitystreams";

/// Something that the state calls for and only the manager can supply.
#[derive(Clone, Debug)]
pub enum SystemAct {
    /// Follow an Invite with the invitee's manifest.
    Seat(Manifest),
    InviteToFullCase(ActorId),
    /// Record a newer manifest, a revocation, or a new master after a revocation.
    UpdateKey(Manifest),
    EndEmbargo(String),
}

/// What entry 0 holds.
pub struct Opening {
    pub id: Option<String>,
    pub creator: ActorId,
    pub seed: Seed,
    pub name: String,
    /// The manager's first.
    pub seats: Vec<Seat>,
}

impl CaseId {
    /// Whether an id is among those that the manager gives its own acts. Nobody else may use one up.
    pub fn reserves(&self, id: &str) -> bool {
        id.as_bytes().strip_prefix(&self.to_ascii()).is_some_and(|rest| rest.starts_with(b"/manager/"))
    }

    /// Refuses an act that is not one of the manager's own, and would use up one of their ids.
    pub fn check_ids_of(&self, act: &Act) -> Result<()> {
        let names_embargo = matches!(&act.command, Command::ProposeEmbargo { id, .. } if self.reserves(id));
        require!(!self.reserves(&act.id) && !names_embargo, NotAllowed, "ids under {self}/manager/ are the manager's");
        Ok(())
    }

    fn manager_act_id(&self, index: i32) -> String {
        format!("{self}/manager/{index}")
    }
}

impl CaseState {
    /// The next entry that follows from the last act. `manifest_of` gives an invitee's manifest.
    pub fn next_system_act(&self, manifest_of: impl Fn(&ActorId) -> Option<Manifest>) -> Option<SystemAct> {
        self.participants.iter().filter(|_| !self.closed).find_map(|participant| match &participant.invite {
            Some(invite) if !invite.is_seated => manifest_of(&participant.actor).map(SystemAct::Seat),
            _ => participant.awaits_full_case().then(|| SystemAct::InviteToFullCase(participant.actor.clone())),
        })
    }

    /// The manager's act for `system_act`, to follow `tail`.
    pub fn draft_system_act(&self, system_act: &SystemAct, tail: Position, now: Time) -> Result<Draft> {
        let case = self.seed.case;
        let participant = |manifest: &Manifest| {
            let seat = self.seats.get(&manifest.actor).copied().unwrap_or_default();
            self.participant_object(seat, manifest, &self.participants[seat].roles)
        };
        let mut activity = match system_act {
            SystemAct::Seat(manifest) => {
                json!({"type": "Add", "object": participant(manifest), "target": case.to_string()})
            }
            SystemAct::UpdateKey(manifest) => json!({"type": "Update", "object": participant(manifest)}),
            SystemAct::InviteToFullCase(invitee) => {
                json!({"type": "Invite", "object": {"type": "VulnerabilityCase", "id": case.to_string()}, "to": invitee})
            }
            SystemAct::EndEmbargo(id) => json!({"type": "Remove", "object": {"type": "EmbargoEvent", "id": id}}),
        };
        activity["id"] = case.manager_act_id(tail.index.saturating_add(1)).into();
        activity["ledgerPosition"] = json!(tail);
        let manager = self.manager().ok_or_else(|| refusal!(WrongState, "the case has no entry 0"))?;
        draft(case, activity, &manager.actor, now)
    }

    fn participant_object(&self, seat: usize, manifest: &Manifest, roles: &[Role]) -> Value {
        json!({
            "type": "CaseParticipant",
            "id": self.participant_id(seat),
            "attributedTo": manifest.actor,
            "roles": roles.iter().map(Role::to_string).collect::<Vec<_>>(),
            "manifest": **manifest,
        })
    }
}

impl Opening {
    pub fn draft(&self, manager: &ActorId) -> Result<Draft> {
        let (Seed { case, published, owner }, empty) = (&self.seed, CaseState::new(self.seed.clone()));
        let seats = self.seats.iter().enumerate();
        let seats: Vec<_> =
            seats.map(|(number, seat)| empty.participant_object(number, &seat.manifest, &seat.roles)).collect();
        let activity = json!({
            "type": "Create",
            "id": self.id.clone().unwrap_or_else(|| case.manager_act_id(0)),
            "attributedTo": self.creator,
            "object": {
                "type": "VulnerabilityCase",
                "id": case.to_string(),
                "name": self.name,
                "published": published.to_string(),
                "attributedTo": owner,
                "caseParticipants": seats,
            },
        });
        draft(*case, activity, manager, *published)
    }
}

fn draft(case: CaseId, mut activity: Value, manager: &ActorId, now: Time) -> Result<Draft> {
    activity["@context"] = CONTEXT.into();
    Draft::parse(case, &activity.to_string(), manager, now, || case.0)
}
