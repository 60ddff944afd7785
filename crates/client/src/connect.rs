//! Finding a daemon and connecting to it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use brokerd_protocol::shared::RING_VERSION;
use brokerd_protocol::{DEFAULT_NAMESPACE, ErrorKind, address};

use crate::connection::{Connection, Destination};
use crate::{Client, Result, fork};

const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// How to connect. Start from [`Client::options`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConnectOptions {
    socket: Option<PathBuf>,
    namespace: Option<String>,
    name: Option<String>,
    timeout: Duration,
    socket_only: bool,
    interrupt: Option<fn() -> Result<()>>,
}

impl Client {
    /// Connects to the daemon at the [default place](ConnectOptions::socket).
    pub fn connect_default() -> Result<Self> {
        Self::options().connect()
    }

    /// Connects to the daemon at `socket`.
    pub fn connect(socket: impl AsRef<Path>) -> Result<Self> {
        Self::connect_timeout(socket, Duration::ZERO)
    }

    /// Connects to the daemon at `socket`, which has `timeout` to start.
    pub fn connect_timeout(socket: impl AsRef<Path>, timeout: Duration) -> Result<Self> {
        Self::options().socket(socket.as_ref()).timeout(timeout).connect()
    }

    /// Starts choosing how to connect.
    pub fn options() -> ConnectOptions {
        ConnectOptions::default()
    }
}

impl ConnectOptions {
    /// The daemon's socket; `@name` is a name in the abstract namespace.
    ///
    /// The default is `BROKERD_SOCKET`, else `$XDG_RUNTIME_DIR/brokerd/brokerd.sock` if it exists,
    /// else `/run/brokerd/brokerd.sock`. At those two places, a daemon that another
    /// ordinary user could have planted is refused.
    #[must_use]
    pub fn socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.socket = Some(path.into());
        self
    }

    /// The namespace to join. The default is `BROKERD_NAMESPACE`, else `default`.
    #[must_use]
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// What listings call this client. The default is the program's name.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// How long to wait for a daemon that has not started yet. The default is not to wait.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sends frames over the socket, as when the daemon's rings are of another version.
    ///
    /// Payloads are still not copied, but every call costs a round trip.
    #[must_use]
    pub fn socket_only(mut self, socket_only: bool) -> Self {
        self.socket_only = socket_only;
        self
    }

    /// Runs `check` about every 10 ms while connecting waits for the daemon. Its error ends the
    /// attempt, and is returned as it is.
    #[must_use]
    pub fn interrupt(mut self, check: fn() -> Result<()>) -> Self {
        self.interrupt = Some(check);
        self
    }

    /// The socket that [`connect`](Self::connect) would use now.
    pub fn socket_path(&self) -> PathBuf {
        self.destination().socket
    }

    /// Connects.
    pub fn connect(&self) -> Result<Client> {
        let started = Instant::now();
        loop {
            match self.connect_once(self.destination()) {
                Err(error)
                    if error.kind() == ErrorKind::Unreachable
                        && started.elapsed() < self.timeout =>
                {
                    self.interrupt.map_or(Ok(()), |check| check())?;
                    thread::sleep(RETRY_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }

    pub(crate) fn connect_once(&self, destination: Destination) -> Result<Client> {
        let name = self.name.clone().unwrap_or_else(program_name);
        let ring_version = if self.socket_only { 0 } else { RING_VERSION };
        let connection = Connection::open(destination, &name, ring_version)?;
        fork::register(&connection);
        Ok(Client::new(connection))
    }

    fn destination(&self) -> Destination {
        let named = self.socket.clone().or_else(address::from_environment);
        let is_default = named.is_none();
        let socket = named
            .or_else(|| address::user_socket().filter(|path| path.exists()))
            .unwrap_or_else(|| address::SYSTEM_SOCKET.into());
        let namespace = (self.namespace.clone())
            .or_else(|| env::var("BROKERD_NAMESPACE").ok().filter(|name| !name.is_empty()))
            .unwrap_or_else(|| DEFAULT_NAMESPACE.into());
        Destination { socket, is_default, namespace, interrupt: self.interrupt }
    }
}

fn program_name() -> String {
    let program = env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name().unwrap_or_default().to_string_lossy().into_owned()
}
