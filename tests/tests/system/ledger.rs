//! Writing and reading a case, at the manager and through replicas.

use caseledger_proto::{self as pb, submit_result::Outcome};
use caseledger_tests::*;
use serde_json::json;
use tonic::Code;

#[tokio::test]
async fn a_note_written_through_one_replica_is_replayed_from_another() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (one, two) = (cluster.replica(&vendor).await, cluster.replica(&vendor).await);
    let (writer, reader) = (one.client(&vendor), two.client(&vendor));
    let case = writer.create("overflow").await;
    let before = writer.tail(&case).await;
    let receipt = writer.submit(&case, &note("hello")).await.unwrap();
    assert_eq!(receipt.standing(), pb::Standing::AtTail);
    assert_eq!(
        writer.tail(&case).await,
        position(&receipt.ledger_position),
        "it answers once it has applied the entry"
    );

    let request = pb::GetCaseRequest { case_id: case.clone(), min_position: receipt.ledger_position, current: false };
    reader.ledger().get_case(request).await.unwrap();
    let chain = Chain::of(&reader, &case).await;
    assert_eq!(chain.entries, direct.entries(&case).await);
    assert_eq!(chain.semantic_types(), ["create_case", "add_note_to_case"]);
    let activity = chain.activity(1);
    assert_eq!((&activity["actor"], &activity["context"]), (&json!(vendor.uri()), &json!(case)));
    assert_eq!((&activity["id"], &activity["ledgerPosition"]), (&json!(receipt.id), &json!(before)));
    for node in [&cluster.manager, &one, &two] {
        assert_eq!(node.log().lines().count(), 1, "the log is quiet when all is well:\n{}", node.log());
    }
}

#[tokio::test]
async fn a_replica_takes_an_act_on_a_case_that_it_has_only_just_heard_of() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let client = replica.client(&vendor);
    for _ in 0..20 {
        let case = direct.create("new").await;
        assert_eq!(position(&client.submit(&case, &note("at once")).await.unwrap().ledger_position).index, 1);
    }
}

#[tokio::test]
async fn replay_starts_after_a_position_and_ends_at_a_limit() {
    let (_cluster, _, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 5).await;
    let after = |position: pb::LedgerPosition, limit| {
        client.try_replay(pb::ReplayRequest {
            case_id: chain.case.clone(),
            after: Some(position),
            limit,
            exact: true,
            follow: false,
        })
    };
    assert_eq!(after(chain.at(1).into(), 2).await.unwrap(), chain.entries[2..4]);
    assert_eq!(
        after(pb::LedgerPosition { log_index: Some(3), entry_hash: String::new() }, 0).await.unwrap(),
        chain.entries[4..]
    );
    assert_eq!(after(chain.tail().into(), 0).await.unwrap(), []);
    assert_refused(
        after(pb::LedgerPosition { log_index: Some(2), ..chain.at(1).into() }, 0).await,
        Code::FailedPrecondition,
        "POSITION_NOT_HELD",
        "split",
    );
    assert_refused(
        after(pb::LedgerPosition { log_index: Some(9), ..chain.at(1).into() }, 0).await,
        Code::OutOfRange,
        "PAST_TAIL",
        "entry 9",
    );
}

#[tokio::test]
async fn a_follower_of_a_replica_gets_each_new_entry_in_a_stamped_message() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let case = replica.client(&vendor).create("followed").await;
    let mut follower = replica.client(&vendor).follow(&case).await;
    for index in 0..5 {
        let message = soon("an entry", follower.message()).await.unwrap().unwrap();
        assert_eq!(
            message.entries.iter().map(Chain::position_of).collect::<Vec<_>>(),
            [position(&message.ledger_position)]
        );
        assert_eq!(message.entries[0].log_index, Some(index));
        direct.act(&case, note("next")).await;
    }
}

#[tokio::test]
async fn without_its_manager_a_replica_serves_reads_and_refuses_writes() {
    let (mut cluster, vendor, direct) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&direct, 3).await;
    let mut replica = cluster.replica(&vendor).await;
    replica.client(&vendor).reaches(&chain.case, chain.tail()).await;
    cluster.manager.stop().await;
    for _ in 0..2 {
        let client = replica.client(&vendor);
        assert_eq!(client.entries(&chain.case).await, chain.entries);
        assert_refused(client.submit(&chain.case, &note("lost")).await, Code::Unavailable, "MANAGER_AWAY", "same id");
        let create = client.try_create(pb::CreateCaseRequest { name: "lost".into(), ..Default::default() });
        assert_refused(create.await, Code::Unavailable, "MANAGER_AWAY", "manager");
        replica.stop().await;
        replica.start().await;
    }
    cluster.manager.start().await;
    let client = replica.client(&vendor);
    client.linked().await;
    assert_eq!(position(&client.submit(&chain.case, &note("back")).await.unwrap().ledger_position).index, 4);
}

#[tokio::test]
async fn a_retry_gets_the_first_receipt_however_late_and_through_any_node() {
    let (mut cluster, vendor, _) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let create = pb::CreateCaseRequest { name: "once".into(), id: "urn:test:create".into(), ..Default::default() };
    let case = replica.client(&vendor).try_create(create.clone()).await.unwrap();
    let mut act = note("once");
    act["id"] = "urn:test:1".into();
    let first = replica.client(&vendor).submit(&case, &act).await.unwrap();
    replica.client(&vendor).fill(&case, 3, "later").await;

    for delete_index in [false, true] {
        cluster.manager.stop().await;
        if delete_index {
            std::fs::remove_dir_all(cluster.manager.data.join("index")).unwrap();
        }
        cluster.manager.start().await;
        let direct = cluster.manager.client(&vendor);
        assert_eq!(direct.act(&case, act.clone()).await, pb::SubmitResponse { duplicate: true, ..first.clone() });
        assert_eq!(direct.try_create(create.clone()).await.unwrap(), case);
        assert_eq!(direct.tail(&case).await.index, 4);
    }
    let direct = cluster.manager.client(&vendor);
    let other_case = direct.create("other").await;
    assert_refused(direct.try_act(&other_case, act.clone()).await, Code::AlreadyExists, "ID_REUSED", "urn:test:1");
    assert_refused(
        direct.try_create(pb::CreateCaseRequest { name: "twice".into(), ..create }).await,
        Code::AlreadyExists,
        "ID_REUSED",
        "urn:test:create",
    );
    let stranger = cluster.manager.client(&cluster.enrol("other").await);
    assert!(!stranger.act(&stranger.create("own").await, act.clone()).await.duplicate, "ids are per actor");
    act["object"]["content"] = "twice".into();
    assert_refused(direct.try_act(&case, act).await, Code::AlreadyExists, "ID_REUSED", "urn:test:1");
}

#[tokio::test]
async fn a_stream_answers_every_act_in_order_with_a_receipt_or_a_refusal() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    for client in [direct, replica.client(&vendor)] {
        let case = client.create("streamed").await;
        let mut good = note("good");
        good["ledgerPosition"] = json!(client.tail(&case).await);
        let act = |number| match number % 5 {
            1 => Client::request(&case, &"{"),
            3 => Client::request("urn:uuid:00000000-0000-0000-0000-000000000000", &good),
            _ => Client::request(&case, &good),
        };
        let (results, mut next) = (client.submit_all((0..500).map(act).collect()).await.unwrap(), 1..);
        assert_eq!(results.len(), 500);
        for (number, result) in results.into_iter().enumerate() {
            match (number % 5, result) {
                (1, Outcome::Refusal(refusal)) => assert_eq!(refusal.reason, "BAD_JSON"),
                (3, Outcome::Refusal(refusal)) => assert_eq!(refusal.code, Code::NotFound as i32),
                (0 | 2 | 4, Outcome::Receipt(receipt)) => {
                    assert_eq!(receipt.ledger_position.unwrap().log_index, next.next())
                }
                unexpected => panic!("act {number}: {unexpected:?}"),
            }
        }
    }
}

#[tokio::test]
async fn cases_are_listed_in_pages_and_watched() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let client = replica.client(&vendor);
    let mut cases = Vec::new();
    for number in 0..5 {
        cases.push(client.create(&format!("case {number}")).await);
    }
    client.act(&cases[1], on("Leave", &cases[1])).await;
    for client in [&direct, &client] {
        let names = async |filter: pb::CaseFilter| {
            let (mut request, mut pages) =
                (pb::ListCasesRequest { page_size: 2, filter: filter.into(), ..Default::default() }, Vec::new());
            loop {
                let page = client.ledger().list_cases(request.clone()).await.unwrap().into_inner();
                pages.push(page.cases.iter().map(|case| &case.name[5..]).collect::<String>());
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    return pages;
                }
            }
        };
        assert_eq!(names(pb::CaseFilter::Unspecified).await, ["43", "21", "0"]);
        assert_eq!(names(pb::CaseFilter::Open).await, ["43", "20"]);
        assert_eq!(names(pb::CaseFilter::Closed).await, ["1"]);
    }
    let mut watch = client.ledger().watch_cases(pb::WatchCasesRequest::default()).await.unwrap().into_inner();
    for case in cases.iter().rev() {
        assert_eq!(&soon("a case", watch.message()).await.unwrap().unwrap().case_id, case);
    }
    let moved = direct.act(&cases[3], note("moves")).await.ledger_position;
    assert_eq!(
        soon("a move", watch.message()).await.unwrap(),
        Some(pb::WatchCasesResponse { case_id: cases[3].clone(), ledger_position: moved, ..Default::default() })
    );
}

#[tokio::test]
async fn a_stop_ends_open_streams_and_does_not_wait_for_idle_connections() {
    let (mut cluster, _, client) = Cluster::with_vendor().await;
    let mut follower = client.follow(&client.create("open").await).await;
    follower.message().await.unwrap();
    let _idle = std::net::TcpStream::connect(cluster.manager.port.address()).unwrap();
    cluster.manager.stop().await;
    assert_refused(follower.message().await, Code::Unavailable, "STOPPING", "stopping");
}
