//! The open links, and which of them follow each case.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use caseledger_ledger::{Case, FETCHES_PER_TICK, LinkId};
use caseledger_shared::{
    case::Participant,
    chain::{ActorId, CaseId, NodeId, Now, Time},
    identity::{Grant, Scope},
    messages::{Fetch, Hello, Statement},
    refusal,
    refusal::{Refusal, Result},
};
use foldhash::HashMap;

use super::link::Link;
use crate::core::write_gate::{Replicas, Testimony};

#[derive(Default)]
pub struct Links {
    pub(super) open: BTreeMap<LinkId, Link>,
    of_actor: HashMap<ActorId, Vec<LinkId>>,
    /// The links that have a cursor in each case. One that has closed goes when the case is next looked at.
    followers: BTreeMap<CaseId, Vec<LinkId>>,
    /// The links that have had a statement deferred.
    deferring: BTreeSet<LinkId>,
    /// When to see whether what was sent has been acknowledged, and how long that wait was.
    pub(super) timers: BTreeSet<(Duration, Duration, CaseId, LinkId)>,
    /// When each node may next be re-seeded in each case. It outlasts the node's link.
    pub(super) reseeds: BTreeMap<(CaseId, ActorId, NodeId), Duration>,
}

fn closed() -> Refusal {
    refusal!(Stopping, "the link is closed")
}

impl Links {
    /// With `has_held_token`, one of the head tokens in `hello` vouches for the log. So the replica holds nothing that
    /// the manager has lost, and outside a recovery its summary can stand for its Reads.
    pub fn open(&mut self, id: LinkId, grant: Grant, hello: &Hello, has_held_token: bool, is_recovery: bool, now: Now) {
        self.of_actor.entry(grant.actor.clone()).or_default().push(id);
        let mut link = Link::new(grant, hello, Testimony::new(has_held_token, hello.clock, now), now);
        if !has_held_token || is_recovery {
            link.skip_comparison(now.uptime);
        }
        self.open.insert(id, link);
    }

    pub fn close(&mut self, id: LinkId) {
        if let Some(link) = self.open.remove(&id) {
            self.of_actor.entry(link.grant.actor).or_default().retain(|other| *other != id);
            self.deferring.remove(&id);
        }
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Link> {
        self.open.values()
    }

    pub fn link(&mut self, id: LinkId) -> Result<&mut Link> {
        self.open.get_mut(&id).ok_or_else(closed)
    }

    /// Asks each link of this actor that is keeping up.
    pub fn fetch_from(&mut self, actor: &ActorId, fetch: Fetch) {
        for id in self.of_actor.get(actor).into_iter().flatten() {
            if let Some(link) = self.open.get_mut(id).filter(|link| link.fetches.len() < FETCHES_PER_TICK) {
                link.fetches.push_back(fetch);
                link.sender.wake();
            }
        }
    }

    /// Each linked node, with whether it has stated all its cases.
    pub fn greetings(&self) -> impl Iterator<Item = ((ActorId, NodeId), bool)> {
        self.open.values().map(|link| ((link.grant.actor.clone(), link.node), link.opening.has_stated_all()))
    }

    /// The replicas dial again at once, and state their positions afresh.
    pub fn close_all(&mut self) {
        *self = Self { followers: std::mem::take(&mut self.followers), ..Self::default() };
    }

    pub fn has_node(&self, actor: &ActorId, node: NodeId) -> bool {
        self.of_actor.get(actor).into_iter().flatten().any(|id| self.open[id].node == node)
    }

    pub(super) fn defer(&mut self, id: LinkId, statement: Statement) -> Result<()> {
        self.link(id)?.deferred.keep(statement);
        self.deferring.insert(id);
        Ok(())
    }

    /// Has every link go on where the shut gate stopped it.
    pub fn resume_all(&mut self) {
        self.deferring.clear();
        for link in self.open.values_mut() {
            link.deferred.resume_all();
            link.is_token_due = true;
            link.sender.wake();
        }
    }

    /// Gives the link a cursor in the case, if its actor may see something of it, and brings that up to the cut-off. A
    /// new cursor is held back while the link opens. With `is_surveyed`, the opening knows of it already.
    pub(super) fn follow(&mut self, case: &Case, id: LinkId, is_surveyed: bool) {
        let (case_id, Some(link)) = (case.state.seed.case, self.open.get_mut(&id)) else { return };
        let Some(cut_off) = case.cut_off(&link.grant.actor) else { return };
        let is_active = case.state.participant(&link.grant.actor).is_some_and(Participant::is_active);
        let is_new = link.cursor(case_id).is_none();
        let must_wait = is_new && (is_surveyed || link.opening.hold_back(case_id));
        link.update(case_id, |cursor| {
            (cursor.cut_off, cursor.is_active) = (cut_off.index, is_active);
            cursor.is_held_back |= must_wait;
        });
        link.enqueue(case_id);
        if is_new {
            let followers = self.followers.entry(case_id).or_default();
            // Doing this only before the list grows keeps it cheap in a case with many links.
            if followers.len() == followers.capacity() {
                followers.retain(|id| self.open.contains_key(id));
            }
            followers.push(id);
        }
    }

    /// The case has a new entry, which has changed nobody's access.
    pub fn case_moved(&mut self, case: CaseId, tail: i32) {
        let Some(followers) = self.followers.get_mut(&case) else { return };
        followers.retain(|id| {
            let Some(link) = self.open.get_mut(id) else { return false };
            link.update(case, |cursor| cursor.cut_off = if cursor.is_active { tail } else { cursor.cut_off });
            link.enqueue(case);
            true
        });
    }

    /// Anything may have changed in the case, or it may be served again. The statements that waited for it are
    /// answered.
    pub fn case_changed(&mut self, case: &Case) {
        let linked = case.state.participants.iter().filter_map(|participant| self.of_actor.get(&participant.actor));
        for id in linked.flatten().copied().collect::<Vec<_>>() {
            self.follow(case, id, false);
        }
        for id in &self.deferring {
            if let Some(link) = self.open.get_mut(id)
                && link.deferred.resume(case.state.seed.case)
            {
                link.sender.wake();
            }
        }
    }
}

impl Replicas for Links {
    fn testimonies(&self) -> impl Iterator<Item = (&ActorId, &Testimony, bool)> {
        let replicas = self.open.values().filter(|link| link.grant.scope == Scope::Unlimited);
        replicas.map(|link| (&link.grant.actor, &link.testimony, link.opening.has_stated_all()))
    }

    fn is_linked(&self, actor: &ActorId) -> bool {
        self.of_actor.get(actor).is_some_and(|links| !links.is_empty())
    }

    fn clock_of(&self, actor: &ActorId, uptime: Duration) -> Option<Time> {
        let links = self.of_actor.get(actor).into_iter().flatten();
        links.filter_map(|id| self.open[id].testimony.clock).map(|stated| stated.wall_at(uptime)).max()
    }
}
