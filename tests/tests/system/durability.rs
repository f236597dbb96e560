//! What was acknowledged outlasts crashes, and a data folder is used only as it should be.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::{FileExt, PermissionsExt},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use caseledger_shared::chain::Position;
use caseledger_tests::*;
use serde_json::json;

/// Writes notes until told to stop, and retries each under its id until it is answered.
async fn write(
    client: Client,
    case: String,
    name: usize,
    stamp: Position,
    stop: Arc<AtomicBool>,
    count: Arc<AtomicUsize>,
) -> Vec<(String, Position)> {
    let mut receipts = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        let (id, mut act) = (format!("urn:writer:{name}:{}", receipts.len()), note("under load"));
        (act["id"], act["ledgerPosition"]) = (json!(id), json!(receipts.last().map_or(stamp, |(_, last)| *last)));
        let receipt = loop {
            match client.submit(&case, &act).await {
                Ok(receipt) => break receipt,
                Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        };
        receipts.push((id, position(&receipt.ledger_position)));
        count.fetch_add(1, Ordering::Relaxed);
    }
    receipts
}

#[tokio::test(flavor = "multi_thread")]
async fn every_acknowledged_entry_outlasts_twenty_kills_of_each_node() {
    let (mut cluster, vendor, direct) = Cluster::with_vendor().await;
    let (mut victim, bystander) = (cluster.replica(&vendor).await, cluster.replica(&vendor).await);
    let case = direct.create("killed").await;
    let (stamp, stop, count) =
        (direct.tail(&case).await, Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let nodes = [&cluster.manager, &cluster.manager, &victim, &victim, &bystander];
    let spawn = |(name, node): (usize, &Node)| {
        tokio::spawn(write(node.client(&vendor), case.clone(), name, stamp, stop.clone(), count.clone()))
    };
    let writers: Vec<_> = nodes.into_iter().enumerate().map(spawn).collect();
    let mut random = fastrand::Rng::with_seed(4);
    for round in 0..40 {
        let moment = count.load(Ordering::Relaxed) + random.usize(1..40);
        eventually("the load goes on", async || count.load(Ordering::Relaxed) >= moment).await;
        let node = if round % 2 == 0 { &mut cluster.manager } else { &mut victim };
        node.kill();
        node.start().await;
    }
    stop.store(true, Ordering::Relaxed);
    let receipts = soon("the writers", futures_util::future::try_join_all(writers)).await.unwrap();

    let chain = Chain::of(&cluster.manager.client(&vendor), &case).await;
    for own in &receipts {
        assert!(own.is_sorted_by_key(|(_, position)| position.index));
        for (id, position) in own {
            assert_eq!(
                (&chain.entries[position.index as usize].log_object_id, chain.at(position.index as usize)),
                (id, *position)
            );
        }
    }
    assert_eq!(chain.entries.len(), 1 + receipts.concat().len(), "no retry has made a second entry");
    for replica in [&victim, &bystander] {
        replica.client(&vendor).reaches(&case, chain.tail()).await;
        assert_eq!(replica.client(&vendor).entries(&case).await, chain.entries);
    }
}

/// Goes through a trace of one node's system calls, and returns how many ids it sent after writing them to its log.
fn check_trace(trace: &str) -> usize {
    let ids = |line: &str| {
        line.split("urn:traced:").skip(1).filter_map(|rest| rest.get(..3)?.parse().ok()).collect::<HashSet<u32>>()
    };
    let (mut written, mut syncing, mut synced, mut sent) = (HashSet::new(), None, HashSet::new(), HashSet::new());
    for line in trace.lines() {
        let thread = line.split_whitespace().next().unwrap();
        if line.contains("pwrite64(") && line.contains(".log>") {
            written.extend(ids(line));
        } else if line.contains("fdatasync(") && line.contains(".log>") {
            syncing = Some((thread, std::mem::take(&mut written)));
        } else if line.contains("<TCP") && !line.contains("urn:forwarded") {
            assert!(ids(line).is_subset(&synced), "an entry left the node before its sync: {line}");
            sent.extend(ids(line));
        }
        if line.contains("fdatasync")
            && line.contains("= 0")
            && let Some((_, ids)) = syncing.take_if(|(syncer, _)| *syncer == thread)
        {
            synced.extend(ids);
        }
    }
    sent.len()
}

#[tokio::test]
#[ignore = "needs strace"]
async fn no_receipt_and_no_entry_leaves_a_node_before_its_sync() {
    let (mut cluster, vendor, direct) = Cluster::embedded_with_vendor().await;
    let case = direct.create("traced").await;
    cluster.manager.stop().await;
    let mut replica = cluster.replica_via(&vendor, &cluster.manager.url);
    for node in [&mut cluster.manager, &mut replica] {
        // Each sync is held up, so that whatever does not wait for it is sure to overtake it.
        let flags = "strace -D -f -yy -s 100000 -e trace=pwrite64,fdatasync,write,writev,sendto -e inject=fdatasync:delay_enter=20000 -o";
        node.argv.splice(
            0..0,
            flags.split(' ').map(String::from).chain([node.data.with_extension("trace").display().to_string()]),
        );
        node.start().await;
    }
    let (direct, client) = (cluster.manager.client(&vendor), replica.client(&vendor));
    client.reaches(&case, direct.tail(&case).await).await;
    let mut follower = client.follow(&case).await;
    let act = |number: u32| {
        let mut act = note("traced");
        act["id"] = format!("urn:traced:{number:03}").into();
        direct.act(&case, act)
    };
    for round in 0..10 {
        futures_util::future::join_all((0..3).map(|number| act(3 * round + number))).await;
    }
    while position(&soon("an entry", follower.message()).await.unwrap().unwrap().ledger_position).index < 30 {}
    for node in [&mut replica, &mut cluster.manager] {
        let exit = format!("{} ", node.pid());
        node.stop().await;
        let is_whole =
            |trace: &String| trace.lines().any(|line| line.starts_with(&exit) && line.contains("+++ exited"));
        let trace = until("the trace is whole", async || {
            fs::read_to_string(node.data.with_extension("trace")).ok().filter(is_whole)
        })
        .await;
        assert_eq!(check_trace(&trace), 30);
    }
}

#[tokio::test]
async fn a_torn_last_batch_is_cut_off_kept_and_logged() {
    let (mut cluster, vendor, client) = Cluster::embedded_with_vendor().await;
    let chain = Chain::with_notes(&client, 3).await;
    cluster.manager.stop().await;
    const FILLER: u8 = 0xc0;
    let log = fs::read(cluster.manager.first_segment()).unwrap();
    let end = log.iter().rposition(|byte| *byte != FILLER).unwrap() as u64 + 1;
    fs::File::options()
        .write(true)
        .open(cluster.manager.first_segment())
        .unwrap()
        .write_all_at(b"\xffCLB half a batch", end)
        .unwrap();

    cluster.manager.start().await;
    assert_eq!(cluster.manager.logged("WARN", "torn last batch of 17 bytes"), 1);
    assert!(
        cluster
            .manager
            .files()
            .iter()
            .any(|(path, bytes)| path.parent().unwrap().ends_with("torn") && bytes == b"\xffCLB half a batch")
    );
    let client = cluster.manager.client(&vendor);
    assert_eq!(client.entries(&chain.case).await, chain.entries);
    assert_eq!(position(&client.act(&chain.case, note("goes on")).await.ledger_position).index, 4);
}

#[tokio::test]
async fn a_folder_that_is_in_use_or_anothers_or_newer_is_refused() {
    let (mut cluster, vendor, _) = Cluster::embedded_with_vendor().await;
    let data = cluster.manager.data.clone();
    assert!(
        Node::new("case-manager", &cluster.operator, data.clone())
            .refusal_to_start()
            .await
            .contains("another process is using")
    );
    cluster.manager.stop().await;
    let refusal = Node::new("case-manager", &vendor, data).refusal_to_start().await;
    assert!(
        refusal
            .contains("that of a manager of https://manager.example, and this is a manager of https://vendor.example"),
        "{refusal}"
    );
    fs::File::options().write(true).open(cluster.manager.first_segment()).unwrap().write_all_at(&[2], 12).unwrap();
    assert!(cluster.manager.refusal_to_start().await.contains("format version 2"));
}

#[tokio::test]
async fn a_lost_or_ruined_index_is_rebuilt_from_the_log() {
    let (cluster, vendor, direct) = Cluster::embedded_with_vendor().await;
    let chain = Chain::with_notes(&direct, 600).await;
    let mut replica = cluster.replica(&vendor).await;
    replica.client(&vendor).reaches(&chain.case, chain.tail()).await;
    drop(cluster.manager);
    for ruin in [true, false] {
        replica.stop().await;
        let index = replica.data.join("index");
        match ruin {
            true => replica
                .files()
                .iter()
                .filter(|(path, _)| path.starts_with(&index))
                .for_each(|(path, _)| fs::write(path, "ruined").unwrap()),
            false => fs::remove_dir_all(index).unwrap(),
        }
        replica.start().await;
        assert_eq!(replica.client(&vendor).entries(&chain.case).await, chain.entries);
    }
}

#[tokio::test]
async fn data_and_keys_are_readable_by_their_owner_alone() {
    let (cluster, vendor, _) = Cluster::embedded_with_vendor().await;
    let data = &cluster.manager.data;
    for path in [
        data.clone(),
        data.join("log"),
        data.join("index"),
        cluster.manager.first_segment(),
        vendor.folder.join("signing.key"),
        vendor.master_key,
    ] {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    }
}
