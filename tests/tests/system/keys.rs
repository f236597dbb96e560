//! Quorum, rotation, revocation and signed acts.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use caseledger_proto::{self as pb, manager_message::Kind as Down};
use caseledger_shared::{
    identity::{Identity, proof},
    json::Canonical,
};
use caseledger_tests::*;
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    cases::{join, participant},
    gossip::publish,
};

pub fn signed(activity: &Value, identity: &Identity) -> Value {
    serde_json::from_str(
        proof::sign(&Canonical::of(activity).unwrap().json().object().unwrap(), identity.key(), None).as_str(),
    )
    .unwrap()
}

/// A note that leaves nothing for a node to fill in.
pub fn complete_note(case: &str, org: &Org, id: &str, stamp: impl Into<pb::LedgerPosition>) -> Value {
    let stamp = position(&Some(stamp.into()));
    json!({"type": "Add", "object": {"type": "Note"}, "id": id, "actor": org.uri(), "context": case, "published": "2027-01-01T00:00:00Z", "ledgerPosition": stamp})
}

#[tokio::test]
async fn the_manager_alone_signs_and_never_validates_and_many_replicas_are_one_validation() {
    let cluster = Cluster::start().await;
    let (owner, silent, absent) = (
        cluster.enrol("owner").await,
        cluster.enrol_with("silent", &["--allow-unsigned"]).await,
        cluster.enrol("absent").await,
    );
    let _nodes = [
        cluster.replica(&owner).await,
        cluster.replica(&owner).await,
        cluster.replica(&owner).await,
        cluster.replica(&silent).await,
    ];
    let client = cluster.manager.client(&silent);
    let alone = client.create("no validator").await;
    client.manager_signed(&alone, client.tail(&alone).await).await;

    let client = cluster.manager.client(&owner);
    let case = client.create("one is absent").await;
    join(&client, &case, &silent, &cluster.manager.client(&silent)).await;
    join(&client, &case, &absent, &cluster.manager.client(&absent)).await;
    // The owner's validation for the tail counts up to the entry before the absent validator joined.
    let chain = Chain::of(&client, &case).await;
    client.validated(&case, chain.at(6)).await;
    let shown = client.validations(&case).await;
    assert_eq!((shown.validators, shown.quorum, shown.validations.len()), (3, 3, 2));
    assert_eq!(cluster.admin().case(&alone).await.validated_position, None);
    let _late = cluster.replica(&absent).await;
    client.validated(&case, chain.tail()).await;
}

#[tokio::test]
async fn validations_pass_between_peers_without_the_manager() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("peers").await);
    join(&owner, &case, &guest, &cluster.manager.client(&guest)).await;
    let (listener, relay) = (cluster.replica(&guest).await, Relay::start(&cluster.manager.url));
    relay.gossip_up.filter(|batch| batch.messages.clear());
    relay.gossip_down.filter(|batch| batch.messages.clear());
    let dialler = cluster
        .replica_via(&vendor, &relay.url)
        .with(["--peer", &format!("{}={}", guest.uri(), listener.url)])
        .started()
        .await;
    let tail = owner.fill(&case, 3, "witnessed").await;
    for client in [dialler.client(&vendor), listener.client(&guest), owner] {
        client.validated(&case, tail).await;
    }
}

#[tokio::test]
async fn after_a_rotation_or_a_revocation_the_old_keys_tokens_fail_and_its_streams_end() {
    for is_revocation in [false, true] {
        let (cluster, vendor, direct) = Cluster::with_vendor().await;
        let replica = cluster.replica(&vendor).await;
        let (client, case) = (replica.client(&vendor), replica.client(&vendor).create("keys").await);
        let followers = [direct.follow(&case).await, client.follow(&case).await];
        match is_revocation {
            true => drop(succeed(&mut vendor.cli(&cluster.manager, &["identity", "publish", &vendor.revoke()]))),
            false => drop(vendor.run(&["rotate"])),
        }
        for (mut follower, client) in followers.into_iter().zip([direct, client]) {
            let end = soon("the stream's end", async {
                while follower.message().await?.is_some() {}
                Ok(())
            });
            assert_refused(
                end.await,
                Code::Unauthenticated,
                "KEY_SUPERSEDED",
                if is_revocation { "revoked" } else { "superseded" },
            );
            assert_eq!(client.try_case(&case).await.unwrap_err().code(), Code::Unauthenticated);
        }
        assert_eq!(cluster.manager.client(&vendor).try_case(&case).await.is_ok(), !is_revocation);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rotating_under_write_load_loses_no_act_and_repeats_none() {
    let cluster = Cluster::start().await;
    let vendor = cluster.enrol_with("vendor", &["--validator"]).await;
    let replicas = [cluster.replica(&vendor).await, cluster.replica(&vendor).await];
    let (case, count) = (replicas[0].client(&vendor).create("rotating").await, Arc::new(AtomicUsize::new(0)));
    let is_done = std::sync::atomic::AtomicBool::new(false);
    let write = async |name: usize| {
        let (node, mut written) = (&replicas[name % 2], 0);
        let mut client = node.client(&vendor);
        while !is_done.load(Ordering::Relaxed) {
            let mut act = note("across rotations");
            act["id"] = format!("urn:writer:{name}:{written}").into();
            // Only the writer's own token may fail. Its acts in flight are signed again for it.
            while let Err(status) = client.submit(&case, &act).await {
                assert_eq!(status.code(), Code::Unauthenticated, "{}", status.message());
                client = node.client(&vendor);
            }
            written += 1;
            count.fetch_add(1, Ordering::Relaxed);
        }
    };
    let rotate = async {
        for (round, org) in [&vendor, &cluster.operator, &vendor, &vendor].into_iter().enumerate() {
            org.run(&["rotate"]);
            let sequence = org.identity().manifest().sequence;
            eventually("the rotation has spread", async || {
                replicas[round % 2].client(&vendor).retained(&org.master()).await == Some(sequence)
            })
            .await;
            let moment = count.load(Ordering::Relaxed) + 40;
            eventually("the load goes on", async || count.load(Ordering::Relaxed) >= moment).await;
        }
        is_done.store(true, Ordering::Relaxed);
    };
    tokio::join!(futures_util::future::join_all((0..8).map(write)), rotate);
    let chain = Chain::of(&cluster.admin(), &case).await;
    let entries_of = |semantic_type| chain.semantic_types().into_iter().filter(|found| *found == semantic_type).count();
    assert_eq!(
        (entries_of("add_note_to_case"), entries_of("update_case_participant")),
        (count.load(Ordering::Relaxed), 3)
    );
    for replica in &replicas {
        replica.client(&vendor).validated(&case, chain.tail()).await;
        assert_eq!(replica.log().matches("listening").count(), 1);
    }
}

#[tokio::test]
async fn a_quiet_case_is_signed_again_after_a_rotation() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (_replica, case) = (cluster.replica(&vendor).await, client.create("quiet").await);
    client.validated(&case, client.tail(&case).await).await;
    _ = (vendor.run(&["rotate"]), cluster.operator.run(&["rotate"]));
    let sequences = async || {
        let request = pb::GetValidationsRequest { case_id: case.clone() };
        Some(
            cluster
                .admin()
                .trust()
                .get_validations(request)
                .await
                .ok()?
                .into_inner()
                .validations
                .iter()
                .map(|validation| validation.sequence)
                .collect::<Vec<_>>(),
        )
    };
    eventually("both have signed with their new keys", async || sequences().await == Some(vec![2, 2])).await;
}

#[tokio::test]
async fn after_a_revocation_a_new_master_needs_a_new_invite_unless_it_is_the_owners() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("new masters").await);
    join(&owner, &case, &guest, &cluster.manager.client(&guest)).await;
    for org in [&guest, &vendor] {
        succeed(&mut org.cli(&cluster.manager, &["identity", "publish", &org.revoke()]));
    }
    let (new_guest, new_vendor) = (cluster.enrol("guest~2").await, cluster.enrol("vendor~2").await);
    let (owner, client) = (cluster.manager.client(&new_vendor), cluster.manager.client(&new_guest));
    let [guest_seat, owner_seat] =
        [participant(&owner, &case, &guest).await, participant(&owner, &case, &vendor).await];
    assert_eq!((guest_seat.active, guest_seat.master_key), (false, new_guest.master().to_string()));
    assert_eq!((owner_seat.active, owner_seat.vouched_for_by_operator), (true, true));
    assert_refused(client.try_act(&case, note("not yet")).await, Code::PermissionDenied, "NOT_ACTIVE", "");
    join(&owner, &case, &new_guest, &client).await;
    let nodes = [cluster.replica(&new_guest).await, cluster.replica(&new_vendor).await];
    nodes[0].client(&new_guest).validated(&case, owner.tail(&case).await).await;
    nodes[0].client(&new_guest).submit(&case, &note("back")).await.unwrap();
}

#[tokio::test]
async fn an_act_in_a_validators_name_needs_its_proof_at_the_manager_and_at_every_replica() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol_with("guest", &["--validator"]).await, owner.create("proofs").await);
    let guests_replica = cluster.replica(&guest).await;
    let invite = owner.act(&case, crate::cases::invite(&guest)).await.id;
    guests_replica.client(&guest).submit(&case, &on("Accept", &invite)).await.unwrap();
    let (chain, direct) = (Chain::of(&owner, &case).await, cluster.manager.client(&guest));
    let act = complete_note(&case, &guest, "urn:test:act", chain.tail());
    let mut altered = signed(&act, &guest.identity());
    altered["ledgerPosition"] = json!(chain.at(0));
    let forgeries = [
        (act.clone(), "need a proof"),
        (signed(&act, &cluster.operator.identity()), "not the current key"),
        (altered, "does not verify"),
    ];

    for org in [&vendor, &guest] {
        let relay = Relay::start(&cluster.manager.url);
        let replica = cluster.replica_via(org, &relay.url).started().await;
        let client = replica.client(org);
        client.reaches(&case, chain.tail()).await;
        for (forgery, says) in &forgeries {
            assert_refused(direct.submit(&case, forgery).await, Code::InvalidArgument, "BAD_PROOF", says);
            relay.announce([Down::Announce(forge(
                chain.entries.last().unwrap(),
                &guest.uri(),
                "add_note_to_case",
                forgery.clone(),
            ))]);
            eventually("the replica refuses it", async || {
                client.shows(&case, pb::CaseCondition::Stuck).await.detail.contains(says)
            })
            .await;
        }
        assert_eq!(client.tail(&case).await, chain.tail());
    }

    // A retry is recognised although its key has since been superseded. A new act under that key is not.
    let first = guest.identity();
    direct.submit(&case, &signed(&act, &first)).await.unwrap();
    guest.run(&["rotate"]);
    publish(&direct, guest.identity().manifest()).await;
    let direct = cluster.manager.client(&guest);
    assert!(direct.submit(&case, &signed(&act, &first)).await.unwrap().duplicate);
    let next = complete_note(&case, &guest, "urn:test:next", chain.tail());
    assert_refused(
        direct.submit(&case, &signed(&next, &first)).await,
        Code::InvalidArgument,
        "BAD_PROOF",
        "sign it again",
    );
    direct.submit(&case, &signed(&next, &guest.identity())).await.unwrap();
}

#[tokio::test]
async fn a_node_says_so_when_it_cannot_use_its_identity_files() {
    let cluster = Cluster::start().await;
    std::fs::write(cluster.operator.folder.join("signing.key"), "spoiled").unwrap();
    cluster.manager.logs("ERROR", "a rotation would not be taken up").await;
}

#[tokio::test]
async fn a_replica_brings_its_own_revocation_to_the_manager_with_no_case_in_common() {
    for is_linked in [true, false] {
        let (mut cluster, vendor, _) = Cluster::with_vendor().await;
        let replica = cluster.replica(&vendor).await;
        if !is_linked {
            cluster.manager.stop().await;
        }
        let said = succeed(&mut vendor.cli(&replica, &["identity", "publish", &vendor.revoke()]));
        assert!(said.contains("Publish it to the manager too"), "{said}");
        if !is_linked {
            cluster.manager.start().await;
        }
        eventually("the manager has it", async || cluster.admin().retained(&vendor.master()).await == Some(u32::MAX))
            .await;
    }
}

#[tokio::test]
async fn a_manifest_that_does_not_come_into_force_at_the_manager_is_an_error() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let run = |words: [&str; 2], org: &Org| {
        let mut cli = cluster.operator.cli(&cluster.manager, &words);
        cli.arg(org.manifest_path());
        cli
    };
    // A second rotation from the same old manifest has the same sequence, and another key.
    let old = std::fs::read(vendor.manifest_path()).unwrap();
    vendor.run(&["rotate"]);
    assert!(succeed(&mut run(["identity", "publish"], &vendor)).contains("in force"));
    std::fs::write(vendor.manifest_path(), old).unwrap();
    vendor.run(&["rotate"]);
    assert!(fail(&mut run(["identity", "publish"], &vendor)).1.contains("another manifest with the sequence 2"));
    assert!(fail(&mut run(["actor", "add"], &vendor)).1.contains("another manifest with the sequence 2"));
    vendor.run(&["rotate"]);
    succeed(&mut run(["identity", "publish"], &vendor));
    let stranger = Org::new(cluster.root.path(), "stranger", &[]);
    assert!(fail(&mut run(["identity", "publish"], &stranger)).1.contains("not enrolled"));
}
