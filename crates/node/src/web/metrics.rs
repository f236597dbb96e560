//! `/metrics`, for Prometheus. No label holds anything of a case.

use std::sync::Arc;

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use caseledger_ledger::{Core, Measure, Purpose};
use prometheus::{Gauge, IntCounter, IntGauge, Registry, TEXT_FORMAT, TextEncoder};

use super::Site;
use crate::{api::Backend, call_error::REFUSALS, middleware::CALL_TIMES, runtime::Writing};

pub(crate) async fn scrape<B: Backend>(State(site): State<Arc<Site<B>>>, headers: HeaderMap) -> Response {
    let (node, authenticator) = (site.backend.node(), &site.authenticator);
    match authenticator.authenticate(&headers, Purpose::Metrics) {
        Err(refusal) => return (StatusCode::UNAUTHORIZED, refusal.message).into_response(),
        Ok(grant) if grant.actor != node.actor => {
            return (StatusCode::FORBIDDEN, "the metrics need a token of this node's own actor").into_response();
        }
        Ok(_) => {}
    }
    let mut measures = node.peek(|core, _| {
        let store = &core.ledger().store;
        let own = [
            Measure("entries_total", "Entries appended.", store.appended()),
            Measure("work_total", "Work done under the lock, in units of about a microsecond.", store.work()),
            Measure(
                "damaged_cases",
                "Cases with entries that are damaged or lost.",
                store.cases_to_repair().count() as u64,
            ),
        ];
        [&own[..], &core.measures()].concat()
    });
    measures.push(Measure("commits_total", "Batches written and synced.", node.commit_times.get_sample_count()));
    measures.push(Measure(
        "disk_failed",
        "1 while the disk or the database takes no writes.",
        u64::from(node.writing() == Writing::Refused),
    ));
    measures.push(Measure("ready", "1 while the node is ready for calls.", node.is_ready().into()));
    measures.push(Measure(
        "message_bytes",
        "What large messages take of the memory budget.",
        site.budget.used() as u64,
    ));
    let expiry = site.certificate.as_ref().map_or(0, |certificate| certificate.expiry().as_secs());
    measures.push(Measure(
        "certificate_expiry_timestamp_seconds",
        "When the certificate expires; 0 with no TLS.",
        expiry,
    ));
    let encode = || {
        let registry = Registry::new_custom(Some("caseledger".into()), None)?;
        registry.register(Box::new(node.commit_times.clone()))?;
        registry.register(Box::new(REFUSALS.clone()))?;
        registry.register(Box::new(CALL_TIMES.clone()))?;
        let hold =
            Gauge::new("longest_lock_hold_seconds", "The most processor time that one step on the core has taken.")?;
        hold.set(node.longest_hold().as_secs_f64());
        registry.register(Box::new(hold))?;
        for Measure(name, help, value) in measures {
            if name.ends_with("_total") {
                registry.register(Box::new(IntCounter::new(name, help).inspect(|counter| counter.inc_by(value))?))?;
            } else {
                registry.register(Box::new(IntGauge::new(name, help).inspect(|gauge| gauge.set(value as i64))?))?;
            }
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    };
    encode()
        .map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text))
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
        .into_response()
}
