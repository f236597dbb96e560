//! Links that are slow, and managers that are frozen.

use std::time::Duration;

use caseledger_proto as pb;
use caseledger_tests::*;
use rustix::process::Signal;
use tokio::{task::spawn_blocking, time::timeout};

use crate::database::Database;

/// An act of this size goes up through a replica and comes back to it, and the command sends another to the manager.
async fn passes_both_ways_at_128_kbit(bytes: usize) {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (other, address) = (cluster.enrol("other").await, cluster.manager.port.address());
    let lines = [Line::to(address, Some(128_000)).await, Line::to(address, Some(128_000)).await];
    let replica = cluster.replica_via(&vendor, &lines[0].url).started().await;
    let (client, file) = (replica.client(&vendor), cluster.root.path().join("large.txt"));
    let (case, others) = (client.create("slow").await, cluster.manager.client(&other).create("direct").await);
    std::fs::write(&file, "x".repeat(bytes)).unwrap();
    let mut command = other.cli(&cluster.manager, &["note", &others, "--file", file.to_str().unwrap()]);
    command.env("CASELEDGER_SERVER", &lines[1].url);
    let command = spawn_blocking(move || succeed(&mut command));

    let large = note(&"x".repeat(bytes));
    let receipt = timeout(Duration::from_secs(600), client.submit(&case, &large)).await.unwrap().unwrap();
    assert_eq!(position(&receipt.ledger_position), direct.tail(&case).await);
    assert!(command.await.unwrap().contains("Added the note"));
    assert_eq!((lines[0].connections(), lines[1].connections(), cluster.counters().await.replays), (1, 1, 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs over a minute"]
async fn an_act_that_takes_longer_than_any_time_limit_passes_both_ways() {
    passes_both_ways_at_128_kbit(540_000).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs seven minutes"]
async fn long_the_largest_act_passes_both_ways() {
    passes_both_ways_at_128_kbit(3_140_000).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_that_a_caller_waits_for_overtakes_a_catch_up() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let line = Line::to(cluster.manager.port.address(), Some(16_000_000)).await;
    let mut replica = cluster.replica_via(&vendor, &line.url).started().await;
    let (client, case) = (replica.client(&vendor), replica.client(&vendor).create("up to date").await);
    replica.stop().await;
    for _ in 0..200 {
        direct.fill(&direct.create("behind").await, 1, &"x".repeat(100_000)).await;
    }
    let before = line.bytes();
    replica.start().await;
    eventually("the catch-up is under way", async || line.bytes() > before + 200_000).await;
    client.act(&case, note("urgent")).await;
    client.create("new, and urgent too").await;
    let crossed = line.bytes() - before;
    assert!(crossed < 14_000_000, "they have waited behind {crossed} of 20 million bytes");
    eventually("it knows its lag", async || replica.metric(&vendor, "lag_entries").await > 0.0).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn links_spread_over_the_managers_and_leave_one_that_is_frozen() {
    let database = Database::start();
    let cluster = database.cluster().await;
    let (second, vendor) = (database.manager(&cluster, "second").started().await, cluster.enrol("vendor").await);
    let mut replica = cluster.replica_via(&vendor, &format!("{},{}", cluster.manager.url, second.url));
    for manager in [&second, &cluster.manager] {
        let links = async || {
            let status =
                manager.client(&cluster.operator).manager().get_manager_status(pb::GetManagerStatusRequest {}).await;
            status.unwrap().into_inner().links
        };
        eventually("a start picks this manager", async || {
            replica.kill();
            eventually("the last link has gone", async || links().await == 0).await;
            replica.start().await;
            replica.ready().await;
            links().await == 1
        })
        .await;
    }
    let client = replica.client(&vendor);
    let case = client.create("frozen").await;
    cluster.manager.signal(Signal::STOP);
    // It may have been frozen with the writer lease, so the other may have to wait for that.
    until("a write succeeds", async || client.submit(&case, &crate::disks::numbered(1)).await.ok()).await;
    assert!(replica.logged("INFO", "the manager has been silent for 3 s") > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_manager_pushes_only_so_much_that_the_replica_has_not_reported_as_taken() {
    use prost::Message;

    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (case, relay) = (direct.create("large").await, Relay::start(&cluster.manager.url));
    let tail = direct.fill(&case, 40, &"x".repeat(200_000)).await;
    relay.sync_up.filter(|request| request.taken = 0);
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let sent = || relay.sync_down.crossed().iter().map(Message::encoded_len).sum::<usize>();
    eventually("its credit is spent", async || sent() >= 2 << 20).await;
    let responses = relay.sync_down.crossed().len();
    eventually("answers and heartbeats go on", async || relay.sync_down.crossed().len() > responses).await;
    assert!(sent() < 3 << 20, "{}", sent());

    relay.sync_up.filter(|_| {});
    let taken = relay.sync_down.crossed().len() as u64;
    relay.sync_up.inject(caseledger_proto::SyncRequest { taken, ..Default::default() });
    replica.ready().await;
    assert_eq!(replica.client(&vendor).tail(&case).await, tail);
}
