//! What every request passes before its handler, in this order:
//!
//! 1. `access`: its path must be declared.
//! 2. Where managers share a log, the node catches up with it, so that nothing is judged on stale state.
//! 3. `auth`: its token is checked, and the call is ended when that token stops counting.
//! 4. `quota`: its actor is held to its share of the node's memory and time.
//!
//! It leaves out what the actor may see or do in a case.

use crate::call_error::explain_response;
mod access;
mod auth;
mod headers;
mod quota;

use std::{convert::Infallible, sync::Arc};

use caseledger_ledger::Core;
use caseledger_shared::refusal::{Refusal, Result};
use futures_util::TryFutureExt;
use http::{Request, Response};
use tonic::{body::Body, service::Routes};
use tower::ServiceExt;

use self::access::{Access, if_declared};
use crate::call_error::status_of;

pub(crate) use access::not_served;
pub(crate) use auth::Authenticator;
pub use auth::caller;
pub(crate) use headers::with_safe_headers;
pub(crate) use quota::Quotas;

pub(crate) async fn answer<C: Core>(
    authenticator: Arc<Authenticator<C>>,
    quotas: Arc<Quotas>,
    routes: Routes,
    request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    let node = &authenticator.node;
    let route = |request| routes.oneshot(request).unwrap_or_else(|never| match never {});
    let guarded = |access: Access, request| {
        let (authenticator, quotas) = (&authenticator, &quotas);
        async move {
            if access.needs_log() {
                node.catch_up().await?;
            }
            authenticator.guard(access, request, |request| quotas.limit(node.clone(), access, request, route)).await
        }
    };
    let refuse = |refusal: Refusal| status_of(refusal).into_http();
    Ok(if_declared(request, |access, request| guarded(access, request).map_ok_or_else(refuse, explain_response)).await)
}
