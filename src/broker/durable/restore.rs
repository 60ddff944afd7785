//! A cold start: the queues and messages that the disk has kept come back.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use brokerd_protocol::limits::MAX_INLINE_BYTES;
use brokerd_protocol::wire::read_map;
use brokerd_protocol::{Headers, Post, Settings, error};

use super::{Change, Definition, Standing};
use crate::broker::holds::Held;
use crate::broker::message::{Body, Message};
use crate::broker::queue::{DEAD_SUFFIX, Phase, Role, Rules, check_name};
use crate::broker::table::QueueId;
use crate::broker::{Broker, Host, Result, Time};

/// Takes the messages of the queues that have come back.
pub struct Restorer<'b, H> {
    broker: &'b mut Broker<H>,
    queues: BTreeMap<u64, QueueId>,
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
        let mut queues = BTreeMap::new();
        for &Definition { number, ref name, phase, ref settings } in definitions.values().rev() {
            if self.state.queue_names.contains_key(name) {
                // It was deleted, and the power failed while that was being written a second time.
                self.record(Change::Forget(number));
                continue;
            }
            check_name("queue name", name)?;
            let settings: Settings = read_map(&mut &settings[..])?;
            let rules = Rules::new(&settings, name.ends_with(DEAD_SUFFIX)).check()?;
            let id =
                self.create(Some(name.clone()), Role::Queue, Rules { durable: false, ..rules });
            let queue = &mut self.state.queues[id];
            (queue.number, queue.phase, queue.rules.durable) = (number, phase, true);
            queues.insert(number, id);
        }
        Ok(Restorer { broker: self, queues, last_serial: 0 })
    }
}

impl<H: Host> Restorer<'_, H> {
    /// Brings a message back, unless the budget is spent. They must come by their serials.
    pub fn add(&mut self, standing: &Standing, payload: &[u8]) -> Result<()> {
        let broker = &mut *self.broker;
        let is_kept = |id: &&QueueId| broker.state.queues[**id].phase != Phase::Closed;
        let Some(&id) = self.queues.get(&standing.queue).filter(is_kept) else {
            // It was claimed when its queue dropped its backlog.
            broker.record(Change::Finish(standing.key));
            return Ok(());
        };
        // A checksum does not show that headers are well formed, or that places differ.
        let headers = Headers::encode(Headers::from_encoded(&standing.headers).iter());
        let serial = standing.serial.max(self.last_serial + 1);
        (self.last_serial, broker.state.serial) = (serial, broker.state.serial.max(serial));
        let post = Post {
            encoding: standing.encoding,
            headers: Headers::from_encoded(&headers),
            priority: standing.priority,
            ttl: standing.ttl,
            ..Post::default()
        };
        let full = || error!(ArenaFull, "the budget is spent");
        let mut message =
            Message::new(&post, broker.body_of(payload).ok_or_else(full)?, Vec::new());
        (message.failures, message.suspect) = (standing.failures, standing.is_suspect);
        message.id = serial;
        message.set_key(NonZeroU64::new(standing.key));

        let (state, since) = (&mut broker.state, Time(standing.since));
        state.memory.charge_message(&message);
        let queue = &mut state.queues[id];
        queue.totals.put += 1;
        if standing.is_delayed {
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
