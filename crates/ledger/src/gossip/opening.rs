//! The start of a gossip connection: finding the shared cases whose validations differ, and queueing those.

use std::time::Duration;

use caseledger_shared::{
    case::Participant,
    chain::{CaseId, Hash, Now},
    messages::Gossip,
    refusal::Result,
    summary::{Differences, Digest, Summary, digest_of},
};

use super::connection::Connection;
use crate::{
    keys::Keys,
    store::{CaseStore, CaseWalk},
    validations::{Validations, may_see, signs_cut_off_in_place_of},
};

/// For this long after its cut-off, a node asks on each connection for the validations of it that it lacks.
const CUT_OFF_ASKED_FOR: Duration = Duration::from_secs(7 * 86_400);
/// So many cases are queued at a time, so that news does not wait behind all of them.
const CASES_QUEUED: usize = 16;

/// Which end of a connection a node is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Dialler,
    Listener,
}

enum Comparison {
    /// At the dialler, once its survey is over.
    SendCoarse,
    SendFine,
    /// At the listener, once its survey is over.
    Answer(Summary),
    Waiting,
    Over(Differences),
}

pub(super) struct Opening {
    end: Option<End>,
    /// None once it has found all the shared cases.
    survey: Option<CaseWalk>,
    cases: Vec<(CaseId, Digest)>,
    comparison: Comparison,
    /// A peer gets no third round.
    has_had_round: bool,
    /// Whether `cases` has only those that differ.
    is_selected: bool,
}

impl Opening {
    /// With no `end`, the peer takes no summaries, and is sent every case.
    pub fn new(peer: &Connection, end: Option<End>) -> Self {
        let comparison = match end {
            Some(End::Dialler) => Comparison::SendCoarse,
            Some(End::Listener) => Comparison::Waiting,
            None => Comparison::Over(Differences::ALL),
        };
        Self {
            end,
            survey: Some(CaseWalk::of(peer.actor.clone())),
            cases: Vec::new(),
            comparison,
            has_had_round: false,
            is_selected: false,
        }
    }

    pub fn hear_summary(&mut self, summary: Summary) {
        if self.end == Some(End::Listener) && matches!(self.comparison, Comparison::Waiting) {
            self.comparison = Comparison::Answer(summary);
        }
    }

    pub fn hear_differences(&mut self, differences: Differences) {
        if self.end == Some(End::Dialler) && matches!(self.comparison, Comparison::Waiting) {
            let has_next = self.has_next_round(&differences);
            self.comparison = if has_next { Comparison::SendFine } else { Comparison::Over(differences) };
        }
    }

    fn has_next_round(&mut self, differences: &Differences) -> bool {
        !std::mem::replace(&mut self.has_had_round, true) && differences.asks_for_fine_summary()
    }

    /// Whether another step would do something, if validations may be sent.
    pub fn has_work(&self, is_serving: bool) -> bool {
        self.survey.is_some() || is_serving && matches!(self.comparison, Comparison::Over(_))
    }

    pub fn is_over(&self) -> bool {
        self.survey.is_none() && self.cases.is_empty() && matches!(self.comparison, Comparison::Over(_))
    }

    /// Goes on for one slice, and returns what to tell the peer.
    pub fn step(
        &mut self,
        store: &mut CaseStore,
        keys: &Keys,
        peer: &mut Connection,
        now: Now,
    ) -> Result<Option<Gossip>> {
        let slice = store.begin_slice();
        while let Some(survey) = &mut self.survey
            && slice.has_room(store)
        {
            match survey.next(store)? {
                Some(case) => self.cases.extend(look_at(store, keys, peer, case, now)?.map(|digest| (case, digest))),
                None => self.survey = None,
            }
        }
        let cases = self.cases.iter().copied();
        Ok(match std::mem::replace(&mut self.comparison, Comparison::Waiting) {
            Comparison::Over(differences) => {
                if self.survey.is_none() && !std::mem::replace(&mut self.is_selected, true) {
                    differences.select(&mut self.cases);
                }
                while peer.validations.len() < CASES_QUEUED
                    && let Some((case, _)) = self.cases.pop()
                {
                    peer.validations.extend(differences.contains(case).then_some((case, None)));
                }
                self.comparison = Comparison::Over(differences);
                None
            }
            comparison if self.survey.is_some() => {
                self.comparison = comparison;
                None
            }
            Comparison::SendCoarse => Some(Gossip::Summary(Summary::coarse(cases))),
            Comparison::SendFine => Some(Gossip::Summary(Summary::fine(cases))),
            Comparison::Answer(summary) => {
                let differences = summary.compare_with(cases);
                if !self.has_next_round(&differences) {
                    self.comparison = Comparison::Over(differences.clone());
                }
                Some(Gossip::Differences(differences))
            }
            Comparison::Waiting => None,
        })
    }
}

/// Sends the tombstones that concern a case. Returns its digest, if the peer shares it.
///
/// Two nodes that have nothing to tell each other must have equal digests. So those leave out what one may hold and the
/// other can never get: a validation under an old key and, once either is cut off, those of third parties.
fn look_at(store: &mut CaseStore, keys: &Keys, peer: &mut Connection, id: CaseId, now: Now) -> Result<Option<Digest>> {
    let validations = Validations::new(store, keys).validations(id)?;
    let Some(case) = store.case(id)? else { return Ok(None) };
    let Some((seat, cut_off)) = peer.view(case) else { return Ok(None) };
    let known = case.state.participants.iter().filter(|seat| seat.seated <= cut_off.index);
    let retained = known.filter_map(|seat| keys.keyring().of_master(&seat.manifest.as_ref()?.master_key));
    retained.filter(|manifest| manifest.is_revocation()).for_each(|tombstone| peer.send(tombstone));

    let own = keys.identity().manifest();
    let is_active = case.state.participant(&own.actor).is_some_and(Participant::is_active);
    let mut summed = id.0.as_bytes().to_vec();
    for validation in &validations {
        let master = validation.master_key;
        let (position, sequence) = match may_see(case, cut_off, validation) {
            true => (validation.ledger_position, validation.sequence),
            false if signs_cut_off_in_place_of(keys, validation) => (cut_off, own.sequence),
            false => continue,
        };
        if (is_active && seat.is_active() || [own.master_key, peer.master].contains(&master))
            && keys.keyring().of_master(&master).is_some_and(|retained| retained.sequence == sequence)
        {
            summed.extend([&master.0.0[..], &sequence.to_be_bytes(), &position.hash.0].concat());
        }
    }
    let is_lately_cut_off = !is_active && now.wall < case.received_at + CUT_OFF_ASKED_FOR;
    if is_lately_cut_off && peer.may_be_asked(case) && !Validations::new(store, keys).awaited(id)?.is_empty() {
        peer.wants.insert(id);
    }
    Ok(Some(digest_of(Hash::of(&[&summed]))))
}
