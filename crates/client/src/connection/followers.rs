//! The blocked threads that do not lead, and what each of them waits for.
//!
//! One that waits for a single reply sleeps through all other news. So a thousand waiting threads
//! cost no more for each reply than one does.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar};
use std::time::Instant;

use brokerd_protocol::Handle;

use super::direct_rings::Wait;

/// What could let a future go on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interest {
    Reply(u64),
    AnyNews,
    DirectRing(Wait),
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
            Self::DirectRing(wait) => Some(wait.queue()),
            Self::RingAndMore(queue) => Some(queue),
            Self::Reply(_) | Self::AnyNews => None,
        }
    }

    /// Runs a poll, and gathers what is noted in it.
    #[inline(always)]
    pub fn of<T>(poll: impl FnOnce() -> T) -> (T, Self, Option<Instant>) {
        let outer = (NOTED.take(), DUE.take());
        let polled = poll();
        (polled, NOTED.replace(outer.0).unwrap_or(Self::AnyNews), DUE.replace(outer.1))
    }
}

#[derive(Default)]
pub(super) struct Followers {
    /// How many wait for any news, on the connection's own condition variable.
    pub of_any_news: usize,
    pub of_replies: BTreeMap<u64, Arc<Condvar>>,
    /// To be woken once the lock has been let go.
    pub due: Vec<Arc<Condvar>>,
}

impl Followers {
    #[inline]
    pub fn tell_of_reply(&mut self, id: u64) {
        if !self.of_replies.is_empty() {
            self.due.extend(self.of_replies.remove(&id));
        }
    }

    pub fn tell_all(&mut self) {
        self.due.extend(std::mem::take(&mut self.of_replies).into_values());
    }

    /// Picks one to lead: the newest, whose reply is the likeliest to come next. Those that wait
    /// for any news need no picking, since a leader's last round wakes them.
    #[inline]
    pub fn pick_leader(&mut self) -> Option<Arc<Condvar>> {
        if self.of_any_news > 0 {
            return None;
        }
        self.of_replies.pop_last().map(|(_, follower)| follower)
    }
}
