//! What a manager waits for after a start, and what its witnesses can and cannot make it do.

use std::time::Duration;

use caseledger_ledger::{Core, Purpose};
use caseledger_shared::{
    identity::Manifest,
    messages::HeadToken,
    refusal::{Reason, Result},
};
use caseledger_tests::{note, on};

use crate::{
    disasters::flip_bit,
    script::{BYSTANDER, CASE, GUEST, OWNER},
    world::{World, identity, key},
};

const HOUR: Duration = Duration::from_secs(3600);

impl World {
    fn add_note(&mut self) -> Result<i32, Reason> {
        self.write(OWNER, note("after a start"))
    }

    fn witnesses(&mut self) -> Vec<String> {
        self.progress().witnesses.iter().map(|witness| witness.actor.to_string()).collect()
    }

    fn tokens_of(&mut self, place: usize) -> Vec<HeadToken> {
        self.replica(place).head_tokens().unwrap()
    }
}

#[test]
fn a_manager_that_never_had_a_replica_serves_at_once() {
    let mut world = World::with_replicas(&[]);
    world.pass_time(HOUR);
    world.restart_manager();
    assert_eq!(world.add_note(), Ok(1));
}

#[test]
fn a_start_waits_until_every_witness_has_linked_and_no_longer() {
    let mut world = World::with_replicas(&[OWNER, BYSTANDER]);
    world.restart_manager();
    world.connect(OWNER);
    let refusal = world.manager().0.check_serving().unwrap_err().message;
    assert!(refusal.contains("actor-2.example") && !refusal.contains("actor-0.example"), "{refusal}");
    world.connect(BYSTANDER);
    assert_eq!(world.add_note(), Ok(1));
}

#[test]
fn half_of_the_witnesses_are_enough_after_five_seconds_and_fewer_never_are() {
    for (sites, opens) in [(&[OWNER, GUEST][..], true), (&[OWNER, GUEST, BYSTANDER], false)] {
        let mut world = World::with_replicas(sites);
        world.keep_only(&[OWNER]);
        world.restart_manager();
        world.idle(4);
        assert_eq!(world.add_note(), Err(Reason::Recovering));
        world.idle(1);
        assert_eq!(world.is_serving(), opens);
        world.pass_time(3 * HOUR);
        assert_eq!(world.is_serving(), opens);
    }
}

#[test]
fn what_was_stated_behind_the_gate_is_answered_on_the_same_link_and_nothing_is_sent_twice() {
    let mut world = World::with_guest();
    world.keep_only(&[OWNER]);
    world.restart_manager();
    world.idle(2);
    let (link, before) = (world.sites[OWNER].link.as_ref().unwrap().id, world.messages);
    assert_eq!(world.replica(OWNER).condition(CASE).unwrap().to_string(), "Manager Recovering");
    world.connect(GUEST);
    // The first poll compares the summary, and the second sends the answer.
    world.poll(OWNER);
    world.poll(OWNER);
    world.manager.commit();
    world.release();
    assert_eq!(world.sites[OWNER].link.as_ref().unwrap().down.len(), 1);
    world.run_until_quiet();
    assert_eq!(world.replica(OWNER).condition(CASE).unwrap().to_string(), "Following");
    assert!(world.sites[OWNER].link.as_ref().unwrap().id == link && world.messages > before);
}

#[test]
fn a_replica_that_is_in_none_of_the_cases_proves_a_rollback_even_after_its_own_crash() {
    let mut world = World::with_replicas(&[BYSTANDER]);
    let snapshot = world.managers_disk();
    assert_eq!(world.add_note(), Ok(1));
    let log = world.sites[BYSTANDER].machine.durable_end();
    world.idle(60);
    assert_eq!(world.sites[BYSTANDER].machine.durable_end(), log, "head tokens make an idle replica's log grow");
    world.disconnect(BYSTANDER);
    world.sites[BYSTANDER].machine.crash(&mut world.random);
    world.roll_back_to(snapshot);
    world.idle(10);
    assert!(world.progress().reason.unwrap().contains("actor-2.example has proved"));
    assert_eq!((world.tail().index, world.add_note()), (0, Err(Reason::Recovering)));
}

#[test]
fn a_rollback_is_proved_however_far_the_log_has_grown_since() {
    let mut world = World::with_replicas(&[OWNER]);
    let snapshot = world.managers_disk();
    world.add_note().unwrap();
    world.idle(1);
    let lost = world.tail();
    world.keep_only(&[]);
    world.roll_back_to(snapshot);
    world.release_manager();
    (0..10).for_each(|_| _ = world.add_note().unwrap());
    world.keep_only(&[OWNER]);
    world.idle(2);
    let progress = world.progress();
    assert!(progress.reason.is_some() && progress.forked == [CASE] && world.tail() != lost);

    // The case stays with the operator after the recovery, and across a start.
    world.release_manager();
    world.restart_manager();
    world.idle(6);
    world.release_manager();
    let (owner, operator) = (world.organisations[OWNER].actor().clone(), world.manager.identity.actor().clone());
    let (manager, now) = world.manager();
    assert_eq!(manager.ledger_mut().view(CASE, &owner).err().unwrap().reason, Reason::Recovering);
    assert!(manager.ledger_mut().view(CASE, &operator).is_ok());
    assert_eq!(world.add_note(), Err(Reason::Recovering));
    world.manager().0.release_fork(CASE, now).unwrap();
    assert_eq!(world.add_note(), Ok(11));

    // The replica keeps its proof for good, and that stops nothing again.
    world.idle(1);
    world.restart_manager();
    world.idle(1);
    assert_eq!(world.add_note(), Ok(12));
}

#[test]
fn a_token_starts_one_recovery_only_and_a_forged_one_none() {
    let mut world = World::with_replicas(&[OWNER, GUEST]);
    let snapshot = world.managers_disk();
    world.add_note().unwrap();
    world.idle(6);
    let proof = world.tokens_of(GUEST);
    world.roll_back_to(snapshot);
    world.idle(2);
    world.release_manager();
    world.idle(1);

    let fresh = world.tokens_of(GUEST).remove(0).0;
    let altered = (0..fresh.len()).map(|place| {
        let mut token = fresh.clone();
        token[place] ^= 1;
        vec![HeadToken(token), HeadToken(fresh[..place].to_vec())]
    });
    for lie in altered.chain([proof]) {
        world.sites[GUEST].lie = Some(lie);
        world.disconnect(GUEST);
        world.connect(GUEST);
        assert!(world.is_serving());
    }
    world.restart_manager();
    world.idle(5);
    assert_eq!(world.add_note(), Ok(2));
}

#[test]
fn a_lying_witness_cannot_end_the_embargo_of_an_owner_that_runs_a_replica() {
    let mut world = World::with_guest();
    world.embargo("short", Duration::from_secs(30));
    world.idle(6);
    let (snapshot, old_tokens) = (world.managers_disk(), world.tokens_of(GUEST));
    world.embargo("extended", 2000 * HOUR);
    world.idle(2);
    world.keep_only(&[GUEST]);
    world.sites[GUEST].lie = Some(old_tokens);
    world.roll_back_to(snapshot);
    world.idle(40);
    // Not even once the owner has been away for so long that it is a witness no more, nor after another start.
    world.pass_time(2 * HOUR);
    world.restart_manager();
    world.idle(1);
    assert!(world.is_serving() && world.has_embargo());
    assert_eq!(world.progress().overdue_embargoes, [CASE]);

    world.keep_only(&[OWNER, GUEST]);
    world.idle(2);
    world.release_manager();
    world.idle(2);
    assert!(world.has_embargo() && world.progress().overdue_embargoes.is_empty());
}

#[test]
fn an_overdue_embargo_ends_once_its_owner_vouches_or_the_operator_says_so() {
    for is_by_operator in [false, true] {
        let mut world = World::with_guest();
        world.embargo("short", Duration::from_secs(10));
        world.idle(1);
        world.keep_only(&[GUEST]);
        world.restart_manager();
        world.idle(20);
        assert!(world.is_serving() && world.has_embargo());
        if is_by_operator {
            world.release_manager()
        } else {
            world.connect(OWNER)
        }
        world.idle(1);
        assert!(!world.has_embargo());
    }
}

#[test]
fn empty_replicas_open_the_gate_only_after_a_clean_stop() {
    for is_clean in [true, false] {
        let mut world = World::with_guest();
        if is_clean {
            world.stop_manager()
        } else {
            world.crash_manager()
        }
        world.sites.iter_mut().for_each(|site| site.machine.wipe());
        world.boot_manager();
        world.idle(4);
        assert!(!world.is_serving());
        world.idle(60);
        assert_eq!(world.is_serving(), is_clean);
        assert_eq!(world.progress().witnesses.iter().all(|witness| witness.has_vouched), is_clean);
    }
}

#[test]
fn a_replica_with_no_token_vouches_with_its_positions_or_proves_the_loss_with_a_signature() {
    let mut world = World::with_replicas(&[OWNER]);
    world.sites[OWNER].takes_tokens = false;
    world.restart_manager();
    world.idle(1);
    let snapshot = world.managers_disk();
    assert_eq!(world.add_note(), Ok(1));
    world.idle(2);
    let lost = world.tail();
    world.roll_back_to(snapshot);
    world.idle(10);
    assert_eq!((world.tail(), world.add_note()), (lost, Err(Reason::Recovering)));
}

#[test]
fn a_witness_lapses_after_an_hour_away_but_the_last_never_does() {
    let mut world = World::with_replicas(&[OWNER, GUEST]);
    world.keep_only(&[OWNER]);
    world.pass_time(HOUR - Duration::from_secs(10));
    assert_eq!(world.witnesses().len(), 2);
    world.idle(15);
    assert_eq!(world.witnesses(), ["https://actor-0.example"]);
    world.keep_only(&[]);
    world.pass_time(1000 * HOUR);
    world.restart_manager();
    assert_eq!(world.add_note(), Err(Reason::Recovering));

    let owner = world.organisations[OWNER].actor().clone();
    let (manager, now) = world.manager();
    manager.forget_nodes(&owner, None, now).unwrap();
    assert_eq!((world.add_note(), world.witnesses()), (Ok(1), Vec::new()));
}

#[test]
fn head_tokens_show_nothing_of_what_goes_on_in_other_cases() {
    let arrivals = |is_busy: bool| {
        let mut world = World::with_replicas(&[OWNER, BYSTANDER]);
        let mut arrivals = Vec::new();
        for second in 0..30 {
            let before = world.tokens_of(BYSTANDER);
            (0..if is_busy { second % 4 } else { 0 }).for_each(|_| _ = world.add_note().unwrap());
            world.idle(1);
            let after = world.tokens_of(BYSTANDER);
            if after != before {
                // All that is not the epoch and its signature is new each time, whether or not the log has moved.
                let same = before[0].0.iter().zip(&after[0].0).skip(80).filter(|(old, new)| old == new).count();
                assert!(same < 5, "{same} bytes are as before");
                arrivals.push((second, after[0].0.len()));
            }
        }
        arrivals
    };
    assert_eq!(arrivals(true), arrivals(false));
    assert_eq!(arrivals(true).len(), 6);
}

#[test]
fn an_idle_manager_records_no_time_and_no_witness() {
    let mut world = World::with_replicas(&[BYSTANDER]);
    world.idle(130);
    let end = world.manager.durable_end();
    world.idle(300);
    assert_eq!(world.manager.durable_end(), end);
}

#[test]
fn a_published_rotation_is_recorded_once_the_gate_is_open() {
    let mut world = World::with_replicas(&[OWNER]);
    world.restart_manager();
    let publish = |world: &mut World| {
        let (manager, now) = world.manager();
        manager.accept_published(identity(0, 2).manifest(), now).unwrap();
        world.tail().index
    };
    assert_eq!(publish(&mut world), 0);
    world.sites[OWNER].machine.identity = identity(0, 2);
    world.idle(1);
    assert_eq!([publish(&mut world), publish(&mut world)], [1, 1]);
}

#[test]
fn a_revocation_waits_for_the_gate_too_and_outlasts_another_start() {
    let mut world = World::with_guest();
    let (before, guest) = (world.tail().index, world.organisations[GUEST].actor().clone());
    world.restart_manager();
    let (manager, now) = world.manager();
    manager.accept_published(&Manifest::revocation(guest.clone(), &key(GUEST, 0)).unwrap(), now).unwrap();
    assert!(manager.key_of(&guest, Purpose::Ledger).is_err());
    world.restart_manager();
    world.pass_time(Duration::from_secs(60));
    assert_eq!(world.tail().index, before);
    // The revoked witness is not waited for, and its revocation comes before the first act.
    world.connect(OWNER);
    assert_eq!(world.write(OWNER, on("Remove", guest.as_str())), Ok(before + 2));
}

#[test]
fn a_liar_that_links_first_after_a_lengthy_silence_does_not_open_the_gate_by_that() {
    let mut world = World::with_guest();
    let (snapshot, old_tokens) = (world.managers_disk(), world.tokens_of(GUEST));
    world.write(OWNER, on("Remove", world.organisations[GUEST].actor().as_str())).unwrap();
    world.idle(2);
    world.sites[GUEST].lie = Some(old_tokens);
    world.sites[GUEST].machine.wipe();
    world.keep_only(&[]);
    world.roll_back_to(snapshot);
    world.idle(60);
    world.keep_only(&[GUEST]);
    world.idle(3);
    assert!(!world.is_serving());
    world.connect(OWNER);
    assert!(world.progress().reason.is_some());
}

#[test]
fn revoking_the_last_witness_does_not_open_a_shut_gate() {
    let mut world = World::with_replicas(&[OWNER]);
    world.keep_only(&[]);
    world.restart_manager();
    let revocation = Manifest::revocation(world.organisations[OWNER].actor().clone(), &key(OWNER, 0)).unwrap();
    let (manager, now) = world.manager();
    manager.accept_published(&revocation, now).unwrap();
    world.idle(10);
    assert!(!world.is_serving());
    world.release_manager();
    world.idle(5);
    assert_eq!(world.witnesses(), [""; 0]);
}

#[test]
fn damage_to_an_accepted_suffix_costs_none_of_the_entries_that_were_written_after_it() {
    let mut world = World::with_guest();
    let snapshot = world.managers_disk();
    world.write(GUEST, note("never signed")).unwrap();
    let damaged = world.tail();
    world.write(GUEST, note("nor this")).unwrap();
    world.run_until_quiet();
    world.replica(OWNER).flush(Default::default()).unwrap();
    world.roll_back_to(snapshot);
    world.idle(7);
    world.manager().0.accept_unsigned(None, &[]).unwrap();
    world.idle(3);
    world.release_manager();
    world.accept_losses();
    world.oracle.is_stale = false;
    world.idle(3);

    world.keep_only(&[]);
    assert_eq!(world.add_note(), Ok(damaged.index + 2));
    let tail = world.tail();
    world.stop_manager();
    assert!(flip_bit(&world.manager.disk, CASE, damaged, 100));
    world.manager.index = Default::default();
    world.boot_manager();
    world.keep_only(&[OWNER, GUEST]);
    world.idle(7);
    assert!(!world.manager().0.ledger().store.needs_repair(CASE));
    assert_eq!(world.tail(), tail);
}
