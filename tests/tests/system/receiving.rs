//! What a replica does with each kind of entry. A relay withholds the manager's own messages and records the replica's.

use caseledger_proto::{self as pb, manager_message::Kind as Down, replica_message::Kind as Up};
use caseledger_shared::chain::Position;
use caseledger_tests::*;
use serde_json::json;

struct Bench {
    chain: Chain,
    client: Client,
    direct: Client,
    vendor: String,
    relay: Relay,
    replica: Node,
    cluster: Cluster,
}

impl Bench {
    /// A case of six entries, and a linked replica that has been given its seed and this many of them, if any.
    async fn mode(entries: Option<usize>) -> Self {
        let (cluster, vendor, direct) = Cluster::with_vendor().await;
        let (chain, relay) = (Chain::with_notes(&direct, 5).await, Relay::start(&cluster.manager.url));
        relay.let_through(|_| false);
        let replica = cluster.replica_via(&vendor, &relay.url).started().await;
        let client = replica.client(&vendor);
        client.linked().await;
        if let Some(entries) = entries {
            assert_eq!(client.deliver_seed(&chain.seed).await, pb::Outcome::Applied);
            for entry in &chain.entries[..entries] {
                assert_eq!(client.deliver(entry).await, pb::Outcome::Applied);
            }
        }
        Self { chain, client, direct, vendor: vendor.uri(), relay, replica, cluster }
    }

    async fn first_reject(&self) -> Option<Position> {
        let reject = |kind| if let Up::Reject(statement) = kind { Some(statement) } else { None };
        let statement = until("a Reject goes out", async || self.relay.said().into_iter().find_map(reject)).await;
        statement.ledger_position.map(|position| position.try_into().unwrap())
    }

    async fn tail(&self) -> Position {
        position(&self.client.case_status(&self.chain.case).await.ledger_position)
    }
}

#[tokio::test]
async fn an_entry_that_extends_the_tail_is_stored_and_drains_those_held_behind_it() {
    let mut bench = Bench::mode(Some(2)).await;
    bench.relay.announce([4, 3, 2].map(|index| Down::Announce(bench.chain.entries[index].clone())));
    bench.client.reaches(&bench.chain.case, bench.chain.at(4)).await;
    assert_eq!(bench.client.case_status(&bench.chain.case).await.held, Some(0));
    bench.replica.kill();
    bench.replica.start().await;
    bench.client.reaches(&bench.chain.case, bench.chain.at(4)).await;
}

#[tokio::test]
async fn an_entry_that_is_already_stored_changes_nothing() {
    let bench = Bench::mode(Some(6)).await;
    let case = &bench.chain.case;
    bench.direct.act(case, add(json!({"type": "VulnerabilityReport", "name": "once"}))).await;
    let entries = bench.direct.entries(case).await;
    assert_eq!(bench.client.deliver(&entries[6]).await, pb::Outcome::Applied);
    for entry in &entries {
        assert_eq!(bench.client.deliver(entry).await, pb::Outcome::AlreadyStored);
    }
    assert_eq!(bench.client.case(case).await.reports.len(), 1);
    assert_eq!(bench.client.entries(case).await, entries);
    assert_eq!(bench.client.status().await.rejects, 0);
}

#[tokio::test]
async fn an_entry_beyond_the_next_is_held_and_draws_one_reject_per_gap_until_it_closes() {
    let bench = Bench::mode(Some(2)).await;
    bench.relay.announce([3, 4, 5].map(|index| Down::Announce(bench.chain.entries[index].clone())));
    assert_eq!(bench.first_reject().await, Some(bench.chain.at(1)));
    let status = bench.client.shows(&bench.chain.case, pb::CaseCondition::Gap).await;
    assert_eq!((status.held, position(&status.ledger_position)), (Some(3), bench.chain.at(1)));
    let rejects_in = |request: &pb::SyncRequest| {
        request.messages.iter().filter(|message| matches!(message.kind, Some(Up::Reject(_)))).count()
    };
    assert_eq!(bench.relay.sync_up.crossed().iter().map(rejects_in).max(), Some(1));
    eventually("the Reject is repeated", async || bench.client.status().await.rejects >= 2).await;
    bench.relay.let_through(|_| true);
    bench.client.reaches(&bench.chain.case, bench.chain.tail()).await;
    bench.client.shows(&bench.chain.case, pb::CaseCondition::Following).await;
}

#[tokio::test]
async fn an_entry_with_no_seed_is_held_and_its_reject_draws_the_seed_and_a_replay() {
    let bench = Bench::mode(None).await;
    assert_eq!(bench.client.deliver(&bench.chain.entries[0]).await, pb::Outcome::Held);
    assert_eq!(bench.client.deliver(&bench.chain.entries[4]).await, pb::Outcome::Held);
    assert_eq!(bench.first_reject().await, None);
    assert_eq!(bench.client.shows(&bench.chain.case, pb::CaseCondition::AwaitingSeed).await.held, Some(2));
    bench.relay.let_through(|_| true);
    bench.client.reaches(&bench.chain.case, bench.chain.tail()).await;
}

#[tokio::test]
async fn an_entry_that_contradicts_the_chain_is_not_stored_and_draws_a_reject() {
    for is_next_index in [false, true] {
        let bench = Bench::mode(Some(3)).await;
        let rival = forged_note(&bench.chain.entries[1], &bench.vendor);
        let entry = if is_next_index { forged_note(&rival, &bench.vendor) } else { rival };
        assert_eq!(bench.client.deliver(&entry).await, pb::Outcome::Conflicts);
        assert_eq!(bench.first_reject().await, Some(bench.chain.at(2)));
        assert_eq!(bench.client.entries(&bench.chain.case).await, bench.chain.entries[..3]);
    }
}

#[tokio::test]
async fn an_entry_with_a_wrong_hash_is_dropped_and_reported_with_no_reject() {
    let bench = Bench::mode(Some(2)).await;
    let altered = pb::CaseLedgerEntry { semantic_type: "add_object_to_case".into(), ..bench.chain.entries[2].clone() };
    assert_eq!(bench.client.deliver(&altered).await, pb::Outcome::BadHash);
    bench.relay.announce([Down::Announce(altered)]);
    eventually("both faults reach the manager", async || bench.cluster.counters().await.faults == 2).await;
    assert_eq!(bench.cluster.manager.logged("WARN", "a replica reports a fault"), 2);
    assert_eq!(bench.replica.logged("ERROR", "entry 2 hashes to"), 2);
    assert_eq!((bench.client.status().await.rejects, bench.tail().await), (0, bench.chain.at(1)));
}

#[tokio::test]
async fn an_entry_that_apply_refuses_is_not_stored_and_only_its_case_is_stuck() {
    let bench = Bench::mode(Some(6)).await;
    let (case, last) = (&bench.chain.case, &bench.chain.entries[5]);
    let faulty = [
        (forge(last, "https://stranger.example", "add_note_to_case", note("not a participant")), "no case"),
        (forge(last, &bench.vendor, "summon_kraken", note("an unknown type")), "summon_kraken"),
        (
            forge(
                last,
                &bench.vendor,
                "add_participant_status_to_participant",
                add(json!({"type": "ParticipantStatus", "dState": "D"})),
            ),
            "only a deployer",
        ),
    ];
    for (entry, says) in faulty {
        bench.relay.announce([Down::Announce(entry)]);
        eventually("the reason shows", async || {
            bench.client.shows(case, pb::CaseCondition::Stuck).await.detail.contains(says)
        })
        .await;
        assert_eq!(bench.tail().await, bench.chain.tail());
    }
    eventually("the faults reach the manager", async || bench.cluster.counters().await.faults == 3).await;

    bench.relay.let_through(|_| true);
    let other = bench.client.create("goes on").await;
    bench.client.submit(&other, &note("unaffected")).await.unwrap();
    assert_eq!(bench.client.case_status(case).await.state(), pb::CaseCondition::Stuck);
    let successor = position(&bench.direct.act(case, note("valid")).await.ledger_position);
    bench.client.reaches(case, successor).await;
    bench.client.shows(case, pb::CaseCondition::Following).await;
}

#[tokio::test]
async fn a_false_entry_does_not_displace_a_true_one_in_the_buffer() {
    let bench = Bench::mode(Some(1)).await;
    let entries = &bench.chain.entries;
    for entry in [&entries[2], &forged_note(&entries[1], &bench.vendor), &entries[3]] {
        assert_eq!(bench.client.deliver(entry).await, pb::Outcome::Held);
    }
    assert_eq!(bench.client.deliver(&entries[1]).await, pb::Outcome::Applied);
    assert_eq!(bench.tail().await, bench.chain.at(3));
}

#[tokio::test]
async fn after_a_restart_no_act_goes_out_until_the_manager_has_answered_a_read() {
    let mut bench = Bench::mode(Some(3)).await;
    bench.replica.stop().await;
    let said_before = bench.relay.said().len();
    bench.replica.start().await;
    bench.client.linked().await;
    let (client, case) = (bench.client.clone(), bench.chain.case.clone());
    let act = tokio::spawn(async move { client.submit(&case, &note("waits")).await });
    let reads = || bench.relay.said()[said_before..].iter().filter(|kind| matches!(kind, Up::Read(_))).count();
    eventually("an unanswered Read is repeated", async || reads() >= 2).await;
    assert!(!bench.relay.said().iter().any(|kind| matches!(kind, Up::Acts(_))));

    // Lagging, as it still does, holds up nothing.
    bench.relay.let_through(|kind| !matches!(kind, Down::Announce(_)));
    let answer = pb::ReadAnswer {
        case_id: bench.chain.case.clone(),
        standing: pb::Standing::Lag.into(),
        ledger_position: Some(bench.chain.tail().into()),
        paused: false,
    };
    bench.relay.announce([Down::ReadAnswer(answer)]);
    eventually("the act is admitted", async || bench.direct.tail(&bench.chain.case).await.index == 6).await;
    assert_eq!(
        Chain::of(&bench.direct, &bench.chain.case).await.activity(6)["ledgerPosition"],
        json!(bench.chain.at(2))
    );
    act.abort();
}

#[tokio::test]
async fn a_reseed_for_a_position_that_the_replica_does_not_hold_is_ignored() {
    let bench = Bench::mode(Some(4)).await;
    let reseed = |provoked_by: Position| {
        Down::Reseed(pb::Reseed {
            seed: Some(bench.chain.seed.clone()),
            ledger_position: Some(bench.chain.at(1).into()),
            provoked_by: Some(provoked_by.into()),
        })
    };
    bench
        .relay
        .announce([reseed(Position { index: 3, ..bench.chain.at(2) }), Down::Announce(bench.chain.entries[4].clone())]);
    bench.client.reaches(&bench.chain.case, bench.chain.at(4)).await;
    assert_eq!(bench.client.status().await.repairs, 0);
}

#[tokio::test]
async fn a_receipt_that_names_another_acts_entry_is_refused() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (chain, relay) = (Chain::with_notes(&direct, 1).await, Relay::start(&cluster.manager.url));
    let (replica, other) = (cluster.replica_via(&vendor, &relay.url).started().await, chain.tail());
    relay.sync_down.filter(move |response| {
        for message in &mut response.messages {
            if let Some(Down::Results(answer)) = &mut message.kind
                && let Some(pb::submit_result::Outcome::Receipt(receipt)) = &mut answer.results[0].outcome
            {
                receipt.ledger_position = Some(other.into());
            }
        }
    });
    let client = replica.client(&vendor);
    client.reaches(&chain.case, other).await;
    let answer = client.submit(&chain.case, &note("withheld")).await;
    assert_refused(answer, tonic::Code::FailedPrecondition, "DISPUTED", "another act");
}
