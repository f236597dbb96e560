//! A command that would do lasting harm names whom it affects, and asks.

use std::fs;

use caseledger_tests::*;

use crate::cases::{invite, join, participant};

/// The case "held", with two vendors that have joined it.
pub struct Scene {
    pub cluster: Cluster,
    pub owner: Org,
    pub client: Client,
    pub case: String,
    pub vendors: [Org; 2],
}

impl Scene {
    pub async fn new() -> Self {
        let (cluster, owner, client) = Cluster::with_vendor().await;
        let (case, vendors) = (client.create("held").await, [cluster.enrol("one").await, cluster.enrol("two").await]);
        for org in &vendors {
            join(&client, &case, org, &cluster.manager.client(org)).await;
        }
        Self { cluster, owner, client, case, vendors }
    }

    pub fn run(&self, org: &Org, words: &[&str]) -> String {
        succeed(&mut org.cli(&self.cluster.manager, words))
    }

    /// Proposes an embargo, has these vendors agree, and activates it.
    pub fn embargo(&self, length: &str, agreeing: &[Org]) {
        self.run(&self.owner, &["embargo", "propose", "held", length]);
        for org in agreeing {
            self.run(org, &["embargo", "accept", "held"]);
        }
        self.run(&self.owner, &["embargo", "activate", "held", "--yes"]);
    }

    /// Runs a command that must ask, and so do nothing. Returns its question.
    async fn question(&self, org: &Org, words: &[&str]) -> String {
        let before = self.client.tail(&self.case).await;
        let (code, said) = fail(&mut org.cli(&self.cluster.manager, words));
        assert!(code == 1 && said.contains("--yes"), "{words:?}: {code} {said}");
        assert_eq!(self.client.tail(&self.case).await, before);
        said
    }
}

#[tokio::test]
async fn activating_ending_and_closing_name_those_who_are_cut_off() {
    let scene = Scene::new().await;
    let (owner, [one, _]) = (&scene.owner, &scene.vendors);
    scene.embargo("30d", &scene.vendors);
    scene.run(owner, &["embargo", "propose", "held", "60d"]);
    scene.run(one, &["embargo", "accept", "held"]);
    let only_two = "1 participant (https://two.example)";
    assert!(scene.question(owner, &["embargo", "activate", "held"]).await.contains(only_two));
    scene.run(owner, &["embargo", "activate", "held", "--yes"]);
    for words in [&["case", "close", "held"][..], &["embargo", "end", "held"], &["status", "held", "--public"]] {
        assert!(scene.question(owner, words).await.contains(only_two), "{words:?}");
    }
    assert!(scene.question(one, &["case", "leave", "held"]).await.contains("no later entry"));
    assert!(scene.question(one, &["invitation", "judge", "closed"]).await.contains("no later entry"));
}

#[tokio::test]
async fn a_revision_keeps_the_terms_unless_it_is_told_to_drop_them() {
    let scene = Scene::new().await;
    let owner = &scene.owner;
    scene.run(owner, &["embargo", "propose", "held", "30d", "--terms", "Tell nobody."]);
    scene.run(owner, &["embargo", "activate", "held", "--yes"]);
    scene.embargo("60d", &[]);
    assert_eq!(scene.client.case(&scene.case).await.embargo.unwrap().terms, "Tell nobody.");
    scene.run(owner, &["embargo", "propose", "held", "90d", "--terms", ""]);
    assert!(scene.question(owner, &["embargo", "activate", "held"]).await.contains("drops the embargo's terms"));
}

#[tokio::test]
async fn inviting_asks_while_an_embargo_is_only_proposed() {
    let scene = Scene::new().await;
    let (owner, guest) = (&scene.owner, scene.cluster.enrol("guest").await.uri());
    scene.run(owner, &["embargo", "propose", "held", "30d"]);
    let asked = scene.question(owner, &["invite", "held", &guest]).await;
    assert!(asked.contains("only proposed, so https://guest.example could read"), "{asked}");
    scene.run(owner, &["embargo", "activate", "held", "--yes"]);
    assert_eq!(scene.run(owner, &["invite", "held", &guest]), "Invited https://guest.example.\n");
}

#[tokio::test]
async fn a_list_that_is_run_again_brings_nobody_back() {
    let scene = Scene::new().await;
    let Scene { cluster, owner, client, case, vendors: [removed, joined] } = &scene;
    let [declined, new] = [cluster.enrol("declined").await, cluster.enrol("new").await];
    cluster.manager.client(&declined).act(case, on("Reject", &client.act(case, invite(&declined)).await.id)).await;
    client.act(case, on("Remove", &removed.uri())).await;
    let list = cluster.root.path().join("vendors.txt");
    fs::write(&list, [removed, joined, &declined, &new].map(|org| org.uri() + "  # a vendor\n").concat()).unwrap();

    let output = owner.cli(&cluster.manager, &["invite", "held", "--file"]).arg(&list).output().unwrap();
    assert!(output.status.success() && output.stdout == b"Invited https://new.example.\n", "{output:?}");
    let skipped = String::from_utf8(output.stderr).unwrap();
    for (org, membership) in [(removed, "REMOVED"), (joined, "JOINED"), (&declined, "DECLINED")] {
        assert!(skipped.contains(&format!("Skipped {}", org.uri())), "{skipped}");
        assert_eq!(participant(client, case, org).await.membership, membership);
    }
    assert!(scene.question(owner, &["invite", "held", &removed.uri()]).await.contains("asks back https://one.example"));
}

#[tokio::test]
async fn a_files_name_is_not_recorded_in_place_of_the_file() {
    let scene = Scene::new().await;
    let (owner, file) = (&scene.owner, scene.owner.master_key.display().to_string());
    for words in [
        &["note", "held", "report.md"][..],
        &["report", "held", &file],
        &["embargo", "propose", "held", "9d", "--terms", "terms.txt"],
        &["invite", "held", "https://guest.example", "--message", &file],
    ] {
        assert!(scene.question(owner, words).await.contains("names a file"), "{words:?}");
    }
    scene.run(owner, &["note", "held", "See report.md"]);
}
