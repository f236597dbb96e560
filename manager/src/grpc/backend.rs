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
        self.node.warm(acts.iter().filter_map(|act| act.case)).await;
        let (mut acts, mut slices) = (acts.into_iter(), Vec::new());
        loop {
            let submit = |manager: &mut Manager, now| match manager.check_grant(caller, Purpose::Ledger, now) {
                Ok(()) => Ok(manager.submit(&caller.actor, &mut acts, now)),
                Err(refusal) => {
                    acts = Default::default();
                    Err(refusal)
                }
            };
            slices.push(self.node.write(submit).await?);
            if acts.len() == 0 {
                break;
            }
            tokio::task::yield_now().await;
        }
        let node = self.node.clone();
        Ok(Box::pin(async move {
            let mut results = Vec::new();
            for pending in slices {
                results.extend(node.when_durable(pending).await??);
            }
            Ok(results)
        }))
    }

    async fn list_invitations(
        &self,
        caller: Grant,
        request: pb::ListInvitationsRequest,
    ) -> Result<pb::ListInvitationsResponse> {
        list_invitations(&self.node, &caller.actor, request).await
    }
}
