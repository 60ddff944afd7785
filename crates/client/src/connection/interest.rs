//! How a future tells the thread that blocks on it what to sleep for.
//!
//! A `Poll::Pending` carries nothing, so the future notes it in a thread-local during the poll.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Wake, Waker};
use std::time::Instant;

use brokerd_protocol::Handle;
use brokerd_protocol::shared::direct::Wait;

use super::deadline::Deadline;

/// Were it empty, the waker would point past its allocation, and a leak checker would report that.
struct Blocking {
    _filler: u8,
}

impl Wake for Blocking {
    fn wake(self: Arc<Self>) {}
}

/// Marks a poll as coming from a thread that will do its own waiting.
pub(super) static BLOCKING: LazyLock<Waker> =
    LazyLock::new(|| Arc::new(Blocking { _filler: 0 }).into());

#[inline]
pub(super) fn is_blocking(context: &Context<'_>) -> bool {
    context.waker().data() == BLOCKING.data()
}

/// One operation's waiting at a direct ring, which may take many rounds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DirectWait {
    pub queue: Handle,
    pub deadline: Deadline,
    pub(super) began: Option<Instant>,
}

impl DirectWait {
    pub fn new(queue: Handle, deadline: Deadline) -> Self {
        Self { queue, deadline, began: None }
    }
}

/// What could let a future go on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interest {
    Reply(u64),
    AnyNews,
    DirectRing(DirectWait, Wait),
    /// A direct ring, and something else. No one sleep can end on either.
    RingAndMore,
}

thread_local! {
    static NOTED: Cell<Option<Interest>> = const { Cell::new(None) };
    static IS_DECLINED: Cell<bool> = const { Cell::new(false) };
    static DUE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Has the future that this thread is polling polled again by `due`.
pub(super) fn note_due(due: Option<Instant>) {
    DUE.set(DUE.get().into_iter().chain(due).min());
}

/// Has the next poll on this thread stop waiting at direct rings, and turn to the daemon.
pub(super) fn decline_direct_waits() {
    IS_DECLINED.set(true);
}

pub(super) fn are_direct_waits_declined() -> bool {
    IS_DECLINED.get()
}

impl Interest {
    /// Adds to the interest of the future that this thread is polling.
    pub fn note(self) {
        NOTED.set(Some(match NOTED.get().filter(|&noted| noted != self) {
            None => self,
            Some(noted) if noted.has_ring() || self.has_ring() => Self::RingAndMore,
            Some(_) => Self::AnyNews,
        }));
    }

    fn has_ring(self) -> bool {
        matches!(self, Self::DirectRing(..) | Self::RingAndMore)
    }

    /// Runs a poll, and gathers what is noted in it.
    #[inline]
    pub fn of<T>(poll: impl FnOnce() -> T) -> (T, Self, Option<Instant>) {
        let outer = (NOTED.take(), DUE.take());
        let polled = poll();
        IS_DECLINED.set(false);
        (polled, NOTED.replace(outer.0).unwrap_or(Self::AnyNews), DUE.replace(outer.1))
    }
}
