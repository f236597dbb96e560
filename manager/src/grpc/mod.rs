//! The manager's own gRPC: the `CaseManager` service, with `Sync` for the links, and its side of `Ledger`'s writes.
//!
//! A handler parses its message, takes one step on the core, and words the result. It leaves out every decision.

mod backend;
mod case_manager;
mod recovery;
mod sync;

use std::sync::Arc;

use caseledger_node::Node;
use caseledger_proto::{MESSAGE_BYTES_MAX, node::case_manager_server};
use tonic::service::Routes;

use crate::core::Manager;

pub const NAMES: &[&str] = &[case_manager_server::SERVICE_NAME];

pub struct Service {
    pub node: Arc<Node<Manager>>,
}

pub fn routes(service: Arc<Service>) -> Routes {
    let manager = case_manager_server::CaseManagerServer::from_arc(service);
    Routes::new(manager.max_decoding_message_size(MESSAGE_BYTES_MAX))
}
