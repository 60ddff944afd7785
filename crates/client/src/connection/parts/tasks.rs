//! The async tasks that wait, and what each of them waits for.
//!
//! Each is woken only by what concerns it, so a message costs the same however many are idle.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Instant;

/// The subject of all that belongs to no request, such as receipts and a handler's room.
pub const NOTICES: u64 = 0;

/// What a look that found nothing has to wait for.
#[derive(Clone, Copy, Default)]
pub struct Watch {
    /// The id of a request, a lane, a call or a channel, or else [`NOTICES`].
    pub subject: u64,
    /// Whether notices concern it too.
    pub heeds_notices: bool,
    /// When to look again in any case.
    pub due: Option<Instant>,
}

impl Watch {
    fn subjects(self) -> impl Iterator<Item = u64> {
        self.heeds_notices.then_some(NOTICES).into_iter().chain([self.subject])
    }
}

#[derive(Default)]
pub struct Tasks {
    waiting: BTreeMap<u64, (Waker, Watch)>,
    by_subject: BTreeSet<(u64, u64)>,
    by_due: BTreeSet<(Instant, u64)>,
    last_key: u64,
    /// To be woken once the lock has been let go.
    woken: Vec<Waker>,
}

impl Tasks {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Returns the key by which to [`remove`](Self::remove) it.
    pub fn insert(&mut self, waker: Waker, watch: Watch) -> u64 {
        self.last_key += 1;
        let key = self.last_key;
        self.by_subject.extend(watch.subjects().map(|subject| (subject, key)));
        self.by_due.extend(watch.due.map(|due| (due, key)));
        self.waiting.insert(key, (waker, watch));
        key
    }

    /// Dropping a waker can run any code, so it must be done outside the lock.
    #[must_use]
    pub fn remove(&mut self, key: u64) -> Option<Waker> {
        let (waker, watch) = self.waiting.remove(&key)?;
        for subject in watch.subjects() {
            self.by_subject.remove(&(subject, key));
        }
        if let Some(due) = watch.due {
            self.by_due.remove(&(due, key));
        }
        Some(waker)
    }

    /// The task that has waited longest for `subject`.
    #[inline]
    pub fn first_on(&self, subject: u64) -> Option<u64> {
        if self.is_empty() {
            return None;
        }
        self.by_subject.range((subject, 0)..=(subject, u64::MAX)).next().map(|&(_, key)| key)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.by_due.first().map(|&(due, _)| due)
    }

    #[inline]
    pub fn wake(&mut self, subject: u64) {
        while let Some(key) = self.first_on(subject) {
            self.wake_one(key);
        }
    }

    pub fn wake_due(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.by_due.first().filter(|&&(due, _)| due <= now) {
            self.wake_one(key);
        }
    }

    pub fn wake_all(&mut self) {
        while let Some((&key, _)) = self.waiting.first_key_value() {
            self.wake_one(key);
        }
    }

    pub fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    pub fn take_woken(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.woken)
    }

    fn wake_one(&mut self, key: u64) {
        let waker = self.remove(key);
        self.woken.extend(waker);
    }
}
