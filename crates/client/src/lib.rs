//! The Rust client of caseledger.
//!
//! A [`Client`] dials the first node that answers, and has it prove its key. It stamps and signs each act, sends it
//! again under the same id after a failure, and moves on to the next node. Acts that are submitted at the same time
//! share batches on one stream. A [`Replay`] goes on where it was cut off.
//!
//! ```no_run
#![doc = include_str!("../examples/notes.rs")]
//! ```
//!
//! - An act makes at most one entry, however often it is sent.
//! - No token goes to a node before it has proved the key of the actor that the token is for.
//! - Every entry that is returned has the hash that it claims.
//!
//! A call fails with a gRPC status. `caseledger_proto::convert::refusal_of` gives its reason, and [`is_passing`] says
//! whether a later try may succeed. Any other call of the API is on [`Client::ledger`] and its neighbours.
//!
//! It leaves out checking a case's rules and signatures: that is what a replica, or `caseledger verify`, is for.

mod batcher;
mod client;
mod connection;
pub mod dial;
pub mod files;
pub mod handshake;
mod replay;
pub mod socket;
pub mod system;

pub use client::{Client, Target, all_pages, is_passing};
pub use connection::Config;
pub use replay::{Event, Replay};
