//! The `Replica` service.

use std::ops::Bound;

use caseledger_ledger::{Core, Reader};
use caseledger_node::{Answer, ResponseStream, caller, memory_of, page_of, respond, respond_with_pages};
use caseledger_proto::{
    self as pb,
    convert::{announced, entries_to_wire, required},
    deliver_request::Item,
};
use caseledger_shared::{
    case::not_found,
    chain::{CaseId, Now, Seed},
    refusal::{Reason, Result},
};
use tonic::Request;

use super::Service;
use crate::core::{CaseStatus, Condition, Counters, LinkState, Outcome, Replica};

/// How many cases are looked at under the lock at a time.
const CASES_AT_ONCE: usize = 128;

#[tonic::async_trait]
impl pb::node::replica_server::Replica for Service {
    type ReadSetAsideStream = ResponseStream<pb::ReadSetAsideResponse>;

    async fn deliver(&self, request: Request<pb::DeliverRequest>) -> Answer<pb::DeliverResponse> {
        respond(async {
            caller(&request)?.check_may_write()?;
            let (outcome, tail) = match required(request.into_inner().item, "seed` or `entry")? {
                Item::Seed(seed) => {
                    let seed = Seed::try_from(seed)?;
                    let case = seed.case;
                    self.node.commit(|replica, now| Ok((replica.receive_seed(seed, now)?, replica.tail(case)?))).await?
                }
                Item::Entry(entry) => {
                    let (case, entry) = (entry.case_id.parse()?, announced(entry)?);
                    if let Err((_, malformed)) = &entry
                        && malformed.reason != Reason::BadHash
                    {
                        return Err(malformed.clone().into());
                    }
                    self.node
                        .commit(|replica, now| Ok((replica.receive_entry(entry, now)?, replica.tail(case)?)))
                        .await?
                }
            };
            let (outcome, detail) = match outcome {
                Outcome::Applied => (pb::Outcome::Applied, String::new()),
                Outcome::AlreadyStored => (pb::Outcome::AlreadyStored, String::new()),
                Outcome::Buffered => (pb::Outcome::Held, String::new()),
                Outcome::Dropped => (pb::Outcome::Dropped, String::new()),
                Outcome::Conflicts => (pb::Outcome::Conflicts, String::new()),
                Outcome::Forked => (pb::Outcome::Forked, String::new()),
                Outcome::False(fault) => (pb::Outcome::BadHash, fault.message),
                Outcome::Refused(refusal) => (pb::Outcome::Refused, refusal.message),
            };
            Ok(pb::DeliverResponse { outcome: outcome.into(), ledger_position: tail.map(Into::into), detail })
        })
        .await
    }

    async fn follow_manager(&self, request: Request<pb::FollowManagerRequest>) -> Answer<pb::FollowManagerResponse> {
        respond(async {
            caller(&request)?.check_may_write()?;
            let case = request.get_ref().case_id.parse()?;
            self.node.commit(|replica, now| replica.follow_manager(case, now)).await?;
            Ok(pb::FollowManagerResponse {})
        })
        .await
    }

    async fn get_status(&self, request: Request<pb::GetStatusRequest>) -> Answer<pb::GetStatusResponse> {
        respond(async {
            let request = request.into_inner();
            let given = |id: &String| Some(id).filter(|id| !id.is_empty()).map(|id| id.parse::<CaseId>()).transpose();
            let (only, after) = (given(&request.case_id)?, given(&request.page_token)?);
            let catching_up = self.node.is_catching_up();
            let (mut status, cases) =
                self.node.read(|replica, now| status(replica, only, after, request.troubled_only, now)).await?;
            for some in cases.chunks(CASES_AT_ONCE) {
                self.node.warm(some.iter().copied()).await;
                let show = |replica: &mut Reader<'_, Replica>, _| {
                    some.iter()
                        .map(|case| replica.role().case_status(*case).map(case_to_wire))
                        .collect::<Result<Vec<_>>>()
                };
                status.cases.extend(self.node.read(show).await?);
            }
            Ok(pb::GetStatusResponse { catching_up, ..status })
        })
        .await
    }

    async fn read_set_aside(&self, request: Request<pb::ReadSetAsideRequest>) -> Answer<Self::ReadSetAsideStream> {
        let node = self.node.clone();
        respond_with_pages(async_stream::try_stream! {
            let (actor, memory) = (caller(&request)?.actor, memory_of(&request));
            let case: CaseId = request.into_inner().case_id.parse()?;
            let mut after = String::new();
            while let Some((token, plan)) = node.read(|replica, _| replica.view(case, &actor)?.plan_set_aside(&after)).await? {
                after = token;
                let room = memory.room_to_send(plan.wire_bytes()).await;
                yield (pb::ReadSetAsideResponse { entries: entries_to_wire(node.read_entries(plan)?, false) }, room);
            }
        })
    }
}

/// With the cases that the page is still to be filled with.
fn status(
    replica: &mut Reader<'_, Replica>,
    only: Option<CaseId>,
    after: Option<CaseId>,
    troubled_only: bool,
    now: Now,
) -> Result<(pb::GetStatusResponse, Vec<CaseId>)> {
    let range = match only {
        Some(case) => (Bound::Included(case), Bound::Included(case)),
        None => (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded),
    };
    let (cases, next_page_token) = match troubled_only {
        true => page_of(replica.troubled_cases(range), CaseId::to_string),
        false => page_of(replica.cases(range), CaseId::to_string),
    };
    if let Some(case) = only.filter(|_| cases.is_empty() && !troubled_only) {
        return Err(not_found(case));
    }
    let (link, link_error) = match replica.link_state() {
        LinkState::Connecting => (pb::LinkState::Connecting, String::new()),
        LinkState::Connected => (pb::LinkState::Connected, String::new()),
        LinkState::Down(failure) => (pb::LinkState::Down, failure.clone()),
    };
    let Counters { buffered, rejects, faults, repairs } = replica.counters();
    let status = pb::GetStatusResponse {
        node_id: replica.ledger().node.to_string(),
        link: link.into(),
        link_error,
        link_warning: replica.link_warning(now).unwrap_or_default(),
        catching_up: false,
        cases: Vec::new(),
        next_page_token,
        entries_held: buffered,
        rejects,
        faults,
        repairs,
        buffer_bytes: replica.buffer_bytes() as u64,
        clock_warning: replica.clock_warning().unwrap_or_default().into(),
    };
    Ok((status, cases))
}

fn case_to_wire(status: CaseStatus) -> pb::CaseStatus {
    let (state, detail) = match status.condition {
        Condition::Following => (pb::CaseCondition::Following, String::new()),
        Condition::AwaitingSeed => (pb::CaseCondition::AwaitingSeed, String::new()),
        Condition::Gap => (pb::CaseCondition::Gap, String::new()),
        Condition::Stuck(reason) => (pb::CaseCondition::Stuck, reason),
        Condition::Forked(evidence) => (pb::CaseCondition::Forked, evidence),
        Condition::Disputed(reason) => (pb::CaseCondition::Disputed, reason),
        Condition::Damaged(what) => (pb::CaseCondition::Damaged, what),
        Condition::ClocksDiffer(how) => (pb::CaseCondition::ClocksDiffer, how),
        Condition::ManagerRecovering => (pb::CaseCondition::ManagerRecovering, String::new()),
        Condition::Split => (pb::CaseCondition::Split, String::new()),
        Condition::UnknownToManager => (pb::CaseCondition::UnknownToManager, String::new()),
    };
    let set_aside = status.set_aside.into_iter();
    pb::CaseStatus {
        case_id: status.case.to_string(),
        ledger_position: status.tail.map(Into::into),
        held: status.buffered.try_into().ok(),
        state: state.into(),
        detail,
        set_aside: set_aside
            .map(|run| pb::SetAside { first_index: Some(run.first_index), last: Some(run.last.into()) })
            .collect(),
    }
}
