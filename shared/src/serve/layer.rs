//! The tower layer that every call passes: catching up with a shared log, then its token, then its actor's quota.

use std::{convert::Infallible, sync::Arc};

use futures_util::TryFutureExt;
use http::{Request, Response};
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use super::{
    auth::{GUARDED_PATHS, Gate},
    limits::explain_response,
    page::SIGNED_IN_PATHS,
    quota::Quotas,
};
use crate::core::Core;

pub(super) async fn answer<C: Core>(
    gate: Arc<Gate<C>>,
    quotas: Arc<Quotas>,
    routes: Routes,
    request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    // Health, reflection and metrics need no log.
    let needs_log = [GUARDED_PATHS, SIGNED_IN_PATHS].iter().any(|path| request.uri().path().starts_with(path));
    let route = |request| routes.oneshot(request).unwrap_or_else(|never| match never {});
    let answer = async {
        if needs_log {
            gate.node.catch_up().await?;
        }
        gate.guard(request, |request| quotas.limit(gate.node.clone(), request, route)).await
    };
    Ok(answer.await.map_or_else(|refusal| Status::from(refusal).into_http(), explain_response))
}
