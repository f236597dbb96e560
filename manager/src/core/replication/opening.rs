//! The start of a link: finding out what the replica holds.
//!
//! 1. The manager *surveys* the actor's cases, and gives each a cursor that is held back.
//! 2. It compares the replica's summary with them, and names the buckets that differ.
//! 3. The replica states its position in each case of those buckets: its *opening Reads*.
//! 4. The manager *releases* the cursors. A case in another bucket is up to date, and one that was not stated is
//!    seeded.
//!
//! A replica that sends no summary, or whose word a recovery or a start may need, states all its cases.

use std::{collections::VecDeque, time::Duration};

use caseledger_ledger::{CaseWalk, Ledger, LinkId, Slice};
use caseledger_shared::{
    chain::{ActorId, CaseId, Now, Position},
    messages::{Hello, ToReplica},
    refusal::Result,
    summary::{Differences, Summary, digest_of},
    timing::GREETING_PAUSE_MAX,
};

use super::{Replication, link::Link};
use crate::core::write_gate::WriteGate;

enum Stage {
    /// With the summary that is to be answered, once it has come.
    Comparing(Option<Summary>),
    /// The replica may pause in its opening Reads until then.
    Stating {
        until: Duration,
    },
    Releasing,
}

pub(super) struct Opening {
    stage: Stage,
    /// None once it has found all the cases.
    survey: Option<CaseWalk>,
    /// The cases whose cursors are held back, each with its cut-off if a summary may vouch for that.
    held_back: VecDeque<(CaseId, Option<Position>)>,
    differences: Differences,
    /// How many opening Reads are still to come, once that is known.
    unstated: Option<u32>,
}

impl Opening {
    pub fn new(actor: ActorId, hello: &Hello, now: Duration) -> Self {
        let mut opening = Self {
            stage: Stage::Comparing(hello.summary.clone()),
            survey: Some(CaseWalk::of(actor)),
            held_back: VecDeque::new(),
            differences: Differences::ALL,
            unstated: None,
        };
        if hello.summary.is_none() {
            opening.stage = Stage::Stating { until: now };
            opening.expect_reads(hello.cases_held, now);
        }
        opening
    }

    pub fn has_stated_all(&self) -> bool {
        self.unstated == Some(0)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Releasing) && self.survey.is_none() && self.held_back.is_empty()
    }

    /// Whether another step would do something.
    pub fn has_work(&self) -> bool {
        self.survey.is_some() || matches!(self.stage, Stage::Releasing) && !self.held_back.is_empty()
    }

    /// For a case that the actor has come to see, or that has come back, since the survey began. Returns whether its
    /// new cursor must wait.
    pub fn hold_back(&mut self, case: CaseId) -> bool {
        let must_wait = !self.is_over();
        self.held_back.extend(must_wait.then_some((case, None)));
        must_wait
    }

    fn expect_reads(&mut self, count: u32, now: Duration) {
        self.unstated = Some(count);
        if let Stage::Stating { until } = &mut self.stage {
            *until = now + if count == 0 { Duration::ZERO } else { GREETING_PAUSE_MAX };
            self.end_pause_if_due(now);
        }
    }

    /// Returns whether the replica is waited for no longer.
    pub fn end_pause_if_due(&mut self, now: Duration) -> bool {
        let is_due = matches!(self.stage, Stage::Stating { until } if now >= until);
        if is_due {
            self.stage = Stage::Releasing;
        }
        is_due
    }
}

impl Link {
    /// Has a replica that has sent a summary state all its cases none the less.
    pub(super) fn skip_comparison(&mut self, now: Duration) {
        if matches!(self.opening.stage, Stage::Comparing(_)) {
            self.answer_summary(Differences::ALL, now);
        }
    }

    fn answer_summary(&mut self, differences: Differences, now: Duration) {
        // A replica gets no third round.
        let is_last = !differences.asks_for_fine_summary() || self.opening.differences.asks_for_fine_summary();
        self.opening.stage =
            if is_last { Stage::Stating { until: now + GREETING_PAUSE_MAX } } else { Stage::Comparing(None) };
        self.opening.differences = differences.clone();
        self.send(ToReplica::Differences(differences));
    }

    pub fn hear_summary(&mut self, summary: Summary) {
        if let Stage::Comparing(awaited @ None) = &mut self.opening.stage {
            *awaited = Some(summary);
            self.sender.wake();
        }
    }

    pub fn expect_opening_reads(&mut self, count: u32, now: Now) {
        if self.opening.unstated.is_none() && !matches!(self.opening.stage, Stage::Comparing(_)) {
            self.opening.expect_reads(count, now.uptime);
            self.sender.wake();
        }
    }

    /// Takes note of a Read. Returns whether it is one of those that the link opens with.
    pub(super) fn count_opening_read(&mut self, now: Duration) -> bool {
        let left = self.opening.unstated.and_then(|unstated| unstated.checked_sub(1));
        left.map(|left| self.opening.expect_reads(left, now)).is_some()
    }
}

impl Replication {
    /// Takes a link's opening on by one slice. The gate must be open.
    pub(super) fn open_further(
        &mut self,
        ledger: &mut Ledger,
        gate: &WriteGate,
        id: LinkId,
        slice: Slice,
        now: Now,
    ) -> Result<()> {
        self.survey(ledger, gate, id, slice)?;
        let link = self.links.link(id)?;
        match &link.opening.stage {
            Stage::Comparing(Some(summary)) if link.opening.survey.is_none() => {
                let cases = link.opening.held_back.iter();
                let digests = cases.filter_map(|(case, cut_off)| Some((*case, digest_of(cut_off.as_ref()?.hash))));
                link.answer_summary(summary.compare_with(digests), now.uptime);
            }
            Stage::Releasing => self.release(ledger, id, slice, now)?,
            _ => {}
        }
        Ok(())
    }

    fn survey(&mut self, ledger: &mut Ledger, gate: &WriteGate, id: LinkId, slice: Slice) -> Result<()> {
        while slice.has_room(&ledger.store) {
            let link = self.links.link(id)?;
            let Some(survey) = &mut link.opening.survey else { break };
            let Some(next) = survey.next(&ledger.store)? else {
                link.opening.survey = None;
                break;
            };
            let Some(case) = ledger.store.case(next)? else { continue };
            let Some(cut_off) = case.cut_off(&link.grant.actor) else { continue };
            // In such a case, the replica's Read may show who can give entries back.
            let is_troubled = case.highest_missing().is_some() || gate.own_forks.proof(next).is_some();
            link.opening.held_back.push_back((next, Some(cut_off).filter(|_| !is_troubled)));
            self.links.follow(case, id, true);
        }
        Ok(())
    }

    fn release(&mut self, ledger: &mut Ledger, id: LinkId, slice: Slice, now: Now) -> Result<()> {
        let link = self.links.link(id)?;
        while slice.has_room(&ledger.store)
            && let Some((case, cut_off)) = link.opening.held_back.pop_front()
        {
            let is_unstated = link.cursor(case).is_some_and(|cursor| !cursor.has_heard() && !cursor.is_parked)
                && !link.deferred.contains(case);
            if let Some(held) = cut_off.filter(|_| is_unstated && !link.opening.differences.contains(case)) {
                link.update(case, |cursor| cursor.note_stated(Some(held.index), false, false, now.uptime));
                let now = Now { wall: ledger.belief().time(now), ..now };
                self.peers.record_if_new(
                    &ledger.store,
                    (case, link.grant.actor.clone(), Some(link.node)),
                    held,
                    now,
                )?;
            }
            link.update(case, |cursor| {
                cursor.is_held_back = false;
                cursor.catch_up_through = Some(cursor.cut_off).filter(|_| cursor.has_unsent());
            });
            link.enqueue(case);
        }
        if link.opening.is_over() {
            link.opening.held_back.shrink_to_fit();
        }
        Ok(())
    }
}
