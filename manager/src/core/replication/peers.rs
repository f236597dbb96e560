//! Each peer's acknowledged position: per node, and per actor for callers with no node.

use std::{
    collections::{BTreeMap, VecDeque, hash_map::Entry},
    time::Duration,
};

use caseledger_ledger::{
    CaseStore,
    schema::{Key, Kind, Prefix},
};
use caseledger_shared::{
    chain::{ActorId, CaseId, NodeId, Now, Position, Time},
    refusal::Result,
};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// A busy peer moves with every act, so it is saved up to this long after it first moved. All are saved on the whole
/// second, so that many quiet ones share a sync.
const SAVE_DELAY_SECONDS: u64 = 5;
/// Keeps one tick short.
const SAVES_PER_TICK: usize = 2048;

type PeerId = (CaseId, ActorId, Option<NodeId>);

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
pub struct Peers {
    unsaved: HashMap<PeerId, Unsaved>,
    due: VecDeque<(Duration, PeerId)>,
}

impl Peers {
    pub fn record(&mut self, key: PeerId, position: Position, may_fall: bool, now: Now) {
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

    fn merge(store: &CaseStore, (case, actor, node): &PeerId, unsaved: &Unsaved) -> Result<Peer> {
        let mut peer =
            Peer { actor: actor.clone(), node: *node, acknowledged: unsaved.position, last_contact: unsaved.contact };
        if !unsaved.may_fall
            && let Some(saved) = store.get::<Peer>(Key::Peer(*case, actor, *node))?
        {
            peer.acknowledged = peer.acknowledged.max(saved.acknowledged);
        }
        Ok(peer)
    }

    pub fn save_due(&mut self, store: &mut CaseStore, now: Duration) -> Result<()> {
        for _ in 0..if now == Duration::MAX { usize::MAX } else { SAVES_PER_TICK } {
            let Some((_, key)) = self.due.pop_front_if(|(due, _)| *due <= now) else { break };
            if let Some(unsaved) = self.unsaved.remove(&key) {
                let peer = Self::merge(store, &key, &unsaved)?;
                store.put(Key::Peer(key.0, &peer.actor, peer.node), &peer);
            }
        }
        Ok(())
    }

    pub fn of_case(&self, store: &CaseStore, case: CaseId) -> Result<impl Iterator<Item = Peer> + use<>> {
        let mut peers: BTreeMap<String, Peer> =
            store.scan_all(&Prefix::of_case(Kind::Peer, case))?.into_iter().collect();
        for (key, unsaved) in self.unsaved.iter().filter(|((other, ..), _)| *other == case) {
            let peer = Self::merge(store, key, unsaved)?;
            peers.insert(peer.token(), peer);
        }
        Ok(peers.into_values())
    }
}

/// Every node that has ever stated a position, with when it last did.
pub fn node_contacts(store: &CaseStore) -> Result<BTreeMap<(ActorId, NodeId), Time>> {
    let (mut nodes, mut after) = (BTreeMap::new(), String::new());
    loop {
        let page = store.scan::<Peer>(&Prefix::all(Kind::Peer), &after, 4096)?;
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
