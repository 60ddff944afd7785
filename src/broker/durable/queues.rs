//! Which queues are durable, and telling the disk of them.

use brokerd_protocol::wire::write_map;
use brokerd_protocol::{Handle, error};

use super::{Change, Definition};
use crate::broker::queue::{DEAD_SUFFIX, Rules};
use crate::broker::table::QueueId;
use crate::broker::{Broker, Host, Result};

impl<H: Host> Broker<H> {
    /// Refuses rules that are durable, if a queue with this name cannot be.
    pub(in crate::broker) fn check_durable(&self, name: Option<&str>, rules: &Rules) -> Result<()> {
        match name {
            _ if !rules.durable => Ok(()),
            None => Err(error!(
                Invalid,
                "only a named queue can be durable, since nothing would find an anonymous one or a \
                 subscription after a restart; use a name, or leave durable unset"
            )),
            Some(_) if self.has_disk() => Ok(()),
            Some(name) => Err(error!(
                Invalid,
                "queue {name:?} cannot be durable, because the daemon has no state directory; \
                 start it with --state-dir DIR, or set state_dir in its config"
            )),
        }
    }

    pub(in crate::broker) fn is_durable(&self, queue: Handle) -> bool {
        self.find_any(queue).is_ok_and(|id| self.state.queues[id].rules.durable)
    }

    /// Whether `name` is that of a durable queue's dead letters, which are durable too.
    pub(in crate::broker) fn inherits_durability(&self, name: &str) -> bool {
        let source =
            name.strip_suffix(DEAD_SUFFIX).and_then(|stem| self.state.queue_names.get(stem));
        source.is_some_and(|&id| self.state.queues[id].rules.durable)
    }

    /// Keeps a named queue, and whatever joins it from now on.
    pub(in crate::broker) fn make_durable(&mut self, id: QueueId) {
        if self.state.queues[id].number == 0 {
            self.take_back_credits(id);
            let number = self.state.next_serial();
            let queue = &mut self.state.queues[id];
            (queue.number, queue.rules.durable) = (number, true);
            self.store_queue(id);
        }
    }

    /// Tells the disk of a queue's rules and phase, if it is durable.
    pub(in crate::broker) fn store_queue(&mut self, id: QueueId) {
        let queue = &self.state.queues[id];
        let Some(name) = queue.name.clone().filter(|_| queue.rules.durable) else { return };
        let mut settings = Vec::new();
        write_map(&queue.rules.settings(), &mut settings);
        let definition = Definition { number: queue.number, name, phase: queue.phase, settings };
        self.record(Change::Define(Box::new(definition)));
    }

    pub(in crate::broker) fn store_deletion(&mut self, id: QueueId) {
        let queue = &self.state.queues[id];
        if queue.rules.durable {
            self.record(Change::Forget(queue.number));
        }
    }
}
