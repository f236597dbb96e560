//! A dishonest manager, played by a test that holds its key.

use std::fs;

use caseledger_proto::{self as pb, gossip_message::Kind, manager_message::Kind as Down};
use caseledger_tests::*;
use serde_json::json;
use tonic::Code;

use crate::{cases::join, keys::signed};

fn gossip(relay: &Relay, validation: pb::Validation) {
    relay.gossip_down.inject(pb::GossipBatch {
        taken: 0,
        messages: vec![pb::GossipMessage { kind: Some(Kind::Validation(validation)) }],
    });
}

/// A replica that has been told only of the chain's first `shared` entries, then of `length` others, all signed.
async fn deceived(
    cluster: &Cluster,
    org: &Org,
    chain: &Chain,
    shared: usize,
    length: usize,
    flags: &[String],
) -> (Relay, Node, Vec<pb::CaseLedgerEntry>) {
    let relay = Relay::start(&cluster.manager.url);
    relay.let_through(|_| false);
    relay.gossip_up.filter(|batch| batch.messages.clear());
    let replica = cluster.replica_via(org, &relay.url).with(flags).started().await;
    eventually("it has a link", async || relay.gossip_down.is_open() && relay.sync_down.is_open()).await;
    let mut entries = chain.entries[..shared].to_vec();
    (0..length).for_each(|_| entries.push(forged_note(entries.last().unwrap(), &cluster.operator.uri())));
    let tail = Chain::position_of(entries.last().unwrap());
    relay.announce([Down::Seed(chain.seed.clone())].into_iter().chain(entries.iter().cloned().map(Down::Announce)));
    replica.client(org).reaches(&chain.case, tail).await;
    gossip(&relay, validation(&cluster.operator.identity(), &chain.seed, tail));
    (relay, replica, entries)
}

/// Exports the case, and returns what `verify` says in refusing it.
fn verdict(org: &Org, replica: &Node, case: &str, flags: &[&str]) -> String {
    let file = replica.data.with_extension("jsonl");
    fs::write(&file, succeed(&mut org.cli(replica, &["export", case]))).unwrap();
    fail(command(program("caseledger")).arg("verify").arg(file).args(flags)).1
}

#[tokio::test(flavor = "multi_thread")]
async fn a_manager_that_signs_two_histories_is_caught_and_no_signed_entry_is_given_up() {
    // The history that the replica was given is shorter than the other, as long, or longer.
    for length in [1, 3, 5] {
        let (cluster, vendor, direct) = Cluster::with_vendor().await;
        let chain = Chain::with_notes(&direct, 4).await;
        let (relay, mut replica, given) = deceived(&cluster, &vendor, &chain, 2, length, &[]).await;
        let (case, client, tail) = (&chain.case, replica.client(&vendor), Chain::position_of(given.last().unwrap()));
        client.validated(case, tail).await;
        direct.manager_signed(case, chain.tail()).await;

        // The manager now goes back to its other history. Unsigned, its re-seed stops nothing and moves nothing.
        relay.let_through(|_| true);
        let reseed = pb::Reseed {
            seed: Some(chain.seed.clone()),
            ledger_position: Some(chain.tail().into()),
            provoked_by: Some(tail.into()),
        };
        relay.announce([Down::Reseed(reseed)].into_iter().chain(chain.entries.iter().cloned().map(Down::Announce)));
        replica.logs("ERROR", "no longer holds entries that it has signed").await;
        assert_eq!(client.case_status(case).await.state(), pb::CaseCondition::Split);
        gossip(&relay, validation(&cluster.operator.identity(), &chain.seed, chain.tail()));
        assert!(client.shows(case, pb::CaseCondition::Forked).await.detail.contains(&chain.tail().hash.to_string()));
        assert_eq!(replica.logged("ERROR", "FORKED"), 1);

        replica.kill();
        replica.start().await;
        let client = replica.client(&vendor);
        client.linked().await;
        assert_eq!(
            (client.case_status(case).await.state(), client.entries(case).await),
            (pb::CaseCondition::Forked, given.clone())
        );
        assert_refused(client.submit(case, &note("no")).await, Code::FailedPrecondition, "FORKED", "two histories");
        assert!(verdict(&vendor, &replica, case, &[]).contains("FORK confirmed"));
        let shown = vendor.cli(&replica, &["case", "show", case]).output().unwrap();
        assert!(String::from_utf8_lossy(&shown.stderr).contains("is in doubt. FORKED"));
        assert!(succeed(&mut vendor.cli(&replica, &["case", "list"])).contains("FORKED"));
        let page = replica.page(&replica.sign_in(&Node::sign_in_link(&client).await.unwrap()).await, case).await;
        assert!(page.body().contains("is in doubt. FORKED: the manager has signed both"), "{page:?}");
        let (mut unread, (_, closed)) = (command(program("caseledger")), std::io::pipe().unwrap());
        assert_eq!(fail(unread.arg("verify").arg(replica.data.with_extension("jsonl")).stdout(closed)).0, 1);

        // Evidence with an entry taken out proves nothing, unless the export's own chain shows the same.
        if length != 3 {
            let file = replica.data.with_extension("jsonl");
            let text = fs::read_to_string(&file).unwrap();
            fs::write(&file, text.trim_end().rsplit_once('\n').unwrap().0).unwrap();
            let (_, said) = fail(command(program("caseledger")).arg("verify").arg(file));
            assert!(said.contains(if length < 3 { "does not show a fork" } else { "FORK confirmed" }), "{said}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn peers_catch_a_manager_that_keeps_them_apart_and_the_operator_decides() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("two worlds").await);
    join(&owner, &case, &guest, &cluster.manager.client(&guest)).await;
    let (honest, tail) = (cluster.replica(&vendor).await, owner.fill(&case, 2, "the first history").await);
    honest.client(&vendor).manager_signed(&case, tail).await;
    let (chain, peer) = (Chain::of(&owner, &case).await, ["--peer".into(), format!("{}={}", vendor.uri(), honest.url)]);
    let (relay, replica, given) = deceived(&cluster, &guest, &chain, 5, 2, &[]).await;
    let (mut replica, client) = (replica.with(&peer), |replica: &Node| replica.client(&guest));
    eventually("it has signed the second history", async || {
        client(&replica).validations(&case).await.validations.len() == 2
    })
    .await;
    replica.stop().await;
    replica.start().await;
    for (node, org) in [(&honest, &vendor), (&replica, &guest)] {
        node.client(org).shows(&case, pb::CaseCondition::Forked).await;
        assert!(verdict(org, node, &case, &[]).contains("FORK confirmed"));
    }

    relay.let_through(|_| true);
    relay.gossip_down.filter(|_| {});
    for (node, org) in [(&honest, &vendor), (&replica, &guest)] {
        assert!(fail(&mut org.cli(node, &["node", "follow-manager", &case])).1.contains("--yes"));
        succeed(&mut org.cli(node, &["node", "follow-manager", &case, "--yes"]));
    }
    let later = owner.fill(&case, 1, "goes on").await;
    for (node, org) in [(&honest, &vendor), (&replica, &guest)] {
        node.client(org).manager_signed(&case, later).await;
        assert!(node.client(org).validations(&case).await.has_fork_evidence);
    }
    let status = client(&replica).shows(&case, pb::CaseCondition::Following).await;
    assert_eq!(
        status.set_aside,
        [pb::SetAside { first_index: Some(5), last: Some(Chain::position_of(&given[6]).into()) }]
    );
    let has_signed = async |org: &Org| {
        let validations = client(&replica).validations(&case).await.validations;
        validations.iter().any(|validation| {
            validation.master_key == org.master().to_string() && validation.ledger_position == Some(later.into())
        })
    };
    eventually("the replica that kept its chain signs on", async || has_signed(&vendor).await).await;
    assert!(!has_signed(&guest).await, "a replica never signs a second chain");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_master_that_the_manager_has_substituted_is_disputed_and_exposed() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    // The manager enrols a key of its own under the victim's URI, and acts with it.
    let (victim, double) = (
        Org::new(cluster.root.path(), "victim", &["--validator"]),
        cluster.enrol_with("victim~2", &["--validator"]).await,
    );
    let case = owner.create("substituted").await;
    let invite = owner.act(&case, crate::cases::invite(&double)).await.id;
    let acceptance = json!({"type": "Accept", "object": invite, "id": "urn:forged", "actor": victim.uri(), "context": case, "published": "2027-01-01T00:00:00Z"});
    cluster.manager.client(&double).submit(&case, &signed(&acceptance, &double.identity())).await.unwrap();
    let chain = Chain::of(&owner, &case).await;

    // An act that waits in a replica while its case comes into dispute is never signed.
    let relay = Relay::start(&cluster.manager.url);
    relay.let_through(|_| false);
    let waiting = cluster.replica_via(&vendor, &relay.url).with(["--pin", &victim.manifest_path()]).started().await;
    let (client, early) = (waiting.client(&vendor), note("too early"));
    client.linked().await;
    let (answer, ()) = tokio::join!(client.submit(&case, &early), async {
        eventually("the act waits for its Read", async || !relay.said().is_empty()).await;
        relay.announce(
            [Down::Seed(chain.seed.clone())].into_iter().chain(chain.entries.iter().cloned().map(Down::Announce)),
        );
    });
    assert_refused(answer, Code::Unavailable, "MANAGER_AWAY", "victim.example");

    let pinning =
        cluster.replica_via(&vendor, &cluster.manager.url).with(["--pin", &victim.manifest_path()]).started().await;
    let own = cluster.replica_via(&victim, &cluster.manager.url).started().await;
    own.client(&victim).deliver_seed(&chain.seed).await;
    for entry in &chain.entries {
        own.client(&victim).deliver(entry).await;
    }
    for (node, org) in [(&pinning, &vendor), (&own, &victim)] {
        let client = node.client(org);
        assert!(client.shows(&case, pb::CaseCondition::Disputed).await.detail.contains(&double.master().to_string()));
        assert_refused(client.submit(&case, &note("no")).await, Code::FailedPrecondition, "DISPUTED", "victim.example");
        eventually("its status lists it", async || {
            succeed(&mut org.cli(node, &["node", "status"])).contains("DISPUTED")
        })
        .await;
    }
    let (client, undisputed) = (pinning.client(&vendor), owner.create("undisputed").await);
    client.manager_signed(&case, chain.tail()).await;
    client.validated(&undisputed, owner.fill(&undisputed, 1, "later").await).await;
    assert_eq!(client.validations(&case).await.validations.len(), 1, "only the manager has signed");

    assert!(
        verdict(&vendor, &pinning, &case, &["--pin", &victim.manifest_path()]).contains("put another in its place")
    );
    let unpinned = succeed(command(program("caseledger")).arg("verify").arg(pinning.data.with_extension("jsonl")));
    assert!(
        unpinned
            .lines()
            .any(|line| line.contains(&double.master().to_string()) && line.contains("the manager vouches")),
        "{unpinned}"
    );
}
