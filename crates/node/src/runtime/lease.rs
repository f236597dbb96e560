//! What a node's tasks ask of the committer where the log is shared: the writer lease, or a look at the log's end.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    time::Duration,
};

use caseledger_ledger::Core;
use caseledger_shared::refusal::{Refusal, Result};
use tokio::sync::watch;

use super::{Node, Writing};

/// Far less than the silence after which another manager may take the lease away.
const LEASE_TRUSTED_FOR: Duration = Duration::from_millis(100);

/// What the node's tasks are waiting for.
#[derive(Default)]
pub(crate) struct LeaseRequests {
    pub is_lease_wanted: AtomicBool,
    /// Counts the calls that have asked to see the log's end, and those that have been shown it.
    pub asked: AtomicU64,
    pub answered: watch::Sender<u64>,
}

impl<C: Core> Node<C> {
    pub(crate) async fn await_lease(&self) {
        let mut writing = self.writing.subscribe();
        if *writing.borrow_and_update() == Writing::NeedsLease
            && let Some(lease_requests) = &self.lease_requests
        {
            lease_requests.is_lease_wanted.store(true, Ordering::Release);
            self.work.notify_one();
            _ = writing.changed().await;
        }
    }

    /// Returns once the node holds all that any manager had acknowledged when this was called. So nothing is refused,
    /// called split or let through on stale state.
    pub(crate) async fn catch_up(&self) -> Result<(), Refusal> {
        let Some(lease_requests) = &self.lease_requests else { return Ok(()) };
        if matches!(self.writing(), Writing::WithLease(at) if at.elapsed() < LEASE_TRUSTED_FOR) {
            return Ok(());
        }
        let (number, mut answered, mut writing) = (
            lease_requests.asked.fetch_add(1, Ordering::AcqRel),
            lease_requests.answered.subscribe(),
            self.writing.subscribe(),
        );
        self.work.notify_one();
        tokio::select! {
            _ = answered.wait_for(|answered| *answered > number) => Ok(()),
            _ = writing.wait_for(|writing| *writing == Writing::Refused) => Err(self.store_failure()),
        }
    }
}
