//! Authenticates calls, ends them when their token does, and proves the listener's own key.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use caseledger_client::{
    handshake::{MANIFEST_HEADER, NONCE_HEADER, PROOF_HEADER},
    system::now,
};
use caseledger_ledger::{Core, Purpose};
use caseledger_shared::{
    chain::{ActorId, Hash, Hex, Time},
    identity::{Grant, Scope},
    refusal,
    refusal::{Reason, Refusal, Result},
    require,
};
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue, Request, Response, header::AUTHORIZATION};
use http_body::Frame;
use http_body_util::StreamBody;
use quick_cache::sync::Cache;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, body::Body};

use super::access::Access;
use crate::{
    call_error::{CallError, status_of},
    runtime::{Node, stopping},
    transport::{Memory, current_call, trailers_of},
};

/// After an ordinary start, a manager's replicas link within this time. A call waits for that, rather than fail.
const START_GRACE: Duration = Duration::from_secs(2);

/// A stream whose token has ended has this long to be read up to the status that says so.
const UNREAD_GRACE: Duration = Duration::from_secs(2);

/// Whose call it is.
pub fn caller<T>(request: &tonic::Request<T>) -> Result<Grant> {
    request.extensions().get::<Grant>().cloned().ok_or_else(no_token)
}

fn no_token() -> Refusal {
    refusal!(BadToken, "this call needs the header `authorization: Bearer TOKEN`; make a token with `caseledger token`")
}

pub(crate) struct Authenticator<C> {
    pub node: Arc<Node<C>>,
    /// Tokens that have verified, by hash, each with the access epoch in which it did.
    verified: Cache<(Hash, Purpose), (Grant, u64)>,
    started: Instant,
}

impl<C: Core> Authenticator<C> {
    pub fn new(node: Arc<Node<C>>) -> Self {
        Self { node, verified: Cache::new(1024), started: Instant::now() }
    }

    pub fn authenticate(&self, headers: &HeaderMap, purpose: Purpose) -> Result<Grant> {
        let header = headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.trim().split_once(' '));
        let (_, token) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(no_token)?;
        let (token, epoch) = (token.trim(), *self.node.access_epoch.borrow());
        let name = (Hash::of(&[token.as_bytes()]), purpose);
        if let Some((grant, _)) = self.verified.get(&name).filter(|(_, verified_in)| *verified_in == epoch) {
            return grant.check_expiry(self.node.token_time(&grant.actor, purpose)).map(|()| grant);
        }
        let issuer = Grant::issuer(token)?;
        let (key, own) = (self.node.peek(|core, _| core.key_of(&issuer, purpose)), &self.node.actor);
        let grant = key.and_then(|key| Grant::verify(token, key, own, self.node.token_time(&issuer, purpose)));
        let is_peer = || self.node.peek(|core, _| core.may_gossip_with(&issuer)).unwrap_or(false);
        // Whom a replica shares cases with is confidential, so every other actor is refused in the same words.
        require!(
            self.node.peek(|core, _| core.ledger().keys.disclosure().names_any_actor)
                || issuer == *own
                || grant.is_ok() && is_peer(),
            NotEnrolled,
            "this replica serves {own} alone, and gossips with the actors in its cases; it does not take this token"
        );
        let grant = grant?;
        require!(
            grant.scope != Scope::Metrics || purpose == Purpose::Metrics,
            BadToken,
            "this token opens only `/metrics`; make one without `--metrics-only`"
        );
        self.node.peek(|core, now| core.check_grant(&grant, purpose, now))?;
        self.verified.insert(name, (grant.clone(), epoch));
        Ok(grant)
    }

    /// Like [`Authenticator::authenticate`], but a manager that has only just started is given a moment to begin
    /// serving.
    async fn authenticate_call(&self, headers: &HeaderMap, purpose: Purpose) -> Result<Grant> {
        let deadline = self.started + START_GRACE;
        loop {
            let epoch = *self.node.access_epoch.borrow();
            let grant = self.authenticate(headers, purpose);
            if !grant.as_ref().is_err_and(|refusal| refusal.reason == Reason::Recovering) {
                return grant;
            }
            let mut epochs = self.node.access_epoch.subscribe();
            if timeout_at(deadline, epochs.wait_for(|later| *later != epoch)).await.is_err() {
                return grant;
            }
        }
    }

    /// Passes the call on to `next` with its grant, if it needs one.
    pub async fn guard<F: Future<Output = Result<Response<Body>, CallError>>>(
        &self,
        access: Access,
        mut request: Request<Body>,
        next: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<Body>, CallError> {
        let Access::Token(purpose) = access else {
            // With a token, a revocation gets through however many strangers are calling.
            if access == Access::Manifest
                && let Ok(grant) = self.authenticate(request.headers(), Purpose::Ledger)
            {
                request.extensions_mut().insert(grant);
            }
            let proof = self.prove_key(request.headers());
            let mut response = next(request).await?;
            for (name, value) in proof.into_iter().flatten() {
                response.headers_mut().insert(name, value);
            }
            return Ok(response);
        };
        let (node, grant) = (self.node.clone(), self.authenticate_call(request.headers(), purpose).await?);
        request.extensions_mut().insert(grant.clone());
        let epoch = node.epoch();
        let response = tokio::select! {
            biased;
            response = next(request) => response?,
            lapse = node.lapse_of(&grant, purpose, epoch) => return Err(lapse.into()),
        };
        // Only a stream outlasts its answer.
        let Some(memory) = response.extensions().get::<Memory>().cloned() else { return Ok(response) };
        // A stream that is not read cannot be told that it has ended, so it is reset.
        let (call, own_node, own_grant) = (current_call(), node.clone(), grant.clone());
        let reset = AbortOnDropHandle::new(tokio::spawn(async move {
            sleep(UNREAD_GRACE).await;
            own_node.lapse_of(&own_grant, purpose, epoch).await;
            sleep(UNREAD_GRACE).await;
            call.abort();
        }));
        let end = async move {
            tokio::select! {
                lapse = node.lapse_of(&grant, purpose, epoch) => lapse,
                () = node.stop.cancelled() => stopping(),
            }
        };
        Ok(response.map(|body| {
            Body::new(ExpiringBody { body, end: Some(end.boxed()), has_begun: false, memory, _reset: reset })
        }))
    }

    fn prove_key(&self, request: &HeaderMap) -> Option<[(&'static str, HeaderValue); 2]> {
        let nonce: Hex<32> = request.get(NONCE_HEADER)?.to_str().ok()?.parse().ok()?;
        let identity = self.node.peek(|core, _| core.ledger().keys.identity().clone());
        let (manifest, proof) = (identity.manifest().to_json(), identity.answer_challenge(&nonce).to_string());
        Some([(MANIFEST_HEADER, manifest.try_into().ok()?), (PROOF_HEADER, proof.try_into().ok()?)])
    }
}

impl<C: Core> Node<C> {
    fn token_time(&self, actor: &ActorId, purpose: Purpose) -> Time {
        self.belief.lock().token_time(purpose, *actor == self.actor, now())
    }

    /// Returns when the grant no longer counts, with the reason, or when the log is no longer that of `epoch`.
    async fn lapse_of(&self, grant: &Grant, purpose: Purpose, epoch: u64) -> Refusal {
        let mut keys = self.access_epoch.subscribe();
        loop {
            if self.epoch() != epoch {
                return self.store_failure();
            }
            if let Err(refusal) = self.peek(|core, now| core.check_grant(grant, purpose, now)) {
                return refusal;
            }
            // The wall clock can jump, so it is read again now and then.
            let left = self.token_time(&grant.actor, purpose).until(grant.expires).min(Duration::from_secs(60));
            _ = timeout(left, keys.changed()).await;
        }
    }
}

/// A response that ends with an error status when `end` does. Its frames hold whole messages, so it ends between
/// two.
struct ExpiringBody {
    body: Body,
    /// None once it has ended.
    end: Option<BoxFuture<'static, Refusal>>,
    has_begun: bool,
    memory: Memory,
    _reset: AbortOnDropHandle<()>,
}

impl http_body::Body for ExpiringBody {
    type Data = <Body as http_body::Body>::Data;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, Status>>> {
        let Self { body, end, has_begun, memory, .. } = &mut *self;
        let Some(ending) = end else { return Pin::new(body).poll_frame(context) };
        let next = Pin::new(&mut *body).poll_frame(context);
        // An answer that is ready at once goes out whole.
        let may_end = match &next {
            Poll::Ready(Some(Ok(frame))) if frame.is_data() => std::mem::replace(has_begun, true),
            Poll::Ready(_) => false,
            Poll::Pending => {
                *has_begun = true;
                true
            }
        };
        if may_end && let Poll::Ready(refusal) = ending.poll_unpin(context) {
            let memory = memory.clone();
            let trailers = async move { memory.all_sent().map(|()| trailers_of(&status_of(refusal))).await };
            (*end, *body) = (None, Body::new(StreamBody::new(trailers.into_stream())));
            return Pin::new(body).poll_frame(context);
        }
        next
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
