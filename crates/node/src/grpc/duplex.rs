//! Serving a stream that receives and sends independently.

use caseledger_shared::refusal::Result;
use tokio::sync::mpsc;
use tonic::{Response, Status};

use crate::call_error::{Answer, CallError, ResponseStream};

pub type Responses<T> = mpsc::Sender<Result<T, Status>>;

/// Runs `serve` in a task of its own, until it returns or the caller goes away. Its error is the call's status.
pub fn duplex<T: Send + 'static, F>(serve: impl FnOnce(Responses<T>) -> F) -> Answer<ResponseStream<T>>
where
    F: Future<Output = Result<(), CallError>> + Send + 'static,
{
    let (responses, mut sent) = mpsc::channel(1);
    let serving = serve(responses.clone());
    tokio::spawn(async move {
        tokio::select! {
            served = serving => if let Err(CallError(status)) = served {
                _ = responses.send(Err(status)).await;
            },
            () = responses.closed() => {}
        }
    });
    Ok(Response::new(Box::pin(futures_util::stream::poll_fn(move |context| sent.poll_recv(context)))))
}
