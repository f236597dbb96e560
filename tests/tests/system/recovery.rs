//! A manager that has lost what it once wrote.

use std::{fs, path::PathBuf, time::Duration};

use caseledger_client::system::now;
use caseledger_proto::{self as pb, convert::entry_to_wire};
use caseledger_shared::chain::{Entry, EntryFields, Time};
use caseledger_tests::{days, *};
use tonic::Code;

use crate::{
    cases::{join, propose},
    disks::numbered,
};

/// Much has happened since a backup: 1,000 entries, a removal, an extension, a new case, a rotation and a revocation.
pub struct Aftermath {
    pub cluster: Cluster,
    pub owner: Org,
    removed: Org,
    rotated: Org,
    revoked: Org,
    replicas: Vec<Node>,
    old_tokens: [String; 2],
    /// When the embargo that the backup knows of ends.
    first_end: Time,
    chains: [Chain; 2],
}

impl Aftermath {
    pub async fn of(cluster: Cluster, back_up: impl FnOnce(&Cluster)) -> Self {
        let [owner, removed] = [cluster.enrol("owner").await, cluster.enrol("removed").await];
        let [rotated, revoked] = [cluster.enrol("rotated").await, cluster.enrol("revoked").await];
        let (manager, replicas) =
            (&cluster.manager, vec![cluster.replica(&owner).await, cluster.replica(&removed).await]);
        let client = manager.client(&owner);
        let case = client.create("restored").await;
        for guest in [&removed, &rotated, &revoked] {
            join(&client, &case, guest, &manager.client(guest)).await;
        }
        let first = propose("first", Duration::from_secs(8));
        let first_end = first["object"]["endTime"].as_str().unwrap().parse().unwrap();
        let agree = async |proposal, id| {
            let invite = client.act(&case, proposal).await.id;
            for guest in [&removed, &rotated, &revoked] {
                manager.client(guest).act(&case, on("Accept", &invite)).await;
            }
            client.act(&case, on("Add", id)).await;
        };
        agree(first, "first").await;
        back_up(&cluster);

        agree(propose("extended", days(90)), "extended").await;
        client.act(&case, on("Remove", &removed.uri())).await;
        client.act(&case, numbered(1)).await;
        client.fill(&case, 1000, "after the removal").await;
        let old_tokens = [&rotated, &revoked].map(|org| org.token(&manager.actor));
        rotated.run(&["rotate"]);
        succeed(&mut rotated.cli(manager, &["identity", "publish", &rotated.manifest_path()]));
        let manifest_json = fs::read_to_string(revoked.revoke()).unwrap();
        client.trust().submit_manifest(pb::SubmitManifestRequest { manifest_json }).await.unwrap();
        let chains = [Chain::of(&client, &case).await, Chain::with_notes(&client, 3).await];
        for chain in &chains {
            replicas[0].client(&owner).manager_signed(&chain.case, chain.tail()).await;
        }
        Self { cluster, owner, removed, rotated, revoked, replicas, old_tokens, first_end, chains }
    }

    /// Call it once the manager runs again, with the entries lost.
    pub async fn recovers(self) {
        let (cluster, [chain, _]) = (&self.cluster, &self.chains);
        let (manager, case) = (&cluster.manager, &chain.case);
        manager.logs("WARN", "in recovery").await;
        for org in [&self.owner, &self.removed] {
            assert_refused(manager.client(org).try_case(case).await, Code::Unavailable, "RECOVERING", "");
        }
        eventually("the first embargo's time has passed", async || now().wall > self.first_end).await;
        for chain in &self.chains {
            cluster.admin().reaches(&chain.case, chain.tail()).await;
        }
        let status = || succeed(&mut cluster.operator.cli(manager, &["recovery", "status"]));
        eventually("both replicas have reported", async || status().matches(" yes").count() == 2).await;
        succeed(&mut cluster.operator.cli(manager, &["recovery", "release"]));

        for token in &self.old_tokens {
            assert_eq!(manager.client_with(token).try_case(case).await.unwrap_err().code(), Code::Unauthenticated);
        }
        let client = manager.client(&self.owner);
        assert_eq!(client.case(case).await.embargo.unwrap().id, "extended");
        assert!(client.act(case, numbered(1)).await.duplicate);
        for chain in &self.chains {
            assert_eq!(client.entries(&chain.case).await, chain.entries);
            let next = position(&client.act(&chain.case, note("goes on")).await.ledger_position);
            self.replicas[0].client(&self.owner).manager_signed(&chain.case, next).await;
        }
        assert_eq!(manager.client(&self.rotated).tail(case).await.index, chain.tail().index + 1);
        assert!(!format!("{:?}", manager.client(&self.removed).entries(case).await).contains("after the removal"));
        assert!(
            self.replicas[1]
                .files()
                .iter()
                .all(|(_, bytes)| !String::from_utf8_lossy(bytes).contains("after the removal"))
        );
        assert_eq!(cluster.counters().await.reseeds, 0);
        assert!(self.replicas.iter().chain([manager]).all(|node| !node.log().contains("FORK")));
    }
}

fn backup_of(cluster: &Cluster) -> PathBuf {
    cluster.root.path().join("backup")
}

fn back_up(cluster: &Cluster) {
    succeed(command("cp").arg("-r").arg(cluster.manager.data.join("log")).arg(backup_of(cluster)));
}

fn wipe(cluster: &mut Cluster) {
    cluster.manager.kill();
    fs::remove_dir_all(&cluster.manager.data).unwrap();
}

fn restore(cluster: &mut Cluster) {
    wipe(cluster);
    fs::create_dir(&cluster.manager.data).unwrap();
    fs::rename(backup_of(cluster), cluster.manager.data.join("log")).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_manager_restored_from_an_old_backup_gets_everything_back_and_acts_on_nothing_stale() {
    let mut after = Aftermath::of(Cluster::start_embedded().await, back_up).await;
    restore(&mut after.cluster);
    after.cluster.manager.start().await;
    after.recovers().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wiped_manager_gets_everything_back_whether_or_not_it_is_told_to_recover() {
    for is_told in [true, false] {
        let mut after = Aftermath::of(Cluster::start_embedded().await, |_| {}).await;
        wipe(&mut after.cluster);
        let manifests = [&after.owner, &after.removed, &after.revoked].map(Org::manifest_path).join(",");
        let manager = &mut after.cluster.manager;
        manager.argv.extend(["--enrol".into(), manifests].into_iter().chain(is_told.then(|| "--recover".into())));
        manager.start().await;
        manager.logs("WARN", if is_told { "--recover" } else { "its log once reached further" }).await;
        after.recovers().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unsigned_rest_comes_back_or_is_set_aside_only_on_the_operators_word() {
    for is_accepted in [true, false] {
        let mut cluster = Cluster::start_embedded().await;
        let (vendor, relay) = (cluster.enrol("vendor").await, Relay::start(&cluster.manager.url));
        relay.gossip_down.filter(|batch| batch.messages.clear());
        let (replica, client) =
            (cluster.replica_via(&vendor, &relay.url).started().await, cluster.manager.client(&vendor));
        let chain = Chain::with_notes(&client, 2).await;
        back_up(&cluster);
        let (case, tail) = (&chain.case, client.fill(&chain.case, 5, "no signature reached the replica").await);
        replica.client(&vendor).reaches(case, tail).await;
        restore(&mut cluster);
        cluster.manager.start().await;

        let recovery = |words: &[&str]| cluster.operator.cli(&cluster.manager, &[&["recovery"], words].concat());
        eventually("the rest is shown", async || succeed(&mut recovery(&["status"])).contains("never signed")).await;
        assert!(fail(&mut recovery(&["release", "--yes"])).1.contains("recovery accept"));
        assert_eq!(cluster.admin().tail(case).await, chain.tail());
        if is_accepted {
            assert!(fail(&mut recovery(&["accept"])).1.contains("the word of https://vendor.example"));
            succeed(&mut recovery(&["accept", "--yes"]));
            cluster.admin().reaches(case, tail).await;
        }
        succeed(&mut recovery(if is_accepted { &["release"] } else { &["release", "--discard-unsigned"] }));
        let next = position(&cluster.manager.client(&vendor).act(case, note("goes on")).await.ledger_position);
        assert_eq!(next.index, if is_accepted { 8 } else { 3 });
        replica.client(&vendor).reaches(case, next).await;
        assert_eq!(replica.client(&vendor).case_status(case).await.set_aside.is_empty(), is_accepted);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_whose_manager_was_made_anew_says_so_and_keeps_its_copy() {
    let mut cluster = Cluster::start_embedded().await;
    let (vendor, relay) = (cluster.enrol("vendor").await, Relay::start(&cluster.manager.url));
    // With no signature to show, the replica cannot give the case back by itself.
    relay.gossip_down.filter(|batch| batch.messages.clear());
    let chain = Chain::with_notes(&cluster.manager.client(&vendor), 2).await;
    let replica = cluster.replica_via(&vendor, &relay.url).started().await;
    replica.client(&vendor).reaches(&chain.case, chain.tail()).await;
    wipe(&mut cluster);
    cluster.manager.argv.extend(["--enrol".into(), vendor.manifest_path()]);
    cluster.manager.start().await;
    cluster.manager.logs("WARN", "its log once reached further").await;
    succeed(&mut cluster.operator.cli(&cluster.manager, &["recovery", "release", "--discard-unsigned", "--yes"]));
    replica.client(&vendor).shows(&chain.case, pb::CaseCondition::UnknownToManager).await;
    assert_eq!(replica.client(&vendor).entries(&chain.case).await, chain.entries);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_accepted_rest_cannot_speak_for_the_manager_or_block_its_case() {
    let (mut cluster, vendor, client) = Cluster::embedded_with_vendor().await;
    let (forged, withheld) = (Chain::with_notes(&client, 1).await, Chain::with_notes(&client, 1).await);
    cluster.manager.stop().await;
    cluster.manager.argv.push("--recover".into());
    cluster.manager.start().await;
    let (client, entry) = (cluster.manager.client(&vendor), forged_note(&forged.entries[1], &cluster.operator.uri()));
    let mut liar = Peer::connect(&client, 2).await;
    liar.read(&forged.case, Some(Chain::position_of(&entry)));
    liar.read(&withheld.case, Some(Chain::position_of(&forged_note(&withheld.entries[1], &vendor.uri()))));
    liar.drain().await;
    succeed(&mut cluster.operator.cli(&cluster.manager, &["recovery", "accept", "--yes"]));
    liar.send(pb::replica_message::Kind::Offer(entry));
    cluster.manager.logs("ERROR", "nothing proves it").await;
    succeed(&mut cluster.operator.cli(&cluster.manager, &["recovery", "release", "--discard-unsigned", "--yes"]));
    for chain in [forged, withheld] {
        assert_eq!(position(&client.act(&chain.case, note("goes on")).await.ledger_position).index, 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_accepted_rest_cannot_move_the_clock_or_take_the_managers_ids() {
    let (mut cluster, vendor, client) = Cluster::embedded_with_vendor().await;
    let chains = [(); 3].map(|()| Chain::with_notes(&client, 1));
    let [past, future, reserved] = &futures_util::future::join_all(chains).await[..] else { unreachable!() };
    let dated = |chain: &Chain, year: &str| {
        let entry = Entry::try_from(forged_note(&chain.entries[1], &vendor.uri())).unwrap();
        let received_at = format!("{year}-01-01T00:00:00.000000+00:00").parse().unwrap();
        entry_to_wire(EntryFields { received_at, ..entry.into_fields() }.seal(), true)
    };
    let mut taken = note("false");
    taken["id"] = format!("{}/manager/3", reserved.case).into();
    let entries = [
        dated(future, "2999"),
        dated(past, "2001"),
        forge(&reserved.entries[1], &vendor.uri(), "add_note_to_case", taken),
    ];
    cluster.manager.stop().await;
    cluster.manager.argv.push("--recover".into());
    cluster.manager.start().await;
    let client = cluster.manager.client(&vendor);
    let mut liar = Peer::connect(&client, 3).await;
    entries.iter().for_each(|entry| liar.read(&entry.case_id, Some(Chain::position_of(entry))));
    liar.drain().await;
    succeed(&mut cluster.operator.cli(&cluster.manager, &["recovery", "accept", "--yes"]));
    entries.into_iter().for_each(|entry| liar.send(pb::replica_message::Kind::Offer(entry)));
    cluster.manager.logs("ERROR", "older than the one before").await;
    cluster.manager.logs("ERROR", "are the manager's").await;
    succeed(&mut cluster.operator.cli(&cluster.manager, &["recovery", "release", "--discard-unsigned", "--yes"]));
    for chain in [past, future, reserved] {
        assert_eq!(position(&client.act(&chain.case, note("goes on")).await.ledger_position).index, 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_has_reported_only_once_it_has_stated_every_case() {
    let mut cluster = Cluster::prepare_embedded();
    cluster.manager.argv.push("--recover".into());
    cluster.manager.start().await;
    let vendor = cluster.enrol("vendor").await;
    let mut slow = Peer::connect(&cluster.manager.client(&vendor), 4).await;
    for answer in [" no", " yes"] {
        // It states two cases.
        slow.drain().await;
        assert!(
            succeed(&mut cluster.operator.cli(&cluster.manager, &["recovery", "status"])).trim_end().ends_with(answer)
        );
    }
}
