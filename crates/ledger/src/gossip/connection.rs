//! What is still to be sent on one gossip connection.

use std::collections::{BTreeMap, BTreeSet};

use caseledger_shared::{
    case::Participant,
    chain::{ActorId, CaseId, Position},
    identity::{Manifest, PublicKey, RepairLedger},
};
use foldhash::HashSet;

use crate::{store::Case, waker_slot::WakerSlot};

pub(super) struct Connection {
    pub actor: ActorId,
    pub master: PublicKey,
    pub repairs: RepairLedger,
    /// Singletons to send.
    pub manifests: Vec<Manifest>,
    tombstones_sent: HashSet<PublicKey>,
    /// Validations to send: one master's, or with no master all of the case's.
    pub validations: BTreeSet<(CaseId, Option<PublicKey>)>,
    /// The cases whose validations came too early, each with the index at which to ask for them again.
    pub missed: BTreeMap<CaseId, i32>,
    pub wants: BTreeSet<CaseId>,
    pub sender: WakerSlot,
}

impl Connection {
    pub fn with(peer: &Manifest) -> Self {
        Self {
            actor: peer.actor.clone(),
            master: peer.master_key,
            repairs: RepairLedger::default(),
            manifests: Vec::new(),
            tombstones_sent: HashSet::default(),
            validations: BTreeSet::new(),
            missed: BTreeMap::new(),
            wants: BTreeSet::new(),
            sender: WakerSlot::default(),
        }
    }

    /// The peer's seat, and the last entry that it may see. The seat must be that of the master which it has proved.
    pub fn view<'a>(&self, case: &'a Case) -> Option<(&'a Participant, Position)> {
        let is_its_own =
            |seat: &&Participant| seat.manifest.as_ref().is_some_and(|manifest| manifest.master_key == self.master);
        case.state.participant(&self.actor).filter(is_its_own).zip(case.cut_off(&self.actor))
    }

    /// Asking for a case's validations shows how far it has got, so only a peer that may see all of it is asked.
    pub fn may_be_asked(&self, case: &Case) -> bool {
        self.view(case).is_some_and(|(_, cut_off)| cut_off == case.tail)
    }

    pub fn send(&mut self, manifest: &Manifest) {
        if !manifest.is_revocation() || self.tombstones_sent.insert(manifest.master_key) {
            self.manifests.push(manifest.clone());
            self.sender.wake();
        }
    }

    pub fn queue(&mut self, case: CaseId, master: Option<PublicKey>) {
        self.validations.insert((case, master));
        self.sender.wake();
    }
}
