//! `/metrics` and the example alert rules.

use std::{fs::File, path::Path};

use caseledger_tests::*;
use http::StatusCode;
use tonic::Code;

/// A manager and a replica in whose lives each counter has had a reason to move.
async fn troubled() -> (Cluster, Org, Node) {
    let (mut cluster, vendor, direct) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&direct, 1).await;
    let replica = cluster.replica(&vendor).await;
    let client = replica.client(&vendor);
    client.manager_signed(&chain.case, chain.tail()).await;
    cluster.manager.stop().await;
    let first = forged_note(&chain.entries[1], &vendor.uri());
    client.deliver(&forged_note(&first, &vendor.uri())).await;
    client.deliver(&first).await;
    cluster.manager.start().await;
    eventually("the split is repaired", async || replica.metric(&vendor, "repairs_total").await > 0.0).await;

    let direct = cluster.manager.client(&vendor);
    let tail = direct.fill(&chain.case, 1, "after the repair").await;
    client.reaches(&chain.case, tail).await;
    client.deliver(&caseledger_proto::CaseLedgerEntry { log_index: Some(9), ..first }).await;
    for client in [&direct, &client] {
        client.submit(&chain.case, &"{").await.unwrap_err();
    }
    let peer = Peer::connect(&direct, 0).await;
    eventually("a stale position draws a replay", async || {
        peer.reject(&chain.case, Some(chain.at(0)));
        cluster.counters().await.replays > 0
    })
    .await;
    assert!(cluster.manager.metric(&cluster.operator, "lag_entries").await > 0.0);
    (cluster, vendor, replica)
}

#[tokio::test]
async fn each_counter_moves_and_no_label_tells_of_a_case() {
    let (cluster, vendor, replica) = troubled().await;
    for (node, own) in [(&cluster.manager, &cluster.operator), (&replica, &vendor)] {
        let text = node.metrics(own).await;
        let counters: Vec<_> = text
            .lines()
            .filter_map(|line| line.strip_prefix("caseledger_")?.split(' ').next())
            .filter(|name| name.contains("_total"))
            .collect();
        assert!(counters.len() >= 7 && counters.contains(&r#"refusals_total{reason="BAD_JSON"}"#), "{text}");
        for name in counters.into_iter().chain(["sync_seconds_count"]) {
            eventually(&format!("{name} moves"), async || node.metric(own, name).await > 0.0).await;
        }
        assert!(!text.contains("urn:") && !text.contains(".example"));
    }
    assert_eq!(cluster.manager.get("/metrics", &[]).await.status(), StatusCode::UNAUTHORIZED);
    let anothers = format!("Bearer {}", vendor.token(&cluster.manager.actor));
    assert_eq!(cluster.manager.get("/metrics", &[("authorization", &anothers)]).await.status(), StatusCode::FORBIDDEN);
}

#[tokio::test]
async fn a_scrapers_token_opens_the_metrics_and_no_case() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (case, replica) = (direct.create("not for the scraper").await, cluster.replica(&vendor).await);
    for (node, own) in [(&cluster.manager, &cluster.operator), (&replica, &vendor)] {
        let token = succeed(&mut own.cli(node, &["token", "--metrics-only"]));
        let (header, scraper) = (format!("Bearer {}", token.trim()), node.client_with(token.trim()));
        assert_eq!(node.get("/metrics", &[("authorization", &header)]).await.status(), StatusCode::OK);
        assert_refused(scraper.try_case(&case).await, Code::Unauthenticated, "BAD_TOKEN", "only `/metrics`");
        assert_refused(Node::sign_in_link(&scraper).await, Code::Unauthenticated, "BAD_TOKEN", "only `/metrics`");
    }
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_the_metrics_and_the_rules() {
    let (cluster, vendor, replica) = troubled().await;
    let (saved, mut served) = (cluster.root.path().join("metrics"), String::new());
    for text in [cluster.manager.metrics(&cluster.operator).await, replica.metrics(&vendor).await] {
        std::fs::write(&saved, &text).unwrap();
        succeed(command("promtool").args(["check", "metrics"]).stdin(File::open(&saved).unwrap()));
        served += &text;
    }
    let rules = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/alerts.yml");
    assert!(succeed(command("promtool").args(["check", "rules"]).arg(&rules)).contains("SUCCESS"));
    let rules = std::fs::read_to_string(rules).unwrap();
    for name in rules
        .split(|character: char| !character.is_alphanumeric() && character != '_')
        .filter(|word| word.starts_with("caseledger_"))
    {
        assert!(served.contains(&format!("# TYPE {name} ")), "no node serves {name}");
    }
}
