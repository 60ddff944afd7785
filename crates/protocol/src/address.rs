//! Where a daemon listens.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::net::SocketAddrUnix;

use crate::{Error, error};

/// The environment variable that names the socket.
pub const SOCKET_VARIABLE: &str = "BROKERD_SOCKET";

/// The socket of the machine's daemon.
pub const SYSTEM_SOCKET: &str = "/run/brokerd/brokerd.sock";

/// What the kernel leaves of `sun_path` after the terminating zero.
const MAX_PATH_BYTES: usize = 107;

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The socket that the environment names.
pub fn from_environment() -> Option<PathBuf> {
    variable(SOCKET_VARIABLE)
}

/// The socket of this user's daemon, if the user has a runtime directory.
pub fn user_socket() -> Option<PathBuf> {
    variable("XDG_RUNTIME_DIR").map(|directory| directory.join("brokerd/brokerd.sock"))
}

/// For a path that is written `@name`: the name in the abstract namespace, which has no file.
pub fn abstract_name(path: &Path) -> Option<&[u8]> {
    path.as_os_str().as_bytes().strip_prefix(b"@")
}

/// The kernel's address for `path`.
pub fn socket_address(path: &Path) -> Result<SocketAddrUnix, Error> {
    let len = path.as_os_str().len();
    if len == 0 || len > MAX_PATH_BYTES {
        return Err(error!(
            Invalid,
            "the socket path {path:?} is {len} bytes long, and the kernel allows 1 to \
             {MAX_PATH_BYTES}; choose a shorter path, such as one in /run or /tmp"
        ));
    }
    abstract_name(path)
        .map_or_else(|| SocketAddrUnix::new(path), SocketAddrUnix::new_abstract_name)
        .map_err(|cause| error!(Invalid, "{path:?} cannot be a socket path: {cause}"))
}
