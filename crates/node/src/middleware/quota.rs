//! Keeps one actor from taking a node's memory or time from the others.
//!
//! A quota's *holder* is an actor's calls, an actor's links, or all callers with no token on one kind of route. It
//! leaves out the cost of a step under the core's lock.

use std::{sync::Arc, time::Duration};

use caseledger_client::system::now;
use caseledger_ledger::{Purpose, RateLimiter};
use caseledger_proto::MESSAGE_BYTES_MAX;
use caseledger_shared::{chain::ActorId, identity::Grant, refusal, refusal::Result, require};
use foldhash::HashMap;
use futures_util::Stream;
use http::{Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::{Status, body::Body};

use super::{
    access::Access,
    calls::Call,
    pacing::{Pacer, turns},
};
use crate::{
    call_error::{CallError, status_of},
    transport::{Budget, Incoming, IsStream, Listening, Memory, Room, SMALL_BYTES, trailers_of},
};

/// Calls and streams that are open at once.
const CALLS_MAX: usize = 512;
/// Calls a second, with a second's worth as the burst.
const CALL_RATE: u32 = 100_000;

struct Quota {
    rate: Mutex<RateLimiter>,
    calls: Arc<Semaphore>,
    budget: Arc<Budget>,
    pacer: Pacer,
}

impl Quota {
    fn new(shared_turns: Arc<Semaphore>) -> Self {
        Self {
            rate: Mutex::new(RateLimiter::new(CALL_RATE, Duration::from_secs(1) / CALL_RATE)),
            calls: Arc::new(Semaphore::new(CALLS_MAX)),
            budget: Budget::of_holder(),
            pacer: Pacer::new(shared_turns),
        }
    }

    fn admit(&self, now: Duration) -> Result<OwnedSemaphorePermit> {
        require!(self.rate.lock().take(now), RateLimited, "this actor is over the limit of {CALL_RATE} calls a second");
        let call = self.calls.clone().try_acquire_owned();
        call.map_err(|_| {
            refusal!(RateLimited, "this actor has reached the limit of {CALLS_MAX} open calls and streams")
        })
    }
}

#[derive(PartialEq, Eq, Hash)]
enum Holder {
    Calls(ActorId),
    /// With their gossip. Nothing that an actor's other callers do can cut its replicas off.
    Links(ActorId),
    /// Holding one kind of route open keeps nobody from the others.
    Strangers(Access),
}

impl Holder {
    fn of(access: Access, grant: Option<&Grant>) -> Self {
        match (grant, access) {
            (None, _) => Self::Strangers(access),
            (Some(grant), Access::Token(Purpose::Link | Purpose::Gossip)) if grant.check_may_write().is_ok() => {
                Self::Links(grant.actor.clone())
            }
            (Some(grant), _) => Self::Calls(grant.actor.clone()),
        }
    }
}

pub(crate) struct Quotas {
    holders: Mutex<HashMap<Holder, Arc<Quota>>>,
    pub budget: Arc<Budget>,
    turns: Arc<Semaphore>,
}

impl Quotas {
    pub fn new() -> Self {
        Self { holders: Mutex::default(), budget: Budget::of_node(), turns: turns().into() }
    }

    /// Passes the call on to `next`, and holds its request and its response to its holder's quota.
    pub async fn limit<F: Future<Output = Response<Body>>>(
        &self,
        access: Access,
        request: Request<Body>,
        next: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<Body>, CallError> {
        // Whatever others do, a health check is answered.
        if access == Access::HealthCheck {
            return Ok(next(request).await);
        }
        let (mut head, mut body) = request.into_parts();
        let holder = Holder::of(access, head.extensions.get());
        let is_link = matches!(holder, Holder::Links(_));
        let message_bytes_max = if matches!(holder, Holder::Strangers(_)) { SMALL_BYTES } else { MESSAGE_BYTES_MAX };
        let quota =
            self.holders.lock().entry(holder).or_insert_with(|| Arc::new(Quota::new(self.turns.clone()))).clone();
        let call = Call::at(head.uri.path());
        let open_call = (call.map(Call::start_timer), quota.admit(now().uptime)?);

        let memory = Memory::of_current_call(quota.budget.clone(), self.budget.clone(), is_link);
        let (mut room, mut stream) = (Room::default(), None);
        if let Some(call) = call {
            let mut messages = Incoming::new(std::mem::take(&mut body), memory.clone(), message_bytes_max);
            head.extensions.insert(memory.clone());
            if call.takes_stream {
                stream = (!is_link).then(|| messages.limit_backlog());
                messages.hand_on(&mut head.extensions);
            } else {
                let message;
                (message, room) = messages.only().await?;
                body = Body::new(Full::new(message));
            }
        }
        let mut response = quota.pacer.run(next(Request::from_parts(head, body)), stream.as_deref()).await;
        drop(room);
        if response.body().is_end_stream() {
            return Ok(response);
        }
        let is_stream = response.extensions().get::<IsStream>().is_some();
        if is_stream {
            response.extensions_mut().insert(memory.clone());
        }
        let needs_room = call.is_some() && !is_stream;
        Ok(response.map(|body| Body::new(StreamBody::new(leave(body, quota, stream, memory, needs_room, open_call)))))
    }
}

/// A response's frames. With `needs_room`, their maker has taken none for them. `open_call` is kept until the end.
fn leave(
    mut body: Body,
    quota: Arc<Quota>,
    stream: Option<Arc<Listening>>,
    memory: Memory,
    needs_room: bool,
    open_call: impl Send,
) -> impl Stream<Item = Result<Frame<Bytes>, Status>> {
    async_stream::try_stream! {
        let _open_call = open_call;
        while let Some(frame) = quota.pacer.run(body.frame(), stream.as_deref()).await {
            let frame = match frame?.into_data() {
                Ok(bytes) if needs_room => match memory.keep_until_sent(bytes).await {
                    Ok(bytes) => Frame::data(bytes),
                    Err(refusal) => trailers_of(&status_of(refusal))?,
                },
                Ok(bytes) => Frame::data(bytes),
                Err(trailers) => {
                    memory.all_sent().await;
                    trailers
                }
            };
            yield frame;
        }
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
        let quota = Quota::new(turns().into());
        for _ in 0..CALL_RATE {
            drop(quota.admit(Duration::ZERO).unwrap());
        }
        assert!(refusal_of(&quota, Duration::ZERO).contains("calls a second"));
        let later = Duration::from_millis(1);
        assert_eq!((0..1000).filter(|_| quota.admit(later).is_ok()).count(), CALL_RATE as usize / 1000);
    }

    #[tokio::test]
    async fn a_call_that_ends_makes_room_for_another() {
        let quota = Quota::new(turns().into());
        let mut open: Vec<_> = (0..CALLS_MAX).map(|_| quota.admit(Duration::ZERO).unwrap()).collect();
        assert!(refusal_of(&quota, Duration::from_secs(60)).contains("512 open calls"));
        open.pop();
        assert!(quota.admit(Duration::from_secs(60)).is_ok());
    }
}
