//! An embargo's end, by a real clock and across restarts.

use std::time::Duration;

use caseledger_client::system::now;
use caseledger_shared::chain::Time;
use caseledger_tests::*;
use serde_json::json;

use crate::cases::propose;

#[tokio::test]
async fn an_embargo_ends_once_at_its_time_even_if_that_passes_during_downtime() {
    let (mut cluster, vendor, _) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    let client = replica.client(&vendor);
    for is_down in [false, true] {
        client.linked().await;
        let case = client.create("expires").await;
        let proposal = propose(&format!("brief-{is_down}"), Duration::from_secs(4));
        let end: Time = proposal["object"]["endTime"].as_str().unwrap().parse().unwrap();
        client.act(&case, proposal).await;
        client.act(&case, on("Add", &format!("brief-{is_down}"))).await;
        if is_down {
            cluster.manager.stop().await;
            eventually("the end has passed", async || now().wall > end).await;
            cluster.manager.start().await;
        }
        eventually("the embargo has ended", async || client.case(&case).await.embargo_state == "EXITED").await;
        cluster.manager.kill();
        cluster.manager.start().await;
        cluster.manager.client(&vendor).act(&case, note("afterwards")).await;
        let chain = Chain::of(&cluster.admin(), &case).await;
        assert_eq!(chain.semantic_types()[3..], ["remove_embargo_event_from_case", "add_note_to_case"]);
        assert!(chain.entries[3].received_at.parse::<Time>().unwrap() >= end);
        assert_eq!(
            (&chain.activity(3)["actor"], &chain.activity(3)["ledgerPosition"]),
            (&json!(cluster.operator.uri()), &json!(chain.at(2)))
        );
        client.reaches(&case, chain.tail()).await;
    }
}
