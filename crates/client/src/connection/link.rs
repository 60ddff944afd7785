//! The socket and the rings' memory, which threads use without the connection's lock.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use brokerd_protocol::shared::WAKE_DAEMON;
use brokerd_protocol::shared::region::Region;
use brokerd_protocol::{Error, error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use crate::Result;

pub(super) struct Link {
    pub socket: OwnedFd,
    /// It stays mapped when the rings are closed. Its tickets have all been taken back then.
    pub region: Option<Region>,
    /// The arena's, as the daemon has last told it.
    pub budget: AtomicU64,
}

pub(super) fn hung_up() -> Error {
    error!(Disconnected, "the daemon has closed the connection; see its log, and connect again")
}

impl Drop for Link {
    fn drop(&mut self) {
        // A process that is between its fork and its exec has a copy of the socket.
        self.shut_down();
    }
}

impl Link {
    pub fn shut_down(&self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }

    /// Sends as much as there is room for, and says how much that was.
    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        match net::send(&self.socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Err(Errno::INTR | Errno::AGAIN) => Ok(0),
            sent => sent.map_err(|_| hung_up()),
        }
    }

    /// A full socket has enough wake-ups in it.
    pub fn wake_daemon(&self) -> Result<()> {
        self.send(&WAKE_DAEMON).map(drop)
    }

    pub fn has_hung_up(&self, timeout: Duration) -> bool {
        self.poll(PollFlags::RDHUP, Some(timeout))
    }

    /// Whether the socket is ready. False when the time is up, or a signal came.
    pub fn poll(&self, interest: PollFlags, timeout: Option<Duration>) -> bool {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        poll(&mut [PollFd::new(&self.socket, interest)], timeout.as_ref()) == Ok(1)
    }
}
