//! Reading one case: `GetCase` and `Replay`.

use std::{sync::Arc, time::Duration};

use caseledger_ledger::CaseView;
use caseledger_proto::{
    self as pb,
    convert::{entry_to_wire, index_and_hash, required},
};
use caseledger_shared::{
    chain::{ActorId, CaseId, Hash, Position},
    refusal,
    refusal::{Reason, Result},
    require,
};
use caseledger_views::words::is_cut_off;
use futures_util::Stream;
use tokio::time::timeout;

use super::{
    backend::Backend,
    pages::Pages,
    present::{Detail, present_case},
};
use crate::{
    call_error::CallError,
    transport::{Memory, Room},
};

const CATCH_UP_WAIT: Duration = Duration::from_secs(10);
/// A read at a replica goes on without the manager after this long.
const MANAGER_WAIT: Duration = Duration::from_secs(2);

/// Checks that the chain that the caller may see holds the position.
fn check_held(view: &mut CaseView<'_>, (index, hash): (i32, Option<Hash>)) -> Result<()> {
    let cut_off = view.cut_off();
    require!(index <= cut_off.index, PastTail, "entry {index} is past this node's tail, which is {cut_off}");
    if let Some(hash) = hash {
        require!(
            view.holds(Position { index, hash })?,
            PositionNotHeld,
            "this node has another hash at entry {index}: the two chains have split; replay from the start"
        );
    }
    Ok(())
}

/// Waits until the chain that `actor` may see reaches the position. A replica also waits for the case itself.
async fn reach(backend: &impl Backend, case: CaseId, actor: &ActorId, position: (i32, Option<Hash>)) -> Result<()> {
    let node = backend.node();
    let mut watch = node.watch(case);
    loop {
        match node.read(|core, _| check_held(&mut core.view(case, actor)?, position)).await {
            Err(refusal) if matches!(refusal.reason, Reason::PastTail | Reason::CatchingUp) => {}
            Err(refusal) if refusal.reason == Reason::CaseNotFound && backend.upstream().is_some() => {}
            checked => return checked,
        }
        watch.moved().await;
    }
}

pub async fn get_case(backend: &impl Backend, actor: &ActorId, request: pb::GetCaseRequest) -> Result<pb::Case> {
    let case = request.case_id.parse()?;
    if let Some(position) = &request.min_position {
        reach(backend, case, actor, index_and_hash(position)?).await?;
    }
    let manager = backend.upstream();
    if let Some(manager) = manager.filter(|_| request.current) {
        let catch_up = async {
            let tail = required(manager.get_case(case).await?.ledger_position, "ledger_position")?;
            reach(backend, case, actor, index_and_hash(&tail)?).await
        };
        let too_slow = || refusal!(ManagerAway, "this replica has not caught up with the manager; see its status");
        timeout(CATCH_UP_WAIT, catch_up).await.map_err(|_| too_slow())??;
    }
    backend.node().warm([case].into_iter()).await;
    let is_early = backend.node().is_catching_up() && !request.current;
    let mut shown = backend.node().read(|core, _| present_case(core, case, actor, Detail::Whole)).await?;
    if is_early && shown.warnings.is_empty() {
        shown.warnings.push("This may be out of date: this replica is catching up with the manager.".into());
    }
    if manager.is_some() {
        // A replica's own state stops at the cut-off too.
        shown.present_embargo = None;
    }
    if let Some(manager) = manager.filter(|_| is_cut_off(&shown, actor)) {
        match timeout(MANAGER_WAIT, manager.get_case(case)).await {
            Ok(Ok(managers)) => shown.present_embargo = managers.present_embargo,
            _ => shown.warnings.push("The manager cannot be asked how the embargo stands now.".into()),
        }
    }
    Ok(shown)
}

pub(crate) fn replay(
    backend: Arc<impl Backend>,
    actor: ActorId,
    memory: Memory,
    request: pb::ReplayRequest,
) -> impl Stream<Item = Result<(pb::Packed, Room), CallError>> {
    async_stream::try_stream! {
        let case: CaseId = request.case_id.parse()?;
        let start = request.after.as_ref().map(index_and_hash).transpose()?.unwrap_or((-1, None));
        let limit = if request.limit == 0 { i32::MAX } else { start.0.saturating_add_unsigned(request.limit) };
        let node = backend.node();
        let mut watch = node.watch(case);
        // Someone who has read further elsewhere is early at a replica. At the manager there is no further.
        if request.follow && request.after.is_some() && backend.upstream().is_some() {
            reach(&*backend, case, &actor, start).await?;
        }
        let (generation, tail) = node.read(|core, _| {
            let mut view = core.view(case, &actor)?;
            check_held(&mut view, start)?;
            Ok((view.generation(), view.cut_off().index))
        }).await?;
        let last = if request.follow { limit } else { limit.min(tail) };
        let mut pages = Pages::new(node, case, &actor, start.0, last).of_generation(generation);
        // The first message goes out even with no entry, and tells the caller the tail.
        let mut is_first = true;
        while is_first || !pages.have_reached(last) {
            let (plan, cut_off) = pages.next().await?;
            if std::mem::take(&mut is_first) || !plan.is_empty() {
                let rest = pb::ReplayResponse { entries: Vec::new(), ledger_position: Some(cut_off.into()) };
                let room = memory.room_to_send(plan.wire_bytes()).await;
                let mut page = pb::Packed::new(&rest, plan.wire_bytes());
                node.read_each(plan).try_for_each(|entry| entry.map(|entry| page.push(&entry_to_wire(entry, request.exact))))?;
                yield (page, room);
            }
            if pages.have_reached(cut_off.index) && !pages.have_reached(last) {
                watch.moved().await;
            }
        }
    }
}
