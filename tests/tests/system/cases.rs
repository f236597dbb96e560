//! A disclosure between organisations, and the rules on who may do what.

use std::time::Duration;

use caseledger_client::system::now;
use caseledger_proto as pb;
use caseledger_tests::*;
use serde_json::{Value, json};
use tonic::Code;

pub fn invite(org: &Org) -> Value {
    invite_as_vendor(&org.uri())
}

/// The owner invites `org` as a vendor, and it accepts through `client`.
pub async fn join(owner: &Client, case: &str, org: &Org, client: &Client) {
    let id = owner.act(case, invite(org)).await.id;
    client.act(case, on("Accept", &id)).await;
}

pub fn propose(id: &str, lasting: Duration) -> Value {
    propose_until(id, now().wall + lasting)
}

/// The case without what the validations say, which comes in its own time.
pub fn unsigned(case: pb::Case) -> pb::Case {
    pb::Case { validated_position: None, manager_signed_position: None, awaited_validators: Vec::new(), ..case }
}

pub async fn participant(client: &Client, case: &str, org: &Org) -> pb::Participant {
    client.case(case).await.participants.into_iter().find(|participant| participant.actor == org.uri()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disclosure_runs_from_report_to_close_and_every_replica_agrees() {
    let cluster = Cluster::start().await;
    let mut sites = Vec::new();
    for name in ["reporter", "coordinator", "early", "late"] {
        let org = cluster.enrol_with(name, &["--validator"]).await;
        let replica = cluster.replica(&org).await;
        sites.push((replica.client(&org), org, replica));
    }
    let [reporter, coordinator, early, late] = [0, 1, 2, 3].map(|place| &sites[place].0);
    let [_, coordinator_org, early_org, late_org] = [0, 1, 2, 3].map(|place| &sites[place].1);
    let request = pb::CreateCaseRequest {
        name: "overflow".into(),
        owner: coordinator_org.uri(),
        owner_roles: vec!["coordinator".into()],
        ..Default::default()
    };
    let case = &reporter.try_create(request).await.unwrap();
    let act = async |client: &Client, activity: Value| {
        client.submit(case, &activity).await.unwrap_or_else(|status| panic!("{activity}: {status}"))
    };
    let admit = async |org: &Org, vendor: &Client| {
        act(coordinator, invite(org)).await;
        act(vendor, on("Accept", &vendor.invitation(pb::InvitationKind::Case).await.id)).await;
        let full = vendor.invitation(pb::InvitationKind::FullCase).await;
        vendor
            .ledger()
            .get_case(pb::GetCaseRequest { case_id: case.clone(), min_position: full.floor, current: false })
            .await
            .unwrap();
        act(vendor, on("Accept", &full.id)).await;
    };

    act(reporter, add(json!({"type": "VulnerabilityReport", "name": "A heap overflow"}))).await;
    admit(early_org, early).await;
    act(coordinator, propose("first", days(30))).await;
    act(reporter, on("Accept", "first-invite")).await;
    act(early, on("Accept", "first-invite")).await;
    act(coordinator, on("Add", "first")).await;
    admit(late_org, late).await;

    act(late, propose("longer", days(90))).await;
    assert_eq!(late.case(case).await.embargo_state, "REVISE");
    act(reporter, on("Accept", "longer-invite")).await;
    act(early, on("Reject", "longer-invite")).await;
    let cut_off = position(&act(coordinator, on("Add", "longer")).await.ledger_position);
    act(late, note("while the first vendor is out")).await;
    early.reaches(case, cut_off).await;
    assert!(!participant(coordinator, case, early_org).await.active);
    act(early, on("Accept", &early.invitation(pb::InvitationKind::Embargo).await.id)).await;

    for vendor in [early, late] {
        act(vendor, status(json!({"rmState": "ACCEPTED", "vfState": "Vf"}))).await;
        act(vendor, status(json!({"vfState": "VF"}))).await;
    }
    act(early, add(json!({"type": "Document", "mediaType": "application/csaf+json", "content": {"document": {"category": "csaf_security_advisory"}}}))).await;
    act(coordinator, add(json!({"type": "CaseStatus", "pxaState": "Pxa"}))).await;
    let offer = act(coordinator, json!({"type": "Offer", "object": case, "target": early_org.uri()})).await.id;
    act(early, on("Accept", &offer)).await;
    assert_refused(
        coordinator.submit(case, &invite(late_org)).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only the owner, https://early.example",
    );
    let tail = position(&act(early, on("Leave", case)).await.ledger_position);
    assert_refused(late.submit(case, &note("too late")).await, Code::FailedPrecondition, "CASE_CLOSED", "closed");

    let chain = Chain::of(&cluster.admin(), case).await;
    for (client, _, replica) in &sites {
        client.reaches(case, tail).await;
        eventually("GetCase agrees", async || client.case(case).await == cluster.admin().case(case).await).await;
        assert_eq!(client.entries(case).await, chain.entries);
        assert_eq!((client.status().await.entries_held, replica.log().lines().count()), (0, 1));
    }
    let end = late.case(case).await;
    assert_eq!((end.closed, end.owner, end.seed.unwrap().owner), (true, early_org.uri(), coordinator_org.uri()));
    assert_eq!(
        (end.embargo_state.as_str(), end.pxa_state.as_str(), end.reports[0].name.as_str()),
        ("EXITED", "Pxa", "A heap overflow")
    );
    assert_eq!(
        end.participants.iter().map(|each| each.vf_state.as_str()).collect::<Vec<_>>(),
        ["", "", "", "VF", "VF"]
    );
    for index in 1..chain.entries.len() {
        let is_first_answer = chain.entries[index].semantic_type == "accept_invite_actor_to_case";
        assert_eq!(chain.activity(index)["ledgerPosition"].is_null(), is_first_answer, "entry {index}");
    }
}

#[tokio::test]
async fn a_late_joiner_gets_the_seed_then_the_backfill_then_the_full_case_invite() {
    let (cluster, _, owner) = Cluster::with_vendor().await;
    let (case, joiner) = (Chain::with_notes(&owner, 1).await.case, cluster.enrol("joiner").await);
    let client = cluster.manager.client(&joiner);
    let mut link = Peer::connect(&client, 0).await;
    let id = owner.act(&case, invite(&joiner)).await.id;
    assert_eq!(link.heard().await, [""; 0]);
    client.act(&case, on("Accept", &id)).await;
    assert_eq!(link.heard().await, ["seed", "entry 0", "entry 1", "entry 2", "entry 3", "entry 4", "entry 5"]);
    let chain = Chain::of(&client, &case).await;
    assert_eq!(
        chain.semantic_types()[2..],
        ["invite_actor_to_case", "create_case_participant", "accept_invite_actor_to_case", "invite_actor_to_full_case"]
    );
    assert_eq!(chain.activity(5)["ledgerPosition"], json!(chain.at(4)));
}
