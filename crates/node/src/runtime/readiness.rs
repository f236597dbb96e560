//! Whether a node that is alive should also be sent calls.

use std::sync::atomic::{AtomicBool, Ordering};

use caseledger_ledger::Core;
use caseledger_shared::{
    refusal,
    refusal::{Reason, Refusal, Result},
};

use super::{Node, Writing};

#[derive(Default)]
pub(super) struct Readiness {
    is_catching_up: AtomicBool,
    is_draining: AtomicBool,
}

fn catching_up() -> Refusal {
    refusal!(
        CatchingUp,
        "this replica is catching up with the manager, so it cannot say what is not there; try again shortly, or ask another"
    )
}

/// What a node that is catching up says in place of `refusal`.
pub(super) fn without_claiming_absence(refusal: Refusal) -> Refusal {
    if matches!(refusal.reason, Reason::CaseNotFound | Reason::PastTail) { catching_up() } else { refusal }
}

impl<C: Core> Node<C> {
    /// While a node is catching up it serves what it holds, but never says that a case or an entry is absent.
    pub fn set_catching_up(&self, is_catching_up: bool) {
        self.readiness.is_catching_up.store(is_catching_up, Ordering::Release);
    }

    pub fn is_catching_up(&self) -> bool {
        self.readiness.is_catching_up.load(Ordering::Acquire)
    }

    /// For an answer that says by its silence what is absent, as a list does.
    pub(crate) fn check_caught_up(&self) -> Result<()> {
        if self.is_catching_up() { Err(catching_up()) } else { Ok(()) }
    }

    /// The node is about to stop. It still serves, while balancers take it out of their rotation.
    pub(crate) fn begin_to_drain(&self) {
        self.readiness.is_draining.store(true, Ordering::Release);
    }

    pub(crate) fn is_serving(&self) -> bool {
        !self.readiness.is_draining.load(Ordering::Acquire) && self.writing() != Writing::Refused
    }

    /// A manager whose gate is shut is ready, since the replicas that can open it may come through a balancer.
    pub(crate) fn is_ready(&self) -> bool {
        self.is_serving() && !self.is_catching_up() && self.peek(|core, _| core.ledger().keys.may_sign())
    }
}
