//! Keeps one actor from taking a node's memory or time from the others.
//!
//! This file admits or refuses a call. `bodies` then holds its request and its response to the same quota as they flow.
//! Callers with no token share one quota for each kind of route. It leaves out the cost of a step under the core's
//! lock.

mod bodies;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use caseledger_client::system::now;
use caseledger_ledger::{Core, RateLimiter};
use caseledger_proto::MESSAGE_BYTES_MAX;
use caseledger_shared::{chain::ActorId, identity::Grant, refusal, refusal::Result, require};
use foldhash::HashMap;
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tonic::body::Body;

use self::bodies::{Arriving, Leaving};
use super::access::Access;
use crate::runtime::Node;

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
    rate: Mutex<RateLimiter>,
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
            rate: Mutex::new(RateLimiter::new(CALL_RATE, Duration::from_secs(1) / CALL_RATE)),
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

    fn admit(&self, now: Duration) -> Result<OwnedSemaphorePermit> {
        require!(self.rate.lock().take(now), RateLimited, "this actor is over the limit of {CALL_RATE} calls a second");
        require!(
            !self.is_backed_up(),
            RateLimited,
            "this actor has left over 32 MiB of answers unread; read or close its streams"
        );
        let call = self.calls.clone().try_acquire_owned();
        call.map_err(|_| {
            refusal!(RateLimited, "this actor has reached the limit of {CALLS_MAX} open calls and streams")
        })
    }
}

/// Calls with no token are counted by kind, so that holding one kind open keeps nobody from the others.
#[derive(PartialEq, Eq, Hash)]
enum Holder {
    Actor(ActorId),
    Kind(Access),
}

#[derive(Default)]
pub(crate) struct Quotas(Mutex<HashMap<Holder, Arc<Quota>>>);

impl Quotas {
    /// Passes the call on to `next`, and holds its request and its response to its holder's quota.
    pub async fn limit<C: Core, F: Future<Output = Response<Body>>>(
        &self,
        node: Arc<Node<C>>,
        access: Access,
        request: Request<Body>,
        next: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<Body>> {
        let (holder, message_bytes_max) = match request.extensions().get::<Grant>() {
            Some(grant) => (Holder::Actor(grant.actor.clone()), MESSAGE_BYTES_MAX),
            None => (Holder::Kind(access), SMALL_BYTES),
        };
        let quota = self.0.lock().entry(holder).or_insert_with(|| Arc::new(Quota::new())).clone();
        // Whatever others do, a health check is answered.
        let call = (access != Access::HealthCheck).then(|| quota.admit(now().uptime)).transpose()?;
        let response =
            next(request.map(|body| Body::new(Arriving::new(body, node, quota.clone(), message_bytes_max)))).await;
        Ok(match call {
            Some(call) => response.map(|body| Body::new(Leaving::new(body, quota, call))),
            None => response,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal_of(quota: &Quota, now: Duration) -> String {
        quota.admit(now).unwrap_err().message
    }

    #[tokio::test]
    async fn a_seconds_worth_of_calls_may_come_at_once_and_then_they_keep_to_the_rate() {
        let quota = Quota::new();
        for _ in 0..CALL_RATE {
            drop(quota.admit(Duration::ZERO).unwrap());
        }
        assert!(refusal_of(&quota, Duration::ZERO).contains("calls a second"));
        let later = Duration::from_millis(1);
        assert_eq!((0..1000).filter(|_| quota.admit(later).is_ok()).count(), CALL_RATE as usize / 1000);
    }

    #[tokio::test]
    async fn a_call_that_ends_makes_room_for_another() {
        let quota = Quota::new();
        let mut open: Vec<_> = (0..CALLS_MAX).map(|_| quota.admit(Duration::ZERO).unwrap()).collect();
        assert!(refusal_of(&quota, Duration::from_secs(60)).contains("512 open calls"));
        open.pop();
        assert!(quota.admit(Duration::from_secs(60)).is_ok());
    }

    #[tokio::test]
    async fn unread_answers_keep_new_calls_out() {
        let quota = Quota::new();
        quota.unsent.store(UNSENT_BYTES_MAX + 1, Ordering::Relaxed);
        assert!(refusal_of(&quota, Duration::ZERO).contains("unread"));
        quota.unsent.store(UNSENT_BYTES_MAX, Ordering::Relaxed);
        assert!(quota.admit(Duration::ZERO).is_ok());
    }
}
