//! What one caller costs the others, and what an idle node costs. These count work and bytes, never time.

use std::time::Duration;

use caseledger_proto::{self as pb, convert::case_id};
use caseledger_shared::identity::Scope;
use caseledger_tests::*;
use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use prost::{Message, bytes::Bytes};
use serde_json::json;
use tonic::Code;
use tower::ServiceExt;

use crate::cases::join;

async fn work(cluster: &Cluster) -> f64 {
    cluster.manager.metric(&cluster.operator, "work_total").await
}

/// The least work that the manager does for a step, of several tries. The others may have had a tick's work in them.
async fn work_of(cluster: &Cluster, step: impl AsyncFn()) -> f64 {
    let mut least = f64::MAX;
    for _ in 0..10 {
        let before = work(cluster).await;
        step().await;
        least = least.min(work(cluster).await - before);
    }
    least
}

#[tokio::test]
async fn a_list_costs_no_more_for_a_lengthy_history_or_for_cases_that_ask_nothing() {
    let (mut cluster, vendor, owner) = Cluster::with_vendor().await;
    let removed = cluster.enrol("removed").await;
    for case in owner.create_many(20).await {
        let (case, mut change) = (case_id(&case), status(json!({"rmState": "VALID"})));
        join(&owner, case, &removed, &cluster.manager.client(&removed)).await;
        change["ledgerPosition"] = json!(owner.tail(case).await);
        owner.submit_all(vec![Client::request(case, &change); 100]).await.unwrap();
        owner.act(case, on("Remove", &removed.uri())).await;
        owner.act(case, status(json!({"rmState": "ACCEPTED"}))).await;
    }
    cluster.manager.stop().await;
    cluster.manager.start().await;
    let list = async |org| {
        let cases = cluster.manager.client(org).ledger().list_cases(pb::ListCasesRequest::default()).await;
        let cases = cases.unwrap().into_inner().cases;
        let expected = if org.uri() == vendor.uri() { "ACCEPTED" } else { "VALID" };
        assert!(cases.len() == 20 && cases.iter().all(|case| case.participants[1].rm_state == expected));
    };
    let (active, cut_off) = (work_of(&cluster, || list(&vendor)).await, work_of(&cluster, || list(&removed)).await);
    assert!(cut_off < 3.0 * active, "{cut_off} against {active}");

    let owner = cluster.manager.client(&vendor);
    let invitations = async || assert_eq!(owner.invitations().await.invitations, []);
    assert!(work_of(&cluster, invitations).await < 40.0);
}

#[tokio::test]
async fn a_watch_costs_nothing_while_its_actors_cases_stand_still() {
    let (cluster, _, busy) = Cluster::with_vendor().await;
    let (idle, case) = (cluster.manager.client(&cluster.enrol("idle").await), busy.create("busy").await);
    idle.create("still").await;
    let write = async || drop(busy.act(&case, note("moves")).await);
    let (alone, mut watches) = (work_of(&cluster, write).await, Vec::new());
    for _ in 0..200 {
        let mut watch = idle.ledger().watch_cases(pb::WatchCasesRequest::default()).await.unwrap().into_inner();
        watch.message().await.unwrap();
        watches.push(watch);
    }
    assert!(work_of(&cluster, write).await < alone + 50.0);
}

#[tokio::test]
async fn an_idle_log_does_not_grow_and_a_new_link_costs_only_what_has_changed() {
    let (cluster, vendor, direct) = Cluster::embedded_with_vendor().await;
    let (cases, line) = (direct.create_many(1000).await, Line::to(cluster.manager.port.address(), None).await);
    for case in &cases[..100] {
        direct.act(case_id(case), on("Leave", case_id(case))).await;
    }
    let mut replica = cluster.replica_via(&vendor, &line.url).with(["--link-ttl", "3s"]).started().await;
    let commits = async || {
        cluster.manager.metric(&cluster.operator, "commits_total").await
            + replica.metric(&vendor, "commits_total").await
    };
    eventually("two links come and go with no commit, and a few kilobytes each", async || {
        let (before, bytes, links) = (commits().await, line.bytes(), line.connections());
        eventually("the link is renewed", async || line.connections() >= links + 2).await;
        commits().await == before && line.bytes() - bytes < 20_000
    })
    .await;
    assert!(direct.peers(case_id(&cases[7])).await.iter().any(|peer| peer.connected && peer.lag() == 0));

    replica.stop().await;
    let (changed, before) = (case_id(&cases[500]), line.bytes());
    let tail = direct.fill(changed, 1, "while it was away").await;
    replica.start().await;
    replica.ready().await;
    direct.validated(changed, tail).await;
    assert!(line.bytes() - before < 100_000, "{} bytes", line.bytes() - before);
}

#[tokio::test]
async fn a_replica_logs_few_of_a_large_cases_validations_and_still_shows_all() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (case, mut replica) = (owner.create("crowded").await, cluster.replica(&vendor).await);
    let (mut validators, mut orgs) = (Vec::new(), Vec::new());
    for number in 0..12 {
        let org = cluster.enrol(&format!("validator-{number}")).await;
        join(&owner, &case, &org, &cluster.manager.client(&org)).await;
        validators.push((Gossiper::connect(&cluster.manager.client(&org)).await, org.identity()));
        orgs.push(org);
    }
    let (tail, seed) = (owner.fill(&case, 1, "hi").await, owner.case(&case).await.seed.unwrap());
    for (gossiper, identity) in &validators {
        gossiper.send([pb::gossip_message::Kind::Validation(validation(identity, &seed, tail))]);
    }
    let client = replica.client(&vendor);
    client.validated(&case, tail).await;
    eventually("it has heard all", async || client.validations(&case).await.validations.len() == 14).await;
    let log = String::from_utf8_lossy(&std::fs::read(replica.first_segment()).unwrap()).into_owned();
    assert!(
        validators
            .iter()
            .all(|(_, identity)| !log.contains(&format!("vote/{case}/{}", identity.manifest().master_key)))
    );

    // After a crash it gets them again, and after a stop it has them even with no manager.
    replica.kill();
    replica.start().await;
    eventually("it has them again", async || {
        client.try_case(&case).await.is_ok() && client.validations(&case).await.validations.len() == 14
    })
    .await;
    cluster.manager.signal(rustix::process::Signal::STOP);
    replica.stop().await;
    replica.start().await;
    assert_eq!(replica.client(&vendor).validations(&case).await.validations.len(), 14);

    // One that is cut off keeps them even without its index.
    cluster.manager.signal(rustix::process::Signal::CONT);
    let org = &orgs[0];
    let mut leaver = cluster.replica(org).await;
    let client = leaver.client(org);
    eventually("it has heard all", async || {
        client.try_case(&case).await.is_ok() && client.validations(&case).await.validations.len() == 14
    })
    .await;
    client.act(&case, on("Leave", &case)).await;
    client.validated(&case, tail).await;
    eventually("it has logged them", async || {
        let log = String::from_utf8_lossy(&std::fs::read(leaver.first_segment()).unwrap()).into_owned();
        orgs.iter().all(|org| log.contains(&format!("vote/{case}/{}", org.identity().manifest().master_key)))
    })
    .await;
    cluster.manager.signal(rustix::process::Signal::STOP);
    leaver.stop().await;
    std::fs::remove_dir_all(leaver.data.join("index")).unwrap();
    leaver.start().await;
    assert_eq!(leaver.client(org).validations(&case).await.validations.len(), 14);
}

/// Replays that are never read, on a connection of their own.
async fn leave_unread(node: &Node, token: &str, case: &str, count: usize) -> Vec<tonic::Streaming<pb::ReplayResponse>> {
    let reader = node.client_with(token);
    join_all((0..count).map(|_| reader.follow(case))).await
}

#[tokio::test(flavor = "multi_thread")]
async fn unread_streams_end_with_their_token_and_keep_nobody_out_before_that() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (case, replica) = (direct.create("large").await, cluster.replica(&vendor).await);
    let (manager, client) = (&cluster.manager, replica.client(&vendor));
    client.reaches(&case, direct.fill(&case, 2, &"x".repeat(3_000_000)).await).await;
    let held = async || manager.metric(&cluster.operator, "message_bytes").await;
    let token = |seconds| vendor.token_for(&manager.actor, Duration::from_secs(seconds), Scope::Read);

    let stalled = leave_unread(manager, &token(7200), &case, 8).await;
    eventually("they hold the actor's share", async || held().await > 29e6).await;
    client.act(&case, note(&"x".repeat(1_000_000))).await;
    assert_eq!((direct.tail(&case).await.index, direct.entries(&case).await.len()), (3, 4));
    drop(stalled);

    let _stalled = leave_unread(manager, &token(4), &case, 2).await;
    eventually("they hold memory", async || held().await > 5e6).await;
    eventually("they have ended with the token", async || held().await == 0.0).await;
}

#[tokio::test]
async fn an_actor_at_its_limit_of_calls_can_still_link() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let case = direct.create("crowded").await;
    let _open = leave_unread(&cluster.manager, &vendor.token(&cluster.manager.actor), &case, 512).await;
    assert_eq!(direct.try_case(&case).await.unwrap_err().code(), Code::ResourceExhausted);
    cluster.replica(&vendor).await.client(&vendor).act(&case, note("over the link")).await;
}

/// Each actor sends the largest acts on all the streams that it may open, and the first does so through its replica
/// too.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs prlimit"]
async fn the_largest_acts_on_every_stream_of_eight_actors_leave_both_nodes_up_within_512_mib() {
    let cap = ["prlimit", "--data=536870912"].map(String::from);
    let mut cluster = Cluster::prepare();
    cluster.manager.argv.splice(0..0, cap.clone());
    cluster.manager.start().await;
    let orgs = join_all((0..8).map(async |number| cluster.enrol(&format!("sender-{number}")).await)).await;
    let mut replica = cluster.replica_via(&orgs[0], &cluster.manager.url);
    replica.argv.splice(0..0, cap);
    replica.start().await;
    let mut floods = Vec::new();
    for (node, org) in orgs.iter().map(|org| (&cluster.manager, org)).chain([(&replica, &orgs[0])]) {
        let (client, mut act) = (node.client(org), note(&"x".repeat(3_140_000)));
        let case = client.create("flooded").await;
        act["ledgerPosition"] = json!(client.tail(&case).await);
        floods.push(flood(node, org, pb::SubmitStreamRequest { acts: vec![Client::request(&case, &act)] }));
    }
    let outcomes = join_all(floods).await;
    assert!(outcomes.iter().all(|codes| codes.contains(&Code::Ok)));
    assert!(outcomes.concat().iter().all(|code| matches!(code, Code::Ok | Code::ResourceExhausted)));

    for (node, org) in [(&cluster.manager, &orgs[1]), (&replica, &orgs[0])] {
        node.client(org).create("afterwards").await;
        eprintln!("at most {} MiB", node.memory_kib("VmHWM") >> 10);
    }
    eprintln!("{} acts were admitted", outcomes.concat().iter().filter(|code| **code == Code::Ok).count());
}

/// Sends the request on 512 streams, over several connections, and returns how each has ended. They share its bytes.
fn flood(node: &Node, org: &Org, request: pb::SubmitStreamRequest) -> impl Future<Output = Vec<Code>> + use<> {
    let message =
        Bytes::from([&[0][..], &(request.encoded_len() as u32).to_be_bytes(), &request.encode_to_vec()].concat());
    let clients: Vec<_> = (0..8).map(|_| node.client(org)).collect();
    let send = move |number: usize| {
        let call = http::Request::post("/caseledger.v1.Ledger/SubmitStream").header("content-type", "application/grpc");
        let answer = clients[number % 8]
            .channel
            .clone()
            .oneshot(call.body(tonic::body::Body::new(Full::new(message.clone()))).unwrap());
        async move {
            let (head, body) = answer.await.unwrap().into_parts();
            let trailers = body.collect().await.unwrap().trailers().cloned();
            tonic::Status::from_header_map(&trailers.unwrap_or(head.headers)).unwrap().code()
        }
    };
    join_all((0..512).map(send))
}

#[tokio::test(flavor = "multi_thread")]
async fn an_actor_that_claims_large_messages_and_sends_none_leaves_room_for_others() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let (case, claimer) = (client.create("beside it").await, cluster.enrol("claimer").await);
    let (channel, mut claims) = (cluster.manager.client(&claimer).channel, tokio::task::JoinSet::new());
    for call in ["Ledger/Submit", "Trust/Gossip"].repeat(100) {
        let prefix = Bytes::from([&[0][..], &(8_u32 << 20).to_be_bytes()].concat());
        let body = stream::iter([Ok::<_, tonic::Status>(http_body::Frame::data(prefix))]).chain(stream::pending());
        let call = http::Request::post(format!("/caseledger.v1.{call}")).header("content-type", "application/grpc");
        let answer = channel.clone().oneshot(call.body(tonic::body::Body::new(StreamBody::new(body))).unwrap());
        claims.spawn(async move { answer.await.unwrap().into_body().collect().await.map(drop) });
    }
    let metric = async |name| cluster.manager.metric(&cluster.operator, name).await;
    eventually("it has all that it can get", async || metric("message_bytes").await == f64::from(32 << 20)).await;
    soon("one claim too many", claims.join_next()).await;

    let mut act = note(&"x".repeat(3_000_000));
    act["ledgerPosition"] = json!(client.tail(&case).await);
    assert!(soon("the receipts", join_all((0..8).map(|_| client.submit(&case, &act)))).await.iter().all(Result::is_ok));
    assert_eq!(metric("message_bytes").await, f64::from(32 << 20));
}
