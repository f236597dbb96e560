//! `WatchCases`: where each of a caller's cases stands, and what it is asked in them.

use std::{ops::ControlFlow, sync::Arc};

use caseledger_ledger::{CaseStore, Core, Reader};
use caseledger_proto::{self as pb, WatchSubject};
use caseledger_shared::{
    chain::{ActorId, CaseId, Hash},
    refusal::Result,
    timing::TICK,
};
use foldhash::HashMap;
use futures_util::{Stream, StreamExt, stream};
use prost::Message;

use super::{
    backend::Backend,
    lists::{Listing, STRIDE, show_each},
    present::present_invitations,
};
use crate::{call_error::CallError, runtime::Node};

/// What to report of one case, if anything.
type Look<C> = fn(&mut Reader<'_, C>, CaseId, &ActorId) -> Result<Option<pb::WatchCasesResponse>>;

fn position<C: Core>(
    core: &mut Reader<'_, C>,
    case: CaseId,
    actor: &ActorId,
) -> Result<Option<pb::WatchCasesResponse>> {
    let ledger_position = core.try_view(case, actor)?.map(|view| view.cut_off().into());
    Ok(ledger_position.is_some().then(|| pb::WatchCasesResponse { ledger_position, ..about(case) }))
}

fn asked<C: Core>(core: &mut Reader<'_, C>, case: CaseId, actor: &ActorId) -> Result<Option<pb::WatchCasesResponse>> {
    Ok(Some(pb::WatchCasesResponse { asked: Some(present_invitations(core, case, actor)?), ..about(case) }))
}

fn about(case: impl ToString) -> pb::WatchCasesResponse {
    pb::WatchCasesResponse { case_id: case.to_string(), ..Default::default() }
}

/// All that there is at first, then a message with `caught_up`, and then each case that moves. It makes the reports of
/// `at_once` cases before it sends them.
fn follow<C: Core>(
    node: Arc<Node<C>>,
    actor: ActorId,
    (listing, look, at_once): (Listing, Look<C>, usize),
) -> impl Stream<Item = Result<pb::WatchCasesResponse, CallError>> {
    async_stream::try_stream! {
        let watch = node.watch_actor(&actor);
        // Where the walk through all the cases has got to, until it is over.
        let mut walk = Some(String::new());
        let mut is_early = node.is_catching_up();
        loop {
            let cases: Vec<_> = match walk.take() {
                Some(after) => {
                    let cases = node.read(|core, _| listing(&core.ledger().store, &actor, &after, STRIDE)).await?;
                    walk = cases.last().map(|(token, _)| token.clone());
                    if walk.is_none() && !is_early {
                        yield pb::WatchCasesResponse { caught_up: true, ..Default::default() };
                    }
                    cases.into_iter().map(|(_, case)| case).collect()
                }
                // A replica that was catching up goes through its cases once more before it says that it has shown all.
                None if is_early && !node.is_catching_up() => {
                    (walk, is_early) = (Some(String::new()), false);
                    continue;
                }
                None if is_early => tokio::time::timeout(TICK, watch.moved(STRIDE)).await.unwrap_or_default(),
                None => watch.moved(STRIDE).await,
            };
                        for cases in cases.chunks(at_once) {
                let mut responses = Vec::new();
                let add = |core: &mut Reader<'_, C>, case| {
                    responses.extend(look(core, case, &actor)?);
                    Ok(ControlFlow::<()>::Continue(()))
                };
                show_each(&node, cases, add).await?;
                for response in responses {
                    yield response;
                }
            }
        }
    }
}

/// Passes on only what has changed. A case that moves only beyond the caller's cut-off must not show that it moved.
///
/// A source may start over, as a replica's does with each link. What it then no longer reports is over.
fn changes(
    source: impl Stream<Item = Result<pb::WatchCasesResponse, CallError>>,
) -> impl Stream<Item = Result<pb::WatchCasesResponse, CallError>> {
    async_stream::try_stream! {
        // For each case: the hash of what was last reported, and the round of the source that last had it.
        let mut shown = HashMap::<CaseId, (Hash, u32)>::default();
        let mut round = 0;
        for await response in source {
            let response: pb::WatchCasesResponse = response?;
            if response == pb::WatchCasesResponse::default() {
                round += 1;
            } else if response.caught_up {
                for (case, _) in shown.extract_if(|_, (_, last_round)| *last_round != round).collect::<Vec<_>>() {
                    yield pb::WatchCasesResponse { asked: Some(Default::default()), ..about(case) };
                }
                yield response;
            } else {
                let (case, hash) = (response.case_id.parse::<CaseId>()?, Hash::of(&[&response.encode_to_vec()]));
                let is_news = match response.asked == Some(Default::default()) {
                    true => shown.remove(&case).is_some(),
                    false => shown.insert(case, (hash, round)).is_none_or(|(before, _)| before != hash),
                };
                if is_news {
                    yield response;
                }
            }
        }
    }
}

pub(crate) fn watch_cases<B: Backend>(
    backend: &B,
    actor: ActorId,
    request: pb::WatchCasesRequest,
) -> impl Stream<Item = Result<pb::WatchCasesResponse, CallError>> + use<B> {
    let (node, mut sources) = (backend.node(), Vec::new());
    if request.subject() != WatchSubject::Invitations {
        sources.push(changes(follow(node.clone(), actor.clone(), (CaseStore::cases_of, position, STRIDE))).boxed());
    }
    if request.subject() != WatchSubject::Unspecified {
        sources.push(match backend.upstream() {
            Some(manager) => changes(manager.watch_invitations().map(Ok)).boxed(),
            None => changes(follow(node.clone(), actor, (CaseStore::cases_asking, asked, 1))).boxed(),
        });
    }
    let mut behind: Vec<_> = (0..sources.len()).collect();
    let numbered = sources.into_iter().enumerate().map(|(number, source)| source.map(move |next| (number, next)));
    stream::select_all(numbered).filter_map(move |(number, next)| {
        let is_wanted = !next.as_ref().is_ok_and(|response| response.caught_up) || {
            let was_last = behind == [number];
            behind.retain(|other| *other != number);
            was_last && request.report_caught_up
        };
        std::future::ready(is_wanted.then_some(next))
    })
}
