//! Carrying on after a cold start: a new connection, and whatever was open on the old one.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use brokerd_protocol::ErrorKind::{Disconnected, Unreachable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::connection::Destination;
use crate::{Claim, Client, ConnectOptions, Message, Queue, Result};

/// The pause between two tries to reach a daemon that may be gone for hours.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

type Open<T> = Box<dyn FnMut(&Client) -> Result<T> + Send>;

/// A queue, a subscription or anything else that is opened again once its daemon has been replaced.
///
/// A call that was under way when the daemon went still fails with
/// [`Disconnected`](crate::ErrorKind::Disconnected). A put may have arrived all the same, so only
/// [`get`](Self::get) and [`claim`](Self::claim) are repeated.
///
/// ```no_run
/// # fn main() -> brokerd_client::Result<()> {
/// let mut jobs = brokerd_client::Client::options().reconnecting(|client| client.queue("jobs"))?;
/// jobs.current()?.put(b"job")?;
/// jobs.claim()?.ack()?;
/// # Ok(()) }
/// ```
pub struct Reconnecting<T> {
    options: ConnectOptions,
    /// Found only once. While a user's daemon is away, the default place is the machine's daemon.
    destination: Destination,
    open: Open<T>,
    /// Both are dropped with their daemon, so that they do not keep its arena in memory.
    client: Option<Client>,
    opened: Option<T>,
}

impl ConnectOptions {
    /// Connects and calls `open`, and does both again whenever the connection has ended.
    pub fn reconnecting<T>(
        self,
        mut open: impl FnMut(&Client) -> Result<T> + Send + 'static,
    ) -> Result<Reconnecting<T>> {
        let client = self.connect()?;
        Ok(Reconnecting {
            options: self,
            destination: client.connection().destination.clone(),
            opened: Some(open(&client)?),
            client: Some(client),
            open: Box::new(open),
        })
    }
}

impl<T> Reconnecting<T> {
    /// What was opened on the present daemon. If there is none, this waits for the next.
    ///
    /// An error of `open` is returned, and the next call tries again.
    pub fn current(&mut self) -> Result<&T> {
        self.current_timeout(Duration::MAX)
    }

    /// [`current`](Self::current) with a limit on the wait, after which it fails with
    /// [`Unreachable`](crate::ErrorKind::Unreachable) or `Disconnected`.
    pub fn current_timeout(&mut self, timeout: Duration) -> Result<&T> {
        let started = Instant::now();
        loop {
            match self.renew() {
                Ok(opened) => return Ok(self.opened.insert(opened)),
                Err(error)
                    if matches!(error.kind(), Unreachable | Disconnected)
                        && started.elapsed() < timeout =>
                {
                    self.destination.interrupt.map_or(Ok(()), |check| check())?;
                    thread::sleep(RETRY_INTERVAL.min(timeout.saturating_sub(started.elapsed())));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether the daemon of the last connection is still there. This costs a system call.
    pub fn is_connected(&self) -> bool {
        // A client that only writes to shared memory would not notice for a while.
        self.client.as_ref().is_some_and(|client| client.is_connected() && !has_hung_up(client))
    }

    /// Takes what is open, or else tries once to open it.
    fn renew(&mut self) -> Result<T> {
        if !self.is_connected() {
            (self.opened, self.client) = (None, None);
        }
        let client = match &mut self.client {
            Some(client) => client,
            none => none.insert(self.options.connect_once(self.destination.clone())?),
        };
        self.opened.take().map_or_else(|| (self.open)(client), Ok)
    }
}

impl Reconnecting<Queue> {
    /// [`Queue::get`], which goes on waiting at the next daemon.
    pub fn get(&mut self) -> Result<Message> {
        self.receive(Queue::get)
    }

    /// [`Queue::claim`], which goes on waiting at the next daemon. A claim ends with its daemon.
    pub fn claim(&mut self) -> Result<Claim> {
        self.receive(Queue::claim)
    }

    fn receive<M>(&mut self, take: fn(&Queue) -> Result<M>) -> Result<M> {
        // A consumer notices a hang-up by itself, and so is spared the system call.
        let mut taken = self.opened.as_ref().map(take);
        loop {
            match taken {
                Some(Ok(message)) => return Ok(message),
                Some(Err(error)) if error.kind() != Disconnected => return Err(error),
                _ => taken = Some(take(self.current()?)),
            }
        }
    }
}

fn has_hung_up(client: &Client) -> bool {
    let socket = client.connection().socket();
    poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

impl<T: fmt::Debug> fmt::Debug for Reconnecting<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconnecting")
            .field("socket", &self.destination.socket)
            .field("opened", &self.opened)
            .finish_non_exhaustive()
    }
}
