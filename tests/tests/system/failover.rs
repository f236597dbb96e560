//! Managers whose PostgreSQL database is restarted, switched over, or replaced by an older copy.

use std::{fs, time::Instant};

use caseledger_tests::*;
use tonic::Code;

use crate::{database::Database, disks::numbered, recovery::Aftermath};

/// A manager that uses whichever of the two servers takes writes.
async fn cluster_on(first: &Database, second: &Port) -> Cluster {
    let mut cluster = Cluster::prepare_embedded();
    let url = format!("postgres://test@{},{}/ledger", first.port.address(), second.address());
    cluster.manager.argv.extend(["--store".into(), url]);
    cluster.manager.start().await;
    cluster
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_switchover_to_a_synchronous_standby_needs_no_operator_even_with_the_replicas_down() {
    for is_replica_up in [true, false] {
        let primary = Database::start();
        let standby = primary.base_backup(&["-R"]);
        standby.control("start");
        primary.sql("postgres", "ALTER SYSTEM SET synchronous_standby_names = '*'");
        primary.sql("postgres", "SELECT pg_reload_conf()");
        let cluster = cluster_on(&primary, &standby.port).await;
        let vendor = cluster.enrol("vendor").await;
        let (client, mut replica) = (cluster.manager.client(&vendor), cluster.replica(&vendor).await);
        let chain = Chain::with_notes(&client, 3).await;
        replica.client(&vendor).validated(&chain.case, chain.tail()).await;
        if !is_replica_up {
            replica.kill();
        }
        primary.control_in_mode("stop", "fast");
        standby.control("promote");
        let began = Instant::now();
        let receipt = until("writes resume", async || client.try_act(&chain.case, numbered(1)).await.ok()).await;
        eprintln!("writes resumed {:?} after the promotion; replica up: {is_replica_up}", began.elapsed());
        assert_eq!(position(&receipt.ledger_position).index, 4);
        assert!(!cluster.manager.log().contains("in recovery"));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_stale_standby_or_a_started_base_backup_starts_a_recovery_that_gets_everything_back() {
    // With its own copy gone too, a manager has only the replicas' word.
    for (is_standby, keeps_running) in [(true, true), (true, false), (false, false)] {
        let (primary, port, mut stale) = (Database::start(), Port::reserve(), None);
        let back_up = |_: &Cluster| stale = Some(primary.base_backup(if is_standby { &["-R"] } else { &[] }));
        let mut after = Aftermath::of(cluster_on(&primary, &port).await, back_up).await;
        if !keeps_running {
            after.cluster.manager.kill();
            fs::remove_dir_all(&after.cluster.manager.data).unwrap();
        }
        primary.control("stop");
        let stale = stale.unwrap().listening_on(port);
        stale.control("start");
        if is_standby {
            stale.control("promote");
        }
        if !keeps_running {
            after.cluster.manager.start().await;
        }
        after.recovers().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_gate_belongs_to_the_database_and_a_vouch_counts_through_any_manager() {
    let database = Database::start();
    let mut cluster = database.cluster().await;
    let (mut second, vendor) = (database.manager(&cluster, "second").started().await, cluster.enrol("vendor").await);
    let (mut replica, case) = (cluster.replica(&vendor).await, second.client(&vendor).create("rolling").await);
    replica.client(&vendor).reaches(&case, second.client(&vendor).tail(&case).await).await;
    replica.kill();
    for manager in [&mut cluster.manager, &mut second] {
        manager.stop().await;
        manager.start().await;
        manager.client(&vendor).act(&case, note("after a rolling restart")).await;
    }

    cluster.manager.stop().await;
    second.stop().await;
    database.control("restart");
    cluster.manager.start().await;
    second.start().await;
    let client = second.client(&vendor);
    assert_refused(client.try_case(&case).await, Code::Unavailable, "RECOVERING", "of https://vendor.example");
    replica.start().await;
    until("the other manager serves too", async || client.try_act(&case, numbered(1)).await.ok()).await;
}
