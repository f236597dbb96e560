//! Reading across a caller's cases: `ListCases` and `ListInvitations`.

use std::ops::ControlFlow;

use caseledger_ledger::{CaseStore, Core, Reader};
use caseledger_proto as pb;
use caseledger_shared::{
    chain::{ActorId, CaseId},
    refusal::Result,
    require,
};

use prost::Message;

use super::{
    backend::Backend,
    present::{Detail, present_case, present_invitations},
};
use crate::runtime::Node;

const PAGE_SIZE_DEFAULT: usize = 100;
const PAGE_SIZE_MAX: usize = 1000;
/// A page ends with the case that takes it past this.
const PAGE_BYTES: usize = 512 << 10;
/// How many cases are listed and loaded at a time.
pub(super) const STRIDE: usize = 32;

/// Up to 1,000 of `items`, and the token of the last one if more follow.
pub fn page_of<T>(items: impl IntoIterator<Item = T>, token: impl Fn(&T) -> String) -> (Vec<T>, String) {
    let mut items = items.into_iter();
    let page: Vec<_> = items.by_ref().take(PAGE_SIZE_MAX).collect();
    let next = items.next().and(page.last()).map(token).unwrap_or_default();
    (page, next)
}

/// Up to this many of an actor's cases after a token, each with its own.
pub(super) type Listing = fn(&CaseStore, &ActorId, &str, usize) -> Result<Vec<(String, CaseId)>>;

/// What `show` makes of each case. The cases are loaded with no lock held, and shown a slice at a time.
pub(super) async fn show_each<C: Core, T>(
    node: &Node<C>,
    cases: &[CaseId],
    mut show: impl FnMut(&mut Reader<'_, C>, CaseId) -> Result<ControlFlow<T>>,
) -> Result<Option<T>> {
    node.warm(cases.iter().copied()).await;
    let mut cases = cases.iter();
    while cases.len() > 0 {
        let step = |core: &mut Reader<'_, C>, _| {
            let slice = core.ledger().store.begin_slice();
            while slice.has_room(&core.ledger().store)
                && let Some(case) = cases.next()
            {
                if let ControlFlow::Break(end) = show(core, *case)? {
                    return Ok(Some(end));
                }
            }
            Ok(None)
        };
        if let Some(end) = node.read(step).await? {
            return Ok(Some(end));
        }
        tokio::task::yield_now().await;
    }
    Ok(None)
}

/// A page of what `show` makes of the cases that are listed, and the token of the next. The token names only a case
/// that was shown.
async fn page<C: Core, T: Message>(
    node: &Node<C>,
    (actor, listing): (&ActorId, Listing),
    (size, token): (u32, String),
    show: impl Fn(&mut Reader<'_, C>, CaseId) -> Result<Option<T>>,
) -> Result<(Vec<T>, String)> {
    let is_token = token.is_empty() || token.len() == 48 && token.bytes().all(|byte| byte.is_ascii_hexdigit());
    require!(is_token, BadRequest, "`page_token` must be the `next_page_token` of the page before");
    let size = if size == 0 { PAGE_SIZE_DEFAULT } else { PAGE_SIZE_MAX.min(size as usize) };
    let (mut items, mut bytes, mut after, mut last_shown) = (Vec::new(), 0, token, String::new());
    loop {
        let listed = node.read(|core, _| listing(&core.ledger().store, actor, &after, STRIDE)).await?;
        let (tokens, cases): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
        let mut tokens = tokens.into_iter();
        let add = |core: &mut Reader<'_, C>, case| {
            after = tokens.next().unwrap_or_default();
            let Some(item) = show(core, case)? else { return Ok(ControlFlow::Continue(())) };
            if items.len() == size || bytes >= PAGE_BYTES {
                return Ok(ControlFlow::Break(()));
            }
            bytes += item.encoded_len();
            items.push(item);
            last_shown.clone_from(&after);
            Ok(ControlFlow::Continue(()))
        };
        match show_each(node, &cases, add).await? {
            Some(()) => return Ok((items, last_shown)),
            None if cases.len() < STRIDE => return Ok((items, String::new())),
            None => {}
        }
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
        let found = node.read(|core, _| core.ledger().store.find_cases_of(actor, &request.query, PAGE_SIZE_DEFAULT));
        let (found, mut cases, mut bytes) = (Vec::from_iter(found.await?), Vec::new(), 0);
        let add = |core: &mut Reader<'_, B::Core>, case| {
            cases.extend(show(core, case)?.inspect(|case| bytes += case.encoded_len()));
            // Two are enough to show that the query is ambiguous.
            Ok(if bytes < PAGE_BYTES || cases.len() < 2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        show_each(node, &found, add).await?;
        return Ok(pb::ListCasesResponse { cases, next_page_token: String::new() });
    }
    let (cases, next_page_token) =
        page(node, (actor, CaseStore::cases_of), (request.page_size, request.page_token), show).await?;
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
    let (parts, next_page_token) =
        page(node, (actor, CaseStore::cases_asking), (request.page_size, request.page_token), show).await?;
    let mut response = pb::ListInvitationsResponse { next_page_token, ..Default::default() };
    for part in parts {
        response.invitations.extend(part.invitations);
        response.ended_embargoes.extend(part.ended_embargoes);
    }
    Ok(response)
}
