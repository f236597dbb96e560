//! Who may join, act and leave.

use caseledger_proto as pb;
use caseledger_shared::{chain::Position, refusal::Result};
use caseledger_tests::{assert_refused, days, note, on, position, status};
use serde_json::{Value, json};
use tonic::Code;

use crate::world::{Org, World, invite, join, participant, propose};

#[test]
fn only_a_reply_to_the_full_case_invite_can_be_refused_for_its_stamp() {
    let (world, _, owner) = World::with_vendor();
    let (case, joiner) = (owner.create("floor"), world.enrol("joiner"));
    let client = world.client(&joiner);
    join(&owner, &case, &joiner, &client);
    let (full, chain) = (client.invitation(pb::InvitationKind::FullCase), client.chain(&case));
    let floor = position(&full.floor);
    let stamped = |mut activity: Value, stamp| {
        activity["ledgerPosition"] = json!(stamp);
        client.submit(&case, &activity)
    };
    for verb in ["Accept", "TentativeReject", "Reject"] {
        assert_refused(
            stamped(on(verb, &full.id), chain.at(2)),
            Code::FailedPrecondition,
            "BELOW_FLOOR",
            "stamped at entry 2, but the Invite's floor is entry 3",
        );
        let split = Position { index: 4, ..floor };
        assert_refused(
            stamped(on(verb, &full.id), split),
            Code::FailedPrecondition,
            "BELOW_FLOOR",
            "not in the ledger",
        );
    }
    owner.act(&case, propose("embargo", days(1)));
    for lagging in
        [note("lags"), on("Accept", "embargo-invite"), propose("own", days(2)), status(json!({"vfState": "Vf"}))]
    {
        assert_eq!(stamped(lagging, chain.at(0)).unwrap().standing(), pb::Standing::Lag);
    }
    for (verb, state) in [("TentativeReject", "INVALID"), ("Accept", "VALID"), ("Reject", "CLOSED")] {
        stamped(on(verb, &full.id), floor).unwrap();
        assert_eq!(participant(&owner, &case, &joiner).rm_state, state);
    }
    assert_eq!(participant(&owner, &case, &joiner).membership, "LEFT");
}

#[test]
fn the_managers_own_acts_are_refused_from_submit_whoever_sends_them() {
    let (world, vendor, owner) = World::with_vendor();
    let (case, joiner) = (owner.create("own acts"), world.enrol("joiner"));
    join(&owner, &case, &joiner, &world.client(&joiner));
    owner.act(&case, propose("embargo", days(1)));
    owner.act(&case, on("Add", "embargo"));
    let chain = owner.chain(&case);
    let copy =
        |index: usize, verb: &str| json!({"type": verb, "object": chain.activity(index)["object"], "to": vendor.uri()});
    for client in [&owner, &world.admin()] {
        for activity in [copy(0, "Create"), copy(2, "Add"), copy(2, "Update"), copy(4, "Invite")] {
            assert_refused(
                client.try_act(&case, activity),
                Code::PermissionDenied,
                "NOT_ALLOWED",
                "the manager writes",
            );
        }
    }
    assert_refused(
        world.admin().try_act(&case, on("Remove", "embargo")),
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "of its own accord",
    );
    let mut squatter = note("takes the manager's next id");
    squatter["id"] = format!("{case}/manager/9").into();
    assert_refused(owner.try_act(&case, squatter), Code::PermissionDenied, "NOT_ALLOWED", "are the manager's");
    assert_eq!(owner.tail(&case), chain.tail());
}

#[test]
fn membership_follows_its_rules() {
    let (world, vendor, owner) = World::with_vendor();
    let (guest, stranger) = (world.enrol("guest"), Org::new("stranger", true));
    let (case, client) = (owner.create("members"), world.client(&guest));
    let private = pb::CreateCaseRequest { name: "report".into(), owner: world.operator.uri(), ..Default::default() };
    assert_refused(client.try_create(private), Code::PermissionDenied, "NOT_ALLOWED", "does not take reports");
    assert_refused(owner.try_act(&case, invite(&stranger)), Code::FailedPrecondition, "UNKNOWN_OBJECT", "not enrolled");

    let declined = owner.act(&case, invite(&guest)).id;
    assert_eq!(client.act(&case, on("Reject", &declined)).ledger_position, None);
    assert_refused(client.try_act(&case, on("Accept", &declined)), Code::NotFound, "CASE_NOT_FOUND", "");
    join(&owner, &case, &guest, &client);
    assert_refused(owner.try_act(&case, invite(&guest)), Code::FailedPrecondition, "WRONG_STATE", "has joined already");
    assert_refused(
        client.try_act(&case, on("Remove", &vendor.uri())),
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only the owner",
    );
    assert_refused(
        owner.try_act(&case, on("Remove", &world.operator.uri())),
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "neither",
    );

    let offer = owner.act(&case, json!({"type": "Offer", "object": case, "target": guest.uri()})).id;
    assert_refused(owner.try_act(&case, on("Accept", &offer)), Code::FailedPrecondition, "WRONG_STATE", "not open");
    client.act(&case, on("Reject", &offer));
    assert_refused(client.try_act(&case, on("Accept", &offer)), Code::FailedPrecondition, "WRONG_STATE", "not open");
    let mut replayed = status(json!({"rmState": "VALID"}));
    replayed["id"] = offer.into();
    assert_refused(client.try_act(&case, replayed), Code::AlreadyExists, "ID_REUSED", "the case has already used");

    owner.act(
        &case,
        json!({"type": "Remove", "object": {"type": "CaseParticipant", "id": format!("{case}/participants/2")}}),
    );
    assert_refused(client.try_act(&case, note("removed")), Code::PermissionDenied, "NOT_ACTIVE", "not active");
    join(&owner, &case, &guest, &client);
    assert!(participant(&client, &case, &guest).active);
}

#[test]
fn a_participant_past_the_limit_is_refused() {
    let (world, _, owner) = World::with_vendor();
    let case = owner.create("crowded");
    let stamp = owner.tail(&case);
    let mut results = Vec::new();
    for number in 0..2000 {
        let mut invitation = invite(&world.enrol(&format!("crowd-{number}")));
        invitation["ledgerPosition"] = json!(stamp);
        results.push(owner.submit(&case, &invitation));
    }
    assert_refused(results.pop().unwrap(), Code::FailedPrecondition, "CASE_LIMIT", "limit of 2000 participants");
    assert!(results.iter().all(Result::is_ok));
    assert_eq!(owner.case(&case).participants.len(), 2001, "with the manager");
}
