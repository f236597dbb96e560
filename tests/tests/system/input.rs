//! Bad input gets a clear refusal, and good input comes back as it was sent.

use caseledger_proto::{self as pb, case_ledger_entry::Payload, submit_request::Body};
use caseledger_tests::*;
use prost_types::{Struct, Value, value::Kind};
use serde_json::json;
use tonic::Code;

#[tokio::test]
async fn malformed_activities_are_refused_with_the_place_and_leave_no_entry() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let case = replica.client(&vendor).create("strict").await;
    let stamp = json!(direct.tail(&case).await);
    let note_with = |member: &str| format!(r#"{{"type":"Add","object":{{"type":"Note"}},{member}}}"#);
    let table = [
        (
            "{\n  \"type\": \"Add\",\n  \"object\": {\"type\": Note}\n}".into(),
            "BAD_JSON",
            r#"line 3 column 22, in "/object/type""#,
        ),
        (note_with(r#""a":{"b":1,"\u0062":2}"#), "BAD_JSON", r#""b" is repeated, at line 1 column 51, in "/a""#),
        (note_with(r#""a":["\ud800"]"#), "BAD_JSON", "lone surrogate"),
        (note_with(r#""a":9007199254740992"#), "BAD_JSON", "beyond the limit of 2^53 - 1"),
        (note_with(r#""a":-0.1e17"#), "BAD_JSON", "beyond the limit of 2^53 - 1"),
        ("[]".into(), "BAD_ACTIVITY", "a JSON object"),
        (
            note_with(r#""actor":"https://other.example""#),
            "BAD_ACTIVITY",
            "the token is that of https://vendor.example",
        ),
        (note_with(r#""context":"urn:other""#), "BAD_ACTIVITY", "but the act is sent to"),
        (
            note_with(&format!(r#""published":"last week","ledgerPosition":{stamp}"#)),
            "BAD_ACTIVITY",
            "`published` must be a time",
        ),
        (note_with(r#""id":"a\nb""#), "BAD_ACTIVITY", "control character"),
        (note_with(r#""id":7"#), "BAD_ACTIVITY", "`id` must be a string"),
        (note_with(r#""proof":{}"#), "BAD_PROOF", "must state its own `id`"),
        (note_with(r#""ledger_position":{}"#), "BAD_STAMP", r#""ledger_position" is not where a stamp goes"#),
        (note_with(r#""ledgerPosition":{"log_index":0}"#), "BAD_STAMP", r#"has a member "log_index""#),
        (note_with(r#""ledgerPosition":{"logIndex":"0","entryHash":""}"#), "BAD_STAMP", "not a whole number"),
        (note_with(r#""ledgerPosition":null"#), "BAD_STAMP", "not an object"),
        (json!({"type": "add", "object": {"type": "Note"}}).to_string(), "UNKNOWN_ACT", "the nearest are Add(Note)"),
        (add(json!({"type": "note"})).to_string(), "UNKNOWN_ACT", r#"write "Note""#),
        (json!({"type": "Remove", "object": {"type": "Note"}}).to_string(), "UNKNOWN_ACT", "the nearest are"),
        (add(json!({"content": "untyped"})).to_string(), "BAD_ACTIVITY", "`type`"),
    ];
    for client in [&direct, &replica.client(&vendor)] {
        for (text, reason, says) in &table {
            assert_refused(client.submit(&case, text).await, Code::InvalidArgument, reason, says);
        }
        assert_refused(client.submit("case 1", &note("")).await, Code::InvalidArgument, "BAD_REQUEST", "not a case id");
    }
    assert_eq!(direct.tail(&case).await.index, 0);
}

fn nested_struct(levels: usize) -> Struct {
    let wrap = |inner| Struct { fields: [("a".to_owned(), Value { kind: Some(Kind::StructValue(inner)) })].into() };
    (1..levels).fold(Struct::default(), |inner, _| wrap(inner))
}

#[tokio::test]
async fn the_limits_on_size_and_nesting_are_named_wherever_they_bite() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let client = replica.client(&vendor);
    let case = client.create("limits").await;
    let nested =
        |levels| add(json!({"type": "Note", "content": (3..levels).fold(json!({}), |inner, _| json!({"a": inner}))}));
    let as_struct = |levels| pb::SubmitRequest {
        case_id: case.clone(),
        body: Some(Body::Activity(nested_struct(levels))),
        exact: false,
    };
    for client in [&direct, &client] {
        assert_refused(client.try_act(&case, nested(31)).await, Code::InvalidArgument, "TOO_DEEP", "limit of 30");
        for levels in [31, 60] {
            assert_refused(
                client.ledger().submit(as_struct(levels)).await,
                Code::InvalidArgument,
                "TOO_DEEP",
                "limit of 30",
            );
        }
        assert_refused(client.submit_all(vec![as_struct(60)]).await, Code::InvalidArgument, "TOO_DEEP", "limit of 30");
        for bytes in [3 << 20, 9 << 20] {
            assert_refused(
                client.try_act(&case, note(&"x".repeat(bytes))).await,
                Code::InvalidArgument,
                "TOO_LARGE",
                "3 MiB",
            );
        }
        let huge = Client::request(&case, &"x".repeat(9 << 20));
        assert_refused(client.submit_all(vec![huge]).await, Code::InvalidArgument, "TOO_LARGE", "8 MiB");
    }

    // What is just inside the limits reaches a client with default settings, as a Struct where that fits.
    client.act(&case, nested(30)).await;
    client.act(&case, note(&"x".repeat((3 << 20) - 1000))).await;
    client.act(&case, add(json!({"type": "Document", "content": vec![0; 500_000]}))).await;
    let entries = client.try_replay(pb::ReplayRequest { case_id: case, ..Default::default() }).await.unwrap();
    let is_struct = |entry: &pb::CaseLedgerEntry| matches!(entry.payload, Some(Payload::PayloadSnapshot(_)));
    assert_eq!(entries.iter().map(is_struct).collect::<Vec<_>>(), [true, true, true, false]);
}

#[tokio::test]
async fn an_activity_comes_back_with_every_member_and_value() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let client = replica.client(&vendor);
    let case = client.create("verbatim").await;
    let content = json!({"text": "é 漢字 😀 \u{0} \u{1b}[31m \u{7f} \u{2028} \"\\/", "\u{e000}": [0.1, -5, 1e-7, null, true, {}, []], "😀": 9007199254740991_u64});
    let sent = add(json!({"type": "Document", "content": content}));
    let saved_on_windows =
        format!("\u{feff}{}\r\n", serde_json::to_string_pretty(&sent).unwrap().replace('\n', "\r\n"));
    client.submit(&case, &saved_on_windows).await.unwrap();
    let chain = Chain::of(&direct, &case).await;
    assert_eq!(chain.activity(1)["object"], sent["object"]);

    // As a Struct it hashes the same, so nothing is lost in either direction.
    let snapshots = client.try_replay(pb::ReplayRequest { case_id: case, ..Default::default() }).await.unwrap();
    assert!(matches!(snapshots[1].payload, Some(Payload::PayloadSnapshot(_))));
    assert_eq!(client.deliver(&snapshots[1]).await, pb::Outcome::AlreadyStored);
}

/// What each is, a request, and the reason for which it is refused.
pub fn past_each_limit(case: &str) -> Vec<(&'static str, pb::SubmitRequest, &'static str)> {
    let as_struct =
        |activity| pb::SubmitRequest { case_id: case.into(), body: Some(Body::Activity(activity)), exact: false };
    let values =
        vec![
            Value { kind: Some(Kind::StructValue(Struct { fields: [(String::new(), Value::default())].into() })) };
            200_000
        ];
    let list = Value { kind: Some(Kind::ListValue(prost_types::ListValue { values })) };
    vec![
        ("a large activity", Client::request(case, &note(&"x".repeat(3 << 20))), "TOO_LARGE"),
        ("a large message", Client::request(case, &"x".repeat(9 << 20)), "TOO_LARGE"),
        ("deep JSON", Client::request(case, &"[".repeat(1 << 20)), "TOO_DEEP"),
        ("a deep Struct", as_struct(nested_struct(60)), "TOO_DEEP"),
        ("a Struct of 200,000 objects", as_struct(Struct { fields: [("a".into(), list)].into() }), "TOO_LARGE"),
    ]
}

#[tokio::test]
async fn a_message_that_would_unfold_into_much_memory_is_refused_before_it_does() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let (_, request, reason) = past_each_limit(&client.create("limits").await).pop().unwrap();
    assert_refused(client.ledger().submit(request.clone()).await, Code::InvalidArgument, reason, "100,000 values");
    assert_refused(client.submit_all(vec![request]).await, Code::InvalidArgument, reason, "100,000 values");
    assert!(cluster.manager.memory_kib("VmHWM") < 100 << 10);
}
