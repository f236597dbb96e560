//! When a replica states its position: Reads on connecting and after progress, until it is at the tail; Rejects for
//! gaps.
//!
//! Both names are Vultron's. A *Read* says "my tail is here", and a *Reject* "I have a gap: replay from my tail".

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    time::Duration,
};

use caseledger_ledger::WakerSlot;
use caseledger_shared::{
    case::Received,
    chain::{CaseId, GapBuffer, NodeId, Now, Position},
    summary::{Differences, Digest},
    timing::{ACKNOWLEDGE_DELAY, GAP_MEMORY, REJECT, REPEAT_READ},
};

use super::sync_state::{Gap, SyncState};

/// Keeps one tick short.
const DUE_PER_TICK: usize = 1024;

/// What is to be said, and when. Positions are filled in as the messages leave.
#[derive(Default)]
struct Timers {
    /// The Reads that the link opens with. They go first, since the manager counts them.
    opening_reads: Vec<CaseId>,
    reads: BTreeSet<CaseId>,
    rejects: BTreeSet<CaseId>,
    next_reads: BTreeSet<(Duration, CaseId)>,
    next_rejects: BTreeSet<(Duration, CaseId)>,
}

impl Timers {
    fn read_at(&mut self, case: CaseId, state: &mut SyncState, at: Option<Duration>) {
        if let Some(before) = std::mem::replace(&mut state.next_read, at) {
            self.next_reads.remove(&(before, case));
        }
        self.next_reads.extend(at.map(|at| (at, case)));
    }

    fn set_gap(&mut self, case: CaseId, state: &mut SyncState, gap: Option<Gap>) {
        if let Some(before) = state.gap.take() {
            self.next_rejects.remove(&(before.next_reject, case));
        }
        self.next_rejects.extend(gap.as_ref().map(|gap| (gap.next_reject, case)));
        state.gap = gap.map(Box::new);
    }
}

/// Each case's [`SyncState`], and what is to be said about it on the link.
pub(super) struct SyncSchedule {
    /// One for each case that has a seed, buffered entries or a waiting act here.
    pub cases: BTreeMap<CaseId, SyncState>,
    timers: Timers,
    /// It spreads the repeated Reads of different nodes over different times.
    node: NodeId,
    /// Whoever polls the link for something to send.
    pub sender: WakerSlot,
}

impl SyncSchedule {
    pub fn new(node: NodeId, tails: Vec<(CaseId, Position)>) -> Self {
        let cases = tails.into_iter().map(|(case, tail)| (case, SyncState::seeded(tail))).collect();
        Self { cases, timers: Timers::default(), node, sender: WakerSlot::default() }
    }

    pub fn state(&mut self, case: CaseId) -> &mut SyncState {
        self.cases.entry(case).or_default()
    }

    pub fn next_read(&mut self, now: Now) -> Option<CaseId> {
        let Some(case) = self.timers.opening_reads.pop() else { return self.timers.reads.pop_first() };
        if self.cases.contains_key(&case) {
            self.read_afresh(case, now);
        }
        self.timers.reads.remove(&case);
        Some(case)
    }

    /// The digest of each case that has a seed.
    pub fn digests(&self) -> impl Iterator<Item = (CaseId, Digest)> + Clone {
        self.cases.iter().filter(|(_, state)| state.is_seeded).map(|(case, state)| (*case, state.digest))
    }

    /// The manager knows that the replica is at the tail, so there is nothing more to say until that moves.
    pub fn stop_reading(&mut self, case: CaseId) {
        if let Some(state) = self.cases.get_mut(&case) {
            self.timers.read_at(case, state, None);
        }
    }

    pub fn next_reject(&mut self) -> Option<CaseId> {
        self.timers.rejects.pop_first()
    }

    pub fn owes_reject(&self, case: CaseId) -> bool {
        self.timers.rejects.contains(&case)
    }

    /// On a new link, each open gap draws a Reject.
    pub fn begin_link(&mut self) {
        self.timers.opening_reads.clear();
        self.timers.rejects.extend(self.timers.next_rejects.iter().map(|(_, case)| *case));
    }

    /// Has the cases stated that may differ from the manager's, or that it has not yet called up to date. Returns how
    /// many.
    pub fn open_with_reads(&mut self, differences: &Differences) -> u32 {
        let is_due = |(case, state): &(&CaseId, &SyncState)| {
            state.next_read.is_some() || state.is_seeded && differences.contains(**case)
        };
        self.timers.opening_reads = self.cases.iter().rev().filter(is_due).map(|(case, _)| *case).collect();
        self.sender.wake();
        self.timers.opening_reads.len().try_into().unwrap_or(u32::MAX)
    }

    /// Sends a Read now, and starts the waits over.
    pub fn read_afresh(&mut self, case: CaseId, now: Now) {
        self.cases.entry(case).or_default().repeat_wait = Duration::ZERO;
        self.read_now(case, now);
    }

    fn read_now(&mut self, case: CaseId, now: Now) {
        let Some(state) = self.cases.get_mut(&case) else { return };
        state.repeat_wait = REPEAT_READ.after(state.repeat_wait);
        // Cases that were stated together are spread over a further quarter of the wait.
        let spread = foldhash::fast::FixedState::default().hash_one((case, self.node)) as u32 % 256;
        self.timers.read_at(case, state, Some(now.uptime + state.repeat_wait + state.repeat_wait * spread / 1024));
        self.timers.reads.insert(case);
        self.sender.wake();
    }

    pub fn reject_now(&mut self, case: CaseId) {
        self.timers.rejects.insert(case);
        self.sender.wake();
    }

    /// The case's tail has moved to `tail`, and the buffer has been drained.
    pub fn note_progress(&mut self, buffer: &GapBuffer<Received>, case: CaseId, tail: Position, now: Now) {
        let state = self.cases.entry(case).or_default();
        (state.is_seeded, state.repeat_wait) = (true, Duration::ZERO);
        let soon = now.uptime + ACKNOWLEDGE_DELAY;
        if state.next_read.is_none_or(|at| at > soon) {
            self.timers.read_at(case, state, Some(soon));
        }
        let Some(gap) = &state.gap else { return };
        let (farthest, seen, closes_at) = (gap.farthest, gap.seen, gap.closes_at);
        let nearest = buffer.buffered(case).next().map(|buffered| buffered.entry.index);
        let gap = (tail.index < farthest || nearest.is_some()).then(|| Gap {
            closes_at: if tail.index < closes_at { closes_at } else { nearest.unwrap_or(farthest) },
            farthest,
            seen,
            next_reject: now.uptime + REJECT.first,
            wait: REJECT.first,
        });
        let is_new = gap.is_some() && tail.index >= closes_at;
        self.timers.set_gap(case, state, gap);
        if is_new {
            self.reject_now(case);
        }
    }

    /// Something has shown that the chain should reach `index`, and it does not.
    pub fn note_gap(&mut self, case: CaseId, index: i32, now: Now) {
        let state = self.cases.entry(case).or_default();
        if let Some(gap) = &mut state.gap {
            (gap.closes_at, gap.farthest, gap.seen) = (gap.closes_at.min(index), gap.farthest.max(index), now.uptime);
            return;
        }
        let (seen, wait) = (now.uptime, REJECT.first);
        self.timers.set_gap(
            case,
            state,
            Some(Gap { closes_at: index, farthest: index, seen, next_reject: seen + wait, wait }),
        );
        self.reject_now(case);
    }

    pub fn close_gap(&mut self, case: CaseId) {
        if let Some(state) = self.cases.get_mut(&case) {
            self.timers.set_gap(case, state, None);
        }
    }

    /// Forgets a case that has no seed, no buffered entry and no waiting act, so that such cases cannot pile up.
    pub fn forget_if_idle(
        &mut self,
        case: CaseId,
        buffer: &GapBuffer<Received>,
        has_waiting_act: impl Fn(CaseId) -> bool,
    ) {
        if let Some(state) = self.cases.get_mut(&case).filter(|state| !state.is_seeded)
            && buffer.count(case) == 0
            && !has_waiting_act(case)
        {
            self.timers.read_at(case, state, None);
            self.timers.set_gap(case, state, None);
            self.timers.reads.remove(&case);
            self.timers.rejects.remove(&case);
            self.cases.remove(&case);
        }
    }

    pub fn ask_what_is_due(
        &mut self,
        buffer: &mut GapBuffer<Received>,
        has_waiting_act: impl Fn(CaseId) -> bool,
        now: Now,
    ) {
        let due = |timers: &BTreeSet<(Duration, CaseId)>| -> Vec<_> {
            timers.iter().take_while(|(at, _)| *at <= now.uptime).take(DUE_PER_TICK).map(|(_, case)| *case).collect()
        };
        for case in due(&self.timers.next_reads) {
            self.forget_if_idle(case, buffer, &has_waiting_act);
            self.read_now(case, now);
        }
        for case in due(&self.timers.next_rejects) {
            buffer.expire(case, now.uptime);
            let Some(state) = self.cases.get_mut(&case) else { continue };
            let is_open = |gap: &&Gap| now.uptime < gap.seen + GAP_MEMORY || buffer.count(case) > 0;
            let gap = state.gap.as_deref().filter(is_open).map(|gap| {
                let wait = REJECT.after(gap.wait);
                Gap { next_reject: now.uptime + wait, wait, ..*gap }
            });
            let is_open = gap.is_some();
            self.timers.set_gap(case, state, gap);
            if is_open {
                self.reject_now(case);
            }
            self.forget_if_idle(case, buffer, &has_waiting_act);
        }
    }
}
