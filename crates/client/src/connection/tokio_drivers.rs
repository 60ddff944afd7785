//! The tasks that watch a connection's [`Poller`], one in each tokio runtime that uses it.

use std::sync::{Arc, Mutex, PoisonError};

use brokerd_protocol::error;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime;
use tokio::task::AbortHandle;

use super::poller::Poller;
use crate::Result;

#[derive(Default)]
pub(super) struct Drivers(Mutex<Vec<Driver>>);

struct Driver {
    runtime: runtime::Id,
    task: AbortHandle,
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Drivers {
    /// Starts one in the current runtime, if there is one and it has none. It calls `dispatch`
    /// whenever the poller is readable, until that returns false.
    pub fn ensure(
        &self,
        poller: impl FnOnce() -> Result<Arc<Poller>>,
        dispatch: impl Fn() -> bool + Send + 'static,
    ) -> Result<()> {
        let Ok(runtime) = runtime::Handle::try_current() else { return Ok(()) };
        let mut drivers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        drivers.retain(|driver| !driver.task.is_finished());
        if drivers.iter().any(|driver| driver.runtime == runtime.id()) {
            return Ok(());
        }
        let poller = poller()?;
        // SAFETY: the poller owns its descriptor, and never replaces it.
        #[allow(unsafe_code)]
        let watched = unsafe { AsyncFd::register_with_interest(poller, Interest::READABLE) }
            .map_err(|cause| error!(Limit, "tokio cannot watch the connection: {cause}"))?;
        let task = runtime.spawn(async move {
            while let Ok(mut ready) = watched.readable().await {
                ready.clear_ready();
                if !dispatch() {
                    return;
                }
            }
        });
        drivers.push(Driver { runtime: runtime.id(), task: task.abort_handle() });
        Ok(())
    }
}
