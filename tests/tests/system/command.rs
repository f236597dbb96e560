//! `caseledger`, as a person types it.

use std::{fs, process::Stdio};

use caseledger_tests::*;
use serde_json::{Value, json};

use crate::page::HOSTILE;

/// The same text as people's editors save it.
fn variants(clean: &str) -> Vec<Vec<u8>> {
    let utf16 = format!("\u{feff}{}", clean.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spaced = format!("\n{}\n\n", clean.replace('\n', "  \n\n"));
    let texts =
        [clean.into(), format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), clean.replace('\n', "\r"), spaced];
    texts.map(String::into_bytes).into_iter().chain([utf16]).collect()
}

#[tokio::test]
async fn files_give_the_same_result_however_they_were_saved() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (guests, file) = ([cluster.enrol("one").await, cluster.enrol("two").await], cluster.root.path().join("saved"));
    let run = |org: &Org, bytes: &[u8], words: &[&str]| {
        fs::write(&file, bytes).unwrap();
        succeed(org.cli(&cluster.manager, words).arg(&file))
    };
    let (activity, list) = (note("é, in a file"), format!("{}\n{}\n", guests[0].uri(), guests[1].uri()));
    let manifests = variants(&fs::read_to_string(guests[0].manifest_path()).unwrap());
    let enrolled = run(&cluster.operator, &manifests[0], &["actor", "add"]);
    for ((saved, list), manifest) in variants(&format!("{activity:#}\n")).iter().zip(variants(&list)).zip(&manifests) {
        let case = client.create("saved").await;
        run(&vendor, saved, &["submit", &case]);
        assert_eq!(
            run(&vendor, &list, &["invite", &case, "--file"]),
            "Invited https://one.example.\nInvited https://two.example.\n"
        );
        assert_eq!(Chain::of(&client, &case).await.activity(1)["object"], activity["object"]);
        assert_eq!(run(&cluster.operator, manifest, &["actor", "add"]), enrolled);
    }
}

#[tokio::test]
async fn roles_and_states_work_in_any_letter_case() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (guest, run) =
        (cluster.enrol("guest").await, |words: &[&str]| succeed(&mut vendor.cli(&cluster.manager, words)));
    let case = serde_json::from_str::<Value>(&run(&["case", "create", "Typed", "--role", "VENDOR", "--json"])).unwrap();
    run(&["invite", "tYPED", &guest.uri(), "--role", "Coordinator"]);
    run(&["status", "typed", "--report", "vAlId"]);
    let seats = client.case(case["case"]["seed"]["caseId"].as_str().unwrap()).await.participants;
    assert!(
        seats[1].roles.contains(&"vendor".into()) && seats[1].rm_state == "VALID" && seats[2].roles == ["coordinator"],
        "{seats:?}"
    );
}

#[tokio::test]
async fn hostile_text_stays_text_in_the_terminal_and_in_logs() {
    let (mut cluster, vendor, client) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, client.create(HOSTILE).await);
    client.act(&case, note(HOSTILE)).await;
    client.act(&case, json!({"type": "Invite", "object": guest.uri(), "roles": ["vendor"], "content": HOSTILE})).await;
    let is_text = |shown: &str| shown.contains("txet") && !shown.contains(['\u{1b}', '\r', '\u{202e}']);
    for words in [
        &["case", "list"][..],
        &["case", "show", &case],
        &["log", &case],
        &["log", &case, "--json"],
        &["case", "list", "--json"],
    ] {
        let shown = succeed(&mut vendor.cli(&cluster.manager, words));
        assert!(is_text(&shown), "{shown:?}");
    }
    let listed = succeed(&mut guest.cli(&cluster.manager, &["invitation", "list"]));
    assert!(is_text(&listed) && listed.lines().count() == 2, "{listed:?}");

    cluster.manager.stop().await;
    *cluster.manager.argv.iter_mut().find(|word| *word == "json").unwrap() = "text".into();
    cluster.manager.spawn();
    let client = cluster.manager.client(&vendor);
    eventually("the manager is back", async || client.try_case(&case).await.is_ok()).await;
    let mut peer = Peer::connect(&client, 0).await;
    peer.send(caseledger_proto::replica_message::Kind::Fault(caseledger_proto::Fault {
        case_id: case,
        detail: HOSTILE.into(),
    }));
    peer.drain().await;
    assert!(cluster.manager.log().lines().any(|line| line.contains("reports a fault") && is_text(line)));
}

#[tokio::test]
async fn what_is_ambiguous_or_drastic_is_refused_with_the_cause_and_a_useful_exit_code() {
    let (mut cluster, vendor, client) = Cluster::with_vendor().await;
    let (case, twin) = (client.create("twin").await, client.create("twin").await);
    let refusal = |words: &[&str]| fail(&mut vendor.cli(&cluster.manager, words));
    let (_, several) = refusal(&["case", "show", "twin"]);
    assert!(several.contains(&case) && several.contains(&twin), "{several}");
    succeed(&mut vendor.cli(&cluster.manager, &["embargo", "propose", &case[9..22], "90d"]));
    succeed(&mut vendor.cli(&cluster.manager, &["embargo", "activate", &case]));
    succeed(&mut vendor.cli(&cluster.manager, &["embargo", "propose", &case, "1h"]));
    let refusals = [
        (&["embargo", "propose", &case, "01/06/2099"][..], 2, "day and month"),
        (&["embargo", "propose", &case, "2099-06-01T12:00"], 2, "no time zone"),
        (&["embargo", "end", &case], 1, "--yes"),
        (&["embargo", "activate", &case], 1, "shortens"),
        (&["note", "", "unset variable"], 1, "empty"),
        (&["note", &case[9..12], "stray word"], 3, "4 or more"),
        (&["case", "remove", &case, "https://manager.example"], 1, "--yes"),
        (&["case", "show", "no such"], 3, "case list"),
        (&["actor", "list"], 4, "operator"),
        (&["embargo", "propose", &case, "2001-01-01"], 6, ""),
    ];
    for (words, code, cause) in refusals {
        let said = refusal(words);
        assert!(said.0 == code && said.1.contains(cause), "{words:?}: {said:?}");
    }
    let after = client.case(&case).await;
    assert_eq!((after.embargo_state.as_str(), after.proposals.len()), ("REVISE", 1));
    cluster.manager.stop().await;
    assert_eq!(fail(&mut vendor.cli(&cluster.manager, &["case", "list"])).0, 5);
}

#[tokio::test]
async fn a_revoked_master_key_is_not_enrolled_again() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    succeed(&mut cluster.operator.cli(&cluster.manager, &["identity", "publish", &vendor.revoke()]));
    let (_, said) = fail(&mut cluster.operator.cli(&cluster.manager, &["actor", "add", &vendor.manifest_path()]));
    assert!(said.contains("is revoked; make a new identity"), "{said}");
}

#[tokio::test]
async fn a_closed_pipe_is_no_error() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let case = Chain::with_notes(&client, 3).await.case;
    for words in [["log", &case], ["export", &case], ["case", "list"], ["completions", "bash"]] {
        let (_, closed) = std::io::pipe().unwrap();
        let output = vendor.cli(&cluster.manager, &words).stdout(Stdio::from(closed)).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{words:?}: {output:?}");
    }
}

#[tokio::test]
async fn the_log_tells_one_that_is_cut_off_why_it_ends() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("leaving").await);
    crate::cases::join(&owner, &case, &guest, &cluster.manager.client(&guest)).await;
    let said = || String::from_utf8(guest.cli(&cluster.manager, &["log", &case]).output().unwrap().stderr).unwrap();
    assert_eq!(said(), "");
    succeed(&mut vendor.cli(&cluster.manager, &["case", "remove", &case, &guest.uri(), "--yes"]));
    let cut_off = owner.tail(&case).await.index;
    owner.act(&case, note("later")).await;
    assert_eq!(
        said(),
        format!(
            "Warning: You are not active in this case, so you see no entry after {cut_off}, and the case as it was then. You were removed.\n"
        )
    );
}

#[tokio::test]
async fn an_attached_file_comes_back_byte_for_byte_unless_its_json_was_asked_for() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (case, file) = (client.create("files").await, cluster.root.path().join("advisory.json"));
    let text = "{ \"b\": 1.0,\r\n  \"a\": 0.10000000000000000001 }";
    fs::write(&file, text).unwrap();
    for (flags, index, expected) in [(&[][..], "1", text), (&["--as-json"], "2", "{\"a\":0.1,\"b\":1}\n")] {
        succeed(vendor.cli(&cluster.manager, &["attach", &case]).arg(&file).args(flags));
        assert_eq!(succeed(&mut vendor.cli(&cluster.manager, &["get", &case, index])), expected);
    }
}

#[tokio::test]
async fn a_script_gets_the_whole_log() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let case = Chain::with_notes(&client, 60).await.case;
    let lines = |flags: &[&str]| succeed(vendor.cli(&cluster.manager, &["log", &case]).args(flags)).lines().count();
    assert_eq!([lines(&["--json"]), lines(&["--json", "-n", "2"]), lines(&[])], [61, 2, 2 * 50]);
}

#[tokio::test]
async fn a_write_whose_outcome_is_unknown_can_be_run_again_without_a_second_entry() {
    let (mut cluster, vendor, client) = Cluster::with_vendor().await;
    let (replica, case) = (cluster.replica(&vendor).await, client.create("retried").await);
    replica.client(&vendor).reaches(&case, client.tail(&case).await).await;
    cluster.manager.stop().await;
    let (code, said) = fail(&mut vendor.cli(&replica, &["note", &case, "once"]));
    let id = said.split_once("--retry ").unwrap().1.split_once(": ").unwrap().0;
    cluster.manager.start().await;
    let twice = |words: &[&str]| [(); 2].map(|()| succeed(&mut vendor.cli(&replica, words)));
    let [first, second] = twice(&["note", &case, "once", "--retry", id]);
    assert!(code == 5 && first.contains("entry 1 of") && first == second, "{code} {first} {second}");
    let [first, second] = twice(&["case", "create", "once", "--retry", "urn:example:once"]);
    assert_eq!(first, second);
}

#[tokio::test]
async fn judging_a_report_closed_does_not_close_its_owners_case() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("handed over").await);
    crate::cases::join(&owner, &case, &guest, &cluster.manager.client(&guest)).await;
    succeed(&mut vendor.cli(&cluster.manager, &["case", "transfer", &case, &guest.uri()]));
    succeed(&mut guest.cli(&cluster.manager, &["case", "take", &case]));
    let (_, said) = fail(&mut guest.cli(&cluster.manager, &["invitation", "judge", "closed"]));
    assert!(said.contains("leaving would close it") && !owner.case(&case).await.closed, "{said}");
}
