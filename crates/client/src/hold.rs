//! Holds, which keep things alive in the daemon.

use std::fmt;
use std::sync::Arc;

use brokerd_protocol::{Handle, Request};

use crate::connection::Connection;

/// Keeps an object, a queue or a topic alive until it is dropped.
pub struct Hold {
    connection: Arc<Connection>,
    handle: Handle,
    pub(crate) release: Release,
}

/// What the end of a hold tells the daemon.
#[derive(Clone, Copy)]
pub(crate) enum Release {
    InOrder,
    /// No other client can name what is held, so none can tell when it goes.
    Timeless,
    /// A put has taken the hold over, or it has ended at a direct ring.
    None,
}

impl Hold {
    /// Takes charge of a hold that the daemon has just counted.
    #[inline]
    pub(crate) fn adopt(connection: &Arc<Connection>, handle: Handle) -> Self {
        Self { connection: Arc::clone(connection), handle, release: Release::InOrder }
    }

    /// What is held.
    #[inline]
    pub fn handle(&self) -> Handle {
        self.handle
    }

    #[inline]
    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let request = Request::Release { handle: self.handle };
        // If the connection has ended, the daemon releases everything anyway.
        let _ = match self.release {
            Release::InOrder => self.connection.tell(&request),
            Release::Timeless => self.connection.tell_timeless(&request),
            Release::None => Ok(()),
        };
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hold").field(&self.handle.0).finish()
    }
}
