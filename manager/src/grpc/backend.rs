//! The manager's side of `Ledger`'s writes.

use std::sync::Arc;

use caseledger_client::system::random_uuid;
use caseledger_ledger::{Core, Purpose};
use caseledger_node::{Backend, Node, Receipts, get_case, list_invitations};
use caseledger_proto as pb;
use caseledger_shared::{case::Role, chain::CaseId, identity::Grant, messages::Submission, refusal::Result};

use super::Service;
use crate::core::{Manager, NewCase};

#[tonic::async_trait]
impl Backend for Service {
    type Core = Manager;

    fn node(&self) -> &Arc<Node<Manager>> {
        &self.node
    }

    async fn create_case(&self, caller: Grant, request: pb::CreateCaseRequest) -> Result<pb::Case> {
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        let new = NewCase {
            case: CaseId(random_uuid()),
            name: request.name,
            id: given(request.id),
            owner: given(request.owner).map(|owner| owner.parse()).transpose()?,
            owner_roles: request.owner_roles.iter().map(|role| Role::parse(role)).collect::<Result<_>>()?,
        };
        let case = self.node.commit(|manager, now| manager.create_case(&caller.actor, new, now)).await?;
        get_case(self, &caller.actor, pb::GetCaseRequest { case_id: case.to_string(), ..Default::default() }).await
    }

    async fn submit(&self, caller: &Grant, acts: Vec<Submission>) -> Result<Receipts> {
        let written = self.node.write(|manager, now| {
            manager.check_grant(caller, Purpose::Ledger, now).map(|()| manager.submit(&caller.actor, acts, now))
        });
        let pending = written.await?;
        let node = self.node.clone();
        Ok(Box::pin(async move { node.when_durable(pending).await? }))
    }

    async fn list_invitations(
        &self,
        caller: Grant,
        request: pb::ListInvitationsRequest,
    ) -> Result<pb::ListInvitationsResponse> {
        list_invitations(&self.node, &caller.actor, request).await
    }
}
