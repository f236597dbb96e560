//! Nodes whose wall clocks are wrong, under libfaketime.

use std::{
    fs,
    path::{Path, PathBuf},
};

use caseledger_client::system::now;
use caseledger_ledger::clocks_agree;
use caseledger_proto as pb;
use caseledger_shared::chain::Time;
use caseledger_tests::{days, *};

use crate::{cases::propose, database::Database};

/// Has the node take its wall clock's offset, such as `+365d`, from the file that this returns.
fn fake_clock(node: &mut Node, offset: &str) -> PathBuf {
    let folders = fs::read_dir("/usr/lib").unwrap().flatten();
    let library = folders.map(|folder| folder.path().join("faketime/libfaketimeMT.so.1")).find(|path| path.exists());
    let file = node.data.with_extension("clock");
    set(&file, offset);
    let settings = [
        "env".to_owned(),
        format!("LD_PRELOAD={}", library.expect("libfaketime is installed").display()),
        format!("FAKETIME_TIMESTAMP_FILE={}", file.display()),
        "FAKETIME_NO_CACHE=1".into(),
        "FAKETIME_DONT_FAKE_MONOTONIC=1".into(),
    ];
    node.argv.splice(0..0, settings);
    file
}

fn set(clock: &Path, offset: &str) {
    let new = clock.with_extension("new");
    fs::write(&new, offset).unwrap();
    fs::rename(new, clock).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs libfaketime"]
async fn a_clock_that_is_a_year_ahead_ends_no_embargo_and_dates_no_entry() {
    let mut cluster = Cluster::prepare();
    let clock = fake_clock(&mut cluster.manager, "+0");
    cluster.manager.start().await;
    let owner = cluster.enrol("owner").await;
    let replica = cluster.replica(&owner).await;
    let (client, case) = (replica.client(&owner), replica.client(&owner).create("embargoed").await);
    client.act(&case, propose("long", days(90))).await;
    client.act(&case, on("Add", "long")).await;

    set(&clock, "+365d");
    for restarts in 0..2 {
        eventually("the doubt is logged", async || cluster.manager.logged("ERROR", "in doubt") > restarts).await;
        assert_eq!(cluster.manager.metric(&cluster.operator, "clock_in_doubt").await, 1.0);
        let direct = cluster.manager.client(&owner);
        let last = position(&direct.act(&case, note("in doubt")).await.ledger_position);
        client.validated(&case, last).await;
        let chain = Chain::of(&direct, &case).await;
        let published = chain.activity(last.index as usize)["published"].as_str().unwrap().parse::<Time>().unwrap();
        let received = chain.entries[last.index as usize].received_at.parse().unwrap();
        assert!(clocks_agree(published, now().wall) && clocks_agree(received, now().wall));
        assert_eq!(direct.case(&case).await.embargo_state, "ACTIVE");
        let confirm = ["recovery", "confirm-clock", "--yes"];
        assert!(
            fail(&mut cluster.operator.cli(&cluster.manager, &confirm)).1.contains("correct the one that is wrong")
        );
        if restarts == 0 {
            cluster.manager.stop().await;
            cluster.manager.start().await;
        }
    }
    set(&clock, "+0");
    cluster.manager.logs("INFO", "believed again").await;
    client.act(&case, propose("another", days(90))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs libfaketime"]
async fn a_replica_whose_clock_is_behind_says_that_this_is_why_it_does_not_sign_or_link() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let mut replica = cluster.replica_via(&vendor, &cluster.manager.url);
    let clock = fake_clock(&mut replica, "-2h");
    replica.start().await;
    let client = replica.client(&vendor);
    assert!(client.link_is(pb::LinkState::Down).await.link_error.contains("the clocks differ"));
    replica.logs("WARN", "the clocks differ").await;

    set(&clock, "-20m");
    let case = direct.create("early").await;
    assert!(client.shows(&case, pb::CaseCondition::ClocksDiffer).await.detail.contains("withholds its signature"));
    replica.logs("ERROR", "withholds its signature").await;
    replica.logs("ERROR", "at the manager").await;
    assert!(succeed(&mut vendor.cli(&replica, &["node", "status"])).contains("Warning: the clocks differ"));
    set(&clock, "+0");
    direct.validated(&case, direct.tail(&case).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs libfaketime and PostgreSQL"]
async fn a_manager_with_no_link_takes_the_time_from_another_on_its_database() {
    let database = Database::start();
    let cluster = database.cluster().await;
    let owner = cluster.enrol("owner").await;
    let (_replica, client) = (cluster.replica(&owner).await, cluster.manager.client(&owner));
    let case = client.create("embargoed").await;
    client.act(&case, propose("long", days(90))).await;
    client.act(&case, on("Add", "long")).await;
    let mut second = database.manager(&cluster, "second");
    fake_clock(&mut second, "+365d");
    second.start().await;
    second.logs("ERROR", "in doubt").await;
    second.client(&owner).act(&case, note("in doubt")).await;
    assert!(clocks_agree(client.entries(&case).await[3].received_at.parse().unwrap(), now().wall));
    assert_eq!(client.case(&case).await.embargo_state, "ACTIVE");
}
