//! A link that keeps ending. Each time it is back at once, so nothing else would show it.

use std::{collections::VecDeque, time::Duration};

use caseledger_ledger::LogOnce;
use caseledger_shared::chain::Now;

/// This many within the window are more than a restart or a rotation causes.
const DROPS_MAX: usize = 3;
const WINDOW: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct LinkDrops {
    pub total: u64,
    /// The uptimes of the last few.
    recent: VecDeque<Duration>,
    last_cause: String,
    logged: LogOnce,
}

impl LinkDrops {
    pub fn record(&mut self, cause: String, now: Now) {
        self.total += 1;
        self.last_cause = cause;
        self.recent.push_back(now.uptime);
        if self.recent.len() > DROPS_MAX {
            self.recent.pop_front();
        }
        match self.warning(now) {
            Some(warning) if self.logged.is_new(&warning) => tracing::warn!("{warning}"),
            Some(_) => {}
            None => _ = self.logged.clear(),
        }
    }

    pub fn warning(&self, now: Now) -> Option<String> {
        let count = self.recent.iter().filter(|at| now.uptime < **at + WINDOW).count();
        (count >= DROPS_MAX)
            .then(|| format!("the link to the manager keeps ending; the last cause: {}", self.last_cause))
    }
}
