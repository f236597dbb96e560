//! A case, and its invitations, as one caller may see them.

use caseledger_proto as pb;

use crate::{
    case::{Access, CaseState, Invitation, InvitationKind, Participant, Role, Version},
    chain::{ActorId, CaseId, Position},
    core::Base,
    refusal::Result,
};

/// For a caller that is no longer active, the case as it was at its cut-off.
pub fn case_view(base: &mut Base, id: CaseId, actor: &ActorId) -> Result<pb::Case> {
    let (case, horizon) = base.store.visible(id, actor)?;
    let shown = match case.state.milestones.last().is_none_or(|last| *last <= horizon.index) {
        true => view(&case.state, horizon),
        false => view(&*base.store.state_at(id, horizon.index)?, horizon),
    };
    let signed = base.signed(id, horizon)?;
    Ok(pb::Case {
        validated_position: signed.by_quorum.map(Into::into),
        manager_signed_position: signed.by_manager.map(Into::into),
        ..shown
    })
}

fn view(state: &CaseState, position: Position) -> pb::Case {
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
        validated_position: None,
        manager_signed_position: None,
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
    }
}

fn participant(state: &CaseState, participant: &Participant) -> pb::Participant {
    let has = |role| participant.roles.contains(&role);
    let is_only_manager = participant.roles == [Role::Manager];
    let shown_if = |applies: bool, state: &dyn ToString| if applies { state.to_string() } else { String::new() };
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

pub fn invitation_view(case: CaseId, invitation: Invitation<'_>) -> pb::Invitation {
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
    }
}
