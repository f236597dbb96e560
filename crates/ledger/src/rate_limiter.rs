//! A rate limit that is told the time.

use std::time::Duration;

/// Allows a burst, and then one more each interval.
#[derive(Clone, Copy, Debug)]
pub struct RateLimiter {
    interval: Duration,
    burst: u32,
    /// When all that has been taken will have been earned back.
    repaid_at: Duration,
}

impl RateLimiter {
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { interval, burst, repaid_at: Duration::ZERO }
    }

    /// For warnings that a peer can provoke, so that it cannot fill the disk with them.
    pub fn for_logs() -> Self {
        Self::new(50, Duration::from_secs(1))
    }

    pub fn take(&mut self, now: Duration) -> bool {
        let repaid_at = self.repaid_at.max(now) + self.interval;
        let is_allowed = repaid_at <= now + self.interval * self.burst;
        if is_allowed {
            self.repaid_at = repaid_at;
        }
        is_allowed
    }
}
