//! `grpc.health.v1`: whether the node serves, and under the name `readiness` whether it is ready.

use caseledger_ledger::Core;
use caseledger_shared::timing::TICK;
use tokio::time::timeout;
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::runtime::Node;

pub const READINESS: &str = "readiness";

pub(super) struct Health<'a> {
    reporter: HealthReporter,
    services: &'a [&'a str],
    /// Whether the node was last said to be serving, and ready.
    reported: Option<(bool, bool)>,
}

impl<'a> Health<'a> {
    pub fn new(reporter: HealthReporter, services: &'a [&'a str]) -> Self {
        Self { reporter, services, reported: None }
    }

    pub async fn report<C: Core>(&mut self, node: &Node<C>) {
        let (is_serving, is_ready) = (node.is_serving(), node.is_ready());
        if self.reported.replace((is_serving, is_ready)) == Some((is_serving, is_ready)) {
            return;
        }
        let status = |is_up| if is_up { ServingStatus::Serving } else { ServingStatus::NotServing };
        self.reporter.set_service_status(READINESS, status(is_ready)).await;
        for service in self.services.iter().chain(&[""]) {
            self.reporter.set_service_status(service, status(is_serving)).await;
        }
    }

    pub async fn keep_reporting<C: Core>(&mut self, node: &Node<C>) {
        let mut writing = node.writing.subscribe();
        loop {
            self.report(node).await;
            _ = timeout(TICK, writing.changed()).await;
        }
    }
}
