//! Connections.

use std::ffi::c_char;
use std::time::Duration;

use ::brokerd_client::Client;

use crate::arguments::{self, optional_text};
use crate::handle::{self, kind};
use crate::status::{brokerd_status, guard};

/// A connection to the daemon.
pub struct brokerd_client(pub(crate) Client);
kind!(brokerd_client, "client");

/// How to connect.
#[repr(C)]
pub struct brokerd_connect_options {
    /// `sizeof(brokerd_connect_options)`.
    pub struct_size: usize,
    /// The daemon's socket. By default it is found as brokerctl does, by BROKERD_SOCKET first.
    pub socket: *const c_char,
    /// The namespace to join. The default is BROKERD_NAMESPACE, else "default".
    pub namespace_name: *const c_char,
    /// What listings call this client. The default is the program's name.
    pub name: *const c_char,
    /// How long to wait for a daemon that has not started yet.
    pub wait_ms: u64,
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Connects to the daemon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_connect(
    options: *const brokerd_connect_options,
    client: Option<&mut *mut brokerd_client>,
) -> brokerd_status {
    handle::give(client, || {
        // SAFETY: the contract, for the options and for their strings.
        let (wait_ms, socket, namespace, name) = unsafe {
            let options = arguments::options(options, "options")?;
            (
                options.wait_ms,
                optional_text(options.socket, "socket")?,
                optional_text(options.namespace_name, "namespace_name")?,
                optional_text(options.name, "name")?,
            )
        };
        let mut options = Client::options().timeout(Duration::from_millis(wait_ms));
        if let Some(socket) = socket {
            options = options.socket(socket);
        }
        if let Some(namespace) = namespace {
            options = options.namespace(namespace);
        }
        if let Some(name) = name {
            options = options.name(name);
        }
        options.connect().map(brokerd_client)
    })
}

/// Ends the connection now, for all that was opened through it. Calls that wait, in any thread, fail
/// with BROKERD_DISCONNECTED, and claims are retried. Messages stay readable. It frees no handle.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_client_close(client: *const brokerd_client) -> brokerd_status {
    guard(|| handle::get(client).map(|client| client.0.close()))
}

/// Frees the handle. The connection ends with the last handle that was opened through it.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_client_free(client: *mut brokerd_client) -> brokerd_status {
    handle::free(client)
}
