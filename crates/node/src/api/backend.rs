//! What differs between the roles.

use std::sync::Arc;

use caseledger_ledger::Core;
use caseledger_proto as pb;
use caseledger_shared::{
    chain::CaseId,
    identity::Grant,
    messages::{Receipt, Submission},
    refusal::Result,
};
use futures_util::{future::BoxFuture, stream::BoxStream};

use crate::runtime::Node;

/// One result per act of a batch, or the failure that leaves them all unknown.
pub type Receipts = BoxFuture<'static, Result<Vec<Result<Receipt>>>>;

/// What a manager does itself and a replica asks its manager for.
#[tonic::async_trait]
pub trait Backend: Send + Sync + 'static {
    type Core: Core;

    fn node(&self) -> &Arc<Node<Self::Core>>;

    /// The manager, if this node is not it. Such a node may lag, and lacks whatever its actor may not see.
    fn upstream(&self) -> Option<&dyn Upstream> {
        None
    }

    async fn create_case(&self, caller: Grant, request: pb::CreateCaseRequest) -> Result<pb::Case>;

    /// Returns once the acts have their place in line, so that the next ones can follow before these are answered.
    async fn submit(&self, caller: &Grant, acts: Vec<Submission>) -> Result<Receipts>;

    async fn list_invitations(
        &self,
        caller: Grant,
        request: pb::ListInvitationsRequest,
    ) -> Result<pb::ListInvitationsResponse>;
}

/// A replica's way to ask its manager.
#[tonic::async_trait]
pub trait Upstream: Send + Sync {
    /// The case as the manager shows it to the replica's actor.
    async fn get_case(&self, case: CaseId) -> Result<pb::Case>;

    /// The manager's watch of what that actor is asked. It starts over on each link, with an empty message.
    fn watch_invitations(&self) -> BoxStream<'static, pb::WatchCasesResponse>;
}
