//! An act is refused unless it would have the effect that its sender meant.

use caseledger_client::{files::read_key, system::now};
use caseledger_shared::{identity::proof, json::Canonical};
use caseledger_tests::*;
use serde_json::{Value, json};
use tonic::Code;

use crate::cases::{days, join, propose, status};

fn with(mut activity: Value, name: &str, value: Value) -> Value {
    activity[name] = value;
    activity
}

#[tokio::test]
async fn addressing_may_say_only_that_everyone_reads_it() {
    let (cluster, _, owner) = Cluster::with_vendor().await;
    let case = owner.create("addressed").await;
    let [one, two] = [cluster.enrol("one").await, cluster.enrol("two").await];
    for org in [&one, &two] {
        join(&owner, &case, org, &cluster.manager.client(org)).await;
    }
    let before = owner.tail(&case).await;
    for name in ["to", "cc", "bto", "bcc", "audience"] {
        let refused = [
            (with(note("psst"), name, json!(one.uri())), "all would read it, https://two.example among them"),
            (add(json!({"type": "Note", name: [{"id": two.uri()}]})), "https://one.example among them"),
            (with(note("psst"), name, json!([case, "https://press.example"])), "is no active participant"),
            (with(note("psst"), name, json!(7)), "must be an id"),
        ];
        for (activity, says) in refused {
            assert_refused(owner.try_act(&case, activity).await, Code::InvalidArgument, "BAD_ACTIVITY", says);
        }
    }
    assert_eq!(owner.tail(&case).await, before);
    let everyone = [
        json!(case),
        json!(format!("{case}/participants")),
        json!(cluster.operator.uri()),
        json!([one.uri(), two.uri()]),
    ];
    for to in everyone {
        owner.act(&case, with(note("for all"), "to", to)).await;
    }
}

#[tokio::test]
async fn a_member_that_would_have_no_effect_is_refused_with_the_way_to_say_it() {
    let (_cluster, vendor, owner) = Cluster::with_vendor().await;
    let case = owner.create("meant").await;
    owner.act(&case, propose("first", days(30))).await;
    let before = owner.tail(&case).await;
    let refused = [
        (status(json!({"rmState": "VALID", "caseStatus": {"pxaState": "Pxa"}})), "Add(CaseStatus)"),
        (status(json!({"rmState": "VALID", "context": "CVE-2027-0001"})), "for the whole case"),
        (with(status(json!({"rmState": "VALID"})), "target", json!("CVE-2027-0001")), "for the whole case"),
        (add(json!({"type": "CaseStatus", "pxaState": "Pxa", "context": "CVE-2027-0001"})), "for the whole case"),
        (add(json!({"type": "CaseStatus", "pxaState": "pxa", "emState": "ACTIVE"})), "Add(EmbargoEvent)"),
        (add(json!({"type": "Note", "vfState": "VF"})), "Add(ParticipantStatus)"),
        (with(note("out"), "pxaState", json!("Pxa")), "Add(CaseStatus)"),
        (add(json!({"type": "EmbargoEvent", "id": "first", "endTime": "2099-01-01T00:00:00Z"})), "cannot change that"),
    ];
    for (activity, says) in refused {
        assert_refused(owner.try_act(&case, activity).await, Code::InvalidArgument, "BAD_ACTIVITY", says);
    }
    let misspelt = add(json!({"type": "as:Participant_Status", "rmState": "VALID"}));
    assert_refused(owner.try_act(&case, misspelt).await, Code::InvalidArgument, "UNKNOWN_ACT", "ParticipantStatus");
    assert_eq!(owner.tail(&case).await, before);

    let nested = json!({"pxaState": "pxa", "emState": "PROPOSED"});
    let own = json!({"rmState": "VALID", "context": case, "attributedTo": vendor.uri(), "caseStatus": nested});
    owner.act(&case, status(own)).await;
    assert_eq!(owner.case(&case).await.participants[1].rm_state, "VALID");
}

#[tokio::test]
async fn a_time_in_an_act_is_rfc_3339_within_the_limits() {
    let (_cluster, vendor, owner) = Cluster::with_vendor().await;
    let case = owner.create("timed").await;
    for time in [
        "2090-03-01T12Z",
        "2090-03-01T12:00Z",
        "20900301T120000Z",
        "2090-03-01T12:00:00+02",
        "2090-03-01T12:00:00Z[UTC]",
    ] {
        let mut proposal = propose("odd", days(1));
        proposal["object"]["endTime"] = time.into();
        for activity in [proposal, with(note(""), "published", time.into())] {
            assert_refused(owner.try_act(&case, activity).await, Code::InvalidArgument, "BAD_ACTIVITY", "RFC 3339");
        }
    }
    let far = with(note(""), "published", json!("9999-12-31T23:59:59Z"));
    assert_refused(owner.try_act(&case, far).await, Code::InvalidArgument, "BAD_ACTIVITY", "past the limit");

    let act =
        Canonical::of(&crate::keys::complete_note(&case, &vendor, "urn:proved", owner.tail(&case).await)).unwrap();
    let key = read_key(&vendor.folder.join("signing.key")).unwrap();
    let created = |time: &str| {
        proof::sign(&act.json().object().unwrap(), &key, Some(Canonical::of(&time).unwrap().json())).into_string()
    };
    let refused = owner.submit(&case, &created("garbage")).await;
    assert_eq!(refused.as_ref().map_err(|status| status.message().contains("`created` must be a time")), Err(true));
    owner.submit(&case, &created(&now().wall.to_string())).await.unwrap();
}
