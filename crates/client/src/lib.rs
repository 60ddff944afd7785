//! The client of brokerd, a shared-memory message broker for one Linux machine.
//!
//! A producer writes a payload once, into the daemon's arena, and a consumer reads those same
//! bytes.
//!
//! ```no_run
//! # fn main() -> brokerd_client::Result<()> {
//! let client = brokerd_client::Client::connect_default()?;
//! let frames = client.queue("frames")?;
//!
//! frames.put(b"copied once")?;
//! let mut loan = frames.loan(1 << 20)?;
//! loan.fill(7); // written in place
//! loan.send()?;
//!
//! let message = frames.get()?; // at most once
//! assert_eq!(&*message, b"copied once");
//! let job = frames.claim()?; // at least once: it comes back unless it is acknowledged
//! assert_eq!(job.len(), 1 << 20);
//! job.ack()?;
//! # Ok(()) }
//! ```
//!
//! # Waiting
//!
//! A call that can wait has four forms, which fail with [`ErrorKind::Empty`], [`ErrorKind::Full`]
//! or [`ErrorKind::TimedOut`] when their time is up:
//!
//! | Form | Waits |
//! |---|---|
//! | `get()` | for as long as it takes |
//! | `try_get()` | only for the daemon's answer |
//! | `get_timeout(duration)` | at most that long |
//! | `get_async(Option<Duration>)` | as a future; dropping it loses no message |
//!
//! If the daemon is stopped, they fail a [`GRACE`] later, and lose nothing.
//!
//! With the `tokio` feature, futures work in any tokio runtime that has I/O enabled. Any other
//! event loop can drive them through [`Client::dispatch`].
//!
//! # Cold starts
//!
//! A client lasts as long as its daemon's state. [`ConnectOptions::reconnecting`] goes on with the
//! next daemon.
//!
//! # Threads and forks
//!
//! A [`Client`] serves any number of threads: one that waits never blocks another. It has one of
//! its own only while its daemon is stalled. A forked child keeps a private view of its parent's
//! messages, and must connect anew.

mod actor;
mod arena;
mod array;
mod backup;
mod calls;
mod claim;
mod client;
mod connect;
mod connection;
mod context;
mod copy_on_write;
mod envelope;
mod fork;
mod fork_generation;
mod function;
mod hold;
mod loan;
mod message;
mod object;
mod page_map;
mod producer;
mod promise;
mod queue;
mod ranges;
mod receipt;
mod reconnect;
mod reference;
mod resources;
mod select;
mod topic;
mod typed;
mod view;
mod worker;

pub use brokerd_protocol::reports::{
    ActorInfo, FunctionInfo, ObjectInfo, ResourceInfo, SchedulerInfo, TaskInfo, TaskTotals,
    WorkerInfo,
};
pub use brokerd_protocol::reports::{
    ArenaInfo, ClientInfo, DiskInfo, QueueInfo, ServiceInfo, Status, Totals,
};
pub use brokerd_protocol::{
    Encoding, Error, ErrorKind, Fate, Handle, Histogram, Order, Peeked, Placement, Settings,
    Timings, WhenFull,
};

pub use actor::{Actor, ActorOptions};
pub use array::{Array, Element};
pub use backup::QueueCopy;
pub use calls::{
    Answer, BatchCall, Channel, Handler, Loading, Progress, Responder, ServeOptions, Service,
    Stream, Work,
};
pub use claim::{Claim, Lease, MessageId, Outcome};
pub use client::{Blocker, Client};
pub use connect::ConnectOptions;
pub use connection::{GRACE, Receipt, Step};
pub use context::TaskContext;
pub use copy_on_write::CopyOnWrite;
pub use envelope::{Envelope, Outgoing, Wrapped};
pub use function::Function;
pub use hold::Hold;
pub use loan::{Loan, SendError};
pub use message::Message;
pub use object::{Object, ObjectMut};
pub use producer::Producer;
pub use promise::Promise;
pub use queue::peek::Sighting;
pub use queue::{Batch, Queue};
pub use reconnect::Reconnecting;
pub use reference::Ref;
pub use resources::Resources;
pub use select::Select;
pub use topic::Topic;
pub use typed::{
    Format, InPlace, Layout, Plain, Serde, TypedClaim, TypedLoan, TypedQueue, TypedTopic,
};
pub use worker::{Duty, Returned, Task, Worker, WorkerOptions};

/// The result of a call to the daemon.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Declares the three blocking forms of an operation, given its `_async` form.
macro_rules! blocking_forms {
    (
        $(#[$doc:meta])*
        $plain:ident, $try:ident, $timeout:ident = $async:ident($($arg:ident: $type:ty),*) -> $out:ty
        $(, at once $at_once:ident)?
    ) => {
        $(#[$doc])*
        #[inline]
        pub fn $plain(&self, $($arg: $type),*) -> $crate::Result<$out> {
            $crate::blocking_forms!(@run self, $async, [$($at_once)?], [$($arg),*], None)
        }

        #[doc = concat!("[`", stringify!($plain), "`](Self::", stringify!($plain), ") without waiting.")]
        #[inline]
        pub fn $try(&self, $($arg: $type),*) -> $crate::Result<$out> {
            self.$timeout($($arg,)* std::time::Duration::ZERO)
        }

        #[doc = concat!("[`", stringify!($plain), "`](Self::", stringify!($plain), ") with a limit on the wait.")]
        #[inline]
        pub fn $timeout(&self, $($arg: $type,)* timeout: std::time::Duration) -> $crate::Result<$out> {
            $crate::blocking_forms!(@run self, $async, [$($at_once)?], [$($arg),*], Some(timeout))
        }
    };
    (@run $self:ident, $async:ident, [], [$($arg:ident),*], $timeout:expr) => {
        $self.connection().block_on($self.$async($($arg,)* $timeout))
    };
    // In a stream, making and polling a future would cost as much as all the rest.
    (@run $self:ident, $async:ident, [$at_once:ident], [$($arg:ident),*], $timeout:expr) => {
        match $self.$at_once($(&$arg,)* $timeout) {
            Some(outcome) => outcome,
            None => $crate::out_of_line(|| $self.connection().block_on($self.$async($($arg,)* $timeout))),
        }
    };
}

#[inline(never)]
fn out_of_line<T>(run: impl FnOnce() -> T) -> T {
    run()
}

/// Lets a type stand for the bytes of one of its fields.
macro_rules! bytes_of {
    ($name:ident.$field:ident) => {
        impl std::ops::Deref for $name {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                self.$field.bytes()
            }
        }

        impl AsRef<[u8]> for $name {
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
    (mut $name:ident.$field:ident) => {
        $crate::bytes_of!($name.$field);

        impl std::ops::DerefMut for $name {
            #[inline]
            fn deref_mut(&mut self) -> &mut [u8] {
                self.$field.bytes_mut()
            }
        }
    };
}

pub(crate) use {blocking_forms, bytes_of};
