//! Moving calls and their messages, within the node's memory.
//!
//! | File | Does |
//! |---|---|
//! | `port` | Takes connections, and runs each call as a `task` that can be ended from outside |
//! | `memory` | Gives each large message room in the node's budget, and ends the stalled calls that hold it |
//! | `backlog` | Bounds the streams whose bytes wait unread |
//! | `incoming`, `outgoing` | Turn a stream's bytes into messages and back |
//!
//! Tonic would do the last, but its buffers stay as large as a stream's largest message for as long as the stream is
//! open. It leaves out who is calling, and what the messages mean.

mod backlog;
mod coalesce;
mod incoming;
mod memory;
mod outgoing;
mod port;
mod task;

pub(crate) use backlog::Listening;
pub use incoming::{Incoming, incoming};
pub(crate) use memory::{Budget, SMALL_BYTES};
pub use memory::{Memory, Room, memory_of};
pub(crate) use outgoing::{IsStream, take_stream, trailers_of};
pub use outgoing::{ResponseStream, respond_with_pages, respond_with_stream};
pub(crate) use port::{Port, is_grpc};
pub(crate) use task::current_call;
