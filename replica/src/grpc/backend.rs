//! A replica's side of `Ledger`'s writes: forwarded, and answered once this replica has applied them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use caseledger_client::{
    dial::Authorized,
    is_passing,
    system::{now, random_uuid},
};
use caseledger_ledger::{Core, Purpose};
use caseledger_node::{Backend, Node, Receipts, Upstream};
use caseledger_proto::{
    self as pb, MESSAGE_BYTES_MAX,
    convert::{optional_position, refusal_of, required},
    ledger_client::LedgerClient,
};
use caseledger_shared::{
    chain::{CaseId, Position},
    identity::Grant,
    messages::{Receipt, Submission},
    refusal,
    refusal::Result,
    require,
    timing::{ANSWER_WAIT_MAX, REDIAL},
};
use futures_util::{StreamExt, TryFutureExt, stream::BoxStream};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};
use tonic::Status;

use super::Service;
use crate::core::{Replica, check_receipt};

/// Waits until this replica holds the position durably.
async fn applied(node: &Node<Replica>, case: CaseId, position: Position) -> Result<()> {
    let (mut watch, deadline) = (node.watch(case), now().uptime + ANSWER_WAIT_MAX);
    while !node.read(|replica, _| replica.role().holds(case, position)).await? {
        require!(
            !node.peek(|replica, now| replica.gives_up(deadline, now)),
            ManagerAway,
            "the manager has committed entry {} of {case}, but this replica has not applied it; see this replica's status",
            position.index
        );
        _ = timeout(Duration::from_secs(1), watch.moved()).await;
    }
    Ok(())
}

impl Service {
    /// Makes a call on the manager that is safe to repeat. It is repeated once, since a link may end just as it is
    /// renewed.
    pub(super) async fn pass_on<T, F>(&self, call: impl Fn(LedgerClient<Authorized>) -> F) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let (mut is_repeat, _awaited) = (false, self.link.await_answer());
        loop {
            let (link, channel) = self.link.channel().await?;
            let client = LedgerClient::new(channel).max_decoding_message_size(MESSAGE_BYTES_MAX);
            let answer = tokio::select! {
                answer = call(client) => answer,
                () = self.link.ended(link) => Err(Status::unavailable("the link has ended")),
            };
            let status = match answer {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => status,
            };
            // It is the link's token that the manager judged, not the caller's.
            match refusal_of(&status).filter(|_| status.code() != tonic::Code::Unauthenticated) {
                Some(refusal) => return Err(refusal),
                None if std::mem::replace(&mut is_repeat, true) => {
                    return Err(refusal!(
                        ManagerAway,
                        "the link to the manager failed; retry, with the same id for a write"
                    ));
                }
                None if is_passing(&status) && refusal_of(&status).is_none() => self.link.renew(link),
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

    fn watch_invitations(&self) -> BoxStream<'static, pb::WatchCasesResponse> {
        let request = pb::WatchCasesRequest { subject: pb::WatchSubject::Invitations.into(), report_caught_up: true };
        let link = self.link.clone();
        Box::pin(async_stream::stream! {
            loop {
                if let Ok((id, channel)) = link.channel().await {
                    yield pb::WatchCasesResponse::default();
                    let mut manager = LedgerClient::new(channel).max_decoding_message_size(MESSAGE_BYTES_MAX);
                    let responses = async { manager.watch_cases(request).await.map(tonic::Response::into_inner) };
                    for await response in responses.try_flatten_stream().take_until(link.ended(id)) {
                        // A manager of release 0.1 sends positions, whatever it is asked.
                        let Ok(response @ pb::WatchCasesResponse { ledger_position: None, .. }) = response else { break };
                        yield response;
                    }
                }
                sleep(REDIAL.longest).await;
            }
        })
    }
}

#[tonic::async_trait]
impl Backend for Service {
    type Core = Replica;

    fn node(&self) -> &Arc<Node<Replica>> {
        &self.node
    }

    fn upstream(&self) -> Option<&dyn Upstream> {
        Some(self)
    }

    async fn create_case(&self, _: Grant, mut request: pb::CreateCaseRequest) -> Result<pb::Case> {
        if request.id.is_empty() {
            request.id = random_uuid().urn().to_string();
        }
        let create = |mut manager: LedgerClient<_>| {
            let request = request.clone();
            async move { manager.create_case(request).await }
        };
        let case = required(self.pass_on(create).await?.case, "case")?;
        let id = required(case.seed.as_ref(), "seed")?.case_id.parse()?;
        self.node.peek(|replica, now| replica.role().ask_for(id, now));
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
        self.node.peek(|replica, now| {
            replica.check_grant(caller, Purpose::Ledger, now).map(|()| replica.role().forward(acts, reply, now))
        })?;
        let (node, own) = (self.node.clone(), caller.actor.clone());
        Ok(Box::pin(async move {
            let results = answer.await.map_err(|_| node.store_failure())?;
            if !results.as_ref().is_ok_and(|results| results.iter().all(Result::is_ok)) {
                // A refusal may rest on a fork that is not durable yet.
                node.read(|_, _| Ok(())).await?;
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
                let plan = node.peek(|replica, _| {
                    let view = replica.try_view(case, &own)?;
                    view.map(|mut view| view.plan((position.index - 1).max(-1), position.index, 0)).transpose()
                })?;
                let entries = plan.map(|plan| node.read_entries(plan)).transpose()?.unwrap_or_default();
                check_receipt(entries.first(), position, &id, &own)?;
            }
            Ok(results)
        }))
    }

    async fn list_invitations(
        &self,
        _: Grant,
        request: pb::ListInvitationsRequest,
    ) -> Result<pb::ListInvitationsResponse> {
        let list = |mut manager: LedgerClient<_>| {
            let request = request.clone();
            async move { manager.list_invitations(request).await }
        };
        self.pass_on(list).await
    }
}
