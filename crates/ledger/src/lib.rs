//! What a manager and a replica both keep and decide. It has no sockets, threads or clock, and never asks which of
//! the two it is serving.
//!
//! Each role is a [`Core`]: it is told the time, handles a message, and is polled for what to send. So the simulation
//! drives the same code as a node does. A core holds one [`Ledger`], which joins these parts:
//!
//! | Part | Keeps |
//! |---|---|
//! | [`CaseStore`] | The cases and the metadata, on the log and its index. [`schema`] names all the metadata |
//! | [`Keys`] | The node's identity, and the manifests that it knows |
//! | [`Validations`] | Each validator's latest signature of each case, and how far a quorum has got |
//! | [`SigningScheduler`] | Which cases are due to be signed |
//! | [`Connections`] | What to send on each gossip connection |
//! | [`Forks`] | Evidence that the manager has signed two histories |
//! | [`RepairRequests`] | Which missing entries have been asked for |
//!
//! Two invariants have their entry point here:
//!
//! - **Who sees what.** All that a caller learns of a case comes from a [`CaseView`], which stops at its cut-off.
//! - **A read cannot append.** It gets a [`Reader`], and not the core.
//!
//! It leaves out admitting acts and feeding links (the manager), receiving entries (the replica), and making the log
//! durable (`caseledger-node`).

mod clock;
mod core;
mod forks;
mod gossip;
mod keys;
mod ledger;
mod log_once;
mod rate_limiter;
mod reader;
mod repair_requests;
mod scheduler;
pub mod schema;
mod store;
mod validations;
mod view;
mod waker_slot;

pub use clock::{Belief, Purpose, clocks_agree};
pub use forks::Forks;
pub use gossip::{Connections, End, LinkId, Prefiltered, Verified};
pub use keys::{Disclosure, Keys, Setup};
pub use ledger::{Ledger, service_of};
pub use log_once::LogOnce;
pub use rate_limiter::RateLimiter;
pub use reader::Reader;
pub use repair_requests::{FETCHES_PER_TICK, RepairRequests};
pub use scheduler::SigningScheduler;
pub use store::{
    Absorbed, Case, CaseStore, CaseWalk, Change, Checkpoint, ColdCases, Damage, Findings, Incomplete, ReadPlan,
    Repaired, RetryKey, SetAside, Slice, Tuning, Unfiltered, disk_failure, mentioned_entries, unless_damaged,
};
pub use validations::{Signed, Validations};
pub use view::{CaseView, Invitations};
pub use waker_slot::WakerSlot;

pub use self::core::{Core, Handover, Health, Measure, Origin};
