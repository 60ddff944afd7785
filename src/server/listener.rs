//! The listening socket, and the care that its file needs.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use brokerd_protocol::address;
use rustix::fs::{FlockOperation, Mode, fchmod, flock};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::Error;
use super::error::Context;

const BACKLOG: i32 = 4096;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Listener {
    /// Removed before the lock is let go.
    _socket_file: Option<OwnFile>,
    _lock: Option<Lock>,
    socket: OwnedFd,
    /// Given up at the descriptor limit, so that a client can be told why it is turned away.
    reserve: Option<OwnedFd>,
}

pub(super) enum Arrival {
    Client(OwnedFd),
    /// There is no descriptor to spare for it.
    Surplus(OwnedFd),
    Nobody,
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Self, Error> {
        let address = address::socket_address(path).map_err(Error::new)?;
        let has_file = address::abstract_name(path).is_none();
        let lock = has_file.then(|| claim_path(path, &address)).transpose()?;

        let socket = new_socket().cannot("make a socket")?;
        // The file takes its mode from the socket, so it is never open to others.
        fchmod(&socket, Mode::RUSR | Mode::WUSR).cannot("set the socket's mode")?;
        match net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => return Err(in_use(path)),
            bound => bound.map_err(|cause| unusable(path, cause.into()))?,
        }
        let socket_file = has_file.then(|| OwnFile::at(path)).flatten();
        net::listen(&socket, BACKLOG).cannot("listen")?;
        Ok(Self {
            _socket_file: socket_file,
            _lock: lock,
            reserve: socket.try_clone().ok(),
            socket,
        })
    }

    /// A surplus client must be dropped before the next call.
    pub fn accept(&mut self) -> io::Result<Arrival> {
        if self.reserve.is_none() {
            self.reserve = self.socket.try_clone().ok();
        }
        let accepted = match net::accept_with(&self.socket, FLAGS) {
            Err(Errno::MFILE | Errno::NFILE) if self.reserve.take().is_some() => {
                net::accept_with(&self.socket, FLAGS).map(Arrival::Surplus)
            }
            accepted => accepted.map(Arrival::Client),
        };
        match accepted {
            Err(Errno::AGAIN) => Ok(Arrival::Nobody),
            accepted => Ok(accepted?),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

fn in_use(path: &Path) -> Error {
    Error::new(format!(
        "{path:?} is in use by a running process; stop that one, or choose another path with --socket"
    ))
}

fn unusable(path: &Path, cause: io::Error) -> Error {
    Error::new(format!("cannot listen at {path:?}: {cause}; choose another path with --socket"))
}

/// Makes `path` ours to bind. A socket that nothing listens on is the only thing ever removed.
fn claim_path(path: &Path, address: &SocketAddrUnix) -> Result<Lock, Error> {
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory).map_err(|cause| unusable(path, cause))?;
    }
    let lock = Lock::beside(path)?;
    let Ok(existing) = fs::symlink_metadata(path) else { return Ok(lock) };
    if !existing.file_type().is_socket() {
        return Err(Error::new(format!(
            "{path:?} exists and is not a socket; move it, or choose another path with --socket"
        )));
    }
    match net::connect(new_socket().cannot("make a socket")?, address) {
        Err(Errno::CONNREFUSED) => fs::remove_file(path).map_err(|cause| unusable(path, cause))?,
        Err(cause @ (Errno::ACCESS | Errno::PERM)) => return Err(unusable(path, cause.into())),
        _ => return Err(in_use(path)),
    }
    tracing::info!("replacing the stale socket {path:?}");
    Ok(lock)
}

/// A file that is removed on drop, unless something else has taken its place.
struct OwnFile {
    path: PathBuf,
    identity: (u64, u64),
}

fn identity(metadata: &fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl OwnFile {
    fn at(path: &Path) -> Option<Self> {
        Some(Self {
            path: std::path::absolute(path).ok()?,
            identity: identity(&fs::symlink_metadata(path).ok()?),
        })
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path)
            .is_ok_and(|now| identity(&now) == self.identity && now.len() == 0)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Keeps two daemons that start together from both finding a socket stale.
struct Lock {
    _name: Option<OwnFile>,
    _file: File,
}

impl Lock {
    fn beside(socket: &Path) -> Result<Self, Error> {
        let mut path = socket.as_os_str().to_owned();
        path.push(".lock");
        let mut options = File::options();
        options
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        loop {
            let file = options.open(&path).map_err(|cause| unusable(socket, cause))?;
            flock(&file, FlockOperation::NonBlockingLockExclusive).map_err(|_| in_use(socket))?;
            // Its last holder may have removed it between our opening and our locking.
            if file.metadata().cannot("inspect the lock")?.nlink() > 0 {
                return Ok(Self { _name: OwnFile::at(path.as_ref()), _file: file });
            }
        }
    }
}
