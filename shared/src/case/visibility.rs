//! Who sees what. Every call, link, page and receipt asks here.

use super::{
    machines::VersionState,
    state::{Access, CaseState, Consent, FullCase, MANAGER, Membership, Participant, Role, SeatNumber, Version},
};
use crate::{
    chain::{ActorId, CaseId, Position, Time},
    refusal,
    refusal::Refusal,
};

/// The one answer both for a case that does not exist and for one that the caller may not know of.
pub fn not_found(case: CaseId) -> Refusal {
    refusal!(CaseNotFound, "there is no case {case} here for this actor; its list of cases shows those that there are")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InvitationKind {
    Case,
    FullCase,
    Embargo,
}

/// All that an invitee is shown of an Invite. The activity itself would tell more: its stamp counts the entries.
#[derive(Debug)]
pub struct Invitation<'a> {
    pub kind: InvitationKind,
    pub id: &'a str,
    pub inviter: &'a ActorId,
    pub roles: &'a [Role],
    pub message: &'a str,
    pub embargo: Option<&'a Version>,
    /// Joining does not agree to that embargo, which came after the Invite and ends later than the one that it showed.
    pub needs_own_consent: bool,
    pub floor: Option<Position>,
}

impl CaseState {
    /// The last entry that `actor` may see of a chain that ends at `tail`, or nothing if it may not know of the case.
    pub fn cut_off(&self, actor: &ActorId, tail: Position) -> Option<Position> {
        match self.participant(actor)?.access {
            Access::Nothing => None,
            Access::Through(cut_off) => Some(cut_off),
            Access::Everything => Some(tail),
        }
    }

    /// Whether the participant has joined, and has agreed to the embargo in force.
    pub fn is_bound(&self, participant: &Participant) -> bool {
        participant.membership == Membership::Joined
            && self.in_force.is_none_or(|version| participant.consent(version) == Consent::Agreed)
    }

    /// Works out who is active after the entry at `position`.
    pub(super) fn settle_access(&mut self, position: Position) {
        for seat in 0..self.participants.len() {
            let participant = &self.participants[seat];
            let is_active = seat == MANAGER || self.is_bound(participant) && !participant.is_revoked();
            let participant = &mut self.participants[seat];
            participant.seated = participant.seated.min(position.index);
            if is_active != participant.is_active() {
                participant.access = if is_active { Access::Everything } else { Access::Through(position) };
                participant.access_changed = position.index;
            }
        }
    }

    /// The Invites that `actor` may answer.
    pub fn invitations(&self, actor: &ActorId) -> Vec<Invitation<'_>> {
        self.seats.get(actor).map_or_else(Vec::new, |seat| self.invitations_of(*seat))
    }

    /// For each participant, whether it has an invitation, or an ended embargo to be told of.
    pub fn who_is_asked(&self) -> impl Iterator<Item = bool> {
        self.participants.iter().enumerate().map(|(seat, participant)| {
            !self.invitations_of(seat).is_empty()
                || self.last_binding(participant).is_some_and(|(_, has_ended)| has_ended)
        })
    }

    fn invitations_of(&self, seat: SeatNumber) -> Vec<Invitation<'_>> {
        let participant = &self.participants[seat];
        if self.closed || participant.is_revoked() {
            return Vec::new();
        }
        let plain = |kind, id, inviter| Invitation {
            kind,
            id,
            inviter,
            roles: &[],
            message: "",
            embargo: None,
            needs_own_consent: false,
            floor: None,
        };
        let mut invitations = Vec::new();
        if let Some(invite) = &participant.invite {
            let mut agreed = std::iter::successors(invite.shown, |version| self.heir_of(*version));
            invitations.push(Invitation {
                needs_own_consent: self.in_force.is_some_and(|in_force| agreed.all(|version| version != in_force)),
                roles: &invite.roles,
                message: &invite.message,
                embargo: self.embargo(),
                ..plain(InvitationKind::Case, &invite.id, &self.participants[invite.inviter].actor)
            });
        }
        if let FullCase::Invited { id, floor, is_answered: false } = &participant.full_case
            && participant.is_active()
        {
            let manager = &self.participants[MANAGER].actor;
            invitations.push(Invitation { floor: Some(*floor), ..plain(InvitationKind::FullCase, id, manager) });
        }
        if participant.membership == Membership::Joined && (seat != MANAGER || self.owner == MANAGER) {
            // One that has turned down the embargo in force still sees its Invite: accepting it is the way back.
            let is_owed = |(version, consent): &(&Version, Consent)| match version.state {
                VersionState::Active => *consent != Consent::Agreed,
                _ => *consent == Consent::Pending,
            };
            // The manager stands in for a proposer that came after the cut-off.
            let is_known = |proposer: &&Participant| match participant.access {
                Access::Nothing => false,
                Access::Through(cut_off) => proposer.seated <= cut_off.index,
                Access::Everything => true,
            };
            invitations.extend(self.consents(participant).filter(is_owed).map(|(version, _)| {
                let inviter =
                    self.participant(&version.proposer).filter(is_known).unwrap_or(&self.participants[MANAGER]);
                Invitation {
                    embargo: Some(version),
                    ..plain(InvitationKind::Embargo, &version.invite_id, &inviter.actor)
                }
            }));
        }
        invitations
    }

    /// The last version that bound the participant, if it is no longer active, with whether that embargo has ended.
    fn last_binding(&self, participant: &Participant) -> Option<(&Version, bool)> {
        if participant.is_active() {
            return None;
        }
        let was_in_force = |version: &Version| {
            matches!(version.state, VersionState::Active | VersionState::Superseded | VersionState::Terminated)
        };
        let signed =
            participant.consents.iter().filter(|(_, consent)| matches!(consent, Consent::Agreed | Consent::Withdrawn));
        let last = signed.map(|(number, _)| *number).rfind(|number| was_in_force(&self.versions[*number]))?;
        // A superseded version lives on in its successors, so it has ended only when one of them has.
        let has_ended = self.in_force.is_none()
            || self.versions[last..].iter().any(|later| later.state == VersionState::Terminated);
        Some((&self.versions[last], has_ended))
    }

    /// The last version that bound `actor`, if it is no longer active and that embargo has ended.
    pub fn ended_embargo(&self, actor: &ActorId) -> Option<&Version> {
        self.last_binding(self.participant(actor)?).filter(|(_, has_ended)| *has_ended).map(|(version, _)| version)
    }

    /// What an inactive participant is told of the embargo, although that lies past its cut-off.
    pub fn present_embargo(&self, actor: &ActorId) -> Option<PresentEmbargo> {
        let participant = self.participant(actor).filter(|participant| !participant.is_active())?;
        let end = self.embargo().map(|embargo| PresentEmbargo::Until(embargo.end));
        match self.last_binding(participant) {
            // It need only agree to be bound.
            _ if participant.membership == Membership::Joined && end.is_some() => end,
            Some((_, false)) => end,
            Some((_, true)) => Some(PresentEmbargo::Ended),
            None => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PresentEmbargo {
    Until(Time),
    Ended,
}

impl Participant {
    /// Whether a refusal may show it that the case exists.
    pub fn knows_of_case(&self) -> bool {
        self.access != Access::Nothing || matches!(self.membership, Membership::Invited | Membership::Joined)
    }

    pub(super) fn awaits_full_case(&self) -> bool {
        self.full_case == FullCase::Due && self.is_active()
    }
}
