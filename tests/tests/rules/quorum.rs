//! Who validates a case, and when enough of them have.

use std::time::Duration;

use caseledger_shared::chain::Position;
use caseledger_tests::{note, on, position};

use crate::world::{Client, Org, World, join};

/// A case whose validators are the manager and `count` others. The first of those is its owner.
fn validated_by(count: usize) -> (World, String, Client, Vec<Org>) {
    let (world, vendor, owner) = World::with_vendor();
    let case = owner.create("co-signed");
    let mut validators = vec![vendor];
    for number in 1..count {
        let org = world.enrol(&format!("validator-{number}"));
        join(&owner, &case, &org, &world.client(&org));
        validators.push(org);
    }
    owner.act(&case, note("to be signed"));
    (world, case, owner, validators)
}

fn validated(client: &Client, case: &str) -> Option<i32> {
    client.case(case).validated_position.map(|position| position.log_index())
}

#[test]
fn four_fifths_of_the_validators_make_a_quorum() {
    for (others, needed) in [(1, 1), (2, 2), (3, 3), (4, 3), (9, 7)] {
        let (world, case, owner, validators) = validated_by(others);
        let tail = owner.tail(&case);
        for (signed, org) in (1..).zip(&validators) {
            world.validate(org, &case, tail);
            assert_eq!(validated(&owner, &case) == Some(tail.index), signed >= needed, "{signed} of {others}");
        }
    }
}

#[test]
fn the_manager_alone_signs_and_is_no_quorum() {
    let (world, ..) = World::with_vendor();
    let client = world.client(&world.enrol_org(Org::new("silent", false)));
    let case = client.create("alone");
    world.pass_time(Duration::from_secs(1));
    assert_eq!(position(&client.case(&case).manager_signed_position), client.tail(&case));
    assert_eq!(validated(&client, &case), None);
}

#[test]
fn only_a_validators_signature_on_this_chain_counts_and_only_once() {
    let (world, case, owner, validators) = validated_by(2);
    let silent = world.enrol_org(Org::new("silent", false));
    join(&owner, &case, &silent, &world.client(&silent));
    let tail = owner.tail(&case);
    for org in [&validators[0], &validators[0], &silent, &world.enrol("stranger")] {
        world.validate(org, &case, tail);
    }
    world.validate(&validators[1], &case, Position { hash: owner.chain(&case).at(0).hash, ..tail });
    assert!(validated(&owner, &case) < Some(tail.index));
    assert_eq!(owner.case(&case).awaited_validators, [validators[1].uri()]);
    world.validate(&validators[1], &case, tail);
    assert_eq!(validated(&owner, &case), Some(tail.index));
}

#[test]
fn the_validated_position_never_moves_back() {
    let (world, case, owner, validators) = validated_by(1);
    let chain = owner.chain(&case);
    world.validate(&validators[0], &case, chain.tail());
    world.validate(&validators[0], &case, chain.at(0));
    assert_eq!(validated(&owner, &case), Some(chain.tail().index));
}

#[test]
fn one_that_has_been_removed_is_not_waited_for() {
    let (world, case, owner, validators) = validated_by(2);
    owner.act(&case, on("Remove", &validators[1].uri()));
    let tail = position(&owner.act(&case, note("afterwards")).ledger_position);
    world.validate(&validators[0], &case, tail);
    assert_eq!(validated(&owner, &case), Some(tail.index));
}
