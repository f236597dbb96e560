//! A gRPC client with the steps that tests take again and again. A step that returns no `Result` must succeed.

use caseledger_client::dial::{Authorized, authorized};
use caseledger_proto::{
    self as pb, case_manager_client::CaseManagerClient, deliver_request::Item, ledger_client::LedgerClient,
    replica_client::ReplicaClient, submit_request::Body, submit_result::Outcome, trust_client::TrustClient,
};
use caseledger_shared::{chain::Position, refusal::Result};
use futures_util::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tonic::{Code, Status, transport::Channel};
use tonic_types::StatusExt;

use crate::{acts::note, eventually, soon, until};

pub fn position(position: &Option<pb::LedgerPosition>) -> Position {
    position.clone().expect("a position").try_into().unwrap()
}

/// Checks the code, the `ErrorInfo` reason and a part of the message.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T, Status>, code: Code, reason: &str, says: &str) {
    let status = result.expect_err("a refusal");
    let found = status.get_details_error_info().map(|info| info.reason);
    assert_eq!((status.code(), found.as_deref()), (code, Some(reason)), "{}", status.message());
    assert!(status.message().contains(says), "{:?} does not say {says:?}", status.message());
}

#[derive(Clone)]
pub struct Client {
    pub channel: Authorized,
}

impl Client {
    pub fn new(channel: Channel, token: &str) -> Self {
        Self { channel: authorized(channel, token).unwrap() }
    }

    pub fn ledger(&self) -> LedgerClient<Authorized> {
        LedgerClient::new(self.channel.clone())
    }

    pub fn manager(&self) -> CaseManagerClient<Authorized> {
        CaseManagerClient::new(self.channel.clone())
    }

    pub fn replica(&self) -> ReplicaClient<Authorized> {
        ReplicaClient::new(self.channel.clone())
    }

    pub fn trust(&self) -> TrustClient<Authorized> {
        TrustClient::new(self.channel.clone())
    }

    pub async fn validations(&self, case: &str) -> pb::GetValidationsResponse {
        self.trust().get_validations(pb::GetValidationsRequest { case_id: case.into() }).await.unwrap().into_inner()
    }

    /// Waits until the node shows `tail` as the validated position.
    pub async fn validated(&self, case: &str, tail: Position) {
        let is_there =
            async || self.try_case(case).await.is_ok_and(|case| case.validated_position == Some(tail.into()));
        eventually(&format!("entry {} is validated", tail.index), is_there).await;
    }

    /// Waits until the node holds the manager's signature on `tail`.
    pub async fn manager_signed(&self, case: &str, tail: Position) {
        let is_there =
            async || self.try_case(case).await.is_ok_and(|case| case.manager_signed_position == Some(tail.into()));
        eventually(&format!("the manager has signed entry {}", tail.index), is_there).await;
    }

    /// The sequence of the master's manifest that the node retains.
    pub async fn retained(&self, master: &impl ToString) -> Option<u32> {
        let manifests =
            self.trust().list_manifests(pb::ListManifestsRequest::default()).await.ok()?.into_inner().manifests;
        manifests
            .into_iter()
            .find(|manifest| manifest.master_key == master.to_string())
            .map(|manifest| manifest.sequence)
    }

    pub async fn try_create(&self, request: pb::CreateCaseRequest) -> Result<String, Status> {
        Ok(self.ledger().create_case(request).await?.into_inner().case.unwrap().seed.unwrap().case_id)
    }

    pub async fn create(&self, name: &str) -> String {
        self.try_create(pb::CreateCaseRequest { name: name.into(), ..Default::default() }).await.unwrap()
    }

    /// Creates many cases, and returns each as it then stands.
    pub async fn create_many(&self, count: usize) -> Vec<pb::Case> {
        let create = async |number| {
            let request = pb::CreateCaseRequest { name: format!("case {number}"), ..Default::default() };
            self.ledger().create_case(request).await.unwrap().into_inner().case.unwrap()
        };
        futures_util::stream::iter(0..count).map(create).buffered(64).collect().await
    }

    pub fn request(case: &str, activity: &impl ToString) -> pb::SubmitRequest {
        pb::SubmitRequest { case_id: case.into(), body: Some(Body::ActivityJson(activity.to_string())), exact: true }
    }

    /// Submits the activity as it is.
    pub async fn submit(&self, case: &str, activity: &impl ToString) -> Result<pb::SubmitResponse, Status> {
        Ok(self.ledger().submit(Self::request(case, activity)).await?.into_inner())
    }

    /// Submits the activity, stamped with the last entry that this client can see, if any.
    pub async fn try_act(&self, case: &str, mut activity: Value) -> Result<pb::SubmitResponse, Status> {
        if let Ok(seen) = self.try_case(case).await {
            activity["ledgerPosition"] = json!(position(&seen.ledger_position));
        }
        self.submit(case, &activity).await
    }

    pub async fn act(&self, case: &str, activity: Value) -> pb::SubmitResponse {
        self.try_act(case, activity.clone())
            .await
            .unwrap_or_else(|status| panic!("{activity} was refused: {}", status.message()))
    }

    pub async fn submit_all(&self, acts: Vec<pb::SubmitRequest>) -> Result<Vec<Outcome>, Status> {
        let requests: Vec<_> = acts.chunks(200).map(|acts| pb::SubmitStreamRequest { acts: acts.to_vec() }).collect();
        let responses: Vec<_> =
            self.ledger().submit_stream(tokio_stream::iter(requests)).await?.into_inner().try_collect().await?;
        Ok(responses.into_iter().flat_map(|response| response.results).map(|result| result.outcome.unwrap()).collect())
    }

    /// Adds `count` notes with this content, and returns the new tail.
    pub async fn fill(&self, case: &str, count: usize, content: &str) -> Position {
        let mut activity = note(content);
        activity["ledgerPosition"] = json!(self.tail(case).await);
        let results = self.submit_all(vec![Self::request(case, &activity); count]).await.unwrap();
        assert_eq!(
            results.iter().filter(|result| matches!(result, Outcome::Receipt(_))).count(),
            count,
            "{:?}",
            results.last()
        );
        self.tail(case).await
    }

    pub async fn try_case(&self, case: &str) -> Result<pb::Case, Status> {
        let request = pb::GetCaseRequest { case_id: case.into(), ..Default::default() };
        Ok(self.ledger().get_case(request).await?.into_inner().case.unwrap())
    }

    pub async fn case(&self, case: &str) -> pb::Case {
        self.try_case(case).await.unwrap()
    }

    pub async fn tail(&self, case: &str) -> Position {
        position(&self.case(case).await.ledger_position)
    }

    /// Waits until the node's tail is exactly `tail`.
    pub async fn reaches(&self, case: &str, tail: Position) {
        let is_there = async || self.try_case(case).await.is_ok_and(|case| position(&case.ledger_position) == tail);
        eventually(&format!("the node reaches entry {} of {case}", tail.index), is_there).await;
    }

    pub async fn try_replay(&self, request: pb::ReplayRequest) -> Result<Vec<pb::CaseLedgerEntry>, Status> {
        let pages: Vec<_> = soon("a replay", self.ledger().replay(request).await?.into_inner().try_collect()).await?;
        Ok(pages.into_iter().flat_map(|page| page.entries).collect())
    }

    /// Every entry, with `payload_json`.
    pub async fn entries(&self, case: &str) -> Vec<pb::CaseLedgerEntry> {
        self.try_replay(pb::ReplayRequest { case_id: case.into(), exact: true, ..Default::default() }).await.unwrap()
    }

    pub async fn follow(&self, case: &str) -> tonic::Streaming<pb::ReplayResponse> {
        let request = pb::ReplayRequest { case_id: case.into(), follow: true, exact: true, ..Default::default() };
        self.ledger().replay(request).await.unwrap().into_inner()
    }

    /// Returns the standing, the manager's position and the indexes of the entries.
    pub async fn read(&self, case: &str, from: Option<Position>) -> Result<(pb::Standing, Position, Vec<i32>), Status> {
        let request = pb::ReadRequest { case_id: case.into(), ledger_position: from.map(Into::into), exact: true };
        let pages: Vec<_> = self.manager().read(request).await?.into_inner().try_collect().await?;
        let indexes = pages.iter().flat_map(|page| &page.entries).map(pb::CaseLedgerEntry::log_index).collect();
        Ok((pages[0].standing(), position(&pages[0].ledger_position), indexes))
    }

    pub async fn peers(&self, case: &str) -> Vec<pb::Peer> {
        self.manager()
            .list_peers(pb::ListPeersRequest { case_id: case.into(), ..Default::default() })
            .await
            .unwrap()
            .into_inner()
            .peers
    }

    pub async fn invitations(&self) -> pb::ListInvitationsResponse {
        self.ledger().list_invitations(pb::ListInvitationsRequest::default()).await.unwrap().into_inner()
    }

    pub async fn invitation(&self, kind: pb::InvitationKind) -> pb::Invitation {
        self.invitations()
            .await
            .invitations
            .into_iter()
            .find(|invitation| invitation.kind() == kind)
            .expect("an invitation")
    }

    pub async fn status(&self) -> pb::GetStatusResponse {
        self.replica().get_status(pb::GetStatusRequest::default()).await.unwrap().into_inner()
    }

    pub async fn case_status(&self, case: &str) -> pb::CaseStatus {
        let request = pb::GetStatusRequest { case_id: case.into(), ..Default::default() };
        until("the replica knows the case", async || {
            self.replica().get_status(request.clone()).await.ok()?.into_inner().cases.pop()
        })
        .await
    }

    pub async fn shows(&self, case: &str, condition: pb::CaseCondition) -> pb::CaseStatus {
        let what = format!("the case shows as {condition:?}");
        until(&what, async || Some(self.case_status(case).await).filter(|status| status.state() == condition)).await
    }

    pub async fn link_is(&self, state: pb::LinkState) -> pb::GetStatusResponse {
        let status = async || {
            self.replica().get_status(pb::GetStatusRequest::default()).await.ok().map(tonic::Response::into_inner)
        };
        until(&format!("the link is {state:?}"), async || status().await.filter(|status| status.link() == state)).await
    }

    pub async fn linked(&self) {
        self.link_is(pb::LinkState::Connected).await;
    }

    pub async fn deliver_item(&self, item: Item) -> pb::DeliverResponse {
        self.replica().deliver(pb::DeliverRequest { item: Some(item) }).await.unwrap().into_inner()
    }

    pub async fn deliver(&self, entry: &pb::CaseLedgerEntry) -> pb::Outcome {
        self.deliver_item(Item::Entry(entry.clone())).await.outcome()
    }

    pub async fn deliver_seed(&self, seed: &pb::CaseSeed) -> pb::Outcome {
        self.deliver_item(Item::Seed(seed.clone())).await.outcome()
    }
}
