//! Durable queues: what the disk is told, and what waits until it has synced.
//!
//! A put is *unsynced* first. It has its room and its memory, but no consumer sees it and its
//! producer has no answer until the disk reports on it. Everything else happens at once, and the
//! disk follows.

mod answers;
mod messages;
mod queues;
mod restore;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use brokerd_log::{Change, Stored};
use serde::{Deserialize, Serialize};

pub use self::answers::{Answer, HeldAnswer};
pub use self::restore::Restorer;
use super::Queues;
use crate::Host;
use crate::ids::{BlockId, Caller, Held, QueueId};
use crate::objects::{Context, Message};

#[derive(Default, Serialize, Deserialize)]
pub struct Disk {
    /// Whether queues may be durable.
    pub is_present: bool,
    /// The number of the last change, and of the last that the disk has reported on.
    pub last: u64,
    pub reported: u64,
    pub unsynced: VecDeque<Unsynced>,
    pub answers: VecDeque<HeldAnswer>,
}

#[derive(Serialize, Deserialize)]
pub struct Unsynced {
    pub number: u64,
    pub change: Change,
    /// A block that the disk reads from, which is held until then.
    pub block: Option<BlockId>,
    pub put: Option<Box<UnsyncedPut>>,
}

/// It holds its queue, and counts as reserved there.
#[derive(Serialize, Deserialize)]
pub struct UnsyncedPut {
    pub queue: QueueId,
    pub message: Message,
    pub delay: Duration,
    /// `None` once an earlier message of its batch has failed.
    pub caller: Option<Caller>,
    /// How many messages of its batch came before it.
    pub position: u64,
}

impl Disk {
    /// Whether none of the changes up to this number is still to be synced.
    pub fn is_synced_through(&self, change: u64) -> bool {
        self.unsynced.front().is_none_or(|first| first.number > change)
    }

    /// Hands a change to the disk, and returns its record.
    pub(super) fn store(&mut self, cx: &mut Context, change: Change) -> &mut Unsynced {
        self.last += 1;
        cx.env.host.store(self.last, &change);
        self.unsynced.push_back(Unsynced { number: self.last, change, block: None, put: None });
        self.unsynced.back_mut().expect("it was just added")
    }

    /// Removes the puts up to `through`, which the disk has dropped. It keeps trying the rest.
    fn take_refused(&mut self, through: u64) -> Vec<UnsyncedPut> {
        let (mut refused, mut callers) = (Vec::new(), BTreeSet::<Caller>::new());
        let fresh = self.unsynced.partition_point(|unsynced| unsynced.number <= self.reported);
        for mut unsynced in self.unsynced.split_off(fresh) {
            if let Some(put) = unsynced.put.take_if(|_| unsynced.number <= through) {
                callers.extend(put.caller);
                refused.push(*put);
                continue;
            }
            // The rest of a batch must not follow a gap.
            unsynced
                .put
                .iter_mut()
                .for_each(|put| _ = put.caller.take_if(|it| callers.contains(it)));
            self.unsynced.push_back(unsynced);
        }
        refused
    }
}

impl Queues {
    /// The number of the last change that the disk has been given.
    pub fn last_change(&self) -> u64 {
        self.disk.last
    }

    /// Takes the disk's report on the changes that were [handed to it](Host::store).
    pub fn stored(&mut self, cx: &mut Context, Stored { through, failure, strays }: Stored) {
        match &failure {
            None => self.confirm(cx, through),
            Some(cause) => self
                .disk
                .take_refused(through)
                .into_iter()
                .for_each(|it| self.refuse(cx, it, cause)),
        }
        self.disk.reported = self.disk.reported.max(through);
        self.answer_through(cx, through, failure.as_deref());
        strays.into_iter().for_each(|key| _ = self.disk.store(cx, Change::Finish(key)));
    }

    fn confirm(&mut self, cx: &mut Context, through: u64) {
        while !self.disk.is_synced_through(through)
            && let Some(Unsynced { block, put, .. }) = self.disk.unsynced.pop_front()
        {
            cx.objects.unpin_block(cx.env.now(), block);
            block.into_iter().for_each(|id| cx.objects.drop_hold(Held::Block(id)));
            put.into_iter().for_each(|put| self.let_in(cx, *put));
        }
        let unsynced = &mut self.disk.unsynced;
        unsynced.shrink_to(4096.max(2 * unsynced.len()));
    }

    /// Hands over again all that is not known to be synced, for a disk that has been opened anew.
    pub fn resend_unsynced(&self, host: &mut dyn Host) {
        self.disk.unsynced.iter().for_each(|it| host.store(it.number, &it.change));
    }
}
