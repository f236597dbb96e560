//! The calls that both roles answer, for an actor that is already known. gRPC and the pages both come here.
//!
//! Every read gets its entries and state from the caller's `CaseView`, and `present` words that as protobuf. `pages`
//! is the one loop over a case's entries. A write is parsed in `submit`, off the lock, and goes to the [`Backend`].
//!
//! It leaves out tokens and quotas, which the middleware has dealt with.

mod backend;
mod cases;
mod gossip;
mod lists;
mod pages;
mod present;
pub(crate) mod submit;
mod watch;

pub use backend::{Backend, Receipts, Upstream};
pub use cases::get_case;
pub(crate) use cases::replay;
pub use gossip::Gossiper;
pub(crate) use lists::list_cases;
pub use lists::{list_invitations, page_of};
pub use pages::Pages;
pub use present::{Detail, present_case, present_invitations, present_state};
pub(crate) use watch::watch_cases;
