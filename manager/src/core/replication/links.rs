//! The open links, and each one's queues and cursors.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    task::{Poll, Waker},
    time::Duration,
};

use caseledger_ledger::{FETCHES_PER_TICK, LinkId, ReadPlan, WakerSlot};
use caseledger_shared::{
    case::{Access, CaseState},
    chain::{ActorId, CaseId, NodeId, Now, Time},
    identity::{Grant, Scope},
    messages::{Fetch, Hello, ToReplica},
    refusal,
    refusal::{Refusal, Result},
    timing::{BACKED_UP_FOR, GREETING_PAUSE_MAX, HEARTBEAT_INTERVAL},
};
use foldhash::HashMap;

use super::{cursor::Cursor, deferred::Deferred};
use crate::core::write_gate::{Replicas, Testimony};

/// Past this many answers waiting, the link's own messages wait too.
pub(super) const OUTBOX_MAX: usize = 64;

pub struct Link {
    pub grant: Grant,
    pub node: NodeId,
    pub(super) phase: Phase,
    /// How many of the cases that it holds the replica has still to state.
    pub(super) unstated: u32,
    /// Until then the link counts as backed up.
    pub(super) backed_up_until: Duration,
    pub(super) testimony: Testimony,
    pub(super) deferred: Deferred,
    /// None for a replica that takes neither head tokens nor the manager's clock.
    pub(super) next_heartbeat: Option<Duration>,
    pub(super) is_token_due: bool,
    pub(super) outbox: VecDeque<ToReplica<ReadPlan>>,
    pub(super) fetches: VecDeque<Fetch>,
    /// The cases that may have something to send, in turn.
    pub(super) queue: VecDeque<CaseId>,
    pub(super) sender: WakerSlot,
    pub(super) receiver: WakerSlot,
}

pub(super) enum Phase {
    /// The replica is stating the cases that it holds.
    Greeting {
        until: Duration,
    },
    /// The manager is going through the actor's cases for those that it lacks.
    Walking {
        after: String,
    },
    Live,
}

impl Link {
    /// Takes note of one of the Reads that the link opens with. Returns whether it was one.
    pub(super) fn count_opening_read(&mut self, now: Duration) -> bool {
        if self.unstated == 0 {
            return false;
        }
        self.unstated -= 1;
        if let Phase::Greeting { until } = &mut self.phase {
            *until = now + GREETING_PAUSE_MAX;
            self.end_greeting_if_due(now);
        }
        true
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
        self.backed_up_until = now.uptime + BACKED_UP_FOR;
        self.receiver.wait(waker);
        Poll::Pending
    }

    pub fn send(&mut self, message: ToReplica<ReadPlan>) {
        self.outbox.push_back(message);
        self.sender.wake();
    }

    pub fn enqueue(&mut self, case: CaseId, cursor: &mut Cursor) {
        if !std::mem::replace(&mut cursor.is_queued, true) {
            self.queue.push_back(case);
            self.sender.wake();
        }
    }

    pub(super) fn beat_if_due(&mut self, time: Time, now: Duration) {
        if self.next_heartbeat.is_some_and(|due| now >= due) && self.outbox.len() < OUTBOX_MAX {
            (self.next_heartbeat, self.is_token_due) = (Some(now + HEARTBEAT_INTERVAL), true);
            self.send(ToReplica::Clock(time));
        }
    }

    pub(super) fn end_greeting_if_due(&mut self, now: Duration) {
        if matches!(self.phase, Phase::Greeting { until } if self.unstated == 0 || now >= until) {
            self.phase = Phase::Walking { after: String::new() };
            self.sender.wake();
        }
    }
}

#[derive(Default)]
pub struct Links {
    pub(super) open: BTreeMap<LinkId, Link>,
    of_actor: HashMap<ActorId, Vec<LinkId>>,
    pub(super) cursors: BTreeMap<(CaseId, LinkId), Cursor>,
    /// When to see whether a seed has drawn a word, and how long that wait was.
    pub(super) seeds_sent: BTreeSet<(Duration, Duration, CaseId, LinkId)>,
    /// When each node may next be re-seeded in each case. It outlasts the node's link.
    pub(super) reseeds: BTreeMap<(CaseId, ActorId, NodeId), Duration>,
}

fn closed() -> Refusal {
    refusal!(Stopping, "the link is closed")
}

impl Links {
    /// With `has_held_token`, one of the head tokens in `hello` vouches for the log.
    pub fn open(&mut self, id: LinkId, grant: Grant, hello: &Hello, has_held_token: bool, now: Now) {
        self.of_actor.entry(grant.actor.clone()).or_default().push(id);
        let mut link = Link {
            grant,
            node: hello.node,
            phase: Phase::Greeting { until: now.uptime + GREETING_PAUSE_MAX },
            unstated: hello.cases_held,
            backed_up_until: Duration::ZERO,
            testimony: Testimony::new(has_held_token, hello.clock, now),
            deferred: Deferred::default(),
            next_heartbeat: hello.clock.map(|_| now.uptime),
            is_token_due: true,
            outbox: VecDeque::new(),
            fetches: VecDeque::new(),
            queue: VecDeque::new(),
            sender: WakerSlot::default(),
            receiver: WakerSlot::default(),
        };
        link.end_greeting_if_due(now.uptime);
        self.open.insert(id, link);
    }

    pub fn close(&mut self, id: LinkId) {
        if let Some(link) = self.open.remove(&id) {
            self.of_actor.entry(link.grant.actor).or_default().retain(|other| *other != id);
            self.cursors.retain(|(_, other), _| *other != id);
            self.seeds_sent.retain(|(.., other)| *other != id);
        }
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn link(&mut self, id: LinkId) -> Result<&mut Link> {
        self.open.get_mut(&id).ok_or_else(closed)
    }

    /// Asks each link of these actors that is keeping up.
    pub fn fetch_from_each(&mut self, is_chosen: impl Fn(&ActorId) -> bool, fetch: Fetch) {
        for link in self.open.values_mut() {
            if link.fetches.len() < FETCHES_PER_TICK && is_chosen(&link.grant.actor) {
                link.fetches.push_back(fetch);
                link.sender.wake();
            }
        }
    }

    /// Each linked node, with whether it has stated all its cases.
    pub fn greetings(&self) -> impl Iterator<Item = ((ActorId, NodeId), bool)> {
        self.open.values().map(|link| ((link.grant.actor.clone(), link.node), link.unstated == 0))
    }

    /// The replicas dial again at once, and state their positions afresh.
    pub fn close_all(&mut self) {
        *self = Self::default();
    }

    pub fn cursor(&mut self, case: CaseId, id: LinkId) -> Result<(&mut Link, &mut Cursor)> {
        Ok((self.open.get_mut(&id).ok_or_else(closed)?, self.cursors.entry((case, id)).or_default()))
    }

    /// The node's links.
    pub fn of_node(&self, actor: &ActorId, node: NodeId) -> impl Iterator<Item = LinkId> {
        self.of_actor.get(actor).into_iter().flatten().copied().filter(move |id| self.open[id].node == node)
    }

    /// Has every link go on where the shut gate stopped it.
    pub fn resume_all(&mut self) {
        for link in self.open.values_mut() {
            link.deferred.resume_all();
            link.is_token_due = true;
            link.sender.wake();
        }
    }

    /// Has the statements answered that waited for this case.
    pub fn resume_case(&mut self, case: CaseId) {
        for link in self.open.values_mut() {
            if link.deferred.resume(case) {
                link.sender.wake();
            }
        }
    }

    pub fn case_moved(&mut self, case: CaseId) {
        for ((_, id), cursor) in self.cursors.range_mut((case, LinkId::MIN)..=(case, LinkId::MAX)) {
            if !cursor.is_queued
                && let Some(link) = self.open.get_mut(id)
            {
                link.enqueue(case, cursor);
            }
        }
    }

    /// Gives a cursor to each link of each participant that may see something. A link that is still greeting may
    /// hold the case already, and will be walked.
    pub fn follow_participants(&mut self, state: &CaseState) {
        let seeing = state.participants.iter().filter(|participant| participant.access != Access::Nothing);
        for id in seeing.filter_map(|participant| self.of_actor.get(&participant.actor)).flatten() {
            if !matches!(self.open[id].phase, Phase::Greeting { .. }) {
                self.cursors.entry((state.seed.case, *id)).or_default();
            }
        }
    }
}

impl Replicas for Links {
    fn testimonies(&self) -> impl Iterator<Item = (&ActorId, &Testimony, bool)> {
        let replicas = self.open.values().filter(|link| link.grant.scope == Scope::Unlimited);
        replicas.map(|link| (&link.grant.actor, &link.testimony, link.unstated == 0))
    }

    fn is_linked(&self, actor: &ActorId) -> bool {
        self.of_actor.get(actor).is_some_and(|links| !links.is_empty())
    }

    fn clock_of(&self, actor: &ActorId, uptime: Duration) -> Option<Time> {
        let links = self.of_actor.get(actor).into_iter().flatten();
        links.filter_map(|id| self.open[id].testimony.clock).map(|stated| stated.wall_at(uptime)).max()
    }
}
