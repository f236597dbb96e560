//! The task that serves a call. Ending it resets the call's stream, and frees whatever that has not sent.

use futures_util::future::{AbortHandle, Abortable};

tokio::task_local! {
    static CALL: AbortHandle;
}

/// Runs each HTTP/2 stream as a task of its own. An HTTP/1 call has the task of its connection.
#[derive(Clone)]
pub(super) struct Spawner;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, serving: F) {
        let (handle, registration) = AbortHandle::new_pair();
        tokio::spawn(CALL.scope(handle, Abortable::new(serving, registration)));
    }
}

/// What ends the call that is being served.
pub(crate) fn current_call() -> AbortHandle {
    CALL.get()
}
