//! Feeding the replicas.
//!
//! Each `link` reads the log through its own cursors, so a stalled one delays nobody and loses nothing. Its `opening`
//! finds where they start. `statements` judges the positions that replicas state, and moves the cursors. `sending`
//! turns cursors into messages. `nodes` and `peers` remember which replicas there are, and how far each has got. Only
//! that is stored.
//!
//! It leaves out the acts that come over a link, which go to the sequencer, and what replicas give back in a recovery.

mod cursor;
mod deferred;
mod link;
mod links;
mod nodes;
mod opening;
mod peers;
mod sending;
mod statements;

use caseledger_ledger::{Ledger, RateLimiter};
use caseledger_shared::{
    case::not_found,
    chain::{ActorId, CaseId},
    refusal::Result,
};

use self::peers::Peers;

pub use links::Links;
pub use nodes::Nodes;
pub use peers::Peer;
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
    pub nodes: Nodes,
    pub peers: Peers,
    pub counters: Counters,
    log_limiter: RateLimiter,
}

impl Replication {
    pub fn new() -> Self {
        Self {
            links: Links::default(),
            nodes: Nodes::default(),
            peers: Peers::default(),
            counters: Counters::default(),
            log_limiter: RateLimiter::for_logs(),
        }
    }

    /// Sends the case's nodes what they were not sent while it was withheld.
    pub fn resume(&mut self, ledger: &mut Ledger, case: CaseId) -> Result<()> {
        if let Some(case) = ledger.store.case(case)? {
            self.links.case_changed(case);
            ledger.gossip.resend_validations(case);
        }
        Ok(())
    }

    /// The peers that `caller` may know of, each with its lag and whether it has a link. The others' positions would
    /// show one that is no longer active how far the case has gone without it.
    pub fn list_peers(&self, ledger: &mut Ledger, id: CaseId, caller: &ActorId) -> Result<Vec<(Peer, i32, bool)>> {
        ledger.view(id, caller)?;
        let mut peers = Vec::new();
        for peer in self.peers.of_case(&ledger.store, id)? {
            let is_known =
                |node| Ok(self.links.has_node(&peer.actor, node) || Nodes::contains(&ledger.store, &peer.actor, node)?);
            if peer.node.map_or(Result::<_>::Ok(true), is_known)? {
                peers.push(peer);
            }
        }
        let case = ledger.store.case(id)?.ok_or_else(|| not_found(id))?;
        let is_active = case.state.participant(caller).is_some_and(|caller| caller.is_active());
        let described = peers.into_iter().filter(|peer| is_active || peer.actor == *caller).map(|peer| {
            let lag =
                case.cut_off(&peer.actor).map_or(0, |cut_off| cut_off.index.saturating_sub(peer.acknowledged.index));
            let is_connected = peer.node.is_some_and(|node| self.links.has_node(&peer.actor, node));
            (peer, lag.max(0), is_connected)
        });
        Ok(described.collect())
    }
}
