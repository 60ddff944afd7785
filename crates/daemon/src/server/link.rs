//! What joins the daemon to one client.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use brokerd_protocol::shared::WAKE_CLIENT;
use brokerd_protocol::shared::region::Region;
use rustix::net::{self, SendFlags, Shutdown};

pub(super) struct Link {
    pub socket: Rc<OwnedFd>,
    pub region: Option<Region>,
    /// It did not come through the death of an earlier daemon. Its socket reads as hung up.
    pub is_lost: bool,
}

impl Link {
    /// What is left of one. A region is still good for what the client has put in it.
    pub fn lost(region: Option<Region>) -> io::Result<Self> {
        let socket = Rc::new(UnixStream::pair()?.0.into());
        Ok(Self { socket, region, is_lost: true })
    }

    /// Has a client with rings look at them.
    pub fn wake(&self) {
        let _ = net::send(&self.socket, &[WAKE_CLIENT], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}

/// Closing is not enough, since the service manager may have a copy.
pub(super) fn hang_up(socket: impl AsFd) {
    let _ = net::shutdown(socket, Shutdown::Both);
}
