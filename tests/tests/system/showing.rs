//! What people are shown is current or says that it is not, and is in their words.

use std::fs::{self, File};

use caseledger_proto as pb;
use caseledger_tests::*;
use serde_json::json;

use crate::{cases::invite, confirmations::Scene};

#[tokio::test]
async fn one_that_is_cut_off_is_shown_the_embargos_present_end() {
    let mut scene = Scene::new().await;
    let (vendor, case) = (scene.vendors[0].clone(), scene.case.clone());
    let replica = scene.cluster.replica(&vendor).await;
    scene.embargo("30d", &scene.vendors);
    scene.embargo("60d", &[]);
    let cut_off = scene.cluster.manager.client(&vendor).tail(&case).await;
    scene.embargo("2d", &[]);
    let end = scene.client.case(&case).await.embargo.unwrap().end_time;
    replica.client(&vendor).reaches(&case, cut_off).await;
    for node in [&scene.cluster.manager, &replica] {
        let client = node.client(&vendor);
        let shown = client.case(&case).await;
        assert_eq!(shown.present_embargo.unwrap().end_time, end);
        assert!(shown.warnings[0].contains("You have not agreed to the embargo"), "{:?}", shown.warnings);
        let page = node.page(&node.sign_in(&Node::sign_in_link(&client).await.unwrap()).await, &case).await.into_body();
        for shown in [succeed(&mut vendor.cli(node, &["case", "show", "held"])), page] {
            assert!(shown.contains("hours left") && !shown.contains("days left"), "{shown}");
            assert!(shown.contains(&format!("as of entry {}", cut_off.index)), "{shown}");
        }
    }
    scene.cluster.manager.stop().await;
    let shown = vendor.cli(&replica, &["case", "show", "held"]).output().unwrap();
    assert!(String::from_utf8_lossy(&shown.stdout).contains("embargo   ?"), "{shown:?}");
    assert!(String::from_utf8_lossy(&shown.stderr).contains("cannot be asked how the embargo stands"), "{shown:?}");
}

#[tokio::test]
async fn an_invitation_shows_the_embargo_as_it_is_now() {
    let scene = Scene::new().await;
    let guest = scene.cluster.enrol("guest").await;
    let shown = async || scene.cluster.manager.client(&guest).invitation(pb::InvitationKind::Case).await;
    scene.embargo("30d", &[]);
    scene.client.act(&scene.case, invite(&guest)).await;
    scene.embargo("2d", &[]);
    assert!(!shown().await.needs_own_consent);
    assert_eq!(shown().await.embargo.unwrap().end_time, scene.client.case(&scene.case).await.embargo.unwrap().end_time);
    scene.run(&scene.owner, &["embargo", "end", "held", "--yes"]);
    assert_eq!(shown().await.embargo, None);
}

#[tokio::test]
async fn following_a_log_reports_an_outage_and_its_end() {
    let (mut cluster, vendor, client) = Cluster::with_vendor().await;
    let (case, file) = (client.create("followed").await, cluster.root.path().join("said"));
    let said = File::create(&file).unwrap();
    let mut command = vendor.cli(&cluster.manager, &["log", &case, "--follow"]);
    let mut follower = command.stdout(said.try_clone().unwrap()).stderr(said).spawn().unwrap();
    let says = async |text| eventually(text, async || fs::read_to_string(&file).unwrap().contains(text)).await;
    says("created the case").await;
    cluster.manager.kill();
    says("new entries are not shown").await;
    cluster.manager.start().await;
    says("current again").await;
    cluster.manager.client(&vendor).act(&case, note("afterwards")).await;
    says("afterwards").await;
    follower.kill().unwrap();
    follower.wait().unwrap();
}

#[tokio::test]
async fn each_line_says_what_happened_and_to_what() {
    let scene = Scene::new().await;
    let Scene { cluster, owner, client, case, vendors: [one, two] } = &scene;
    let guest = cluster.enrol("guest").await;
    client.act(case, invite(&guest)).await;
    scene.run(one, &["status", "held", "--report", "accepted", "--fix", "aware"]);
    one.run(&["rotate"]);
    scene.run(one, &["identity", "publish", &one.manifest_path()]);
    scene.run(one, &["status", "held", "--fix", "ready"]);
    scene.run(one, &["case", "leave", "held", "--yes"]);
    scene.run(&cluster.operator, &["identity", "publish", &two.revoke()]);
    client.act(case, add(json!({"type": "Note", "content": "fix slips a week", "encoding": "utf-8"}))).await;
    scene.run(owner, &["status", "held", "--public"]);
    scene.run(owner, &["case", "close", "held", "--yes"]);

    let session = cluster.manager.sign_in(&Node::sign_in_link(client).await.unwrap()).await;
    let (log, page) = (scene.run(owner, &["log", "held"]), cluster.manager.page(&session, case).await.into_body());
    let lines = [
        "invited https://guest.example as vendor",
        "set its status to report accepted, aware",
        "recorded signing key 2 of https://one.example",
        "set its status to fix ready",
        "recorded that https://two.example has revoked its master key",
        "fix slips a week",
        "status to public",
        "closed the case",
    ];
    for line in lines {
        assert!(log.contains(line) && page.contains(line), "{line}:\n{log}");
    }
    assert!(log.contains("https://one.example left") && !log.contains("https://vendor.example left"), "{log}");
    let shown = scene.run(owner, &["case", "show", "held"]);
    let invited = shown.lines().find(|line| line.starts_with("https://guest.example")).unwrap();
    assert!(invited.split_whitespace().eq(["https://guest.example", "vendor", "invited"]), "{invited}");
    for text in [&log, &page, &shown] {
        assert!(
            ["Vf", "VF", "pxa", "Pxa", "RECEIVED", "ListInvitations"].iter().all(|code| !text.contains(code)),
            "{text}"
        );
    }
}

#[tokio::test]
async fn an_embargo_that_the_list_of_invitations_shows_can_be_accepted_from_there() {
    let scene = Scene::new().await;
    let vendor = &scene.vendors[0];
    scene.embargo("30d", &[]);
    assert!(scene.run(vendor, &["invitation", "list"]).contains("agree to an embargo"));
    assert!(scene.run(vendor, &["invitation", "accept"]).starts_with("Agreed to the embargo"));
    assert!(crate::cases::participant(&scene.client, &scene.case, vendor).await.active);
}
