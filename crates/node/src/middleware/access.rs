//! Every route, and what a caller needs to reach it. A path that is not declared here is served by nobody, whatever
//! has been mounted there.

use axum::response::IntoResponse;
use caseledger_ledger::Purpose;
use http::{Request, Response, StatusCode};
use tonic::{Status, body::Body};

use super::headers::with_safe_headers;
use crate::transport::is_grpc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    /// A token of an actor that the node serves, for this purpose.
    Token(Purpose),
    /// A manifest proves itself, so it needs no token. With one, it gets its actor's quota.
    Manifest,
    /// The page checks its session's cookie.
    Session,
    /// The handler checks for a token of the node's own actor.
    Metrics,
    /// Open, and always answered. The gRPC one also carries the handshake.
    HealthCheck,
    /// Open: reflection, and watching health.
    OpenCall,
    /// Open: what a browser needs before it has signed in.
    OpenPage,
}

impl Access {
    pub fn to(path: &str) -> Option<Self> {
        Some(match path {
            "/caseledger.v1.Trust/SubmitManifest" => Self::Manifest,
            "/caseledger.v1.Trust/Gossip" => Self::Token(Purpose::Gossip),
            "/caseledger.v1.CaseManager/Sync" => Self::Token(Purpose::Link),
            "/grpc.health.v1.Health/Check" => Self::HealthCheck,
            "/grpc.health.v1.Health/Watch"
            | "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
            | "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => Self::OpenCall,
            "/" | "/page.css" | "/live.js" | "/sign-in" => Self::OpenPage,
            "/livez" | "/readyz" => Self::HealthCheck,
            "/metrics" => Self::Metrics,
            _ if path.starts_with("/caseledger.") => Self::Token(Purpose::Ledger),
            _ if path.starts_with("/s/") => Self::Session,
            _ => return None,
        })
    }

    /// Whether the answer may rest on the log.
    pub fn needs_log(self) -> bool {
        matches!(self, Self::Token(_) | Self::Manifest | Self::Session)
    }
}

/// Passes the request on to `serve`, if its path is declared.
pub(super) async fn if_declared<F: Future<Output = Response<Body>>>(
    request: Request<Body>,
    serve: impl FnOnce(Access, Request<Body>) -> F,
) -> Response<Body> {
    match Access::to(request.uri().path()) {
        Some(access) => serve(access, request).await,
        None => not_served(request.headers()).map(Body::new),
    }
}

/// The answer for a path that nothing serves.
pub(crate) fn not_served(headers: &http::HeaderMap) -> axum::response::Response {
    match is_grpc(headers) {
        true => Status::unimplemented("this node does not serve that call").into_http(),
        false => with_safe_headers((StatusCode::NOT_FOUND, "Not found").into_response()),
    }
}

#[cfg(test)]
mod tests {
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn a_route_with_no_declared_access_is_closed() {
        let mounted = ["/live.js", "/debug", "/grpc.channelz.v1.Channelz/GetServers"];
        let routes =
            mounted.iter().fold(axum::Router::new(), |routes, path| routes.route(path, axum::routing::get("served")));
        let mut statuses = Vec::new();
        for path in mounted {
            let serve = async |_, request| routes.clone().oneshot(request).await.unwrap().map(Body::new);
            statuses.push(if_declared(Request::get(path).body(Body::empty()).unwrap(), serve).await.status());
        }
        assert_eq!(statuses, [StatusCode::OK, StatusCode::NOT_FOUND, StatusCode::NOT_FOUND]);
    }

    #[test]
    fn a_new_call_needs_a_token() {
        assert_eq!(Access::to("/caseledger.v2.Files/Get"), Some(Access::Token(Purpose::Ledger)));
    }
}
