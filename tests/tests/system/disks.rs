//! Disks that fail, fill up and rot, under the real programs.

use std::{
    fs,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use caseledger_proto as pb;
use caseledger_tests::*;
use serde_json::{Value, json};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

pub async fn is_serving(client: &Client) -> bool {
    let answer = HealthClient::new(client.channel.clone()).check(HealthCheckRequest::default()).await;
    answer.is_ok_and(|answer| answer.get_ref().status() == ServingStatus::Serving)
}

fn check(data: &Path) -> std::process::Command {
    let mut check = command(program("caseledger"));
    check.args(["check", "--data"]).arg(data);
    check
}

pub fn numbered(number: usize) -> Value {
    json!({"id": format!("urn:numbered:{number}"), "type": "Add", "object": {"type": "Note", "content": format!("note {number}.")}})
}

/// Flips a bit in the first record that holds `text`.
fn rot(node: &Node, text: &str) {
    let log = fs::read(node.first_segment()).unwrap();
    let place = log.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
    fs::File::options()
        .write(true)
        .open(node.first_segment())
        .unwrap()
        .write_all_at(&[log[place] ^ 1], place as u64)
        .unwrap();
}

/// Each thread's `nth` write or sync of the log fails. With `is_saved`, the node dies before it can cut the batch off.
async fn fail_at(call: &str, nth: usize, is_saved: bool) {
    let (mut cluster, vendor, direct) = Cluster::embedded_with_vendor().await;
    let (replica, case) = (cluster.replica(&vendor).await, direct.create("failing").await);
    let stamp = direct.tail(&case).await;
    cluster.manager.stop().await;
    let (plain, log) = (cluster.manager.argv.clone(), cluster.manager.first_segment());
    let stuck = if is_saved { " -e inject=ftruncate:error=EIO" } else { "" };
    let trace = cluster.root.path().join("trace").display().to_string();
    let flags = format!("strace -D -f -o {trace} -P {} -e inject={call}:error=EIO:when={nth}{stuck}", log.display());
    // A failed write of the filler does no harm, and is not logged.
    let is_injected = || fs::read_to_string(&trace).unwrap().contains("(INJECTED)");
    cluster.manager.argv.splice(0..0, flags.split(' ').map(String::from));
    if let Err(said) = cluster.manager.try_start().await {
        // A manager records each start before it serves.
        assert!(is_injected() && said.contains("cannot write the log"), "{said}");
        cluster.manager.argv = plain.clone();
        cluster.manager.start().await;
    }
    let (mut receipts, mut has_failed, mut is_answered) = (Vec::new(), false, true);
    // An act that has failed may have been saved all the same, so the last one is retried too.
    while receipts.len() < 8 || !is_injected() || !is_answered {
        assert!(receipts.len() < 200, "{call} {nth} was never made");
        let mut act = numbered(receipts.len());
        act["ledgerPosition"] = json!(stamp);
        let answer = cluster.manager.client(&vendor).submit(&case, &act).await;
        is_answered = answer.is_ok();
        match answer {
            Ok(receipt) => receipts.push(position(&receipt.ledger_position)),
            Err(status) => assert_eq!(status.code(), Code::Unavailable, "{status}"),
        }
        if !has_failed && cluster.manager.logged("ERROR", "cannot write the log") > 0 {
            has_failed = true;
            // Until the log has recorded a witness's word, only the operator is served.
            let reader = cluster.manager.client(if receipts.is_empty() { &cluster.operator } else { &vendor });
            let read = until("reads go on", async || reader.try_case(&case).await.ok()).await;
            assert!(position(&read.ledger_position).index as usize >= receipts.len());
            if is_saved {
                cluster.manager.kill();
                cluster.manager.argv = plain.clone();
                cluster.manager.start().await;
            }
        }
    }
    if call == "fdatasync" {
        cluster.manager.logs("ERROR", "cannot write the log").await;
    }
    cluster.manager.kill();
    cluster.manager.argv = plain;
    cluster.manager.start().await;
    let chain = Chain::of(&cluster.manager.client(&vendor), &case).await;
    assert_eq!(chain.entries[1..].iter().map(Chain::position_of).collect::<Vec<_>>(), receipts);
    replica.client(&vendor).validated(&case, chain.tail()).await;
    assert_eq!(replica.logged("ERROR", ""), 0, "{}", replica.log());
    cluster.manager.stop().await;
    succeed(&mut check(&cluster.manager.data));
}

#[tokio::test]
#[ignore = "needs strace"]
async fn a_write_or_sync_that_fails_at_any_point_loses_and_repeats_nothing() {
    // The first sync of all is that of opening the log.
    for nth in 2..=7 {
        tokio::join!(
            fail_at("pwrite64", nth - 1, false),
            fail_at("fdatasync", nth, false),
            fail_at("fdatasync", nth, true)
        );
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_full_file_system_refuses_writes_serves_reads_and_carries_on_with_space_freed() {
    let mut cluster = Cluster::prepare_embedded();
    let data = cluster.manager.data.display().to_string();
    let mount =
        r#"mkdir "$0" && mount -t tmpfs -o size=24m tmpfs "$0" && head -c 20m /dev/zero >"$0/ballast" && exec "$@""#;
    cluster
        .manager
        .argv
        .splice(0..0, ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, &data].map(String::from));
    cluster.manager.start().await;
    let (vendor, inside) =
        (cluster.enrol("vendor").await, PathBuf::from(format!("/proc/{}/root{data}", cluster.manager.pid())));
    let (client, replica) = (cluster.manager.client(&vendor), cluster.replica(&vendor).await);
    let (case, large) = (client.create("filling").await, note(&"x".repeat(300_000)));
    let mut acknowledged = client.tail(&case).await;
    while let Ok(receipt) = client.try_act(&case, large.clone()).await {
        acknowledged = position(&receipt.ledger_position);
    }
    cluster.manager.logs("ERROR", "No space left on device").await;
    eventually("health says so", async || !is_serving(&client).await).await;
    assert_refused(client.try_act(&case, note("small")).await, Code::Unavailable, "DISK_FAILED", "");
    assert!(acknowledged.index > 5 && Chain::of(&client, &case).await.tail() == acknowledged);

    fs::remove_file(inside.join("ballast")).unwrap();
    eventually("it is healthy again", async || is_serving(&client).await).await;
    let next = position(&client.act(&case, large).await.ledger_position);
    assert_eq!(next.index, acknowledged.index + 1);
    replica.client(&vendor).validated(&case, next).await;
    let copy = cluster.root.path().join("copy");
    fs::create_dir(&copy).unwrap();
    succeed(command("cp").arg("-r").arg(inside.join("log")).arg(&copy));
    assert!(succeed(&mut check(&copy)).contains(&format!(", {} entries.", next.index + 1)));
}

/// A case of ten numbered notes, and another case, on a manager and a replica.
async fn replicated() -> (Cluster, Org, Node, Chain, Chain) {
    let (cluster, vendor, direct) = Cluster::embedded_with_vendor().await;
    let (replica, case) = (cluster.replica(&vendor).await, direct.create("rotting").await);
    for number in 1..=10 {
        direct.act(&case, numbered(number)).await;
    }
    let (chain, other) = (Chain::of(&direct, &case).await, Chain::with_notes(&direct, 2).await);
    for each in [&chain, &other] {
        direct.validated(&each.case, each.tail()).await;
    }
    (cluster, vendor, replica, chain, other)
}

async fn serves(client: &Client, chain: &Chain) {
    let request = pb::ReplayRequest { case_id: chain.case.clone(), exact: true, ..Default::default() };
    let entries = until("the case is whole", async || client.try_replay(request.clone()).await.ok()).await;
    assert_eq!(entries, chain.entries);
}

#[tokio::test]
async fn a_damaged_entry_is_named_never_served_and_taken_back_from_the_other_node() {
    for (is_manager, has_index) in [(false, true), (false, false), (true, true), (true, false)] {
        let (mut cluster, vendor, mut replica, chain, other) = replicated().await;
        replica.stop().await;
        cluster.manager.stop().await;
        let (harmed, healthy) =
            if is_manager { (&mut cluster.manager, &mut replica) } else { (&mut replica, &mut cluster.manager) };
        rot(harmed, "note 4.");
        let found = check(&harmed.data).output().unwrap();
        assert!(
            !found.status.success() && String::from_utf8_lossy(&found.stdout).contains("entries 4 to 4 are missing")
        );
        if !has_index {
            fs::remove_dir_all(harmed.data.join("index")).unwrap();
        }
        harmed.start().await;
        if is_manager && has_index {
            // Its one witness is down.
            succeed(&mut cluster.operator.cli(harmed, &["recovery", "release", "--yes"]));
        }
        let client = harmed.client(&vendor);
        let replay = pb::ReplayRequest { case_id: chain.case.clone(), ..Default::default() };
        client.try_replay(replay).await.unwrap_err();
        harmed.logs("ERROR", "log/00000000.log").await;
        harmed.logs("ERROR", &format!("4 of {}", chain.case)).await;
        // Damage that a manager finds as it starts may have taken anything, such as a removal.
        let is_recovering = is_manager && !has_index;
        if !is_recovering {
            serves(&client, &other).await;
        }

        healthy.start().await;
        if is_recovering {
            harmed.logs("INFO", "whole again").await;
            succeed(&mut cluster.operator.cli(harmed, &["recovery", "release", "--yes"]));
        }
        serves(&client, &chain).await;
        assert!(until("it takes acts", async || client.try_act(&chain.case, numbered(4)).await.ok()).await.duplicate);
        harmed.stop().await;
        let report = succeed(&mut check(&harmed.data));
        assert!(report.contains("verifies: 2 cases, 14 entries"), "{is_manager} {has_index}");
        // A start that reads the whole log finds nothing left to deal with.
        let errors = harmed.logged("ERROR", "");
        fs::remove_dir_all(harmed.data.join("index")).unwrap();
        harmed.start().await;
        serves(&harmed.client(&vendor), &chain).await;
        assert_eq!(harmed.logged("ERROR", ""), errors);
    }
}

#[tokio::test]
async fn a_damaged_last_batch_above_the_mark_is_set_aside_and_comes_back() {
    for is_manager in [false, true] {
        let (mut cluster, vendor, mut replica, chain, _) = replicated().await;
        let direct = cluster.manager.client(&vendor);
        let last = position(&direct.act(&chain.case, numbered(11)).await.ledger_position);
        replica.client(&vendor).reaches(&chain.case, last).await;
        let chain = Chain::of(&direct, &chain.case).await;
        cluster.manager.kill();
        replica.kill();
        // As if it had died straight after that batch, and the batch had then rotted.
        let harmed = if is_manager { &cluster.manager } else { &replica };
        let log = fs::read(harmed.first_segment()).unwrap();
        let place = log.windows(8).position(|window| window == b"note 11.").unwrap();
        fs::write(harmed.first_segment(), &log[..place]).unwrap();
        fs::write(harmed.data.join("high-water"), "").unwrap();

        cluster.manager.start().await;
        replica.start().await;
        let harmed = if is_manager { &cluster.manager } else { &replica };
        assert_eq!(harmed.logged("WARN", "torn last batch"), 1);
        if is_manager {
            // That batch could also have held a removal in a case that no replica has.
            harmed.logs("INFO", "whole again").await;
            succeed(&mut cluster.operator.cli(harmed, &["recovery", "release", "--yes"]));
        }
        harmed.client(&vendor).reaches(&chain.case, last).await;
        serves(&harmed.client(&vendor), &chain).await;
        assert_eq!(cluster.counters().await.reseeds, 0);
    }
}

/// `tests/formats/README.md` says how these folders were made.
#[tokio::test]
async fn data_folders_of_format_version_1_open_whole() {
    let (root, fixture) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("formats/v1/."));
    succeed(command("cp").arg("-r").arg(fixture).arg(root.path()));
    let expected = fs::read_to_string(root.path().join("export.jsonl")).unwrap();
    succeed(command(program("caseledger")).arg("verify").arg(root.path().join("export.jsonl")));
    let entries = |export: &str| {
        export.lines().filter(|line| line.contains("CaseLedgerEntry")).map(String::from).collect::<Vec<_>>()
    };
    let [operator, vendor] =
        ["manager", "vendor"].map(|name| Org { folder: root.path().join(name), master_key: PathBuf::new() });
    let manager = Node::new("case-manager", &operator, root.path().join("manager-data"));
    let replica = Node::new("case-replica", &vendor, root.path().join("replica-data"));
    let replica = replica.with(["--manager", &manager.url, "--manager-manifest", &operator.manifest_path()]);
    for (mut node, org) in [(replica, &vendor), (manager, &operator)] {
        assert!(succeed(&mut check(&node.data)).contains(&format!(", {} entries.", entries(&expected).len())));
        node.start().await;
        if node.actor == operator.actor() {
            succeed(&mut org.cli(&node, &["recovery", "release", "--yes"]));
        }
        assert_eq!(entries(&succeed(&mut org.cli(&node, &["export", "Format 1"]))), entries(&expected));
        assert!(succeed(&mut org.cli(&node, &["case", "show", "Format 1"])).contains("https://reporter.example"));
    }
}
