//! The one `apply`: may this sender do this now, and what follows from it?

use super::{
    act::Act,
    command::Command,
    state::{Access, CaseState, MANAGER, Membership, ObjectRef, Report, SeatNumber},
    visibility::not_found,
    vocabulary::{Noun, Rule, Semantic, Sender, Verb},
};
use crate::{
    chain::{Entry, Position},
    refusal,
    refusal::{Refusal, Result, quote},
    require,
};

/// `GetCase` lists every report, and must fit in a message.
const REPORTS_MAX: usize = 500;
/// Each act that changes the state also grows it. No participant may make that a burden on every node.
const CHANGES_MAX: u32 = 1000;
const OWNER_CHANGES_MAX: u32 = 20_000;

/// What `apply` needs to know of the chain.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The entry that holds the act. Its place in the chain has been checked.
    pub entry: &'a Entry,
    /// Whether the chain holds the act's stamp. It matters only if [`Act::may_answer_full_case`].
    pub stamp_is_held: bool,
}

impl Act {
    /// Whether this could be the one act that a position can refuse, so that its stamp must be looked up.
    pub fn may_answer_full_case(&self) -> bool {
        matches!(self.command, Command::Refer { verb: Verb::Accept | Verb::TentativeReject | Verb::Reject, .. })
    }
}

impl CaseState {
    /// The semantic type that the act's entry must have.
    pub fn classify(&self, act: &Act) -> Result<Semantic> {
        self.judge_sender(act).map(|(rule, _)| rule.semantic)
    }

    /// Whether this is an act that the manager writes of its own accord, and nobody submits.
    pub fn is_managers_own(&self, act: &Act) -> bool {
        self.resolve(act).is_ok_and(|(rule, _)| match rule.sender {
            Sender::Manager => true,
            Sender::OwnerOrManager => self.seats.get(&act.actor) == Some(&MANAGER) && self.owner != MANAGER,
            _ => false,
        })
    }

    /// Folds one entry into the state, or refuses it and changes nothing.
    pub fn apply(&mut self, act: &Act, context: Context<'_>) -> Result<Semantic> {
        let (rule, object_ref) = self.judge_sender(act)?;
        let (semantic, entry) = (rule.semantic, context.entry);
        require!(
            entry.semantic_type == <&str>::from(semantic),
            BadActivity,
            "the entry's semantic type is {}, but its activity is {semantic}",
            quote(&entry.semantic_type)
        );
        if !semantic.changes_state() {
            return Ok(semantic);
        }
        self.check_unused(&act.id)?;
        let sender = self.seats.get(&act.actor).copied().filter(|seat| *seat != MANAGER);
        // Each of these undoes an earlier act that was counted, and nobody may be kept from them.
        let is_an_ending = matches!(
            semantic,
            Semantic::CloseCase
                | Semantic::RemoveCaseParticipantFromCase
                | Semantic::RemoveEmbargoEventFromCase
                | Semantic::WithdrawFromEmbargoOnCase
        );
        let changes_max = if sender == Some(self.owner) { OWNER_CHANGES_MAX } else { CHANGES_MAX };
        require!(
            is_an_ending || sender.is_none_or(|seat| self.participants[seat].changes < changes_max),
            CaseLimit,
            "{} has reached the limit of {changes_max} acts, besides notes and other objects, in this case",
            act.actor
        );
        let named = self.take_effect(act, semantic, object_ref, context)?;
        sender.into_iter().for_each(|seat| self.participants[seat].changes += 1);
        self.named.insert(act.id.clone(), named);
        self.milestones.push(entry.index);
        // An Offer must not wait for one that has gone and may be invited back.
        self.offer.take_if(|(_, target)| self.participants[*target].membership != Membership::Joined);
        self.settle_access(entry.position());
        self.settle_terms(entry.index);
        Ok(semantic)
    }

    pub(super) fn check_unused(&self, id: &str) -> Result<()> {
        require!(
            !self.named.contains_key(id),
            IdReused,
            "the case has already used the id {}; choose another",
            quote(id)
        );
        Ok(())
    }

    fn judge_sender(&self, act: &Act) -> Result<(Rule, ObjectRef)> {
        if self.participants.is_empty() {
            let is_opening = matches!(act.command, Command::CreateCase { .. });
            require!(is_opening, WrongState, "a case's first entry is Create(VulnerabilityCase)");
            return self.resolve(act);
        }
        let seat = *self.seats.get(&act.actor).ok_or_else(|| not_found(self.seed.case))?;
        let sender = &self.participants[seat];
        let resolved = self.resolve(act);
        if !sender.is_active() {
            // One answer for all but the acts that are open to it, so that a refusal tells it nothing of the case.
            let is_open = !self.closed
                && !sender.is_revoked()
                && resolved.as_ref().is_ok_and(|(rule, object_ref)| match rule.sender {
                    Sender::Invitee => {
                        *object_ref == ObjectRef::CaseInvite(seat) && sender.membership == Membership::Invited
                    }
                    Sender::Joined => sender.membership == Membership::Joined,
                    _ => false,
                });
            if !is_open {
                return Err(self.refuse_inactive(seat));
            }
        }
        require!(!self.closed, CaseClosed, "the owner has closed this case to further acts");
        let (rule, object_ref) = resolved?;
        let (verb, noun) = (rule.verb, rule.noun);
        match rule.sender {
            Sender::Manager => {
                require!(seat == MANAGER, NotAllowed, "only the manager writes {verb}({noun})");
            }
            Sender::OwnerOrManager if seat == MANAGER => {}
            Sender::Owner | Sender::OwnerOrManager => {
                require!(
                    seat == self.owner,
                    NotAllowed,
                    "only the owner, {}, may {}",
                    self.owner(),
                    rule.semantic.owners_right()
                );
            }
            Sender::Invitee | Sender::Active | Sender::Joined => {}
        }
        require!(
            act.stamp.is_some() || sender.access == Access::Nothing,
            BadStamp,
            "the act has no `ledgerPosition`, the last entry that its sender had seen"
        );
        self.check_proof(seat, act)?;
        Ok((rule, object_ref))
    }

    fn refuse_inactive(&self, seat: SeatNumber) -> Refusal {
        let sender = &self.participants[seat];
        if !sender.knows_of_case() {
            return not_found(self.seed.case);
        }
        refusal!(
            NotActive,
            "{} is not active in this case; its list of invitations shows what it may answer",
            sender.actor
        )
    }

    fn check_proof(&self, seat: SeatNumber, act: &Act) -> Result<()> {
        let actor = &act.actor;
        let manifest = self.participants[seat].manifest.as_ref();
        let manifest = manifest.ok_or_else(|| refusal!(WrongState, "the ledger holds no manifest of {actor} yet"))?;
        match act.signer {
            Some(key) => {
                require!(
                    manifest.signing_key == Some(key),
                    BadProof,
                    "the act is signed with {key}, which is not the current key of {actor}; sign it again"
                );
            }
            // The manager's validations vouch for its own acts.
            None => {
                require!(
                    seat == MANAGER || !manifest.needs_proofs(),
                    BadProof,
                    "the acts of {actor} need a proof; send them through its replica or with `caseledger`"
                );
            }
        }
        Ok(())
    }

    /// Finds the act's row in the table, and the thing that it refers to.
    fn resolve(&self, act: &Act) -> Result<(Rule, ObjectRef)> {
        let (verb, noun) = match &act.command {
            Command::Note => (Verb::Add, Noun::Note),
            Command::OtherObject => (Verb::Add, Noun::Other),
            Command::Report { .. } => (Verb::Add, Noun::VulnerabilityReport),
            Command::CreateCase { .. } => (Verb::Create, Noun::VulnerabilityCase),
            Command::Invite { .. } => (Verb::Invite, Noun::Actor),
            Command::Seat(_) => (Verb::Add, Noun::CaseParticipant),
            Command::UpdateKey(_) => (Verb::Update, Noun::CaseParticipant),
            Command::InviteToFullCase { .. } => (Verb::Invite, Noun::VulnerabilityCase),
            Command::ProposeEmbargo { .. } => (Verb::Invite, Noun::EmbargoEvent),
            Command::ParticipantStatus(_) => (Verb::Add, Noun::ParticipantStatus),
            Command::CaseStatus(_) => (Verb::Add, Noun::CaseStatus),
            Command::OfferOwnership { .. } => (Verb::Offer, Noun::VulnerabilityCase),
            Command::LeaveCase => (Verb::Leave, Noun::VulnerabilityCase),
            Command::Refer { verb, id, declared } => return self.look_up(*verb, id, *declared),
        };
        Ok((Rule::find(verb, noun)?, ObjectRef::Act))
    }

    fn look_up(&self, verb: Verb, id: &str, declared: Option<Noun>) -> Result<(Rule, ObjectRef)> {
        let participant = self.seat_named(id).filter(|_| verb == Verb::Remove).map(ObjectRef::Participant);
        let mut found = participant.into_iter().chain(self.named.get(id).copied()).filter_map(|object_ref| {
            let noun = match object_ref {
                ObjectRef::Act => return None,
                ObjectRef::CaseInvite(_) => Noun::Invite,
                ObjectRef::FullCaseInvite(_) => Noun::FullCaseInvite,
                ObjectRef::EmbargoInvite(_) => Noun::EmbargoInvite,
                ObjectRef::Embargo(_) => Noun::EmbargoEvent,
                ObjectRef::Offer => Noun::Offer,
                ObjectRef::Participant(_) => Noun::CaseParticipant,
            };
            declared.is_none_or(|declared| declared.covers(noun)).then_some((noun, object_ref))
        });
        let (noun, object_ref) = found.next().ok_or_else(|| {
            if verb == Verb::Remove
                && let Ok(actor) = id.parse()
                && (declared == Some(Noun::CaseParticipant) || self.twin_of(&actor).is_some())
            {
                return self.not_seated(&actor);
            }
            let sought = declared.map_or("Invite, Offer, embargo or participant".into(), |noun| noun.to_string());
            refusal!(UnknownObject, "the case has no {sought} with the id {}; a new object needs its `type`", quote(id))
        })?;
        Ok((Rule::find(verb, noun)?, object_ref))
    }

    /// Each effect makes all its checks before its first change. Returns what the act's id will stand for.
    fn take_effect(
        &mut self,
        act: &Act,
        semantic: Semantic,
        object_ref: ObjectRef,
        context: Context<'_>,
    ) -> Result<ObjectRef> {
        let (index, now) = (context.entry.index, context.entry.received_at);
        let sender = self.seats.get(&act.actor).copied().unwrap_or(MANAGER);
        match (&act.command, object_ref) {
            (Command::Note | Command::OtherObject, _) => {}
            (Command::Report { id, name }, _) => {
                require!(self.reports.len() < REPORTS_MAX, CaseLimit, "a case holds at most {REPORTS_MAX} reports");
                let id = id.as_ref().unwrap_or(&act.id).clone();
                self.reports.push(Report { id, name: name.clone(), actor: act.actor.clone(), index });
            }
            (Command::CreateCase { seed, name, seats }, _) => self.open(&act.actor, seed, name, seats)?,
            (Command::Invite { invitee, roles, message }, _) => return self.invite(&act.id, invitee, roles, message),
            (Command::Seat(manifest), _) => self.seat(manifest)?,
            (Command::UpdateKey(manifest), _) => self.update_key(manifest)?,
            (Command::InviteToFullCase { invitee }, _) => {
                let floor: Position = context.entry.predecessor();
                require!(act.stamp == Some(floor), BadStamp, "a full-case Invite is stamped with the entry before it");
                return self.invite_to_full_case(&act.id, invitee, floor);
            }
            (Command::ProposeEmbargo { id, end, terms }, _) => return self.propose(act, sender, id, *end, terms, now),
            (Command::ParticipantStatus(status), _) => self.set_status(sender, status)?,
            (Command::CaseStatus(public), _) => self.set_public(*public)?,
            (Command::OfferOwnership { target }, _) => return self.offer_ownership(&act.id, target),
            (Command::LeaveCase, _) => self.leave(sender)?,
            (Command::Refer { verb, id, .. }, ObjectRef::CaseInvite(_)) => self.answer_invite(sender, id, *verb)?,
            (Command::Refer { verb, id, .. }, ObjectRef::FullCaseInvite(_)) => {
                self.answer_full_case(sender, id, *verb, act.stamp.filter(|_| context.stamp_is_held))?;
            }
            (Command::Refer { verb, .. }, ObjectRef::EmbargoInvite(version)) => {
                self.answer_embargo(sender, version, *verb)?
            }
            (Command::Refer { .. }, ObjectRef::Embargo(version)) => match semantic {
                Semantic::ActivateEmbargoOnCase => self.activate(version, now)?,
                Semantic::RejectEmbargoProposalOnCase => self.drop_proposal(version)?,
                Semantic::WithdrawFromEmbargoOnCase => self.withdraw(sender, version)?,
                _ => self.terminate(sender, version, now)?,
            },
            (Command::Refer { verb, id, .. }, ObjectRef::Offer) => self.answer_offer(sender, id, *verb)?,
            (Command::Refer { .. }, ObjectRef::Participant(seat)) => self.remove(seat)?,
            (Command::Refer { id, .. }, ObjectRef::Act) => {
                return Err(refusal!(UnknownObject, "{} takes no act", quote(id)));
            }
        }
        Ok(ObjectRef::Act)
    }
}
