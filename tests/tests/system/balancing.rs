//! What a balancer or an orchestrator needs of a node: readiness, draining, renewed certificates, shared sign-ins.

use std::{fs, time::Duration};

use caseledger_proto::{self as pb, manager_message::Kind};
use caseledger_shared::refusal::Result;
use caseledger_tests::*;
use http::{StatusCode, header};
use rustix::process::Signal;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

async fn says_serving(node: &Node, service: &str) -> bool {
    let mut health = HealthClient::new(node.dial.endpoint(&node.url).unwrap().connect_lazy());
    health.check(HealthCheckRequest { service: service.into() }).await.unwrap().get_ref().status()
        == ServingStatus::Serving
}

async fn count_cases(client: &Client) -> Result<usize, tonic::Status> {
    Ok(client.ledger().list_cases(pb::ListCasesRequest::default()).await?.into_inner().cases.len())
}

#[tokio::test]
async fn a_replica_claims_no_absence_until_it_has_caught_up_and_then_stays_ready() {
    let (mut cluster, vendor, direct) = Cluster::with_vendor().await;
    let (early, late) = (direct.create("early").await, direct.create("late").await);
    direct.fill(&early, 3, "not here yet").await;
    let (relay, withheld) = (Relay::start(&cluster.manager.url), late.clone());
    relay.let_through(move |message| match message {
        Kind::Seed(seed) => seed.case_id != withheld,
        Kind::Announce(entry) => entry.case_id != withheld && entry.log_index() == 0,
        _ => false,
    });
    let mut replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let client = replica.client(&vendor);
    eventually("it serves what it holds", async || client.try_case(&early).await.is_ok()).await;
    assert!(client.case(&early).await.warnings[0].contains("catching up"));
    let after = Some(pb::LedgerPosition { log_index: Some(2), entry_hash: String::new() });
    let past_tail = pb::ReplayRequest { case_id: early.clone(), after, ..Default::default() };
    let validations = pb::GetValidationsRequest { case_id: late.clone() };
    for absent in [
        client.try_case(&late).await.map(drop),
        client.try_replay(past_tail).await.map(drop),
        client.trust().get_validations(validations).await.map(drop),
        count_cases(&client).await.map(drop),
    ] {
        assert_refused(absent, Code::Unavailable, "CATCHING_UP", "catching up");
    }
    assert!(succeed(&mut vendor.cli(&replica, &["case", "show", &early])).contains("early"));
    assert_eq!(replica.get("/livez", &[]).await.status(), StatusCode::OK);
    assert_eq!(
        [replica.is_ready().await, says_serving(&replica, "readiness").await, says_serving(&replica, "").await],
        [false, false, true]
    );
    assert!(fail(&mut vendor.cli(&replica, &["health", "--ready"])).1.contains("not ready"));

    // A restart does not make it ready, even though its manager is away.
    replica.stop().await;
    cluster.manager.stop().await;
    replica.start().await;
    client.link_is(pb::LinkState::Down).await;
    assert!(client.status().await.catching_up);

    relay.let_through(|_| true);
    cluster.manager.start().await;
    eventually("it is ready", async || says_serving(&replica, "readiness").await).await;
    assert_eq!((count_cases(&client).await.unwrap(), client.tail(&early).await.index), (2, 3));
    let unknown = "urn:uuid:00000000-0000-4000-8000-000000000000";
    assert_eq!(client.try_case(unknown).await.unwrap_err().code(), Code::NotFound);

    cluster.manager.stop().await;
    client.link_is(pb::LinkState::Down).await;
    succeed(&mut vendor.cli(&replica, &["health", "--ready"]));
    replica.stop().await;
    replica.start().await;
    replica.ready().await;
    assert_eq!(count_cases(&replica.client(&vendor)).await.unwrap(), 2);
}

#[tokio::test]
async fn a_replica_whose_key_is_superseded_is_not_ready() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let stale = cluster.root.path().join("stale");
    succeed(command("cp").arg("-r").args([&vendor.folder, &stale]));
    let mut replica = cluster.replica_via(&vendor, &cluster.manager.url);
    replica.argv[4] = stale.display().to_string();
    replica.start().await;
    replica.ready().await;
    vendor.run(&["rotate"]);
    let rotation = pb::SubmitManifestRequest { manifest_json: vendor.identity().manifest().to_json() };
    replica.client(&vendor).trust().submit_manifest(rotation).await.unwrap();
    eventually("it is not ready", async || !replica.is_ready().await).await;
}

#[tokio::test]
async fn a_node_that_is_told_to_stop_says_so_while_it_still_serves() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let case = direct.create("drained").await;
    let mut replica = cluster.replica_via(&vendor, &cluster.manager.url);
    let flag = replica.argv.iter().position(|word| word == "--drain-seconds").unwrap();
    replica.argv[flag + 1] = "200".into();
    replica.start().await;
    replica.ready().await;
    replica.signal(Signal::TERM);
    eventually("it says so", async || !says_serving(&replica, "").await).await;
    assert!(!replica.is_ready().await && !says_serving(&replica, "readiness").await);
    assert_eq!(position(&replica.client(&vendor).act(&case, note("still served")).await.ledger_position).index, 1);
}

#[tokio::test]
async fn a_stop_cuts_a_start_short() {
    let mut cluster = Cluster::prepare_embedded();
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    cluster.manager.argv.extend(["--store".into(), format!("postgres://test@{}/ledger", silent.local_addr().unwrap())]);
    cluster.manager.spawn();
    let _connection = tokio::time::timeout(PATIENCE, silent.accept()).await.unwrap();
    cluster.manager.stop().await;
    assert_eq!(cluster.manager.logged("INFO", "before the start was over"), 1);
}

#[tokio::test]
async fn a_renewed_certificate_is_taken_up_and_a_broken_one_is_not() {
    let mut cluster = Cluster::prepare();
    let (served, renewed) = (cluster.certify("served"), cluster.certify("renewed"));
    let first = cluster.root.path().join("first.pem");
    fs::copy(&served[0], &first).unwrap();
    cluster.manager.secure(&served);
    cluster.manager.dial.tls_ca = Some(first);
    cluster.manager.start().await;
    let open = cluster.admin();
    let case = open.create("before").await;
    let expiry = cluster.manager.metric(&cluster.operator, "certificate_expiry_timestamp_seconds").await;
    assert!(Duration::from_secs_f64(expiry) > std::time::UNIX_EPOCH.elapsed().unwrap());

    fs::copy(&renewed[0], &served[0]).unwrap();
    cluster.manager.signal(Signal::HUP);
    cluster.manager.logs("ERROR", "the last one stays").await;
    cluster.admin().case(&case).await;

    fs::copy(&renewed[1], &served[1]).unwrap();
    cluster.manager.logs("INFO", "renewed certificate").await;
    assert!(cluster.admin().try_case(&case).await.is_err(), "the first certificate is still served");
    cluster.manager.dial.tls_ca = Some(renewed[0].clone().into());
    assert_eq!(cluster.admin().case(&case).await.name, open.case(&case).await.name);
}

#[tokio::test]
async fn every_replica_of_the_actor_honours_a_sign_in_and_takes_its_link_once() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    direct.create("under wraps").await;
    let [first, mut second] = [cluster.replica(&vendor).await, cluster.replica(&vendor).await];
    let link = Node::sign_in_link(&first.client(&vendor)).await.unwrap();
    let session = second.sign_in(&link).await;
    assert!(first.page(&session, "").await.body().contains("under wraps"));
    let through_proxy = first.get(&link, &[("x-forwarded-proto", "https")]).await;
    assert!(through_proxy.headers()[header::SET_COOKIE].to_str().unwrap().ends_with("; SameSite=Lax; Secure"));
    second.stop().await;
    second.start().await;
    let (code, cookie) = (link.trim_start_matches("/sign-in?code="), session.cookie.trim_start_matches("session="));
    for node in [&first, &second] {
        let code_as_cookie = Session { home: session.home.clone(), cookie: format!("session={code}") };
        let cookie_as_code = node.get(&format!("/sign-in?code={cookie}"), &[]).await;
        for refused in [node.get(&link, &[]).await, node.page(&code_as_cookie, "").await, cookie_as_code] {
            assert_eq!(refused.status(), StatusCode::UNAUTHORIZED);
        }
    }
}

#[tokio::test]
async fn a_probe_on_loopback_takes_a_certificate_for_a_public_name_and_no_other_command_does() {
    let mut cluster = Cluster::prepare();
    let (made, file) = (
        rcgen::generate_simple_self_signed(["ledger.example".to_owned()]).unwrap(),
        cluster.root.path().join("both.pem"),
    );
    fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
    cluster.manager.secure(&[(); 2].map(|()| file.display().to_string()));
    cluster.manager.start().await;
    let run = |words| {
        let mut command = cluster.operator.cli(&cluster.manager, words);
        command.env("CASELEDGER_TLS_CA", &file);
        command
    };
    assert!(succeed(&mut run(&["health", "--ready"])).contains("is serving"));
    assert!(fail(&mut run(&["case", "list"])).1.contains("certificate"));
}
