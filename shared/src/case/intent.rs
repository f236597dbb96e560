//! Refusing an act that `apply` would admit, but without the effect that its sender meant.
//!
//! Only admission asks here. `apply` must go on admitting all that any release has admitted, so it can never become
//! stricter. What needs no state is worked out when the act is parsed, off the manager's lock.

use std::collections::BTreeSet;

use super::{
    act::Act,
    command::Command,
    fields::{Fields, link},
    machines::{Machine, PublicState},
    state::{CaseState, MANAGER, ObjectRef},
    vocabulary::Noun,
};
use crate::{
    chain::Time,
    json::{Json, Object},
    refusal,
    refusal::{Refusal, Result, quote},
    require,
};

const ADDRESSING: [&str; 5] = ["to", "cc", "bto", "bcc", "audience"];
const STATES: [&str; 4] = ["rmState", "vfState", "dState", "pxaState"];

/// What an act says of itself in members that `apply` does not read.
#[derive(Clone, Debug, Default)]
pub struct Intent {
    /// Why the act is refused, whatever the case's state.
    objection: Option<Refusal>,
    addressees: Vec<String>,
    /// What a status or a proposal says that it is about.
    subjects: Vec<String>,
    /// The case's status, as a participant's own status repeats it.
    nested_public: Option<PublicState>,
    /// Whether a status says that an embargo is in force.
    has_embargo: Option<bool>,
    /// The end that an act on an embargo version gives it.
    quoted_end: Option<Time>,
}

impl Intent {
    pub(super) fn of(act: &Act, activity: &Object<'_>, now: Time) -> Self {
        Self::read(act, activity, now)
            .unwrap_or_else(|objection| Self { objection: Some(objection), ..Self::default() })
    }

    fn read(act: &Act, activity: &Object<'_>, now: Time) -> Result<Self> {
        let object = activity.get("object").and_then(Json::object).unwrap_or_default();
        check_times(&act.command, activity, &object, now)?;
        check_states_have_effect(&act.command, activity, &object)?;
        let mut intent = Self::default();
        // An answer quotes its object, and is addressed to whoever asked. With no text of its own it hides nothing.
        let is_answer = matches!(act.command, Command::Refer { .. } | Command::LeaveCase);
        if !is_answer || activity.get("content").is_some() {
            intent.addressees = ids_in(activity, &ADDRESSING)?;
        }
        if !is_answer {
            intent.addressees.extend(ids_in(&object, &ADDRESSING)?);
        }
        match &act.command {
            Command::ParticipantStatus(_) => {
                intent.subjects =
                    [ids_in(activity, &["target"])?, ids_in(&object, &["context", "attributedTo"])?].concat();
                let nested = object.get("caseStatus").and_then(Json::object).unwrap_or_default();
                (intent.nested_public, intent.has_embargo) = (nested.state("pxaState")?, has_embargo(&nested));
            }
            Command::CaseStatus(_) | Command::ProposeEmbargo { .. } => {
                intent.subjects = [ids_in(activity, &["target"])?, ids_in(&object, &["context"])?].concat();
                intent.has_embargo = has_embargo(&object);
            }
            Command::Refer { .. } => {
                // An answer may quote the Invite, and that the embargo.
                let quoted = object.get("object").and_then(Json::object).unwrap_or(object);
                intent.quoted_end = quoted.text("endTime")?.map(|end| Time::from_recorded(&end)).transpose()?;
            }
            _ => {}
        }
        Ok(intent)
    }
}

/// The ids in these members, each of which may be an id, an object with one, or a list of those.
fn ids_in(holder: &Object<'_>, names: &[&str]) -> Result<Vec<String>> {
    let mut ids = Vec::new();
    for name in names {
        let Some(value) = holder.get(name).filter(|value| value.text() != "null") else { continue };
        for item in value.array().map_or(vec![value], Iterator::collect) {
            let id = link(item).ok_or_else(|| refusal!(BadActivity, "`{name}` must be an id, or a list of ids"))?;
            ids.push(id.into_owned());
        }
    }
    Ok(ids)
}

fn has_embargo(status: &Object<'_>) -> Option<bool> {
    Some(matches!(&*status.get("emState")?.string()?, "ACTIVE" | "REVISE"))
}

fn check_times(command: &Command, activity: &Object<'_>, object: &Object<'_>, now: Time) -> Result<()> {
    let time = |holder: &Object<'_>, name: &str| {
        let time = holder.text(name)?.map(|text| Time::from_rfc3339(&text)).transpose();
        time.map_err(|fault| refusal!(BadActivity, "`{name}` must be a time: {fault}"))
    };
    time(activity, "published")?;
    if matches!(command, Command::ProposeEmbargo { .. }) {
        time(object, "endTime")?;
    }
    let Some(proof) = activity.get("proof").and_then(Json::object) else { return Ok(()) };
    let of_proof = |name| time(&proof, name).map_err(|fault| refusal!(BadProof, "the proof's {fault}"));
    of_proof("created")?;
    require!(of_proof("expires")?.is_none_or(|end| now < end), BadProof, "the proof has expired; sign the act again");
    Ok(())
}

/// A state moves nothing unless it is in the object of a status.
fn check_states_have_effect(command: &Command, activity: &Object<'_>, object: &Object<'_>) -> Result<()> {
    let stray_in = |holder: &Object<'_>| STATES.into_iter().find(|name| holder.get(name).is_some());
    let is_note = matches!(command, Command::Note);
    if let Some(name) = stray_in(activity).or_else(|| stray_in(object).filter(|_| is_note)) {
        let status = if name == "pxaState" { "CaseStatus" } else { "ParticipantStatus" };
        return Err(refusal!(BadActivity, "`{name}` has no effect here; send it in the `object` of Add({status})"));
    }
    if matches!(command, Command::OtherObject)
        && let Some(name) = object.text("type")?
        && let Some(known) = Noun::resembled_by(&name)
    {
        return Err(refusal!(UnknownAct, "the object's type {} would have no effect; write \"{known}\"", quote(&name)));
    }
    Ok(())
}

impl CaseState {
    /// Call it only for an act that [`CaseState::classify`] has passed, since a refusal may show the case's state.
    pub fn check_intent(&self, act: &Act, intent: &Intent) -> Result<()> {
        if let Some(objection) = &intent.objection {
            return Err(objection.clone());
        }
        self.check_addressing(act, &intent.addressees)?;
        self.check_subjects(act, &intent.subjects)?;
        if let Some(nested) = intent.nested_public {
            require!(
                nested.open_moves().contains(&self.public),
                BadActivity,
                "`caseStatus.pxaState` has no effect in a ParticipantStatus; the owner says what is public with \
                 Add(CaseStatus), and anyone else tells it with a note"
            );
        }
        let ends_embargo = matches!(act.command, Command::CaseStatus(public) if public != PublicState::Unknown);
        require!(
            ends_embargo || intent.has_embargo.is_none_or(|said| said == self.in_force.is_some()),
            BadActivity,
            "`emState` has no effect, and the embargo is {}; its owner changes that with Add(EmbargoEvent) or \
             Remove(EmbargoEvent)",
            self.embargo_state()
        );
        if let (Command::Refer { id, .. }, Some(quoted)) = (&act.command, intent.quoted_end)
            && let Some(ObjectRef::Embargo(version) | ObjectRef::EmbargoInvite(version)) = self.named.get(id)
        {
            let end = self.versions[*version].end;
            require!(
                quoted == end,
                BadActivity,
                "this embargo version ends at {end}, and `endTime` cannot change that; propose another with \
                 Invite(EmbargoEvent)"
            );
        }
        Ok(())
    }

    /// Every active participant reads every entry, so addressing may say only that.
    fn check_addressing(&self, act: &Act, addressees: &[String]) -> Result<()> {
        let concerned = match &act.command {
            Command::Invite { invitee, .. } => Some(invitee),
            Command::OfferOwnership { target } => Some(target),
            _ => None,
        };
        let (mut named, mut names_all) = (BTreeSet::new(), false);
        for id in addressees.iter().filter(|id| concerned.is_none_or(|actor| actor.as_str() != *id)) {
            if self.seed.case.is(id.strip_suffix("/participants").unwrap_or(id)) {
                names_all = true;
                continue;
            }
            let seat = self.seat_named(id).filter(|seat| self.participants[*seat].is_active()).ok_or_else(|| {
                refusal!(
                    BadActivity,
                    "this act is addressed to {}, who is no active participant and would not get it, while all who are \
                     would; leave `to`, `cc`, `bto`, `bcc` and `audience` out",
                    quote(id)
                )
            })?;
            named.insert(seat);
        }
        named.remove(&MANAGER);
        if names_all || named.is_empty() {
            return Ok(());
        }
        let readers = self.participants.iter().enumerate().skip(1).filter(|(_, each)| each.is_active());
        let mut left_out = readers.filter(|(seat, each)| !named.contains(seat) && each.actor != act.actor);
        left_out.next().map_or(Ok(()), |(_, reader)| {
            Err(refusal!(
                BadActivity,
                "this act is addressed to some participants, but all would read it, {} among them; to tell everyone, \
                 leave `to`, `cc`, `bto`, `bcc` and `audience` out, and to tell only some, open a case with them",
                reader.actor
            ))
        })
    }

    /// A status or an embargo holds for the whole case, and a participant's status for its sender.
    fn check_subjects(&self, act: &Act, subjects: &[String]) -> Result<()> {
        let own_seat =
            self.seats.get(&act.actor).copied().filter(|_| matches!(act.command, Command::ParticipantStatus(_)));
        for id in subjects.iter().filter(|id| !self.seed.case.is(id)) {
            // `apply` itself refuses a status that is about another participant.
            require!(
                own_seat.is_some() && self.seat_named(id).is_some(),
                BadActivity,
                "this would hold for the whole case{}, and not only for {}; leave `context`, `target` and \
                 `attributedTo` out to mean that, or say it in a note",
                if own_seat.is_some() { " and for its sender" } else { "" },
                quote(id)
            );
        }
        Ok(())
    }
}
