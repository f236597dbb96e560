//! `caseledger export` and `caseledger verify`.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use caseledger_tests::*;
use serde_json::{Value, json};

use crate::cases::join;

fn verify(folder: &Path, text: &str) -> std::process::Command {
    fs::write(folder.join("export.jsonl"), text).unwrap();
    let mut verify = command(program("caseledger"));
    verify.arg("verify").arg(folder.join("export.jsonl"));
    verify
}

/// A validated case with a signed act, an unsigned one and an answer to the full-case Invite, and its export.
async fn exported() -> (Cluster, Org, String) {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("exported").await);
    let replicas = [cluster.replica(&vendor).await, cluster.replica(&guest).await];
    join(&owner, &case, &guest, &cluster.manager.client(&guest)).await;
    succeed(&mut guest.cli(&replicas[1], &["invitation", "judge", "valid"]));
    let tail = owner.fill(&case, 1, "é 😀\r\n").await;
    replicas[0].client(&vendor).validated(&case, tail).await;
    let text = succeed(&mut vendor.cli(&replicas[0], &["export", "exported"]));
    (cluster, guest, text)
}

/// Copies of `value`, each with one leaf changed.
fn alterations(value: &Value) -> Vec<Value> {
    let with = |set: &dyn Fn(&mut Value, Value), inner| {
        let replace = |altered| {
            let mut copy = value.clone();
            set(&mut copy, altered);
            copy
        };
        alterations(inner).into_iter().map(replace).collect::<Vec<_>>()
    };
    match value {
        Value::Object(members) => {
            members.iter().flat_map(|(name, inner)| with(&|copy, altered| copy[name] = altered, inner)).collect()
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .flat_map(|(place, inner)| with(&|copy, altered| copy[place] = altered, inner))
            .collect(),
        // The change keeps hex as hex, and a time as a time.
        Value::String(text) => {
            let place = text
                .find('.')
                .filter(|_| text.ends_with("+00:00"))
                .map_or(text.floor_char_boundary(text.len().saturating_sub(1)), |dot| dot + 1);
            let rest = text[place..].chars().skip(1).collect::<String>();
            vec![json!(format!("{}{}{rest}", &text[..place], if text[place..].starts_with('1') { 2 } else { 1 }))]
        }
        Value::Number(number) => vec![json!(number.as_i64().unwrap() + 1)],
        other => vec![json!(*other != json!(true))],
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_names_the_line_of_any_change() {
    let (cluster, _, text) = exported().await;
    let lines: Vec<_> = text.lines().map(String::from).collect();
    let names = |lines: &[String], number: usize| {
        let (_, said) = fail(&mut verify(cluster.root.path(), &lines.join("\n")));
        assert!(said.contains(&format!("line {number}:")), "line {number} is not named: {said}");
    };
    let mut changes = 0;
    for (place, line) in lines.iter().enumerate() {
        for altered in alterations(&serde_json::from_str(line).unwrap()) {
            let mut copy = lines.clone();
            copy[place] = altered.to_string();
            // A seed has no hash of its own, so a change to it shows at the entry that should follow from it.
            names(&copy, if place == 0 && altered["type"] == "CaseSeed" { 2 } else { place + 1 });
            changes += 1;
        }
    }
    assert!(changes > 200, "{changes}");

    let (last_entry, first_validation) =
        (7, lines.iter().position(|line| line.contains(r#""type":"Validation""#)).unwrap());
    for place in 1..=last_entry {
        let [mut dropped, mut repeated, mut moved] = [lines.clone(), lines.clone(), lines.clone()];
        dropped.remove(place);
        names(&dropped, if place == last_entry { first_validation } else { place + 1 });
        repeated.insert(place, lines[place].clone());
        names(&repeated, place + 2);
        let other = if place == last_entry { place - 1 } else { place + 1 };
        moved.swap(place, other);
        names(&moved, place.min(other) + 1);
    }
    names(&lines[..=last_entry], last_entry + 1);
    names(&lines[..last_entry], last_entry);
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_reports_who_signed_and_takes_an_export_however_it_was_saved() {
    let (cluster, guest, text) = exported().await;
    let pins = [
        "--pin".into(),
        guest.manifest_path(),
        "--pin".into(),
        format!("{}={}", cluster.operator.uri(), cluster.operator.master()),
    ];
    let report = succeed(verify(cluster.root.path(), &text).args(&pins));
    let row = |actor: &str| {
        report
            .lines()
            .find(|line| line.starts_with(actor))
            .unwrap()
            .split_whitespace()
            .skip(1)
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(row("https://guest.example"), format!("{} pinned 6 1 1", guest.master()));
    assert!(row("https://vendor.example").ends_with("the manager vouches 6 0 2"));
    assert!(report.contains("7 entries follow") && report.contains("A quorum of validators has signed up to entry 6."));
    for saved in [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        format!("\n{}", text.replace('\n', " \n\n")),
        text.trim_end().into(),
    ] {
        assert_eq!(succeed(verify(cluster.root.path(), &saved).args(&pins)), report);
    }
    let stranger = Org::new(cluster.root.path(), "stranger", &[]);
    assert!(
        fail(verify(cluster.root.path(), &text).args(["--pin", &stranger.manifest_path()])).1.contains("has no seat")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_under_write_load_and_one_by_a_removed_participant_verify() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("busy").await);
    let replicas = [cluster.replica(&vendor).await, cluster.replica(&guest).await];
    join(&owner, &case, &guest, &cluster.manager.client(&guest)).await;
    let cut_off = position(&owner.act(&case, on("Remove", &guest.uri())).await.ledger_position);
    replicas[1].client(&guest).reaches(&case, cut_off).await;
    let is_done = AtomicBool::new(false);
    let load = async {
        while !is_done.load(Ordering::Relaxed) {
            owner.fill(&case, 5, "HIDDEN").await;
        }
    };
    let exports = async {
        eventually("the load is on", async || replicas[0].client(&vendor).tail(&case).await.index > cut_off.index)
            .await;
        for (org, node) in
            [(&vendor, &cluster.manager), (&vendor, &replicas[0]), (&guest, &cluster.manager), (&guest, &replicas[1])]
        {
            let mut export = org.cli(node, &["export", &case]);
            let text = tokio::task::spawn_blocking(move || succeed(&mut export)).await.unwrap();
            assert_eq!(text.contains("HIDDEN"), org.uri() == vendor.uri());
            assert!(succeed(&mut verify(cluster.root.path(), &text)).contains("The manager has signed all of it."));
        }
        is_done.store(true, Ordering::Relaxed);
    };
    tokio::join!(load, exports);
}

#[test]
fn an_export_that_does_not_verify_exits_1_whichever_check_fails() {
    let (folder, text) = (tempfile::tempdir().unwrap(), include_str!("../../formats/v1/export.jsonl"));
    for (member, cause) in [("published", "does not follow"), ("receivedAt", "hashes to")] {
        let altered = text.replacen(&format!(r#""{member}":"202"#), &format!(r#""{member}":"201"#), 1);
        let (code, said) = fail(&mut verify(folder.path(), &altered));
        assert!(code == 1 && said.contains("line 2") && said.contains(cause), "{member}: {code} {said}");
    }
}

#[tokio::test]
async fn an_export_reads_as_the_same_timeline_with_no_node_and_an_altered_one_shows_nothing() {
    let (mut cluster, vendor, client) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, Chain::with_notes(&client, 60).await.case);
    crate::cases::join(&client, &case, &guest, &cluster.manager.client(&guest)).await;
    client.act(&case, note(crate::page::HOSTILE)).await;
    client.act(&case, on("Remove", &guest.uri())).await;
    let flags: [&[&str]; 4] = [&[], &["--all"], &["--last", "2"], &["--json"]];
    let live = flags.map(|flags| succeed(vendor.cli(&cluster.manager, &["log", &case]).args(flags)));
    let export = succeed(&mut vendor.cli(&cluster.manager, &["export", &case]));
    cluster.manager.kill();

    let file = cluster.root.path().join("case.jsonl");
    let read = |text: &str, flags: &[&str]| {
        std::fs::write(&file, text).unwrap();
        let output = command(program("caseledger")).args(["log", "--file"]).arg(&file).args(flags).output().unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
    };
    for (flags, live) in flags.iter().zip(&live) {
        let (code, shown, _) = read(&format!("\u{feff}{}", export.replace('\n', "\r\n")), flags);
        assert_eq!((code, &shown), (Some(0), live));
    }
    let (code, shown, said) = read(&export.replace("\"Remove\"", "\"Invite\""), &[]);
    assert!(code == Some(1) && shown.is_empty() && said.contains("line "), "{said}");
    let unsigned: String = export.split_inclusive('\n').filter(|line| line.contains("\"type\":\"Case")).collect();
    let (code, shown, said) = read(&unsigned, &[]);
    assert!(code == Some(1) && shown == live[0] && said.contains("has signed up to"), "{said}");
}

#[tokio::test]
async fn an_export_can_wait_for_the_quorum_and_names_whom_it_lacks() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let case = Chain::with_notes(&client, 3).await.case;
    let export = |wait| vendor.cli(&cluster.manager, &["export", &case, "--wait-for-quorum", wait]);
    let output = export("1s").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty() && said.contains(&vendor.uri()), "{said}");

    let file = cluster.root.path().join("case.jsonl");
    let mut waiting = export("1min").stdout(std::fs::File::create(&file).unwrap()).spawn().unwrap();
    let _replica = cluster.replica(&vendor).await;
    assert!(waiting.wait().unwrap().success());
    let report = succeed(command(program("caseledger")).arg("verify").arg(&file));
    assert!(report.contains("A quorum of validators has signed up to entry 3."), "{report}");
}
