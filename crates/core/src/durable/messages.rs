//! A durable message's way onto the disk, and off it.

use std::num::NonZeroU64;
use std::time::Duration;

use brokerd_protocol::error;
use serde::{Deserialize, Serialize};

use super::{Arrival, Change, Contents, Keeps, Metadata};
use crate::client::Caller;
use crate::holds::Held;
use crate::message::{Body, Message};
use crate::queue::{Letter, Phase};
use crate::table::{ObjectId, QueueId};
use crate::waiting::Awaits;
use crate::{Broker, Extent, Host, Result, Time};

/// A put that waits for its sync. It holds its queue, and counts as reserved there.
#[derive(Serialize, Deserialize)]
pub(super) struct Staged {
    pub queue: QueueId,
    pub message: Message,
    delay: Duration,
    /// `None` once an earlier message of its batch has failed.
    pub caller: Option<Caller>,
    /// How many messages of its batch came before it.
    position: u64,
}

/// When a message is ready.
#[derive(Clone, Copy)]
pub(super) enum Ready {
    Since(Time),
    After(Duration),
}

impl<H: Host> Broker<H> {
    /// Refuses what a durable queue cannot keep.
    pub(crate) fn check_storable(&self, id: QueueId, message: &Message) -> Result<()> {
        let queue = &self.state.queues[id];
        if queue.rules.durable && !message.refs().is_empty() {
            return Err(error!(
                Invalid,
                "{queue} is durable, so it cannot take a message that holds references to objects \
                 or queues, which a restart would lose; put the value itself, or a name"
            ));
        }
        Ok(())
    }

    /// Hands a put to the disk. It joins its queue when it is synced.
    pub(crate) fn stage(
        &mut self,
        id: QueueId,
        caller: Caller,
        position: u64,
        Letter { mut message, delay, .. }: Letter,
    ) {
        message.serial = self.state.next_serial();
        let queue = &mut self.state.queues[id];
        message.inherit_ttl(queue.rules.ttl);
        message.set_key(NonZeroU64::new(message.serial));
        queue.reserved.items += 1;
        queue.reserved.bytes += message.size();
        self.retain(Held::Queue(id));
        self.state.memory.charge_message(&message);
        let change = self.arrival(id, &message, Ready::After(delay), true);
        let staged = Staged { queue: id, message, delay, caller: Some(caller), position };
        self.record_keeping(change, Keeps::Staged(Box::new(staged)));
    }

    pub(super) fn let_in(&mut self, Staged { queue: id, message, delay, caller, .. }: Staged) {
        self.unstage(id, &message);
        if caller.is_none() {
            self.store_end(&message);
            return message.for_each_hold(|held| self.let_go(held));
        }
        self.lodge(id, message, delay);
        if self.state.queues[id].phase == Phase::Closed {
            self.purge(id);
        }
    }

    pub(super) fn turn_away(&mut self, staged: Staged, cause: &str) {
        let Staged { queue: id, message, caller, position, .. } = staged;
        self.unstage(id, &message);
        message.for_each_hold(|held| self.let_go(held));

        let Some(caller) = caller.filter(|&caller| self.still_awaits(caller).is_some()) else {
            return;
        };
        let queue = &self.state.queues[id];
        let error = error!(Storage, "{queue} could not store the message: {cause}")
            .with_count(position as usize);
        if let Some(Awaits::Room(_)) = self.awaits(caller) {
            // It gives up its other messages, and comes to wait for the disk.
            self.fail(caller, &error);
        }
        self.fail(caller, &error);
    }

    fn unstage(&mut self, id: QueueId, message: &Message) {
        let queue = &mut self.state.queues[id];
        queue.reserved.items -= 1;
        queue.reserved.bytes -= message.size();
        self.state.memory.refund_message(message);
        self.let_go(Held::Queue(id));
    }

    /// Tells the disk of a message that the broker moves into or between durable queues.
    #[cold]
    pub(crate) fn store_transfer(&mut self, id: QueueId, message: &mut Message, delay: Duration) {
        if message.key().is_some() {
            self.store_move(id, message, Ready::After(delay));
        } else if let Err(error) = self.check_storable(id, message) {
            self.host.warn(&format!("keeping a message in memory only: {error}"));
        } else {
            message.set_key(NonZeroU64::new(message.serial));
            let change = self.arrival(id, message, Ready::After(delay), false);
            self.record_arrival(change, message.object());
        }
    }

    /// Records a message that is in its queue already, and keeps its block until that is synced.
    pub(super) fn record_arrival(&mut self, change: Change, payload: Option<ObjectId>) {
        payload.inspect(|&id| self.retain(Held::Object(id)));
        self.record_keeping(change, payload.map_or(Keeps::Nothing, Keeps::Payload));
    }

    /// Tells the disk that a message is ready, with the serial and the time that it has.
    pub(crate) fn store_ready(&mut self, id: QueueId, message: &Message) {
        self.store_move(id, message, Ready::Since(message.since));
    }

    pub(crate) fn store_delayed(&mut self, id: QueueId, message: &Message, delay: Duration) {
        self.store_move(id, message, Ready::After(delay));
    }

    #[inline(always)]
    pub(crate) fn store_end(&mut self, message: &Message) {
        if let Some(key) = message.key() {
            self.record(Change::Finish(key.get()));
        }
    }

    fn store_move(&mut self, id: QueueId, message: &Message, ready: Ready) {
        if message.key().is_some() {
            self.record(Change::Move(Box::new(self.metadata(id, message, ready))));
        }
    }

    pub(super) fn arrival(
        &self,
        id: QueueId,
        message: &Message,
        ready: Ready,
        may_fail: bool,
    ) -> Change {
        let contents = match message.body {
            Body::Inline(ref bytes) => Contents::Bytes(bytes.clone()),
            Body::Object { id, len } => {
                Contents::Arena(Extent { start: self.block(id).offset, len })
            }
        };
        let metadata = self.metadata(id, message, ready);
        Change::Put(Box::new(Arrival { metadata, contents, may_fail }))
    }

    fn metadata(&self, id: QueueId, message: &Message, ready: Ready) -> Metadata {
        let (since, is_delayed) = match ready {
            Ready::Since(since) => (since, false),
            Ready::After(delay) => (self.state.now + delay, !delay.is_zero()),
        };
        Metadata {
            key: message.key().map_or(0, NonZeroU64::get),
            queue: self.state.queues[id].number,
            serial: message.serial,
            priority: message.rank,
            failures: message.failures,
            is_suspect: message.suspect,
            is_delayed,
            since: since.0,
            ttl: message.ttl(),
            encoding: message.encoding,
            headers: message.headers().encoded().into(),
            owner: message.payer.map(|payer| self.state.memory.accounts.user_of(payer)),
        }
    }
}
