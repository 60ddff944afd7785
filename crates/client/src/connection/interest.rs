//! How a future tells the thread that blocks on it what to sleep for.
//!
//! A `Poll::Pending` carries nothing, so the future notes it in a thread-local during the poll.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Wake, Waker};
use std::time::Instant;

use brokerd_protocol::Handle;
use brokerd_protocol::shared::blocking_ring::Side;

use super::deadline::Deadline;

struct Blocking;

impl Wake for Blocking {
    fn wake(self: Arc<Self>) {}
}

/// Marks a poll as coming from a thread that will do its own waiting.
pub(super) static BLOCKING: LazyLock<Waker> = LazyLock::new(|| Arc::new(Blocking).into());

#[inline]
pub(super) fn is_blocking(context: &Context<'_>) -> bool {
    context.waker().data() == BLOCKING.data()
}

/// One operation's wait at a direct ring, which may take many rounds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DirectWait {
    pub(super) queue: Handle,
    pub(super) side: Side,
    pub(super) deadline: Deadline,
    pub(super) began: Option<Instant>,
}

impl DirectWait {
    pub fn new(queue: Handle, side: Side, deadline: Deadline) -> Self {
        Self { queue, side, deadline, began: None }
    }
}

/// What could let a future go on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interest {
    Reply(u64),
    AnyNews,
    DirectRing(DirectWait),
    /// This queue's direct ring, and something else. No one sleep can end on either.
    RingAndMore(Handle),
}

thread_local! {
    static NOTED: Cell<Option<Interest>> = const { Cell::new(None) };
    static DUE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Has the future that this thread is polling polled again by `due`.
pub(super) fn note_due(due: Option<Instant>) {
    DUE.set(DUE.get().into_iter().chain(due).min());
}

impl Interest {
    /// Adds to the interest of the future that this thread is polling.
    pub fn note(self) {
        NOTED.set(Some(match NOTED.get().filter(|&noted| noted != self) {
            None => self,
            Some(noted) => {
                noted.direct().or(self.direct()).map_or(Self::AnyNews, Self::RingAndMore)
            }
        }));
    }

    fn direct(self) -> Option<Handle> {
        match self {
            Self::DirectRing(wait) => Some(wait.queue),
            Self::RingAndMore(queue) => Some(queue),
            Self::Reply(_) | Self::AnyNews => None,
        }
    }

    /// Runs a poll, and gathers what is noted in it.
    #[inline]
    pub fn of<T>(poll: impl FnOnce() -> T) -> (T, Self, Option<Instant>) {
        let outer = (NOTED.take(), DUE.take());
        let polled = poll();
        (polled, NOTED.replace(outer.0).unwrap_or(Self::AnyNews), DUE.replace(outer.1))
    }
}
