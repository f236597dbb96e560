//! Embargo versions, consent, and the end.

use std::time::Duration;

use caseledger_client::system::now;
use caseledger_proto as pb;
use caseledger_shared::chain::Time;
use caseledger_tests::*;
use serde_json::json;
use tonic::Code;

use crate::cases::{days, invite, join, participant, propose};

/// A case with an owner and a guest who has agreed to the embargo `first`, which is in force for 30 days.
async fn embargoed() -> (Cluster, String, Client, Org, Client) {
    let (cluster, _, owner) = Cluster::with_vendor().await;
    let (case, guest) = (owner.create("embargoed").await, cluster.enrol("guest").await);
    let client = cluster.manager.client(&guest);
    owner.act(&case, propose("first", days(30))).await;
    assert_eq!(owner.case(&case).await.embargo_state, "PROPOSED");
    owner.act(&case, on("Add", "first")).await;
    join(&owner, &case, &guest, &client).await;
    (cluster, case, owner, guest, client)
}

#[tokio::test]
async fn a_version_that_is_over_takes_no_answers_even_with_a_fresh_stamp() {
    let (_cluster, case, owner, _, guest) = embargoed().await;
    for id in ["dropped", "shorter", "cancelled"] {
        owner.act(&case, propose(id, days(20))).await;
    }
    owner.act(&case, on("Reject", "dropped")).await;
    owner.act(&case, on("Add", "shorter")).await;
    assert_refused(
        owner.try_act(&case, on("Remove", "cancelled")).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "is proposed and cannot become ended; open moves: in force; dropped; cancelled",
    );
    assert_refused(
        owner.try_act(&case, on("Reject", "shorter")).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "open moves: superseded; ended",
    );
    owner.act(&case, on("Remove", "shorter")).await;
    for (id, state) in
        [("first", "is superseded"), ("dropped", "is dropped"), ("shorter", "is ended"), ("cancelled", "is cancelled")]
    {
        for verb in ["Accept", "Reject"] {
            assert_refused(
                guest.try_act(&case, on(verb, &format!("{id}-invite"))).await,
                Code::FailedPrecondition,
                "WRONG_STATE",
                state,
            );
        }
        for verb in ["Add", "Reject", "Remove"] {
            assert_refused(
                owner.try_act(&case, on(verb, id)).await,
                Code::FailedPrecondition,
                "WRONG_STATE",
                "open moves: none",
            );
        }
    }
    let mut reused = propose("first", days(1));
    reused["id"] = "another-invite".into();
    assert_refused(owner.try_act(&case, reused).await, Code::AlreadyExists, "ID_REUSED", "first");
}

#[tokio::test]
async fn a_revision_keeps_consent_only_if_it_ends_no_later() {
    let (cluster, case, owner, guest, _) = embargoed().await;
    let (prompt, slow) = (cluster.enrol("prompt").await, cluster.enrol("slow").await);
    let invites = [owner.act(&case, invite(&prompt)).await.id, owner.act(&case, invite(&slow)).await.id];
    owner.act(&case, propose("shorter", days(10))).await;
    owner.act(&case, on("Add", "shorter")).await;
    cluster.manager.client(&prompt).act(&case, on("Accept", &invites[0])).await;
    assert!(participant(&owner, &case, &guest).await.active && participant(&owner, &case, &prompt).await.active);

    owner.act(&case, propose("longer", days(11))).await;
    owner.act(&case, on("Add", "longer")).await;
    let client = cluster.manager.client(&slow);
    let invitation = client.invitation(pb::InvitationKind::Case).await;
    assert!(invitation.needs_own_consent);
    assert_eq!(invitation.embargo.unwrap().end_time, owner.case(&case).await.embargo.unwrap().end_time);
    assert_eq!(client.act(&case, on("Accept", &invites[1])).await.ledger_position, None);
    for org in [&guest, &prompt, &slow] {
        assert!(!participant(&owner, &case, org).await.active);
    }
    client.act(&case, on("Accept", &client.invitation(pb::InvitationKind::Embargo).await.id)).await;
    client.invitation(pb::InvitationKind::FullCase).await;
}

#[tokio::test]
async fn the_owner_cannot_withdraw_and_publication_ends_the_embargo() {
    let (_cluster, case, owner, _, guest) = embargoed().await;
    assert_refused(
        owner.try_act(&case, on("Leave", "first")).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "binds the owner",
    );
    assert_refused(
        owner.try_act(&case, on("Reject", "first-invite")).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "binds the owner",
    );
    assert_refused(
        guest.try_act(&case, on("Remove", "first")).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only the owner",
    );
    let mut past = propose("past", days(1));
    past["object"]["endTime"] = "2020-01-01T00:00:00Z".into();
    assert_refused(guest.try_act(&case, past.clone()).await, Code::FailedPrecondition, "WRONG_STATE", "has passed");
    past["object"]["endTime"] = "2040-01-01T00:00:00".into();
    assert_refused(
        guest.try_act(&case, past).await,
        Code::InvalidArgument,
        "BAD_REQUEST",
        "with seconds and an offset",
    );

    guest.act(&case, on("Leave", &case)).await;
    assert_eq!(guest.invitations().await.ended_embargoes, []);
    owner.act(&case, add(json!({"type": "CaseStatus", "pxaState": "pxA"}))).await;
    assert_eq!(owner.case(&case).await.embargo_state, "EXITED");
    assert_eq!(
        guest.invitations().await.ended_embargoes,
        [pb::EndedEmbargo { case_id: case.clone(), embargo_id: "first".into() }]
    );
    assert_refused(
        owner.try_act(&case, propose("late", days(1))).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "too late",
    );
}

#[tokio::test]
async fn an_embargo_ends_once_at_its_time_even_if_that_passes_during_downtime() {
    let (mut cluster, vendor, _) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let client = replica.client(&vendor);
    for is_down in [false, true] {
        client.linked().await;
        let case = client.create("expires").await;
        let proposal = propose(&format!("brief-{is_down}"), Duration::from_secs(4));
        let end: Time = proposal["object"]["endTime"].as_str().unwrap().parse().unwrap();
        client.act(&case, proposal).await;
        client.act(&case, on("Add", &format!("brief-{is_down}"))).await;
        if is_down {
            cluster.manager.stop().await;
            eventually("the end has passed", async || now().wall > end).await;
            cluster.manager.start().await;
        }
        eventually("the embargo has ended", async || client.case(&case).await.embargo_state == "EXITED").await;
        cluster.manager.kill();
        cluster.manager.start().await;
        cluster.manager.client(&vendor).act(&case, note("afterwards")).await;
        let chain = Chain::of(&cluster.admin(), &case).await;
        assert_eq!(chain.semantic_types()[3..], ["remove_embargo_event_from_case", "add_note_to_case"]);
        assert!(chain.entries[3].received_at.parse::<Time>().unwrap() >= end);
        assert_eq!(
            (&chain.activity(3)["actor"], &chain.activity(3)["ledgerPosition"]),
            (&json!(cluster.operator.uri()), &json!(chain.at(2)))
        );
        client.reaches(&case, chain.tail()).await;
    }
}

#[tokio::test]
async fn one_that_has_gone_is_told_only_of_the_end_of_the_last_embargo_that_it_agreed_to() {
    let (_cluster, case, owner, _, guest) = embargoed().await;
    owner.act(&case, on("Remove", "first")).await;
    guest.act(&case, propose("second", days(30))).await;
    owner.act(&case, on("Add", "second")).await;
    for parting in [on("Reject", "second-invite"), on("Accept", "second-invite"), on("Leave", &case)] {
        guest.act(&case, parting).await;
        assert_eq!(guest.invitations().await.ended_embargoes, []);
    }
    owner.act(&case, propose("unseen", days(20))).await;
    owner.act(&case, on("Add", "unseen")).await;
    assert_eq!(guest.invitations().await.ended_embargoes, []);
    owner.act(&case, on("Remove", "unseen")).await;
    assert_eq!(
        guest.invitations().await.ended_embargoes,
        [pb::EndedEmbargo { case_id: case, embargo_id: "second".into() }]
    );
}

#[tokio::test]
async fn an_offer_lapses_with_its_targets_removal_and_an_invitee_sees_no_embargo_id() {
    let (_cluster, case, owner, org, guest) = embargoed().await;
    let offer = owner.act(&case, json!({"type": "Offer", "object": case, "target": org.uri()})).await.id;
    owner.act(&case, on("Remove", &org.uri())).await;
    let again = owner.act(&case, invite(&org)).await.id;
    let shown = guest.invitation(pb::InvitationKind::Case).await.embargo.unwrap();
    assert_eq!((shown.id.as_str(), shown.terms.as_str()), ("", "the terms"));
    guest.act(&case, on("Accept", &again)).await;
    assert_refused(
        guest.try_act(&case, on("Accept", &offer)).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "not open",
    );
}
