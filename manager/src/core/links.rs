//! The replicas' links. Each reads the log through its own cursors, so a stalled one delays nobody and loses nothing.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    task::{Poll, Waker},
    time::Duration,
};

use caseledger_shared::{
    case::{Access, CaseState},
    chain::{ActorId, CaseId, NodeId, Now, Time},
    core::{Core, FETCHES_PER_TICK, LinkId, Outlet, Purpose},
    protocol::{Fetch, Hello, Statement, ToManager, ToReplica},
    refusal,
    refusal::{Refusal, Result},
    store::Plan,
    trust::{Grant, Scope},
};
use foldhash::HashMap;

use super::{
    BlankToken, Manager,
    cursor::{Cursor, NOTHING},
    deferred::Deferred,
    witnesses::Testimony,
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
/// How often a link gets the manager's clock and a head token, whatever goes on. So their timing says nothing.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// What to send on a link.
#[derive(Default)]
pub struct Outgoing {
    /// It goes first, filled in once the messages are durable.
    pub head_token: Option<BlankToken>,
    pub messages: Vec<ToReplica<Plan>>,
}

pub(super) struct Link {
    pub grant: Grant,
    pub node: NodeId,
    phase: Phase,
    /// How many of the cases that it holds the replica has still to state.
    unstated: u32,
    /// Until then the link counts as backed up.
    pub backed_up_until: Duration,
    testimony: Testimony,
    pub deferred: Deferred,
    /// None for a replica that takes neither head tokens nor the manager's clock.
    next_heartbeat: Option<Duration>,
    is_token_due: bool,
    outbox: VecDeque<ToReplica<Plan>>,
    fetches: VecDeque<Fetch>,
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

    fn beat_if_due(&mut self, time: Time, now: Duration) {
        if self.next_heartbeat.is_some_and(|due| now >= due) && self.outbox.len() < OUTBOX_MAX {
            (self.next_heartbeat, self.is_token_due) = (Some(now + HEARTBEAT_INTERVAL), true);
            self.send(ToReplica::Clock(time));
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

    pub fn link(&mut self, id: LinkId) -> Result<&mut Link> {
        self.open.get_mut(&id).ok_or_else(closed)
    }

    pub fn node_of(&mut self, id: LinkId) -> Result<NodeId> {
        self.link(id).map(|link| link.node)
    }

    pub fn send(&mut self, id: LinkId, message: ToReplica<Plan>) -> Result<()> {
        self.link(id).map(|link| link.send(message))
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

    pub fn is_linked(&self, actor: &ActorId) -> bool {
        self.of_actor.get(actor).is_some_and(|links| !links.is_empty())
    }

    /// The latest time that the actor's linked replicas state.
    pub fn clock_of(&self, actor: &ActorId, uptime: Duration) -> Option<Time> {
        let links = self.of_actor.get(actor).into_iter().flatten();
        links.filter_map(|id| self.open[id].testimony.clock).map(|stated| stated.wall_at(uptime)).max()
    }

    /// Each link that can make its actor a witness, with what it has shown and whether it has stated all its cases.
    pub fn testimonies(&self) -> impl Iterator<Item = (&ActorId, &Testimony, bool)> {
        let replicas = self.open.values().filter(|link| link.grant.scope == Scope::Unlimited);
        replicas.map(|link| (&link.grant.actor, &link.testimony, link.unstated == 0))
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

impl Manager {
    pub fn open_link(&mut self, id: LinkId, grant: Grant, hello: Hello, now: Now) -> Result<()> {
        let has_held_token = self.judge_head_tokens(&grant.actor, &hello.head_tokens)?;
        self.links.of_actor.entry(grant.actor.clone()).or_default().push(id);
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
            sender: Outlet::default(),
            receiver: Outlet::default(),
        };
        link.end_greeting_if_due(now.uptime);
        self.links.open.insert(id, link);
        self.review_gate(now)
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
                self.count_opening_read(id, &grant.actor, statement, now)?;
                answer
            }
            ToManager::Clock(wall) => {
                let stated = &mut self.links.link(id)?.testimony.clock;
                *stated = stated.map(|_| Now { wall, ..now });
                return Ok(());
            }
            ToManager::Reject(statement) => return self.handle_reject(id, &grant.actor, statement, now),
            ToManager::Fault { case, detail } => return self.handle_fault(&grant.actor, case, &detail, now),
            ToManager::Fetch(fetch) => return self.handle_fetch(id, &grant.actor, fetch, now),
            ToManager::Offer(entry) => return self.handle_offer(&entry, now),
            ToManager::Acts { number, acts } => {
                grant.check_may_write()?;
                ToReplica::Results { number, results: self.submit(&grant.actor, Some(id), acts, now) }
            }
        };
        self.links.link(id)?.send(answer);
        Ok(())
    }

    fn count_opening_read(&mut self, id: LinkId, actor: &ActorId, statement: Statement, now: Now) -> Result<()> {
        let link = self.links.link(id)?;
        if link.unstated == 0 {
            return Ok(());
        }
        link.unstated -= 1;
        if let Phase::Greeting { until } = &mut link.phase {
            *until = now.uptime + GREETING_PAUSE_MAX;
            link.end_greeting_if_due(now.uptime);
        }
        if link.testimony.rests_on_positions()
            && self.witnesses.is_awaited(actor)
            && let Some(is_held) = self.holds_stated(statement)?
        {
            self.links.link(id)?.testimony.note_position(is_held);
        }
        Ok(())
    }

    /// What to send next. An error ends the link.
    pub fn poll_link(&mut self, id: LinkId, now: Now, waker: &Waker) -> Poll<Result<Outgoing>> {
        let actor = self.grant_of(id, now)?.actor;
        let is_open = self.is_gate_open();
        if is_open {
            self.answer_resumed(id, &actor, now)?;
            self.walk(id, &actor)?;
        }
        let link = self.links.link(id)?;
        let mut messages: Vec<_> = link.fetches.drain(..).map(ToReplica::Fetch).collect();
        let (mut count, mut bytes) = (0, 0);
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
        while is_open
            && count < POLL_MESSAGES
            && bytes < POLL_BYTES
            && let Some(case) = self.links.link(id)?.queue.pop_front()
        {
            bytes += self.advance(id, &actor, case, POLL_BYTES - bytes, &mut messages, now)?;
            count += 1;
        }
        if bytes >= POLL_BYTES {
            self.links.link(id)?.backed_up_until = now.uptime + BACKED_UP_FOR;
        }
        let link = self.links.link(id)?;
        let is_news =
            |message: &_| matches!(message, ToReplica::Seed(_) | ToReplica::Announce(_) | ToReplica::Results { .. });
        let takes_token = is_open
            && link.next_heartbeat.is_some()
            && (std::mem::take(&mut link.is_token_due) || messages.iter().any(is_news));
        let head_token = if takes_token { self.head_tokens.blank(self.base.identity()) } else { None };
        if head_token.is_some() || !messages.is_empty() {
            return Poll::Ready(Ok(Outgoing { head_token, messages }));
        }
        let has_more = !link.queue.is_empty() || link.deferred.has_due() || matches!(link.phase, Phase::Walking { .. });
        match is_open && has_more {
            true => waker.wake_by_ref(),
            false => link.sender.wait(waker),
        }
        Poll::Pending
    }

    /// Answers the next of the statements that had to wait.
    fn answer_resumed(&mut self, id: LinkId, actor: &ActorId, now: Now) -> Result<()> {
        for _ in self.links.link(id)?.outbox.len()..POLL_MESSAGES {
            let Some(statement) = self.links.link(id)?.deferred.next_due() else { break };
            if let Some(answer) = self.answer_deferred(id, actor, statement, now)? {
                self.links.link(id)?.send(answer);
            }
        }
        Ok(())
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
        let (link, cursor) = self.links.cursor(case, id)?;
        cursor.is_queued = false;
        // Until its statement is answered, the cursor does not know what the replica holds.
        if link.deferred.contains(case) {
            return Ok(0);
        }
        // The cursor waits before a damaged entry, until that has been mended.
        let last = self
            .base
            .store
            .case(case)?
            .and_then(|case| Some(case.horizon(actor)?.index.min(case.readable_after(cursor.sent))));
        let Some(last) = last.filter(|_| !cursor.is_parked) else { return Ok(0) };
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
        let time = self.base.belief().time(now);
        for link in self.links.open.values_mut() {
            link.end_greeting_if_due(now.uptime);
            link.beat_if_due(time, now.uptime);
        }
        if !self.is_gate_open() {
            return;
        }
        let links = &mut self.links;
        links.reseeds.retain(|_, allowed_at| *allowed_at > now.uptime);
        while links.seeds_sent.first().is_some_and(|(due, ..)| *due <= now.uptime)
            && let Some((_, wait, case, id)) = links.seeds_sent.pop_first()
        {
            let has_seed = links.cursors.get(&(case, id)).is_some_and(Cursor::has_seed);
            let Some(link) = links.open.get_mut(&id).filter(|_| !has_seed) else { continue };
            // A link that has not taken its last messages is stalled, and has lost nothing.
            if link.outbox.len() < OUTBOX_MAX
                && link.queue.is_empty()
                && let Ok((held, _)) = self.base.store.visible(case, &link.grant.actor)
            {
                link.send(ToReplica::Seed(held.state.seed.clone()));
                self.counters.replays += 1;
            }
            let wait = LONGEST_SEED_WAIT.min(wait * 2);
            links.seeds_sent.insert((now.uptime + wait, wait, case, id));
        }
    }
}
