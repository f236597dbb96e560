//! xahaud's scenarios, with five validators: the manager and four participants.
//!
//! The node under test is the owner's replica. It hears gossip only through an old relay, which strips the manifests
//! from validations and passes none on of its own accord, except in a batch when a connection opens.

use std::sync::Arc;

use caseledger_client::files::write_identity;
use caseledger_proto::{self as pb, gossip_message::Kind};
use caseledger_shared::{
    chain::Position,
    identity::{Manifest, UncheckedManifest},
};
use caseledger_tests::*;
use parking_lot::Mutex;

use crate::cases::{join, participant};

struct Five {
    case: String,
    orgs: Vec<Org>,
    /// The node under test first.
    replicas: Vec<Node>,
    old: Relay,
    /// What the old relay has learned, and dumps when a connection opens.
    keyring: Arc<Mutex<Vec<UncheckedManifest>>>,
    cluster: Cluster,
}

fn crossed(tap: &Tap<pb::GossipBatch>) -> Vec<Kind> {
    tap.crossed().into_iter().flat_map(|batch| batch.messages).filter_map(|message| message.kind).collect()
}

fn singletons_of(tap: &Tap<pb::GossipBatch>, manifest: &UncheckedManifest) -> usize {
    crossed(tap).into_iter().filter(|kind| *kind == manifests([manifest])).count()
}

impl Five {
    async fn start() -> Self {
        let (cluster, mut orgs, mut replicas) = (Cluster::start().await, Vec::new(), Vec::new());
        for name in ["owner", "a", "b", "c"] {
            orgs.push(cluster.enrol(name).await);
        }
        let (owner, old) = (cluster.manager.client(&orgs[0]), Relay::start(&cluster.manager.url));
        let case = owner.create("five validators").await;
        for org in &orgs[1..] {
            join(&owner, &case, org, &cluster.manager.client(org)).await;
            replicas.push(cluster.replica(org).await);
        }
        // A rotation is recorded in its actor's newest 64 cases. With these, only gossip can bring it to the first.
        let rotator = cluster.manager.client(&orgs[1]);
        futures_util::future::join_all((0..64).map(|_| rotator.create("newer"))).await;
        let keyring = Arc::new(Mutex::new(Vec::<UncheckedManifest>::new()));
        let learned = keyring.clone();
        old.gossip_down.filter(move |batch| {
            batch.messages.retain_mut(|message| {
                let Some(Kind::Validation(validation)) = &mut message.kind else {
                    return matches!(message.kind, Some(Kind::WantCaseId(_)));
                };
                let (manifest, mut keyring) =
                    (UncheckedManifest::parse(&std::mem::take(&mut validation.manifest_json)).unwrap(), learned.lock());
                keyring.retain(|known| known.master_key != manifest.master_key);
                keyring.push(manifest);
                true
            });
        });
        replicas.insert(0, cluster.replica_via(&orgs[0], &old.url).started().await);
        let five = Self { case, orgs, replicas, old, keyring, cluster };
        five.node().validated(&five.case, five.write().await).await;
        assert_eq!(five.node().validations(&five.case).await.quorum, 4);
        five
    }

    fn node(&self) -> Client {
        self.replicas[0].client(&self.orgs[0])
    }

    /// The owner writes, so that no other participant's manifest gets into the ledger.
    async fn write(&self) -> Position {
        position(
            &self
                .cluster
                .manager
                .client(&self.orgs[0])
                .act(&self.case, note("moves the case on"))
                .await
                .ledger_position,
        )
    }

    /// Restarts the node under test, to which the old relay then dumps its keyring.
    async fn reconnect(&mut self, wipe: bool) {
        self.replicas[0].stop().await;
        eventually("the old connection has gone", async || !self.old.gossip_down.is_open()).await;
        if wipe {
            std::fs::remove_dir_all(&self.replicas[0].data).unwrap();
        }
        self.replicas[0].start().await;
        eventually("the node gossips again", async || self.old.gossip_down.is_open()).await;
        // What the node brings may move the manager's tail.
        eventually("the node has caught up", async || {
            let tail = self.cluster.admin().tail(&self.case).await;
            self.node().try_case(&self.case).await.is_ok_and(|case| position(&case.ledger_position) == tail)
        })
        .await;
    }

    fn dump(&self) {
        self.old.gossip_down.inject(pb::GossipBatch {
            taken: 0,
            messages: vec![pb::GossipMessage { kind: Some(manifests(self.keyring.lock().iter())) }],
        });
    }

    /// Waits until the organisation's naked validation of `position` under `sequence` has crossed the old relay.
    async fn crosses_naked(&self, org: &Org, sequence: u32, position: Position) {
        let is_it = |kind: &Kind| matches!(kind, Kind::Validation(validation) if (&validation.master_key, validation.sequence, &validation.ledger_position, validation.manifest_json.as_str()) == (&org.master().to_string(), sequence, &Some(position.into()), ""));
        eventually("the naked validation crosses the old relay", async || {
            crossed(&self.old.gossip_down).iter().any(is_it)
        })
        .await;
    }

    async fn validation_of(&self, org: &Org) -> Option<(u32, Position)> {
        let validations = self.node().validations(&self.case).await.validations;
        validations
            .into_iter()
            .find(|validation| validation.master_key == org.master().to_string())
            .map(|validation| (validation.sequence, position(&validation.ledger_position)))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rotation_reaches_a_node_through_an_old_relay_and_re_arms_repair() {
    let five = Five::start().await;
    let (rotator, first) = (five.orgs[1].clone(), five.orgs[1].identity());
    eventually("a naked validation has drawn its manifest", async || {
        singletons_of(&five.old.gossip_up, first.manifest()) == 1
    })
    .await;

    rotator.run(&["rotate"]);
    five.replicas[1].logs("INFO", "rotated signing key").await;
    let unheard = five.write().await;
    five.crosses_naked(&rotator, 2, unheard).await;
    five.node().validated(&five.case, unheard).await;
    assert_eq!(
        five.node().retained(&rotator.master()).await,
        Some(1),
        "only the old relay could bring the new manifest"
    );
    assert!(five.validation_of(&rotator).await < Some((1, unheard)));

    five.dump();
    eventually("the new key is admitted", async || five.node().retained(&rotator.master()).await == Some(2)).await;
    let heard = five.write().await;
    eventually("the new key counts", async || five.validation_of(&rotator).await == Some((2, heard))).await;
    eventually("repair has re-armed", async || singletons_of(&five.old.gossip_up, rotator.identity().manifest()) == 1)
        .await;

    // The old key is superseded: its validation of a newer position is passed over, while the next one counts.
    let mut five = five;
    five.replicas[1].stop().await;
    let last = five.write().await;
    five.node().reaches(&five.case, last).await;
    let mut gossiper = Gossiper::connect(&five.node()).await;
    gossiper.send([Kind::Validation(validation(&first, &five.node().case(&five.case).await.seed.unwrap(), last))]);
    gossiper.until_corrected(five.orgs[2].identity().manifest()).await;
    assert_eq!(five.validation_of(&rotator).await, Some((2, heard)));
    assert_eq!(
        [first.manifest(), rotator.identity().manifest()].map(|manifest| singletons_of(&five.old.gossip_up, manifest)),
        [1, 1]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revocation_from_configuration_leaves_four_of_five_at_exact_quorum() {
    let mut five = Five::start().await;
    let (revoked, file) = (five.orgs[3].clone(), five.orgs[3].revoke());
    let tombstone = Manifest::parse(&std::fs::read_to_string(&file).unwrap()).unwrap();
    // The manager is the node under test here: the revocation can reach it only across the relay.
    five.replicas[0].argv.extend(["--revocation".into(), file]);
    five.reconnect(false).await;
    eventually("the ledger has the revocation", async || {
        participant(&five.cluster.admin(), &five.case, &revoked).await.revoked
    })
    .await;
    assert_eq!(singletons_of(&five.old.gossip_up, &tombstone), 1);
    five.replicas[3].logs("ERROR", "superseded or revoked").await;

    let exact = five.write().await;
    for client in [five.node(), five.cluster.admin()] {
        client.validated(&five.case, exact).await;
        let shown = client.validations(&five.case).await;
        let signers =
            shown.validations.iter().filter(|validation| validation.ledger_position == Some(exact.into())).count();
        assert_eq!((shown.validators, shown.quorum, signers), (5, 4, 4));
    }

    five.replicas[2].stop().await;
    for _ in 0..2 {
        let beyond = five.write().await;
        let signers = async || {
            five.node()
                .validations(&five.case)
                .await
                .validations
                .iter()
                .filter(|validation| validation.ledger_position == Some(beyond.into()))
                .count()
        };
        eventually("the three that are left have signed", async || signers().await == 3).await;
    }
    assert_eq!(five.node().case(&five.case).await.validated_position, Some(exact.into()));

    // Removing the revoked participant lowers the count to four, all of which must then sign.
    five.replicas[2].start().await;
    let removal = position(
        &five.cluster.manager.client(&five.orgs[0]).act(&five.case, on("Remove", &revoked.uri())).await.ledger_position,
    );
    five.node().validated(&five.case, removal).await;
    assert_eq!(five.node().validations(&five.case).await.validators, 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wiped_keyring_recovers_through_an_old_upstream_and_paired_forwarding_resumes() {
    let mut five = Five::start().await;
    let rotator = five.orgs[1].clone();
    rotator.run(&["rotate"]);
    five.replicas[1].logs("INFO", "rotated signing key").await;
    five.crosses_naked(&rotator, 2, five.write().await).await;
    five.dump();
    eventually("the new key is admitted", async || five.node().retained(&rotator.master()).await == Some(2)).await;

    five.reconnect(true).await;
    assert_eq!(five.node().retained(&rotator.master()).await, Some(1), "the ledger has only the first manifest");
    let mut downstream = Gossiper::connect(&five.replicas[0].client(&five.orgs[2])).await;
    five.dump();
    eventually("the keyring has recovered", async || five.node().retained(&rotator.master()).await == Some(2)).await;
    let tail = five.write().await;
    five.crosses_naked(&rotator, 2, tail).await;
    let paired =
        Kind::Validation(validation(&rotator.identity(), &five.node().case(&five.case).await.seed.unwrap(), tail));
    while !downstream.next().await.unwrap().contains(&paired) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_with_a_stale_manifest_is_corrected_in_one_round_trip_and_a_revoked_one_draws_the_tombstone() {
    let five = Five::start().await;
    let (rotator, first) = (&five.orgs[1], five.orgs[1].identity());
    rotator.run(&["rotate"]);
    five.crosses_naked(rotator, 2, five.cluster.admin().tail(&five.case).await).await;
    five.dump();
    eventually("the new key is admitted", async || five.node().retained(&rotator.master()).await == Some(2)).await;
    let mut peer = Gossiper::connect(&five.replicas[0].client(&five.orgs[2])).await;
    peer.send([manifests([&**first.manifest()])]);
    assert!(
        peer.until_corrected(five.orgs[3].identity().manifest())
            .await
            .contains(&manifests([&**rotator.identity().manifest()]))
    );

    // A node that starts with the old files learns of the newer manifest as it dials, and says so.
    let stale = Org { folder: five.cluster.root.path().join("stale"), ..rotator.clone() };
    write_identity(&stale.folder, &first).unwrap();
    let node = five.cluster.replica_via(&stale, &five.cluster.manager.url).started().await;
    node.logs("ERROR", "signs nothing").await;

    let file = rotator.revoke();
    succeed(&mut rotator.cli(&five.replicas[0], &["identity", "publish", &file]));
    let tombstone = manifests([&*Manifest::parse(&std::fs::read_to_string(file).unwrap()).unwrap()]);
    let mut peer = Gossiper::connect(&five.replicas[0].client(&five.orgs[2])).await;
    peer.send([manifests([&**rotator.identity().manifest()])]);
    let heard = peer.until_corrected(five.orgs[3].identity().manifest()).await;
    assert_eq!(
        heard.iter().filter(|kind| **kind == tombstone).count(),
        2,
        "once on connecting, and once as the answer"
    );
    node.logs("INFO", "a master key is revoked").await;
}
