//! Authenticates calls, ends them when their token does, and proves the listener's own key.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue, Request, Response, header::AUTHORIZATION};
use http_body::Frame;
use quick_cache::sync::Cache;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Status, body::Body};

use super::{Node, node::stopping, process::now};
use crate::{
    chain::{ActorId, Hash, Hex, Time},
    core::{Core, Purpose, Service},
    refusal,
    refusal::{Reason, Refusal, Result},
    require,
    trust::{Grant, Scope},
};

/// A dialler sends a nonce on a health check. The answer carries the listener's manifest, and its signature of the nonce.
pub(super) const NONCE: &str = "caseledger-nonce";
pub(super) const MANIFEST: &str = "caseledger-manifest";
pub(super) const PROOF: &str = "caseledger-proof";

/// Every call under this needs a token, but for the one below: a manifest proves itself. The pages sign in by themselves.
pub(super) const GUARDED_PATHS: &str = "/caseledger.";
const MANIFEST_PATH: &str = "/caseledger.v1.Trust/SubmitManifest";
const LINK_PATH: &str = "/caseledger.v1.CaseManager/Sync";
const GOSSIP_PATH: &str = "/caseledger.v1.Trust/Gossip";
/// After an ordinary start, a manager's replicas link within this time. A call waits for that, rather than fail.
const START_GRACE: Duration = Duration::from_secs(2);

/// Whose call it is.
pub fn caller<T>(request: &tonic::Request<T>) -> Result<Grant> {
    request.extensions().get::<Grant>().cloned().ok_or_else(no_token)
}

fn no_token() -> Refusal {
    refusal!(BadToken, "this call needs the header `authorization: Bearer TOKEN`; make a token with `caseledger token`")
}

pub(super) struct Gate<C> {
    pub node: Arc<Node<C>>,
    /// Tokens that have verified, by hash, each with the access epoch in which it did.
    verified: Cache<(Hash, Purpose), (Grant, u64)>,
    started: Instant,
}

impl<C: Core> Gate<C> {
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
        let (key, own) = (self.node.step(|core, _| core.key_of(&issuer, purpose)), &self.node.actor);
        let grant = key.and_then(|key| Grant::verify(token, key, own, self.node.token_time(&issuer, purpose)));
        let is_peer = || self.node.step(|core, _| core.base().may_gossip_with(&issuer)).unwrap_or(false);
        // Whom a replica shares cases with is confidential, so every other actor is refused in the same words.
        require!(
            C::SERVICE == Service::Manager || issuer == *own || grant.is_ok() && is_peer(),
            NotEnrolled,
            "this replica serves {own} alone, and gossips with the actors in its cases; it does not take this token"
        );
        let grant = grant?;
        require!(
            grant.scope != Scope::Metrics || purpose == Purpose::Metrics,
            BadToken,
            "this token opens only `/metrics`; make one without `--metrics-only`"
        );
        self.node.step(|core, now| core.check_grant(&grant, purpose, now))?;
        self.verified.insert(name, (grant.clone(), epoch));
        Ok(grant)
    }

    /// Like [`Gate::authenticate`], but a manager that has only just started is given a moment to begin serving.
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
    pub async fn guard<F: Future<Output = Result<Response<Body>>>>(
        &self,
        mut request: Request<Body>,
        next: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<Body>> {
        let path = request.uri().path();
        if !path.starts_with(GUARDED_PATHS) || path == MANIFEST_PATH {
            // With a token, a revocation gets through however many strangers are calling.
            if path == MANIFEST_PATH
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
        }
        let purpose = match path {
            GOSSIP_PATH => Purpose::Gossip,
            LINK_PATH => Purpose::Link,
            _ => Purpose::Ledger,
        };
        let (node, grant) = (self.node.clone(), self.authenticate_call(request.headers(), purpose).await?);
        request.extensions_mut().insert(grant.clone());
        let opening = node.opening();
        let response = tokio::select! {
            biased;
            response = next(request) => response?,
            lapse = node.lapse_of(&grant, purpose, opening) => return Err(lapse),
        };
        let end = async move {
            tokio::select! {
                lapse = node.lapse_of(&grant, purpose, opening) => lapse,
                () = node.stop.cancelled() => stopping(),
            }
        };
        Ok(response.map(|body| Body::new(Mortal { body, end: Some(end.boxed()), has_begun: false })))
    }

    fn prove_key(&self, request: &HeaderMap) -> Option<[(&'static str, HeaderValue); 2]> {
        let nonce: Hex<32> = request.get(NONCE)?.to_str().ok()?.parse().ok()?;
        let identity = self.node.step(|core, _| core.base().identity().clone());
        let (manifest, proof) = (identity.manifest().to_json(), identity.answer_challenge(&nonce).to_string());
        Some([(MANIFEST, manifest.try_into().ok()?), (PROOF, proof.try_into().ok()?)])
    }
}

impl<C: Core> Node<C> {
    fn token_time(&self, actor: &ActorId, purpose: Purpose) -> Time {
        self.belief.lock().token_time(purpose, *actor == self.actor, now())
    }

    /// Returns when the grant no longer counts, with the reason, or when the log is no longer that of `opening`.
    async fn lapse_of(&self, grant: &Grant, purpose: Purpose, opening: u64) -> Refusal {
        let mut keys = self.access_epoch.subscribe();
        loop {
            if self.opening() != opening {
                return self.store_failure();
            }
            if let Err(refusal) = self.step(|core, now| core.check_grant(grant, purpose, now)) {
                return refusal;
            }
            // The wall clock can jump, so it is read again now and then.
            let left = self.token_time(&grant.actor, purpose).until(grant.expires).min(Duration::from_secs(60));
            _ = timeout(left, keys.changed()).await;
        }
    }
}

/// A response that ends with an error status when `end` does. Tonic's frames hold whole messages, so it ends between two.
struct Mortal {
    body: Body,
    /// None once it has ended.
    end: Option<BoxFuture<'static, Refusal>>,
    has_begun: bool,
}

impl http_body::Body for Mortal {
    type Data = <Body as http_body::Body>::Data;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, Status>>> {
        let Self { body, end, has_begun } = &mut *self;
        let Some(ending) = end else { return Poll::Ready(None) };
        let next = Pin::new(&mut *body).poll_frame(context);
        // An answer that is ready at once, as a unary one is, goes out whole.
        let may_end = match &next {
            Poll::Ready(Some(Ok(frame))) if frame.is_data() => std::mem::replace(has_begun, true),
            Poll::Ready(_) => false,
            Poll::Pending => {
                *has_begun = true;
                true
            }
        };
        if may_end && let Poll::Ready(refusal) = ending.poll_unpin(context) {
            (*end, *body) = (None, Body::empty());
            let mut trailers = HeaderMap::new();
            return Poll::Ready(Some(
                Status::from(refusal).add_header(&mut trailers).map(|()| Frame::trailers(trailers)),
            ));
        }
        next
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
