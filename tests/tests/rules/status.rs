//! The states of a report, a fix and a case.

use caseledger_proto as pb;
use caseledger_tests::{add, assert_refused, status};
use serde_json::json;
use tonic::Code;

use crate::world::World;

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

#[test]
fn every_move_that_a_machine_allows_is_accepted_and_every_other_is_refused_with_the_open_ones() {
    let (_world, _, client) = World::with_vendor();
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
                .unwrap();
            if machine == "vfState" {
                client.act(&case, status(json!({"rmState": "DEFERRED"})));
            }
            client.act(&case, set(from));
            let result = client.try_act(&case, set(to));
            if *from == "CLOSED" {
                assert_refused(result, Code::FailedPrecondition, "CASE_CLOSED", "closed");
            } else if from == to || open.split(", ").any(|state| state == *to) {
                result.unwrap();
                let mut shown = client.case(&case);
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

#[test]
fn a_status_needs_its_role_its_order_and_todays_spelling() {
    let (world, vendor, client) = World::with_vendor();
    let roles = vec!["vendor".into(), "DEPLOYER".into()];
    let (case, roleless) = (
        client
            .try_create(pb::CreateCaseRequest { name: "both".into(), owner_roles: roles, ..Default::default() })
            .unwrap(),
        client.create("none"),
    );
    assert_refused(
        client.try_act(&roleless, status(json!({"vfState": "Vf"}))),
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only a vendor",
    );
    assert_refused(
        client.try_act(&roleless, status(json!({"dState": "D"}))),
        Code::PermissionDenied,
        "NOT_ALLOWED",
        "only a deployer",
    );
    assert_refused(
        client.try_act(&case, status(json!({"vfState": "VF"}))),
        Code::FailedPrecondition,
        "WRONG_STATE",
        "accepted or deferred",
    );
    assert_refused(
        client.try_act(&case, status(json!({"dState": "D"}))),
        Code::FailedPrecondition,
        "WRONG_STATE",
        "first mark the fix ready",
    );
    let about_another = status(json!({"rmState": "VALID", "attributedTo": world.operator.uri()}));
    assert_refused(client.try_act(&case, about_another), Code::PermissionDenied, "NOT_ALLOWED", "its own status");
    assert_refused(
        client.try_act(&case, status(json!({"rmState": "valid"}))),
        Code::InvalidArgument,
        "BAD_ACTIVITY",
        "one of RECEIVED, VALID",
    );
    for older in ["vfdState", "rm", "vfd", "pxa", "rm_state", "pxaState"] {
        assert_refused(
            client.try_act(&case, status(json!({"rmState": "VALID", older: "VFd"}))),
            Code::InvalidArgument,
            "BAD_ACTIVITY",
            "takes `rmState`, `vfState` and `dState`",
        );
    }
    assert_refused(
        client.try_act(&case, add(json!({"type": "CaseStatus", "pxa": {"state": "Pxa"}}))),
        Code::InvalidArgument,
        "BAD_ACTIVITY",
        "takes `pxaState`",
    );
    client.act(
        &case,
        status(json!({"rmState": "ACCEPTED", "vfState": "VF", "dState": "D", "attributedTo": vendor.uri()})),
    );
    assert_eq!(client.tail(&case).index, 1);
}
