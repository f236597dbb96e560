//! Reading one case: `GetCase` and `Replay`.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use caseledger_proto as pb;
use tokio::time::timeout;

use super::{
    Node, Stream,
    case_view::{Detail, case_view},
    wire::{entry_to_wire, index_and_hash, required},
    words::is_cut_off,
};
use crate::{
    chain::{ActorId, CaseId, Hash, Position},
    core::{Core, Service},
    refusal,
    refusal::{Reason, Result},
    require,
    store::Store,
};

/// How much one message of entries holds, or one entry if that is more. As `Struct`s they still fit in 4 MiB.
pub const PAGE_BYTES: usize = 256 << 10;

const CATCH_UP_WAIT: Duration = Duration::from_secs(10);
/// A read at a replica goes on without the manager after this long.
const MANAGER_WAIT: Duration = Duration::from_secs(2);

/// A replica's way to ask its manager.
#[tonic::async_trait]
pub trait Upstream: Send + Sync {
    /// The case as the manager shows it to the replica's actor.
    async fn get_case(&self, case: CaseId) -> Result<pb::Case>;
}

/// Checks that the chain that `actor` may see holds the position.
fn check_held(store: &mut Store, case: CaseId, actor: &ActorId, (index, hash): (i32, Option<Hash>)) -> Result<()> {
    let (_, horizon) = store.visible(case, actor)?;
    require!(index <= horizon.index, PastTail, "entry {index} is past this node's tail, which is {horizon}");
    if let Some(hash) = hash {
        require!(
            store.holds(case, Position { index, hash })?,
            PositionNotHeld,
            "this node has another hash at entry {index}: the two chains have split; replay from the start"
        );
    }
    Ok(())
}

/// Waits until the chain that `actor` may see reaches the position. A replica also waits for the case itself.
async fn reach<C: Core>(node: &Node<C>, case: CaseId, actor: &ActorId, position: (i32, Option<Hash>)) -> Result<()> {
    let mut watch = node.watch(case);
    loop {
        match node.run(|core, _| check_held(&mut core.base().store, case, actor, position)).await {
            Err(refusal) if refusal.reason == Reason::PastTail => {}
            Err(refusal) if refusal.reason == Reason::CaseNotFound && C::SERVICE == Service::Replica => {}
            checked => return checked,
        }
        watch.moved().await;
    }
}

pub async fn get_case<C: Core>(node: &Node<C>, actor: &ActorId, request: pb::GetCaseRequest) -> Result<pb::Case> {
    let case = request.case_id.parse()?;
    if let Some(position) = &request.min_position {
        reach(node, case, actor, index_and_hash(position)?).await?;
    }
    let manager = node.upstream.get().and_then(Weak::upgrade);
    if let Some(manager) = manager.as_ref().filter(|_| request.current) {
        let catch_up = async {
            let tail = required(manager.get_case(case).await?.ledger_position, "ledger_position")?;
            reach(node, case, actor, index_and_hash(&tail)?).await
        };
        let too_slow = || refusal!(ManagerAway, "this replica has not caught up with the manager; see its status");
        timeout(CATCH_UP_WAIT, catch_up).await.map_err(|_| too_slow())??;
    }
    let mut shown = node.run(|core, _| case_view(core, case, actor, Detail::Whole)).await?;
    if let Some(manager) = manager.filter(|_| is_cut_off(&shown, actor)) {
        match timeout(MANAGER_WAIT, manager.get_case(case)).await {
            Ok(Ok(managers)) => shown.present_embargo = managers.present_embargo,
            _ => shown.warnings.push("The manager cannot be asked how the embargo stands now.".into()),
        }
    }
    Ok(shown)
}

pub(super) fn replay<C: Core>(
    node: Arc<Node<C>>,
    actor: ActorId,
    request: pb::ReplayRequest,
) -> Result<Stream<pb::Packed>> {
    let case: CaseId = request.case_id.parse()?;
    let start = request.after.as_ref().map(index_and_hash).transpose()?.unwrap_or((-1, None));
    let limit = if request.limit == 0 { i32::MAX } else { start.0.saturating_add_unsigned(request.limit) };
    Ok(Box::pin(async_stream::try_stream! {
        let mut watch = node.watch(case);
        // Someone who has read further elsewhere is early at a replica. At the manager there is no further.
        if request.follow && request.after.is_some() && C::SERVICE == Service::Replica {
            reach(&node, case, &actor, start).await?;
        }
        let (generation, tail) = node.run(|core, _| {
            let store = &mut core.base().store;
            check_held(store, case, &actor, start)?;
            store.visible(case, &actor).map(|(case, horizon)| (case.generation, horizon.index))
        }).await?;
        let (mut after, last, mut is_first) = (start.0, if request.follow { limit } else { limit.min(tail) }, true);
        while is_first || after < last {
            let (plan, horizon) = node.run(|core, _| {
                let store = &mut core.base().store;
                if store.case(case)?.is_some_and(|case| case.generation != generation) {
                    return Err(refusal!(HistoryReplaced, "a repair has replaced entries of this case; replay it from the start"));
                }
                let (_, horizon) = store.visible(case, &actor)?;
                Ok((store.plan(case, after, last.min(horizon.index), PAGE_BYTES)?, horizon))
            }).await?;
            if std::mem::take(&mut is_first) || !plan.is_empty() {
                after = plan.through();
                let mut page = pb::Packed::new(&pb::ReplayResponse { entries: Vec::new(), ledger_position: Some(horizon.into()) }, plan.bytes() * 5 / 4);
                node.read_each(plan).try_for_each(|entry| entry.map(|entry| page.push(&entry_to_wire(entry, request.exact))))?;
                yield page;
            }
            if after >= horizon.index && after < last {
                watch.moved().await;
            }
        }
    }))
}
