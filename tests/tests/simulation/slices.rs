//! Jobs that touch many cases: each is done in slices, in work that grows no faster than the cases.

use std::time::Duration;

use case_manager::core::NewCase;
use caseledger_ledger::{Core, Reader, schema::Key};
use caseledger_shared::{
    chain::CaseId,
    identity::Manifest,
    timing::{NODE_MEMORY, TICK},
};
use caseledger_tests::{note, on, propose_until};
use serde_json::Value;
use uuid::Uuid;

use crate::{
    machine::TUNING,
    script::{BYSTANDER, CASE, GUEST, OWNER},
    world::{World, key},
};

impl World {
    /// Cases that the guest has reported to the owner. The oracle does not follow them.
    fn report_cases(&mut self, count: u128) -> Vec<CaseId> {
        let [owner, guest] = [OWNER, GUEST].map(|organisation| self.organisations[organisation].actor().clone());
        let (manager, now) = self.manager();
        let create = |number| {
            let case = CaseId(Uuid::from_u128(100 + number));
            let new =
                NewCase { case, name: "many".into(), id: None, owner: Some(owner.clone()), owner_roles: Vec::new() };
            manager.create_case(&guest, new, now).unwrap()
        };
        (0..count).map(create).collect()
    }

    fn write_in(&mut self, case: CaseId, activity: Value) -> i32 {
        self.submit_directly(OWNER, case, &activity.to_string(), true).unwrap().position.unwrap().index
    }

    /// Ticks the manager once, and has it do all its work. Returns the work of the largest step, and of all.
    fn work_of_tick(&mut self) -> (u64, u64) {
        (self.now.wall, self.now.uptime) = (self.now.wall + TICK, self.now.uptime + TICK);
        let (manager, now) = self.manager();
        let mut marks = vec![manager.ledger().store.work()];
        manager.tick(now).unwrap();
        loop {
            marks.push(manager.ledger().store.work());
            if !manager.work(now).unwrap() {
                break;
            }
        }
        marks.push(manager.ledger().store.work());
        (marks.array_windows().map(|[before, after]| after - before).max().unwrap(), marks[marks.len() - 1] - marks[0])
    }

    fn appended(&mut self) -> u64 {
        self.manager().0.ledger().store.appended()
    }
}

/// A step may finish the item that it has begun, and read a page of cases for it.
const STEP_WORK_MAX: u64 = TUNING.slice_work + 500;

#[test]
fn embargoes_that_are_overdue_cost_nothing_while_they_wait_and_then_end_in_slices() {
    let totals = [200, 800].map(|count| {
        let mut world = World::with_replicas(&[OWNER, BYSTANDER]);
        for (number, case) in world.report_cases(count).into_iter().enumerate() {
            let (id, end) = (format!("embargo-{number}"), world.now.wall + Duration::from_secs(60));
            world.write_in(case, propose_until(&id, end));
            world.write_in(case, on("Add", &id));
        }
        world.keep_only(&[BYSTANDER]);
        world.restart_manager();
        world.idle(70);
        assert_eq!(world.progress().overdue_embargoes.len(), count as usize);
        assert!(world.work_of_tick().1 < 20, "waiting is work");

        world.connect(OWNER);
        let (before, (largest, total)) = (world.appended(), world.work_of_tick());
        assert!(world.appended() - before == count as u64 && largest < STEP_WORK_MAX, "{largest}");
        total
    });
    assert!(totals[1] < 5 * totals[0], "{totals:?}");
}

#[test]
fn a_revocation_is_recorded_in_slices_ahead_of_any_act_and_goes_on_after_a_crash() {
    let mut world = World::with_replicas(&[]);
    let cases = world.report_cases(300);
    let revocation = Manifest::revocation(world.organisations[GUEST].actor().clone(), &key(GUEST, 0)).unwrap();
    let (before, (manager, now)) = (world.appended(), world.manager());
    manager.accept_published(&revocation, now).unwrap();
    let at_once = world.appended() - before;
    assert!(at_once < 30, "{at_once} cases in one step");

    // The walk comes to this case last. Its entry 1 must be the revocation, so that the note lies past the cut-off.
    assert_eq!(world.write_in(cases[299], note("not for the revoked")), 2);
    world.restart_manager();
    assert!(world.work_of_tick().0 < STEP_WORK_MAX);
    assert_eq!(world.appended(), 299 - at_once);

    world.restart_manager();
    world.manager().0.ledger_mut().scheduler = Default::default();
    assert!(world.work_of_tick().1 < 20, "a start goes through the actor's cases again");
}

#[test]
fn what_cases_are_owed_after_a_recovery_is_written_even_after_a_crash() {
    let mut world = World::with_replicas(&[]);
    world.report_cases(300);
    let guest = world.organisations[GUEST].actor().clone();
    let (manager, now) = world.manager();
    manager.enter_recovery("of a test");
    manager.accept_published(&Manifest::revocation(guest.clone(), &key(GUEST, 0)).unwrap(), now).unwrap();
    // As if the cases had been paused while the revocation went round.
    manager.ledger_mut().store.forget(Key::Unrecorded(&guest));
    world.restart_manager();

    let (manager, now) = world.manager();
    manager.release(false, now).unwrap();
    let at_once = world.appended();
    world.restart_manager();
    world.work_of_tick();
    assert!(at_once < 100 && at_once + world.appended() == 300, "{at_once}, then {}", world.appended());
    assert_eq!(world.manager().0.ledger().store.get::<bool>(Key::Resuming).unwrap(), None);
}

#[test]
fn an_idle_link_says_nothing_of_any_case_and_the_logs_do_not_grow() {
    let mut world = World::with_replicas(&[OWNER, GUEST]);
    world.report_cases(100);
    world.idle(70);
    let ends = |world: &World| [world.manager.durable_end(), world.sites[OWNER].machine.durable_end()];
    let (logs, messages) = (ends(&world), world.messages);
    for _ in 0..50 {
        world.pass_time(Duration::from_secs(600));
        world.run_until_quiet();
    }
    assert_eq!(world.messages, messages);

    for _ in 0..50 {
        world.disconnect_all();
        world.idle(7);
        world.pass_time(Duration::from_secs(3600));
    }
    assert!(ends(&world) == logs && world.messages - messages <= 50 * 2 * 6, "{}", world.messages - messages);
}

#[test]
fn a_node_that_has_had_no_link_for_a_month_is_forgotten_and_a_linked_one_never_is() {
    let mut world = World::with_guest();
    world.keep_only(&[OWNER]);
    let nodes = |world: &mut World| {
        let owner = world.organisations[OWNER].actor().clone();
        let peers = Reader::new(world.manager().0).role().list_peers(CASE, &owner).unwrap();
        (peers.iter().filter(|(peer, ..)| peer.node.is_some()).count(), world.progress().nodes.len())
    };
    for expected in [2, 1, 1] {
        world.write(OWNER, note("the ledger is in use")).unwrap();
        world.pass_time(NODE_MEMORY.mul_f32(0.6));
        world.idle(2);
        assert_eq!(nodes(&mut world), (expected, expected));
    }
}
