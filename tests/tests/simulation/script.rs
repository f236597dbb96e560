//! A world with one case, for the tests that tell a story rather than draw one from a seed.

use std::time::Duration;

use case_manager::core::NewCase;
use caseledger_ledger::Core;
use caseledger_shared::{
    chain::{CaseId, Position},
    refusal::{Reason, Result},
};
use caseledger_tests::{Platters, on};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::world::World;

pub const CASE: CaseId = CaseId(Uuid::from_u128(1));
/// Each is both an organisation and the site of its replica.
pub const OWNER: usize = 0;
pub const GUEST: usize = 1;
pub const BYSTANDER: usize = 2;

impl World {
    /// A case of the owner's. Only these sites have ever linked.
    pub fn with_replicas(sites: &[usize]) -> Self {
        let mut world = Self::unlinked(0);
        world.keep_only(sites);
        let new = NewCase { case: CASE, name: "scripted".into(), id: None, owner: None, owner_roles: Vec::new() };
        let owner = world.organisations[OWNER].actor().clone();
        let (manager, now) = world.manager();
        manager.create_case(&owner, new, now).unwrap();
        world.cases.push(CASE);
        world.idle(1);
        world
    }

    /// The owner and a guest that has joined, each with a replica.
    pub fn with_guest() -> Self {
        let mut world = Self::with_replicas(&[OWNER, GUEST]);
        let guest = world.organisations[GUEST].actor();
        world.write(OWNER, json!({"id": "invite", "type": "Invite", "object": guest, "roles": ["vendor"]})).unwrap();
        world.write(GUEST, on("Accept", "invite")).unwrap();
        world.idle(2);
        world
    }

    /// Takes every other site down.
    pub fn keep_only(&mut self, sites: &[usize]) {
        for place in 0..self.sites.len() {
            self.sites[place].is_away = !sites.contains(&place);
            if self.sites[place].is_away {
                self.disconnect(place);
            }
        }
    }

    /// Sends an act straight to the manager, and returns the index of its entry.
    pub fn write(&mut self, organisation: usize, activity: Value) -> Result<i32, Reason> {
        let receipt = self.submit_directly(organisation, CASE, &activity.to_string(), true);
        self.manager.commit();
        receipt.map(|receipt| receipt.position.unwrap().index).map_err(|refusal| refusal.reason)
    }

    /// Has the owner put an embargo in force that ends after so long.
    pub fn embargo(&mut self, id: &str, length: Duration) {
        let embargo = json!({"type": "EmbargoEvent", "id": id, "endTime": (self.now.wall + length).to_string()});
        self.write(OWNER, json!({"type": "Invite", "object": embargo})).unwrap();
        self.write(OWNER, on("Add", id)).unwrap();
    }

    pub fn has_embargo(&mut self) -> bool {
        self.manager().0.ledger_mut().store.case(CASE).unwrap().unwrap().state.embargo().is_some()
    }

    pub fn tail(&mut self) -> Position {
        self.manager().0.ledger_mut().store.case(CASE).unwrap().unwrap().tail
    }

    pub fn is_serving(&mut self) -> bool {
        self.manager().0.check_serving().is_ok()
    }

    pub fn restart_manager(&mut self) {
        self.manager.commit();
        self.crash_manager();
        self.boot_manager();
    }

    pub fn managers_disk(&mut self) -> Platters {
        self.manager.commit();
        self.manager.disk.0.lock().clone()
    }

    pub fn roll_back_to(&mut self, disk: Platters) {
        self.crash_manager();
        self.manager = self.manager.with_disk(disk);
        (self.oracle.has_had_loss, self.oracle.is_stale) = (true, true);
        self.boot_manager();
        self.accept_losses();
    }

    pub fn release_manager(&mut self) {
        let (manager, now) = self.manager();
        manager.release(true, now).unwrap();
        self.manager.commit();
    }
}
