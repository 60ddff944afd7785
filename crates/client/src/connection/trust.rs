//! Whether to believe whoever listens at an address that nobody chose, and how to be believed.
//!
//! A daemon sees every message, and can hand a Python client any pickle.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::{fs, io};

use brokerd_protocol::{address, error};

use super::destination::Destination;
use crate::Result;

/// Refuses a daemon that another ordinary user could have planted. Nothing has been sent to it yet.
pub(super) fn check(socket: &OwnedFd, to: &Destination) -> Result<()> {
    let (path, is_abstract) = (&to.socket, address::abstract_name(&to.socket).is_some());
    if !to.is_default && !is_abstract {
        return Ok(());
    }
    let owner = listener_uid(socket)
        .map_err(|cause| error!(Unreachable, "cannot tell who listens at {path:?}: {cause}"))?;
    let is_system = path == Path::new(address::SYSTEM_SOCKET);
    if owner == 0
        || owner == rustix::process::geteuid().as_raw()
        || (is_system && is_reserved_for(owner, path))
    {
        return Ok(());
    }
    // An abstract name has no permissions, so any user can listen on it.
    let advice = if is_abstract {
        "an abstract socket is trusted only if it is yours or root's; use a socket file to share a \
         daemon between users"
    } else {
        "is not trusted at a default address; if you do trust it, name it with BROKERD_SOCKET"
    };
    Err(error!(Denied, "the socket {path:?} belongs to user {owner}, and {advice}"))
}

/// The socket and the key of the last private daemon that admitted this process, or an ancestor
/// of its forks, as root. Nobody waits for the lock, since a fork may have left it locked.
static KEY: RwLock<Option<(PathBuf, String)>> = RwLock::new(None);

/// Notes the arena's secret name, by which a private daemon knows this process after a `setuid`.
pub(super) fn keep_key(to: &Destination, arena: &OwnedFd) {
    if address::abstract_name(&to.socket).is_some()
        && rustix::process::geteuid().is_root()
        && let Ok(name) = fs::read_link(format!("/proc/self/fd/{}", arena.as_raw_fd()))
        && let Ok(mut key) = KEY.try_write()
    {
        *key = Some((to.socket.clone(), name.to_string_lossy().into()));
    }
}

pub(super) fn key_for(to: &Destination) -> Option<String> {
    let (socket, key) = KEY.try_read().ok()?.clone()?;
    (socket == to.socket).then_some(key)
}

/// Whether only root, or `owner` with root's leave, can have put a socket at `path`.
fn is_reserved_for(owner: u32, path: &Path) -> bool {
    let is_closed_to_all_but = |directory: &Path, uid: u32| {
        fs::metadata(directory)
            .is_ok_and(|it| [0, uid].contains(&it.uid()) && it.mode() & 0o022 == 0)
    };
    let mut directories = path.ancestors().skip(1);
    directories.next().is_some_and(|directory| is_closed_to_all_but(directory, owner))
        && directories.all(|directory| is_closed_to_all_but(directory, 0))
}

/// rustix cannot express the process id 0, which a daemon outside our container has.
fn listener_uid(socket: &OwnedFd) -> io::Result<u32> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, value) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the descriptor is open, and the pointers are to a `ucred` and its length.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) }
    {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}
