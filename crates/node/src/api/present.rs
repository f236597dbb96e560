//! A case's state and its invitations, as the API shows them.

use caseledger_ledger::{Core, Invitations, Reader};
use caseledger_proto as pb;
use caseledger_shared::{
    case::{Access, CaseState, Invitation, InvitationKind, Membership, Participant, PresentEmbargo, Role, Version},
    chain::{ActorId, CaseId, Position},
    refusal::Result,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// One of many in a list.
    Listed,
    Whole,
}

/// For a caller that is no longer active, the case as it was at its cut-off.
pub fn present_case<C: Core>(
    core: &mut Reader<'_, C>,
    id: CaseId,
    actor: &ActorId,
    detail: Detail,
) -> Result<pb::Case> {
    let mut view = core.view(id, actor)?;
    let cut_off = view.cut_off();
    let (mut shown, frozen) =
        view.with_state(|state| (present_state(state, cut_off, detail), frozen_warning(state, actor, cut_off)))?;
    let present = view.present_embargo()?;
    let signed = view.signed()?;
    if detail == Detail::Whole && signed.by_quorum != Some(cut_off) {
        shown.awaited_validators = view.awaited_validators()?.iter().map(ActorId::to_string).collect();
    }
    Ok(pb::Case {
        validated_position: signed.by_quorum.map(Into::into),
        manager_signed_position: signed.by_manager.map(Into::into),
        warnings: frozen.into_iter().chain(core.warning(id)?).collect(),
        present_embargo: present.map(|present| match present {
            PresentEmbargo::Until(end) => pb::PresentEmbargo { has_ended: false, end_time: end.to_string() },
            PresentEmbargo::Ended => pb::PresentEmbargo { has_ended: true, end_time: String::new() },
        }),
        ..shown
    })
}

/// Why the actor sees no more than this state, if it is cut off in it.
fn frozen_warning(state: &CaseState, actor: &ActorId, cut_off: Position) -> Option<String> {
    let own = state.participant(actor).filter(|own| !own.is_active())?;
    let why = match own.membership {
        _ if own.is_revoked() => "Your master key was revoked.",
        Membership::Joined => "You have not agreed to the embargo.",
        Membership::Left => "You have left it.",
        _ => "You were removed.",
    };
    Some(format!(
        "You are not active in this case, so you see no entry after {}, and the case as it was then. {why}",
        cut_off.index
    ))
}

/// All of a case that its entries up to `position` say.
pub fn present_state(state: &CaseState, position: Position, detail: Detail) -> pb::Case {
    let past = state.past_embargoes().filter(|_| detail == Detail::Whole);
    let reports = state.reports.iter().map(|report| pb::Report {
        id: report.id.clone(),
        name: report.name.clone(),
        actor: report.actor.to_string(),
        log_index: Some(report.index),
    });
    pb::Case {
        seed: Some((&state.seed).into()),
        name: state.name.clone(),
        ledger_position: Some(position.into()),
        participants: state.participants.iter().map(|each| participant(state, each)).collect(),
        owner: state.owner().to_string(),
        closed: state.closed,
        embargo_state: state.embargo_state().into(),
        embargo: state.embargo().map(embargo),
        proposals: state.proposals().map(embargo).collect(),
        pxa_state: state.public.to_string(),
        reports: reports.collect(),
        ownership_offer: state
            .offer()
            .map(|(id, target)| pb::OwnershipOffer { id: id.into(), target: target.to_string() }),
        past_embargoes: past.map(|version| pb::Embargo { terms: String::new(), ..embargo(version) }).collect(),
        ..Default::default()
    }
}

fn participant(state: &CaseState, participant: &Participant) -> pb::Participant {
    let has = |role| participant.roles.contains(&role);
    let is_only_manager = participant.roles == [Role::Manager];
    let has_joined = participant.access != Access::Nothing || participant.membership == Membership::Joined;
    let shown_if =
        |applies: bool, state: &dyn ToString| if applies && has_joined { state.to_string() } else { String::new() };
    let consents = state.consents(participant).filter(|_| !is_only_manager);
    pb::Participant {
        actor: participant.actor.to_string(),
        roles: participant.roles.iter().map(Role::to_string).collect(),
        membership: participant.membership.to_string(),
        active: participant.is_active(),
        rm_state: shown_if(!is_only_manager, &participant.report),
        vf_state: shown_if(has(Role::Vendor), &participant.fix),
        d_state: shown_if(has(Role::Deployer), &participant.deployment),
        consents: consents
            .map(|(version, consent)| pb::Consent { embargo_id: version.id.clone(), state: consent.to_string() })
            .collect(),
        cut_off: match participant.access {
            Access::Through(position) => Some(position.into()),
            Access::Nothing | Access::Everything => None,
        },
        master_key: participant.manifest.as_ref().map(|manifest| manifest.master_key.to_string()).unwrap_or_default(),
        validates: participant.validates,
        revoked: participant.is_revoked(),
        vouched_for_by_operator: participant.vouched_for,
        needs_proofs: participant.manifest.as_ref().is_some_and(|manifest| manifest.needs_proofs()),
    }
}

fn embargo(version: &Version) -> pb::Embargo {
    pb::Embargo {
        id: version.id.clone(),
        invite_id: version.invite_id.clone(),
        end_time: version.end.to_string(),
        terms: version.terms.clone(),
        proposer: version.proposer.to_string(),
    }
}

/// What the actor is asked in one case.
pub fn present_invitations<C: Core>(
    core: &mut Reader<'_, C>,
    id: CaseId,
    actor: &ActorId,
) -> Result<pb::ListInvitationsResponse> {
    let Invitations { open, ended_embargo } = core.invitations(id, actor)?;
    let ended = ended_embargo.map(|ended| pb::EndedEmbargo { case_id: id.to_string(), embargo_id: ended.id.clone() });
    Ok(pb::ListInvitationsResponse {
        invitations: open.into_iter().map(|each| invitation(id, each)).collect(),
        ended_embargoes: Vec::from_iter(ended),
        next_page_token: String::new(),
    })
}

fn invitation(case: CaseId, invitation: Invitation<'_>) -> pb::Invitation {
    let kind = match invitation.kind {
        InvitationKind::Case => pb::InvitationKind::Case,
        InvitationKind::FullCase => pb::InvitationKind::FullCase,
        InvitationKind::Embargo => pb::InvitationKind::Embargo,
    };
    pb::Invitation {
        case_id: case.to_string(),
        id: invitation.id.into(),
        kind: kind.into(),
        inviter: invitation.inviter.to_string(),
        roles: invitation.roles.iter().map(Role::to_string).collect(),
        content: invitation.message.into(),
        // An invitee is shown the terms, and not who else is in the case. An id may name whoever chose it.
        embargo: invitation.embargo.map(embargo).map(|shown| match invitation.kind {
            InvitationKind::Case => {
                pb::Embargo { id: String::new(), proposer: String::new(), invite_id: String::new(), ..shown }
            }
            _ if shown.proposer != invitation.inviter.as_str() => pb::Embargo { proposer: String::new(), ..shown },
            _ => shown,
        }),
        floor: invitation.floor.map(Into::into),
        needs_own_consent: invitation.needs_own_consent,
    }
}
