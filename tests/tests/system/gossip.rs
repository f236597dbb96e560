//! The repair table and the repair ledger, over real connections.

use caseledger_client::system::{now, random};
use caseledger_proto::{self as pb, gossip_message::Kind};
use caseledger_shared::identity::{Identity, Manifest, Policy, Scope, SecretKey, UncheckedManifest};
use caseledger_tests::*;
use serde_json::json;
use tonic::Code;

use crate::cases::join;

type Actor = (Identity, SecretKey);

fn at_sequence((identity, master): &Actor, sequence: u32) -> Identity {
    let (key, policy) = (SecretKey::from_seed(random()), Policy { validates: true, allow_unsigned: true });
    Identity::new(Manifest::issue(identity.actor().clone(), master, sequence, &key, policy).unwrap(), key).unwrap()
}

fn singleton(identity: &Identity) -> Kind {
    manifests([&**identity.manifest()])
}

fn naked(validation: pb::Validation) -> Kind {
    Kind::Validation(pb::Validation { manifest_json: String::new(), ..validation })
}

/// A manager, a case of the vendor in which `subject` validates, and a gossip connection of the vendor's.
struct Bench {
    gossiper: Gossiper,
    /// At sequence 2. `old` is its identity at sequence 1.
    subject: Actor,
    old: Identity,
    /// Masters that are used up, one at a time, to see that the manager has dealt with all before.
    markers: Vec<Actor>,
    chain: Chain,
    client: Client,
    cluster: Cluster,
}

impl Bench {
    async fn start() -> Self {
        let (cluster, _, client) = Cluster::with_vendor().await;
        let mut markers = cluster.enrol_crowd(12).await;
        let first = markers.pop().unwrap();
        let (subject, case) = ((at_sequence(&first, 2), first.1), client.create("gossip").await);
        publish(&client, subject.0.manifest()).await;
        let invite =
            client.act(&case, json!({"type": "Invite", "object": subject.0.actor(), "roles": ["vendor"]})).await.id;
        let terms = caseledger_shared::identity::TokenTerms {
            audience: std::slice::from_ref(&cluster.manager.actor),
            lifetime: PATIENCE,
            scope: Scope::Unlimited,
        };
        cluster.manager.client_with(&subject.0.token(&terms, now().wall)).act(&case, on("Accept", &invite)).await;
        let chain = Chain::of(&client, &case).await;
        client.manager_signed(&case, chain.tail()).await;
        Self { gossiper: connect(&client).await, subject, old: first.0, markers, chain, client, cluster }
    }

    /// Sends the messages, and returns the manifests that they draw.
    async fn draws(&mut self, kinds: impl IntoIterator<Item = Kind>) -> Vec<Kind> {
        self.gossiper.send(kinds);
        let heard = self.gossiper.until_corrected(self.markers.pop().unwrap().0.manifest()).await;
        heard.into_iter().filter(|kind| matches!(kind, Kind::Manifests(_))).collect()
    }

    fn validation(&self, identity: &Identity) -> pb::Validation {
        validation(identity, &self.chain.seed, self.chain.tail())
    }

    /// The sequence under which the subject's validation is counted, if it is.
    async fn counted(&self) -> Option<u32> {
        let (validations, master) =
            (self.client.validations(&self.chain.case).await.validations, self.subject.1.public().to_string());
        validations.into_iter().find(|validation| validation.master_key == master).map(|validation| validation.sequence)
    }

    async fn retained(&self) -> Option<u32> {
        self.cluster.admin().retained(&self.subject.1.public()).await
    }
}

async fn connect(client: &Client) -> Gossiper {
    let mut gossiper = Gossiper::connect(client).await;
    gossiper.greeting.clear();
    gossiper
}

pub async fn publish(client: &Client, manifest: &Manifest) {
    client.trust().submit_manifest(pb::SubmitManifestRequest { manifest_json: manifest.to_json() }).await.unwrap();
}

async fn hears(gossiper: &mut Gossiper, kind: &Kind) {
    while !gossiper.next().await.unwrap().contains(kind) {}
}

#[tokio::test]
async fn a_connection_opens_with_the_nodes_own_manifest_and_the_latest_validations_and_no_dump() {
    let bench = Bench::start().await;
    let own = bench.cluster.operator.identity();
    let heard = Gossiper::connect(&bench.client).await.until_corrected(bench.markers[0].0.manifest()).await;
    assert_eq!(heard, [singleton(&own), Kind::Validation(bench.validation(&own))]);
}

#[tokio::test]
async fn a_naked_validation_is_counted_relayed_paired_and_answered_once_with_its_manifest() {
    let mut bench = Bench::start().await;
    let (mut other, validation) = (connect(&bench.client).await, bench.validation(&bench.subject.0));
    assert_eq!(
        bench.draws([naked(validation.clone()), naked(validation.clone())]).await,
        [singleton(&bench.subject.0)]
    );
    assert_eq!(bench.counted().await, Some(2));
    hears(&mut other, &Kind::Validation(validation.clone())).await;
    assert_eq!(bench.draws([naked(validation), singleton(&bench.old)]).await, [], "both lanes share one ledger");
}

#[tokio::test]
async fn a_naked_validation_that_is_forged_malformed_unknown_or_superseded_draws_nothing() {
    let mut bench = Bench::start().await;
    let (validation, stranger) =
        (bench.validation(&bench.subject.0), Org::new(bench.cluster.root.path(), "stranger", &[]).identity());
    let validations = [
        pb::Validation { ledger_position: Some(bench.chain.at(0).into()), ..validation.clone() },
        pb::Validation { signature: "not hex".into(), ..validation },
        bench.validation(&stranger),
        bench.validation(&bench.old),
        bench.validation(&at_sequence(&bench.subject, 2)),
        bench.validation(&at_sequence(&bench.subject, 3)),
    ];
    assert_eq!((bench.draws(validations.map(naked)).await, bench.counted().await), (vec![], None));
}

#[tokio::test]
async fn a_paired_validation_brings_its_manifest_and_never_draws_an_answer() {
    let mut bench = Bench::start().await;
    assert_eq!(
        (bench.draws([Kind::Validation(bench.validation(&bench.old))]).await, bench.counted().await),
        (vec![], None)
    );
    assert_eq!(
        (bench.draws([Kind::Validation(bench.validation(&bench.subject.0))]).await, bench.counted().await),
        (vec![], Some(2))
    );
    let (mut other, rotated) = (connect(&bench.client).await, at_sequence(&bench.subject, 3));
    let validation = Kind::Validation(bench.validation(&rotated));
    assert_eq!(
        (bench.draws([validation.clone()]).await, bench.counted().await, bench.retained().await),
        (vec![], Some(3), Some(3))
    );

    // Having been sent the manifest in a pair does not use up the repair.
    hears(&mut other, &validation).await;
    other.send([singleton(&bench.old)]);
    hears(&mut other, &singleton(&rotated)).await;
}

#[tokio::test]
async fn a_stale_singleton_is_corrected_once_per_sequence_and_connection_with_no_check_of_its_signatures() {
    let mut bench = Bench::start().await;
    let mut unsigned: UncheckedManifest = (**bench.old.manifest()).clone();
    unsigned.validates ^= true;
    assert_eq!(bench.draws(vec![manifests([&unsigned]); 10_000]).await, [singleton(&bench.subject.0)]);
    assert_eq!(bench.draws([singleton(&bench.old)]).await, []);

    let rotated = at_sequence(&bench.subject, 3);
    publish(&bench.client, rotated.manifest()).await;
    assert_eq!(
        bench.draws([singleton(&bench.old), singleton(&bench.subject.0)]).await,
        [singleton(&rotated)],
        "a higher sequence re-arms it"
    );
    bench.gossiper = connect(&bench.client).await;
    assert_eq!(bench.draws([singleton(&bench.old)]).await, [singleton(&rotated)], "a new connection starts empty");
}

#[tokio::test]
async fn a_singleton_at_the_retained_sequence_and_a_batch_draw_nothing() {
    let mut bench = Bench::start().await;
    let (rotated, stranger) = (at_sequence(&bench.markers[0], 5), Org::new(bench.cluster.root.path(), "stranger", &[]));
    let batch = manifests([&bench.old, &rotated, &stranger.identity()].map(|identity| &**identity.manifest()));
    let overlong = manifests(vec![&**at_sequence(&bench.subject, 9).manifest(); 101]);
    assert_eq!(bench.draws([singleton(&bench.subject.0), batch, overlong]).await, []);
    let admin = bench.cluster.admin();
    assert_eq!(
        (
            admin.retained(&rotated.manifest().master_key).await,
            admin.retained(&stranger.master()).await,
            bench.retained().await
        ),
        (Some(5), None, Some(2))
    );
}

#[tokio::test]
async fn a_newer_singleton_is_admitted_and_kept_and_a_revocation_is_relayed_and_becomes_the_answer() {
    let mut bench = Bench::start().await;
    let mut forged: UncheckedManifest = (**bench.old.manifest()).clone();
    forged.sequence = 7;
    assert_eq!(bench.draws([manifests([&forged]), singleton(&at_sequence(&bench.subject, 3))]).await, []);
    assert_eq!(bench.retained().await, Some(3));

    let outsider = bench.cluster.enrol("outsider").await;
    let (mut sharer, mut outsider) =
        (connect(&bench.client).await, connect(&bench.cluster.manager.client(&outsider)).await);
    let tombstone = manifests([&*Manifest::revocation(bench.old.actor().clone(), &bench.subject.1).unwrap()]);
    outsider.send([tombstone.clone()]);
    hears(&mut sharer, &tombstone).await;
    assert_eq!(
        outsider.until_corrected(bench.markers[0].0.manifest()).await,
        [],
        "it shares no case with the revoked actor"
    );
    outsider.send([singleton(&bench.subject.0)]);
    assert_eq!(outsider.next().await.unwrap(), std::slice::from_ref(&tombstone));

    bench.cluster.manager.kill();
    bench.cluster.manager.start().await;
    assert_eq!(bench.retained().await, Some(u32::MAX));
    assert!(
        Gossiper::connect(&bench.client)
            .await
            .until_corrected(bench.markers[0].0.manifest())
            .await
            .contains(&tombstone)
    );
}

#[tokio::test]
async fn a_master_that_is_retained_but_no_longer_listed_is_answered_and_not_updated() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let pinned = Org::new(cluster.root.path(), "pinned", &[]);
    let first = pinned.identity();
    pinned.run(&["rotate"]);
    let second = pinned.identity();
    let mut replica =
        cluster.replica_via(&vendor, &cluster.manager.url).with(["--pin", &pinned.manifest_path()]).started().await;
    replica.stop().await;
    replica.argv.truncate(replica.argv.len() - 2);
    replica.start().await;
    pinned.run(&["rotate"]);
    let mut gossiper = connect(&replica.client(&vendor)).await;
    gossiper.send([singleton(&pinned.identity()), singleton(&first)]);
    assert_eq!(gossiper.next().await.unwrap(), [singleton(&second)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_257th_master_clears_the_ledger_and_neither_cycling_nor_reconnecting_draws_without_bound() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let (mut crowd, other) = (cluster.enrol_crowd(258).await, cluster.manager.client(&cluster.enrol("other").await));
    let marker = crowd.pop().unwrap();
    let stale = |(identity, _): &Actor| {
        let mut manifest = (**identity.manifest()).clone();
        manifest.sequence = 0;
        manifests([&manifest])
    };
    let mut gossiper = connect(&client).await;
    gossiper.send(crowd[..256].iter().chain(&crowd[..2]).chain(&crowd[256..]).chain(&crowd[..1]).map(stale));
    let expected: Vec<_> = crowd.iter().chain(&crowd[..1]).map(|(identity, _)| singleton(identity)).collect();
    assert_eq!(gossiper.until_corrected(marker.0.manifest()).await, expected);

    // Once the rate limit is spent no correction can mark the end, so a requested validation does.
    let (began, case, mut drawn) = (std::time::Instant::now(), other.create("marker").await, 0);
    other.manager_signed(&case, other.tail(&case).await).await;
    for _ in 0..4 {
        let mut gossiper = connect(&other).await;
        gossiper.send(crowd.iter().cycle().take(4 * 257).map(stale).chain([Kind::WantCaseId(case.clone())]));
        let mut heard = Vec::new();
        while !heard.iter().any(|kind| matches!(kind, Kind::Validation(_))) {
            heard.extend(gossiper.next().await.unwrap());
        }
        drawn += heard.len() as u64 - 1;
    }
    assert!((512..=513 + began.elapsed().as_secs()).contains(&drawn), "{drawn} answers to 4,112 triggers");
}

#[tokio::test]
async fn a_replica_gossips_only_with_actors_that_share_a_case_and_tells_strangers_nothing() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (guest, outsider, replica) =
        (cluster.enrol("guest").await, cluster.enrol("outsider").await, cluster.replica(&vendor).await);
    let (shared, private) = (owner.create("shared").await, owner.create("private").await);
    join(&owner, &shared, &guest, &cluster.manager.client(&guest)).await;
    for case in [&shared, &private] {
        replica.client(&vendor).manager_signed(case, owner.tail(case).await).await;
    }
    let mut gossiper = Gossiper::connect(&replica.client(&guest)).await;
    gossiper.send([Kind::WantCaseId(private.clone())]);
    let heard = format!("{:?}", gossiper.until_corrected(guest.identity().manifest()).await);
    assert!(heard.contains(&shared) && !heard.contains(&private));

    let impostor = Org::new(cluster.root.path(), "guest~2", &[]);
    let refusal = async |org| replica.client(org).trust().gossip(tokio_stream::empty()).await.unwrap_err();
    assert_eq!(refusal(&outsider).await.message(), refusal(&impostor).await.message());

    let (stale, client) =
        (pb::SubmitManifestRequest { manifest_json: guest.identity().manifest().to_json() }, replica.client_with(""));
    guest.run(&["rotate"]);
    publish(&client, guest.identity().manifest()).await;
    assert_eq!(client.trust().submit_manifest(stale.clone()).await.unwrap().into_inner().newer_manifest_json, "");
    let limited = until("the rate limit bites", async || {
        futures_util::future::try_join_all((0..100).map(async |_| client.trust().submit_manifest(stale.clone()).await))
            .await
            .err()
    })
    .await;
    assert_refused::<()>(Err(limited), Code::ResourceExhausted, "RATE_LIMITED", "wait");
}
