//! One link: its queues, and a cursor for each of its actor's cases.

use std::{
    collections::{BTreeMap, VecDeque},
    task::{Poll, Waker},
    time::Duration,
};

use caseledger_ledger::{ReadPlan, WakerSlot};
use caseledger_shared::{
    chain::{CaseId, NodeId, Now, Time},
    identity::Grant,
    messages::{Fetch, Hello, LinkProgress, Receipt, ToReplica},
    refusal::Result,
    timing::{BACKED_UP_FOR, GATE_PATIENCE, HEARTBEAT_INTERVAL, TRANSFER_MAX, on_slowest_link},
};

use super::{cursor::Cursor, deferred::Deferred, opening::Opening};
use crate::core::write_gate::Testimony;

/// Past this many answers waiting, the link's own messages wait too.
pub(super) const OUTBOX_MAX: usize = 64;

pub struct Link {
    pub grant: Grant,
    pub node: NodeId,
    /// Those of a batch of acts that is taking several steps.
    pub results: Vec<Result<Receipt>>,
    opened: Duration,
    pub(super) opening: Opening,
    pub(super) testimony: Testimony,
    pub(super) deferred: Deferred,
    cursors: BTreeMap<CaseId, Cursor>,
    /// The sums over the cursors: of their lags, and of those that are catching up.
    lag: u64,
    catching_up: usize,
    /// What the replica was last told. None for one that sends no summary, and so repeats its Reads by itself.
    told: Option<LinkProgress>,
    /// Until then the link has been too busy to take all its messages, and what it was sent may still be on its way.
    busy_until: Duration,
    in_flight_until: Duration,
    /// None for a replica that takes neither head tokens nor the manager's clock.
    pub(super) next_heartbeat: Option<Duration>,
    pub(super) is_token_due: bool,
    pub(super) outbox: VecDeque<ToReplica<ReadPlan>>,
    pub(super) fetches: VecDeque<Fetch>,
    /// The cases that may have something to send, in turn: first those that a caller waits for.
    awaited: VecDeque<CaseId>,
    queue: VecDeque<CaseId>,
    pub(super) sender: WakerSlot,
    pub(super) receiver: WakerSlot,
}

impl Link {
    pub(super) fn new(grant: Grant, hello: &Hello, testimony: Testimony, now: Now) -> Self {
        Self {
            opening: Opening::new(grant.actor.clone(), hello, now.uptime),
            grant,
            node: hello.node,
            results: Vec::new(),
            opened: now.uptime,
            testimony,
            deferred: Deferred::default(),
            cursors: BTreeMap::new(),
            lag: 0,
            catching_up: 0,
            told: hello.summary.as_ref().map(|_| LinkProgress::default()),
            busy_until: Duration::ZERO,
            in_flight_until: Duration::ZERO,
            next_heartbeat: hello.clock.map(|_| now.uptime),
            is_token_due: true,
            outbox: VecDeque::new(),
            fetches: VecDeque::new(),
            awaited: VecDeque::new(),
            queue: VecDeque::new(),
            sender: WakerSlot::default(),
            receiver: WakerSlot::default(),
        }
    }

    /// How many entries, of all its cases, the replica may see and has not acknowledged.
    pub fn lag(&self) -> u64 {
        self.lag
    }

    pub(super) fn cursor(&self, case: CaseId) -> Option<&Cursor> {
        self.cursors.get(&case)
    }

    /// The one way to change a cursor, or to make one.
    pub(super) fn update<T>(&mut self, case: CaseId, change: impl FnOnce(&mut Cursor) -> T) -> T {
        let cursor = self.cursors.entry(case).or_insert_with(|| {
            self.lag += Cursor::default().lag();
            Cursor::default()
        });
        let (lag, was_catching_up) = (cursor.lag(), cursor.is_catching_up());
        let result = change(cursor);
        self.lag = self.lag + cursor.lag() - lag;
        self.catching_up = self.catching_up + usize::from(cursor.is_catching_up()) - usize::from(was_catching_up);
        result
    }

    /// Takes the replica's clock, if it opened the link with one.
    pub fn note_clock(&mut self, wall: Time, now: Now) {
        self.testimony.clock = self.testimony.clock.map(|_| Now { wall, ..now });
    }

    /// Whether the link may be given more messages. A replica that does not read its answers must not pile them up.
    pub fn poll_room(&mut self, now: Now, waker: &Waker) -> Poll<()> {
        if self.outbox.len() < OUTBOX_MAX {
            return Poll::Ready(());
        }
        self.note_busy(now.uptime);
        self.receiver.wait(waker);
        Poll::Pending
    }

    pub(super) fn note_busy(&mut self, now: Duration) {
        self.busy_until = now + BACKED_UP_FOR;
    }

    pub(super) fn note_sent(&mut self, bytes: usize, now: Duration) {
        self.in_flight_until = (self.in_flight_until.max(now) + on_slowest_link(bytes)).min(now + TRANSFER_MAX);
    }

    /// All has arrived, if the replica has acknowledged all.
    pub(super) fn note_acknowledged(&mut self) {
        if self.lag == 0 {
            self.in_flight_until = Duration::ZERO;
        }
    }

    /// Whether what the replica says may be old by the time that it is heard.
    pub(super) fn is_backed_up(&self, now: Duration) -> bool {
        now < self.busy_until.max(self.in_flight_until)
    }

    pub fn send(&mut self, message: ToReplica<ReadPlan>) {
        self.outbox.push_back(message);
        self.sender.wake();
    }

    /// Queues the case, if it has something to send.
    pub(super) fn enqueue(&mut self, case: CaseId) {
        let Some(cursor) = self.cursors.get_mut(&case) else { return };
        if cursor.has_unsent()
            && !cursor.is_held_back
            && !cursor.is_awaited
            && !std::mem::replace(&mut cursor.is_queued, true)
        {
            self.queue.push_back(case);
            self.sender.wake();
        }
    }

    /// Like [`Link::enqueue`], ahead of all that nobody waits for.
    pub fn enqueue_awaited(&mut self, case: CaseId) {
        let Some(cursor) = self.cursors.get_mut(&case) else { return };
        if cursor.has_unsent() && !cursor.is_held_back && !std::mem::replace(&mut cursor.is_awaited, true) {
            self.awaited.push_back(case);
            self.sender.wake();
        }
    }

    /// The next case in turn, with whether a caller waits for it.
    pub(super) fn dequeue(&mut self) -> Option<(CaseId, bool)> {
        let is_awaited = !self.awaited.is_empty();
        let case = self.awaited.pop_front().or_else(|| self.queue.pop_front())?;
        let cursor = self.cursors.get_mut(&case)?;
        *if is_awaited { &mut cursor.is_awaited } else { &mut cursor.is_queued } = false;
        Some((case, is_awaited))
    }

    pub(super) fn has_queued(&self) -> bool {
        !self.awaited.is_empty() || !self.queue.is_empty()
    }

    pub(super) fn takes_progress(&self) -> bool {
        self.told.is_some()
    }

    /// Says so, once, if all that the replica lacked has now been sent.
    pub(super) fn take_end_of_catch_up(&mut self) -> Option<ToReplica<ReadPlan>> {
        let is_over = self.opening.is_over() && self.catching_up == 0 && self.outbox.is_empty();
        let told = self.told.as_mut().filter(|told| is_over && !told.is_caught_up)?;
        *told = LinkProgress { lag: self.lag, is_caught_up: true, is_paused: false };
        Some(ToReplica::Progress(*told))
    }

    pub(super) fn tick(&mut self, time: Time, is_gate_open: bool, now: Duration) {
        if self.opening.end_pause_if_due(now) {
            self.sender.wake();
        }
        if self.outbox.len() >= OUTBOX_MAX {
            return;
        }
        let is_heartbeat_due = self.next_heartbeat.is_some_and(|due| now >= due);
        if is_heartbeat_due {
            (self.next_heartbeat, self.is_token_due) = (Some(now + HEARTBEAT_INTERVAL), true);
            self.send(ToReplica::Clock(time));
        }
        let Some(told) = self.told else { return };
        let lag = if is_heartbeat_due { self.lag } else { told.lag };
        let progress = LinkProgress { lag, is_paused: !is_gate_open && now >= self.opened + GATE_PATIENCE, ..told };
        if self.told.replace(progress) != Some(progress) {
            self.send(ToReplica::Progress(progress));
        }
    }
}
