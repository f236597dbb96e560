//! When a replica states its position: Reads on connecting, after progress and in quiet periods; Rejects for gaps.

use std::{collections::BTreeSet, hash::BuildHasher, time::Duration};

use caseledger_shared::{
    chain::{CaseId, Now, Position, Standing},
    protocol::{Statement, ToManager},
    refusal::Result,
};

use super::{
    LinkState, POLL_MESSAGES, Replica,
    track::{Gap, Heard, Track},
};

/// Progress is acknowledged this long after it began, so a busy case costs two Reads a second.
const ACKNOWLEDGE_DELAY: Duration = Duration::from_millis(500);
/// A lost last entry leaves no gap to notice, so a quiet case is asked about, ever more rarely.
const FIRST_QUIET_WAIT: Duration = Duration::from_secs(5);
const LONGEST_QUIET_WAIT: Duration = Duration::from_secs(3600);
/// A little over the manager's wait, so that a repeated Reject finds that what was in flight counts as lost.
const FIRST_REJECT_WAIT: Duration = Duration::from_millis(2100);
const LONGEST_REJECT_WAIT: Duration = Duration::from_secs(60);
const GAP_MEMORY: Duration = Duration::from_secs(600);

/// What is to be said, and when. Positions are filled in as the messages leave.
#[derive(Default)]
pub(super) struct Agenda {
    reads: BTreeSet<CaseId>,
    rejects: BTreeSet<CaseId>,
    next_reads: BTreeSet<(Duration, CaseId)>,
    next_rejects: BTreeSet<(Duration, CaseId)>,
}

impl Agenda {
    fn read_at(&mut self, case: CaseId, track: &mut Track, at: Option<Duration>) {
        if let Some(before) = std::mem::replace(&mut track.next_read, at) {
            self.next_reads.remove(&(before, case));
        }
        self.next_reads.extend(at.map(|at| (at, case)));
    }

    fn set_gap(&mut self, case: CaseId, track: &mut Track, gap: Option<Gap>) {
        if let Some(before) = track.gap.take() {
            self.next_rejects.remove(&(before.next_reject, case));
        }
        self.next_rejects.extend(gap.as_ref().map(|gap| (gap.next_reject, case)));
        track.gap = gap.map(Box::new);
    }
}

impl Replica {
    /// Starts a link's agenda, and returns how many Reads it opens with.
    pub(super) fn greet(&mut self, now: Now) -> u32 {
        let cases: Vec<_> = self
            .tracks
            .iter()
            .map(|(case, track)| (*case, track.is_seeded || track.next_read.is_some(), track.gap.is_some()))
            .collect();
        for (case, is_asked_about, has_gap) in &cases {
            if *is_asked_about {
                self.read_afresh(*case, now);
            }
            if *has_gap {
                self.agenda.rejects.insert(*case);
            }
        }
        self.agenda.reads.len().try_into().unwrap_or(u32::MAX)
    }

    /// Sends a Read now, and starts the quiet waits over.
    pub(super) fn read_afresh(&mut self, case: CaseId, now: Now) {
        self.tracks.entry(case).or_default().quiet_wait = Duration::ZERO;
        self.read_now(case, now);
    }

    fn read_now(&mut self, case: CaseId, now: Now) {
        let Some(track) = self.tracks.get_mut(&case) else { return };
        track.quiet_wait = (track.quiet_wait * 2).clamp(FIRST_QUIET_WAIT, LONGEST_QUIET_WAIT);
        // Cases that went quiet together are spread over a further quarter of the wait.
        let spread = foldhash::fast::FixedState::default().hash_one((case, self.base.node)) as u32 % 256;
        self.agenda.read_at(case, track, Some(now.uptime + track.quiet_wait + track.quiet_wait * spread / 1024));
        self.agenda.reads.insert(case);
        self.sender.wake();
    }

    pub(super) fn reject_now(&mut self, case: CaseId) {
        self.agenda.rejects.insert(case);
        self.sender.wake();
    }

    /// The case's tail has moved to `tail`, and the buffer has been drained.
    pub(super) fn note_progress(&mut self, case: CaseId, tail: Position, now: Now) {
        let track = self.tracks.entry(case).or_default();
        (track.is_seeded, track.quiet_wait) = (true, Duration::ZERO);
        let soon = now.uptime + ACKNOWLEDGE_DELAY;
        if track.next_read.is_none_or(|at| at > soon) {
            self.agenda.read_at(case, track, Some(soon));
        }
        let Some(gap) = &track.gap else { return };
        let (farthest, seen, closes_at) = (gap.farthest, gap.seen, gap.closes_at);
        let nearest = self.buffer.held(case).next().map(|held| held.entry.index);
        let gap = (tail.index < farthest || nearest.is_some()).then(|| Gap {
            closes_at: if tail.index < closes_at { closes_at } else { nearest.unwrap_or(farthest) },
            farthest,
            seen,
            next_reject: now.uptime + FIRST_REJECT_WAIT,
            wait: FIRST_REJECT_WAIT,
        });
        let is_new = gap.is_some() && tail.index >= closes_at;
        self.agenda.set_gap(case, track, gap);
        if is_new {
            self.reject_now(case);
        }
    }

    /// Something has shown that the chain should reach `index`, and it does not.
    pub(super) fn note_gap(&mut self, case: CaseId, index: i32, now: Now) {
        let track = self.tracks.entry(case).or_default();
        if let Some(gap) = &mut track.gap {
            (gap.closes_at, gap.farthest, gap.seen) = (gap.closes_at.min(index), gap.farthest.max(index), now.uptime);
            return;
        }
        let (seen, wait) = (now.uptime, FIRST_REJECT_WAIT);
        self.agenda.set_gap(
            case,
            track,
            Some(Gap { closes_at: index, farthest: index, seen, next_reject: seen + wait, wait }),
        );
        self.reject_now(case);
    }

    pub(super) fn close_gap(&mut self, case: CaseId) {
        if let Some(track) = self.tracks.get_mut(&case) {
            self.agenda.set_gap(case, track, None);
        }
    }

    /// Forgets a case that has no seed, no held entry and no waiting act, so that such cases cannot pile up.
    pub(super) fn forget_if_idle(&mut self, case: CaseId) {
        if self.buffer.count(case) == 0
            && !self.writes.concerns(case)
            && let Some(track) = self.tracks.get_mut(&case).filter(|track| !track.is_seeded)
        {
            self.agenda.read_at(case, track, None);
            self.agenda.set_gap(case, track, None);
            self.agenda.reads.remove(&case);
            self.agenda.rejects.remove(&case);
            self.tracks.remove(&case);
        }
    }

    pub(super) fn ask_what_is_due(&mut self, now: Now) -> Result<()> {
        let due = |timers: &BTreeSet<(Duration, CaseId)>| -> Vec<_> {
            timers.iter().take_while(|(at, _)| *at <= now.uptime).map(|(_, case)| *case).collect()
        };
        for case in due(&self.agenda.next_reads) {
            self.forget_if_idle(case);
            self.read_now(case, now);
        }
        for case in due(&self.agenda.next_rejects) {
            self.buffer.expire(case, now.uptime);
            let Some(track) = self.tracks.get_mut(&case) else { continue };
            let is_open = |gap: &&Gap| now.uptime < gap.seen + GAP_MEMORY || self.buffer.count(case) > 0;
            let gap = track.gap.as_deref().filter(is_open).map(|gap| {
                let wait = LONGEST_REJECT_WAIT.min(gap.wait * 2);
                Gap { next_reject: now.uptime + wait, wait, ..*gap }
            });
            let is_open = gap.is_some();
            self.agenda.set_gap(case, track, gap);
            if is_open {
                self.reject_now(case);
            }
            self.forget_if_idle(case);
        }
        Ok(())
    }

    pub(super) fn take_statements(&mut self, messages: &mut Vec<ToManager>) -> Result<()> {
        while messages.len() < POLL_MESSAGES && self.link == LinkState::Connected {
            if let Some(case) = self.agenda.reads.pop_first() {
                messages.push(ToManager::Read(Statement { case, position: self.tail(case)? }));
            } else if let Some(case) = self.agenda.rejects.pop_first() {
                if self.base.is_forked(case) {
                    continue;
                }
                self.counters.rejects += 1;
                messages.push(ToManager::Reject(Statement { case, position: self.tail(case)? }));
            } else {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn handle_read_answer(
        &mut self,
        case: CaseId,
        verdict: Option<(Standing, Position)>,
        now: Now,
    ) -> Result<()> {
        let Some(track) = self.tracks.get_mut(&case) else { return Ok(()) };
        let heard = match verdict {
            None => Heard::NoSuchCase,
            Some((Standing::Split, _)) => Heard::Split,
            // The manager has the case, so its seed is on the way, and the next Read will be answered after it.
            Some(_) if !track.is_seeded => return Ok(()),
            Some(_) => Heard::Held,
        };
        if track.heard.replace(heard) != Some(heard)
            && heard == Heard::NoSuchCase
            && track.is_seeded
            && self.log_allowance.take(now.uptime)
        {
            tracing::error!(%case, "the manager has no such case for this actor; this replica keeps its copy");
        }
        match verdict {
            Some((Standing::Split, _)) => self.note_conflict(case, now)?,
            // Whatever suggested a gap, the manager has nothing more.
            Some((_, position)) if self.buffer.count(case) == 0 && self.tail(case)? == Some(position) => {
                self.close_gap(case)
            }
            _ => {}
        }
        self.sender.wake();
        Ok(())
    }

    /// Something contradicts this replica's chain. The manager will find its Reject either split or harmless.
    pub(super) fn note_conflict(&mut self, case: CaseId, now: Now) -> Result<()> {
        let tail = self.tail(case)?.map_or(-1, |tail| tail.index);
        self.note_gap(case, tail.saturating_add(1), now);
        Ok(())
    }

    /// Whether a Reject for the case is waiting to go out. The simulation asks after every step.
    pub fn owes_reject(&self, case: CaseId) -> bool {
        self.agenda.rejects.contains(&case)
    }
}
