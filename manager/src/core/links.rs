//! The replicas' links. Each reads the log through its own cursors, so a stalled one delays nobody and loses nothing.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    task::{Poll, Waker},
    time::Duration,
};

use caseledger_shared::{
    case::{Access, CaseState},
    chain::{ActorId, CaseId, NodeId, Now},
    core::{Core, LinkId, Outlet, Purpose},
    protocol::{Hello, ToManager, ToReplica},
    refusal,
    refusal::{Refusal, Result},
    store::Plan,
    trust::Grant,
};
use foldhash::HashMap;

use super::{
    Manager,
    cursor::{Cursor, NOTHING},
};

/// What one poll yields, so that it fits in a message and in the processor's cache: this many bytes of entries, or one
/// entry, and this many others.
const POLL_BYTES: usize = 192 << 10;
const POLL_MESSAGES: usize = 1024;
/// Past this many answers waiting, the link's own messages wait too.
const OUTBOX_MAX: usize = 64;
const BACKED_UP_FOR: Duration = Duration::from_secs(10);
/// How long a replica may pause in its opening Reads before it is seeded with whatever it has not named.
const GREETING_PAUSE_MAX: Duration = Duration::from_secs(10);
/// A replica that has lost a case's seed and all its entries has no way to ask. So a seed that draws no word is repeated.
const FIRST_SEED_WAIT: Duration = Duration::from_secs(30);
const LONGEST_SEED_WAIT: Duration = Duration::from_secs(600);

pub(super) struct Link {
    pub grant: Grant,
    pub node: NodeId,
    phase: Phase,
    /// How many of the cases that it holds the replica has still to state.
    unstated: u32,
    /// Until then the link counts as backed up.
    pub backed_up_until: Duration,
    outbox: VecDeque<ToReplica<Plan>>,
    /// The cases that may have something to send, in turn.
    queue: VecDeque<CaseId>,
    sender: Outlet,
    receiver: Outlet,
}

enum Phase {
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
    pub fn send(&mut self, message: ToReplica<Plan>) {
        self.outbox.push_back(message);
        self.sender.wake();
    }

    pub fn enqueue(&mut self, case: CaseId, cursor: &mut Cursor) {
        if !std::mem::replace(&mut cursor.is_queued, true) {
            self.queue.push_back(case);
            self.sender.wake();
        }
    }

    fn end_greeting_if_due(&mut self, now: Duration) {
        if matches!(self.phase, Phase::Greeting { until } if self.unstated == 0 || now >= until) {
            self.phase = Phase::Walking { after: String::new() };
            self.sender.wake();
        }
    }
}

#[derive(Default)]
pub(super) struct Links {
    open: BTreeMap<LinkId, Link>,
    of_actor: HashMap<ActorId, Vec<LinkId>>,
    cursors: BTreeMap<(CaseId, LinkId), Cursor>,
    /// When to see whether a seed has drawn a word, and how long that wait was.
    seeds_sent: BTreeSet<(Duration, Duration, CaseId, LinkId)>,
    /// When each node may next be re-seeded in each case. It outlasts the node's link.
    pub reseeds: BTreeMap<(CaseId, ActorId, NodeId), Duration>,
}

fn closed() -> Refusal {
    refusal!(Stopping, "the link is closed")
}

impl Links {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    fn link(&mut self, id: LinkId) -> Result<&mut Link> {
        self.open.get_mut(&id).ok_or_else(closed)
    }

    pub fn node_of(&mut self, id: LinkId) -> Result<NodeId> {
        self.link(id).map(|link| link.node)
    }

    pub fn send(&mut self, id: LinkId, message: ToReplica<Plan>) -> Result<()> {
        self.link(id).map(|link| link.send(message))
    }

    /// Sends to each link of these actors that is keeping up.
    pub fn send_to_each(&mut self, is_chosen: impl Fn(&ActorId) -> bool, message: impl Fn() -> ToReplica<Plan>) {
        self.open
            .values_mut()
            .filter(|link| link.outbox.len() < OUTBOX_MAX && is_chosen(&link.grant.actor))
            .for_each(|link| link.send(message()));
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

    pub fn has_heard(&self, case: CaseId, id: LinkId) -> bool {
        self.cursors.get(&(case, id)).is_some_and(Cursor::has_heard)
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

impl Manager {
    pub fn open_link(&mut self, id: LinkId, grant: Grant, hello: Hello, now: Now) {
        self.links.of_actor.entry(grant.actor.clone()).or_default().push(id);
        let phase = Phase::Greeting { until: now.uptime + GREETING_PAUSE_MAX };
        let (outbox, queue, sender, receiver) = Default::default();
        let mut link = Link {
            grant,
            node: hello.node,
            phase,
            unstated: hello.cases_held,
            backed_up_until: Duration::ZERO,
            outbox,
            queue,
            sender,
            receiver,
        };
        link.end_greeting_if_due(now.uptime);
        self.links.open.insert(id, link);
    }

    pub fn close_link(&mut self, id: LinkId) {
        let Links { open, of_actor, cursors, seeds_sent, .. } = &mut self.links;
        if let Some(link) = open.remove(&id) {
            of_actor.entry(link.grant.actor).or_default().retain(|other| *other != id);
            cursors.retain(|(_, other), _| *other != id);
            seeds_sent.retain(|(.., other)| *other != id);
        }
    }

    /// How many entries, of all its cases, each linked node may see and has not acknowledged.
    pub(super) fn link_lags(&mut self) -> Result<Vec<(ActorId, NodeId, u64)>> {
        let mut lags: BTreeMap<_, _> =
            self.links.open.iter().map(|(id, link)| (*id, (link.grant.actor.clone(), link.node, 0))).collect();
        let behind = self
            .links
            .cursors
            .iter()
            .filter(|(_, cursor)| cursor.is_queued || cursor.is_parked || cursor.sent > cursor.acknowledged());
        for ((case, id), cursor) in behind {
            let Some((actor, _, lag)) = lags.get_mut(id) else { continue };
            let horizon = self.base.store.case(*case)?.and_then(|case| case.horizon(actor));
            *lag += horizon.map_or(0, |horizon| {
                u64::try_from(i64::from(horizon.index) - i64::from(cursor.acknowledged())).unwrap_or(0)
            });
        }
        Ok(lags.into_values().collect())
    }

    /// The link's grant, if it still counts.
    fn grant_of(&mut self, id: LinkId, now: Now) -> Result<Grant> {
        let grant = self.links.link(id)?.grant.clone();
        self.check_grant(&grant, Purpose::Link, now).map(|()| grant)
    }

    /// Whether the link may be given more messages. A replica that does not read its answers must not pile them up.
    pub fn poll_room(&mut self, id: LinkId, now: Now, waker: &Waker) -> Poll<Result<()>> {
        let link = self.links.link(id)?;
        if link.outbox.len() < OUTBOX_MAX {
            return Poll::Ready(Ok(()));
        }
        link.backed_up_until = now.uptime + BACKED_UP_FOR;
        link.receiver.wait(waker);
        Poll::Pending
    }

    /// An error ends the link.
    pub fn handle(&mut self, id: LinkId, message: ToManager, now: Now) -> Result<()> {
        let grant = self.grant_of(id, now)?;
        let answer = match message {
            ToManager::Read(statement) => {
                let answer = self.handle_read(id, &grant.actor, statement, now)?;
                let link = self.links.link(id)?;
                link.unstated = link.unstated.saturating_sub(1);
                if let Phase::Greeting { until } = &mut link.phase {
                    *until = now.uptime + GREETING_PAUSE_MAX;
                    link.end_greeting_if_due(now.uptime);
                }
                answer
            }
            ToManager::Reject(statement) => return self.handle_reject(id, &grant.actor, statement, now),
            ToManager::Fault { case, detail } => return self.handle_fault(&grant.actor, case, &detail, now),
            ToManager::Fetch(fetch) => return self.handle_fetch(id, &grant.actor, fetch),
            ToManager::Offer(entry) => return self.handle_offer(&entry, now),
            ToManager::Acts { number, acts } => {
                grant.check_may_write()?;
                ToReplica::Results { number, results: self.submit(&grant.actor, Some(id), acts, now) }
            }
        };
        self.links.link(id)?.send(answer);
        Ok(())
    }

    /// What to send next. An error ends the link.
    pub fn poll_link(&mut self, id: LinkId, now: Now, waker: &Waker) -> Poll<Result<Vec<ToReplica<Plan>>>> {
        let actor = self.grant_of(id, now)?.actor;
        self.walk(id, &actor)?;
        let link = self.links.link(id)?;
        let (mut messages, mut count, mut bytes) = (Vec::new(), 0, 0);
        while count < POLL_MESSAGES
            && bytes < POLL_BYTES
            && let Some(message) = link.outbox.pop_front()
        {
            bytes += if let ToReplica::Announce(plan) = &message { plan.bytes() } else { 0 };
            count += if let ToReplica::Results { results, .. } = &message { results.len() } else { 1 };
            messages.push(message);
        }
        link.receiver.wake();
        // Entries never overtake a seed or a re-seed that is still in the outbox.
        while count < POLL_MESSAGES
            && bytes < POLL_BYTES
            && let Some(case) = self.links.link(id)?.queue.pop_front()
        {
            bytes += self.advance(id, &actor, case, POLL_BYTES - bytes, &mut messages, now)?;
            count += 1;
        }
        if bytes >= POLL_BYTES {
            self.links.link(id)?.backed_up_until = now.uptime + BACKED_UP_FOR;
        }
        if !messages.is_empty() {
            return Poll::Ready(Ok(messages));
        }
        let link = self.links.link(id)?;
        match link.queue.is_empty() && !matches!(link.phase, Phase::Walking { .. }) {
            true => link.sender.wait(waker),
            false => waker.wake_by_ref(),
        }
        Poll::Pending
    }

    /// Queues the next of the actor's cases that the replica has not named.
    fn walk(&mut self, id: LinkId, actor: &ActorId) -> Result<()> {
        let link = self.links.link(id)?;
        let Phase::Walking { after } = &link.phase else { return Ok(()) };
        if link.queue.len() >= POLL_MESSAGES {
            return Ok(());
        }
        let cases = self.base.store.cases_of(actor, after, POLL_MESSAGES)?;
        link.phase = cases.last().map_or(Phase::Live, |(token, _)| Phase::Walking { after: token.clone() });
        for (_, case) in cases {
            let (link, cursor) = self.links.cursor(case, id)?;
            link.enqueue(case, cursor);
        }
        Ok(())
    }

    /// Moves one cursor on by about `bytes_max`. Returns the bytes of entries that it added to `messages`.
    fn advance(
        &mut self,
        id: LinkId,
        actor: &ActorId,
        case: CaseId,
        bytes_max: usize,
        messages: &mut Vec<ToReplica<Plan>>,
        now: Now,
    ) -> Result<usize> {
        let (_, cursor) = self.links.cursor(case, id)?;
        cursor.is_queued = false;
        // The cursor waits before a damaged entry, until that has been mended.
        let last = self
            .base
            .store
            .case(case)?
            .and_then(|case| Some(case.horizon(actor)?.index.min(case.readable_after(cursor.sent))));
        let Some(last) = last.filter(|_| !cursor.is_parked && self.recovery.reason.is_none()) else { return Ok(0) };
        messages.extend(self.take_seed(id, case, now)?);
        let (link, cursor) = self.links.cursor(case, id)?;
        let plan = self.base.store.plan(case, cursor.sent, last, bytes_max)?;
        let bytes = plan.bytes();
        if !plan.is_empty() {
            cursor.note_sent(plan.through(), now.uptime);
            messages.push(ToReplica::Announce(plan));
        }
        if cursor.sent < last {
            link.enqueue(case, cursor);
        }
        Ok(bytes)
    }

    /// Takes a cursor back to before entries that could not be read after all.
    pub fn unsend(&mut self, id: LinkId, case: CaseId, after: i32) {
        if let Ok((link, cursor)) = self.links.cursor(case, id) {
            cursor.sent = cursor.sent.min(after);
            link.enqueue(case, cursor);
        }
    }

    /// The seed, if it is the next thing that the link needs. The link's actor must be allowed to see the case.
    pub(super) fn take_seed(&mut self, id: LinkId, case: CaseId, now: Now) -> Result<Option<ToReplica<Plan>>> {
        let (_, cursor) = self.links.cursor(case, id)?;
        if cursor.sent != NOTHING {
            return Ok(None);
        }
        cursor.note_sent(-1, now.uptime);
        if !cursor.has_seed() {
            self.links.seeds_sent.insert((now.uptime + FIRST_SEED_WAIT, FIRST_SEED_WAIT, case, id));
        }
        Ok(self.base.store.case(case)?.map(|case| ToReplica::Seed(case.state.seed.clone())))
    }

    pub(super) fn tick_links(&mut self, now: Now) {
        let links = &mut self.links;
        links.open.values_mut().for_each(|link| link.end_greeting_if_due(now.uptime));
        links.reseeds.retain(|_, allowed_at| *allowed_at > now.uptime);
        while links.seeds_sent.first().is_some_and(|(due, ..)| *due <= now.uptime)
            && let Some((_, wait, case, id)) = links.seeds_sent.pop_first()
        {
            let has_seed = links.cursors.get(&(case, id)).is_some_and(Cursor::has_seed);
            let Some(link) = links.open.get_mut(&id).filter(|_| !has_seed) else { continue };
            // A link that has not taken its last messages is stalled, and has lost nothing.
            if link.outbox.len() < OUTBOX_MAX
                && link.queue.is_empty()
                && let Ok(Some(held)) = self.base.store.case(case)
            {
                link.send(ToReplica::Seed(held.state.seed.clone()));
                self.counters.replays += 1;
            }
            let wait = LONGEST_SEED_WAIT.min(wait * 2);
            links.seeds_sent.insert((now.uptime + wait, wait, case, id));
        }
    }
}
