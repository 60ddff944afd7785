//! A cold start: the queues and messages that the disk has kept come back.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use brokerd_protocol::limits::MAX_INLINE_BYTES;
use brokerd_protocol::wire::read_map;
use brokerd_protocol::{Headers, Post, Settings, error};

use super::{Change, Definition, Metadata};
use crate::access::Payer;
use crate::holds::Held;
use crate::message::{Body, Message};
use crate::queue::{DEAD_SUFFIX, Role, Rules, check_name};
use crate::table::QueueId;
use crate::{Broker, Host, Result, Time};

/// Takes the messages of the queues that have come back.
pub struct Restorer<'b, H> {
    broker: &'b mut Broker<H>,
    queues: BTreeMap<u64, QueueId>,
    /// For each user: the account of all that its earlier connections have left on the disk.
    payers: BTreeMap<u32, Payer>,
    last_serial: u64,
}

impl<H: Host> Broker<H> {
    /// Gives the broker its disk, which has these queues and no key or number above `highest`.
    pub fn restore(
        &mut self,
        highest: u64,
        definitions: &BTreeMap<u64, Definition>,
    ) -> Result<Restorer<'_, H>> {
        if self.state.serial > 0 && !definitions.is_empty() {
            return Err(error!(Conflict, "its queues can only join a namespace that is starting"));
        }
        self.state.disk.is_present = true;
        self.state.serial = self.state.serial.max(highest);
        let (queues, payers) = Default::default();
        let mut restorer = Restorer { broker: self, queues, payers, last_serial: 0 };
        definitions.values().rev().try_for_each(|definition| restorer.define(definition))?;
        Ok(restorer)
    }
}

impl<H: Host> Restorer<'_, H> {
    /// Brings a queue back. Of two with one name, the newer must come first.
    fn define(&mut self, definition: &Definition) -> Result<()> {
        let &Definition { number, ref name, phase, ref settings, owner } = definition;
        if self.broker.state.queue_names.contains_key(name) {
            // It was deleted, and the power failed while that was being written a second time.
            self.broker.record(Change::Forget(number));
            return Ok(());
        }
        check_name("queue name", name)?;
        let settings: Settings = read_map(&mut &settings[..])?;
        let rules = Rules::new(&settings, name.ends_with(DEAD_SUFFIX)).check()?;
        let id =
            self.broker.create(Some(name.clone()), Role::Queue, Rules { durable: false, ..rules });
        let queue = &mut self.broker.state.queues[id];
        (queue.number, queue.phase, queue.rules.durable) = (number, phase, true);
        self.queues.insert(number, id);
        if let Some(payer) = owner.map(|uid| self.payer_for(uid)) {
            self.broker.state.memory.accounts.charge_queue(payer, id);
        }
        Ok(())
    }

    fn payer_for(&mut self, uid: u32) -> Payer {
        let accounts = &mut self.broker.state.memory.accounts;
        *self.payers.entry(uid).or_insert_with(|| accounts.open_anyway(uid))
    }

    /// Brings a message back, unless the budget is spent. They must come by their serials.
    pub fn add(&mut self, metadata: &Metadata, payload: &[u8]) -> Result<()> {
        let payer = metadata.owner.map(|uid| self.payer_for(uid));
        let broker = &mut *self.broker;
        let is_kept = |id: &&QueueId| broker.state.queues[**id].may_have_backlog();
        let Some(&id) = self.queues.get(&metadata.queue).filter(is_kept) else {
            // It was claimed when its queue dropped its backlog.
            broker.record(Change::Finish(metadata.key));
            return Ok(());
        };
        // A checksum does not show that headers are well formed, or that places differ.
        let headers = Headers::encode(Headers::from_encoded(&metadata.headers).iter());
        let serial = metadata.serial.max(self.last_serial + 1);
        (self.last_serial, broker.state.serial) = (serial, broker.state.serial.max(serial));
        let post = Post {
            encoding: metadata.encoding,
            headers: Headers::from_encoded(&headers),
            priority: metadata.priority,
            ttl: metadata.ttl,
            ..Post::default()
        };
        let full = || error!(ArenaFull, "the budget is spent");
        let mut message =
            Message::new(&post, broker.body_of(payload).ok_or_else(full)?, Vec::new());
        (message.failures, message.suspect) = (metadata.failures, metadata.is_suspect);
        (message.id, message.payer) = (serial, payer);
        message.set_key(NonZeroU64::new(metadata.key));

        let (state, since) = (&mut broker.state, Time(metadata.since));
        state.memory.charge_message(&message);
        if let Body::Object { id, len } = message.body {
            state.memory.accounts.charge_object(payer, id, len);
        }
        let queue = &mut state.queues[id];
        queue.totals.put += 1;
        if metadata.is_delayed {
            queue.push_delayed(message, serial, since);
        } else {
            queue.push(message, serial, since.min(state.now));
        }
        broker.stir(id);
        // Bookkeeping may run a little over the budget, and what fitted before must fit again.
        let memory = &broker.state.memory;
        if memory.used() > memory.budget + memory.budget / 16 { Err(full()) } else { Ok(()) }
    }
}

impl<H: Host> Broker<H> {
    fn body_of(&mut self, payload: &[u8]) -> Option<Body> {
        if payload.len() <= MAX_INLINE_BYTES {
            return Some(Body::Inline(payload.into()));
        }
        let (len, budget) = (payload.len() as u64, self.state.memory.budget);
        let id = (len <= budget).then(|| self.allocate(len))??;
        if self.state.memory.allocator.used() > budget {
            return None;
        }
        self.resize(id, len);
        self.retain(Held::Object(id));
        self.host.write_arena(self.block(id).offset, payload);
        Some(Body::Object { id, len })
    }
}
