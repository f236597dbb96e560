//! Replicas converge whatever the order, the losses and the load, and healthy links need no repair at all.

use caseledger_client::system::random_uuid;
use caseledger_proto::{self as pb, convert::entry_to_wire, manager_message::Kind as Down};
use caseledger_shared::chain::{Entry, EntryFields};
use caseledger_tests::*;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tonic::Code;

/// The `number`th order of six things.
fn permutation(mut number: usize) -> Vec<usize> {
    let mut left: Vec<_> = (0..6).collect();
    let take = |count| {
        let taken = left.remove(number % count);
        number /= count;
        taken
    };
    (1..=6).rev().map(take).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_order_of_a_seed_and_five_entries_ends_the_same_with_nothing_sent_again() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let make = async |_| {
        let case = direct.create("ordered").await;
        let stamp = json!(direct.tail(&case).await);
        let acts = [
            note("1"),
            add(json!({"type": "VulnerabilityReport"})),
            add(json!({"type": "ParticipantStatus", "rmState": "VALID"})),
            note("4"),
        ];
        let requests = acts.map(|mut act| {
            act["ledgerPosition"] = stamp.clone();
            Client::request(&case, &act)
        });
        direct.submit_all(requests.into()).await.unwrap();
        Chain::of(&direct, &case).await
    };
    let chains: Vec<_> = stream::iter(0..720).map(make).buffered(16).collect().await;
    let relay = Relay::start(&cluster.manager.url);
    relay.let_through(|kind| matches!(kind, Down::Differences(_) | Down::Progress(_)));
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let client = replica.client(&vendor);
    client.linked().await;
    let mut orders = std::collections::HashSet::new();
    for (number, chain) in chains.iter().enumerate() {
        let order = permutation(number);
        relay.announce(
            order
                .iter()
                .map(|place| chain.entries.get(*place).cloned().map_or(Down::Seed(chain.seed.clone()), Down::Announce)),
        );
        orders.insert(order);
    }
    assert_eq!(orders.len(), 720);
    replica.ready().await;
    for chain in &chains {
        client.reaches(&chain.case, chain.tail()).await;
        let [here, there] =
            [client.case(&chain.case).await, direct.case(&chain.case).await].map(crate::cases::unsigned);
        assert_eq!((chain.tail().index, here), (4, there));
    }
}

#[tokio::test]
async fn four_thousand_entries_in_reverse_are_drained_by_their_seed() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (chain, relay) = (Chain::with_notes(&direct, 3999).await, Relay::start(&cluster.manager.url));
    relay.let_through(|_| false);
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let client = replica.client(&vendor);
    client.linked().await;
    relay.announce(chain.entries.iter().rev().cloned().map(Down::Announce));
    eventually("all are held", async || client.case_status(&chain.case).await.held == Some(4000)).await;
    let answer = client.deliver_item(pb::deliver_request::Item::Seed(chain.seed.clone())).await;
    assert_eq!(position(&answer.ledger_position), chain.tail());
    assert_eq!(client.status().await.buffer_bytes, 0);
}

#[tokio::test]
async fn a_split_is_repaired_and_what_is_set_aside_is_kept() {
    let (mut cluster, vendor, direct) = Cluster::with_vendor().await;
    let (longer, shorter, misseeded) =
        (Chain::with_notes(&direct, 4).await, Chain::with_notes(&direct, 1).await, Chain::with_notes(&direct, 1).await);
    cluster.manager.stop().await;
    let mut replica = cluster.replica_via(&vendor, &cluster.manager.url).started().await;
    let client = replica.client(&vendor);
    let mut false_runs = Vec::new();
    for chain in [&longer, &shorter] {
        let report =
            forge(&chain.entries[1], &vendor.uri(), "add_report_to_case", add(json!({"type": "VulnerabilityReport"})));
        let false_run = vec![report.clone(), forged_note(&report, &vendor.uri())];
        client.deliver_seed(&chain.seed).await;
        for entry in chain.entries[..2].iter().chain(&false_run) {
            assert_eq!(client.deliver(entry).await, pb::Outcome::Applied);
        }
        false_runs.push(false_run);
    }
    client.deliver_seed(&pb::CaseSeed { owner: "https://other.example".into(), ..misseeded.seed.clone() }).await;
    let mut follower = client.follow(&longer.case).await;
    follower.message().await.unwrap();

    cluster.manager.start().await;
    assert_refused(
        soon("the replay's end", follower.message()).await,
        Code::Aborted,
        "HISTORY_REPLACED",
        "from the start",
    );
    for restart in [false, true] {
        if restart {
            replica.kill();
            replica.start().await;
        }
        let client = replica.client(&vendor);
        client.reaches(&misseeded.case, misseeded.tail()).await;
        for (chain, false_run) in [&longer, &shorter].into_iter().zip(&false_runs) {
            client.reaches(&chain.case, chain.tail()).await;
            assert_eq!(client.case(&chain.case).await.reports, []);
            let run = pb::SetAside { first_index: Some(2), last: Some(Chain::position_of(&false_run[1]).into()) };
            assert_eq!(client.shows(&chain.case, pb::CaseCondition::Following).await.set_aside, [run]);
            let pages =
                client.replica().read_set_aside(pb::ReadSetAsideRequest { case_id: chain.case.clone() }).await.unwrap();
            let kept: Vec<_> = pages.into_inner().map_ok(|page| page.entries).try_concat().await.unwrap();
            assert_eq!(
                kept.into_iter().map(|entry| entry_to_wire(entry.try_into().unwrap(), true)).collect::<Vec<_>>(),
                *false_run
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn healthy_links_hold_nothing_reject_nothing_and_replay_nothing() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let mut replicas = vec![cluster.replica(&vendor).await];
    let (writer, mut cases) = (replicas[0].client(&vendor), Vec::new());
    for _ in 0..20 {
        let make = async |_| {
            let case = writer.create("healthy").await;
            (position(&writer.submit(&case, &note("one")).await.unwrap().ledger_position), case)
        };
        let (made, late) =
            tokio::join!(stream::iter(0..50).map(make).buffered(8).collect::<Vec<_>>(), cluster.replica(&vendor));
        replicas.push(late);
        // A link that a busy machine holds up for seconds is not a healthy one.
        for replica in &replicas {
            replica.client(&vendor).manager_signed(&made[49].1, made[49].0).await;
        }
        cases.extend(made);
    }
    cases.sort_by_key(|(_, case)| case.clone());
    assert_eq!(direct.tail(&cases[999].1).await, cases[999].0);
    for replica in &replicas {
        let client = replica.client(&vendor);
        let tails = |status: &pb::GetStatusResponse| {
            status.cases.iter().map(|case| (position(&case.ledger_position), case.case_id.clone())).collect::<Vec<_>>()
        };
        let status = until("the replica holds every case", async || {
            Some(client.status().await).filter(|status| tails(status) == cases)
        })
        .await;
        assert_eq!((status.entries_held, status.rejects, status.faults), (0, 0, 0));
    }
    assert_eq!(cluster.counters().await, pb::GetManagerStatusResponse { links: 21, ..Default::default() });
}

#[tokio::test]
async fn a_lost_last_entry_in_a_quiet_case_is_fetched_unprompted() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let relay = Relay::start(&cluster.manager.url);
    let mut is_lost = false;
    relay.let_through(move |kind| !matches!(kind, Down::Announce(entry) if entry.log_index() == 3 && !std::mem::replace(&mut is_lost, true)));
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let (chain, client) = (Chain::with_notes(&direct, 3).await, replica.client(&vendor));
    client.reaches(&chain.case, chain.tail()).await;
    assert_eq!((client.status().await.rejects, cluster.counters().await.replays), (0, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn entries_for_cases_that_are_never_seeded_stay_within_the_buffer_and_real_cases_go_on() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (chain, relay) = (Chain::with_notes(&direct, 3).await, Relay::start(&cluster.manager.url));
    relay.let_through(|kind| !matches!(kind, Down::Announce(entry) if entry.log_index() == 2));
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    let client = replica.client(&vendor);
    client.shows(&chain.case, pb::CaseCondition::Gap).await;
    let model = Entry::try_from(chain.entries[1].clone()).unwrap().into_fields();
    let orphan = |_| {
        Down::Announce(entry_to_wire(
            EntryFields { case: caseledger_shared::chain::CaseId(random_uuid()), ..model.clone() }.seal(),
            true,
        ))
    };
    (0..100).for_each(|_| relay.announce((0..1000).map(orphan)));
    let one_case = pb::GetStatusRequest { case_id: chain.case.clone(), ..Default::default() };
    let status = async || client.replica().get_status(one_case.clone()).await.unwrap().into_inner();
    eventually("all have arrived", async || status().await.entries_held > 100_000).await;

    assert!((60 << 20..=64 << 20).contains(&status().await.buffer_bytes));
    if cfg!(target_os = "linux") {
        assert!(replica.memory_kib("VmHWM") < 128 << 10, "{} KiB", replica.memory_kib("VmHWM"));
    }
    assert!((1..200).contains(&replica.logged("WARN", "the gap buffer is full")));
    assert_eq!(client.deliver(&chain.entries[2]).await, pb::Outcome::Applied);
    assert_eq!(client.tail(&chain.case).await, chain.tail(), "the real case's held entry was kept");
    client.submit(&client.create("real").await, &note("goes on")).await.unwrap();
}

/// Two followers, one on a link and one on `Replay`, read nothing while far more is written than any buffer holds.
async fn stall(for_at_least: std::time::Duration) {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (case, healthy) = (direct.create("stalled").await, cluster.replica(&vendor).await);
    let (mut link, mut replay) =
        (Peer::connect(&cluster.manager.client(&vendor), 0).await, cluster.manager.client(&vendor).follow(&case).await);
    let (began, mut tail) = (std::time::Instant::now(), direct.tail(&case).await);
    while tail.index < 2000 || began.elapsed() < for_at_least {
        tail = direct.fill(&case, 100, &"x".repeat(16_000)).await;
        healthy.client(&vendor).reaches(&case, tail).await;
    }
    if cfg!(target_os = "linux") {
        assert!(cluster.manager.memory_kib("VmHWM") < 100 << 10, "{} KiB", cluster.manager.memory_kib("VmHWM"));
    }
    let (mut on_link, mut on_replay) = (0, 0);
    while on_link <= tail.index {
        if let Down::Announce(entry) = link.try_next().await.unwrap() {
            assert_eq!(entry.log_index(), on_link);
            on_link += 1;
        }
    }
    while on_replay <= tail.index {
        for entry in soon("entries", replay.message()).await.unwrap().unwrap().entries {
            assert_eq!(entry.log_index(), on_replay);
            on_replay += 1;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_follower_holds_up_nobody_and_misses_nothing() {
    stall(std::time::Duration::ZERO).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long"]
async fn long_a_follower_may_stall_for_a_minute() {
    stall(std::time::Duration::from_secs(60)).await;
}
