//! What an activity does, read from its `type` and `object`.

use super::{
    fields::{Fields, ID_BYTES_MAX, link, one_of, resembles},
    machines::{DeploymentState, FixState, PublicState, ReportState},
    state::Role,
    vocabulary::{Noun, Rule, Verb, unknown_pair},
};
use crate::{
    chain::{ActorId, CaseId, Seed, Time},
    identity::Manifest,
    json::{Json, Object},
    refusal,
    refusal::{Result, quote},
    require,
};

/// The case's state keeps these texts, and `GetCase` and `ListInvitations` must fit in a message.
const NAME_BYTES_MAX: usize = 1024;
const MESSAGE_BYTES_MAX: usize = 4096;
const TERMS_BYTES_MAX: usize = 16 << 10;

#[derive(Clone, Debug)]
pub enum Command {
    Note,
    OtherObject,
    Report {
        id: Option<String>,
        name: String,
    },
    CreateCase {
        seed: Seed,
        name: String,
        seats: Vec<Seat>,
    },
    Invite {
        invitee: ActorId,
        roles: Vec<Role>,
        message: String,
    },
    Seat(Manifest),
    UpdateKey(Manifest),
    InviteToFullCase {
        invitee: ActorId,
    },
    ProposeEmbargo {
        id: String,
        end: Time,
        terms: String,
    },
    ParticipantStatus(Status),
    CaseStatus(PublicState),
    OfferOwnership {
        target: ActorId,
    },
    LeaveCase,
    /// An act on something that is already in the case. Only the case's state can say what that is.
    Refer {
        verb: Verb,
        id: String,
        declared: Option<Noun>,
    },
}

/// A first participant.
#[derive(Clone, Debug)]
pub struct Seat {
    pub manifest: Manifest,
    pub roles: Vec<Role>,
}

#[derive(Clone, Debug)]
pub struct Status {
    /// Whatever the activity says the status is about.
    pub subjects: Vec<String>,
    pub report: Option<ReportState>,
    pub fix: Option<FixState>,
    pub deployment: Option<DeploymentState>,
}

impl Command {
    /// The manifests that it puts in the ledger.
    pub fn manifests(&self) -> Vec<&Manifest> {
        match self {
            Self::CreateCase { seats, .. } => seats.iter().map(|seat| &seat.manifest).collect(),
            Self::Seat(manifest) | Self::UpdateKey(manifest) => vec![manifest],
            _ => Vec::new(),
        }
    }

    pub fn parse(case: CaseId, activity: &Object<'_>) -> Result<Self> {
        let verb = activity.required("type")?;
        let object = activity.get("object").ok_or_else(|| refusal!(BadActivity, "`object` is missing"))?;
        let inline = object.object();
        let declared = inline.as_ref().map(|inline| inline.text("type")).transpose()?.flatten();
        let verb: Verb = verb.parse().map_err(|_| unknown_pair(&verb, declared.as_deref().unwrap_or_default()))?;
        let declared = declared.map(|name| Noun::of_type(verb, &name)).transpose()?;
        let id = || {
            let id = link(object).filter(|id| id.len() <= ID_BYTES_MAX);
            id.ok_or_else(|| refusal!(BadActivity, "`object` must be an id, or an object with a `type` or an `id`"))
        };
        let this_case = || {
            require!(case.is(&id()?), BadActivity, "`object` must be this case, {case}");
            Ok(())
        };
        let noun = match declared {
            None if case.is(&id()?) => Some(Noun::VulnerabilityCase),
            None if verb == Verb::Invite => Some(Noun::Actor),
            declared => declared,
        };
        let inline = inline.unwrap_or_default();
        let actor_in = |name| -> Result<ActorId> {
            let actor = activity.get(name).and_then(link);
            actor.ok_or_else(|| refusal!(BadActivity, "`{name}` must name one actor"))?.parse()
        };
        Ok(match (verb, noun) {
            (Verb::Add | Verb::Create, Some(Noun::Note)) => Self::Note,
            (Verb::Add, Some(Noun::Other)) => Self::OtherObject,
            (Verb::Add, Some(Noun::VulnerabilityReport)) => {
                let name = inline.text("name")?.unwrap_or_default();
                let name = name[..name.floor_char_boundary(NAME_BYTES_MAX)].to_owned();
                Self::Report { id: inline.text("id")?.map(|_| inline.id()).transpose()?, name }
            }
            (Verb::Create, Some(Noun::VulnerabilityCase)) => create_case(&inline)?,
            (Verb::Invite, Some(Noun::Actor)) => Self::Invite {
                invitee: id()?.parse()?,
                roles: invited_roles(activity)?,
                message: activity.kept("content", MESSAGE_BYTES_MAX)?,
            },
            (Verb::Add, Some(Noun::CaseParticipant)) => Self::Seat(manifest(&inline)?),
            (Verb::Update, Some(Noun::CaseParticipant)) => Self::UpdateKey(manifest(&inline)?),
            (Verb::Invite, Some(Noun::VulnerabilityCase)) => {
                this_case().and(actor_in("to").map(|invitee| Self::InviteToFullCase { invitee }))?
            }
            (Verb::Invite, Some(Noun::EmbargoEvent)) => Self::ProposeEmbargo {
                // A version with no id of its own is named after its Invite.
                id: match inline.text("id")? {
                    Some(_) => inline.id()?,
                    None => format!("{}#embargo", activity.kept("id", ID_BYTES_MAX - "#embargo".len())?),
                },
                end: Time::from_recorded(&inline.required("endTime")?)?,
                terms: inline.kept("content", TERMS_BYTES_MAX)?,
            },
            (Verb::Add, Some(Noun::ParticipantStatus)) => {
                Self::ParticipantStatus(participant_status(activity, &inline)?)
            }
            (Verb::Add, Some(Noun::CaseStatus)) => {
                refuse_misspelled_states(&inline, &["pxaState"])?;
                let state = inline.state("pxaState")?;
                Self::CaseStatus(state.ok_or_else(|| refusal!(BadActivity, "a CaseStatus needs `pxaState`"))?)
            }
            (Verb::Offer, Some(Noun::VulnerabilityCase)) => {
                this_case().and(actor_in("target").map(|target| Self::OfferOwnership { target }))?
            }
            (Verb::Leave, Some(Noun::VulnerabilityCase)) => this_case().map(|()| Self::LeaveCase)?,
            (_, declared) => {
                // Only the case can tell one kind of Invite from another.
                if let Some(noun) = declared.filter(|noun| *noun != Noun::Invite) {
                    Rule::find(verb, noun)?;
                }
                Self::Refer { verb, id: id()?.into_owned(), declared }
            }
        })
    }
}

fn create_case(case: &Object<'_>) -> Result<Command> {
    let managers_own = || refusal!(NotAllowed, "only the manager writes Create(VulnerabilityCase); call `CreateCase`");
    let seat = |seat: Json<'_>| {
        let seat = seat.object().ok_or_else(managers_own)?;
        Ok(Seat { manifest: manifest(&seat)?, roles: roles(&seat)? })
    };
    let seats = case.get("caseParticipants").and_then(Json::array).ok_or_else(managers_own)?;
    Ok(Command::CreateCase {
        // The manager, the owner and perhaps a reporter. A longer list fails in `apply` without being verified.
        seats: seats.take(4).map(seat).collect::<Result<_>>()?,
        seed: Seed {
            case: case.required("id")?.parse()?,
            published: case.required("published")?.parse()?,
            owner: case.required("attributedTo")?.parse()?,
        },
        name: case.kept("name", NAME_BYTES_MAX)?,
    })
}

fn manifest(participant: &Object<'_>) -> Result<Manifest> {
    let manifest = participant.get("manifest").ok_or_else(|| {
        refusal!(NotAllowed, "only the manager adds or updates a CaseParticipant; the owner sends Invite(actor URI)")
    })?;
    Manifest::parse(manifest.text())
}

impl Role {
    pub fn parse(name: &str) -> Result<Self> {
        one_of(name, "roles")
    }
}

fn roles(holder: &Object<'_>) -> Result<Vec<Role>> {
    let wrong = || refusal!(BadActivity, r#"`roles` must be a list such as ["vendor"]"#);
    let names = holder.get("roles").and_then(Json::array).ok_or_else(wrong)?;
    let mut roles = names.map(|name| Role::parse(&name.string().ok_or_else(wrong)?)).collect::<Result<Vec<Role>>>()?;
    roles.sort_unstable();
    roles.dedup();
    Ok(roles)
}

fn invited_roles(invite: &Object<'_>) -> Result<Vec<Role>> {
    let roles = roles(invite)?;
    require!(
        !roles.is_empty() && !roles.contains(&Role::Owner) && !roles.contains(&Role::Manager),
        BadActivity,
        "an Invite's `roles` are among reporter, vendor, deployer, coordinator and observer; ownership moves by Offer"
    );
    Ok(roles)
}

fn participant_status(activity: &Object<'_>, status: &Object<'_>) -> Result<Status> {
    refuse_misspelled_states(status, &["rmState", "vfState", "dState"])?;
    let subjects = [activity.get("target"), status.get("attributedTo"), status.get("context")];
    let status = Status {
        subjects: subjects.into_iter().flatten().filter_map(link).map(String::from).collect(),
        report: status.state("rmState")?,
        fix: status.state("vfState")?,
        deployment: status.state("dState")?,
    };
    require!(
        status.report.is_some() || status.fix.is_some() || status.deployment.is_some(),
        BadActivity,
        "a ParticipantStatus needs `rmState`, `vfState` or `dState`"
    );
    Ok(status)
}

/// A state under a name that `apply` does not read would be admitted and have no effect.
fn refuse_misspelled_states(status: &Object<'_>, read: &[&str]) -> Result<()> {
    const SPELLINGS: [&str; 10] =
        ["rmState", "vfState", "dState", "pxaState", "vfdState", "rm", "vf", "d", "vfd", "pxa"];
    for (name, _) in status.members() {
        require!(
            read.contains(&&*name) || !SPELLINGS.iter().any(|known| resembles(&name, known)),
            BadActivity,
            "{} has no effect here; a ParticipantStatus takes `rmState`, `vfState` and `dState`, and a CaseStatus \
             takes `pxaState`",
            quote(&name)
        );
    }
    Ok(())
}
