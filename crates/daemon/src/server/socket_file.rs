//! The care that the socket's file needs.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, geteuid, test_kill_process};

use super::error::Context;
use super::{Error, sys};
use crate::config::Audience;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Freeing a large arena can take a killed daemon this long.
const ORPHAN_WAIT: Duration = Duration::from_secs(5);

pub(super) fn new_socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

pub(super) fn in_use(path: &Path) -> Error {
    Error::new(format!(
        "{path:?} is in use by a running process; stop that one, or choose another path with --socket"
    ))
}

pub(super) fn unusable(path: &Path, cause: io::Error) -> Error {
    Error::new(format!("cannot listen at {path:?}: {cause}; choose another path with --socket"))
}

/// Makes `path` ours to bind. A socket that nothing listens on is the only thing ever removed.
pub(super) fn claim_path(path: &Path, address: &SocketAddrUnix) -> Result<Lock, Error> {
    if let Some(directory) = path.parent() {
        create_directory(directory).map_err(|cause| unusable(path, cause))?;
    }
    let lock = Lock::beside(path)?;
    let Ok(existing) = fs::symlink_metadata(path) else { return Ok(lock) };
    if !existing.file_type().is_socket() {
        return Err(Error::new(format!(
            "{path:?} exists and is not a socket; move it, or choose another path with --socket"
        )));
    }
    match probe(address) {
        Err(Errno::CONNREFUSED) => fs::remove_file(path).map_err(|cause| unusable(path, cause))?,
        Err(cause @ (Errno::ACCESS | Errno::PERM)) => return Err(unusable(path, cause.into())),
        _ => return Err(in_use(path)),
    }
    tracing::info!("replacing the stale socket {path:?}");
    Ok(lock)
}

/// Connects, to learn whether anything listens.
///
/// A daemon outlives its killed supervisor by a moment. So if the process that made the socket has
/// gone, this waits for the socket to follow.
fn probe(address: &SocketAddrUnix) -> rustix::io::Result<()> {
    let started = Instant::now();
    loop {
        let socket = new_socket()?;
        net::connect(&socket, address)?;
        let maker = sys::peer_credentials(socket.as_fd()).ok();
        let maker = maker.and_then(|maker| Pid::from_raw(maker.pid as i32));
        let has_gone = maker.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH));
        if !has_gone || started.elapsed() > ORPHAN_WAIT {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Whatever the umask, a new directory leaves it to the socket's mode who may connect.
fn create_directory(directory: &Path) -> io::Result<()> {
    let is_missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
    let missing: Vec<&Path> = directory.ancestors().take_while(is_missing).collect();
    fs::create_dir_all(directory)?;
    missing.iter().try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))
}

/// Gives the socket at `path` the group and the mode for `audience`.
pub(super) fn open_to(path: &Path, audience: Audience) -> io::Result<()> {
    // Through a descriptor, so that nothing but a socket of ours is ever changed.
    let file =
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.file_type().is_socket() || metadata.uid() != geteuid().as_raw() {
        return Err(io::Error::other("it is not a socket of the daemon's user"));
    }
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let mode = match audience {
        Audience::Owner => 0o600,
        Audience::Group(gid) if chown(&path, None, Some(gid)).is_ok() => 0o660,
        // Only root and its members can give a file to a group. The handshake still checks.
        Audience::Group(_) | Audience::Everyone => 0o666,
    };
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// A file that is removed on drop, unless something else has taken its place.
pub(super) struct OwnFile {
    path: PathBuf,
    identity: (u64, u64),
}

fn identity(metadata: &fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl OwnFile {
    pub fn at(path: &Path) -> Option<Self> {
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
pub(super) struct Lock {
    name: Option<OwnFile>,
    _file: File,
}

impl Lock {
    /// In a forked child: closes its descriptor, and leaves the file.
    pub fn leave_to_parent(self) {
        std::mem::forget(self.name);
    }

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
                return Ok(Self { name: OwnFile::at(path.as_ref()), _file: file });
            }
        }
    }
}
