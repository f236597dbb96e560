//! What a manager holds back just after a start, until a case's nodes have reported.

use std::{sync::Arc, time::Duration};

use case_manager::core::{Manager, NewCase};
use caseledger_shared::{
    chain::{CaseId, Position},
    core::{Core, Purpose},
    refusal::{Reason, Result},
    serve::parse_submission,
    trust::Manifest,
};
use caseledger_tests::note;
use uuid::Uuid;

use crate::world::{World, identity, key};

const CASE: CaseId = CaseId(Uuid::from_u128(1));

impl World {
    /// A case of the first organisation's, which its replicas hold and the manager knows them to.
    fn with_case() -> Self {
        let mut world = Self::new(0);
        let new = NewCase { case: CASE, name: "started".into(), id: None, owner: None, owner_roles: Vec::new() };
        let (owner, now) = (world.organisations[0].actor().clone(), world.now);
        world.manager_core().create_case(&owner, new, now).unwrap();
        world.idle(10);
        world
    }

    fn manager_core(&mut self) -> &mut Manager {
        self.manager.core.as_mut().unwrap()
    }

    fn idle(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.run_until_quiet();
            self.pass_time(Duration::from_secs(1));
        }
        self.run_until_quiet();
    }

    fn tail(&mut self) -> Position {
        self.manager_core().base().store.case(CASE).unwrap().unwrap().tail
    }

    /// The index of a note that the owner sends straight to the manager.
    fn add_note(&mut self) -> Result<i32, Reason> {
        let (owner, now, tail) = (self.organisations[0].actor().clone(), self.now, self.tail());
        let mut act = parse_submission(&CASE.to_string(), Ok(note("after a start").to_string()), &owner, now.wall);
        act.draft.as_mut().unwrap().stamp(tail).unwrap();
        let result = self.manager_core().submit(&owner, None, vec![act], now).remove(0);
        result.map(|receipt| receipt.position.unwrap().index).map_err(|refusal| refusal.reason)
    }

    fn restart_manager(&mut self) {
        self.crash_manager();
        self.boot_manager();
    }
}

#[test]
fn a_manager_that_was_rolled_back_to_a_snapshot_learns_of_its_loss_before_it_writes() {
    let mut world = World::with_case();
    let snapshot = world.manager.disk.0.lock().clone();
    assert_eq!(world.add_note(), Ok(1));
    let lost = world.tail();
    world.oracle.canonical.insert(lost.hash);
    world.idle(61);
    world.crash_manager();
    (*world.manager.disk.0.lock(), world.manager.index) = (snapshot, Arc::default());
    world.boot_manager();
    assert_eq!((world.tail().index, world.add_note()), (0, Err(Reason::Recovering)));
    world.run_until_quiet();
    world.pass_time(Duration::from_secs(60));
    assert_eq!((world.tail(), world.add_note()), (lost, Err(Reason::Recovering)));
}

#[test]
fn absent_nodes_hold_up_only_a_quiet_case_and_only_for_five_seconds() {
    let mut world = World::with_case();
    world.restart_manager();
    assert_eq!(world.add_note(), Ok(1));
    world.idle(61);
    world.restart_manager();
    world.pass_time(Duration::from_secs(4));
    assert_eq!(world.add_note(), Err(Reason::Recovering));
    world.pass_time(Duration::from_secs(1));
    assert_eq!(world.add_note(), Ok(2));
}

#[test]
fn a_published_rotation_is_recorded_once_the_cases_nodes_have_reported() {
    let mut world = World::with_case();
    world.restart_manager();
    let publish = |world: &mut World| {
        let now = world.now;
        world.manager_core().accept_published(identity(0, 2).manifest(), now).unwrap();
        world.tail().index
    };
    assert_eq!(publish(&mut world), 0);
    world
        .sites
        .iter_mut()
        .filter(|site| site.organisation == 0)
        .for_each(|site| site.machine.identity = identity(0, 2));
    world.idle(1);
    assert_eq!([publish(&mut world), publish(&mut world)], [1, 1]);
}

#[test]
fn a_revocation_waits_for_reports_too_and_outlasts_another_start() {
    let mut world = World::with_case();
    world.idle(61);
    world.restart_manager();
    let (owner, now) = (world.organisations[0].actor().clone(), world.now);
    world.manager_core().accept_published(&Manifest::revocation(owner.clone(), &key(0, 0)).unwrap(), now).unwrap();
    assert!(world.manager_core().key_of(&owner, Purpose::Ledger).is_err());
    world.manager.commit();
    world.restart_manager();
    world.pass_time(Duration::from_secs(4));
    assert_eq!(world.tail().index, 0);
    world.pass_time(Duration::from_secs(1));
    assert_eq!(world.tail().index, 1);
}
