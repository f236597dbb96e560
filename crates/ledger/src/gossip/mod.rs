//! Gossip: passing validations and manifests between nodes.
//!
//! [`Connections`] keeps, for each connection, what is still to be sent on it. This file is the sending side, and
//! `inbound` the receiving side. A peer is sent only the validations that its cut-off allows, and only the manifests of
//! actors that it may know of. Nothing here is stored: a new connection starts with a walk through the peer's cases.
//!
//! It leaves out counting a validation, which [`crate::Ledger`] does, and the sockets.

mod inbound;

use std::{
    collections::{BTreeMap, BTreeSet},
    task::{Poll, Waker},
    time::Duration,
};

use caseledger_shared::{
    case::Participant,
    chain::{ActorId, CaseId, Position},
    identity::{Manifest, PublicKey, RepairLedger, Validation},
    messages::Gossip,
    refusal,
    refusal::{Refusal, Result},
};
use foldhash::{HashMap, HashSet};

use crate::{
    keys::Keys,
    rate_limiter::RateLimiter,
    store::{Case, CaseStore},
    validations::{Validations, may_see},
    waker_slot::WakerSlot,
};

pub use inbound::{Prefiltered, Verified};

/// A poll ends with the case that takes it past this.
const POLL_MESSAGES: usize = 256;
/// Enough to repair every master of a large case at once. Past it, an actor draws one repair a second, however often
/// it overflows its ledger or reconnects.
const REPAIR_BURST: u32 = 512;
/// Bounds what a peer can make a node remember with validations of cases that never come.
const MISSED_CASES_MAX: usize = 200_000;
/// Of a peer's newest cases. It keeps the search for a shared one short.
const SHARED_CASES_SEARCHED: usize = 256;

/// Names one connection. It is never used again.
pub type LinkId = u64;

struct Connection {
    actor: ActorId,
    master: PublicKey,
    repairs: RepairLedger,
    /// Singletons to send.
    manifests: Vec<Manifest>,
    tombstones_sent: HashSet<PublicKey>,
    /// Validations to send: one master's, or with no master all of the case's.
    validations: BTreeSet<(CaseId, Option<PublicKey>)>,
    /// How far the walk through the peer's cases has got, after a connect.
    walk: Option<String>,
    /// The cases whose validations came too early, each with the index at which to ask for them again.
    missed: HashMap<CaseId, i32>,
    wants: BTreeSet<CaseId>,
    sender: WakerSlot,
}

impl Connection {
    /// The peer's seat, and the last entry that it may see. The seat must be that of the master which it has proved.
    fn view<'a>(&self, case: &'a Case) -> Option<(&'a Participant, Position)> {
        let is_its_own =
            |seat: &&Participant| seat.manifest.as_ref().is_some_and(|manifest| manifest.master_key == self.master);
        case.state.participant(&self.actor).filter(is_its_own).zip(case.cut_off(&self.actor))
    }

    fn send(&mut self, manifest: &Manifest) {
        if !manifest.is_revocation() || self.tombstones_sent.insert(manifest.master_key) {
            self.manifests.push(manifest.clone());
            self.sender.wake();
        }
    }

    fn queue(&mut self, case: CaseId, master: Option<PublicKey>) {
        self.validations.insert((case, master));
        self.sender.wake();
    }
}

#[derive(Default)]
pub struct Connections {
    open: BTreeMap<LinkId, Connection>,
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

impl Connections {
    /// `peer` is the manifest whose key the other end has proved.
    pub fn open(&mut self, keys: &Keys, id: LinkId, peer: &Manifest) {
        let mut connection = Connection {
            actor: peer.actor.clone(),
            master: peer.master_key,
            repairs: RepairLedger::default(),
            manifests: Vec::new(),
            tombstones_sent: HashSet::default(),
            validations: BTreeSet::new(),
            walk: Some(String::new()),
            missed: HashMap::default(),
            wants: BTreeSet::new(),
            sender: WakerSlot::default(),
        };
        // There is no dump of the keyring: whom this node knows is confidential, and a dump only grows.
        connection.send(keys.identity().manifest());
        if let Some(tombstone) = keys.correction_of(keys.identity().manifest()).filter(Manifest::is_revocation) {
            connection.send(&tombstone);
        }
        if keys.manager().master_key == peer.master_key {
            keys.announced().iter().for_each(|revocation| connection.send(revocation));
        }
        self.open.insert(id, connection);
    }

    pub fn peer_of(&self, id: LinkId) -> Result<ActorId> {
        self.open.get(&id).map(|connection| connection.actor.clone()).ok_or_else(closed)
    }

    pub fn close(&mut self, id: LinkId) {
        self.open.remove(&id);
    }

    /// Has every connection polled again.
    pub fn wake_all(&mut self) {
        self.open.values_mut().for_each(|connection| connection.sender.wake());
    }

    /// What to send next. All but manifests wait while the node is not serving. An error ends the connection.
    pub(crate) fn poll(
        &mut self,
        store: &mut CaseStore,
        keys: &Keys,
        id: LinkId,
        is_serving: bool,
        waker: &Waker,
    ) -> Poll<Result<Vec<Gossip>>> {
        let peer = self.open.get(&id).ok_or_else(closed)?;
        let actor = peer.actor.clone();
        keys.keyring().of_master(&peer.master).map(Manifest::live_key).transpose()?;
        if is_serving {
            self.walk(store, keys, id, &actor)?;
        }
        let (mut messages, room) = (Vec::new(), if is_serving { POLL_MESSAGES } else { 0 });
        while messages.len() < room
            && let Some((case, master)) = self.connection(id)?.validations.pop_first()
        {
            let validation =
                master.map(|master| Validations::new(store, keys).validation(case, &master)).transpose()?.flatten();
            let Some(held) = store.case(case)? else { continue };
            let Some((_, cut_off)) = self.open[&id].view(held) else { continue };
            let validations = match master {
                None => Validations::new(store, keys).visible_to(case, &actor)?,
                Some(_) => match validation.filter(|validation| may_see(held, cut_off, validation)) {
                    Some(validation) => vec![Validations::new(store, keys).paired(validation)?],
                    None => Vec::new(),
                },
            };
            let paired = |(validation, manifest): (Validation, Option<Manifest>)| {
                Gossip::Validation(Box::new(((*validation).clone(), manifest.as_deref().cloned())))
            };
            messages.extend(validations.into_iter().map(paired));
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
        self.open.get_mut(&id).ok_or_else(closed)
    }

    /// Queues the latest validations of the next shared cases, and the tombstones that concern them.
    fn walk(&mut self, store: &mut CaseStore, keys: &Keys, id: LinkId, actor: &ActorId) -> Result<()> {
        let connection = self.open.get_mut(&id).ok_or_else(closed)?;
        let Some(after) = connection.walk.take_if(|_| connection.validations.is_empty()) else { return Ok(()) };
        for (token, id) in store.cases_of(actor, &after, POLL_MESSAGES)? {
            connection.walk = Some(token);
            let Some(case) = store.case(id)? else { continue };
            let Some((_, cut_off)) = connection.view(case) else { continue };
            connection.queue(id, None);
            let known = case.state.participants.iter().filter(|seat| seat.seated <= cut_off.index);
            let retained = known.filter_map(|seat| keys.keyring().of_master(&seat.manifest.as_ref()?.master_key));
            retained.filter(|manifest| manifest.is_revocation()).for_each(|tombstone| connection.send(tombstone));
        }
        Ok(())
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
        for (_, connection) in self.open.iter_mut().filter(|(id, _)| Some(**id) != source) {
            match connection.view(case) {
                Some((seat, _)) if seat.access_changed > signed_before => connection.queue(validation.case_id, None),
                Some((_, cut_off)) if may_see(case, cut_off, validation) => {
                    connection.queue(validation.case_id, Some(validation.master_key))
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Passes a new revocation on to those who share a case with its actor.
    pub(crate) fn relay_revocation(&mut self, store: &mut CaseStore, keys: &Keys, tombstone: &Manifest) -> Result<()> {
        for (_, id) in store.cases_of(&tombstone.actor, "", usize::MAX)? {
            let Some(case) = store.case(id)? else { continue };
            let seated = case.state.participant(&tombstone.actor).map_or(i32::MAX, |seat| seat.seated);
            let knowing = self
                .open
                .values_mut()
                .filter(|peer| peer.view(case).is_some_and(|(_, cut_off)| seated <= cut_off.index));
            knowing.for_each(|connection| connection.send(tombstone));
        }
        // Whoever this node talks to knows its master, even with no case in common.
        if tombstone.master_key == keys.identity().manifest().master_key {
            self.open.values_mut().for_each(|connection| connection.send(tombstone));
        }
        // A connection with the revoked master itself must find that it has ended.
        self.wake_all();
        Ok(())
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
    pub fn resend_validations(&mut self, case: CaseId) {
        self.open.values_mut().for_each(|connection| connection.queue(case, None));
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
        Ok(())
    }

    /// Has every connection asked for the case's validations once the chain here reaches `index`.
    pub(crate) fn miss_everywhere(&mut self, case: CaseId, index: i32) {
        self.open.values_mut().for_each(|connection| _ = connection.missed.insert(case, index));
    }

    /// Asks for the validations that came before the entries which the case now has.
    pub(crate) fn note_moved(&mut self, store: &mut CaseStore, id: CaseId) -> Result<()> {
        for connection in self.open.values_mut() {
            let Some(index) = connection.missed.get(&id) else { continue };
            // Asking shows that the case has reached the index, so only a peer that may see all of it is asked.
            let sees_all = |case: &Case| connection.view(case).is_some_and(|(_, cut_off)| cut_off == case.tail);
            if store.case(id)?.is_some_and(|case| case.tail.index >= *index && sees_all(case)) {
                connection.missed.remove(&id);
                connection.wants.insert(id);
                connection.sender.wake();
            }
        }
        Ok(())
    }
}
