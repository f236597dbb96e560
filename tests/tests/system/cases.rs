//! A disclosure between organisations, and the rules on who may do what.

use std::time::Duration;

use caseledger_client::system::now;
use caseledger_proto as pb;
use caseledger_tests::*;
use serde_json::{Value, json};
use tonic::Code;

pub fn invite(org: &Org) -> Value {
    json!({"type": "Invite", "object": org.uri(), "roles": ["vendor"]})
}

/// The owner invites `org` as a vendor, and it accepts through `client`.
pub async fn join(owner: &Client, case: &str, org: &Org, client: &Client) {
    let id = owner.act(case, invite(org)).await.id;
    client.act(case, on("Accept", &id)).await;
}

/// Proposes the embargo `id`, whose Invite is `<id>-invite`.
pub fn propose(id: &str, lasting: Duration) -> Value {
    let embargo = json!({"type": "EmbargoEvent", "id": id, "endTime": (now().wall + lasting).to_string(), "content": "the terms"});
    json!({"type": "Invite", "id": format!("{id}-invite"), "object": embargo})
}

pub fn days(count: u64) -> Duration {
    Duration::from_secs(count * 86_400)
}

pub fn status(states: Value) -> Value {
    let mut object = states;
    object["type"] = "ParticipantStatus".into();
    add(object)
}

/// The case without what the validations say, which comes in its own time.
pub fn unsigned(case: pb::Case) -> pb::Case {
    pb::Case { validated_position: None, manager_signed_position: None, awaited_validators: Vec::new(), ..case }
}

fn in_words(state: &str) -> String {
    match state {
        "vf" => "unaware".into(),
        "Vf" => "aware".into(),
        "VF" => "ready".into(),
        "d" => "not deployed".into(),
        "D" => "deployed".into(),
        "pxa" => "not public".into(),
        _ if state.eq_ignore_ascii_case("pxa") => {
            let known = [('P', "public"), ('X', "exploit public"), ('A', "attacks seen")];
            let known = known.iter().filter(|(letter, _)| state.contains(*letter));
            known.map(|(_, words)| *words).collect::<Vec<_>>().join(", ")
        }
        _ => state.to_lowercase(),
    }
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

#[tokio::test]
async fn only_a_reply_to_the_full_case_invite_can_be_refused_for_its_stamp() {
    let (cluster, _, owner) = Cluster::with_vendor().await;
    let (case, joiner) = (owner.create("floor").await, cluster.enrol("joiner").await);
    let client = cluster.manager.client(&joiner);
    join(&owner, &case, &joiner, &client).await;
    let (full, chain) = (client.invitation(pb::InvitationKind::FullCase).await, Chain::of(&client, &case).await);
    let floor = position(&full.floor);
    let stamped = async |mut activity: Value, stamp| {
        activity["ledgerPosition"] = json!(stamp);
        client.submit(&case, &activity).await
    };
    for verb in ["Accept", "TentativeReject", "Reject"] {
        assert_refused(
            stamped(on(verb, &full.id), chain.at(2)).await,
            Code::FailedPrecondition,
            "BELOW_FLOOR",
            "stamped at entry 2, but the Invite's floor is entry 3",
        );
        let split = caseledger_shared::chain::Position { index: 4, ..floor };
        assert_refused(
            stamped(on(verb, &full.id), split).await,
            Code::FailedPrecondition,
            "BELOW_FLOOR",
            "not in the ledger",
        );
    }
    owner.act(&case, propose("embargo", days(1))).await;
    for lagging in
        [note("lags"), on("Accept", "embargo-invite"), propose("own", days(2)), status(json!({"vfState": "Vf"}))]
    {
        assert_eq!(stamped(lagging, chain.at(0)).await.unwrap().standing(), pb::Standing::Lag);
    }
    for (verb, state) in [("TentativeReject", "INVALID"), ("Accept", "VALID"), ("Reject", "CLOSED")] {
        stamped(on(verb, &full.id), floor).await.unwrap();
        assert_eq!(participant(&owner, &case, &joiner).await.rm_state, state);
    }
    assert_eq!(participant(&owner, &case, &joiner).await.membership, "LEFT");
}

#[tokio::test]
async fn every_move_that_a_machine_allows_is_accepted_and_every_other_is_refused_with_the_open_ones() {
    let (_cluster, _, client) = Cluster::with_vendor().await;
    let open_moves: [(&str, &[(&str, &str)]); 4] = [
        (
            "rmState",
            &[
                ("RECEIVED", "VALID, INVALID, CLOSED, ACCEPTED, DEFERRED"),
                ("INVALID", "VALID, CLOSED, ACCEPTED, DEFERRED"),
                ("VALID", "ACCEPTED, DEFERRED, CLOSED"),
                ("ACCEPTED", "DEFERRED, CLOSED"),
                ("DEFERRED", "ACCEPTED, CLOSED"),
                ("CLOSED", "none"),
            ],
        ),
        ("vfState", &[("vf", "Vf, VF"), ("Vf", "VF"), ("VF", "none")]),
        ("dState", &[("d", "D"), ("D", "none")]),
        (
            "pxaState",
            &[
                ("pxa", "Pxa, pXa, pxA, PXa, PxA, pXA, PXA"),
                ("Pxa", "PXa, PxA, PXA"),
                ("pXa", "PXa, pXA, PXA"),
                ("pxA", "PxA, pXA, PXA"),
                ("PXa", "PXA"),
                ("PxA", "PXA"),
                ("pXA", "PXA"),
                ("PXA", "none"),
            ],
        ),
    ];
    for (machine, states) in open_moves {
        let set = |state: &str| {
            add(json!({"type": if machine == "pxaState" { "CaseStatus" } else { "ParticipantStatus" }, machine: state}))
        };
        for ((from, open), (to, _)) in states.iter().flat_map(|from| states.iter().map(move |to| (from, to))) {
            let role = if machine == "dState" { "deployer" } else { "vendor" };
            let case = client
                .try_create(pb::CreateCaseRequest {
                    name: machine.into(),
                    owner_roles: vec![role.into()],
                    ..Default::default()
                })
                .await
                .unwrap();
            if machine == "vfState" {
                client.act(&case, status(json!({"rmState": "DEFERRED"}))).await;
            }
            client.act(&case, set(from)).await;
            let result = client.try_act(&case, set(to)).await;
            if *from == "CLOSED" {
                assert_refused(result, Code::FailedPrecondition, "CASE_CLOSED", "closed");
            } else if from == to || open.split(", ").any(|state| state == *to) {
                result.unwrap();
                let mut shown = client.case(&case).await;
                let own = shown.participants.remove(1);
                assert!([own.rm_state, own.vf_state, own.d_state, shown.pxa_state].contains(&to.to_string()));
            } else {
                let open = open.split(", ").map(in_words).collect::<Vec<_>>().join("; ");
                let says = format!(" is {} and cannot become {}; open moves: {open}", in_words(from), in_words(to));
                assert_refused(result, Code::FailedPrecondition, "WRONG_STATE", &says);
            }
        }
    }
}

#[tokio::test]
async fn a_status_needs_its_role_its_order_and_todays_spelling() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let roles = vec!["vendor".into(), "DEPLOYER".into()];
    let (case, roleless) = (
        client
            .try_create(pb::CreateCaseRequest { name: "both".into(), owner_roles: roles, ..Default::default() })
            .await
            .unwrap(),
        client.create("none").await,
    );
    assert_refused(
        client.try_act(&roleless, status(json!({"vfState": "Vf"}))).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only a vendor",
    );
    assert_refused(
        client.try_act(&roleless, status(json!({"dState": "D"}))).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only a deployer",
    );
    assert_refused(
        client.try_act(&case, status(json!({"vfState": "VF"}))).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "accepted or deferred",
    );
    assert_refused(
        client.try_act(&case, status(json!({"dState": "D"}))).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "first mark the fix ready",
    );
    let about_another = status(json!({"rmState": "VALID", "attributedTo": cluster.operator.uri()}));
    assert_refused(client.try_act(&case, about_another).await, Code::PermissionDenied, "NOT_ALLOWED", "its own status");
    assert_refused(
        client.try_act(&case, status(json!({"rmState": "valid"}))).await,
        Code::InvalidArgument,
        "BAD_ACTIVITY",
        "one of RECEIVED, VALID",
    );
    for older in ["vfdState", "rm", "vfd", "pxa", "rm_state", "pxaState"] {
        assert_refused(
            client.try_act(&case, status(json!({"rmState": "VALID", older: "VFd"}))).await,
            Code::InvalidArgument,
            "BAD_ACTIVITY",
            "takes `rmState`, `vfState` and `dState`",
        );
    }
    assert_refused(
        client.try_act(&case, add(json!({"type": "CaseStatus", "pxa": {"state": "Pxa"}}))).await,
        Code::InvalidArgument,
        "BAD_ACTIVITY",
        "takes `pxaState`",
    );
    client
        .act(
            &case,
            status(json!({"rmState": "ACCEPTED", "vfState": "VF", "dState": "D", "attributedTo": vendor.uri()})),
        )
        .await;
    assert_eq!(client.tail(&case).await.index, 1);
}

#[tokio::test]
async fn the_managers_own_acts_are_refused_from_submit_whoever_sends_them() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (case, joiner) = (owner.create("own acts").await, cluster.enrol("joiner").await);
    join(&owner, &case, &joiner, &cluster.manager.client(&joiner)).await;
    owner.act(&case, propose("embargo", days(1))).await;
    owner.act(&case, on("Add", "embargo")).await;
    let chain = Chain::of(&owner, &case).await;
    let copy =
        |index: usize, verb: &str| json!({"type": verb, "object": chain.activity(index)["object"], "to": vendor.uri()});
    for client in [&owner, &cluster.admin()] {
        for activity in [copy(0, "Create"), copy(2, "Add"), copy(2, "Update"), copy(4, "Invite")] {
            assert_refused(
                client.try_act(&case, activity).await,
                Code::PermissionDenied,
                "NOT_ALLOWED",
                "the manager writes",
            );
        }
    }
    assert_refused(
        cluster.admin().try_act(&case, on("Remove", "embargo")).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "of its own accord",
    );
    let mut squatter = note("takes the manager's next id");
    squatter["id"] = format!("{case}/manager/9").into();
    assert_refused(owner.try_act(&case, squatter).await, Code::PermissionDenied, "NOT_ALLOWED", "are the manager's");
    assert_eq!(owner.tail(&case).await, chain.tail());
}

#[tokio::test]
async fn membership_follows_its_rules() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, stranger) = (cluster.enrol("guest").await, Org::new(cluster.root.path(), "stranger", &[]));
    let (case, client) = (owner.create("members").await, cluster.manager.client(&guest));
    let private = pb::CreateCaseRequest { name: "report".into(), owner: cluster.operator.uri(), ..Default::default() };
    assert_refused(client.try_create(private).await, Code::PermissionDenied, "NOT_ALLOWED", "does not take reports");
    assert_refused(
        owner.try_act(&case, invite(&stranger)).await,
        Code::FailedPrecondition,
        "UNKNOWN_OBJECT",
        "not enrolled",
    );

    let declined = owner.act(&case, invite(&guest)).await.id;
    assert_eq!(client.act(&case, on("Reject", &declined)).await.ledger_position, None);
    assert_refused(client.try_act(&case, on("Accept", &declined)).await, Code::NotFound, "CASE_NOT_FOUND", "");
    join(&owner, &case, &guest, &client).await;
    assert_refused(
        owner.try_act(&case, invite(&guest)).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "has joined already",
    );
    assert_refused(
        client.try_act(&case, on("Remove", &vendor.uri())).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only the owner",
    );
    assert_refused(
        owner.try_act(&case, on("Remove", &cluster.operator.uri())).await,
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "neither",
    );

    let offer = owner.act(&case, json!({"type": "Offer", "object": case, "target": guest.uri()})).await.id;
    assert_refused(
        owner.try_act(&case, on("Accept", &offer)).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "not open",
    );
    client.act(&case, on("Reject", &offer)).await;
    assert_refused(
        client.try_act(&case, on("Accept", &offer)).await,
        Code::FailedPrecondition,
        "WRONG_STATE",
        "not open",
    );
    let mut replayed = status(json!({"rmState": "VALID"}));
    replayed["id"] = offer.into();
    assert_refused(
        client.try_act(&case, replayed).await,
        Code::AlreadyExists,
        "ID_REUSED",
        "the case has already used",
    );

    owner
        .act(
            &case,
            json!({"type": "Remove", "object": {"type": "CaseParticipant", "id": format!("{case}/participants/2")}}),
        )
        .await;
    assert_refused(client.try_act(&case, note("removed")).await, Code::PermissionDenied, "NOT_ACTIVE", "not active");
    join(&owner, &case, &guest, &client).await;
    assert!(participant(&client, &case, &guest).await.active);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_participant_past_the_limit_is_refused() {
    let (cluster, _, owner) = Cluster::with_vendor().await;
    let (case, actors) = (owner.create("crowded").await, cluster.enrol_crowd(2000).await);
    let stamp = owner.tail(&case).await;
    let invite = |(actor, _): &(caseledger_shared::identity::Identity, _)| {
        Client::request(
            &case,
            &json!({"type": "Invite", "object": actor.actor(), "roles": ["vendor"], "ledgerPosition": stamp}),
        )
    };
    let mut results = owner.submit_all(actors.iter().map(invite).collect()).await.unwrap();
    assert!(
        matches!(results.pop(), Some(pb::submit_result::Outcome::Refusal(refusal)) if refusal.message.contains("limit of 2000 participants"))
    );
    assert!(results.iter().all(|result| matches!(result, pb::submit_result::Outcome::Receipt(_))));
    assert_eq!(owner.case(&case).await.participants.len(), 2001, "with the manager");
}
