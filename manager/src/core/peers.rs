//! Each peer's acknowledged position: per node, and per actor for callers with no node.

use std::{
    collections::{BTreeMap, VecDeque, hash_map::Entry},
    time::Duration,
};

use caseledger_shared::{
    chain::{ActorId, CaseId, NodeId, Now, Position, Time},
    refusal::Result,
    store::Store,
};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Manager;

/// A busy peer moves with every act, so it is saved up to this long after it first moved. All are saved on the whole
/// second, so that many quiet ones share a sync.
const SAVE_DELAY_SECONDS: u64 = 5;
/// Keeps one tick short.
const SAVES_PER_TICK: usize = 2048;

type Key = (CaseId, ActorId, Option<NodeId>);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub actor: ActorId,
    pub node: Option<NodeId>,
    pub acknowledged: Position,
    pub last_contact: Time,
}

impl Peer {
    /// Orders the peers of a case.
    pub fn token(&self) -> String {
        format!("{} {}", self.actor, self.node.map(|node| node.to_string()).unwrap_or_default())
    }
}

struct Unsaved {
    position: Position,
    contact: Time,
    /// It stands even if the saved one is further on.
    may_fall: bool,
}

#[derive(Default)]
pub(super) struct Peers {
    unsaved: HashMap<Key, Unsaved>,
    due: VecDeque<(Duration, Key)>,
}

fn prefix(case: CaseId) -> String {
    format!("peer/{case}/")
}

impl Peers {
    pub fn record(&mut self, key: Key, position: Position, may_fall: bool, now: Now) {
        match self.unsaved.entry(key) {
            Entry::Occupied(mut held) => {
                let held = held.get_mut();
                if may_fall || position.index > held.position.index {
                    held.position = position;
                }
                (held.contact, held.may_fall) = (now.wall, held.may_fall || may_fall);
            }
            Entry::Vacant(place) => {
                self.due
                    .push_back((Duration::from_secs(now.uptime.as_secs() + SAVE_DELAY_SECONDS), place.key().clone()));
                place.insert(Unsaved { position, contact: now.wall, may_fall });
            }
        }
    }

    fn merge(store: &Store, (case, actor, node): &Key, unsaved: &Unsaved) -> Result<(String, Peer)> {
        let mut peer =
            Peer { actor: actor.clone(), node: *node, acknowledged: unsaved.position, last_contact: unsaved.contact };
        let name = prefix(*case) + &peer.token();
        if !unsaved.may_fall
            && let Some(saved) = store.get::<Peer>(&name)?
        {
            peer.acknowledged = peer.acknowledged.max(saved.acknowledged);
        }
        Ok((name, peer))
    }

    pub fn save_due(&mut self, store: &mut Store, now: Duration) -> Result<()> {
        for _ in 0..if now == Duration::MAX { usize::MAX } else { SAVES_PER_TICK } {
            let Some((_, key)) = self.due.pop_front_if(|(due, _)| *due <= now) else { break };
            if let Some(unsaved) = self.unsaved.remove(&key) {
                let (name, peer) = Self::merge(store, &key, &unsaved)?;
                store.put(name, &peer);
            }
        }
        Ok(())
    }

    fn of_case(&self, store: &Store, case: CaseId) -> Result<impl Iterator<Item = Peer> + use<>> {
        let mut peers: BTreeMap<String, Peer> = store.scan_all(&prefix(case))?.into_iter().collect();
        for (key, unsaved) in self.unsaved.iter().filter(|((other, ..), _)| *other == case) {
            let (_, peer) = Self::merge(store, key, unsaved)?;
            peers.insert(peer.token(), peer);
        }
        Ok(peers.into_values())
    }
}

impl Manager {
    /// The peers that `caller` may know of, each with its lag and whether it has a link. The others' positions would
    /// show one that is no longer active how far the case has gone without it.
    pub fn list_peers(&mut self, id: CaseId, caller: &ActorId) -> Result<Vec<(Peer, i32, bool)>> {
        let peers = self.peers.of_case(&self.base.store, id)?;
        let (case, _) = self.base.store.visible(id, caller)?;
        let is_active = case.state.participant(caller).is_some_and(|caller| caller.is_active());
        let described = peers.filter(|peer| is_active || peer.actor == *caller).map(|peer| {
            let lag =
                case.horizon(&peer.actor).map_or(0, |horizon| horizon.index.saturating_sub(peer.acknowledged.index));
            let is_connected = peer.node.is_some_and(|node| self.links.of_node(&peer.actor, node).next().is_some());
            (peer, lag.max(0), is_connected)
        });
        Ok(described.collect())
    }

    /// Every node that has ever stated a position, with when it last did.
    pub(super) fn node_contacts(&self) -> Result<BTreeMap<(ActorId, NodeId), Time>> {
        let (mut nodes, mut after) = (BTreeMap::new(), String::new());
        loop {
            let page = self.base.store.scan::<Peer>("peer/", &after, 4096)?;
            let Some((last, _)) = page.last() else { return Ok(nodes) };
            after.clone_from(last);
            for (_, Peer { actor, node, last_contact, .. }) in page {
                if let Some(node) = node {
                    let latest = nodes.entry((actor, node)).or_insert(last_contact);
                    *latest = last_contact.max(*latest);
                }
            }
        }
    }
}
