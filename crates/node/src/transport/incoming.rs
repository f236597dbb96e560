//! A request's messages, each taken in only once it has room.

use std::sync::Arc;

use caseledger_proto::decode_at_node;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prost::{Message, bytes::Bytes};
use tonic::{Status, Streaming, body::Body};

use super::{
    backlog::{Backlog, Listening},
    memory::{Memory, Room, SMALL_BYTES, Waiting},
};
use crate::call_error::{CallError, too_large};

/// A flag for compression, and the message's length.
pub(super) const PREFIX_BYTES: usize = 5;

pub struct Incoming {
    body: Body,
    memory: Memory,
    message_bytes_max: usize,
    /// What has arrived and has not been looked at.
    chunk: Bytes,
    /// The start of a message that spans chunks, and its room once its length is known.
    partial: Vec<u8>,
    room: Option<Room>,
    backlog: Option<Backlog>,
}

/// How the middleware hands a stream to its handler, past tonic.
#[derive(Clone)]
struct Handed(Arc<Mutex<Option<Incoming>>>);

/// The messages of a call that takes a stream.
pub fn incoming<T>(request: &tonic::Request<Streaming<T>>) -> Incoming {
    let handed = request.extensions().get::<Handed>().and_then(|handed| handed.0.lock().take());
    handed.expect("the middleware hands every stream on")
}

impl Incoming {
    pub(crate) fn new(body: Body, memory: Memory, message_bytes_max: usize) -> Self {
        Self { body, memory, message_bytes_max, chunk: Bytes::new(), partial: Vec::new(), room: None, backlog: None }
    }

    /// For a stream whose caller is told to retry, rather than have ever more of it wait.
    pub(crate) fn limit_backlog(&mut self) -> Arc<Listening> {
        self.backlog.insert(Backlog::new(self.memory.clone())).listening()
    }

    pub(crate) fn hand_on(self, extensions: &mut http::Extensions) {
        extensions.insert(Handed(Arc::new(Mutex::new(Some(self)))));
    }

    /// Keep the room until the message has been dealt with. Dropping the future loses nothing.
    pub async fn next<T: Message + Default + 'static>(&mut self) -> Result<Option<(T, Room)>, CallError> {
        let Some((bytes, room)) = self.next_with_prefix().await? else { return Ok(None) };
        Ok(Some((decode_at_node(&bytes[PREFIX_BYTES..])?, room)))
    }

    /// For a call that takes one message: that one with its prefix, once the request has ended.
    pub(crate) async fn only(mut self) -> Result<(Bytes, Room), CallError> {
        let first = self.next_with_prefix().await?.unwrap_or_default();
        while self.body.frame().await.transpose()?.is_some() {}
        Ok(first)
    }

    async fn next_with_prefix(&mut self) -> Result<Option<(Bytes, Room)>, CallError> {
        loop {
            let length = self.length()?;
            if let Some(length) = length {
                if self.room.is_none() {
                    self.room = Some(self.room_for(length - PREFIX_BYTES).await?);
                }
                self.room.iter().for_each(|room| self.memory.note_arrived(room, self.partial.len() + self.chunk.len()));
                let is_in_one_chunk = self.partial.is_empty() && self.chunk.len() >= length;
                if let Some(room) = self.room.as_mut().filter(|_| is_in_one_chunk || self.partial.len() == length) {
                    self.memory.wait_to_work(room).await;
                    let message = if is_in_one_chunk {
                        self.chunk.split_to(length)
                    } else {
                        std::mem::take(&mut self.partial).into()
                    };
                    return Ok(Some(message).zip(self.room.take()));
                }
            }
            if !self.chunk.is_empty() {
                let wanted = length.unwrap_or(PREFIX_BYTES) - self.partial.len();
                self.partial.reserve_exact(wanted);
                self.partial.extend_from_slice(&self.chunk.split_to(wanted.min(self.chunk.len())));
                continue;
            }
            let frame = match &mut self.backlog {
                // A message that has its room is not refused half way.
                Some(backlog) if self.room.is_none() => backlog.listen(self.body.frame()).await?,
                _ => self.body.frame().await,
            };
            match frame.transpose()? {
                Some(frame) => self.chunk = frame.into_data().unwrap_or_default(),
                None if self.partial.is_empty() => return Ok(None),
                None => return Err(Status::invalid_argument("the request ends within a message").into()),
            }
            if let Some(backlog) = &self.backlog {
                backlog.take_skipped_turn().await;
            }
        }
    }

    async fn room_for(&mut self, bytes: usize) -> Result<Room, CallError> {
        if bytes <= SMALL_BYTES {
            return Ok(Room::default());
        }
        let waiting = self.backlog.is_none().then(|| self.memory.wait());
        waiting.iter().try_for_each(Waiting::check)?;
        Ok(self.memory.room_to_receive(bytes).await)
    }

    /// Of the next message with its prefix, once that has arrived.
    fn length(&self) -> Result<Option<usize>, CallError> {
        let start = if self.partial.is_empty() { &self.chunk[..] } else { &self.partial };
        let Some([is_compressed, length @ ..]) = start.first_chunk::<PREFIX_BYTES>() else { return Ok(None) };
        match u32::from_be_bytes(*length) as usize {
            _ if *is_compressed != 0 => Err(Status::unimplemented("this node takes no compressed message").into()),
            length if length > self.message_bytes_max => Err(too_large(self.message_bytes_max).into()),
            length => Ok(Some(PREFIX_BYTES + length)),
        }
    }
}
