//! A call's request and response, each held to its actor's quota as it flows.

use std::{
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, ready},
    time::Instant,
};

use caseledger_ledger::Core;
use caseledger_shared::{refusal::Result, require};
use futures_util::{FutureExt, future::BoxFuture};
use http_body::Frame;
use prost::bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Status, body::Body};

use super::{HEAVY_WORK, Quota, SMALL_BYTES, UNSENT_BYTES_MAX};
use crate::{
    call_error::{status_of, too_large},
    runtime::Node,
};

type Next = Poll<Option<Result<Frame<Bytes>, Status>>>;

/// A request, whose large messages are taken in only as the actor's quota and the disk allow.
pub(super) struct Arriving<C> {
    body: Body,
    node: Arc<Node<C>>,
    quota: Arc<Quota>,
    message_bytes_max: usize,
    /// What has come of the next message's five-byte prefix, and what is left of the present message.
    prefix: Vec<u8>,
    left: usize,
    turn: Option<BoxFuture<'static, Option<OwnedSemaphorePermit>>>,
    room: Option<OwnedSemaphorePermit>,
    buffer: Option<OwnedSemaphorePermit>,
}

impl<C: Core> Arriving<C> {
    pub fn new(body: Body, node: Arc<Node<C>>, quota: Arc<Quota>, message_bytes_max: usize) -> Self {
        Self { body, node, quota, message_bytes_max, prefix: Vec::new(), left: 0, turn: None, room: None, buffer: None }
    }

    fn follow(&mut self, mut data: &[u8]) -> Result<()> {
        loop {
            let of_message = self.left.min(data.len());
            (self.left, data) = (self.left - of_message, &data[of_message..]);
            if self.left == 0 {
                (self.room, self.turn) = (None, None);
            }
            let Some(part) = data.split_off(..data.len().min(5 - self.prefix.len())).filter(|part| !part.is_empty())
            else {
                return Ok(());
            };
            self.prefix.extend(part);
            if let [_, a, b, c, d] = self.prefix[..] {
                self.prefix.clear();
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                if self.left > self.message_bytes_max {
                    return Err(too_large(self.message_bytes_max));
                }
                if self.left > self.buffer.as_ref().map_or(SMALL_BYTES, OwnedSemaphorePermit::num_permits) {
                    self.buffer = None;
                    self.buffer = self.quota.buffered.clone().try_acquire_many_owned(self.left as u32).ok();
                    require!(
                        self.buffer.is_some(),
                        RateLimited,
                        "this actor's open calls hold over 128 MiB of large messages; close some"
                    );
                }
                if self.left > SMALL_BYTES {
                    let (node, room) =
                        (self.node.clone(), self.quota.arriving.clone().acquire_many_owned(self.left as u32));
                    self.turn = Some(async move { node.room().then(|()| room).await.ok() }.boxed());
                }
            }
        }
    }
}

impl<C: Core> http_body::Body for Arriving<C> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Next {
        if let Some(turn) = &mut self.turn {
            (self.room, self.turn) = (ready!(turn.poll_unpin(context)), None);
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            self.follow(data).map_err(status_of)?;
        }
        Poll::Ready(frame)
    }
}

/// Bytes that count against their actor until the connection has let go of them.
struct Unsent(Bytes, Arc<Quota>);

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        if self.1.unsent.fetch_sub(self.0.len(), Ordering::Relaxed) > UNSENT_BYTES_MAX {
            self.1.sent.notify_waiters();
        }
    }
}

/// A response, which makes nothing more while too much of its actor's is unread.
pub(super) struct Leaving {
    body: Body,
    quota: Arc<Quota>,
    turn: Option<BoxFuture<'static, ()>>,
    line: Option<BoxFuture<'static, Option<OwnedSemaphorePermit>>>,
    _call: OwnedSemaphorePermit,
}

impl Leaving {
    pub fn new(body: Body, quota: Arc<Quota>, call: OwnedSemaphorePermit) -> Self {
        Self { body, quota, turn: None, line: None, _call: call }
    }
}

impl http_body::Body for Leaving {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Next {
        while self.turn.is_some() || self.quota.is_backed_up() {
            // Its place in line must not wait with it.
            self.line = None;
            let quota = self.quota.clone();
            let wait = async move {
                let sent = quota.sent.notified();
                if quota.is_backed_up() {
                    sent.await;
                }
            };
            ready!(self.turn.get_or_insert_with(|| wait.boxed()).poll_unpin(context));
            self.turn = None;
        }
        let _working = match &mut self.line {
            Some(line) => ready!(line.poll_unpin(context)),
            None => None,
        };
        let (began, frame) = (Instant::now(), Pin::new(&mut self.body).poll_frame(context));
        self.line = (began.elapsed() > HEAVY_WORK).then(|| {
            let place = self.quota.working.clone().acquire_owned();
            place.then(async |place| tokio::task::yield_now().map(|()| place.ok()).await).boxed()
        });
        let frame = ready!(frame);
        let count = |data: Bytes| {
            if data.len() <= SMALL_BYTES {
                return data;
            }
            self.quota.unsent.fetch_add(data.len(), Ordering::Relaxed);
            Bytes::from_owner(Unsent(data, self.quota.clone()))
        };
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(count))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
