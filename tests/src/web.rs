//! A node's pages and metrics, fetched without a browser.

use caseledger_proto as pb;
use caseledger_shared::{identity::Scope, refusal::Result};
use http::{Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use tonic::body::Body;
use tower::ServiceExt;

use crate::{client::Client, org::Org, process::Node};

/// What a signed-in browser holds.
pub struct Session {
    /// The path of the list of cases.
    pub home: String,
    pub cookie: String,
}

impl Node {
    pub async fn get(&self, path: &str, headers: &[(&str, &str)]) -> Response<String> {
        let request = headers.iter().fold(Request::get(path), |request, (name, value)| request.header(*name, *value));
        let channel = self.dial.endpoint(&self.url).unwrap().connect_lazy();
        let (head, body) = channel.oneshot(request.body(Body::empty()).unwrap()).await.unwrap().into_parts();
        Response::from_parts(head, String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap())
    }

    pub async fn is_ready(&self) -> bool {
        self.get("/readyz", &[]).await.status() == StatusCode::OK
    }

    pub async fn ready(&self) {
        crate::eventually("the node is ready", async || self.is_ready().await).await;
    }

    /// The path of a link that signs the client's actor in.
    pub async fn sign_in_link(client: &Client) -> Result<String, tonic::Status> {
        let code = client.ledger().create_sign_in(pb::CreateSignInRequest {}).await?.into_inner().code;
        Ok(format!("/sign-in?code={code}"))
    }

    pub async fn sign_in(&self, link: &str) -> Session {
        let response = self.get(link, &[]).await;
        assert_eq!(response.status(), StatusCode::SEE_OTHER);
        let first_part = |name| response.headers()[name].to_str().unwrap().split(';').next().unwrap().to_owned();
        Session { home: first_part(header::LOCATION), cookie: first_part(header::SET_COOKIE) }
    }

    /// A case's page, or with no id the list of cases. The id may have a query after it.
    pub async fn page(&self, session: &Session, case: &str) -> Response<String> {
        self.get(&(session.home.clone() + case.trim_start_matches("urn:uuid:")), &[("cookie", &session.cookie)]).await
    }

    pub async fn metrics(&self, own: &Org) -> String {
        let token = own.token_for(&self.actor, crate::PATIENCE, Scope::Metrics);
        let response = self.get("/metrics", &[("authorization", &format!("Bearer {token}"))]).await;
        assert_eq!(response.status(), StatusCode::OK, "{}", response.body());
        response.into_body()
    }

    /// A series' value; zero if it has none yet.
    pub async fn metric(&self, own: &Org, series: &str) -> f64 {
        let value =
            |line: &str| line.strip_prefix("caseledger_")?.strip_prefix(series)?.strip_prefix(' ')?.parse().ok();
        self.metrics(own).await.lines().find_map(value).unwrap_or(0.0)
    }
}
