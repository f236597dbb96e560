//! Each peer's acknowledged position: per node, and per actor for callers with no node.

use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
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
use serde::{Deserialize, Serialize};

/// A busy peer moves with every act, so it is saved up to this long after it first moved. All are saved on the whole
/// second, so that many quiet ones share a sync.
const SAVE_DELAY_SECONDS: u64 = 5;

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
    unsaved: BTreeMap<CaseId, BTreeMap<(ActorId, Option<NodeId>), Unsaved>>,
    due: VecDeque<(Duration, PeerId)>,
}

impl Peers {
    pub fn record(&mut self, (case, actor, node): PeerId, position: Position, may_fall: bool, now: Now) {
        match self.unsaved.entry(case).or_default().entry((actor, node)) {
            Entry::Occupied(mut held) => {
                let held = held.get_mut();
                if may_fall || position.index > held.position.index {
                    held.position = position;
                }
                (held.contact, held.may_fall) = (now.wall, held.may_fall || may_fall);
            }
            Entry::Vacant(place) => {
                let due = Duration::from_secs(now.uptime.as_secs() + SAVE_DELAY_SECONDS);
                self.due.push_back((due, (case, place.key().0.clone(), node)));
                place.insert(Unsaved { position, contact: now.wall, may_fall });
            }
        }
    }

    /// For a position that a node's summary has vouched for.
    pub fn record_if_new(&mut self, store: &CaseStore, key: PeerId, position: Position, now: Now) -> Result<()> {
        if store.get::<Peer>(Key::Peer(key.0, &key.1, key.2))?.is_none_or(|saved| saved.acknowledged != position) {
            self.record(key, position, true, now);
        }
        Ok(())
    }

    /// The peer as it stands, with whether its position is the one that was saved.
    fn merge(store: &CaseStore, (case, actor, node): PeerId, unsaved: &Unsaved) -> Result<(Peer, bool)> {
        let saved = store.get::<Peer>(Key::Peer(case, &actor, node))?.map(|saved| saved.acknowledged);
        let acknowledged =
            saved.filter(|_| !unsaved.may_fall).map_or(unsaved.position, |saved| saved.max(unsaved.position));
        Ok((Peer { actor, node, acknowledged, last_contact: unsaved.contact }, saved == Some(acknowledged)))
    }

    pub fn has_due(&self, now: Duration) -> bool {
        self.due.front().is_some_and(|(due, _)| *due <= now)
    }

    /// Saves the next peer that is due, and returns whether there was one.
    pub fn save_next(&mut self, store: &mut CaseStore, now: Duration) -> Result<bool> {
        let Some((_, (case, actor, node))) = self.due.pop_front_if(|(due, _)| *due <= now) else { return Ok(false) };
        let Entry::Occupied(mut of_case) = self.unsaved.entry(case) else { return Ok(true) };
        let unsaved = of_case.get_mut().remove(&(actor.clone(), node));
        if of_case.get().is_empty() {
            of_case.remove();
        }
        if let Some(unsaved) = unsaved {
            let (peer, is_unmoved) = Self::merge(store, (case, actor, node), &unsaved)?;
            let key = Key::Peer(case, &peer.actor, node);
            // The log does not grow for a peer that only repeats itself.
            if is_unmoved { store.cache(key, &peer) } else { store.put(key, &peer) }
        }
        Ok(true)
    }

    pub fn of_case(&self, store: &CaseStore, case: CaseId) -> Result<impl Iterator<Item = Peer> + use<>> {
        let mut peers: BTreeMap<String, Peer> =
            store.scan_all(&Prefix::of_case(Kind::Peer, case))?.into_iter().collect();
        for ((actor, node), unsaved) in self.unsaved.get(&case).into_iter().flatten() {
            let (peer, _) = Self::merge(store, (case, actor.clone(), *node), unsaved)?;
            peers.insert(peer.token(), peer);
        }
        Ok(peers.into_values())
    }
}
