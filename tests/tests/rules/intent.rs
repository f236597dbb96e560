//! An act is refused unless it would have the effect that its sender meant.

use caseledger_shared::{identity::proof, json::Canonical};
use caseledger_tests::{add, assert_refused, days, note, status};
use serde_json::{Value, json};
use tonic::Code;

use crate::world::{START, World, join, propose};

fn with(mut activity: Value, name: &str, value: Value) -> Value {
    activity[name] = value;
    activity
}

#[test]
fn addressing_may_say_only_that_everyone_reads_it() {
    let (world, _, owner) = World::with_vendor();
    let case = owner.create("addressed");
    let [one, two] = [world.enrol("one"), world.enrol("two")];
    for org in [&one, &two] {
        join(&owner, &case, org, &world.client(org));
    }
    let before = owner.tail(&case);
    for name in ["to", "cc", "bto", "bcc", "audience"] {
        let refused = [
            (with(note("psst"), name, json!(one.uri())), "all would read it, https://two.example among them"),
            (add(json!({"type": "Note", name: [{"id": two.uri()}]})), "https://one.example among them"),
            (with(note("psst"), name, json!([case, "https://press.example"])), "is no active participant"),
            (with(note("psst"), name, json!(7)), "must be an id"),
        ];
        for (activity, says) in refused {
            assert_refused(owner.try_act(&case, activity), Code::InvalidArgument, "BAD_ACTIVITY", says);
        }
    }
    assert_eq!(owner.tail(&case), before);
    let everyone = [
        json!(case),
        json!(format!("{case}/participants")),
        json!(world.operator.uri()),
        json!([one.uri(), two.uri()]),
    ];
    for to in everyone {
        owner.act(&case, with(note("for all"), "to", to));
    }
}

#[test]
fn a_member_that_would_have_no_effect_is_refused_with_the_way_to_say_it() {
    let (_world, vendor, owner) = World::with_vendor();
    let case = owner.create("meant");
    owner.act(&case, propose("first", days(30)));
    let before = owner.tail(&case);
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
        assert_refused(owner.try_act(&case, activity), Code::InvalidArgument, "BAD_ACTIVITY", says);
    }
    let misspelt = add(json!({"type": "as:Participant_Status", "rmState": "VALID"}));
    assert_refused(owner.try_act(&case, misspelt), Code::InvalidArgument, "UNKNOWN_ACT", "ParticipantStatus");
    assert_eq!(owner.tail(&case), before);

    let nested = json!({"pxaState": "pxa", "emState": "PROPOSED"});
    let own = json!({"rmState": "VALID", "context": case, "attributedTo": vendor.uri(), "caseStatus": nested});
    owner.act(&case, status(own));
    assert_eq!(owner.case(&case).participants[1].rm_state, "VALID");
}

#[test]
fn a_time_in_an_act_is_rfc_3339_within_the_limits() {
    let (_world, vendor, owner) = World::with_vendor();
    let case = owner.create("timed");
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
            assert_refused(owner.try_act(&case, activity), Code::InvalidArgument, "BAD_ACTIVITY", "RFC 3339");
        }
    }
    let far = with(note(""), "published", json!("9999-12-31T23:59:59Z"));
    assert_refused(owner.try_act(&case, far), Code::InvalidArgument, "BAD_ACTIVITY", "past the limit");

    let whole = json!({"type": "Add", "object": {"type": "Note"}, "id": "urn:proved", "actor": vendor.uri(), "context": case,
        "published": "2027-01-01T00:00:00Z", "ledgerPosition": owner.tail(&case)});
    let act = Canonical::of(&whole).unwrap();
    let created = |time: &str| {
        proof::sign(&act.json().object().unwrap(), vendor.identity.key(), Some(Canonical::of(&time).unwrap().json()))
            .into_string()
    };
    let refused = owner.submit(&case, &created("garbage"));
    assert_eq!(refused.as_ref().map_err(|status| status.message().contains("`created` must be a time")), Err(true));
    owner.submit(&case, &created(&START.to_string())).unwrap();
}
