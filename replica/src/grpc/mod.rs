//! The replica's own gRPC: the `Replica` service, and its side of `Ledger`'s writes, which it passes on to the manager.
//!
//! A write is answered only once this replica has applied its entry, so a client always reads what it has written.
//!  It leaves out every decision.

mod backend;

mod replica;

use std::sync::Arc;

use caseledger_node::Node;
use caseledger_proto::{MESSAGE_BYTES_MAX, node::replica_server};
use tokio::sync::Semaphore;
use tonic::service::Routes;

use crate::{core::Replica, link::Link};

pub const NAMES: &[&str] = &[replica_server::SERVICE_NAME];

/// How many bytes of acts may await the manager's answer. Past it, writers wait.
const FORWARDING_BYTES_MAX: usize = 16 << 20;

pub struct Service {
    node: Arc<Node<Replica>>,
    link: Arc<Link>,
    forwarding: Arc<Semaphore>,
}

impl Service {
    pub fn new(node: Arc<Node<Replica>>, link: Arc<Link>) -> Self {
        Self { node, link, forwarding: Arc::new(Semaphore::new(FORWARDING_BYTES_MAX)) }
    }
}

pub fn routes(service: Arc<Service>) -> Routes {
    Routes::new(replica_server::ReplicaServer::from_arc(service).max_decoding_message_size(MESSAGE_BYTES_MAX))
}
