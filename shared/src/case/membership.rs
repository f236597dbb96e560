//! The effects of acts on who is in a case: opening it, invitations, keys, leaving, removal and ownership.

use super::{
    command::Seat,
    machines::{Machine, ReportState},
    state::{
        CaseInvite, CaseState, Consent, FullCase, MANAGER, Membership, ObjectRef, PARTICIPANTS_MAX, Participant, Role,
        SeatNumber,
    },
    vocabulary::Verb,
};
use crate::{
    chain::{ActorId, Position, Seed},
    identity::Manifest,
    refusal,
    refusal::{Refusal, Result},
    require,
};

impl Participant {
    fn bind(&mut self, manifest: &Manifest) {
        if !manifest.is_revocation() {
            self.validates = manifest.validates;
        }
        self.manifest = Some(manifest.clone());
    }

    /// Whether `manifest` binds another master. Only a revocation makes room for that.
    fn check_successor(&self, manifest: &Manifest) -> Result<bool> {
        let Some(held) = &self.manifest else { return Ok(false) };
        let is_new_master = held.master_key != manifest.master_key;
        require!(
            if is_new_master { held.is_revocation() } else { manifest.sequence >= held.sequence },
            BadManifest,
            "this manifest of {} is older than the ledger's, or has another master key with no revocation before it",
            self.actor
        );
        Ok(is_new_master)
    }
}

impl CaseState {
    pub(super) fn open(&mut self, manager: &ActorId, seed: &Seed, name: &str, seats: &[Seat]) -> Result<()> {
        require!(self.participants.is_empty(), WrongState, "the case has been created already");
        require!(*seed == self.seed, BadActivity, "the case in entry 0 is not the one in the seed");
        let mut opened = Self { name: name.to_owned(), ..Self::new(seed.clone()) };
        for Seat { manifest, roles } in seats {
            let actor = &manifest.actor;
            require!(
                !manifest.is_revocation()
                    && !opened.seats.contains_key(actor)
                    && (actor == manager) == opened.participants.is_empty()
                    && (actor == manager) == roles.contains(&Role::Manager)
                    && (*actor == seed.owner) == roles.contains(&Role::Owner),
                BadActivity,
                "{actor} cannot have this seat in entry 0"
            );
            opened.check_master_is_free(manifest)?;
            let seat = opened.add_participant(actor, Membership::Joined);
            opened.participants[seat].roles.clone_from(roles);
            opened.participants[seat].bind(manifest);
        }
        let owner = opened.seats.get(&seed.owner).filter(|_| seats.len() <= 3);
        opened.owner =
            *owner.ok_or_else(|| refusal!(BadActivity, "entry 0 seats the manager, the owner and a reporter"))?;
        *self = opened;
        Ok(())
    }

    fn add_participant(&mut self, actor: &ActorId, membership: Membership) -> SeatNumber {
        self.seats.insert(actor.clone(), self.participants.len());
        self.participants.push(Participant::new(actor.clone(), membership));
        self.participants.len() - 1
    }

    /// One master in two seats would be two validations.
    fn check_master_is_free(&self, manifest: &Manifest) -> Result<()> {
        let mut held = self.participants.iter().filter_map(|participant| participant.manifest.as_ref());
        let is_taken = held.any(|held| held.master_key == manifest.master_key && held.actor != manifest.actor);
        require!(!is_taken, KeyInUse, "the master key of {} is another participant's", manifest.actor);
        Ok(())
    }

    fn seat_of(&self, actor: &ActorId) -> Result<SeatNumber> {
        self.seats.get(actor).copied().ok_or_else(|| self.not_seated(actor))
    }

    pub(super) fn not_seated(&self, actor: &ActorId) -> Refusal {
        let hint = self.twin_of(actor).map(|twin| format!("; did you mean {twin}?")).unwrap_or_default();
        refusal!(UnknownObject, "{actor} is not in this case{hint}")
    }

    /// The participant whose URI is another spelling of `actor`.
    pub(super) fn twin_of(&self, actor: &ActorId) -> Option<&ActorId> {
        let address = actor.address();
        self.participants.iter().map(|each| &each.actor).find(|seated| *seated != actor && seated.address() == address)
    }

    pub(super) fn invite(&mut self, id: &str, invitee: &ActorId, roles: &[Role], message: &str) -> Result<ObjectRef> {
        let seat = match self.seats.get(invitee) {
            Some(&seat) => {
                let participant = &self.participants[seat];
                let has_joined = participant.membership == Membership::Joined && !participant.is_revoked();
                require!(!has_joined && seat != MANAGER, WrongState, "{invitee} has joined already");
                seat
            }
            None => {
                let has_room = self.participants.len() <= PARTICIPANTS_MAX;
                require!(has_room, CaseLimit, "the case has reached the limit of {PARTICIPANTS_MAX} participants");
                self.add_participant(invitee, Membership::Invited)
            }
        };
        let (id, message, inviter, shown) = (id.to_owned(), message.to_owned(), self.owner, self.in_force);
        let participant = &mut self.participants[seat];
        participant.membership = Membership::Invited;
        participant.roles = roles.to_vec();
        participant.consents.clear();
        participant.invite = Some(CaseInvite { id, inviter, roles: roles.to_vec(), message, shown, is_seated: false });
        Ok(ObjectRef::CaseInvite(seat))
    }

    pub(super) fn seat(&mut self, manifest: &Manifest) -> Result<()> {
        self.check_master_is_free(manifest)?;
        let seat = self.seat_of(&manifest.actor)?;
        let participant = &mut self.participants[seat];
        participant.check_successor(manifest)?;
        let invite = participant.invite.as_mut().filter(|invite| !invite.is_seated);
        invite.ok_or_else(|| refusal!(WrongState, "no Invite of {} awaits its manifest", manifest.actor))?.is_seated =
            true;
        participant.bind(manifest);
        Ok(())
    }

    pub(super) fn update_key(&mut self, manifest: &Manifest) -> Result<()> {
        self.check_master_is_free(manifest)?;
        let seat = self.seat_of(&manifest.actor)?;
        let participant = &mut self.participants[seat];
        let is_new_master = participant.check_successor(manifest)?;
        let is_news =
            is_new_master || participant.manifest.as_ref().is_some_and(|held| held.sequence < manifest.sequence);
        require!(is_news, WrongState, "this manifest of {} is not newer than the ledger's", manifest.actor);
        participant.bind(manifest);
        if is_new_master {
            // Nothing but the operator's word ties a new master to the old one. Nobody could invite the owner back.
            if seat == self.owner || seat == MANAGER {
                participant.vouched_for = true;
            } else {
                participant.membership = Membership::Removed;
                participant.invite = None;
            }
        }
        Ok(())
    }

    pub(super) fn answer_invite(&mut self, sender: SeatNumber, id: &str, verb: Verb) -> Result<()> {
        let participant = &mut self.participants[sender];
        let invite = participant.invite.take_if(|invite| invite.id == id && invite.is_seated).ok_or_else(|| {
            refusal!(
                WrongState,
                "this invitation is not open to {}; its list of invitations shows those that are",
                participant.actor
            )
        })?;
        if verb == Verb::Reject {
            participant.membership = Membership::Declined;
            return Ok(());
        }
        participant.membership = Membership::Joined;
        participant.full_case = FullCase::Due;
        if participant.report == ReportState::Closed {
            participant.report = ReportState::Received;
        }
        let mut agreed = invite.shown;
        while let Some(version) = agreed {
            self.participants[sender].consents.insert(version, Consent::Agreed);
            agreed = self.heir_of(version);
        }
        Ok(())
    }

    pub(super) fn invite_to_full_case(&mut self, id: &str, invitee: &ActorId, floor: Position) -> Result<ObjectRef> {
        let seat = self.seat_of(invitee)?;
        let participant = &mut self.participants[seat];
        require!(participant.awaits_full_case(), WrongState, "{invitee} is not due a full-case Invite");
        participant.full_case = FullCase::Invited { id: id.to_owned(), floor, is_answered: false };
        Ok(ObjectRef::FullCaseInvite(seat))
    }

    /// `held_stamp` is the reply's stamp, if the ledger holds it.
    pub(super) fn answer_full_case(
        &mut self,
        sender: SeatNumber,
        id: &str,
        verb: Verb,
        held_stamp: Option<Position>,
    ) -> Result<()> {
        let participant = &self.participants[sender];
        let floor = match &participant.full_case {
            FullCase::Invited { id: open, floor, .. } if open == id => *floor,
            _ => return Err(refusal!(NotAllowed, "this full-case Invite is not open to {}", participant.actor)),
        };
        let stamp = held_stamp.ok_or_else(|| {
            refusal!(
                BelowFloor,
                "this reply's stamp is not in the ledger; catch up to entry {}, then reply",
                floor.index
            )
        })?;
        require!(
            stamp.index >= floor.index,
            BelowFloor,
            "this reply is stamped at entry {}, but the Invite's floor is entry {}; catch up, then reply",
            stamp.index,
            floor.index
        );
        let verdict = match verb {
            // One that has gone on past VALID has judged the report already.
            Verb::Accept if matches!(participant.report, ReportState::Accepted | ReportState::Deferred) => {
                participant.report
            }
            Verb::Accept => ReportState::Valid,
            Verb::TentativeReject => ReportState::Invalid,
            _ => ReportState::Closed,
        };
        participant.report.check_move(verdict)?;
        self.set_report(sender, verdict)?;
        self.participants[sender].full_case = FullCase::Invited { id: id.to_owned(), floor, is_answered: true };
        Ok(())
    }

    pub(super) fn leave(&mut self, sender: SeatNumber) -> Result<()> {
        require!(sender != MANAGER || sender == self.owner, NotAllowed, "the manager cannot leave a case");
        let participant = &mut self.participants[sender];
        participant.report = ReportState::Closed;
        // A closed case has no later entries to withhold, and its owner still validates its last one.
        if sender == self.owner {
            self.closed = true;
        } else {
            participant.membership = Membership::Left;
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, seat: SeatNumber) -> Result<()> {
        require!(seat != self.owner && seat != MANAGER, NotAllowed, "neither the owner nor the manager can be removed");
        let participant = &mut self.participants[seat];
        require!(participant.membership != Membership::Removed, WrongState, "{} is removed already", participant.actor);
        participant.membership = Membership::Removed;
        participant.invite = None;
        Ok(())
    }

    pub(super) fn offer_ownership(&mut self, id: &str, target: &ActorId) -> Result<ObjectRef> {
        let seat = self.seat_of(target)?;
        let is_fit = seat != self.owner && self.participants[seat].is_active();
        require!(is_fit, WrongState, "ownership can go only to another active participant, which {target} is not");
        self.offer = Some((id.to_owned(), seat));
        Ok(ObjectRef::Offer)
    }

    pub(super) fn answer_offer(&mut self, sender: SeatNumber, id: &str, verb: Verb) -> Result<()> {
        let offer = self.offer.take_if(|(open, target)| open == id && *target == sender);
        require!(
            offer.is_some(),
            WrongState,
            "this offer of the case is not open to {}",
            self.participants[sender].actor
        );
        if verb == Verb::Accept {
            self.participants[self.owner].roles.retain(|role| *role != Role::Owner);
            self.participants[sender].roles.insert(0, Role::Owner);
            self.owner = sender;
        }
        Ok(())
    }
}
