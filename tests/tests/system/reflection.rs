//! What a node tells a caller that has no token.

use caseledger_tests::*;

#[tokio::test]
async fn health_and_reflection_need_no_token() {
    let (cluster, vendor, _) = Cluster::with_vendor().await;
    let replica = cluster.replica(&vendor).await;
    for (node, own, foreign) in
        [(&cluster.manager, "CaseManager/Read", "Replica/Deliver"), (&replica, "Replica/Deliver", "CaseManager/Read")]
    {
        let calls = list_calls(node).await;
        assert!(
            calls.contains(&"Ledger/Replay".into()) && calls.contains(&own.into()) && !calls.contains(&foreign.into()),
            "{calls:?}"
        );
        let mut health =
            tonic_health::pb::health_client::HealthClient::new(node.dial.endpoint(&node.url).unwrap().connect_lazy());
        let answer = health
            .check(tonic_health::pb::HealthCheckRequest { service: "caseledger.v1.Ledger".into() })
            .await
            .unwrap();
        assert_eq!(answer.get_ref().status(), tonic_health::pb::health_check_response::ServingStatus::Serving);
        assert!(succeed(command(program("caseledger")).args(["health", "--server", &node.url])).contains("is serving"));
    }
}
