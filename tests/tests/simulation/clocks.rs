//! When a manager believes its clock.

use std::time::Duration;

use caseledger_ledger::{Core, Purpose};
use caseledger_shared::{chain::Time, identity::Grant, refusal::Reason};
use caseledger_tests::note;

use crate::{
    script::{BYSTANDER, CASE, GUEST, OWNER},
    world::{ORGANISATIONS, World, grant, identity},
};

const DAY: Duration = Duration::from_secs(86_400);
const YEAR_SECONDS: i64 = 365 * 86_400;

impl World {
    fn date_of_new_note(&mut self) -> Time {
        let index = self.write(OWNER, note("dated")).unwrap();
        self.manager().0.ledger_mut().store.unfiltered().entry(CASE, index).unwrap().received_at
    }

    /// Every clock is right, and uptime has stood still, as on a machine that has slept.
    fn sleep(&mut self, length: Duration) {
        self.now.wall = self.now.wall + length;
    }

    fn doubts_clock(&mut self) -> bool {
        self.progress().believed_time.is_some()
    }
}

#[test]
fn a_clock_that_jumps_ends_no_embargo_and_dates_no_entry() {
    for skew in [YEAR_SECONDS, -YEAR_SECONDS] {
        let mut world = World::with_guest();
        world.embargo("long", 90 * DAY);
        world.manager.skew_seconds = skew;
        // Not even before the next tick.
        assert_eq!(world.date_of_new_note(), world.now.wall);
        world.idle(20);
        world.pass_time(DAY);
        assert!(world.doubts_clock() && world.has_embargo());
        assert_eq!(world.date_of_new_note(), world.now.wall);
        world.pass_time(89 * DAY);
        assert!(!world.has_embargo(), "it goes on from the time that it last believed");
        world.manager.skew_seconds = 0;
        assert!(!world.doubts_clock());
    }
}

#[test]
fn small_jumps_do_not_add_up_unnoticed() {
    let mut world = World::with_guest();
    for _ in 0..10 {
        world.manager.skew_seconds += 240;
        world.idle(1);
    }
    assert_eq!(world.date_of_new_note(), world.now.wall);
}

#[test]
fn a_jump_that_the_witnesses_share_is_believed_once_it_has_lasted() {
    let mut world = World::with_guest();
    world.embargo("long", 90 * DAY);
    world.sleep(91 * DAY);
    world.idle(9);
    assert!(world.has_embargo());
    world.idle(3);
    assert!(!world.has_embargo() && !world.doubts_clock());
}

#[test]
fn with_no_witness_a_jump_is_believed_after_ten_minutes() {
    let mut world = World::with_replicas(&[]);
    world.sleep(DAY);
    world.idle(599);
    assert!(world.doubts_clock());
    world.idle(2);
    assert_eq!(world.date_of_new_note(), world.now.wall);
}

#[test]
fn a_start_with_a_wrong_clock_goes_on_from_the_last_believed_time_and_lets_its_replicas_link() {
    let mut world = World::with_guest();
    world.embargo("long", 90 * DAY);
    world.stop_manager();
    world.manager.skew_seconds = YEAR_SECONDS;
    world.boot_manager();
    let link = Grant { expires: world.now.wall + DAY, ..grant(&world.organisations[OWNER]) };
    let (manager, now) = world.manager();
    assert_eq!(manager.check_grant(&link, Purpose::Link, now), Ok(()));
    world.idle(6);
    assert!(world.doubts_clock() && world.has_embargo());
    assert_eq!(world.date_of_new_note(), world.now.wall);
}

#[test]
fn a_lengthy_stop_brings_no_expired_token_back_to_life() {
    let mut world = World::with_guest();
    let operator = Grant { expires: world.now.wall + DAY, ..grant(&world.manager.identity) };
    world.stop_manager();
    world.sleep(2 * DAY);
    world.boot_manager();
    let (manager, now) = world.manager();
    assert_eq!(manager.check_grant(&operator, Purpose::Ledger, now).unwrap_err().reason, Reason::TokenExpired);
}

#[test]
fn a_replica_that_lies_about_its_clock_neither_stops_the_manager_nor_moves_its_time() {
    for skew in [YEAR_SECONDS, -YEAR_SECONDS] {
        let mut world = World::with_replicas(&[OWNER, BYSTANDER]);
        world.embargo("long", 90 * DAY);
        world.stop_manager();
        world.sleep(DAY);
        world.sites[BYSTANDER].machine.skew_seconds = skew;
        world.boot_manager();
        [BYSTANDER, OWNER].into_iter().for_each(|place| world.connect(place));
        assert_eq!(world.date_of_new_note(), world.now.wall);
        world.keep_only(&[BYSTANDER]);
        world.idle(30);
        assert!(world.has_embargo() && !world.doubts_clock());
    }
}

#[test]
fn the_operator_confirms_only_a_clock_that_agrees_with_its_own() {
    let mut world = World::with_guest();
    world.keep_only(&[]);
    world.sleep(DAY);
    world.idle(700);
    assert!(world.doubts_clock());
    let (manager, now) = world.manager();
    assert_eq!(manager.confirm_clock(now.wall + DAY, now).unwrap_err().reason, Reason::WrongState);
    manager.confirm_clock(now.wall, now).unwrap();
    assert_eq!(world.date_of_new_note(), world.now.wall);
}

#[test]
fn a_replica_whose_clock_is_behind_says_why_it_does_not_sign() {
    let mut world = World::with_guest();
    world.sites[GUEST].machine.skew_seconds = -3600;
    world.date_of_new_note();
    world.idle(6);
    assert!(world.replica(GUEST).condition(CASE).unwrap().to_string().contains("withholds its signature"));
    assert!(world.replica(GUEST).clock_warning().unwrap().starts_with("the clocks differ"));
    world.sites[GUEST].machine.skew_seconds = 0;
    world.idle(6);
    let tail = world.tail();
    assert_eq!(
        world
            .manager()
            .0
            .ledger_mut()
            .view(CASE, identity(ORGANISATIONS, 1).actor())
            .unwrap()
            .signed()
            .unwrap()
            .by_quorum,
        Some(tail)
    );
    assert_eq!(world.replica(GUEST).condition(CASE).unwrap().to_string(), "Following");
    assert_eq!(world.replica(GUEST).clock_warning(), None);
}

#[test]
fn a_wrong_clock_ends_no_embargo_on_the_word_of_a_liar_or_of_a_replica_that_states_no_time() {
    for is_lying in [true, false] {
        let mut world = World::with_guest();
        world.embargo("long", 90 * DAY);
        world.stop_manager();
        world.manager.skew_seconds = YEAR_SECONDS;
        (world.sites[GUEST].machine.skew_seconds, world.sites[GUEST].takes_tokens) = (YEAR_SECONDS, is_lying);
        world.boot_manager();
        world.idle(20);
        assert!(world.has_embargo());
        assert_eq!(world.doubts_clock(), !is_lying);
    }
}

#[test]
fn one_witness_of_two_cannot_hold_the_time_at_the_last_stop() {
    let mut world = World::with_guest();
    world.stop_manager();
    world.sleep(3 * DAY);
    world.keep_only(&[GUEST]);
    world.sites[GUEST].machine.skew_seconds = -3 * 86_400;
    world.boot_manager();
    world.idle(20);
    assert_eq!(world.progress().waiting_for.unwrap(), "a replica to confirm its clock");
    world.connect(OWNER);
    assert_eq!(world.date_of_new_note(), world.now.wall);
}

#[test]
fn the_operator_can_take_back_a_wrong_time_that_was_believed() {
    let mut world = World::with_replicas(&[]);
    world.stop_manager();
    world.manager.skew_seconds = YEAR_SECONDS;
    world.boot_manager();
    world.manager.skew_seconds = 0;
    let operator = Grant { expires: world.now.wall + DAY, ..grant(&world.manager.identity) };
    let (manager, now) = world.manager();
    assert_eq!(manager.check_grant(&operator, Purpose::Ledger, now), Ok(()));
    manager.confirm_clock(now.wall, now).unwrap();
    assert_eq!(world.date_of_new_note(), world.now.wall);
}
