//! The Tokio shell around a core: everything that a manager and a replica need to be servers.
//!
//! A call passes these folders from the bottom of the table to the top. Each uses only those above it.
//!
//! | Folder | Does |
//! |---|---|
//! | `transport` | Takes connections, and moves messages within the node's memory budget |
//! | `runtime` | Holds the core behind one lock, makes its log durable, and holds results back until it is |
//! | `api` | Answers a known actor: reads through a `CaseView`, and hands writes to the role's [`Backend`] |
//! | `middleware` | Decides who is calling, and holds it to its quota |
//! | `web`, `grpc` | The pages and the metrics, and the services that both roles have |
//! | `server` | Opens the data folder, and stops cleanly |
//!
//! Two invariants have their entry point here:
//!
//! - **Durable first.** [`Node`] gives a read a handle that cannot append, and a write's result is [`Pending`] until
//!   the log holds it.
//! - **Who is calling?** A route is closed unless `middleware/access.rs` declares it.
//!
//! It leaves out every decision about a case, which is the core's, and the calls that only one role has.

mod api;
mod call_error;
mod certificate;
mod grpc;
mod middleware;
pub mod process;
mod runtime;
mod server;
mod transport;
mod web;

pub use api::{
    Backend, Detail, Gossiper, Pages, Receipts, Upstream, get_case, list_invitations, page_of, present_case,
    present_invitations, present_state,
};
pub use call_error::{Answer, CallError, count_refusal, respond, status_of};
pub use grpc::{Credit, Taken, duplex, for_links};
pub use middleware::caller;
pub use runtime::{Node, Pending, SharedLog, copy_log};
pub use server::{Listener, NodeArgs, READINESS};
pub use transport::{
    Incoming, Memory, ResponseStream, Room, incoming, memory_of, respond_with_pages, respond_with_stream,
};
