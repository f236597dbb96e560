//! What every request passes before its handler, in this order:
//!
//! 1. `access`: its path must be declared.
//! 2. Where managers share a log, the node catches up with it, so that nothing is judged on stale state.
//! 3. `auth`: its token is checked, and the call is ended when that token stops counting.
//! 4. `quota`: its actor is held to its share of the node's memory, and by `pacing` of its time.
//!
//! `calls` gives each its deadline, and times it. It leaves out what the actor may see or do in a case.

mod access;
mod auth;
mod calls;
mod headers;
mod pacing;
mod quota;

use std::sync::Arc;

use caseledger_ledger::Core;
use futures_util::TryFutureExt;
use http::{Request, Response};
use tokio::time::timeout;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use self::{
    access::{Access, if_declared},
    calls::time_allowed,
};
use crate::{
    call_error::{CallError, explain_response},
    transport::take_stream,
};

pub(crate) use access::not_served;
pub(crate) use auth::Authenticator;
pub use auth::caller;
pub(crate) use calls::CALL_TIMES;
pub(crate) use headers::with_safe_headers;
pub(crate) use quota::Quotas;

pub(crate) struct Middleware<C> {
    pub authenticator: Arc<Authenticator<C>>,
    pub quotas: Quotas,
    pub routes: Routes,
}

impl<C: Core> Middleware<C> {
    pub async fn answer(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        // A query may hold a sign-in code, so only the path is logged.
        tracing::debug!(path = request.uri().path(), "call");
        let time_allowed = time_allowed(request.headers());
        let answering = if_declared(request, |access, request| {
            self.guard(access, request).map_ok_or_else(|CallError(status)| status.into_http(), explain_response)
        });
        let Some(time_allowed) = time_allowed else { return answering.await };
        let too_late = |_| Status::deadline_exceeded("the call's deadline has passed").into_http();
        timeout(time_allowed, answering).await.unwrap_or_else(too_late)
    }

    async fn guard(&self, access: Access, request: Request<Body>) -> Result<Response<Body>, CallError> {
        if access.needs_log() {
            self.authenticator.node.catch_up().await?;
        }
        let route = |request| self.routes.clone().oneshot(request).map_ok_or_else(|never| match never {}, take_stream);
        self.authenticator.guard(access, request, |request| self.quotas.limit(access, request, route)).await
    }
}
