//! The limits that bite before a handler sees a message, and their refusals.

use http::Response;
use tonic::{Code, Status, body::Body};

use crate::{case::ACTIVITY_BYTES_MAX, chain::NESTING_MAX, refusal};

/// An activity within its limit may be twice as long with white space, or as a `Struct`.
pub const MESSAGE_BYTES_MAX: usize = 8 << 20;
const _: () = assert!(2 * ACTIVITY_BYTES_MAX <= MESSAGE_BYTES_MAX);

pub(super) fn too_large(bytes_max: usize) -> refusal::Refusal {
    let limit = if bytes_max == MESSAGE_BYTES_MAX { "8 MiB".into() } else { format!("{} KiB", bytes_max >> 10) };
    refusal!(TooLarge, "the message is over the limit of {limit}, and one activity may be at most 3 MiB")
}

/// Names the limit behind a message that could not be decoded. Any other status stays as it is.
pub fn explain_undecoded(status: Status) -> Status {
    let refusal = match status.code() {
        _ if !status.details().is_empty() => return status,
        Code::InvalidArgument if status.message().contains("recursion limit") => {
            refusal!(TooDeep, "the JSON nests deeper than the limit of {NESTING_MAX} levels")
        }
        Code::InvalidArgument if status.message() == caseledger_proto::TOO_MANY_PARTS => {
            refusal!(TooLarge, "a Struct is over the limit of about 100,000 values; send it as `activity_json`")
        }
        Code::InvalidArgument => refusal!(BadRequest, "{}", status.message()),
        _ => return status,
    };
    refusal.into()
}

/// A call whose only message could not be decoded has its status in the headers.
pub(super) fn explain_response(response: Response<Body>) -> Response<Body> {
    Status::from_header_map(response.headers()).map_or(response, |status| explain_undecoded(status).into_http())
}
