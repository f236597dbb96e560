//! A node's gossip connections, and what it sends on them: validations to those who may see them, and manifests.

use std::{
    collections::{BTreeMap, BTreeSet},
    task::{Poll, Waker},
    time::Duration,
};

use foldhash::{HashMap, HashSet};

use super::{Allowance, Base, LinkId, Outlet, Service, votes::may_see};
use crate::{
    case::Participant,
    chain::{ActorId, CaseId, Position},
    protocol::Gossip,
    refusal,
    refusal::{Refusal, Result},
    store::Case,
    trust::{Manifest, PublicKey, RepairLedger, Validation},
};

/// A poll ends with the case that takes it past this.
const POLL_MESSAGES: usize = 256;
/// Enough to repair every master of a large case at once. Past it, an actor draws one repair a second, however often
/// it overflows its ledger or reconnects.
const REPAIR_BURST: u32 = 512;
/// Bounds what a peer can make a node remember with validations of cases that never come.
const MISSED_CASES_MAX: usize = 200_000;
/// Of a peer's newest cases. It keeps the search for a shared one short.
const SHARED_CASES_SEARCHED: usize = 256;

pub(super) struct Connection {
    actor: ActorId,
    master: PublicKey,
    repairs: RepairLedger,
    /// Singletons to send.
    manifests: Vec<Manifest>,
    tombstones_sent: HashSet<PublicKey>,
    /// Validations to send: one master's, or with no master all of the case's.
    votes: BTreeSet<(CaseId, Option<PublicKey>)>,
    /// How far the walk through the peer's cases has got, after a connect.
    walk: Option<String>,
    /// The cases whose validations came too early, each with the index at which to ask for them again.
    missed: HashMap<CaseId, i32>,
    wants: BTreeSet<CaseId>,
    sender: Outlet,
}

impl Connection {
    /// The peer's seat, and the last entry that it may see. The seat must be that of the master which it has proved.
    fn view<'a>(&self, case: &'a Case) -> Option<(&'a Participant, Position)> {
        let is_its_own =
            |seat: &&Participant| seat.manifest.as_ref().is_some_and(|manifest| manifest.master_key == self.master);
        case.state.participant(&self.actor).filter(is_its_own).zip(case.horizon(&self.actor))
    }

    fn send(&mut self, manifest: &Manifest) {
        if !manifest.is_revocation() || self.tombstones_sent.insert(manifest.master_key) {
            self.manifests.push(manifest.clone());
            self.sender.wake();
        }
    }

    fn queue(&mut self, case: CaseId, master: Option<PublicKey>) {
        self.votes.insert((case, master));
        self.sender.wake();
    }
}

#[derive(Default)]
pub(super) struct Connections {
    open: BTreeMap<LinkId, Connection>,
    repair_allowances: HashMap<ActorId, Allowance>,
}

fn closed() -> Refusal {
    refusal!(Stopping, "the gossip connection is closed")
}

impl Base {
    /// `peer` is the manifest whose key the other end has proved.
    pub fn open_gossip(&mut self, id: LinkId, peer: &Manifest) {
        let (repairs, manifests, tombstones_sent, votes, missed, wants, sender) = Default::default();
        let (actor, master, walk) = (peer.actor.clone(), peer.master_key, Some(String::new()));
        let mut connection =
            Connection { actor, master, repairs, manifests, tombstones_sent, votes, walk, missed, wants, sender };
        // There is no dump of the wallet: whom this node knows is confidential, and a dump only grows.
        connection.send(self.identity.manifest());
        if let Some(tombstone) = self.correction_of(self.identity.manifest()).filter(Manifest::is_revocation) {
            connection.send(&tombstone);
        }
        if self.service == Service::Replica && self.manager.master_key == master {
            self.announced.iter().for_each(|revocation| connection.send(revocation));
        }
        self.gossip.open.insert(id, connection);
    }

    /// Whether `peer` may know that `actor` is in one of this node's cases. The manager's actors are no secret.
    fn may_know_of(&mut self, peer: &ActorId, actor: &ActorId) -> Result<bool> {
        if self.service == Service::Manager || [self.identity.actor(), &self.manager.actor].contains(&peer) {
            return Ok(true);
        }
        for (_, case) in self.store.cases_of(peer, "", SHARED_CASES_SEARCHED)? {
            let knows = |case: &Case| {
                case.horizon(peer)
                    .zip(case.state.participant(actor))
                    .is_some_and(|(horizon, seat)| seat.seated <= horizon.index)
            };
            if self.store.case(case)?.is_some_and(knows) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Taking or making a connection shows the peer that this node's actor shares a case with it.
    pub fn may_gossip_with(&mut self, peer: &ActorId) -> Result<bool> {
        self.may_know_of(peer, &self.actor().clone())
    }

    pub(super) fn peer_of(&self, id: LinkId) -> Result<ActorId> {
        self.gossip.open.get(&id).map(|connection| connection.actor.clone()).ok_or_else(closed)
    }

    pub fn close_gossip(&mut self, id: LinkId) {
        self.gossip.open.remove(&id);
    }

    /// Has every connection polled again.
    pub fn wake_gossip(&mut self) {
        self.gossip.open.values_mut().for_each(|connection| connection.sender.wake());
    }

    /// What to send next. All but manifests wait while the node is not serving. An error ends the connection.
    pub(super) fn poll_gossip(&mut self, id: LinkId, is_serving: bool, waker: &Waker) -> Poll<Result<Vec<Gossip>>> {
        let peer = self.gossip.open.get(&id).ok_or_else(closed)?;
        let actor = peer.actor.clone();
        self.wallet.of_master(&peer.master).map(Manifest::live_key).transpose()?;
        if is_serving {
            self.walk(id, &actor)?;
        }
        let (mut messages, room) = (Vec::new(), if is_serving { POLL_MESSAGES } else { 0 });
        while messages.len() < room
            && let Some((case, master)) = self.connection(id)?.votes.pop_first()
        {
            let vote = master.map(|master| self.vote(case, &master)).transpose()?.flatten();
            let Some(held) = self.store.case(case)? else { continue };
            let Some((_, horizon)) = self.gossip.open[&id].view(held) else { continue };
            let votes = match master {
                None => self.visible_votes(case, &actor)?,
                Some(_) => Vec::from_iter(
                    vote.filter(|vote| may_see(held, horizon, vote)).map(|vote| self.paired(vote)).transpose()?,
                ),
            };
            let paired = |(vote, manifest): (Validation, Option<Manifest>)| {
                Gossip::Validation(Box::new(((*vote).clone(), manifest.as_deref().cloned())))
            };
            messages.extend(votes.into_iter().map(paired));
        }
        let connection = self.connection(id)?;
        messages
            .splice(0..0, connection.manifests.drain(..).map(|manifest| Gossip::Manifests(vec![(*manifest).clone()])));
        messages.extend(std::iter::from_fn(|| connection.wants.pop_first()).take(room).map(Gossip::Want));
        if !messages.is_empty() {
            return Poll::Ready(Ok(messages));
        }
        match is_serving && connection.walk.is_some() {
            true => waker.wake_by_ref(),
            false => connection.sender.wait(waker),
        }
        Poll::Pending
    }

    fn connection(&mut self, id: LinkId) -> Result<&mut Connection> {
        self.gossip.open.get_mut(&id).ok_or_else(closed)
    }

    /// Queues the latest validations of the next shared cases, and the tombstones that concern them.
    fn walk(&mut self, id: LinkId, actor: &ActorId) -> Result<()> {
        let connection = self.gossip.open.get_mut(&id).ok_or_else(closed)?;
        let Some(after) = connection.walk.take_if(|_| connection.votes.is_empty()) else { return Ok(()) };
        for (token, id) in self.store.cases_of(actor, &after, POLL_MESSAGES)? {
            connection.walk = Some(token);
            let Some(case) = self.store.case(id)? else { continue };
            let Some((_, horizon)) = connection.view(case) else { continue };
            connection.queue(id, None);
            let known = case.state.participants.iter().filter(|seat| seat.seated <= horizon.index);
            let retained = known.filter_map(|seat| self.wallet.of_master(&seat.manifest.as_ref()?.master_key));
            retained.filter(|manifest| manifest.is_revocation()).for_each(|tombstone| connection.send(tombstone));
        }
        Ok(())
    }

    /// Passes a new validation on to everyone else who may see it. A peer whose access has changed after
    /// `signed_before` gets all of the case's, since it has just joined or just been cut off.
    pub(super) fn relay(&mut self, vote: &Validation, signed_before: i32, source: Option<LinkId>) -> Result<()> {
        let Some(case) = self.store.case(vote.case_id)? else { return Ok(()) };
        for (_, connection) in self.gossip.open.iter_mut().filter(|(id, _)| Some(**id) != source) {
            match connection.view(case) {
                Some((seat, _)) if seat.access_changed > signed_before => connection.queue(vote.case_id, None),
                Some((_, horizon)) if may_see(case, horizon, vote) => {
                    connection.queue(vote.case_id, Some(vote.master_key))
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Passes a new revocation on to those who share a case with its actor.
    pub(super) fn relay_revocation(&mut self, tombstone: &Manifest) -> Result<()> {
        for (_, id) in self.store.cases_of(&tombstone.actor, "", usize::MAX)? {
            let Some(case) = self.store.case(id)? else { continue };
            let seated = case.state.participant(&tombstone.actor).map_or(i32::MAX, |seat| seat.seated);
            let knowing = self
                .gossip
                .open
                .values_mut()
                .filter(|peer| peer.view(case).is_some_and(|(_, horizon)| seated <= horizon.index));
            knowing.for_each(|connection| connection.send(tombstone));
        }
        // Whoever this node talks to knows its master, even with no case in common.
        if tombstone.master_key == self.identity.manifest().master_key {
            self.gossip.open.values_mut().for_each(|connection| connection.send(tombstone));
        }
        // A connection with the revoked master itself must find that it has ended.
        self.wake_gossip();
        Ok(())
    }

    pub(super) fn announce_own_manifest(&mut self) {
        self.gossip.open.values_mut().for_each(|connection| connection.send(self.identity.manifest()));
    }

    /// The one way in which a manifest goes out as a repair.
    pub(super) fn send_repair(&mut self, id: LinkId, manifest: Manifest, now: Duration) -> Result<()> {
        let (peer, connection) = (self.peer_of(id)?, self.connection(id)?);
        // What a peer does not read must not pile up either.
        let is_due = connection.repairs.allows(&manifest) && connection.manifests.len() < REPAIR_BURST as usize;
        let allowance = Allowance::new(REPAIR_BURST, Duration::from_secs(1));
        // An answer shows that this node knows the actor, and so would an allowance that had been spent on it.
        if is_due
            && self.may_know_of(&peer, &manifest.actor)?
            && self.gossip.repair_allowances.entry(peer).or_insert(allowance).take(now)
        {
            let connection = self.connection(id)?;
            connection.repairs.record(&manifest);
            connection.manifests.push(manifest);
            connection.sender.wake();
        }
        Ok(())
    }

    /// Sends everyone who may see them all of the case's validations again.
    pub fn resend_votes(&mut self, case: CaseId) {
        self.gossip.open.values_mut().for_each(|connection| connection.queue(case, None));
    }

    pub(super) fn answer_want(&mut self, id: LinkId, case: CaseId) -> Result<()> {
        if self.store.case(case)?.is_some() {
            self.connection(id)?.queue(case, None);
        }
        Ok(())
    }

    /// Remembers to ask the connection for the case's validations once the chain here reaches `index`.
    pub(super) fn note_missed(&mut self, id: LinkId, case: CaseId, index: i32) -> Result<()> {
        let missed = &mut self.connection(id)?.missed;
        if missed.len() < MISSED_CASES_MAX {
            missed.entry(case).and_modify(|nearest| *nearest = index.min(*nearest)).or_insert(index);
        }
        Ok(())
    }

    /// Has every connection asked for the case's validations once the chain here reaches `index`.
    pub(super) fn miss_everywhere(&mut self, case: CaseId, index: i32) {
        self.gossip.open.values_mut().for_each(|connection| _ = connection.missed.insert(case, index));
    }

    pub(super) fn note_moved(&mut self, id: CaseId) -> Result<()> {
        self.examine_rival(id)?;
        for connection in self.gossip.open.values_mut() {
            let Some(index) = connection.missed.get(&id) else { continue };
            // Asking shows that the case has reached the index, so only a peer that may see all of it is asked.
            let sees_all = |case: &Case| connection.view(case).is_some_and(|(_, horizon)| horizon == case.tail);
            if self.store.case(id)?.is_some_and(|case| case.tail.index >= *index && sees_all(case)) {
                connection.missed.remove(&id);
                connection.wants.insert(id);
                connection.sender.wake();
            }
        }
        Ok(())
    }
}
