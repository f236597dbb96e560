//! A replica's side of `Ledger`'s writes: forwarded, and answered once this replica has applied them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use caseledger_proto::{self as pb, ledger_client::LedgerClient};
use caseledger_shared::{
    chain::{CaseId, Position},
    core::{Core, Purpose},
    protocol::{Receipt, Submission},
    refusal,
    refusal::{Refusal, Result},
    serve::{
        MESSAGE_BYTES_MAX, Node, Receipts, Upstream, Writes,
        dial::Authorized,
        process::random_uuid,
        wire::{optional_position, required},
    },
    trust::Grant,
};
use tokio::sync::oneshot;
use tonic::Status;

use super::Service;
use crate::core::{Replica, check_receipt};

/// How long an answer waits for this replica to apply an entry that the manager has committed.
const APPLY_WAIT_MAX: Duration = Duration::from_secs(30);

/// Waits until this replica holds the position durably.
async fn applied(node: &Node<Replica>, case: CaseId, position: Position) -> Result<()> {
    let mut watch = node.watch(case);
    let holds =
        |replica: &mut Replica, _| Ok(replica.tail(case)?.is_some() && replica.base().store.holds(case, position)?);
    let waiting = async {
        while !node.run(holds).await? {
            watch.moved().await;
        }
        Ok(())
    };
    tokio::time::timeout(APPLY_WAIT_MAX, waiting).await.unwrap_or_else(|_| {
        let index = position.index;
        Err(refusal!(
            ManagerAway,
            "the manager has committed entry {index} of {case}, but this replica has not applied it; see this replica's status"
        ))
    })
}

impl Service {
    /// Makes a call on the manager that is safe to repeat. It is repeated once, since a link may end just as it is renewed.
    async fn pass_on<T, F>(&self, call: impl Fn(LedgerClient<Authorized>) -> F) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let mut is_repeat = false;
        loop {
            let client = LedgerClient::new(self.link.channel().await?).max_decoding_message_size(MESSAGE_BYTES_MAX);
            let status = match call(client).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => status,
            };
            // It is the link's token that the manager judged, not the caller's.
            match Refusal::of_status(&status).filter(|_| status.code() != tonic::Code::Unauthenticated) {
                Some(refusal) => return Err(refusal),
                None if std::mem::replace(&mut is_repeat, true) => {
                    return Err(refusal!(
                        ManagerAway,
                        "the link to the manager failed; retry, with the same id for a write"
                    ));
                }
                None => tokio::task::yield_now().await,
            }
        }
    }
}

#[tonic::async_trait]
impl Upstream for Service {
    async fn get_case(&self, case: CaseId) -> Result<pb::Case> {
        let get = async |mut manager: LedgerClient<_>| {
            manager.get_case(pb::GetCaseRequest { case_id: case.to_string(), ..Default::default() }).await
        };
        required(self.pass_on(get).await?.case, "case")
    }
}

#[tonic::async_trait]
impl Writes for Service {
    type Core = Replica;

    fn node(&self) -> &Arc<Node<Replica>> {
        &self.node
    }

    async fn create_case(&self, _: Grant, mut request: pb::CreateCaseRequest) -> Result<pb::Case, Status> {
        if request.id.is_empty() {
            request.id = random_uuid().urn().to_string();
        }
        let create = |mut manager: LedgerClient<_>| {
            let request = request.clone();
            async move { manager.create_case(request).await }
        };
        let case = required(self.pass_on(create).await?.case, "case")?;
        let id = required(case.seed.as_ref(), "seed")?.case_id.parse()?;
        applied(&self.node, id, required(optional_position(case.ledger_position.clone())?, "ledger_position")?).await?;
        Ok(case)
    }

    async fn submit(&self, caller: &Grant, acts: Vec<Submission>) -> Result<Receipts> {
        let room =
            self.forwarding.clone().acquire_many_owned(acts.iter().map(Submission::bytes).sum::<usize>() as u32).await;
        let acts_sent: Vec<_> =
            acts.iter().map(|act| act.draft.as_ref().ok().map(|draft| (draft.case, draft.act.id.clone()))).collect();
        let (reply, answer) = oneshot::channel();
        let reply = Box::new(move |results| {
            drop(room);
            _ = reply.send(results);
        });
        self.node.step(|replica, now| {
            replica.check_grant(caller, Purpose::Ledger, now).map(|()| replica.forward(acts, reply, now))
        })?;
        let (node, own) = (self.node.clone(), caller.actor.clone());
        Ok(Box::pin(async move {
            let results = answer.await.map_err(|_| node.store_failure())?;
            if !results.as_ref().is_ok_and(|results| results.iter().all(Result::is_ok)) {
                // A refusal may rest on a fork that is not durable yet.
                node.run(|_, _| Ok(())).await?;
            }
            let results = results?;
            let place = |(act, result): (Option<_>, &Result<Receipt>)| {
                act.zip(result.as_ref().ok()?.position).map(|((case, id), position)| (case, id, position))
            };
            let placed: Vec<_> = acts_sent.into_iter().zip(&results).filter_map(place).collect();
            let mut farthest = BTreeMap::<CaseId, Position>::new();
            for (case, _, position) in &placed {
                farthest.entry(*case).and_modify(|held| *held = (*position).max(*held)).or_insert(*position);
            }
            for (case, position) in farthest {
                applied(&node, case, position).await?;
            }
            for (case, id, position) in placed {
                let plan = node.step(|replica, _| {
                    replica.base().store.plan(case, (position.index - 1).max(-1), position.index, 0)
                })?;
                check_receipt(node.read(plan)?.first(), position, &id, &own)?;
            }
            Ok(results)
        }))
    }

    async fn list_invitations(
        &self,
        _: Grant,
        request: pb::ListInvitationsRequest,
    ) -> Result<pb::ListInvitationsResponse, Status> {
        let list = |mut manager: LedgerClient<_>| {
            let request = request.clone();
            async move { manager.list_invitations(request).await }
        };
        Ok(self.pass_on(list).await?)
    }
}
