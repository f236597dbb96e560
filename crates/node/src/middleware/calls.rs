//! The calls that the .proto files declare, their deadlines, and how long each takes.

use std::{sync::LazyLock, time::Duration};

use foldhash::HashMap;
use http::HeaderMap;
use prometheus::{HistogramOpts, HistogramTimer, HistogramVec, exponential_buckets};
use prost::Message;
use prost_types::FileDescriptorSet;

pub(crate) static CALL_TIMES: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options = HistogramOpts::new("call_seconds", "The time from a call's start to its end.");
    let times =
        exponential_buckets(0.000_25, 4.0, 9).and_then(|times| HistogramVec::new(options.buckets(times), &["call"]));
    times.expect("the names and the buckets are valid")
});

static CALLS: LazyLock<HashMap<String, Call>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(caseledger_proto::DESCRIPTORS).expect("the build has encoded them");
    let mut calls = HashMap::default();
    for file in &files.file {
        for service in &file.service {
            for method in &service.method {
                let name = format!("{}/{}", service.name(), method.name());
                calls.insert(
                    format!("/{}.{name}", file.package()),
                    Call { name, takes_stream: method.client_streaming() },
                );
            }
        }
    }
    calls
});

pub(super) struct Call {
    /// Such as `Ledger/Submit`.
    name: String,
    pub takes_stream: bool,
}

impl Call {
    pub fn at(path: &str) -> Option<&'static Self> {
        CALLS.get(path)
    }

    /// The call is counted when the timer is dropped.
    pub fn start_timer(&self) -> HistogramTimer {
        CALL_TIMES.with_label_values(&[&self.name]).start_timer()
    }
}

/// How long the caller will wait, from its `grpc-timeout`.
pub(super) fn time_allowed(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
