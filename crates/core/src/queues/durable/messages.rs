//! A durable message's way onto the disk, and off it.

use std::num::NonZeroU64;
use std::time::Duration;

use brokerd_log::{Arrival, Change, Contents, Metadata};
use brokerd_protocol::error;

use super::UnsyncedPut;
use crate::ids::{Caller, Held, QueueId};
use crate::objects::{Context, Incoming, Load, Message, Objects};
use crate::queues::{Phase, Queue, Queues};
use crate::time::Time;

/// Gives a stamped message the key that the disk knows it by.
pub(super) fn give_key(message: &mut Message) {
    message.extras_mut().key = NonZeroU64::new(message.serial);
}

impl Queue {
    /// What the disk keeps about a message that is ready, or else is `delayed_until` some time.
    fn metadata(
        &self,
        objects: &Objects,
        message: &Message,
        delayed_until: Option<Time>,
    ) -> Metadata {
        Metadata {
            key: message.key().map_or(0, NonZeroU64::get),
            queue: self.on_disk.number,
            serial: message.serial,
            priority: message.rank,
            failures: message.failures,
            is_suspect: message.is_suspect,
            is_delayed: delayed_until.is_some(),
            since: delayed_until.unwrap_or(message.since).0,
            ttl: message.ttl(),
            encoding: message.encoding,
            headers: message.headers().encoded().into(),
            owner: objects.user_of(message.payer),
        }
    }

    pub(super) fn arrival(
        &self,
        objects: &Objects,
        message: &Message,
        due: Option<Time>,
        may_fail: bool,
    ) -> Change {
        let contents = objects
            .address_of(message)
            .map_or_else(|| Contents::Bytes(message.inline().into()), Contents::Arena);
        Change::Put(Box::new(Arrival {
            metadata: self.metadata(objects, message, due),
            contents,
            may_fail,
        }))
    }
}

impl super::Disk {
    /// Stores a message that is in its queue already, and holds its block until that is synced.
    pub(super) fn store_queued(
        &mut self,
        cx: &mut Context,
        queue: &Queue,
        message: &Message,
        due: Option<Time>,
    ) {
        message.block().inspect(|&id| cx.objects.add_hold(Held::Block(id)));
        cx.objects.pin_block(message.block());
        cx.objects.note_logged(message);
        self.store(cx, queue.arrival(cx.objects, message, due, false)).block = message.block();
    }
}

fn note_unlogged(objects: &mut Objects, message: &Message) {
    if let Some((id, key)) = message.block().zip(message.key()) {
        objects.note_unlogged(id, |logged| logged == key.get());
    }
}

/// Starts a message's wait, and says when it is due if it is delayed.
fn start(message: &mut Message, now: Time, delay: Duration) -> Option<Time> {
    message.since = now;
    (!delay.is_zero()).then(|| now + delay)
}

impl Queues {
    /// Hands a put to the disk. It joins its queue when it is synced.
    pub(in crate::queues) fn store_put(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        by: Caller,
        position: u64,
        it: Incoming,
    ) {
        let (Incoming { mut message, delay, .. }, queue) = (it, &mut self.table[id]);
        queue.stamp(&mut message, cx.env.clock.next_serial());
        give_key(&mut message);
        let due = start(&mut message, cx.env.now(), delay);
        let change = queue.arrival(cx.objects, &message, due, true);
        let put = UnsyncedPut { queue: id, message, delay, caller: Some(by), position };
        self.begin_unsynced(cx.objects, &put);
        self.disk.store(cx, change).put = Some(Box::new(put));
    }

    pub(in crate::queues) fn begin_unsynced(&mut self, objects: &mut Objects, put: &UnsyncedPut) {
        self.table[put.queue].puts.reserved += Load::one(put.message.size());
        objects.charge_message(&put.message);
        objects.pin_block(put.message.block());
        objects.note_logged(&put.message);
        objects.add_hold(Held::Queue(put.queue));
    }

    fn end_unsynced(&mut self, Context { env, objects }: &mut Context, put: &UnsyncedPut) {
        objects.unpin_block(env.now(), put.message.block());
        self.table[put.queue].puts.reserved -= Load::one(put.message.size());
        objects.refund_message(&put.message);
        objects.drop_hold(Held::Queue(put.queue));
        self.mark_dirty(put.queue);
    }

    pub(super) fn let_in(&mut self, cx: &mut Context, put: UnsyncedPut) {
        self.end_unsynced(cx, &put);
        if put.caller.is_none() {
            self.store_end(cx, &put.message);
            return cx.objects.drop_holds_of(&put.message);
        }
        self.insert(cx, put.queue, put.message, put.delay);
        if self.table[put.queue].phase == Phase::Closed {
            self.purge(cx, put.queue);
        }
    }

    pub(super) fn refuse(&mut self, cx: &mut Context, put: UnsyncedPut, cause: &str) {
        self.end_unsynced(cx, &put);
        note_unlogged(cx.objects, &put.message);
        cx.objects.drop_holds_of(&put.message);
        let Some(caller) = put.caller else { return };
        let error =
            error!(Storage, "{} could not store the message: {cause}", self.table[put.queue]);
        let error = error.with_count(put.position as usize);
        // A batch with messages left gives those up at the first, and then waits for the disk.
        (0..2).for_each(|_| self.fail(cx, caller, &error));
    }

    /// Tells the disk of a message that the broker moves into or between durable queues.
    #[cold]
    pub(in crate::queues) fn store_transfer(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        message: &mut Message,
        delay: Duration,
    ) {
        let due = start(message, cx.env.now(), delay);
        if message.key().is_some() {
            self.store_move(cx, id, message, due);
        } else if let Err(error) = self.table[id].check_storable(message) {
            cx.env.host.warn(&format!("keeping a message in memory only: {error}"));
        } else {
            give_key(message);
            self.disk.store_queued(cx, &self.table[id], message, due);
        }
    }

    /// Tells the disk where a message now is, if it is durable.
    pub(in crate::queues) fn store_move(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        message: &Message,
        due: Option<Time>,
    ) {
        if message.key().is_some() {
            // The log keeps each move in memory, so a small message is put anew instead.
            let change = match message.block() {
                Some(_) => {
                    Change::Move(Box::new(self.table[id].metadata(cx.objects, message, due)))
                }
                None => self.table[id].arrival(cx.objects, message, due, false),
            };
            self.disk.store(cx, change);
        }
    }

    pub(in crate::queues) fn store_end(&mut self, cx: &mut Context, message: &Message) {
        if let Some(key) = message.key() {
            note_unlogged(cx.objects, message);
            self.disk.store(cx, Change::Finish(key.get()));
        }
    }
}
