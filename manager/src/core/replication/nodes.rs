//! The replicas that the manager knows of. One is forgotten on the operator's word, or after a long time with no link.
//!
//! The positions that a forgotten node has acknowledged stay in the store, and are shown again if it comes back.

use std::{collections::BTreeMap, time::Duration};

use caseledger_ledger::{
    CaseStore,
    schema::{Key, Kind, Prefix},
};
use caseledger_shared::{
    chain::{ActorId, NodeId, Now, Time},
    refusal::{Result, quote},
    require,
    timing::NODE_MEMORY,
};
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{Links, peers::Peer};

/// The nodes are gone through this often, but only if entries have been written.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
const NODES_PER_TICK: usize = 64;
/// A linked node's contact is saved again once it is this old.
const CONTACT_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KnownNode {
    pub actor: ActorId,
    pub node: NodeId,
    pub last_contact: Time,
}

impl KnownNode {
    fn save(&self, store: &mut CaseStore) {
        store.put(Key::Node(&self.actor, self.node), self);
    }
}

#[derive(Default)]
pub struct Nodes {
    /// When the last sweep began, and how many entries had been appended then.
    last_sweep: Option<(Duration, u64)>,
    /// How far it has got, while it lasts.
    swept_to: Option<String>,
}

impl Nodes {
    pub fn all(store: &CaseStore) -> Result<Vec<KnownNode>> {
        Ok(store.scan_all(&Prefix::all(Kind::Node))?.into_iter().map(|(_, node)| node).collect())
    }

    pub fn contains(store: &CaseStore, actor: &ActorId, node: NodeId) -> Result<bool> {
        Ok(store.get::<IgnoredAny>(Key::Node(actor, node))?.is_some())
    }

    pub fn add(store: &mut CaseStore, actor: &ActorId, node: NodeId, time: Time) -> Result<()> {
        if store
            .get::<KnownNode>(Key::Node(actor, node))?
            .is_none_or(|known| time >= known.last_contact + CONTACT_LIFETIME)
        {
            KnownNode { actor: actor.clone(), node, last_contact: time }.save(store);
        }
        Ok(())
    }

    /// A log of release 0.1 names its nodes only in the positions that they have acknowledged.
    pub fn add_from_positions(store: &mut CaseStore) -> Result<()> {
        let (mut contacts, mut after) = (BTreeMap::new(), Some(String::new()));
        while let Some(from) = after {
            let page = store.scan::<Peer>(&Prefix::all(Kind::Peer), &from, 4096)?;
            after = page.last().map(|(name, _)| name.clone());
            for (_, Peer { actor, node, last_contact, .. }) in page {
                let latest = contacts.entry((actor, node)).or_insert(last_contact);
                *latest = last_contact.max(*latest);
            }
        }
        contacts
            .into_iter()
            .try_for_each(|((actor, node), time)| node.map_or(Ok(()), |node| Self::add(store, &actor, node, time)))
    }

    /// Forgets the actor's one node whose id starts with `start`, or with none all its nodes. Returns how many that
    /// were.
    pub fn forget(store: &mut CaseStore, links: &Links, actor: &ActorId, start: Option<&str>) -> Result<usize> {
        let mut nodes = store.scan_all::<KnownNode>(&Prefix::nodes_of(actor))?;
        if let Some(start) = start {
            nodes.retain(|(id, _)| id.starts_with(start));
            let (start, count) = (quote(start), nodes.len());
            require!(
                count == 1,
                UnknownObject,
                "{actor} has {count} replicas whose id starts with {start}; see `caseledger peers`"
            );
        }
        let linked = nodes.iter().find(|(_, known)| links.has_node(actor, known.node));
        require!(
            linked.is_none(),
            WrongState,
            "a replica of {actor} that would be forgotten is linked now; stop it first"
        );
        nodes.iter().for_each(|(_, known)| store.forget(Key::Node(actor, known.node)));
        Ok(nodes.len())
    }

    /// Forgets the next nodes that have long been silent. `now` has the time that the manager believes.
    pub fn sweep(&mut self, store: &mut CaseStore, links: &Links, now: Now) -> Result<()> {
        // After a start, the replicas get a whole interval to link.
        let (began, appended) = *self.last_sweep.get_or_insert((now.uptime, 0));
        if now.uptime >= began + SWEEP_INTERVAL && store.appended() != appended {
            (self.last_sweep, self.swept_to) = (Some((now.uptime, store.appended())), Some(String::new()));
        }
        let Some(after) = &self.swept_to else { return Ok(()) };
        let page = store.scan::<KnownNode>(&Prefix::all(Kind::Node), after, NODES_PER_TICK)?;
        self.swept_to = page.last().map(|(name, _)| name.clone());
        for (_, known) in page {
            match links.has_node(&known.actor, known.node) {
                true if now.wall >= known.last_contact + CONTACT_LIFETIME => {
                    KnownNode { last_contact: now.wall, ..known }.save(store)
                }
                false if now.wall >= known.last_contact + NODE_MEMORY => {
                    store.forget(Key::Node(&known.actor, known.node))
                }
                _ => {}
            }
        }
        Ok(())
    }
}
