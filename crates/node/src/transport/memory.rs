//! The node's memory budget. A large message needs room in it, and in its holder's part of it, before it is taken in
//! or made. Small ones never wait.
//!
//! Whoever waits for room ends the calls that have held theirs for too long.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use caseledger_proto::MESSAGE_BYTES_MAX;
use caseledger_shared::{
    refusal::Result,
    require,
    timing::{SILENCE_MAX, on_slowest_link},
};
use foldhash::HashMap;
use futures_util::future::AbortHandle;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};

use super::task::current_call;

/// Messages up to this size are bounded well enough by the number of calls. Calls with no token take no larger one.
pub(crate) const SMALL_BYTES: usize = 32 << 10;
/// One holder's part, of messages that are being taken in and of those that have not left.
const ARRIVING_BYTES_MAX: usize = 2 * MESSAGE_BYTES_MAX;
const LEAVING_BYTES_MAX: usize = 32 << 20;
/// Of one holder's messages that have arrived, this much is worked on at once, so others' writes wait behind no more.
const WORKING_BYTES_MAX: usize = 4 << 20;
/// The node has so many parts. An actor's calls and its links are two holders, and must leave one.
const NODE_PARTS: usize = 3;
/// A stream that waits has a full window, or a finished answer, in memory. So only this many may.
const WAITING_MAX: usize = 128;
/// Each holder has this many places, whatever the others do.
const WAITING_ASSURED: usize = 8;
/// A holder may take its time over this much of its answers: the largest that there is.
const UNHURRIED_BYTES: usize = 4 << 20;
/// Any more that it leaves unread for this long count as stalled.
const STALLED_AFTER: Duration = Duration::from_secs(2);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// A call that waits for room stops looking while its answers go unread. It may be given room all the same, so after
/// this long it counts as stalled.
const UNATTENDED_AFTER: Duration = Duration::from_secs(10);

struct Pool {
    size: usize,
    free: Semaphore,
    /// Each call that has room here, and when it counts as stalled.
    calls: Mutex<HashMap<u64, (AbortHandle, Instant)>>,
    next_id: AtomicU64,
}

/// Bytes of one pool.
struct Share {
    pool: Arc<Pool>,
    bytes: usize,
    id: u64,
}

impl Pool {
    fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, free: Semaphore::new(size), calls: Mutex::default(), next_id: AtomicU64::new(0) })
    }

    fn used(&self) -> usize {
        self.size - self.free.available_permits()
    }

    async fn take(self: &Arc<Self>, bytes: usize, call: &AbortHandle) -> Share {
        let mut share = Share { pool: self.clone(), bytes: 0, id: self.next_id.fetch_add(1, Ordering::Relaxed) };
        let mut turn = std::pin::pin!(self.free.acquire_many(bytes as u32));
        let permit = loop {
            share.stall_at(call, Instant::now() + UNATTENDED_AFTER);
            match timeout(LOOK_INTERVAL, &mut turn).await {
                Ok(permit) => break permit.expect("a pool is never closed"),
                Err(_) => self.end_a_stalled_call(),
            }
        };
        permit.forget();
        share.bytes = bytes;
        // Its call may have to wait for another pool next, which watches over it meanwhile.
        self.calls.lock().remove(&share.id);
        share
    }

    fn end_a_stalled_call(&self) {
        let calls = self.calls.lock();
        let stalled = calls.values().filter(|(call, stalls_at)| !call.is_aborted() && *stalls_at <= Instant::now());
        if let Some((call, _)) = stalled.min_by_key(|(_, stalls_at)| *stalls_at) {
            call.abort();
        }
    }
}

impl Share {
    fn stall_at(&self, call: &AbortHandle, time: Instant) {
        self.pool.calls.lock().insert(self.id, (call.clone(), time));
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.calls.lock().remove(&self.id);
        self.pool.free.add_permits(self.bytes);
    }
}

/// The node's memory for large messages, or one holder's part of it.
pub(crate) struct Budget {
    arriving: Arc<Pool>,
    leaving: Arc<Pool>,
    working: Arc<Pool>,
    waiting: AtomicUsize,
}

impl Budget {
    pub fn of_node() -> Arc<Self> {
        Self::of_parts(NODE_PARTS)
    }

    pub fn of_holder() -> Arc<Self> {
        Self::of_parts(1)
    }

    fn of_parts(parts: usize) -> Arc<Self> {
        let [arriving, leaving, working] =
            [ARRIVING_BYTES_MAX, LEAVING_BYTES_MAX, WORKING_BYTES_MAX].map(|bytes| Pool::new(parts * bytes));
        Arc::new(Self { arriving, leaving, working, waiting: AtomicUsize::new(0) })
    }

    pub fn used(&self) -> usize {
        self.arriving.used() + self.leaving.used()
    }
}

/// A place among the calls that wait, at the node and at the holder.
pub(super) struct Waiting([Arc<Budget>; 2]);

impl Waiting {
    /// Refuses a call that is one too many.
    pub fn check(&self) -> Result<()> {
        let [own, all] = self.0.each_ref().map(|budget| budget.waiting.load(Ordering::Relaxed));
        require!(
            own <= WAITING_ASSURED || all <= WAITING_MAX,
            RateLimited,
            "too many messages wait for this node's memory; send fewer at once, and retry with the same ids"
        );
        Ok(())
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        for budget in &self.0 {
            budget.waiting.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

/// The memory of one message. It is given back when this is dropped.
#[derive(Default)]
pub struct Room {
    shares: Option<[Share; 2]>,
    working: Option<Share>,
    /// When a message that is arriving got its room.
    granted_at: Option<Instant>,
    _unsent: Option<watch::Receiver<()>>,
}

impl Room {
    /// The same bytes, which keep the room until the connection has let go of them.
    pub(crate) fn fill(self, bytes: Bytes) -> Bytes {
        struct Filled {
            bytes: Bytes,
            _room: Room,
        }
        impl AsRef<[u8]> for Filled {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        if self.shares.is_some() { Bytes::from_owner(Filled { bytes, _room: self }) } else { bytes }
    }
}

/// One call's way to the budget.
#[derive(Clone)]
pub struct Memory(Arc<CallMemory>);

struct CallMemory {
    own: Arc<Budget>,
    node: Arc<Budget>,
    /// An actor's replicas may all be behind one slow line, so a link is never hurried.
    is_link: bool,
    call: AbortHandle,
    /// Each room for an answer has a receiver.
    unsent: watch::Sender<()>,
}

pub fn memory_of<T>(request: &tonic::Request<T>) -> Memory {
    request.extensions().get::<Memory>().expect("the middleware gives every call its memory").clone()
}

impl Memory {
    pub(crate) fn of_current_call(own: Arc<Budget>, node: Arc<Budget>, is_link: bool) -> Self {
        Self(Arc::new(CallMemory { own, node, is_link, call: current_call(), unsent: watch::Sender::new(()) }))
    }

    /// For a message that has begun to arrive. Tell [`Memory::note_arrived`] how it goes on.
    pub(super) async fn room_to_receive(&self, bytes: usize) -> Room {
        let CallMemory { own, node, call, .. } = &*self.0;
        let shares = [own.arriving.take(bytes, call).await, node.arriving.take(bytes, call).await];
        Room { granted_at: Some(Instant::now()), ..self.hold(shares, SILENCE_MAX) }
    }

    /// A message earns time by the bytes that have come, not by those that it claims.
    pub(super) fn note_arrived(&self, room: &Room, bytes: usize) {
        if let Some((shares, granted_at)) = room.shares.as_ref().zip(room.granted_at) {
            let stalls_at = granted_at + SILENCE_MAX + on_slowest_link(bytes);
            shares.iter().for_each(|share| share.stall_at(&self.0.call, stalls_at));
        }
    }

    /// For a message that has arrived whole. A link works on one at a time anyway.
    pub(super) async fn wait_to_work(&self, room: &mut Room) {
        if let Some([arrived, _]) = room.shares.as_ref().filter(|_| !self.0.is_link) {
            let share = self.0.own.working.take(arrived.bytes.min(WORKING_BYTES_MAX), &self.0.call).await;
            // At a replica, the work includes passing it on.
            share.stall_at(&self.0.call, Instant::now() + SILENCE_MAX + on_slowest_link(arrived.bytes));
            room.working = Some(share);
        }
    }

    /// For an answer that is about to be made.
    pub async fn room_to_send(&self, bytes: usize) -> Room {
        if bytes <= SMALL_BYTES {
            return Room::default();
        }
        let bytes = bytes.min(MESSAGE_BYTES_MAX);
        let shares =
            [self.0.own.leaving.take(bytes, &self.0.call).await, self.0.node.leaving.take(bytes, &self.0.call).await];
        let is_unhurried = self.0.is_link || self.0.own.leaving.used() <= UNHURRIED_BYTES;
        let patience = STALLED_AFTER + if is_unhurried { on_slowest_link(bytes) } else { Duration::ZERO };
        Room { _unsent: Some(self.0.unsent.subscribe()), ..self.hold(shares, patience) }
    }

    /// For an answer that has been made already.
    pub(crate) async fn keep_until_sent(&self, answer: Bytes) -> Result<Bytes> {
        if answer.len() <= SMALL_BYTES {
            return Ok(answer);
        }
        let waiting = self.wait();
        waiting.check()?;
        Ok(self.room_to_send(answer.len()).await.fill(answer))
    }

    /// Returns once the connection has let go of the call's large answers. Send no trailers before that: after them a
    /// stream can no longer be ended, however long its bytes stay unread.
    pub(crate) async fn all_sent(&self) {
        self.0.unsent.closed().await;
    }

    pub(super) fn wait(&self) -> Waiting {
        Waiting([&self.0.own, &self.0.node].map(|budget| {
            budget.waiting.fetch_add(1, Ordering::Relaxed);
            budget.clone()
        }))
    }

    fn hold(&self, shares: [Share; 2], patience: Duration) -> Room {
        shares.iter().for_each(|share| share.stall_at(&self.0.call, Instant::now() + patience));
        Room { shares: Some(shares), ..Room::default() }
    }
}
