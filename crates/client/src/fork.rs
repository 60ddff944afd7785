//! What a fork does to connections.
//!
//! The child inherits views of blocks that the parent may release at any time. So just before the
//! fork, the parent's holds are pinned to a new description of the arena, which the child maps
//! copy-on-write in place of the parent's. The pin lasts until the child exits or execs. The child
//! lets go of everything else, so that it cannot hide its parent's death.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::mem;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use rustix::event::{EventfdFlags, eventfd};

use crate::connection::Connection;

type Registry = Vec<Weak<Connection>>;

static CONNECTIONS: Mutex<Registry> = Mutex::new(Vec::new());
static FORKS: AtomicU64 = AtomicU64::new(0);

struct Fork {
    registry: MutexGuard<'static, Registry>,
    pins: Vec<(Arc<Connection>, Option<OwnedFd>)>,
}

thread_local! {
    static UNDER_WAY: RefCell<Option<Fork>> = const { RefCell::new(None) };
}

/// How many forks lie between this process and the first that connected.
#[inline]
pub(crate) fn generation() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

pub(crate) fn register(connection: &Arc<Connection>) {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
    let mut registry = registry();
    registry.retain(|other| other.strong_count() > 0);
    registry.push(Arc::downgrade(connection));
}

fn registry() -> MutexGuard<'static, Registry> {
    CONNECTIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    let registry = registry();
    let with_pin = |connection: Arc<Connection>| {
        let pin = connection.pin().ok();
        (connection, pin)
    };
    let pins = registry.iter().filter_map(Weak::upgrade).map(with_pin).collect();
    UNDER_WAY.set(Some(Fork { registry, pins }));
}

extern "C" fn in_parent() {
    UNDER_WAY.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Some(Fork { mut registry, pins }) = UNDER_WAY.take() else { return };
    registry.clear();
    for (connection, pin) in pins {
        connection.arena().make_private(pin.as_ref().map(AsFd::as_fd));
        if let Ok(inert) = eventfd(0, EventfdFlags::CLOEXEC) {
            for inherited in [connection.socket(), connection.arena().file()] {
                // SAFETY: the number stays open and owned by the connection, which is now unusable.
                unsafe { libc::dup3(inert.as_raw_fd(), inherited.as_raw_fd(), libc::O_CLOEXEC) };
            }
        }
        // A thread that the child does not have may have been half-way through changing it.
        mem::forget(connection);
    }
}
