//! Several managers on one PostgreSQL database.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    time::{Duration, Instant},
};

use caseledger_proto as pb;
use caseledger_tests::*;
use rustix::process::Signal;
use tonic::Code;

use crate::{
    cases::{join, propose},
    database::{Database, PASSWORD},
    disks::{is_serving, numbered},
    history::Load,
    recovery::Aftermath,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn three_managers_make_one_chain_of_each_case_and_take_each_id_once() {
    let database = Database::start();
    let cluster = database.cluster().await;
    let (others, vendor) = (database.two_more(&cluster).await, cluster.enrol("vendor").await);
    let clients: Vec<_> = [&cluster.manager, &others[0], &others[1]].map(|node| node.client(&vendor)).into();
    for cases in [1, 1000] {
        let load = Load::start(clients.clone(), cases, 64, Duration::ZERO).await;
        load.goes_on(2000).await;
        load.check().await;
    }
    let case = clients[0].create("retried everywhere").await;
    for number in 1..=20 {
        let receipts =
            futures_util::future::join_all(clients.iter().map(|client| client.act(&case, numbered(number)))).await;
        assert!(receipts.iter().all(|receipt| position(&receipt.ledger_position).index == number as i32));
        assert_eq!(receipts.iter().filter(|receipt| !receipt.duplicate).count(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn what_one_manager_does_holds_at_once_on_all_and_an_embargo_ends_once() {
    let database = Database::start();
    let cluster = database.cluster().await;
    let ([second, third], owner, guest) =
        (database.two_more(&cluster).await, cluster.enrol("owner").await, cluster.enrol("guest").await);
    let (client, replica) = (second.client(&owner), cluster.replica_via(&guest, &third.url).started().await);
    let case = client.create("everywhere").await;
    join(&client, &case, &guest, &cluster.manager.client(&guest)).await;
    replica.client(&guest).manager_signed(&case, client.tail(&case).await).await;
    let cut_off = position(&client.act(&case, on("Remove", &guest.uri())).await.ledger_position);
    client.act(&case, propose("brief", Duration::from_secs(4))).await;
    client.act(&case, on("Add", "brief")).await;
    assert_eq!(third.client(&guest).tail(&case).await, cut_off);
    replica.client(&guest).manager_signed(&case, cut_off).await;

    let (mut follower, token) = (third.client(&guest).follow(&case).await, cluster.manager.client(&guest));
    let manifest_json = fs::read_to_string(guest.revoke()).unwrap();
    client.trust().submit_manifest(pb::SubmitManifestRequest { manifest_json }).await.unwrap();
    assert_eq!(token.try_case(&case).await.unwrap_err().code(), Code::Unauthenticated);
    soon("the open stream to end", async { while follower.message().await.is_ok() {} }).await;

    eventually("the embargo has ended", async || client.case(&case).await.embargo_state == "EXITED").await;
    for node in [&cluster.manager, &second, &third] {
        node.client(&owner).act(&case, note("afterwards")).await;
    }
    let chain = Chain::of(&client, &case).await;
    assert_eq!(chain.semantic_types().iter().filter(|kind| **kind == "remove_embargo_event_from_case").count(), 1);
    assert!(replica.files().iter().all(|(_, bytes)| !String::from_utf8_lossy(bytes).contains("afterwards")));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nothing_acknowledged_is_lost_when_managers_and_the_database_fail() {
    let database = Database::start();
    let mut cluster = database.cluster().await;
    let ([mut second, mut third], vendor) = (database.two_more(&cluster).await, cluster.enrol("vendor").await);
    let urls = [&cluster.manager, &second, &third].map(|node| node.url.clone()).join(",");
    let replicas =
        [cluster.replica_via(&vendor, &urls).started().await, cluster.replica_via(&vendor, &urls).started().await];
    let nodes: Vec<_> =
        [&cluster.manager, &second, &third].into_iter().chain(&replicas).map(|node| node.client(&vendor)).collect();
    let (through, probe) = (replicas[0].client(&vendor), nodes[0].create("probe").await);
    through.linked().await;
    let load = Load::start(nodes, 4, 12, Duration::from_millis(5)).await;
    for manager in [&mut cluster.manager, &mut second, &mut third] {
        load.goes_on(50).await;
        manager.kill();
        let began = Instant::now();
        until("writes resume", async || through.submit(&probe, &note("resumed")).await.ok()).await;
        eprintln!("writes through a replica resumed {:?} after a kill", began.elapsed());
        succeed(vendor.cli(manager, &["note", "probe", "by the command"]).env("CASELEDGER_SERVER", &urls));
        manager.start().await;
    }
    // One is paused in its turn, with a commit under way.
    for is_paused in [true, false] {
        load.goes_on(50).await;
        database.hold_commits(true);
        let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        eventually("a commit waits", async || database.sql("postgres", &format!("SELECT count(*) {waiting}")) == "1")
            .await;
        let managers = [&cluster.manager, &second, &third];
        if is_paused {
            managers.iter().for_each(|manager| manager.signal(Signal::STOP));
            database.hold_commits(false);
            let fourth = database.manager(&cluster, "fourth").started().await;
            let client = fourth.client(&vendor);
            until("it writes", async || client.try_act(&probe, note("past a silent turn")).await.ok()).await;
            managers.iter().for_each(|manager| manager.signal(Signal::CONT));
        } else {
            // The commit stands, and its manager never hears so.
            database.sql("postgres", &format!("SELECT pg_terminate_backend(pid) {waiting}"));
            database.hold_commits(false);
        }
    }
    load.goes_on(50).await;
    database.control("restart");
    load.goes_on(50).await;
    for node in [&cluster.manager, &second, &third] {
        eventually("the manager is back", async || node.client(&vendor).try_case(&probe).await.is_ok()).await;
        assert!(!node.log().contains("in recovery, since") && !node.log().contains(PASSWORD));
    }
    load.check().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn with_the_database_away_calls_are_unavailable_and_replicas_still_serve_reads() {
    let database = Database::start();
    let cluster = database.cluster().await;
    let vendor = cluster.enrol("vendor").await;
    let (direct, replica) = (cluster.manager.client(&vendor), cluster.replica(&vendor).await);
    let (client, chain) = (replica.client(&vendor), Chain::with_notes(&direct, 3).await);
    client.reaches(&chain.case, chain.tail()).await;
    database.control("stop");
    eventually("health says so", async || !is_serving(&direct).await).await;
    assert_refused(direct.try_case(&chain.case).await, Code::Unavailable, "DATABASE_AWAY", "database");
    assert_eq!(client.submit(&chain.case, &note("no")).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(client.entries(&chain.case).await, chain.entries);
    let mut second = database.manager(&cluster, "second");
    second.spawn();
    second.logs("WARN", "waiting for the database: cannot connect").await;
    assert!(
        second.get("/livez", &[]).await.status().is_success()
            && !second.is_ready().await
            && !second.log().contains(PASSWORD)
    );
    assert_refused(second.client(&vendor).try_case(&chain.case).await, Code::Unavailable, "STARTING", "starting");

    database.control("start");
    let receipt = until("writes resume", async || client.submit(&chain.case, &numbered(1)).await.ok()).await;
    assert!(position(&receipt.ledger_position).index == 4 && is_serving(&direct).await);
    second.ready().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_database_restored_from_an_old_dump_gets_everything_back_from_replicas() {
    // A manager notices by its own copy, or with none by the table's new id.
    for keeps_running in [true, false] {
        let database = Database::start();
        let dump = database.folder.path().join("dump.sql");
        let back_up = |_: &Cluster| _ = succeed(command("pg_dump").args([&database.url("ledger"), "-f"]).arg(&dump));
        let mut after = Aftermath::of(database.cluster().await, back_up).await;
        if !keeps_running {
            after.cluster.manager.kill();
            fs::remove_dir_all(&after.cluster.manager.data).unwrap();
        }
        database.sql("postgres", "DROP DATABASE ledger WITH (FORCE)");
        database.sql("postgres", "CREATE DATABASE ledger");
        succeed(
            command("psql")
                .args([&database.url("ledger"), "--single-transaction", "-v", "ON_ERROR_STOP=1", "-f"])
                .arg(&dump),
        );
        if !keeps_running {
            after.cluster.manager.start().await;
        }
        after.recovers().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_moved_ledger_is_the_same_ledger_and_is_moved_only_once() {
    let (database, mut cluster) = (Database::start(), Cluster::start_embedded().await);
    let (vendor, revoked) = (cluster.enrol("vendor").await, cluster.enrol("revoked").await);
    let (client, replica) = (cluster.manager.client(&vendor), cluster.replica(&vendor).await);
    let (case, token) = (client.create("moved").await, revoked.token(&cluster.manager.actor));
    let first = client.act(&case, numbered(1)).await;
    let chains = [Chain::of(&client, &case).await, Chain::with_notes(&client, 3000).await];
    let manifest_json = fs::read_to_string(revoked.revoke()).unwrap();
    client.trust().submit_manifest(pb::SubmitManifestRequest { manifest_json }).await.unwrap();

    let old = cluster.manager.data.clone();
    let move_to = |name: &str| {
        let mut moving = command(program("caseledger"));
        moving.args(["move", "--store", &database.url(name), "--data"]).arg(&old);
        moving
    };
    assert!(fail(&mut move_to("ledger")).1.contains("another process"));
    cluster.manager.stop().await;
    assert!(database.manager(&cluster, "manager-data").refusal_to_start().await.contains("caseledger move"));
    assert!(succeed(&mut move_to("ledger")).contains("Moved"));
    assert!(cluster.manager.refusal_to_start().await.contains("has been moved"));

    cluster.manager.argv[2] += "-new";
    cluster.manager.argv.extend(["--store".into(), database.url("ledger")]);
    cluster.manager.start().await;
    let client = cluster.manager.client(&vendor);
    until("the replica has vouched", async || client.try_case(&case).await.ok()).await;
    assert_eq!(client.act(&case, numbered(1)).await.ledger_position, first.ledger_position);
    assert_eq!(cluster.manager.client_with(&token).try_case(&case).await.unwrap_err().code(), Code::Unauthenticated);
    for chain in &chains {
        assert_eq!(client.entries(&chain.case).await, chain.entries);
        replica.client(&vendor).validated(&chain.case, client.fill(&chain.case, 1, "after the move").await).await;
    }
    assert!(succeed(&mut move_to("ledger")).contains("Nothing was changed"));
    assert!(fail(&mut move_to("postgres")).1.contains("another database"));
    assert_eq!((client.tail(&case).await.index, cluster.counters().await.reseeds), (2, 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_database_is_reached_over_verified_tls_and_never_in_plaintext_off_loopback() {
    let (database, cluster) = (Database::start(), Cluster::prepare_embedded());
    let ([certificate, key], [other, _]) = (cluster.certify("database"), cluster.certify("other"));
    for (from, to) in [(&certificate, "data/server.crt"), (&key, "data/server.key")] {
        fs::copy(from, database.folder.path().join(to)).unwrap();
        fs::set_permissions(database.folder.path().join(to), fs::Permissions::from_mode(0o600)).unwrap();
        database.give(to);
    }
    database.sql("postgres", "ALTER SYSTEM SET ssl = on");
    database.control("restart");
    let manager = |url: &str, authority: &str| {
        Node::new("case-manager", &cluster.operator, cluster.manager.data.clone())
            .with(["--store", url, "--tls-ca", authority])
    };
    let url = database.url("ledger?sslmode=require");
    assert!(manager(&url, &other).refusal_to_start().await.contains("certificate"));
    assert!(
        manager("postgres://database.invalid/ledger?sslmode=disable", &other)
            .refusal_to_start()
            .await
            .contains("plaintext")
    );
    let as_for_psql = database.url(&format!("ledger?sslmode=verify-full&sslrootcert={certificate}"));
    manager(&as_for_psql, &other).started().await.stop().await;
    let _running = manager(&url, &certificate).started().await;
    assert_eq!(
        database.sql(
            "postgres",
            "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'caseledger'"
        ),
        "t"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_password_may_come_from_the_environment() {
    let (database, mut cluster) = (Database::start(), Cluster::prepare_embedded());
    database.sql("postgres", "ALTER ROLE test PASSWORD 'from-outside'");
    database.sql("postgres", "CHECKPOINT");
    fs::write(database.folder.path().join("data/pg_hba.conf"), "host all all 127.0.0.1/32 scram-sha-256\n").unwrap();
    database.control("restart");
    cluster.manager.argv.extend(["--store".into(), format!("postgres://test@{}/ledger", database.port.address())]);
    assert!(cluster.manager.refusal_to_start().await.contains("password"));
    cluster.manager.argv.splice(0..0, ["env", "PGPASSWORD=from-outside"].map(String::from));
    cluster.manager.start().await;
    assert!(!cluster.manager.log().contains("from-outside"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_manager_takes_over_from_a_paused_one_of_another_role_with_no_special_right() {
    let (database, cluster) = (Database::start(), Cluster::prepare_embedded());
    let roles = "CREATE ROLE ledger; CREATE ROLE one LOGIN IN ROLE ledger; CREATE ROLE two LOGIN IN ROLE ledger";
    database.sql("ledger", &format!("{roles}; GRANT CREATE ON SCHEMA public TO one"));
    let manager = |role: &str| {
        let url = format!("postgres://{role}@{}/ledger", database.port.address());
        Node::new("case-manager", &cluster.operator, cluster.root.path().join(role)).with(["--store", &url])
    };
    let one = manager("one").started().await;
    database.sql("ledger", "GRANT SELECT, INSERT ON caseledger_batches, caseledger_migrations TO ledger");
    let two = manager("two").started().await;
    let (first, second) = (one.client(&cluster.operator), two.client(&cluster.operator));
    let case = second.create("taken over").await;
    two.signal(Signal::STOP);
    until("the first writes", async || first.try_act(&case, numbered(1)).await.ok()).await;

    // It is paused in its turn, with a commit under way.
    database.hold_commits(true);
    let holder = "SELECT usename FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let paused = async {
        eventually("a commit waits", async || database.sql("postgres", holder) == "one").await;
        one.signal(Signal::STOP);
    };
    tokio::select! {
        () = paused => {}
        () = async { loop { _ = first.try_act(&case, note("held")).await } } => {}
    }
    database.hold_commits(false);
    two.signal(Signal::CONT);
    until("the second writes", async || second.try_act(&case, numbered(2)).await.ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_first_host_that_hangs_is_passed() {
    let (database, mut cluster) = (Database::start(), Cluster::prepare_embedded());
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://test@{},{}/ledger", silent.local_addr().unwrap(), database.port.address());
    cluster.manager.argv.extend(["--store".into(), url]);
    cluster.manager.start().await;
    cluster.admin().create("on the second host").await;
    assert_eq!(cluster.manager.logged("WARN", "waiting for the database"), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn idle_managers_hardly_speak_to_their_database() {
    let database = Database::start();
    let cluster = database.cluster().await;
    let (_second, vendor) = (database.manager(&cluster, "second").started().await, cluster.enrol("vendor").await);
    let replica = cluster.replica(&vendor).await;
    let client = replica.client(&vendor);
    let case = client.create("then nothing").await;
    client.validated(&case, client.tail(&case).await).await;
    database.sql("postgres", "ALTER SYSTEM SET log_statement = 'all'");
    database.sql("postgres", "SELECT pg_reload_conf()");
    let statements = || fs::read_to_string(database.folder.path().join("log")).unwrap().matches("LOG:").count();
    eventually("five seconds pass with some statements, and fewer than 20", async || {
        let before = statements();
        tokio::time::sleep(Duration::from_secs(5)).await;
        (1..20).contains(&(statements() - before))
    })
    .await;
}
