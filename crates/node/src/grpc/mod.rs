//! The gRPC services that both roles serve: `Ledger` and `Trust`. A handler finds its caller, and hands on to `api`.
//!
//! It leaves out `CaseManager` and `Replica`, which each role's own `grpc` folder has.

mod credit;
mod duplex;
mod ledger;
mod trust;

pub use credit::{Credit, Taken, for_links};
pub use duplex::duplex;
pub(crate) use ledger::LedgerService;
pub(crate) use trust::TrustService;
