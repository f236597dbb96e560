//! `Submit` and `SubmitStream`: acts are parsed here, off the lock, and handed on in batches.

use std::sync::Arc;

use caseledger_client::system::random_uuid;
use caseledger_proto::{
    self as pb,
    convert::{entry_to_wire, required, results_to_wire, struct_to_json},
    submit_request::Body,
};
use caseledger_shared::{
    chain::{ActorId, Standing, Time},
    identity::Grant,
    messages::{BATCH_ACTS_MAX, Submission},
    refusal,
    refusal::Result,
};
use futures_util::{FutureExt, Stream, StreamExt};
use prost::Message;

use super::{
    backend::{Backend, Receipts},
    pages::Pages,
};
use crate::{
    call_error::{CallError, count_refusal},
    transport::Incoming,
};

/// A batch ends with the act that takes it past this, so that it stays in the processor's cache from parse to log.
const BATCH_BYTES: usize = 128 << 10;
const _: () = assert!(BATCH_BYTES / Submission::OVERHEAD_BYTES <= BATCH_ACTS_MAX);
/// How many of a stream's batches may await their receipts.
const BATCHES_IN_FLIGHT: usize = 16;
const MISSED_ENTRIES_MAX: i32 = 100;
const MISSED_BYTES_MAX: usize = 1 << 20;

fn parse(request: pb::SubmitRequest, sender: &ActorId, now: Time) -> Submission {
    let activity = required(request.body, "activity").and_then(|body| match body {
        Body::ActivityJson(text) => Ok(text),
        Body::Activity(object) => struct_to_json(&object),
    });
    Submission::parse(&request.case_id, activity, sender, now, random_uuid)
}

pub(crate) async fn one(
    backend: &impl Backend,
    caller: Grant,
    request: pb::SubmitRequest,
) -> Result<pb::SubmitResponse> {
    let (exact, act) = (request.exact, parse(request, &caller.actor, backend.node().time()));
    let own_stamp = act.draft.as_ref().ok().and_then(|draft| Some((draft.case, draft.act.stamp?)));
    let receipt = backend.submit(&caller, vec![act]).await?.await?.pop();
    let receipt =
        receipt.ok_or_else(|| refusal!(ManagerAway, "the manager gave no result; retry with the same id"))??;
    let lag = own_stamp.zip(receipt.position).filter(|_| receipt.standing == Some(Standing::Lag));
    let mut response = pb::SubmitResponse::from(receipt);
    if let Some(((case, stamp), own)) = lag {
        let through = (own.index - 1).min(stamp.index.saturating_add(MISSED_ENTRIES_MAX));
        let mut bytes = 0;
        let take = |entry| {
            let entry = entry_to_wire(entry, exact);
            bytes += entry.encoded_len();
            response.missed.extend((bytes <= MISSED_BYTES_MAX).then_some(entry));
            bytes <= MISSED_BYTES_MAX
        };
        // The act is in the ledger, so its receipt goes out even if the entries cannot. Their failure has been logged.
        _ = Pages::new(backend.node(), case, &caller.actor, stamp.index, through).take_while(take).await;
    }
    Ok(response)
}

pub(crate) fn many<B: Backend>(
    backend: Arc<B>,
    caller: Grant,
    mut requests: Incoming,
) -> impl Stream<Item = Result<pb::SubmitStreamResponse, CallError>> {
    let batches = async_stream::try_stream! {
        let (mut batch, mut bytes, mut time) = (Vec::new(), 0, Time::default());
        let mut acts = pb::Packed::default().items();
        // Of the messages whose acts have not all been handed on.
        let mut rooms = Vec::new();
        let ended = loop {
            let is_ready = bytes < BATCH_BYTES && match acts.next() {
                Some(Ok(request)) => {
                    time = if batch.is_empty() { backend.node().time() } else { time };
                    let act = parse(request, &caller.actor, time);
                    bytes += act.bytes();
                    batch.push(act);
                    continue;
                }
                Some(Err(status)) => break Err(status.into()),
                None => {
                    // An idle stream does not hold on to its last message.
                    acts = pb::Packed::default().items();
                    true
                }
            };
            // A batch takes in what has already arrived, and waits for nothing.
            let next = match batch.is_empty() {
                true => {
                    rooms.clear();
                    Some(requests.next::<pb::Packed>().await)
                }
                false => is_ready.then(|| requests.next().now_or_never()).flatten(),
            };
            match next {
                Some(Ok(Some((request, room)))) => {
                    acts = request.items();
                    rooms.push(room);
                }
                Some(end) => break end.map(drop),
                None => {
                    bytes = 0;
                    let receipts = backend.submit(&caller, std::mem::take(&mut batch)).await?;
                    rooms.drain(..rooms.len().saturating_sub(1));
                    yield receipts;
                }
            }
        };
        if !batch.is_empty() {
            yield backend.submit(&caller, batch).await?;
        }
        ended?;
    };
    // A failure takes its place in line, so that the acts before it still get their results.
    let answers = batches.map(async |receipts: Result<Receipts, CallError>| {
        let results = receipts?.await?;
        results.iter().filter_map(|result| result.as_ref().err()).for_each(|refusal| count_refusal(refusal.reason));
        Ok(pb::SubmitStreamResponse { results: results_to_wire(results) })
    });
    answers.buffered(BATCHES_IN_FLIGHT)
}
