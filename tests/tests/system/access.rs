//! Tokens, the listener's proof of its key, and TLS.

use std::{fs, time::Duration};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use caseledger_client::{files::read_key, system::now};
use caseledger_proto as pb;
use caseledger_shared::{
    chain::Time,
    identity::{Scope, TokenTerms},
};
use caseledger_tests::*;
use serde_json::json;
use tonic::Code;

#[tokio::test]
async fn every_call_refuses_a_token_that_is_missing_misdirected_expired_or_a_strangers() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let (stranger, impostor) =
        (Org::new(cluster.root.path(), "stranger", &[]), Org::new(cluster.root.path(), "vendor~2", &[]));
    for (node, other) in [(&cluster.manager, &replica), (&replica, &cluster.manager)] {
        let terms = TokenTerms {
            audience: std::slice::from_ref(&node.actor),
            lifetime: Duration::ZERO,
            scope: Scope::Unlimited,
        };
        let just_expired = vendor.identity().token(&terms, Time(now().wall.0 - 1_000_000));
        let tokens = [
            (String::new(), "BAD_TOKEN", "caseledger token"),
            ("not.a.token".into(), "BAD_TOKEN", "not a JWT"),
            (vendor.token(&other.actor), "BAD_TOKEN", "another audience"),
            (just_expired, "TOKEN_EXPIRED", "expired"),
            (impostor.token(&node.actor), "BAD_TOKEN", "not signed with"),
            (stranger.token(&node.actor), "NOT_ENROLLED", ""),
        ];
        let calls = list_calls(node).await;
        assert!(calls.len() >= 11);
        for (token, reason, says) in tokens {
            let client = node.client_with(&token);
            // A manifest proves itself.
            for call in calls.iter().filter(|call| *call != "Trust/SubmitManifest") {
                assert_refused(call_blindly(&client, call).await, Code::Unauthenticated, reason, says);
            }
        }
        let mut bare = pb::ledger_client::LedgerClient::new(node.dial.endpoint(&node.url).unwrap().connect_lazy());
        assert_refused(
            bare.list_cases(pb::ListCasesRequest::default()).await,
            Code::Unauthenticated,
            "BAD_TOKEN",
            "authorization",
        );
    }
}

#[tokio::test]
async fn only_the_operator_enrols_and_an_actor_keeps_its_master() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let newcomer = Org::new(cluster.root.path(), "newcomer", &[]);
    let request =
        |org: &Org| pb::AddActorRequest { manifest_json: org.identity().manifest().to_json(), takes_reports: false };
    assert_refused(
        client.manager().add_actor(request(&newcomer)).await,
        Code::PermissionDenied,
        "NOT_OPERATOR",
        "manager.example",
    );
    assert_refused(
        client.manager().list_actors(pb::ListActorsRequest::default()).await,
        Code::PermissionDenied,
        "NOT_OPERATOR",
        "",
    );

    let mut add = command(program("caseledger"));
    add.args(["actor", "add", &newcomer.manifest_path(), "--server", &cluster.manager.url, "--identity"])
        .arg(&cluster.operator.folder);
    assert!(succeed(&mut add).contains(&cluster.operator.identity().manifest().to_json()));
    cluster.manager.client(&newcomer).create("admitted").await;
    let actors =
        cluster.admin().manager().list_actors(pb::ListActorsRequest::default()).await.unwrap().into_inner().actors;
    assert_eq!(
        actors.iter().map(|actor| actor.actor.clone()).collect::<Vec<_>>(),
        [cluster.operator.uri(), newcomer.uri(), vendor.uri()]
    );

    let usurper = Org::new(cluster.root.path(), "vendor~2", &[]);
    assert_refused(
        cluster.admin().manager().add_actor(request(&usurper)).await,
        Code::AlreadyExists,
        "KEY_IN_USE",
        "revocation",
    );
    fs::copy(&vendor.master_key, cluster.root.path().join("twin.key")).unwrap();
    let twin = Org::new(cluster.root.path(), "twin", &[]);
    assert_refused(
        cluster.admin().manager().add_actor(request(&twin)).await,
        Code::AlreadyExists,
        "KEY_IN_USE",
        "another actor",
    );
    let mut altered = request(&newcomer);
    altered.manifest_json = altered.manifest_json.replace(r#""validates":false"#, r#""validates":true"#);
    assert_refused(
        cluster.admin().manager().add_actor(altered).await,
        Code::InvalidArgument,
        "BAD_MANIFEST",
        "does not verify",
    );
}

#[tokio::test]
async fn a_replica_serves_its_own_actor_and_another_actors_case_does_not_exist() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (other, case) = (cluster.enrol("other").await, client.create("secret").await);
    let (replica, others_replica) = (cluster.replica(&vendor).await, cluster.replica(&other).await);
    for org in [&other, &cluster.operator] {
        assert_refused(
            replica.client(org).try_case(&case).await,
            Code::Unauthenticated,
            "NOT_ENROLLED",
            "vendor.example alone",
        );
    }
    let nowhere = "urn:uuid:00000000-0000-4000-8000-000000000000";
    for outsider in [cluster.manager.client(&other), others_replica.client(&other)] {
        let answers = async |case: &str| {
            let refusals =
                [outsider.try_case(case).await.unwrap_err(), outsider.submit(case, &note("in")).await.unwrap_err()];
            refusals.map(|status| (status.code(), status.message().replace(case, "")))
        };
        assert_eq!(answers(&case).await, answers(nowhere).await);
        assert_eq!(answers(&case).await.map(|(code, _)| code), [Code::NotFound; 2]);
    }
}

#[tokio::test]
async fn a_read_only_token_reads_and_writes_nothing() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (chain, replica) = (Chain::with_notes(&client, 1).await, cluster.replica(&vendor).await);
    let token = |org: &Org, node: &Node| {
        let mut token = command(program("caseledger"));
        node.client_with(
            succeed(
                token.args(["token", "--read-only", "--audience", node.actor.as_str(), "--identity"]).arg(&org.folder),
            )
            .trim(),
        )
    };
    let (at_manager, at_replica, operator) =
        (token(&vendor, &cluster.manager), token(&vendor, &replica), token(&cluster.operator, &cluster.manager));
    for (reader, own) in
        [(&at_manager, None), (&at_replica, Some("Replica/Deliver")), (&operator, Some("CaseManager/AddActor"))]
    {
        reader.reaches(&chain.case, chain.tail()).await;
        for call in ["Ledger/CreateCase", "Ledger/Submit", "Ledger/SubmitStream"].into_iter().chain(own) {
            assert_refused(call_blindly(reader, call).await, Code::PermissionDenied, "READ_ONLY_TOKEN", "read-only");
        }
    }
    let mut peer = Peer::connect(&at_manager, 1).await;
    peer.forward(&chain.case, &note("smuggled"), false);
    assert_refused(peer.try_next().await, Code::PermissionDenied, "READ_ONLY_TOKEN", "read-only");
}

#[tokio::test]
async fn a_stream_ends_with_its_token_and_a_link_renews_itself() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let relay = Relay::start(&cluster.manager.url);
    let replica = cluster.replica_via(&vendor, &relay.url).with(["--link-ttl", "3s"]).started().await;
    let client = replica.client(&vendor);
    client.linked().await;
    let case = client.create("renewed").await;
    let mut followers = Vec::new();
    for node in [&cluster.manager, &replica] {
        followers.push(
            node.client_with(&vendor.token_for(&node.actor, Duration::from_secs(4), Scope::Unlimited))
                .follow(&case)
                .await,
        );
    }
    let mut written = 0;
    eventually("the link has been renewed twice", async || {
        client.submit(&case, &note("across renewals")).await.unwrap();
        written += 1;
        relay.sync_up.crossed().iter().filter(|request| request.hello.is_some()).count() >= 3
    })
    .await;
    assert_eq!(direct.tail(&case).await.index, written);
    assert_eq!(replica.logged("WARN", ""), 0);
    for mut follower in followers {
        let end = soon("the stream's end", async {
            while follower.message().await?.is_some() {}
            Ok(())
        });
        assert_refused(end.await, Code::Unauthenticated, "TOKEN_EXPIRED", "expired");
    }
}

#[tokio::test]
async fn a_replica_sends_no_token_to_a_manager_that_cannot_prove_the_pinned_key() {
    let ((cluster, vendor, _), impostor) = (Cluster::with_vendor().await, Cluster::start().await);
    let relay = Relay::start(&impostor.manager.url);
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    assert!(
        replica.client(&vendor).link_is(pb::LinkState::Down).await.link_error.contains("cannot prove the pinned key")
    );
    assert_eq!(relay.sync_up.crossed(), []);

    // Nor is it enough to show the right manifest, with a signature of some other nonce.
    let (port, identity) = (Port::reserve(), cluster.operator.identity());
    let stale = identity.answer_challenge(&caseledger_shared::chain::Hex([0; 32])).to_string();
    let replaying = tower::util::MapResponseLayer::new(move |mut response: http::Response<tonic::body::Body>| {
        response.headers_mut().insert("caseledger-manifest", identity.manifest().to_json().parse().unwrap());
        response.headers_mut().insert("caseledger-proof", stale.parse().unwrap());
        response
    });
    let incoming = tonic::transport::server::TcpIncoming::bind(port.address()).unwrap();
    tokio::spawn(
        tonic::transport::Server::builder()
            .layer(replaying)
            .add_service(tonic_health::server::health_reporter().1)
            .serve_with_incoming(incoming),
    );
    let replica = cluster.replica_via(&vendor, &format!("http://{}", port.address())).started().await;
    assert!(replica.client(&vendor).link_is(pb::LinkState::Down).await.link_error.contains("cannot prove the key"));
}

#[tokio::test]
async fn plaintext_is_refused_off_loopback_before_any_socket_is_opened() {
    let mut cluster = Cluster::prepare();
    let listen = cluster.manager.argv.iter().position(|flag| flag == "--listen").unwrap();
    cluster.manager.argv[listen + 1] = "0.0.0.0:0".into();
    assert!(cluster.manager.refusal_to_start().await.contains("refusing to serve plaintext on 0.0.0.0:0"));
    // Were the guard to fail, this address would still reach no further than this test's own port.
    let url = format!("http://0.0.0.0:{}", cluster.manager.port.number);
    assert!(cluster.replica_via(&cluster.operator, &url).refusal_to_start().await.contains("refusing to dial"));
}

#[tokio::test]
async fn nodes_speak_tls_and_check_the_certificate() {
    let mut cluster = Cluster::prepare();
    let (files, [other_certificate, _]) = (cluster.certify("true"), cluster.certify("other"));
    cluster.manager.secure(&files);
    cluster.manager.start().await;
    let vendor = cluster.enrol("vendor").await;
    let mut replica = cluster.replica_via(&vendor, &cluster.manager.url).with(["--tls-ca", &files[0]]);
    replica.secure(&files);
    replica.start().await;
    let client = replica.client(&vendor);
    client.linked().await;
    client.submit(&client.create("encrypted").await, &note("secret")).await.unwrap();

    let doubter =
        cluster.replica_via(&vendor, &cluster.manager.url).with(["--tls-ca", &other_certificate]).started().await;
    assert!(doubter.client(&vendor).link_is(pb::LinkState::Down).await.link_error.contains("certificate"));
}

#[tokio::test]
async fn a_tokens_times_may_have_a_fraction() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let key = read_key(&vendor.folder.join("signing.key")).unwrap();
    let now = now().wall.seconds() as f64;
    let list = async |from: f64, until: f64| {
        let claims = json!({"iss": vendor.uri(), "aud": cluster.operator.uri(), "nbf": now + from, "exp": now + until});
        let signed =
            [json!({"alg": "EdDSA"}), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let token = format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(key.sign(signed.as_bytes()).0));
        cluster.manager.client_with(&token).ledger().list_cases(pb::ListCasesRequest::default()).await
    };
    list(-0.5, 600.25).await.unwrap();
    assert_refused(list(-9.5, -0.5).await, Code::Unauthenticated, "TOKEN_EXPIRED", "expired");
    assert_refused(list(300.5, 600.5).await, Code::Unauthenticated, "BAD_TOKEN", "not valid yet");
}
