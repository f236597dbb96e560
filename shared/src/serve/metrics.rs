//! `/metrics`, for Prometheus. No label holds anything of a case.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TEXT_FORMAT, TextEncoder,
    exponential_buckets,
};

use super::{auth::Gate, node::Writing};
use crate::{
    core::{Core, Measure, Purpose},
    refusal::Reason,
};

static REFUSALS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    IntCounterVec::new(Opts::new("refusals_total", "Calls and acts refused, by reason."), &["reason"])
        .expect("the names are valid")
});

pub(super) fn count_refusal(reason: Reason) {
    REFUSALS.with_label_values(&[<&str>::from(reason)]).inc();
}

pub(super) struct Meters(Histogram);

impl Default for Meters {
    fn default() -> Self {
        let options = HistogramOpts::new("sync_seconds", "The time to write and sync one batch.");
        Self(
            exponential_buckets(0.000_125, 4.0, 8)
                .and_then(|buckets| Histogram::with_opts(options.buckets(buckets)))
                .expect("the names are valid"),
        )
    }
}

impl Meters {
    pub fn note_commit(&self, time: Duration) {
        self.0.observe(time.as_secs_f64());
    }
}

pub(super) async fn scrape<C: Core>(State(gate): State<Arc<Gate<C>>>, headers: HeaderMap) -> Response {
    let node = &gate.node;
    match gate.authenticate(&headers, Purpose::Metrics) {
        Err(refusal) => return (StatusCode::UNAUTHORIZED, refusal.message).into_response(),
        Ok(grant) if grant.actor != node.actor => {
            return (StatusCode::FORBIDDEN, "the metrics need a token of this node's own actor").into_response();
        }
        Ok(_) => {}
    }
    let mut measures = node.step(|core, _| {
        let store = &core.base().store;
        let own = [
            Measure("entries_total", "Entries appended.", store.appended()),
            Measure(
                "damaged_cases",
                "Cases with entries that are damaged or lost.",
                store.cases_to_mend().count() as u64,
            ),
        ];
        [&own[..], &core.measures()].concat()
    });
    measures.push(Measure("commits_total", "Batches written and synced.", node.meters.0.get_sample_count()));
    measures.push(Measure(
        "disk_failed",
        "1 while the disk or the database takes no writes.",
        u64::from(node.writing() == Writing::Refused),
    ));
    let encode = || {
        let registry = Registry::new_custom(Some("caseledger".into()), None)?;
        registry.register(Box::new(node.meters.0.clone()))?;
        registry.register(Box::new(REFUSALS.clone()))?;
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
