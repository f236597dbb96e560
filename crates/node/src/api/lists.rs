//! Reading across a caller's cases: `ListCases`, `ListInvitations` and `WatchCases`.

use std::sync::Arc;

use caseledger_ledger::{Core, Reader};
use caseledger_proto as pb;
use caseledger_shared::{
    chain::{ActorId, CaseId, Position},
    refusal::Result,
    require,
};
use foldhash::HashMap;
use futures_util::Stream;
use prost::Message;

use super::{
    backend::Backend,
    present::{Detail, present_case, present_invitations},
};
use crate::{call_error::CallError, runtime::Node};

const PAGE_SIZE_DEFAULT: usize = 100;
const PAGE_SIZE_MAX: usize = 1000;
/// A page ends with the case that takes it past this.
const PAGE_BYTES: usize = 512 << 10;
/// How many cases are looked at under the lock at a time.
const STRIDE: usize = 128;

/// Up to 1,000 of `items`, and the token of the last one if more follow.
pub fn page_of<T>(items: impl IntoIterator<Item = T>, token: impl Fn(&T) -> String) -> (Vec<T>, String) {
    let mut items = items.into_iter();
    let page: Vec<_> = items.by_ref().take(PAGE_SIZE_MAX).collect();
    let next = items.next().and(page.last()).map(token).unwrap_or_default();
    (page, next)
}

/// A page of what `show` makes of the actor's cases, and the token of the next. The token names only a case that was
/// shown.
async fn page<C: Core, T: Message>(
    node: &Node<C>,
    actor: &ActorId,
    (size, token): (u32, String),
    show: impl Fn(&mut Reader<'_, C>, CaseId) -> Result<Option<T>>,
) -> Result<(Vec<T>, String)> {
    let is_token = token.is_empty() || token.len() == 48 && token.bytes().all(|byte| byte.is_ascii_hexdigit());
    require!(is_token, BadRequest, "`page_token` must be the `next_page_token` of the page before");
    let size = if size == 0 { PAGE_SIZE_DEFAULT } else { PAGE_SIZE_MAX.min(size as usize) };
    let (mut items, mut bytes, mut after, mut last_shown) = (Vec::new(), 0, token, String::new());
    loop {
        let next_token = node.read(|core, _| {
            let cases = core.ledger().store.cases_of(actor, &after, STRIDE)?;
            let is_last = cases.len() < STRIDE;
            for (token, case) in cases {
                if let Some(item) = show(core, case)? {
                    if items.len() == size || bytes >= PAGE_BYTES {
                        return Ok(Some(std::mem::take(&mut last_shown)));
                    }
                    bytes += item.encoded_len();
                    items.push(item);
                    last_shown.clone_from(&token);
                }
                after = token;
            }
            Ok(is_last.then(String::new))
        });
        if let Some(token) = next_token.await? {
            return Ok((items, token));
        }
        tokio::task::yield_now().await;
    }
}

pub(crate) async fn list_cases<B: Backend>(
    backend: &B,
    actor: &ActorId,
    request: pb::ListCasesRequest,
) -> Result<pb::ListCasesResponse> {
    let node = backend.node();
    node.check_caught_up()?;
    let filter = request.filter();
    let show = |core: &mut Reader<'_, B::Core>, case| {
        if core.try_view(case, actor)?.is_none() {
            return Ok(None);
        }
        let is_wanted = |case: &pb::Case| {
            filter == pb::CaseFilter::Unspecified || case.closed == (filter == pb::CaseFilter::Closed)
        };
        let mut shown = present_case(core, case, actor, Detail::Listed)?;
        if backend.upstream().is_some() {
            // A replica's own state stops at the cut-off too.
            shown.present_embargo = None;
        }
        Ok(is_wanted(&shown).then_some(shown))
    };
    if !request.query.trim().is_empty() {
        let found = node.read(|core, _| {
            let (mut cases, mut bytes) = (Vec::new(), 0);
            for case in core.ledger().store.find_cases_of(actor, &request.query, PAGE_SIZE_DEFAULT)? {
                // Two are enough to show that the query is ambiguous.
                if (bytes < PAGE_BYTES || cases.len() < 2)
                    && let Some(case) = show(core, case)?
                {
                    bytes += case.encoded_len();
                    cases.push(case);
                }
            }
            Ok(cases)
        });
        return Ok(pb::ListCasesResponse { cases: found.await?, next_page_token: String::new() });
    }
    let (cases, next_page_token) = page(node, actor, (request.page_size, request.page_token), show).await?;
    Ok(pb::ListCasesResponse { cases, next_page_token })
}

/// Only the manager can answer this: a replica holds nothing of a case that its actor has not joined.
pub async fn list_invitations<C: Core>(
    node: &Node<C>,
    actor: &ActorId,
    request: pb::ListInvitationsRequest,
) -> Result<pb::ListInvitationsResponse> {
    let show = |core: &mut Reader<'_, C>, case| {
        let shown = present_invitations(core, case, actor)?;
        Ok((shown.encoded_len() > 0).then_some(shown))
    };
    let (parts, next_page_token) = page(node, actor, (request.page_size, request.page_token), show).await?;
    let mut response = pb::ListInvitationsResponse { next_page_token, ..Default::default() };
    for part in parts {
        response.invitations.extend(part.invitations);
        response.ended_embargoes.extend(part.ended_embargoes);
    }
    Ok(response)
}

pub(crate) fn watch_cases<C: Core>(
    node: Arc<Node<C>>,
    actor: ActorId,
) -> impl Stream<Item = Result<pb::WatchCasesResponse, CallError>> {
    async_stream::try_stream! {
        let mut batches = node.watchers.all();
        // A case that moves only beyond the caller's cut-off must not show that it moved.
        let mut shown = HashMap::<CaseId, Position>::default();
        // Where a walk through all the caller's cases has got to, if one is under way.
        let mut walk = Some(String::new());
        loop {
            let cases: Arc<[CaseId]> = match walk.take() {
                Some(after) => {
                    let cases = node.read(|core, _| core.ledger().store.cases_of(&actor, &after, STRIDE)).await?;
                    walk = cases.last().map(|(token, _)| token.clone());
                    cases.into_iter().map(|(_, case)| case).collect()
                }
                None => batches.recv().await.unwrap_or_else(|_| {
                    walk = Some(String::new());
                    Arc::default()
                }),
            };
            let cut_offs = node.read(|core, _| cases.iter().map(|case| Ok(core.try_view(*case, &actor)?.map(|view| view.cut_off()))).collect::<Result<Vec<_>>>()).await?;
            for (case, position) in cases.iter().zip(cut_offs) {
                if let Some(position) = position.filter(|position| shown.insert(*case, *position) != Some(*position)) {
                    yield pb::WatchCasesResponse { case_id: case.to_string(), ledger_position: Some(position.into()) };
                }
            }
        }
    }
}
