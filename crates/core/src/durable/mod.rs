//! Durable queues: what the disk is told, and what waits until it has synced.
//!
//! A put is *staged* first. It has its room and its memory, but no consumer sees it and its
//! producer has no answer until the disk reports on it. Everything else happens at once, and the
//! disk follows.

mod answers;
#[cfg(any(test, feature = "simulation"))]
mod audit;
mod in_place;
mod messages;
mod queues;
mod restore;

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

pub(super) use self::answers::Answer;
use self::answers::Awaited;
use self::messages::Staged;
use super::client::Caller;
use super::holds::Held;
use super::table::ObjectId;
use super::{Broker, Host};
pub use brokerd_log::{Arrival, Change, Contents, Definition, Metadata, Stored};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Disk {
    is_present: bool,
    /// The number of the last change, and of the last that the disk has reported on.
    pub last: u64,
    reported: u64,
    unsynced: VecDeque<Unsynced>,
    awaited: VecDeque<Awaited>,
}

impl Disk {
    /// Whether none of the changes up to this number is still to be synced.
    pub fn is_synced_through(&self, change: u64) -> bool {
        self.unsynced.front().is_none_or(|first| first.number > change)
    }
}

#[derive(Serialize, Deserialize)]
struct Unsynced {
    number: u64,
    change: Change,
    keeps: Keeps,
}

/// What must last until a change is synced.
#[derive(Serialize, Deserialize)]
enum Keeps {
    Nothing,
    Payload(ObjectId),
    Staged(Box<Staged>),
}

impl<H: Host> Broker<H> {
    /// Whether queues may be durable, which they may after [`restore`](Self::restore).
    fn has_disk(&self) -> bool {
        self.state.disk.is_present
    }

    /// Takes the disk's report on the changes that were [handed to it](Host::store).
    pub fn stored(&mut self, Stored { through, failure, strays }: Stored) {
        match &failure {
            None => self.confirm(through),
            Some(cause) => self.refuse(through, cause),
        }
        self.state.disk.reported = self.state.disk.reported.max(through);
        self.answer_through(through, failure.as_deref());
        strays.into_iter().for_each(|key| self.record(Change::Finish(key)));
        self.plan_tidy();
    }

    /// Hands over again all that is not known to be synced, for a disk that has been opened anew.
    /// It changes no state.
    pub fn resend_unsynced(&mut self) {
        for Unsynced { number, change, .. } in &self.state.disk.unsynced {
            self.host.store(*number, change);
        }
    }

    fn record(&mut self, change: Change) {
        self.record_keeping(change, Keeps::Nothing);
    }

    fn record_keeping(&mut self, change: Change, keeps: Keeps) {
        let disk = &mut self.state.disk;
        disk.last += 1;
        self.host.store(disk.last, &change);
        disk.unsynced.push_back(Unsynced { number: disk.last, change, keeps });
    }

    fn confirm(&mut self, through: u64) {
        while self.state.disk.unsynced.front().is_some_and(|first| first.number <= through) {
            match self.state.disk.unsynced.pop_front().map(|first| first.keeps) {
                Some(Keeps::Staged(staged)) => self.let_in(*staged),
                Some(Keeps::Payload(id)) => self.let_go(Held::Object(id)),
                _ => {}
            }
        }
        let unsynced = &mut self.state.disk.unsynced;
        unsynced.shrink_to(4096.max(2 * unsynced.len()));
    }

    fn refuse(&mut self, through: u64, cause: &str) {
        let disk = &mut self.state.disk;
        let (mut refused, mut callers) = (Vec::new(), BTreeSet::<Caller>::new());
        let fresh = disk.unsynced.partition_point(|unsynced| unsynced.number <= disk.reported);
        for mut unsynced in disk.unsynced.split_off(fresh) {
            match unsynced.keeps {
                Keeps::Staged(staged) if unsynced.number <= through => {
                    callers.extend(staged.caller);
                    refused.push(staged);
                    continue;
                }
                // The rest of a batch must not follow a gap.
                Keeps::Staged(ref mut staged) => {
                    staged.caller.take_if(|caller| callers.contains(caller));
                }
                _ => {}
            }
            disk.unsynced.push_back(unsynced);
        }
        refused.into_iter().for_each(|staged| self.turn_away(*staged, cause));
    }
}
