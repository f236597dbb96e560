//! What the manager does with a stated position: in a stamp, a Read or a Reject; at the tail, behind it or split.

use caseledger_proto::{self as pb, manager_message::Kind as Down};
use caseledger_shared::chain::Position;
use caseledger_tests::*;
use serde_json::{Value, json};
use tonic::Code;

fn stamped(at: Position) -> Value {
    let mut act = note("stamped");
    act["ledgerPosition"] = json!(at);
    act
}

/// Another hash at a held index, and a position past the tail.
fn splits(chain: &Chain) -> [Position; 2] {
    [2, 99].map(|index| Position { index, hash: chain.at(0).hash })
}

async fn acknowledged(client: &Client, case: &str, node: &str) -> Option<i32> {
    client
        .peers(case)
        .await
        .into_iter()
        .find(|peer| peer.node == node)
        .map(|peer| position(&peer.acknowledged_position).index)
}

/// A peer that is sent nothing unasked, since the manager still awaits its opening Reads.
async fn quiet_peer(client: &Client) -> Peer {
    Peer::connect(client, u32::MAX).await
}

#[tokio::test]
async fn a_position_at_the_tail_is_recorded_and_draws_nothing() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 3).await;
    let (case, tail) = (&chain.case, chain.tail());
    let [mut reader, mut rejecter, mut actor] =
        [quiet_peer(&client).await, quiet_peer(&client).await, quiet_peer(&client).await];
    reader.read(case, Some(tail));
    assert_eq!(reader.heard().await, ["AtTail"]);
    rejecter.reject(case, Some(tail));
    assert_eq!(rejecter.heard().await, [""; 0]);
    assert_eq!(client.read(case, Some(tail)).await.unwrap(), (pb::Standing::AtTail, tail, vec![]));
    actor.forward(case, &stamped(tail), true);
    assert_eq!(actor.heard().await, ["receipt AtTail", "entry 4"]);
    for node in [&reader.node, &rejecter.node, &actor.node, ""] {
        assert_eq!(acknowledged(&client, case, node).await, Some(3));
    }
    assert_eq!(cluster.manager.log().lines().count(), 1);
}

#[tokio::test]
async fn a_position_behind_the_tail_is_recorded_and_the_rest_replayed() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 3).await;
    let (case, behind) = (&chain.case, chain.at(1));
    let [mut reader, mut rejecter, mut actor] =
        [quiet_peer(&client).await, quiet_peer(&client).await, quiet_peer(&client).await];
    reader.read(case, Some(behind));
    assert_eq!(reader.heard().await, ["Lag", "entry 2", "entry 3"]);
    rejecter.reject(case, Some(behind));
    assert_eq!(rejecter.heard().await, ["entry 2", "entry 3"]);
    assert_eq!(client.read(case, None).await.unwrap(), (pb::Standing::Lag, chain.tail(), vec![0, 1, 2, 3]));
    assert_eq!(client.read(case, Some(behind)).await.unwrap(), (pb::Standing::Lag, chain.tail(), vec![2, 3]));
    actor.forward(case, &stamped(behind), true);
    assert_eq!(actor.heard().await, ["receipt Lag", "entry 2", "entry 3", "entry 4"]);
    for node in [&reader.node, &rejecter.node, &actor.node, ""] {
        assert_eq!(acknowledged(&client, case, node).await, Some(1));
    }
    assert_eq!(client.peers(case).await.iter().map(|peer| peer.lag()).collect::<Vec<_>>(), [3; 4]);
    assert_eq!(Chain::of(&client, case).await.activity(4)["ledgerPosition"], json!(behind));
    assert_eq!(cluster.manager.log().lines().count(), 1);
}

#[tokio::test]
async fn a_callers_lagging_stamp_is_answered_in_its_receipt_and_never_moves_its_node() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&direct, 150).await;
    let replica = cluster.replica(&vendor).await;
    for client in [&direct, &replica.client(&vendor)] {
        let receipt = client.submit(&chain.case, &stamped(chain.at(1))).await.unwrap();
        assert_eq!((receipt.standing(), &receipt.missed[..]), (pb::Standing::Lag, &chain.entries[2..102]));
        assert_eq!(
            client.submit(&chain.case, &stamped(splits(&chain)[0])).await.unwrap().standing(),
            pb::Standing::Split
        );
    }
    let large = direct.fill(&chain.case, 1, "").await;
    direct.fill(&chain.case, 3, &"x".repeat(400_000)).await;
    assert_eq!(direct.submit(&chain.case, &stamped(large)).await.unwrap().missed.len(), 2);
    assert_eq!(cluster.counters().await.reseeds, 0);
}

#[tokio::test]
async fn a_split_stamp_is_logged_as_an_error_and_reseeds_and_the_act_is_judged_as_usual() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    for (count, place) in (1..).zip(0..2) {
        let chain = Chain::with_notes(&client, 3).await;
        let (mut peer, split) = (quiet_peer(&client).await, splits(&chain)[place]);
        peer.forward(&chain.case, &stamped(split), true);
        assert_eq!(
            peer.heard().await,
            ["reseed", "receipt Split", "entry 0", "entry 1", "entry 2", "entry 3", "entry 4"]
        );
        assert_eq!(cluster.manager.logged("ERROR", "which the ledger does not hold"), count);
        assert_eq!(acknowledged(&client, &chain.case, &peer.node).await, None);
    }
}

#[tokio::test]
async fn a_split_read_is_logged_as_a_warning_and_only_answered() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 3).await;
    for split in splits(&chain) {
        let mut peer = Peer::connect(&client, 1).await;
        peer.read(&chain.case, Some(split));
        assert_eq!(peer.heard().await, ["Split"]);
        assert_eq!(acknowledged(&client, &chain.case, &peer.node).await, None);
        assert_eq!(client.read(&chain.case, Some(split)).await.unwrap(), (pb::Standing::Split, chain.tail(), vec![]));
    }
    assert_eq!(
        (cluster.manager.logged("WARN", "which the ledger does not hold"), cluster.manager.logged("ERROR", "")),
        (4, 0)
    );
}

#[tokio::test]
async fn a_split_reject_reseeds_once_in_a_while_even_across_links() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 3).await;
    for split in splits(&chain) {
        let mut peer = quiet_peer(&client).await;
        (0..50).for_each(|_| peer.reject(&chain.case, Some(split)));
        let reseed = pb::Reseed {
            seed: Some(chain.seed.clone()),
            ledger_position: Some(chain.tail().into()),
            provoked_by: Some(split.into()),
        };
        let expected: Vec<_> =
            [Down::Reseed(reseed)].into_iter().chain(chain.entries.iter().cloned().map(Down::Announce)).collect();
        assert_eq!(peer.drain().await, expected);
        let mut again = Peer::connect_as(&client, &peer.node, u32::MAX).await;
        again.reject(&chain.case, Some(split));
        assert_eq!(again.heard().await, [""; 0]);
    }
    assert_eq!(cluster.counters().await.reseeds, 2);
}

#[tokio::test]
async fn a_strangers_statements_draw_nothing() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 3).await;
    let mut stranger = Peer::connect(&cluster.manager.client(&cluster.enrol("stranger").await), 0).await;
    for position in [None, Some(chain.at(1)), Some(splits(&chain)[0])] {
        stranger.reject(&chain.case, position);
        stranger.read(&chain.case, position);
        assert_eq!(stranger.heard().await, ["Unspecified"]);
    }
    assert_eq!(acknowledged(&client, &chain.case, &stranger.node).await, None);
}

#[tokio::test]
async fn an_act_sent_to_the_manager_must_be_stamped_and_the_error_shows_a_stamp_to_paste() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 1).await;
    let paste = format!(r#""ledgerPosition":{}"#, chain.tail());
    assert_refused(client.submit(&chain.case, &note("bare")).await, Code::InvalidArgument, "BAD_STAMP", &paste);
    assert_refused(
        client.submit(&chain.case, &json!({"type": "Add", "object": {"type": "Note"}, "ledgerPosition": 1})).await,
        Code::InvalidArgument,
        "BAD_STAMP",
        &paste,
    );
    client.submit(&chain.case, &format!(r#"{{"type":"Add","object":{{"type":"Note"}},{paste}}}"#)).await.unwrap();

    // A node stamps the acts of its own actor.
    assert_eq!(
        cluster.admin().submit(&chain.case, &note("the operator's")).await.unwrap().standing(),
        pb::Standing::AtTail
    );
    let chain = Chain::of(&client, &chain.case).await;
    assert_eq!(chain.activity(3)["ledgerPosition"], json!(chain.at(2)));
}

#[tokio::test]
async fn an_acknowledged_position_outlasts_a_restart_and_falls_only_for_a_node_that_lost_its_copy() {
    let (mut cluster, vendor, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 3).await;
    let mut peer = quiet_peer(&client).await;
    for index in [3, 1] {
        peer.read(&chain.case, Some(chain.at(index)));
        client.read(&chain.case, Some(chain.at(index))).await.unwrap();
    }
    peer.drain().await;
    cluster.manager.stop().await;
    cluster.manager.start().await;
    let client = cluster.manager.client(&vendor);
    let witness = Peer::connect(&client, 1).await;
    witness.read(&chain.case, Some(chain.at(3)));
    until("the manager serves", async || client.read(&chain.case, Some(chain.at(0))).await.ok()).await;
    assert_eq!(
        (acknowledged(&client, &chain.case, &peer.node).await, acknowledged(&client, &chain.case, "").await),
        (Some(3), Some(3))
    );
    let mut restored = Peer::connect_as(&client, &peer.node, 1).await;
    restored.read(&chain.case, Some(chain.at(2)));
    restored.drain().await;
    assert_eq!(acknowledged(&client, &chain.case, &peer.node).await, Some(2));
}

#[tokio::test]
async fn one_stale_position_repeated_ten_thousand_times_draws_few_replays_but_is_never_ignored_for_good() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let chain = Chain::with_notes(&client, 3).await;
    let (mut peer, began) = (quiet_peer(&client).await, std::time::Instant::now());
    (0..10_000).for_each(|_| peer.reject(&chain.case, Some(chain.at(1))));
    let mut sent = peer.heard().await.len();
    eventually("the entries are sent again", async || {
        peer.reject(&chain.case, Some(chain.at(1)));
        sent += peer.heard().await.len();
        sent > 2
    })
    .await;
    // The waits are 2 s, 4 s, 8 s and so on.
    let replays = cluster.counters().await.replays;
    assert!(replays <= (began.elapsed().as_secs() / 2 + 1).ilog2().into(), "{replays} replays");
    assert_eq!(sent as u64, 2 + 2 * replays);
}
