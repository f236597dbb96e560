//! What a manager does after a start: on its own disk, on one that was rolled back, and on a slowly made backup.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use caseledger_proto as pb;
use caseledger_tests::*;
use tonic::Code;

use crate::{cases::join, recovery::Aftermath};

fn snapshot_of(cluster: &Cluster) -> PathBuf {
    cluster.root.path().join("snapshot.log")
}

fn take_snapshot(cluster: &Cluster) {
    fs::copy(cluster.manager.first_segment(), snapshot_of(cluster)).unwrap();
}

/// As a disk's snapshot does: old content, in the very same folder.
async fn roll_back(cluster: &mut Cluster) {
    cluster.manager.kill();
    fs::copy(snapshot_of(cluster), cluster.manager.first_segment()).unwrap();
    fs::remove_dir_all(cluster.manager.data.join("index")).unwrap();
    fs::remove_file(cluster.manager.data.join("high-water")).unwrap();
    cluster.manager.start().await;
}

fn operate(cluster: &Cluster, words: &[&str]) -> String {
    succeed(&mut cluster.operator.cli(&cluster.manager, words))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_manager_on_a_rolled_back_disk_gets_everything_back_and_acts_on_nothing_stale() {
    let mut after = Aftermath::of(Cluster::start_embedded().await, take_snapshot).await;
    roll_back(&mut after.cluster).await;
    after.recovers().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rollback_is_proved_by_a_replica_of_another_case_and_a_fork_is_served_to_nobody() {
    let (mut cluster, owner, client) = Cluster::embedded_with_vendor().await;
    let (removed, bystander) = (cluster.enrol("removed").await, cluster.enrol("bystander").await);
    let (mut own, other) = (cluster.replica(&owner).await, cluster.replica(&bystander).await);
    let case = client.create("rolled back").await;
    join(&client, &case, &removed, &cluster.manager.client(&removed)).await;
    let before = client.tail(&case).await;
    own.client(&owner).manager_signed(&case, before).await;
    take_snapshot(&cluster);
    let removal = position(&client.act(&case, on("Remove", &removed.uri())).await.ledger_position);
    own.client(&owner).manager_signed(&case, removal).await;
    other.client(&bystander).create("another").await;
    own.kill();
    roll_back(&mut cluster).await;
    cluster.manager.logs("WARN", "bystander.example has proved").await;
    let intruder = cluster.manager.client(&removed);
    assert_refused(intruder.try_case(&case).await, Code::Unavailable, "RECOVERING", "in recovery");

    // The operator does not wait for the owner's replica, and the case forks.
    operate(&cluster, &["recovery", "release", "--discard-unsigned", "--yes"]);
    intruder.act(&case, note("in place of the removal")).await;
    own.start().await;
    cluster.manager.logs("ERROR", "FORK").await;
    assert_refused(intruder.try_case(&case).await, Code::Unavailable, "RECOVERING", "operator");
    assert_refused(intruder.submit(&case, &note("again")).await, Code::Unavailable, "RECOVERING", "operator");
    assert_eq!(cluster.manager.metric(&cluster.operator, "forked_cases").await, 1.0);
    assert!(operate(&cluster, &["recovery", "status"]).contains(&format!("two histories of {case}")));
    assert_eq!(cluster.admin().tail(&case).await.index, removal.index);
    intruder.create("other cases go on").await;

    assert!(fail(&mut cluster.operator.cli(&cluster.manager, &["recovery", "release", &case])).1.contains("FORKED"));
    operate(&cluster, &["recovery", "release", &case, "--yes"]);
    assert_eq!(intruder.tail(&case).await.index, removal.index);
    own.client(&owner).shows(&case, pb::CaseCondition::Forked).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_manager_whose_replicas_are_down_waits_and_says_for_whom() {
    let (mut cluster, vendor, client) = Cluster::embedded_with_vendor().await;
    let (mut replica, case) = (cluster.replica(&vendor).await, client.create("waiting").await);
    replica.client(&vendor).reaches(&case, client.tail(&case).await).await;
    let ends = [&["recovery", "release"][..], &["node", "forget", "https://vendor.example"]];
    for end in [None].into_iter().chain(ends.map(Some)) {
        replica.kill();
        cluster.manager.stop().await;
        cluster.manager.start().await;
        let client = cluster.manager.client(&vendor);
        assert_refused(client.try_case(&case).await, Code::Unavailable, "RECOVERING", "of https://vendor.example");
        assert_eq!(cluster.manager.metric(&cluster.operator, "waiting").await, 1.0);
        assert!(cluster.manager.logged("INFO", "waiting for the replicas of https://vendor.example") > 0);
        assert!(
            operate(&cluster, &["recovery", "status"]).contains("waits for the replicas of https://vendor.example")
        );
        match end {
            None => {
                // Whoever has no token learns no name.
                let forged = vendor.token(&cluster.manager.actor).replace('.', ".A");
                assert_refused(
                    cluster.manager.client_with(&forged).try_case(&case).await,
                    Code::Unauthenticated,
                    "BAD_TOKEN",
                    "",
                );
                replica.start().await;
                until("it serves", async || client.try_case(&case).await.ok()).await;
            }
            Some(words) => {
                assert!(fail(&mut cluster.operator.cli(&cluster.manager, words)).1.contains("--yes"));
                operate(&cluster, &[words, &["--yes"]].concat());
            }
        }
        client.act(&case, note("goes on")).await;
    }
    cluster.manager.kill();
    cluster.manager.start().await;
    cluster.manager.client(&vendor).act(&case, note("with no witness left")).await;
}

fn check(data: &Path) -> String {
    succeed(command(program("caseledger")).args(["check", "--data"]).arg(data))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_copy_of_a_running_log_restores_all_that_was_durable_with_no_replica() {
    const FILLER: u8 = 0xc0;
    let (mut cluster, vendor, client) = Cluster::embedded_with_vendor().await;
    let chain = Chain::with_notes(&client, 5).await;
    client.manager_signed(&chain.case, chain.tail()).await;
    let early = fs::read(cluster.manager.first_segment()).unwrap();
    let end = early.iter().rposition(|byte| *byte != FILLER).unwrap() + 1;
    for _ in 0..40 {
        client.act(&chain.case, note("while the copier pauses")).await;
    }
    cluster.manager.kill();
    let mut late = Vec::new();
    fs::File::open(cluster.manager.first_segment()).unwrap().read_to_end(&mut late).unwrap();

    // The copier has read on to `paused`, and saw that much of the next batch. Release 0.1 filled with zeros.
    let holes = [(0, 1, FILLER), (0, 10_240, FILLER), (100, 4096, FILLER), (0, 10_240, 0)];
    for (seen, paused, filler) in holes {
        let mut copy = late.clone();
        copy[end + seen..end + paused].fill(filler);
        fs::remove_dir_all(&cluster.manager.data).unwrap();
        fs::create_dir_all(cluster.manager.data.join("log")).unwrap();
        fs::write(cluster.manager.first_segment(), copy).unwrap();
        assert!(check(&cluster.manager.data).contains("Everything verifies: 1 case, 6 entries"), "{seen} {paused}");
        cluster.manager.start().await;
        assert_eq!(cluster.admin().entries(&chain.case).await, chain.entries);
        operate(&cluster, &["recovery", "release", "--yes"]);
        let next = cluster.manager.client(&vendor).act(&chain.case, note("goes on")).await;
        cluster.admin().manager_signed(&chain.case, position(&next.ledger_position)).await;
        cluster.manager.stop().await;
        assert!(check(&cluster.manager.data).contains("Everything verifies: 1 case, 7 entries"));
    }
}
