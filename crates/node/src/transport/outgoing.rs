//! A response's stream of messages. Each has bytes of its own, which go once it has been sent.

use std::{pin::pin, sync::Arc};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::StreamBody;
use parking_lot::Mutex;
use prost::{Message, bytes::Bytes};
use tonic::{Response, Status, body::Body};

use super::{incoming::PREFIX_BYTES, memory::Room};
use crate::call_error::{Answer, CallError};

/// All that tonic sees of a stream.
pub type ResponseStream<T> = stream::Empty<Result<T, Status>>;

/// Marks a response that is a stream. It carries the body past tonic.
#[derive(Clone)]
pub(crate) struct IsStream(Arc<Mutex<Body>>);

/// The whole of a streaming handler whose messages are small.
pub fn respond_with_stream<T: Message + 'static>(
    messages: impl Stream<Item = Result<T, CallError>> + Send + 'static,
) -> Answer<ResponseStream<T>> {
    respond_with_pages(messages.map_ok(|message| (message, Room::default())))
}

/// The whole of a streaming handler that takes room for each message before it makes it.
pub fn respond_with_pages<T: Message + 'static>(
    pages: impl Stream<Item = Result<(T, Room), CallError>> + Send + 'static,
) -> Answer<ResponseStream<T>> {
    let frames = async_stream::stream! {
        let mut encoded = pin!(pages.map_ok(|(message, room)| room.fill(encode(&message))));
        let status = loop {
            match encoded.next().await {
                Some(Ok(bytes)) => yield Ok(Frame::data(bytes)),
                Some(Err(CallError(status))) => break status,
                None => break Status::ok(""),
            }
        };
        yield trailers_of(&status);
    };
    let mut response = Response::new(stream::empty());
    response.extensions_mut().insert(IsStream(Arc::new(Mutex::new(Body::new(StreamBody::new(frames))))));
    Ok(response)
}

fn encode(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.push(0);
    bytes.extend((length as u32).to_be_bytes());
    message.encode_raw(&mut bytes);
    bytes.into()
}

/// The frame that ends a response with this status.
pub(crate) fn trailers_of(status: &Status) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
}

/// Puts a handler's stream in the place of the empty one that tonic has seen.
pub(crate) fn take_stream(response: http::Response<Body>) -> http::Response<Body> {
    match response.extensions().get::<IsStream>().map(|stream| std::mem::take(&mut *stream.0.lock())) {
        Some(body) => response.map(|_| body),
        None => response,
    }
}
