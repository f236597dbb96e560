//! The effects of acts on the embargo: proposal, consent, activation, revision, withdrawal and its end.

use super::{
    act::Act,
    machines::{Machine, PublicState, VersionState},
    state::{CaseState, Consent, MANAGER, Membership, ObjectRef, Participant, SeatNumber, Version, VersionNumber},
    vocabulary::Verb,
};
use crate::{chain::Time, refusal::Result, require};

/// `GetCase` shows each participant's answer to each open proposal, and must fit in a message.
const OPEN_PROPOSALS_MAX: usize = 8;
/// Every version stays in the state, with its terms.
const VERSIONS_MAX: usize = 500;

impl CaseState {
    pub fn embargo(&self) -> Option<&Version> {
        self.versions.get(self.in_force?)
    }

    pub fn proposals(&self) -> impl Iterator<Item = &Version> {
        self.versions.iter().filter(|version| version.state == VersionState::Proposed)
    }

    /// The versions that take no answers any more.
    pub fn past_embargoes(&self) -> impl Iterator<Item = &Version> {
        self.versions.iter().filter(|version| !version.takes_answers())
    }

    /// The version that a consent to this one also covers, since it ends no later.
    pub(super) fn heir_of(&self, version: VersionNumber) -> Option<VersionNumber> {
        self.versions.iter().position(|later| later.inherits == Some(version))
    }

    /// NONE, PROPOSED, ACTIVE, REVISE or EXITED.
    pub fn embargo_state(&self) -> &'static str {
        match (self.in_force.is_some(), self.proposals().next().is_some()) {
            (true, true) => "REVISE",
            (true, false) => "ACTIVE",
            (false, true) => "PROPOSED",
            (false, false) if self.versions.iter().any(|version| version.state == VersionState::Terminated) => "EXITED",
            (false, false) => "NONE",
        }
    }

    /// The participant's answer to the embargo in force and to each open proposal.
    pub fn consents<'a>(&'a self, participant: &'a Participant) -> impl Iterator<Item = (&'a Version, Consent)> {
        let open = self.versions.iter().enumerate().filter(|(_, version)| version.takes_answers());
        open.map(|(number, version)| (version, participant.consent(number)))
    }

    /// When the manager must end the embargo.
    pub fn expiry(&self) -> Option<Time> {
        self.embargo().filter(|_| !self.closed).map(|embargo| embargo.end)
    }

    pub(super) fn propose(
        &mut self,
        act: &Act,
        sender: SeatNumber,
        id: &str,
        end: Time,
        terms: &str,
        now: Time,
    ) -> Result<ObjectRef> {
        self.check_unused(id)?;
        require!(id != act.id, IdReused, "an EmbargoEvent needs another id than its Invite");
        require!(
            self.public == PublicState::Unknown,
            WrongState,
            "the case's status is {}: it is too late for an embargo",
            self.public.word()
        );
        require!(end > now, WrongState, "the embargo's end, {end}, has passed");
        require!(
            self.proposals().count() < OPEN_PROPOSALS_MAX && self.versions.len() < VERSIONS_MAX,
            CaseLimit,
            "a case has at most {OPEN_PROPOSALS_MAX} open proposals and {VERSIONS_MAX} embargo versions in all"
        );
        let number = self.versions.len();
        self.versions.push(Version {
            id: id.to_owned(),
            invite_id: act.id.clone(),
            proposer: act.actor.clone(),
            end,
            terms: terms.to_owned(),
            state: VersionState::Proposed,
            inherits: None,
        });
        self.named.insert(id.to_owned(), ObjectRef::Embargo(number));
        self.participants[sender].consents.insert(number, Consent::Agreed);
        Ok(ObjectRef::EmbargoInvite(number))
    }

    pub(super) fn answer_embargo(&mut self, sender: SeatNumber, number: VersionNumber, verb: Verb) -> Result<()> {
        let version = &self.versions[number];
        require!(
            version.takes_answers(),
            WrongState,
            "this embargo version is {} and takes no more answers; the list of invitations shows those that do",
            version.state.word()
        );
        let mut consent = if verb == Verb::Accept { Consent::Agreed } else { Consent::Declined };
        if verb == Verb::Reject && self.in_force == Some(number) {
            self.check_may_dissent(sender)?;
            // The state must go on showing that this version once bound it.
            if matches!(self.participants[sender].consent(number), Consent::Agreed | Consent::Withdrawn) {
                consent = Consent::Withdrawn;
            }
        }
        self.participants[sender].consents.insert(number, consent);
        Ok(())
    }

    fn check_may_dissent(&self, sender: SeatNumber) -> Result<()> {
        require!(
            sender != self.owner && sender != MANAGER,
            NotAllowed,
            "the embargo in force binds the owner and the manager; the owner can revise it, or end it"
        );
        Ok(())
    }

    pub(super) fn activate(&mut self, number: VersionNumber, now: Time) -> Result<()> {
        let end = self.versions[number].end;
        self.versions[number].state.check_step(VersionState::Active)?;
        require!(end > now, WrongState, "this proposal's end, {end}, has passed");
        if let Some(before) = self.in_force {
            self.versions[before].state = VersionState::Superseded;
            if end <= self.versions[before].end {
                self.versions[number].inherits = Some(before);
                let is_signatory = |each: &&mut Participant| {
                    each.membership == Membership::Joined && each.consent(before) == Consent::Agreed
                };
                for signatory in self.participants.iter_mut().filter(is_signatory) {
                    signatory.consents.insert(number, Consent::Agreed);
                }
            }
        }
        self.versions[number].state = VersionState::Active;
        self.participants[self.owner].consents.insert(number, Consent::Agreed);
        self.in_force = Some(number);
        Ok(())
    }

    pub(super) fn drop_proposal(&mut self, number: VersionNumber) -> Result<()> {
        self.versions[number].state.check_step(VersionState::Rejected)?;
        self.versions[number].state = VersionState::Rejected;
        Ok(())
    }

    pub(super) fn withdraw(&mut self, sender: SeatNumber, number: VersionNumber) -> Result<()> {
        let state = self.versions[number].state;
        require!(
            state == VersionState::Active,
            WrongState,
            "this embargo version is {}; only the one in force can be left",
            state.word()
        );
        self.check_may_dissent(sender)?;
        self.participants[sender].consents.insert(number, Consent::Withdrawn);
        Ok(())
    }

    pub(super) fn terminate(&mut self, sender: SeatNumber, number: VersionNumber, now: Time) -> Result<()> {
        let Version { state, end, .. } = self.versions[number];
        state.check_step(VersionState::Terminated)?;
        require!(sender == self.owner || now >= end, NotAllowed, "the manager may end the embargo only at {end}");
        self.end_embargo();
        Ok(())
    }

    pub(super) fn end_embargo(&mut self) {
        self.in_force = None;
        for version in &mut self.versions {
            version.state = match version.state {
                VersionState::Active => VersionState::Terminated,
                VersionState::Proposed => VersionState::Cancelled,
                over => over,
            };
        }
    }
}

impl Version {
    pub(super) fn takes_answers(&self) -> bool {
        matches!(self.state, VersionState::Proposed | VersionState::Active)
    }
}
