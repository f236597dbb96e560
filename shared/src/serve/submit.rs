//! `Submit` and `SubmitStream`: acts are parsed here, off the lock, and handed on in batches.

use std::sync::Arc;

use caseledger_proto::{self as pb, submit_request::Body};
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use prost::Message;
use tonic::{Status, Streaming};

use super::{
    Stream, Writes, explain_undecoded,
    payload::struct_to_json,
    process::random_uuid,
    wire::{entry_to_wire, required, results_to_wire},
};
use crate::{
    case::Draft,
    chain::{ActorId, CaseId, Standing, Time},
    core::Core,
    protocol::{BATCH_ACTS_MAX, Receipt, Submission},
    refusal,
    refusal::Result,
    trust::Grant,
};

/// A batch ends with the act that takes it past this, so that it stays in the processor's cache from parse to log.
const BATCH_BYTES: usize = 128 << 10;
const _: () = assert!(BATCH_BYTES / Submission::OVERHEAD_BYTES <= BATCH_ACTS_MAX);
/// How many of a stream's batches may await their receipts.
const BATCHES_IN_FLIGHT: usize = 16;
const MISSED_ENTRIES_MAX: i32 = 100;
const MISSED_BYTES_MAX: usize = 1 << 20;

/// One result per act of a batch, or the failure that leaves them all unknown.
pub type Receipts = BoxFuture<'static, Result<Vec<Result<Receipt>>>>;

pub fn parse_submission(case: &str, activity: Result<String>, sender: &ActorId, now: Time) -> Submission {
    let id = case.parse::<CaseId>();
    let case = id.as_ref().ok().copied();
    Submission {
        case,
        draft: id.and_then(|id| Draft::parse(id, &activity?, sender, now, random_uuid)),
        stamped_by_node: false,
    }
}

fn parse(request: pb::SubmitRequest, sender: &ActorId, now: Time) -> Submission {
    let activity = required(request.body, "activity").and_then(|body| match body {
        Body::ActivityJson(text) => Ok(text),
        Body::Activity(object) => struct_to_json(&object),
    });
    parse_submission(&request.case_id, activity, sender, now)
}

pub(super) async fn one(writes: &impl Writes, caller: Grant, request: pb::SubmitRequest) -> Result<pb::SubmitResponse> {
    let (exact, act) = (request.exact, parse(request, &caller.actor, writes.node().time()));
    let own_stamp = act.draft.as_ref().ok().and_then(|draft| Some((draft.case, draft.act.stamp?)));
    let receipt = writes.submit(&caller, vec![act]).await?.await?.pop();
    let receipt =
        receipt.ok_or_else(|| refusal!(ManagerAway, "the manager gave no result; retry with the same id"))??;
    let lag = own_stamp.zip(receipt.position).filter(|_| receipt.standing == Some(Standing::Lag));
    let mut response = pb::SubmitResponse::from(receipt);
    if let Some(((case, stamp), own)) = lag {
        let through = (own.index - 1).min(stamp.index.saturating_add(MISSED_ENTRIES_MAX));
        // The act is in the ledger whatever happens here, so its receipt goes out even if the entries cannot.
        let plan =
            writes.node().run(|core, _| core.base().store.plan(case, stamp.index, through, MISSED_BYTES_MAX)).await;
        let missed = plan.and_then(|plan| writes.node().read(plan)).unwrap_or_default();
        let mut bytes = 0;
        let fits = |entry: &pb::CaseLedgerEntry| {
            bytes += entry.encoded_len();
            bytes <= MISSED_BYTES_MAX
        };
        response.missed = missed.into_iter().map(|entry| entry_to_wire(entry, exact)).take_while(fits).collect();
    }
    Ok(response)
}

pub(super) fn many<W: Writes>(
    writes: Arc<W>,
    caller: Grant,
    mut requests: Streaming<pb::Packed>,
) -> Stream<pb::SubmitStreamResponse> {
    let batches = async_stream::try_stream! {
        let (mut batch, mut bytes, mut time) = (Vec::new(), 0, Time::default());
        let mut acts = pb::Packed::default().items();
        let ended = loop {
            let is_ready = bytes < BATCH_BYTES && match acts.next() {
                Some(Ok(request)) => {
                    time = if batch.is_empty() { writes.node().time() } else { time };
                    let act = parse(request, &caller.actor, time);
                    bytes += act.bytes();
                    batch.push(act);
                    continue;
                }
                Some(Err(status)) => break Err(status),
                None => {
                    // An idle stream does not hold on to its last message.
                    acts = pb::Packed::default().items();
                    true
                }
            };
            // A batch takes in what has already arrived, and waits for nothing.
            let next = match batch.is_empty() {
                true => Some(requests.next().await),
                false => is_ready.then(|| requests.next().now_or_never()).flatten(),
            };
            match next {
                Some(Some(Ok(request))) => acts = request.items(),
                Some(end) => break end.transpose().map(drop),
                None => {
                    bytes = 0;
                    yield writes.submit(&caller, std::mem::take(&mut batch)).await?;
                }
            }
        };
        if !batch.is_empty() {
            yield writes.submit(&caller, batch).await?;
        }
        ended.map_err(explain_undecoded)?;
    };
    // A failure takes its place in line, so that the acts before it still get their results.
    let answers = batches.map(async |receipts: Result<Receipts, Status>| {
        Ok(pb::SubmitStreamResponse { results: results_to_wire(receipts?.await?) })
    });
    Box::pin(answers.buffered(BATCHES_IN_FLIGHT))
}
