//! Gossip: passing validations and manifests between nodes.
//!
//! [`Connections`] keeps each `connection`, with what is still to be sent on it. This file is the sending side, and
//! `inbound` the receiving side. A peer is sent only the validations that its cut-off allows, and only the manifests of
//! actors that it may know of. Nothing here is stored: a connection's `opening` finds what the peer lacks.
//!
//! It leaves out counting a validation, which [`crate::Ledger`] does, and the sockets.

mod connection;
mod inbound;
mod opening;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    task::{Poll, Waker},
    time::Duration,
};

use caseledger_shared::{
    chain::{ActorId, CaseId, Now},
    identity::{Manifest, PublicKey, Validation},
    messages::Gossip,
    refusal,
    refusal::{Refusal, Result},
};
use foldhash::HashMap;

use self::{connection::Connection, opening::Opening};
use crate::{
    keys::Keys,
    rate_limiter::RateLimiter,
    store::{Case, CaseStore, CaseWalk, Slice},
    validations::{Validations, may_see},
};

pub use inbound::{Prefiltered, Verified};
pub use opening::End;

/// A poll ends with the case that takes it past this.
const POLL_MESSAGES: usize = 64;
/// Enough to repair every master of a large case at once. Past it, an actor draws one repair a second, however often
/// it overflows its ledger or reconnects.
const REPAIR_BURST: u32 = 512;
/// Bounds what a peer can make a node remember with validations of cases that never come.
const MISSED_CASES_MAX: usize = 200_000;
/// Of a peer's newest cases. It keeps the search for a shared one short.
const SHARED_CASES_SEARCHED: usize = 256;

/// Names one connection. It is never used again.
pub type LinkId = u64;

#[derive(Default)]
pub struct Connections {
    open: BTreeMap<LinkId, Connection>,
    of_actor: HashMap<ActorId, Vec<LinkId>>,
    openings: BTreeMap<LinkId, Opening>,
    /// The connections that have missed validations.
    missing: BTreeSet<LinkId>,
    /// The revocations that are being passed on, each with how far that has got through its actor's cases.
    revocations: VecDeque<(Manifest, CaseWalk)>,
    repair_limiters: HashMap<ActorId, RateLimiter>,
}

fn closed() -> Refusal {
    refusal!(Stopping, "the gossip connection is closed")
}

/// Whether `peer` may know that `actor` is in one of this node's cases.
pub(crate) fn may_know_of(store: &mut CaseStore, keys: &Keys, peer: &ActorId, actor: &ActorId) -> Result<bool> {
    if keys.disclosure().names_any_actor || [keys.identity().actor(), &keys.manager().actor].contains(&peer) {
        return Ok(true);
    }
    for (_, case) in store.cases_of(peer, "", SHARED_CASES_SEARCHED)? {
        let knows = |case: &Case| {
            case.cut_off(peer)
                .zip(case.state.participant(actor))
                .is_some_and(|(cut_off, seat)| seat.seated <= cut_off.index)
        };
        if store.case(case)?.is_some_and(knows) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// One master's validation of the case, or with no master all of them, as far as the peer may see them.
fn validations_for(
    peer: &Connection,
    store: &mut CaseStore,
    keys: &Keys,
    id: CaseId,
    master: Option<PublicKey>,
) -> Result<Vec<Gossip>> {
    let validation = master.map(|master| Validations::new(store, keys).validation(id, &master)).transpose()?.flatten();
    let Some(case) = store.case(id)? else { return Ok(Vec::new()) };
    let Some((_, cut_off)) = peer.view(case) else { return Ok(Vec::new()) };
    let validations = match validation.filter(|validation| may_see(case, cut_off, validation)) {
        Some(validation) => vec![Validations::new(store, keys).paired(validation)?],
        None if master.is_none() => Validations::new(store, keys).visible_to(id, &peer.actor)?,
        None => Vec::new(),
    };
    let paired = |(validation, manifest): (Validation, Option<Manifest>)| {
        Gossip::Validation(Box::new(((*validation).clone(), manifest.as_deref().cloned())))
    };
    Ok(validations.into_iter().map(paired).collect())
}

impl Connections {
    /// `peer` is the manifest whose key the other end has proved.
    pub fn open(&mut self, keys: &Keys, id: LinkId, peer: &Manifest, end: Option<End>) {
        let mut connection = Connection::with(peer);
        // There is no dump of the keyring: whom this node knows is confidential, and a dump only grows.
        connection.send(keys.identity().manifest());
        if let Some(tombstone) = keys.correction_of(keys.identity().manifest()).filter(Manifest::is_revocation) {
            connection.send(&tombstone);
        }
        if keys.manager().master_key == peer.master_key {
            keys.announced().iter().for_each(|revocation| connection.send(revocation));
        }
        self.of_actor.entry(peer.actor.clone()).or_default().push(id);
        self.openings.insert(id, Opening::new(&connection, end));
        self.open.insert(id, connection);
    }

    pub fn peer_of(&self, id: LinkId) -> Result<ActorId> {
        self.open.get(&id).map(|connection| connection.actor.clone()).ok_or_else(closed)
    }

    pub fn close(&mut self, id: LinkId) {
        if let Some(connection) = self.open.remove(&id) {
            self.of_actor.entry(connection.actor).or_default().retain(|other| *other != id);
            self.openings.remove(&id);
            self.missing.remove(&id);
        }
    }

    /// Visits each connection whose peer has a seat in the case, and may visit others. It goes through the connections
    /// or the participants, whichever are fewer.
    fn visit(&mut self, case: &Case, mut visit: impl FnMut(LinkId, &mut Connection)) {
        if self.open.len() <= case.state.participants.len() {
            return self.open.iter_mut().for_each(|(id, connection)| visit(*id, connection));
        }
        for id in case.state.participants.iter().filter_map(|seat| self.of_actor.get(&seat.actor)).flatten() {
            self.open.get_mut(id).into_iter().for_each(|connection| visit(*id, connection));
        }
    }

    /// Has every connection polled again.
    pub fn wake_all(&mut self) {
        self.open.values_mut().for_each(|connection| connection.sender.wake());
    }

    /// What to send next. Validations wait while the node is not serving. An error ends the connection.
    pub(crate) fn poll(
        &mut self,
        store: &mut CaseStore,
        keys: &Keys,
        id: LinkId,
        is_serving: bool,
        now: Now,
        waker: &Waker,
    ) -> Poll<Result<Vec<Gossip>>> {
        let connection = self.open.get_mut(&id).ok_or_else(closed)?;
        keys.keyring().of_master(&connection.master).map(Manifest::live_key).transpose()?;
        let (mut messages, room) = (Vec::new(), if is_serving { POLL_MESSAGES } else { 0 });
        if let Some(opening) = self.openings.get_mut(&id) {
            messages.extend(opening.step(store, keys, connection, now)?);
            if opening.is_over() {
                self.openings.remove(&id);
            }
        }
        let slice = store.begin_slice();
        while messages.len() < room
            && slice.has_room(store)
            && let Some((case, master)) = connection.validations.pop_first()
        {
            messages.extend(validations_for(connection, store, keys, case, master)?);
        }
        messages
            .splice(0..0, connection.manifests.drain(..).map(|manifest| Gossip::Manifests(vec![(*manifest).clone()])));
        messages.extend(std::iter::from_fn(|| connection.wants.pop_first()).take(room).map(Gossip::Want));
        if !messages.is_empty() {
            return Poll::Ready(Ok(messages));
        }
        let is_opening = self.openings.get(&id).is_some_and(|opening| opening.has_work(is_serving));
        if is_opening || is_serving && !connection.validations.is_empty() {
            waker.wake_by_ref();
        } else {
            connection.sender.wait(waker);
        }
        Poll::Pending
    }

    fn connection(&mut self, id: LinkId) -> Result<&mut Connection> {
        self.open.get_mut(&id).ok_or_else(closed)
    }

    /// Passes a new validation on to everyone else who may see it. A peer whose access has changed after
    /// `signed_before` gets all of the case's, since it has just joined or just been cut off.
    pub(crate) fn relay(
        &mut self,
        store: &mut CaseStore,
        validation: &Validation,
        signed_before: i32,
        source: Option<LinkId>,
    ) -> Result<()> {
        let Some(case) = store.case(validation.case_id)? else { return Ok(()) };
        let mut visited = 0;
        self.visit(case, |id, connection| {
            visited += 1;
            match connection.view(case).filter(|_| Some(id) != source) {
                Some((seat, _)) if seat.access_changed > signed_before => connection.queue(validation.case_id, None),
                Some((_, cut_off)) if may_see(case, cut_off, validation) => {
                    connection.queue(validation.case_id, Some(validation.master_key))
                }
                _ => {}
            }
        });
        store.count_work(visited);
        Ok(())
    }

    /// Has a new revocation passed on to those who share a case with its actor.
    pub(crate) fn note_revocation(&mut self, keys: &Keys, tombstone: Manifest) {
        // Whoever this node talks to knows its master, even with no case in common.
        if tombstone.master_key == keys.identity().manifest().master_key {
            self.open.values_mut().for_each(|connection| connection.send(&tombstone));
        }
        // A connection with the revoked master itself must find that it has ended.
        self.wake_all();
        self.revocations.push_back((tombstone.clone(), CaseWalk::of(tombstone.actor.clone())));
    }

    pub(crate) fn relay_revocations(&mut self, store: &mut CaseStore, slice: Slice) -> Result<()> {
        // A connection that opens later finds the tombstones by itself.
        if self.open.is_empty() {
            self.revocations.clear();
        }
        while slice.has_room(store)
            && let Some((tombstone, walk)) = self.revocations.front_mut()
        {
            let Some(id) = walk.next(store)? else {
                self.revocations.pop_front();
                continue;
            };
            let Some((case, tombstone)) = store.case(id)?.zip(Some(tombstone.clone())) else { continue };
            let seated = case.state.participant(&tombstone.actor).map_or(i32::MAX, |seat| seat.seated);
            self.visit(case, |_, peer| {
                if peer.view(case).is_some_and(|(_, cut_off)| seated <= cut_off.index) {
                    peer.send(&tombstone);
                }
            });
        }
        Ok(())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.revocations.is_empty()
    }

    pub(crate) fn announce_own_manifest(&mut self, keys: &Keys) {
        self.open.values_mut().for_each(|connection| connection.send(keys.identity().manifest()));
    }

    /// The one way in which a manifest goes out as a repair.
    pub(crate) fn send_repair(
        &mut self,
        store: &mut CaseStore,
        keys: &Keys,
        id: LinkId,
        manifest: Manifest,
        now: Duration,
    ) -> Result<()> {
        let (peer, connection) = (self.peer_of(id)?, self.connection(id)?);
        // What a peer does not read must not pile up either.
        let is_due = connection.repairs.allows(&manifest) && connection.manifests.len() < REPAIR_BURST as usize;
        let limiter = RateLimiter::new(REPAIR_BURST, Duration::from_secs(1));
        // An answer shows that this node knows the actor, and so would an rate limit that had been spent on it.
        if is_due
            && may_know_of(store, keys, &peer, &manifest.actor)?
            && self.repair_limiters.entry(peer).or_insert(limiter).take(now)
        {
            let connection = self.connection(id)?;
            connection.repairs.record(&manifest);
            connection.manifests.push(manifest);
            connection.sender.wake();
        }
        Ok(())
    }

    /// Sends everyone who may see them all of the case's validations again.
    pub fn resend_validations(&mut self, case: &Case) {
        self.visit(case, |_, connection| connection.queue(case.state.seed.case, None));
    }

    pub(crate) fn answer_want(&mut self, store: &mut CaseStore, id: LinkId, case: CaseId) -> Result<()> {
        if store.case(case)?.is_some() {
            self.connection(id)?.queue(case, None);
        }
        Ok(())
    }

    /// Remembers to ask the connection for the case's validations once the chain here reaches `index`.
    pub(crate) fn note_missed(&mut self, id: LinkId, case: CaseId, index: i32) -> Result<()> {
        let missed = &mut self.connection(id)?.missed;
        if missed.len() < MISSED_CASES_MAX {
            missed.entry(case).and_modify(|nearest| *nearest = index.min(*nearest)).or_insert(index);
        }
        self.missing.insert(id);
        Ok(())
    }

    /// Has every connection asked for the case's validations once the chain here reaches `index`.
    pub(crate) fn miss_everywhere(&mut self, case: CaseId, index: i32) {
        self.open.values_mut().for_each(|connection| _ = connection.missed.insert(case, index));
        self.missing.extend(self.open.keys());
    }

    /// Asks for the validations that came before the entries which the case now has.
    pub(crate) fn note_moved(&mut self, store: &mut CaseStore, id: CaseId) -> Result<()> {
        if self.missing.is_empty() {
            return Ok(());
        }
        let (Some(case), mut sated) = (store.case(id)?, Vec::new()) else { return Ok(()) };
        self.visit(case, |link, connection| {
            if connection.missed.get(&id).is_some_and(|index| case.tail.index >= *index)
                && connection.may_be_asked(case)
            {
                connection.missed.remove(&id);
                connection.wants.insert(id);
                connection.sender.wake();
                sated.extend(connection.missed.is_empty().then_some(link));
            }
        });
        sated.iter().for_each(|link| _ = self.missing.remove(link));
        Ok(())
    }
}
