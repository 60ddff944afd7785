//! The service manager, if one started us: its socket, its watchdog and the news that it expects.
//!
//! The protocols are those of sd_listen_fds(3), sd_watchdog_enabled(3) and sd_notify(3).

use std::env;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use brokerd_protocol::address;
use brokerd_protocol::shared::now;
use rustix::net::{self, SendFlags, SocketAddrUnix};

use super::error::Context;
use super::{Error, sys};
use crate::broker::Time;

/// How long news may wait for a manager that is busy, as it is during boot.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// Without a manager, it does nothing.
#[derive(Default)]
pub(super) struct Manager {
    /// The listening socket that it passed.
    pub socket: Option<OwnedFd>,
    /// Kept open, so that the watchdog is fed even when no descriptor is free.
    outlet: Option<(UnixDatagram, SocketAddrUnix)>,
    watchdog: Option<Watchdog>,
}

struct Watchdog {
    interval: Duration,
    due: Time,
}

fn number(variable: &str) -> Option<u64> {
    env::var(variable).ok()?.parse().ok()
}

impl Manager {
    /// Must be called before the process opens anything.
    pub fn from_environment() -> Result<Self, Error> {
        // The variables may have been meant for a parent of ours.
        let own = u64::from(std::process::id());
        let socket = match number("LISTEN_FDS").filter(|_| number("LISTEN_PID") == Some(own)) {
            None | Some(0) => None,
            Some(1) => Some(sys::take_passed_descriptor().cannot("take the passed socket")?),
            Some(count) => {
                return Err(Error::new(format!(
                    "the service manager passed {count} sockets; give the socket unit one ListenStream="
                )));
            }
        };
        let Some(path) = env::var_os("NOTIFY_SOCKET").filter(|path| !path.is_empty()) else {
            return Ok(Self { socket, ..Self::default() });
        };
        let address = address::socket_address(Path::new(&path))
            .map_err(|cause| Error::new(format!("NOTIFY_SOCKET: {cause}")))?;
        let outlet = UnixDatagram::unbound().cannot("make a socket")?;
        outlet.set_write_timeout(Some(SEND_TIMEOUT)).cannot("set a timeout")?;
        let watchdog = number("WATCHDOG_USEC")
            .filter(|&timeout| timeout > 0 && number("WATCHDOG_PID").is_none_or(|pid| pid == own))
            .map(|timeout| Watchdog { interval: Duration::from_micros(timeout) / 3, due: Time(0) });
        Ok(Self { socket, outlet: Some((outlet, address)), watchdog })
    }

    pub fn ready(&self, status: &str) {
        self.tell(&format!("READY=1\nSTATUS={status}"));
    }

    pub fn reloading(&self) {
        self.tell(&format!("RELOADING=1\nMONOTONIC_USEC={}", now() / 1000));
    }

    pub fn stopping(&self) {
        self.tell("STOPPING=1");
    }

    /// Only the loop calls this, so a loop that is stuck is noticed.
    #[inline]
    pub fn feed_watchdog(&mut self, now: Time) {
        if let Some(watchdog) = self.watchdog.as_mut().filter(|watchdog| watchdog.due <= now) {
            watchdog.due = now + watchdog.interval;
            let _ = self.send("WATCHDOG=1", SendFlags::DONTWAIT);
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.watchdog.as_ref().map(|watchdog| watchdog.due)
    }

    fn tell(&self, news: &str) {
        if let Err(cause) = self.send(news, SendFlags::empty()) {
            tracing::warn!("cannot notify the service manager: {cause}");
        }
    }

    fn send(&self, news: &str, flags: SendFlags) -> rustix::io::Result<()> {
        let Some((outlet, address)) = &self.outlet else { return Ok(()) };
        let send = || net::sendto(outlet, news.as_bytes(), flags | SendFlags::NOSIGNAL, address);
        rustix::io::retry_on_intr(send).map(drop)
    }
}
