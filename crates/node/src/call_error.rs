//! How a call ends: with an answer, a refusal, or a failure of the transport. Refusals are counted here.

use std::sync::LazyLock;

use caseledger_proto::{MESSAGE_BYTES_MAX, TOO_MANY_PARTS, convert::to_status};
use caseledger_shared::{
    json::NESTING_MAX,
    refusal,
    refusal::{Reason, Refusal, Result},
};

use prometheus::{IntCounterVec, Opts};
use tonic::{Code, Response, Status, body::Body};

pub(crate) static REFUSALS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    IntCounterVec::new(Opts::new("refusals_total", "Calls and acts refused, by reason."), &["reason"])
        .expect("the names are valid")
});

/// For one that is part of an answer. One that ends a call is counted by [`CallError`].
pub fn count_refusal(reason: Reason) {
    REFUSALS.with_label_values(&[<&str>::from(reason)]).inc();
}

/// What `?` turns a refusal, or a failure to receive, into.
#[derive(Debug)]
pub struct CallError(pub Status);

/// For a refusal that ends a call.
pub fn status_of(refusal: Refusal) -> Status {
    count_refusal(refusal.reason);
    to_status(refusal)
}

impl From<Refusal> for CallError {
    fn from(refusal: Refusal) -> Self {
        Self(status_of(refusal))
    }
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        Self(explain_undecoded(status))
    }
}

pub type Answer<T> = Result<Response<T>, Status>;

/// The whole of a unary handler.
pub async fn respond<T>(work: impl Future<Output = Result<T, CallError>>) -> Answer<T> {
    work.await.map(Response::new).map_err(|error| error.0)
}

pub(crate) fn too_large(bytes_max: usize) -> Refusal {
    let limit = if bytes_max == MESSAGE_BYTES_MAX { "8 MiB".into() } else { format!("{} KiB", bytes_max >> 10) };
    refusal!(TooLarge, "the message is over the limit of {limit}, and one activity may be at most 3 MiB")
}

/// Names the limit behind a message that could not be decoded. Any other status stays as it is.
fn explain_undecoded(status: Status) -> Status {
    let refusal = match status.code() {
        _ if !status.details().is_empty() => return status,
        Code::InvalidArgument if status.message().contains("recursion limit") => {
            refusal!(TooDeep, "the JSON nests deeper than the limit of {NESTING_MAX} levels")
        }
        Code::InvalidArgument if status.message() == TOO_MANY_PARTS => {
            refusal!(TooLarge, "a Struct is over the limit of about 100,000 values; send it as `activity_json`")
        }
        Code::InvalidArgument => refusal!(BadRequest, "{}", status.message()),
        _ => return status,
    };
    status_of(refusal)
}

/// A call whose only message could not be decoded has its status in the headers.
pub(crate) fn explain_response(response: http::Response<Body>) -> http::Response<Body> {
    Status::from_header_map(response.headers()).map_or(response, |status| explain_undecoded(status).into_http())
}
