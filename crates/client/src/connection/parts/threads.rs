//! The threads that are blocked on the connection.
//!
//! One of them, the leader, watches the ring and sleeps on the socket. The others follow: they
//! sleep on condition variables. One that waits for a single reply sleeps through all other news,
//! so a thousand waiting threads cost no more for each reply than one does.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Condvar};

#[derive(Default)]
pub struct Threads {
    has_leader: bool,
    /// Whether an event loop has found the socket readable, and left the reading to the leader.
    is_readable: bool,
    /// How many followers wait for any news. They share one condition variable.
    of_any_news: usize,
    any_news: Arc<Condvar>,
    of_replies: BTreeMap<u64, Arc<Condvar>>,
    /// To be woken once the lock has been let go.
    woken: Vec<Arc<Condvar>>,
}

impl Threads {
    /// While there is one, only it may read the socket, or it could sleep through its own news.
    #[inline]
    pub fn has_leader(&self) -> bool {
        self.has_leader
    }

    pub fn begin_lead(&mut self) {
        self.has_leader = true;
    }

    /// Says whether someone has left it the socket to read.
    pub fn end_lead(&mut self) -> bool {
        self.has_leader = false;
        mem::take(&mut self.is_readable)
    }

    /// The socket is readable. False if there is no leader to read it.
    pub fn leave_socket_to_leader(&mut self) -> bool {
        self.is_readable |= self.has_leader;
        self.has_leader
    }

    /// Returns what to sleep on, until the `reply` with that id or else until any news.
    pub fn begin_follow(&mut self, reply: Option<u64>) -> Arc<Condvar> {
        self.of_any_news += usize::from(reply.is_none());
        Arc::clone(reply.map_or(&self.any_news, |id| self.of_replies.entry(id).or_default()))
    }

    pub fn end_follow(&mut self, reply: Option<u64>) {
        match reply {
            Some(id) => drop(self.of_replies.remove(&id)),
            None => self.of_any_news -= 1,
        }
    }

    #[inline]
    pub fn wake_for_reply(&mut self, id: u64) {
        if !self.of_replies.is_empty() {
            self.woken.extend(self.of_replies.remove(&id));
        }
    }

    pub fn wake_for_any_news(&mut self) {
        if self.of_any_news > 0 {
            self.woken.push(Arc::clone(&self.any_news));
        }
    }

    pub fn wake_for_all_replies(&mut self) {
        self.woken.extend(mem::take(&mut self.of_replies).into_values());
    }

    pub fn take_woken(&mut self) -> Vec<Arc<Condvar>> {
        mem::take(&mut self.woken)
    }

    /// Picks a follower to lead, if none does: the newest, whose reply is the likeliest to come
    /// next. Those that wait for any news need no picking, since a leader wakes them whenever it
    /// stops.
    #[inline]
    pub fn pick_leader(&mut self) -> Option<Arc<Condvar>> {
        if self.has_leader || self.of_any_news > 0 {
            return None;
        }
        self.of_replies.pop_last().map(|(_, follower)| follower)
    }
}
