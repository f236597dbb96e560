//! How a core tells whoever polls it that there is something new.

use std::task::Waker;

#[derive(Default)]
pub struct WakerSlot(Option<Waker>);

impl WakerSlot {
    /// Wakes `waker` at the next [`WakerSlot::wake`].
    pub fn wait(&mut self, waker: &Waker) {
        self.0 = Some(waker.clone());
    }

    pub fn wake(&mut self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}

/// Whoever waits on a link that is gone must find that out.
impl Drop for WakerSlot {
    fn drop(&mut self) {
        self.wake();
    }
}
