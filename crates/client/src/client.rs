//! The client. Each kind of thing that it opens adds its own methods to it, in its own file.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::Request;
use brokerd_protocol::reports::Page;
use serde::de::DeserializeOwned;

use crate::connection::Connection;
use crate::{ClientInfo, QueueInfo, Result, Status};

/// Runs a future to its end, as [`Client::block_on_with`] can, or gives it up with an error.
pub type Blocker = fn(&Client, Pin<&mut dyn Future<Output = ()>>) -> Result<()>;

/// A connection to the daemon. Clones share it, and so does everything opened through it.
#[derive(Clone)]
pub struct Client {
    connection: Arc<Connection>,
}

impl Client {
    pub(crate) fn new(connection: Arc<Connection>) -> Self {
        Self { connection }
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// The daemon and this namespace at a glance.
    pub fn status(&self) -> Result<Status> {
        self.connection.call(&Request::Status {})?.report()
    }

    /// Has a supervised daemon hand over to the program that is now installed in its place, and
    /// waits until that one runs. Clients stay connected. On an error the old one has gone on.
    pub fn restart(&self) -> Result<()> {
        self.connection.call(&Request::Restart {}).map(drop)
    }

    /// Whether this namespace would admit a process with this user and these groups as a member.
    /// A program that acts for other users asks this first.
    pub async fn is_member_async(&self, uid: u32, groups: Vec<u32>) -> Result<bool> {
        Ok(self.connection.request(&Request::IsMember { uid, groups }).await?.value()? != 0)
    }

    /// Every queue, topic and subscription.
    pub fn queues(&self) -> Result<Vec<QueueInfo>> {
        self.list(|from| Request::ListQueues { from })
    }

    /// Every client, with what it holds.
    pub fn clients(&self) -> Result<Vec<ClientInfo>> {
        self.list(|from| Request::ListClients { from })
    }

    pub(crate) fn list<T: DeserializeOwned>(
        &self,
        request: impl Fn(u64) -> Request<'static>,
    ) -> Result<Vec<T>> {
        let (mut rows, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let page: Page<T> = self.connection.call(&request(from))?.report()?;
            rows.extend(page.rows);
            next = page.next;
        }
        Ok(rows)
    }

    /// The socket that this client connected to.
    pub fn socket(&self) -> &Path {
        &self.connection.destination.socket
    }

    /// The namespace that this client joined.
    pub fn namespace(&self) -> &str {
        &self.connection.destination.namespace
    }

    /// A number that tells this daemon from any other, and so says where a handle is good.
    pub fn daemon_identity(&self) -> u64 {
        self.connection.welcome.identity
    }

    /// What the daemon has last said about a request that has waited for memory for 5 s, if that is
    /// news. It is meant for the program's user.
    pub fn take_warning(&self) -> Option<String> {
        self.connection.if_own(|session| session.take_warning())
    }

    /// Says how many threads of this program might free memory. At first that is 1. A wait for memory
    /// that no other process can end fails with `ArenaFull` only once so many wait.
    pub fn set_threads(&self, count: u32) {
        self.connection.change(|session| session.set_threads(count));
    }

    /// The arena's budget in bytes, which no payload can exceed.
    pub fn budget(&self) -> u64 {
        self.connection.budget()
    }

    /// Whether `other` is this client or a clone of it.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connection, &other.connection)
    }

    /// False once the connection is known to have ended, and in a forked child.
    pub fn is_connected(&self) -> bool {
        self.connection.is_open()
    }

    /// Ends the connection for every clone. Claims are retried, and views stay readable.
    pub fn close(&self) {
        self.connection.close();
    }

    /// Lets an event loop drive this client's futures.
    ///
    /// Poll the client's [descriptor](AsFd) for reading and call this when it is ready. It wakes
    /// the futures that have news, or whose time is up. Other threads that use the client may wake
    /// them too.
    pub fn dispatch(&self) {
        self.connection.dispatch();
    }

    /// Blocks on a future that waits for nothing but this client, and leaves it alive.
    ///
    /// Returns `None` once `timeout` has passed, or sooner if a signal arrives. So a program can do
    /// something else now and then without withdrawing what it has asked for.
    pub fn block_on_timeout<F>(&self, future: Pin<&mut F>, timeout: Duration) -> Option<F::Output>
    where
        F: Future + ?Sized,
    {
        self.connection.block_on_timeout(future, Some(timeout))
    }

    /// Blocks on such a future, and leaves each pause between two polls to the caller.
    ///
    /// `pause` is given a function that sleeps until there is news, a signal arrives or its timeout
    /// has passed. A language's runtime can let go of its own lock around that, and end the wait
    /// with an error before anything has been taken.
    #[inline]
    pub fn block_on_with<F: Future, E>(
        &self,
        future: F,
        pause: impl FnMut(&(dyn Fn(Duration) + Sync)) -> Result<(), E>,
    ) -> Result<F::Output, E> {
        self.connection.block_on_with(future, pause)
    }

    /// Has `blocker` do the waiting of the calls that have no async form, such as opening a queue.
    /// Only the first one that is set counts.
    pub fn set_blocker(&self, blocker: Blocker) {
        let _ = self
            .connection
            .blocker
            .set(Box::new(move |connection, future| blocker(&Self::new(connection), future)));
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.descriptor()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("socket", &self.socket())
            .field("namespace", &self.namespace())
            .finish()
    }
}
