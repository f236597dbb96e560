//! What one actor may take of a node.

use caseledger_proto as pb;
use caseledger_shared::refusal::Result;
use caseledger_tests::*;
use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;
use tonic::Code;

#[tokio::test]
async fn an_actor_at_its_limit_of_streams_is_told_to_retry_and_others_are_served() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let (case, mut open) = (client.create("crowded").await, Vec::new());
    for _ in 0..512 {
        open.push(client.follow(&case).await);
    }
    assert_refused(client.try_case(&case).await, Code::ResourceExhausted, "RATE_LIMITED", "512 open calls");
    cluster.admin().case(&case).await;
    open.pop();
    eventually("a call is taken again", async || client.try_case(&case).await.is_ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_large_messages_on_one_connection_all_get_through_and_idle_streams_keep_none() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let (case, padded) = (client.create("large").await, |bytes| "x".repeat(bytes));
    let large = padded(1 << 20);
    for answer in soon("the answers", join_all((0..100).map(|_| client.submit(&case, &large)))).await {
        assert_refused(answer, Code::InvalidArgument, "BAD_JSON", "");
    }
    let (request, mut idle) =
        (pb::SubmitStreamRequest { acts: vec![Client::request(&case, &padded(7 << 20))] }, Vec::new());
    for _ in 0..40 {
        let requests = stream::iter([request.clone()]).chain(stream::pending());
        let mut answers = client.ledger().submit_stream(requests).await.unwrap().into_inner();
        soon("the answer", answers.message()).await.unwrap();
        idle.push(answers);
    }
    eventually("they hold nothing", async || cluster.manager.metric(&cluster.operator, "message_bytes").await == 0.0)
        .await;
    assert!(cluster.manager.memory_kib("VmRSS") < 200 << 10, "the idle streams keep their messages");
}

#[tokio::test]
async fn a_participant_cannot_grow_a_case_without_end_and_can_always_leave() {
    let (cluster, _, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("capped").await);
    let client = cluster.manager.client(&guest);
    crate::cases::join(&owner, &case, &guest, &client).await;
    let mut status = add(json!({"type": "ParticipantStatus", "vfState": "Vf"}));
    status["ledgerPosition"] = json!(client.tail(&case).await);
    client.submit_all(vec![Client::request(&case, &status); 1000]).await.unwrap();
    assert_refused(client.submit(&case, &status).await, Code::FailedPrecondition, "CASE_LIMIT", "1000 acts");
    client.act(&case, note("notes still go")).await;
    client.act(&case, on("Leave", &case)).await;
}

#[tokio::test]
async fn strangers_who_flood_a_node_with_manifests_do_not_keep_out_an_actors() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (stranger, request) = (
        cluster.manager.client_with("none"),
        pb::SubmitManifestRequest { manifest_json: vendor.identity().manifest().to_json() },
    );
    let submit = async |client: &Client| client.trust().submit_manifest(request.clone()).await;
    while join_all((0..200).map(|_| submit(&stranger))).await.iter().all(Result::is_ok) {}
    assert!(join_all((0..10).map(|_| submit(&client))).await.iter().all(Result::is_ok));
}
