//! Keeps one actor from taking a node's memory or time from the others.

mod bodies;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bodies::{Arriving, Leaving};
use foldhash::HashMap;
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tonic::body::Body;

use super::{MESSAGE_BYTES_MAX, Node, auth::GUARDED_PATHS, page::SIGNED_IN_PATHS, process::now};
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
        let response =
            next(request.map(|body| Body::new(Arriving::new(body, node, quota.clone(), message_bytes_max)))).await;
        Ok(match call {
            Some(call) => response.map(|body| Body::new(Leaving::new(body, quota, call))),
            None => response,
        })
    }
}
