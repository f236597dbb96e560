//! The `Ledger` service. Both nodes read alike; they differ in how they write.

use std::sync::Arc;

use caseledger_proto::{self as pb, MESSAGE_BYTES_MAX, node::ledger_server::LedgerServer};
use caseledger_shared::{identity::Grant, refusal::Result};
use futures_util::TryStreamExt;
use prost::Message;
use tonic::{Request, Streaming};

use crate::{
    api::{Backend, get_case, list_cases, replay, submit, watch_cases},
    call_error::{Answer, respond, status_of},
    middleware::caller,
    transport::{ResponseStream, incoming, memory_of, respond_with_pages, respond_with_stream},
    web::issue_code,
};

pub struct LedgerService<B> {
    backend: Arc<B>,
}

impl<B: Backend> LedgerService<B> {
    pub fn server(backend: Arc<B>) -> LedgerServer<Self> {
        LedgerServer::new(Self { backend }).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }
}

fn writer<T>(request: &Request<T>) -> Result<Grant> {
    caller(request).and_then(|grant| grant.check_may_write().map(|()| grant))
}

#[tonic::async_trait]
impl<B: Backend> pb::node::ledger_server::Ledger for LedgerService<B> {
    type SubmitStreamStream = ResponseStream<pb::SubmitStreamResponse>;
    type ReplayStream = ResponseStream<pb::Packed>;
    type WatchCasesStream = ResponseStream<pb::WatchCasesResponse>;

    async fn create_case(&self, request: Request<pb::CreateCaseRequest>) -> Answer<pb::CreateCaseResponse> {
        respond(async {
            let case = self.backend.create_case(writer(&request)?, request.into_inner()).await?;
            Ok(pb::CreateCaseResponse { case: Some(case) })
        })
        .await
    }

    async fn submit(&self, request: Request<pb::SubmitRequest>) -> Answer<pb::SubmitResponse> {
        respond(async { Ok(submit::one(&*self.backend, writer(&request)?, request.into_inner()).await?) }).await
    }

    async fn submit_stream(&self, request: Request<Streaming<pb::Packed>>) -> Answer<Self::SubmitStreamStream> {
        let caller = writer(&request).map_err(status_of)?;
        respond_with_stream(submit::many(self.backend.clone(), caller, incoming(&request)))
    }

    async fn get_case(&self, request: Request<pb::GetCaseRequest>) -> Answer<pb::GetCaseResponse> {
        respond(async {
            let case = get_case(&*self.backend, &caller(&request)?.actor, request.into_inner()).await?;
            Ok(pb::GetCaseResponse { case: Some(case) })
        })
        .await
    }

    async fn list_cases(&self, request: Request<pb::ListCasesRequest>) -> Answer<pb::ListCasesResponse> {
        respond(async { Ok(list_cases(&*self.backend, &caller(&request)?.actor, request.into_inner()).await?) }).await
    }

    async fn list_invitations(
        &self,
        request: Request<pb::ListInvitationsRequest>,
    ) -> Answer<pb::ListInvitationsResponse> {
        respond(async { Ok(self.backend.list_invitations(caller(&request)?, request.into_inner()).await?) }).await
    }

    async fn replay(&self, request: Request<pb::ReplayRequest>) -> Answer<Self::ReplayStream> {
        let actor = caller(&request).map_err(status_of)?.actor;
        respond_with_pages(replay(self.backend.clone(), actor, memory_of(&request), request.into_inner()))
    }

    async fn create_sign_in(&self, request: Request<pb::CreateSignInRequest>) -> Answer<pb::CreateSignInResponse> {
        respond(async { Ok(pb::CreateSignInResponse { code: issue_code(self.backend.node(), caller(&request)?) }) })
            .await
    }

    async fn watch_cases(&self, request: Request<pb::WatchCasesRequest>) -> Answer<Self::WatchCasesStream> {
        let actor = caller(&request).map_err(status_of)?.actor;
        let memory = memory_of(&request);
        respond_with_pages(watch_cases(&*self.backend, actor, request.into_inner()).and_then(move |response| {
            let memory = memory.clone();
            async move {
                let room = memory.room_to_send(response.encoded_len()).await;
                Ok((response, room))
            }
        }))
    }
}
