//! `WatchCases`, with invitations and the mark for "caught up". And the deadlines of calls that wait.

use std::time::Duration;

use caseledger_proto as pb;
use caseledger_tests::*;
use futures_util::future::join_all;
use http::Request;
use http_body_util::Full;
use prost::Message;
use tonic::{Code, Status, Streaming, body::Body};

/// The next message, in a word or two.
async fn next(watch: &mut Streaming<pb::WatchCasesResponse>) -> String {
    match soon("news", watch.message()).await.unwrap().unwrap() {
        pb::WatchCasesResponse { caught_up: true, .. } => "caught up".into(),
        pb::WatchCasesResponse { asked: Some(asked), .. } => {
            format!("asked {:?}", Vec::from_iter(asked.invitations.iter().map(pb::Invitation::kind)))
        }
        moved => format!("at {}", position(&moved.ledger_position).index),
    }
}

async fn watch(client: &Client, subject: pb::WatchSubject) -> Streaming<pb::WatchCasesResponse> {
    let request = pb::WatchCasesRequest { subject: subject.into(), report_caught_up: true };
    client.ledger().watch_cases(request).await.unwrap().into_inner()
}

#[tokio::test]
async fn a_watch_reports_invitations_and_says_when_it_has_caught_up() {
    let (mut cluster, _, owner) = Cluster::with_vendor().await;
    let guest = cluster.enrol("guest").await;
    let (replica, direct) = (cluster.replica(&guest).await, cluster.manager.client(&guest));
    let (first, second, invite) =
        (owner.create("first").await, owner.create("second").await, invite_as_vendor(&guest.uri()));
    let (early, own) = (owner.act(&first, invite.clone()).await.id, replica.client(&guest).create("own").await);
    let mut watches = Vec::new();
    for client in [&direct, &replica.client(&guest)] {
        let mut all = watch(client, pb::WatchSubject::All).await;
        let mut opening = [next(&mut all).await, next(&mut all).await];
        opening.sort();
        assert_eq!((opening, next(&mut all).await), (["asked [Case]", "at 0"].map(String::from), "caught up".into()));
        watches.push(all);
    }
    // What happens in a case that it has not joined shows nothing.
    owner.act(&first, note("not for an invitee")).await;
    owner.act(&second, invite).await;
    for watch in &mut watches {
        assert_eq!(next(watch).await, "asked [Case]");
    }

    // A replica's watch outlasts its link, and repeats nothing.
    cluster.manager.stop().await;
    cluster.manager.start().await;
    until("it has declined", async || direct.submit(&first, &on("Reject", &early)).await.ok()).await;
    assert_eq!(next(&mut watches[1]).await, "asked []");
    replica.client(&guest).act(&own, note("moved")).await;
    assert_eq!(next(&mut watches[1]).await, "at 1");
}

#[tokio::test]
async fn a_replicas_watch_has_not_caught_up_until_the_replica_has() {
    let (mut cluster, vendor, direct) = Cluster::with_vendor().await;
    direct.create("not here yet").await;
    cluster.manager.stop().await;
    let replica = cluster.replica_via(&vendor, &cluster.manager.url).started().await;
    let mut positions = watch(&replica.client(&vendor), pb::WatchSubject::Unspecified).await;
    cluster.manager.start().await;
    assert_eq!([next(&mut positions).await, next(&mut positions).await], ["at 0", "caught up"]);
}

#[tokio::test]
async fn calls_that_time_out_together_say_so_and_leave_their_connection_open() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (case, line) = (direct.create("awaited").await, Line::to(cluster.manager.port.address(), None).await);
    let channel = cluster.manager.dial.endpoint(&line.url).unwrap().connect_lazy();
    let client = Client::new(channel, &vendor.token(&cluster.manager.actor));
    let min_position = Some(pb::LedgerPosition { log_index: Some(9), entry_hash: String::new() });
    let request = pb::GetCaseRequest { case_id: case.clone(), min_position, current: false };
    client.case(&case).await;

    // While the node is paused, each call and its cancellation pile up unread.
    cluster.manager.signal(rustix::process::Signal::STOP);
    let give_up =
        async |_| tokio::time::timeout(Duration::from_millis(200), client.ledger().get_case(request.clone())).await;
    assert!(join_all((0..300).map(give_up)).await.iter().all(Result::is_err));
    tokio::time::sleep(Duration::from_millis(100)).await;
    cluster.manager.signal(rustix::process::Signal::CONT);
    client.case(&case).await;
    assert_eq!(line.connections(), 1);

    // Tonic's own channel would end the call itself, so this goes by hand.
    let socket = tokio::net::TcpStream::connect(cluster.manager.port.address()).await.unwrap();
    let connecting = hyper::client::conn::http2::handshake(
        hyper_util::rt::TokioExecutor::new(),
        hyper_util::rt::TokioIo::new(socket),
    );
    let (mut sender, connection) = connecting.await.unwrap();
    tokio::spawn(connection);
    let message = [&[0][..], &(request.encoded_len() as u32).to_be_bytes(), &request.encode_to_vec()].concat();
    let call = Request::post(format!("{}/caseledger.v1.Ledger/GetCase", cluster.manager.url))
        .header("content-type", "application/grpc")
        .header("authorization", format!("Bearer {}", vendor.token(&cluster.manager.actor)))
        .header("grpc-timeout", "50m");
    let response = soon(
        "the deadline",
        sender.send_request(call.body(Body::new(Full::<prost::bytes::Bytes>::from(message))).unwrap()),
    )
    .await;
    assert_eq!(Status::from_header_map(response.unwrap().headers()).unwrap().code(), Code::DeadlineExceeded);
}
