//! Feeding the replicas.
//!
//! Each link reads the log through its own cursors, so a stalled one delays nobody and loses nothing. `statements`
//! judges the positions that replicas state, and moves the cursors. `sending` turns cursors into messages. `peers`
//! remembers how far each has got. Only that is stored: the rest is rebuilt from the Reads that a link opens with.
//!
//! It leaves out the acts that come over a link, which go to the sequencer, and what replicas give back in a recovery.

mod cursor;
mod deferred;
mod links;
mod peers;
mod sending;
mod statements;

use std::collections::BTreeMap;

use caseledger_ledger::{CaseView, Ledger, LinkId, RateLimiter, ReadPlan};
use caseledger_shared::{
    case::not_found,
    chain::{ActorId, CaseId, NodeId, Now},
    messages::ToReplica,
    refusal::Result,
    timing::RESEND_SEED,
};

use self::peers::Peers;

pub use links::Links;
pub use peers::{Peer, node_contacts};
pub use sending::Outgoing;

/// Since the start. On healthy links they all stay at zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub rejects: u64,
    pub replays: u64,
    pub reseeds: u64,
    pub faults: u64,
}

pub struct Replication {
    pub links: Links,
    pub peers: Peers,
    pub counters: Counters,
    log_limiter: RateLimiter,
}

impl Replication {
    pub fn new() -> Self {
        Self {
            links: Links::default(),
            peers: Peers::default(),
            counters: Counters::default(),
            log_limiter: RateLimiter::for_logs(),
        }
    }

    /// Sends the case's nodes what they were not sent while it was withheld.
    pub fn resume(&mut self, ledger: &mut Ledger, case: CaseId) {
        self.links.resume_case(case);
        self.links.case_moved(case);
        ledger.gossip.resend_validations(case);
    }

    /// The seed, if it is the next thing that the link needs.
    fn take_seed(
        &mut self,
        view: &mut CaseView<'_>,
        (case, id): (CaseId, LinkId),
        now: Now,
    ) -> Result<Option<ToReplica<ReadPlan>>> {
        let (_, cursor) = self.links.cursor(case, id)?;
        if cursor.sent.is_some() {
            return Ok(None);
        }
        cursor.note_sent(-1, now.uptime);
        if !cursor.has_seed() {
            self.links.seeds_sent.insert((now.uptime + RESEND_SEED.first, RESEND_SEED.first, case, id));
        }
        Ok(Some(ToReplica::Seed(view.seed()?)))
    }

    /// How many entries, of all its cases, each linked node may see and has not acknowledged.
    pub fn lags(&self, ledger: &mut Ledger) -> Result<Vec<(ActorId, NodeId, u64)>> {
        let mut lags: BTreeMap<_, _> =
            self.links.open.iter().map(|(id, link)| (*id, (link.grant.actor.clone(), link.node, 0))).collect();
        let behind =
            self.links.cursors.iter().filter(|(_, cursor)| {
                cursor.is_queued || cursor.is_parked || cursor.sent > Some(cursor.acknowledged())
            });
        for ((case, id), cursor) in behind {
            let Some((actor, _, lag)) = lags.get_mut(id) else { continue };
            let cut_off = ledger.store.case(*case)?.and_then(|case| case.cut_off(actor));
            *lag += cut_off.map_or(0, |cut_off| {
                u64::try_from(i64::from(cut_off.index) - i64::from(cursor.acknowledged())).unwrap_or(0)
            });
        }
        Ok(lags.into_values().collect())
    }

    /// The peers that `caller` may know of, each with its lag and whether it has a link. The others' positions would
    /// show one that is no longer active how far the case has gone without it.
    pub fn list_peers(&self, ledger: &mut Ledger, id: CaseId, caller: &ActorId) -> Result<Vec<(Peer, i32, bool)>> {
        let peers = self.peers.of_case(&ledger.store, id)?;
        ledger.view(id, caller)?;
        let case = ledger.store.case(id)?.ok_or_else(|| not_found(id))?;
        let is_active = case.state.participant(caller).is_some_and(|caller| caller.is_active());
        let described = peers.filter(|peer| is_active || peer.actor == *caller).map(|peer| {
            let lag =
                case.cut_off(&peer.actor).map_or(0, |cut_off| cut_off.index.saturating_sub(peer.acknowledged.index));
            let is_connected = peer.node.is_some_and(|node| self.links.of_node(&peer.actor, node).next().is_some());
            (peer, lag.max(0), is_connected)
        });
        Ok(described.collect())
    }
}
