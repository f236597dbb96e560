//! The one place where a refusal becomes a gRPC status.

use std::time::Duration;

use caseledger_shared::refusal::{Reason, Refusal};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate as pb;

const DOMAIN: &str = "caseledger";
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub fn code_of(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        BadRequest | BadJson | BadActivity | UnknownAct | BadStamp | BadProof | BadManifest | BadHash | TooLarge
        | TooDeep => Code::InvalidArgument,
        BadToken | TokenExpired | NotEnrolled | KeySuperseded => Code::Unauthenticated,
        ReadOnlyToken | NotOperator | NotActive | NotAllowed => Code::PermissionDenied,
        CaseNotFound => Code::NotFound,
        IdReused | KeyInUse => Code::AlreadyExists,
        CaseClosed | Forked | Disputed | WrongState | UnknownObject | BelowFloor | PositionNotHeld | CaseLimit => {
            Code::FailedPrecondition
        }
        PastTail => Code::OutOfRange,
        HistoryReplaced => Code::Aborted,
        RateLimited => Code::ResourceExhausted,
        ManagerAway | CatchingUp | Recovering | DiskFailed | DatabaseAway | Starting | Stopping => Code::Unavailable,
        Damaged => Code::DataLoss,
    }
}

pub fn to_status(Refusal { reason, message }: Refusal) -> Status {
    let mut details = ErrorDetails::with_error_info(<&str>::from(reason), DOMAIN, []);
    if matches!(code_of(reason), Code::ResourceExhausted | Code::Unavailable) {
        details.set_retry_info(Some(RETRY_DELAY));
    }
    Status::with_error_details(code_of(reason), message, details)
}

impl From<Refusal> for pb::Refusal {
    fn from(Refusal { reason, message }: Refusal) -> Self {
        Self { code: code_of(reason).into(), reason: <&str>::from(reason).into(), message }
    }
}

impl From<pb::Refusal> for Refusal {
    fn from(refusal: pb::Refusal) -> Self {
        Self { reason: refusal.reason.parse().unwrap_or(Reason::BadRequest), message: refusal.message }
    }
}

/// The refusal that a node sent, or nothing if the status came from the transport.
pub fn refusal_of(status: &Status) -> Option<Refusal> {
    let reason = status.get_details_error_info()?.reason.parse().ok()?;
    Some(Refusal { reason, message: status.message().to_owned() })
}
