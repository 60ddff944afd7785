//! Finishing what a stalled daemon has left open, once it goes on.
//!
//! Frames that found no room must still be sent, and what comes for a request that was given up must
//! be given back, even if the program never uses the client again. So a thread does both, and ends.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Connection;
use super::session::State;

const LOOK_INTERVAL: Duration = Duration::from_millis(5);

impl State {
    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        (self.buffers.is_blocked || self.timeouts.has_overdue()) && self.closed.is_none()
    }
}

impl Connection {
    /// The caller has set `has_helper`, and let go of the lock.
    #[cold]
    pub(super) fn start_helper(&self) {
        let start = |connection: Arc<Self>| {
            thread::Builder::new().name("brokerd-stall".into()).spawn(|| outlast_stall(connection))
        };
        if self.this.upgrade().is_none_or(|connection| start(connection).is_err()) {
            // Each send tries to flush too, and the next one starts a helper if it can.
            self.lock().has_helper = false;
        }
    }
}

fn outlast_stall(mut connection: Arc<Connection>) {
    loop {
        let is_blocked = connection.locked(|session| {
            session.flush();
            session.catch_up();
            session.state.has_helper = session.state.is_stalled();
            session.state.has_helper.then_some(session.state.buffers.is_blocked)
        });
        let Some(is_blocked) = is_blocked else { return };
        // Unsent frames keep the connection open. All else the daemon takes back at the hang-up.
        let (weak, _kept) = (Arc::downgrade(&connection), is_blocked.then_some(connection));
        thread::sleep(LOOK_INTERVAL);
        let Some(alive) = weak.upgrade() else { return };
        connection = alive;
    }
}
