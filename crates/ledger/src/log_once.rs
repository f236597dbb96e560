//! Logging a lasting fault once, and not at every attempt.

/// The fault that was last logged, while it lasts.
#[derive(Default)]
pub struct LogOnce(Option<String>);

impl LogOnce {
    /// Whether to log the fault: it has just begun, or has changed.
    pub fn is_new(&mut self, fault: &str) -> bool {
        let is_new = self.0.as_deref() != Some(fault);
        if is_new {
            self.0 = Some(fault.into());
        }
        is_new
    }

    /// Says that the fault is over. Returns whether there was one.
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }
}
