//! What a fork does to connections.
//!
//! The child inherits views of blocks that the parent may release at any time. So just before the
//! fork, the parent's holds are pinned to a new description of the arena, which lasts until the
//! child exits or execs. [`memory`] gives the child its views. The child lets go of everything
//! else, so that it cannot hide its parent's death.
#![allow(unsafe_code)]

mod memory;

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use rustix::event::{EventfdFlags, eventfd};

use self::memory::{Pin, Plan};
use crate::connection::Connection;
use crate::fork_generation;
use crate::ranges::Table;

type Registry = Vec<Weak<Connection>>;

static CONNECTIONS: Mutex<Registry> = Mutex::new(Vec::new());

struct Fork {
    registry: MutexGuard<'static, Registry>,
    inherited: Vec<Inherited>,
}

/// A connection that the child is about to inherit.
struct Inherited {
    /// Locked, so that no view begins or ends between the plan and the fork.
    ranges: MutexGuard<'static, Table>,
    plan: Plan,
    connection: Arc<Connection>,
}

thread_local! {
    /// Without a destructor, so that it still works for a fork in an `atexit` handler.
    static UNDER_WAY: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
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
    let connections: Vec<_> = registry.iter().filter_map(Weak::upgrade).collect();
    // Other threads go on during this wait for the daemon. The pin may miss what they get
    // meanwhile.
    let pin = |connection: &Arc<Connection>| {
        let first_unpinned = connection.ranges().lock().next_number();
        connection.pin().ok().map(|file| Pin { file, first_unpinned })
    };
    let pins: Vec<_> = connections.iter().map(pin).collect();
    let inherited = connections.into_iter().zip(pins).map(|(connection, pin)| {
        // SAFETY: `Inherited` drops the guard before the connection.
        let mut ranges = unsafe { &*Arc::as_ptr(&connection) }.ranges().lock();
        let plan = Plan::new(connection.arena(), &mut ranges, pin);
        Inherited { ranges, plan, connection }
    });
    UNDER_WAY.set(Some(ManuallyDrop::new(Fork { registry, inherited: inherited.collect() })));
}

extern "C" fn in_parent() {
    drop(UNDER_WAY.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    fork_generation::advance();
    let Some(Fork { mut registry, inherited }) = UNDER_WAY.take().map(ManuallyDrop::into_inner)
    else {
        return;
    };
    registry.clear();
    for Inherited { mut ranges, plan, connection } in inherited {
        ranges.unmap_idle();
        drop(ranges);
        // SAFETY: this is the child, which has one thread, and has made no call since the plan.
        unsafe { plan.carry_out() };
        close_descriptors(&connection);
        // A thread that the child does not have may have been half-way through changing it.
        mem::forget(connection);
    }
}

fn close_descriptors(connection: &Connection) {
    let socket = connection.socket().as_raw_fd();
    // SAFETY: the connection is unusable now, and is never dropped. An event loop may still watch
    // the socket's number, so that stays open. Closing the arena first frees a number for the swap.
    unsafe {
        connection.arena().files().for_each(|file| _ = libc::close(file.as_raw_fd()));
        match eventfd(0, EventfdFlags::CLOEXEC) {
            Ok(inert) => libc::dup3(inert.as_raw_fd(), socket, libc::O_CLOEXEC),
            Err(_) => libc::close(socket),
        };
    }
}
