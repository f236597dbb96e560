//! The `Ledger` service. Both nodes read alike; they differ in how they write.

use std::sync::Arc;

use caseledger_proto::{self as pb, node::ledger_server::LedgerServer};
use tonic::{Request, Response, Status, Streaming};

use super::{Answer, MESSAGE_BYTES_MAX, Node, Receipts, Stream, caller, lists, replay, submit};
use crate::{core::Core, protocol::Submission, refusal::Result, trust::Grant};

/// What a manager does itself and a replica asks its manager for.
#[tonic::async_trait]
pub trait Writes: Send + Sync + 'static {
    type Core: Core;

    fn node(&self) -> &Arc<Node<Self::Core>>;

    async fn create_case(&self, caller: Grant, request: pb::CreateCaseRequest) -> Result<pb::Case, Status>;

    /// Returns once the acts have their place in line, so that the next ones can follow before these are answered.
    async fn submit(&self, caller: &Grant, acts: Vec<Submission>) -> Result<Receipts>;

    async fn list_invitations(
        &self,
        caller: Grant,
        request: pb::ListInvitationsRequest,
    ) -> Result<pb::ListInvitationsResponse, Status>;
}

pub struct LedgerService<W>(Arc<W>);

impl<W: Writes> LedgerService<W> {
    pub fn server(writes: Arc<W>) -> LedgerServer<Self> {
        LedgerServer::new(Self(writes)).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }
}

fn writer<T>(request: &Request<T>) -> Result<Grant> {
    caller(request).and_then(|grant| grant.check_may_write().map(|()| grant))
}

#[tonic::async_trait]
impl<W: Writes> pb::node::ledger_server::Ledger for LedgerService<W> {
    type SubmitStreamStream = Stream<pb::SubmitStreamResponse>;
    type ReplayStream = Stream<pb::Packed>;
    type WatchCasesStream = Stream<pb::WatchCasesResponse>;

    async fn create_case(&self, request: Request<pb::CreateCaseRequest>) -> Answer<pb::CreateCaseResponse> {
        let case = self.0.create_case(writer(&request)?, request.into_inner()).await?;
        Ok(Response::new(pb::CreateCaseResponse { case: Some(case) }))
    }

    async fn submit(&self, request: Request<pb::SubmitRequest>) -> Answer<pb::SubmitResponse> {
        Ok(Response::new(submit::one(&*self.0, writer(&request)?, request.into_inner()).await?))
    }

    async fn submit_stream(&self, request: Request<Streaming<pb::Packed>>) -> Answer<Self::SubmitStreamStream> {
        Ok(Response::new(submit::many(self.0.clone(), writer(&request)?, request.into_inner())))
    }

    async fn get_case(&self, request: Request<pb::GetCaseRequest>) -> Answer<pb::GetCaseResponse> {
        let case = replay::get_case(self.0.node(), &caller(&request)?.actor, request.into_inner()).await?;
        Ok(Response::new(pb::GetCaseResponse { case: Some(case) }))
    }

    async fn list_cases(&self, request: Request<pb::ListCasesRequest>) -> Answer<pb::ListCasesResponse> {
        Ok(Response::new(lists::list_cases(self.0.node(), &caller(&request)?.actor, request.into_inner()).await?))
    }

    async fn list_invitations(
        &self,
        request: Request<pb::ListInvitationsRequest>,
    ) -> Answer<pb::ListInvitationsResponse> {
        Ok(Response::new(self.0.list_invitations(caller(&request)?, request.into_inner()).await?))
    }

    async fn replay(&self, request: Request<pb::ReplayRequest>) -> Answer<Self::ReplayStream> {
        Ok(Response::new(replay::replay(self.0.node().clone(), caller(&request)?.actor, request.into_inner())?))
    }

    async fn create_sign_in(&self, request: Request<pb::CreateSignInRequest>) -> Answer<pb::CreateSignInResponse> {
        Ok(Response::new(pb::CreateSignInResponse {
            code: self.0.node().sessions.issue_code(caller(&request)?, super::process::now()),
        }))
    }

    async fn watch_cases(&self, request: Request<pb::WatchCasesRequest>) -> Answer<Self::WatchCasesStream> {
        Ok(Response::new(lists::watch_cases(self.0.node().clone(), caller(&request)?.actor)))
    }
}
