//! The Rust client, against real nodes.

use caseledger_client::{Config, Event, Replay, Target};
use caseledger_proto as pb;
use caseledger_tests::*;
use futures_util::future::try_join_all;
use tonic::Code;

use crate::disks::numbered;

async fn connect(org: &Org, nodes: &[&Node]) -> anyhow::Result<caseledger_client::Client> {
    let servers = nodes.iter().map(|node| node.url.clone()).collect();
    caseledger_client::Client::connect(Config { servers, identity: org.folder.clone(), ..Config::default() }).await
}

async fn create(client: &caseledger_client::Client) -> Target {
    let request = pb::CreateCaseRequest { name: "by the client".into(), ..Default::default() };
    Target::of(&client.create_case(request).await.unwrap()).unwrap()
}

/// The indexes of the next entries, up to `last`.
async fn read_through(replay: &mut Replay, last: i32) -> Vec<i32> {
    let mut indexes = Vec::new();
    while indexes.last() != Some(&last) {
        if let Event::Entries(entries) = soon("an entry", replay.next()).await.unwrap().unwrap() {
            indexes.extend(entries.iter().map(|entry| entry.index));
        }
    }
    indexes
}

#[tokio::test]
async fn concurrent_submits_are_signed_share_one_stream_and_each_get_their_own_answer() {
    let cluster = Cluster::start().await;
    let vendor = cluster.enrol_with("vendor", &[]).await;
    let config = Config {
        servers: vec![cluster.manager.url.clone()],
        identity: vendor.folder.clone(),
        audience: Some(cluster.operator.actor()),
        ..Config::default()
    };
    let client = caseledger_client::Client::connect(config).await.unwrap();
    let case = create(&client).await;
    // As calls of their own, these would be over an actor's limit of 512.
    let acts: Vec<_> = (0..600).map(|number| numbered(number).to_string()).collect();
    let refused = on("Accept", "urn:nothing").to_string();
    let (receipts, refusal) =
        tokio::join!(try_join_all(acts.iter().map(|act| client.submit(&case, act))), client.submit(&case, &refused));
    assert_refused(refusal, Code::FailedPrecondition, "UNKNOWN_OBJECT", "urn:nothing");
    let chain = Chain::of(&cluster.admin(), &case.id).await;
    for (number, receipt) in receipts.unwrap().iter().enumerate() {
        let activity = chain.activity(position(&receipt.ledger_position).index as usize);
        assert!(activity["id"] == numbered(number)["id"] && activity["proof"].is_object(), "{activity}");
    }
    assert_eq!(chain.entries.len(), 601);
    assert_eq!(cluster.manager.metric(&cluster.operator, r#"refusals_total{reason="RATE_LIMITED"}"#).await, 0.0);
}

#[tokio::test]
async fn a_write_and_a_follow_move_to_the_next_replica_and_repeat_nothing() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (mut first, second) = (cluster.replica(&vendor).await, cluster.replica(&vendor).await);
    let client = connect(&vendor, &[&first, &second]).await.unwrap();
    let case = create(&client).await;
    let mut replay = client.replay(&case.id, None, true);
    let act = client.prepare(&case, &note("once").to_string()).unwrap();
    let receipt = client.send(&act).await.unwrap();
    assert_eq!(read_through(&mut replay, 1).await, [0, 1]);

    first.kill();
    let again = client.send(&act).await.unwrap();
    assert!(again.duplicate && again.ledger_position == receipt.ledger_position);
    assert_eq!(client.url(), second.url);
    direct.act(&case.id, note("later")).await;
    assert_eq!(read_through(&mut replay, 2).await, [2]);
}

#[tokio::test]
async fn no_token_goes_to_a_node_of_another_actor() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let refusal = connect(&vendor, &[&cluster.manager]).await.err().unwrap().to_string();
    assert!(refusal.contains("is a node of https://manager.example, not of https://vendor.example"), "{refusal}");
}

#[tokio::test]
async fn the_documented_example_runs() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let printed = succeed(command(program("examples/notes")).arg(&vendor.folder).arg(&replica.url));
    assert_eq!(printed, "0 create_case\n1 add_note_to_case\n2 add_note_to_case\n3 add_note_to_case\n");
}
