//! Logging a lasting fault once, and not at every attempt.

#[derive(Default)]
pub struct LogOnce {
    /// The fault that was last logged, while it lasts.
    logged: Option<String>,
    has_just_failed: bool,
}

impl LogOnce {
    /// Whether to log the fault: it has just begun, or has changed.
    pub fn is_new(&mut self, fault: &str) -> bool {
        let is_new = self.logged.as_deref() != Some(fault);
        if is_new {
            self.logged = Some(fault.into());
        }
        is_new
    }

    /// For reading files again and again: the fault to log, if any. Files that fail only once are being replaced.
    pub fn if_lasting(&mut self, attempt: anyhow::Result<()>) -> Option<String> {
        let had_failed = std::mem::replace(&mut self.has_just_failed, attempt.is_err());
        match attempt {
            Ok(()) => self.logged.take().and(None),
            Err(fault) => Some(format!("{fault:#}")).filter(|fault| had_failed && self.is_new(fault)),
        }
    }

    /// Says that the fault is over. Returns whether there was one.
    pub fn clear(&mut self) -> bool {
        self.logged.take().is_some()
    }
}
