//! Who waits on the connection, and who must look again when the lock is let go.
//!
//! A *look* is one check, under the lock, of whether an operation can go on. One that finds nothing
//! says what it [watches](Waiters::watch), so that only that wakes its task.

use std::mem;
use std::sync::{Arc, Condvar};
use std::task::Waker;
use std::time::Instant;

use super::tasks::{NOTICES, Tasks, Watch};
use super::threads::Threads;

#[derive(Default)]
pub struct Waiters {
    pub tasks: Tasks,
    pub threads: Threads,
    /// What the last look has found missing.
    watch: Watch,
    /// Whether something has happened that belongs to no request.
    has_notice: bool,
    /// Whether anything has happened that blocked threads may be waiting for.
    has_news: bool,
}

/// Those who are to look again. Waking a task can run any code, so it is done outside the lock.
#[must_use]
pub struct WakeUps {
    pub has_news: bool,
    threads: Vec<Arc<Condvar>>,
    tasks: Vec<Waker>,
}

impl WakeUps {
    pub fn wake(self) {
        self.threads.iter().for_each(|followers| followers.notify_all());
        self.tasks.into_iter().for_each(Waker::wake);
    }
}

impl Waiters {
    #[inline]
    pub fn begin_look(&mut self) {
        self.watch = Watch::default();
    }

    /// Says what a look depends on. One that names nothing is repeated after each notice.
    #[inline]
    pub fn watch(&mut self, subject: u64) {
        self.watch.subject = subject;
    }

    /// Has a look that names its subject repeated after each notice too.
    pub fn watch_notices(&mut self) {
        self.watch.heeds_notices = true;
    }

    /// Has a look repeated by `due` in any case.
    pub fn watch_time(&mut self, due: Instant) {
        self.watch.due = Some(self.watch.due.map_or(due, |other| other.min(due)));
    }

    /// When the last look must be repeated in any case.
    pub fn due(&self) -> Option<Instant> {
        self.watch.due
    }

    /// Has a task woken by what the last look has watched, and returns its key among the tasks.
    pub fn add_task(&mut self, waker: Waker) -> u64 {
        self.tasks.insert(waker, self.watch)
    }

    /// Has the blocked threads look again.
    #[inline]
    pub fn notify_threads(&mut self) {
        self.has_news = true;
    }

    /// The same, and the tasks that watch `subject`.
    pub fn notify(&mut self, subject: u64) {
        self.tasks.wake(subject);
        self.has_news = true;
    }

    /// The same, for the tasks that watch notices.
    #[inline]
    pub fn notice_if(&mut self, condition: bool) {
        self.has_notice |= condition;
    }

    pub fn notify_due(&mut self, now: Instant) {
        self.tasks.wake_due(now);
        self.has_news |= self.tasks.has_woken();
    }

    pub fn notify_all(&mut self) {
        self.tasks.wake_all();
        self.threads.wake_for_all_replies();
        self.has_notice = true;
    }

    #[inline]
    pub fn has_wake_ups(&self) -> bool {
        self.has_notice | self.has_news
    }

    pub fn take_wake_ups(&mut self) -> WakeUps {
        if mem::take(&mut self.has_notice) {
            self.notify(NOTICES);
        }
        let has_news = mem::take(&mut self.has_news);
        if has_news {
            self.threads.wake_for_any_news();
        }
        WakeUps { has_news, threads: self.threads.take_woken(), tasks: self.tasks.take_woken() }
    }
}
