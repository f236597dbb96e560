//! A link through a proxy that ends its streams or its connection, and to addresses that do not answer.

use std::time::Duration;

use caseledger_client::handshake::Proven;
use caseledger_tests::*;
use tokio::{net::TcpListener, time::timeout};
use tonic::transport::Server;

fn links_opened(relay: &Relay) -> usize {
    relay.sync_up.crossed().iter().filter(|request| request.hello.is_some()).count()
}

#[tokio::test]
async fn a_broken_gossip_stream_is_opened_again_and_leaves_the_link_alone() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let relay = Relay::start(&cluster.manager.url);
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let client = replica.client(&vendor);
    let case = client.create("gossiped").await;
    eventually("they gossip", async || relay.gossip_down.is_open()).await;
    relay.gossip_down.break_off("the body is too large");
    replica.logs("WARN", "the body is too large").await;
    let receipt = client.act(&case, note("after the break")).await;
    client.validated(&case, position(&receipt.ledger_position)).await;
    assert_eq!(links_opened(&relay), 1);
}

#[tokio::test]
async fn a_link_that_keeps_ending_shows_with_its_cause() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let relay = Relay::start(&cluster.manager.url);
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let client = replica.client(&vendor);
    for count in 1..=3 {
        eventually("it has linked", async || links_opened(&relay) == count && relay.sync_down.is_open()).await;
        assert_eq!(client.status().await.link_warning, "");
        relay.sync_down.break_off("the proxy has timed out");
    }
    replica.logs("WARN", "keeps ending; the last cause: the proxy has timed out").await;
    assert!(succeed(&mut vendor.cli(&replica, &["node", "status"])).contains("keeps ending"));
    assert_eq!(replica.metric(&vendor, "link_drops_total").await, 3.0);
}

#[tokio::test]
async fn calls_are_passed_on_after_a_proxys_goaway() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let relay = Relay::start_on(Server::builder().max_connection_age(Duration::from_secs(1)), &cluster.manager.url);
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let client = replica.client(&vendor);
    eventually("the link has been renewed", async || {
        client.create("passed on").await;
        links_opened(&relay) > 1
    })
    .await;
}

#[tokio::test]
async fn an_address_that_is_silent_does_not_hold_up_the_next() {
    let (cluster, silent) = (Cluster::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let endpoint = cluster.manager.dial.endpoint(&cluster.manager.url).unwrap();
    let addresses = [silent.local_addr().unwrap(), cluster.manager.port.address()];
    let node = timeout(PATIENCE, Proven::connect_to_any(&endpoint, addresses.into_iter())).await.unwrap().unwrap();
    assert_eq!(node.manifest.actor, cluster.manager.actor);
}

#[tokio::test]
async fn a_replica_that_is_gone_can_be_forgotten() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (case, [mut gone, kept]) =
        (direct.create("followed").await, [cluster.replica(&vendor).await, cluster.replica(&vendor).await]);
    let nodes = async || {
        Vec::from_iter(direct.peers(&case).await.into_iter().map(|peer| peer.node).filter(|node| !node.is_empty()))
    };
    eventually("both have acknowledged", async || nodes().await.len() == 2).await;
    let (id, uri) = (gone.client(&vendor).status().await.node_id, vendor.uri());
    let forget = |id: &str| cluster.operator.cli(&cluster.manager, &["node", "forget", &uri, id]);
    assert!(fail(&mut forget(&id[..8])).1.contains("is linked now"));
    assert!(fail(&mut forget("none")).1.contains("0 replicas"));
    gone.stop().await;
    eventually("its link has gone", async || cluster.counters().await.links == 1).await;
    succeed(&mut forget(&id[..8]));
    assert_eq!(nodes().await, [kept.client(&vendor).status().await.node_id]);
    assert_eq!(
        cluster
            .admin()
            .manager()
            .get_recovery(caseledger_proto::GetRecoveryRequest {})
            .await
            .unwrap()
            .get_ref()
            .nodes
            .len(),
        1
    );
}

#[tokio::test]
async fn replicas_that_share_a_pool_take_a_folder_each_and_the_same_ones_again() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let mut rounds = Vec::new();
    for _ in 0..2 {
        let mut replicas = [(); 2].map(|()| cluster.replica_via(&vendor, &cluster.manager.url).with(["--data-pool"]));
        let mut ids = Vec::new();
        for replica in &mut replicas {
            replica.argv[2] = cluster.root.path().join("pool").display().to_string();
            replica.start().await;
            ids.push(replica.client(&vendor).status().await.node_id);
        }
        rounds.push(ids);
    }
    assert!(rounds[0] == rounds[1] && rounds[0][0] != rounds[0][1], "{rounds:?}");
}
