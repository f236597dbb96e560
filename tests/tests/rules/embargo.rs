//! Proposing, agreeing to, revising and ending an embargo.

use std::time::Duration;

use caseledger_proto as pb;
use caseledger_tests::{add, assert_refused, days, on};
use serde_json::json;
use tonic::Code;

use crate::world::{Client, Org, World, invite, join, participant, propose};

/// A case with an owner and a guest who has agreed to the embargo `first`, which is in force for 30 days.
fn embargoed() -> (World, String, Client, Org, Client) {
    let (world, _, owner) = World::with_vendor();
    let (case, guest) = (owner.create("embargoed"), world.enrol("guest"));
    let client = world.client(&guest);
    owner.act(&case, propose("first", days(30)));
    assert_eq!(owner.case(&case).embargo_state, "PROPOSED");
    owner.act(&case, on("Add", "first"));
    join(&owner, &case, &guest, &client);
    (world, case, owner, guest, client)
}

#[test]
fn a_version_that_is_over_takes_no_answers_even_with_a_fresh_stamp() {
    let (_world, case, owner, _, guest) = embargoed();
    for id in ["dropped", "shorter", "cancelled"] {
        owner.act(&case, propose(id, days(20)));
    }
    owner.act(&case, on("Reject", "dropped"));
    owner.act(&case, on("Add", "shorter"));
    assert_refused(
        owner.try_act(&case, on("Remove", "cancelled")),
        Code::FailedPrecondition,
        "WRONG_STATE",
        "is proposed and cannot become ended; open moves: in force; dropped; cancelled",
    );
    assert_refused(
        owner.try_act(&case, on("Reject", "shorter")),
        Code::FailedPrecondition,
        "WRONG_STATE",
        "open moves: superseded; ended",
    );
    owner.act(&case, on("Remove", "shorter"));
    for (id, state) in
        [("first", "is superseded"), ("dropped", "is dropped"), ("shorter", "is ended"), ("cancelled", "is cancelled")]
    {
        for verb in ["Accept", "Reject"] {
            assert_refused(
                guest.try_act(&case, on(verb, &format!("{id}-invite"))),
                Code::FailedPrecondition,
                "WRONG_STATE",
                state,
            );
        }
        for verb in ["Add", "Reject", "Remove"] {
            assert_refused(
                owner.try_act(&case, on(verb, id)),
                Code::FailedPrecondition,
                "WRONG_STATE",
                "open moves: none",
            );
        }
    }
    let mut reused = propose("first", days(1));
    reused["id"] = "another-invite".into();
    assert_refused(owner.try_act(&case, reused), Code::AlreadyExists, "ID_REUSED", "first");
}

#[test]
fn a_revision_keeps_consent_only_if_it_ends_no_later() {
    let (world, case, owner, guest, _) = embargoed();
    let (prompt, slow) = (world.enrol("prompt"), world.enrol("slow"));
    let invites = [owner.act(&case, invite(&prompt)).id, owner.act(&case, invite(&slow)).id];
    owner.act(&case, propose("shorter", days(10)));
    owner.act(&case, on("Add", "shorter"));
    world.client(&prompt).act(&case, on("Accept", &invites[0]));
    assert!(participant(&owner, &case, &guest).active && participant(&owner, &case, &prompt).active);

    owner.act(&case, propose("longer", days(11)));
    owner.act(&case, on("Add", "longer"));
    let client = world.client(&slow);
    let invitation = client.invitation(pb::InvitationKind::Case);
    assert!(invitation.needs_own_consent);
    assert_eq!(invitation.embargo.unwrap().end_time, owner.case(&case).embargo.unwrap().end_time);
    assert_eq!(client.act(&case, on("Accept", &invites[1])).ledger_position, None);
    for org in [&guest, &prompt, &slow] {
        assert!(!participant(&owner, &case, org).active);
    }
    client.act(&case, on("Accept", &client.invitation(pb::InvitationKind::Embargo).id));
    client.invitation(pb::InvitationKind::FullCase);
}

#[test]
fn the_owner_cannot_withdraw_and_publication_ends_the_embargo() {
    let (_world, case, owner, _, guest) = embargoed();
    assert_refused(
        owner.try_act(&case, on("Leave", "first")),
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "binds the owner",
    );
    assert_refused(
        owner.try_act(&case, on("Reject", "first-invite")),
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "binds the owner",
    );
    assert_refused(
        guest.try_act(&case, on("Remove", "first")),
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only the owner",
    );
    let mut past = propose("past", days(1));
    past["object"]["endTime"] = "2020-01-01T00:00:00Z".into();
    assert_refused(guest.try_act(&case, past.clone()), Code::FailedPrecondition, "WRONG_STATE", "has passed");
    past["object"]["endTime"] = "2040-01-01T00:00:00".into();
    assert_refused(guest.try_act(&case, past), Code::InvalidArgument, "BAD_REQUEST", "with seconds and an offset");

    guest.act(&case, on("Leave", &case));
    assert_eq!(guest.invitations().ended_embargoes, []);
    owner.act(&case, add(json!({"type": "CaseStatus", "pxaState": "pxA"})));
    assert_eq!(owner.case(&case).embargo_state, "EXITED");
    assert_eq!(
        guest.invitations().ended_embargoes,
        [pb::EndedEmbargo { case_id: case.clone(), embargo_id: "first".into() }]
    );
    assert_refused(owner.try_act(&case, propose("late", days(1))), Code::FailedPrecondition, "WRONG_STATE", "too late");
}

#[test]
fn one_that_has_gone_is_told_only_of_the_end_of_the_last_embargo_that_it_agreed_to() {
    let (_world, case, owner, _, guest) = embargoed();
    owner.act(&case, on("Remove", "first"));
    guest.act(&case, propose("second", days(30)));
    owner.act(&case, on("Add", "second"));
    for parting in [on("Reject", "second-invite"), on("Accept", "second-invite"), on("Leave", &case)] {
        guest.act(&case, parting);
        assert_eq!(guest.invitations().ended_embargoes, []);
    }
    owner.act(&case, propose("unseen", days(20)));
    owner.act(&case, on("Add", "unseen"));
    assert_eq!(guest.invitations().ended_embargoes, []);
    owner.act(&case, on("Remove", "unseen"));
    assert_eq!(guest.invitations().ended_embargoes, [pb::EndedEmbargo { case_id: case, embargo_id: "second".into() }]);
}

#[test]
fn an_offer_lapses_with_its_targets_removal_and_an_invitee_sees_no_embargo_id() {
    let (_world, case, owner, org, guest) = embargoed();
    let offer = owner.act(&case, json!({"type": "Offer", "object": case, "target": org.uri()})).id;
    owner.act(&case, on("Remove", &org.uri()));
    let again = owner.act(&case, invite(&org)).id;
    let shown = guest.invitation(pb::InvitationKind::Case).embargo.unwrap();
    assert_eq!((shown.id.as_str(), shown.terms.as_str()), ("", "the terms"));
    guest.act(&case, on("Accept", &again));
    assert_refused(guest.try_act(&case, on("Accept", &offer)), Code::FailedPrecondition, "WRONG_STATE", "not open");
}

#[test]
fn an_embargo_ends_at_its_time_and_not_before() {
    let (world, case, owner, _, _) = embargoed();
    world.pass_time(days(30) - Duration::from_secs(1));
    assert_eq!(owner.case(&case).embargo_state, "ACTIVE");
    world.pass_time(Duration::from_secs(1));
    assert_eq!(owner.case(&case).embargo_state, "EXITED");
    let tail = owner.tail(&case);
    world.pass_time(days(1));
    assert_eq!(owner.tail(&case), tail);
}
