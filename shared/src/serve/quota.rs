//! Keeps one actor from taking a node's memory or time from the others.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use http_body::Frame;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tonic::{Status, body::Body};

use super::{MESSAGE_BYTES_MAX, Node, auth::GUARDED_PATHS, limits::too_large, page::SIGNED_IN_PATHS, process::now};
use crate::{
    chain::ActorId,
    core::{Allowance, Core},
    refusal::Result,
    require,
    trust::Grant,
};

/// Calls and streams that are open at once. Each replica has two.
const CALLS_MAX: usize = 512;
/// Calls a second, with a second's worth as the burst.
const CALL_RATE: u32 = 100_000;
/// Of large messages that are still arriving, and of answers that have not left. Past either, the actor's streams wait.
const ARRIVING_BYTES_MAX: usize = 2 * MESSAGE_BYTES_MAX;
const UNSENT_BYTES_MAX: usize = 32 << 20;
/// A stream's buffer stays as large as its largest message. Past this in all, a stream that would grow is ended.
const BUFFERED_BYTES_MAX: usize = 128 << 20;
/// A stream that has worked this long in one go waits in line with its actor's other such streams before it goes on. So
/// only a few of them stand between another actor's call and the processor.
const HEAVY_WORK: Duration = Duration::from_millis(1);
/// Messages up to this size are bounded well enough by the number of calls. Calls with no token take no larger one.
const SMALL_BYTES: usize = 32 << 10;

struct Quota {
    rate: Mutex<Allowance>,
    calls: Arc<Semaphore>,
    arriving: Arc<Semaphore>,
    buffered: Arc<Semaphore>,
    working: Arc<Semaphore>,
    unsent: AtomicUsize,
    sent: Notify,
}

impl Quota {
    fn new() -> Self {
        Self {
            rate: Mutex::new(Allowance::new(CALL_RATE, Duration::from_secs(1) / CALL_RATE)),
            calls: Arc::new(Semaphore::new(CALLS_MAX)),
            arriving: Arc::new(Semaphore::new(ARRIVING_BYTES_MAX)),
            buffered: Arc::new(Semaphore::new(BUFFERED_BYTES_MAX)),
            working: Arc::new(Semaphore::new(2 * tokio::runtime::Handle::current().metrics().num_workers())),
            unsent: AtomicUsize::new(0),
            sent: Notify::new(),
        }
    }

    fn is_backed_up(&self) -> bool {
        self.unsent.load(Ordering::Relaxed) > UNSENT_BYTES_MAX
    }

    fn admit(&self) -> Result<OwnedSemaphorePermit> {
        require!(
            self.rate.lock().take(now().uptime),
            RateLimited,
            "this actor is over the limit of {CALL_RATE} calls a second"
        );
        require!(
            !self.is_backed_up(),
            RateLimited,
            "this actor has left over 32 MiB of answers unread; read or close its streams"
        );
        let call = self.calls.clone().try_acquire_owned();
        call.map_err(|_| {
            crate::refusal!(RateLimited, "this actor has reached the limit of {CALLS_MAX} open calls and streams")
        })
    }
}

/// Calls with no token are counted by kind, so that holding one kind open keeps nobody from the others.
#[derive(PartialEq, Eq, Hash)]
enum Holder {
    Actor(ActorId),
    Kind(Option<&'static str>),
}

const HEALTH_PATH: &str = "/grpc.health.v1.Health/Check";
const OPEN_PATHS: [&str; 4] = ["/grpc.", GUARDED_PATHS, SIGNED_IN_PATHS, "/metrics"];

#[derive(Default)]
pub(super) struct Quotas(Mutex<HashMap<Holder, Arc<Quota>>>);

impl Quotas {
    /// Passes the call on to `next`, and holds its request and its response to its holder's quota.
    pub async fn limit<C: Core, F: Future<Output = Response<Body>>>(
        &self,
        node: Arc<Node<C>>,
        request: Request<Body>,
        next: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<Body>> {
        let path = request.uri().path();
        let (holder, message_bytes_max) = match request.extensions().get::<Grant>() {
            Some(grant) => (Holder::Actor(grant.actor.clone()), MESSAGE_BYTES_MAX),
            None => (Holder::Kind(OPEN_PATHS.into_iter().find(|open| path.starts_with(open))), SMALL_BYTES),
        };
        let quota = self.0.lock().entry(holder).or_insert_with(|| Arc::new(Quota::new())).clone();
        // Whatever others do, a health check is answered.
        let call = (path != HEALTH_PATH).then(|| quota.admit()).transpose()?;
        let (prefix, left, turn, room, buffer) = Default::default();
        let own = quota.clone();
        let arriving = |body| Arriving { body, node, quota: own, message_bytes_max, prefix, left, turn, room, buffer };
        let response = next(request.map(arriving).map(Body::new)).await;
        Ok(match call {
            Some(call) => response.map(|body| Body::new(Leaving { body, quota, turn: None, line: None, _call: call })),
            None => response,
        })
    }
}

type Next = Poll<Option<Result<Frame<Bytes>, Status>>>;

/// A request, whose large messages are taken in only as the actor's quota and the disk allow.
struct Arriving<C> {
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
            self.follow(data)?;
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
struct Leaving {
    body: Body,
    quota: Arc<Quota>,
    turn: Option<BoxFuture<'static, ()>>,
    line: Option<BoxFuture<'static, Option<OwnedSemaphorePermit>>>,
    _call: OwnedSemaphorePermit,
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
