//! The one place where a refusal becomes a gRPC status.

use std::time::Duration;

use caseledger_proto as pb;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::metrics::count_refusal;
use crate::refusal::{Reason, Refusal};

const DOMAIN: &str = "caseledger";
const RETRY_DELAY: Duration = Duration::from_millis(250);

impl Reason {
    pub fn code(self) -> Code {
        use Reason::*;
        match self {
            BadRequest | BadJson | BadActivity | UnknownAct | BadStamp | BadProof | BadManifest | BadHash
            | TooLarge | TooDeep => Code::InvalidArgument,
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
            ManagerAway | Recovering | DiskFailed | DatabaseAway | Stopping => Code::Unavailable,
            Damaged => Code::DataLoss,
        }
    }
}

impl From<Refusal> for Status {
    fn from(Refusal { reason, message }: Refusal) -> Self {
        count_refusal(reason);
        let mut details = ErrorDetails::with_error_info(<&str>::from(reason), DOMAIN, []);
        if matches!(reason.code(), Code::ResourceExhausted | Code::Unavailable) {
            details.set_retry_info(Some(RETRY_DELAY));
        }
        Self::with_error_details(reason.code(), message, details)
    }
}

impl From<Refusal> for pb::Refusal {
    fn from(Refusal { reason, message }: Refusal) -> Self {
        count_refusal(reason);
        Self { code: reason.code().into(), reason: <&str>::from(reason).into(), message }
    }
}

impl From<pb::Refusal> for Refusal {
    fn from(refusal: pb::Refusal) -> Self {
        Self { reason: refusal.reason.parse().unwrap_or(Reason::BadRequest), message: refusal.message }
    }
}

impl Refusal {
    /// The refusal that a node sent, or nothing if the status came from the transport.
    pub fn of_status(status: &Status) -> Option<Self> {
        let reason = status.get_details_error_info()?.reason.parse().ok()?;
        Some(Self { reason, message: status.message().to_owned() })
    }
}
