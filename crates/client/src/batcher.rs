//! Joining concurrent submits into batches on one stream.
//!
//! A message takes the acts that are waiting when the stream has room for it, and waits for no more. So a lone act
//! leaves at once, and many writers share the cost of each message and of each sync.

use caseledger_proto::{self as pb, convert::to_status, ledger_client::LedgerClient, submit_result::Outcome};
use caseledger_shared::{messages::BATCH_ACTS_MAX, refusal::Result};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::dial::Authorized;

/// A message ends with the act that takes it past this.
const BATCH_BYTES: usize = 256 << 10;

type Reply = oneshot::Sender<Result<pb::SubmitResponse, Status>>;
type Waiting = (pb::SubmitRequest, Reply);

/// Its task ends, and closes the stream, when it is dropped.
pub(crate) struct Batcher(mpsc::Sender<Waiting>);

fn ended() -> Status {
    Status::unavailable("the stream of acts has ended")
}

impl Batcher {
    pub fn start(mut ledger: LedgerClient<Authorized>) -> Self {
        let (sender, mut queue) = mpsc::channel(BATCH_ACTS_MAX);
        tokio::spawn(async move {
            // A stream is opened for the first act, and again for the first one after a failure.
            while let Some(first) = queue.recv().await {
                let (in_flight, mut replies) = mpsc::unbounded_channel();
                let (requests, sent) = mpsc::channel(1);
                let failure = tokio::select! {
                    biased;
                    () = send(first, &mut queue, &requests, in_flight) => return,
                    received = receive(&mut ledger, sent, &mut replies) => received.err().unwrap_or_else(ended),
                };
                while let Ok(reply) = replies.try_recv() {
                    _ = reply.send(Err(failure.clone()));
                }
            }
        });
        Self(sender)
    }

    pub async fn submit(&self, act: pb::SubmitRequest) -> Result<pb::SubmitResponse, Status> {
        let (reply, answer) = oneshot::channel();
        self.0.send((act, reply)).await.map_err(|_| ended())?;
        answer.await.map_err(|_| ended())?
    }
}

/// Returns when no act can come any more.
async fn send(
    mut first: Waiting,
    queue: &mut mpsc::Receiver<Waiting>,
    requests: &mpsc::Sender<pb::SubmitStreamRequest>,
    in_flight: mpsc::UnboundedSender<Reply>,
) {
    loop {
        let (act, reply) = first;
        _ = in_flight.send(reply);
        let Ok(room) = requests.reserve().await else {
            // The receiving side is about to learn why the stream has gone.
            return std::future::pending().await;
        };
        let mut bytes = act.encoded_len();
        let mut acts = vec![act];
        while bytes < BATCH_BYTES
            && let Ok((act, reply)) = queue.try_recv()
        {
            bytes += act.encoded_len();
            acts.push(act);
            _ = in_flight.send(reply);
        }
        room.send(pb::SubmitStreamRequest { acts });
        let Some(next) = queue.recv().await else { return };
        first = next;
    }
}

/// Results come in the order of their acts.
async fn receive(
    ledger: &mut LedgerClient<Authorized>,
    requests: mpsc::Receiver<pb::SubmitStreamRequest>,
    replies: &mut mpsc::UnboundedReceiver<Reply>,
) -> Result<(), Status> {
    let mut responses = ledger.submit_stream(ReceiverStream::new(requests)).await?.into_inner();
    while let Some(response) = responses.message().await? {
        for result in response.results {
            let reply = replies.try_recv().map_err(|_| Status::internal("the node has sent more results than acts"))?;
            _ = reply.send(match result.outcome {
                Some(Outcome::Receipt(receipt)) => Ok(receipt),
                Some(Outcome::Refusal(refusal)) => Err(to_status(refusal.into())),
                None => Err(Status::internal("the node has sent an empty result")),
            });
        }
    }
    Ok(())
}
