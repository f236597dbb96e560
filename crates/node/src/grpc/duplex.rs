//! Serving a stream that receives and sends independently.

use std::pin::pin;

use futures_util::{Stream, StreamExt};
use tokio_util::task::AbortOnDropHandle;

use crate::call_error::CallError;

/// The messages of `sending`, while `receiving` runs in a task of its own. A failure of either ends both. The end of
/// the input does not, since grpcurl closes its side when it has sent all.
pub fn duplex<T>(
    receiving: impl Future<Output = Result<(), CallError>> + Send + 'static,
    sending: impl Stream<Item = Result<T, CallError>>,
) -> impl Stream<Item = Result<T, CallError>> {
    let receiving = AbortOnDropHandle::new(tokio::spawn(receiving));
    async_stream::stream! {
        let failure = async {
            match receiving.await {
                Ok(Err(failure)) => failure,
                _ => std::future::pending().await,
            }
        };
        let (mut failure, mut sending) = (pin!(failure), pin!(sending));
        loop {
            tokio::select! {
                biased;
                failure = &mut failure => break yield Err(failure),
                message = sending.next() => match message {
                    Some(message) => yield message,
                    None => break,
                },
            }
        }
    }
}
