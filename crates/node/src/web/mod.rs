//! The read-only pages, the probes and the metrics, on the same port as gRPC.
//!
//! A page shows what the gRPC calls show, through the same code in `api`. `session` signs a browser in with a code that
//! a token has asked for, and that token's limits go on applying. `html` escapes every text of a user's.
//!
//! It leaves out writing: no page has a form.

mod html;
mod metrics;
mod session;

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use caseledger_ledger::{Core, Purpose};
use caseledger_proto::{self as pb, convert::code_of};
use caseledger_shared::{
    chain::{CaseId, Entry},
    identity::Grant,
    refusal::{Refusal, Result},
};
use caseledger_views::timeline::Summary;
use maud::Markup;
use tonic::Code;

use self::{
    metrics::scrape,
    session::{find_grant, signed_out},
};
use crate::{
    api::{Backend, Pages, get_case, list_cases},
    certificate::Certificate,
    middleware::{Authenticator, with_safe_headers},
    transport::Budget,
};

pub(crate) use session::{UsedCodes, issue_code};

const TIMELINE_ENTRIES: i32 = 50;
/// A live page asks again after this long, which also shows it new signatures.
const WAIT_MAX: Duration = Duration::from_secs(5);

/// What the handlers share.
pub(crate) struct Site<B: Backend> {
    pub backend: Arc<B>,
    pub authenticator: Arc<Authenticator<B::Core>>,
    pub used_codes: UsedCodes,
    pub certificate: Option<Arc<Certificate>>,
    pub budget: Arc<Budget>,
}

/// A refusal, as a page.
struct Problem(Refusal);

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

type Parameters = Query<HashMap<String, String>>;

pub(crate) fn routes<B: Backend>(site: Site<B>) -> Router {
    let asset = |kind, text: &'static str| get(async move || ([(header::CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(async || Problem(signed_out())))
        .route("/page.css", asset("text/css", include_str!("page.css")))
        .route("/live.js", asset("text/javascript", include_str!("live.js")))
        .route("/metrics", get(scrape))
        .route("/livez", get("live\n"))
        .route("/readyz", get(readiness))
        .route("/sign-in", get(sign_in))
        .route("/s/{scope}/", get(cases))
        .route("/s/{scope}/{case}", get(case))
        .layer(tower::util::MapResponseLayer::new(with_safe_headers))
        .with_state(Arc::new(site))
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = match code_of(self.0.reason) {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::NotFound | Code::InvalidArgument => StatusCode::NOT_FOUND,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, html::problem(&self.0.message)).into_response()
    }
}

async fn readiness<B: Backend>(State(site): State<Arc<Site<B>>>) -> (StatusCode, &'static str) {
    if site.backend.node().is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}

async fn sign_in<B: Backend>(
    State(site): State<Arc<Site<B>>>,
    Query(query): Parameters,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let (scope, secret) = site.used_codes.redeem(site.backend.node(), query.get("code").map_or("", String::as_str))?;
    let is_tls = site.certificate.is_some() || headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    // Cookies ignore ports. The random path keeps the browser from sending this one to anything else on the host.
    // With `Strict` it would be withheld after a click on another site. No page writes, so `Lax` gives nothing away.
    let cookie =
        format!("session={secret}; Path=/s/{scope}/; HttpOnly; SameSite=Lax{}", if is_tls { "; Secure" } else { "" });
    let case = query.get("case").and_then(|case| case.parse::<CaseId>().ok()).map(|case| case.0.to_string());
    Ok(([(header::SET_COOKIE, cookie)], Redirect::to(&format!("/s/{scope}/{}", case.unwrap_or_default())))
        .into_response())
}

fn viewer<B: Backend>(site: &Site<B>, scope: &str, headers: &HeaderMap) -> Result<Grant> {
    let grant = find_grant(site.backend.node(), scope, headers)?;
    site.backend.node().peek(|core, now| core.check_grant(&grant, Purpose::Ledger, now)).map(|()| grant)
}

async fn cases<B: Backend>(
    State(site): State<Arc<Site<B>>>,
    Path(scope): Path<String>,
    Query(mut query): Parameters,
    headers: HeaderMap,
) -> Result<Markup, Problem> {
    let (actor, page_token) = (viewer(&site, &scope, &headers)?.actor, query.remove("page").unwrap_or_default());
    let page =
        list_cases(&*site.backend, &actor, pb::ListCasesRequest { page_size: 50, page_token, ..Default::default() })
            .await?;
    let health = site
        .backend
        .node()
        .read(|core, _| (*core.ledger().keys.actor() == actor).then(|| core.health()).transpose())
        .await?;
    Ok(html::cases(&actor, &page, health.as_ref(), site.backend.node().time()))
}

async fn case<B: Backend>(
    State(site): State<Arc<Site<B>>>,
    Path((scope, case)): Path<(String, String)>,
    Query(query): Parameters,
    headers: HeaderMap,
) -> Result<Markup, Problem> {
    let (grant, node, id) =
        (viewer(&site, &scope, &headers)?, site.backend.node(), format!("urn:uuid:{case}").parse::<CaseId>()?);
    let index = |name| query.get(name).and_then(|index| index.parse::<i32>().ok()).filter(|index| *index >= 0);
    let request = |log_index: Option<i32>| {
        let min_position = log_index.map(|_| pb::LedgerPosition { log_index, entry_hash: String::new() });
        pb::GetCaseRequest { case_id: id.to_string(), min_position, current: false }
    };
    if let Some(awaited) = index("await") {
        _ = node
            .stop
            .run_until_cancelled(tokio::time::timeout(
                WAIT_MAX,
                get_case(&*site.backend, &grant.actor, request(Some(awaited))),
            ))
            .await;
        viewer(&site, &scope, &headers)?;
    }
    let case = get_case(&*site.backend, &grant.actor, request(None)).await?;
    let tail = case.ledger_position.as_ref().map_or(-1, pb::LedgerPosition::log_index);
    let (last, mut entries) = (index("through").unwrap_or(tail).min(tail), Vec::new());
    let take = |entry: Entry| {
        entries.push((entry.index, entry.received_at, Summary::of(&entry, &case)));
        true
    };
    Pages::new(node, id, &grant.actor, (last - TIMELINE_ENTRIES).max(-1), last).take_while(take).await?;
    Ok(html::case(&grant.actor, &case, &entries, node.time()))
}
