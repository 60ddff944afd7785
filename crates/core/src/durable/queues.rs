//! Which queues are durable, and telling the disk of them.

use brokerd_protocol::wire::write_map;
use brokerd_protocol::{Handle, error};

use super::{Change, Definition};
use crate::queue::{DEAD_SUFFIX, Rules};
use crate::table::QueueId;
use crate::{Broker, Host, Result};

impl<H: Host> Broker<H> {
    /// Refuses rules that are durable, if a queue with this name cannot be.
    pub(crate) fn check_durable(&self, name: Option<&str>, rules: &Rules) -> Result<()> {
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
                 start it with --state-dir DIR, or set state_dir in its config and run `brokerctl \
                 restart`"
            )),
        }
    }

    pub(crate) fn is_durable(&self, queue: Handle) -> bool {
        self.find_any(queue).is_ok_and(|id| self.state.queues[id].rules.durable)
    }

    /// Whether `name` is that of a durable queue's dead letters, which are durable too.
    pub(crate) fn inherits_durability(&self, name: &str) -> bool {
        let source =
            name.strip_suffix(DEAD_SUFFIX).and_then(|stem| self.state.queue_names.get(stem));
        source.is_some_and(|&id| self.state.queues[id].rules.durable)
    }

    /// Refuses to move messages from a durable queue to one that is not.
    pub(crate) fn check_as_durable(&self, from: QueueId, to: QueueId) -> Result<()> {
        let (from, to) = (&self.state.queues[from], &self.state.queues[to]);
        if from.rules.durable && !to.rules.durable && from.load.items > 0 {
            return Err(error!(
                Conflict,
                "{from} is durable and {to} is not, so a stop would lose what is moved there; \
                 nothing was moved. Make {to} durable first, with `brokerctl queue update NAME --durable`"
            ));
        }
        Ok(())
    }

    /// Whether all that made a queue durable has been synced.
    pub(crate) fn has_reached_disk(&self, id: QueueId) -> bool {
        self.state.disk.is_synced_through(self.state.queues[id].durable_from)
    }

    /// Tells the disk of a queue's rules and phase, if it is durable.
    pub(crate) fn store_queue(&mut self, id: QueueId) {
        let queue = &self.state.queues[id];
        let Some(name) = queue.name.clone().filter(|_| queue.rules.durable) else { return };
        let mut settings = Vec::new();
        write_map(&queue.rules.settings(), &mut settings);
        let (number, phase) = (queue.number, queue.phase);
        let owner = self.state.memory.accounts.owner_of(id);
        let definition = Definition { number, name, phase, settings, owner };
        self.record(Change::Define(Box::new(definition)));
    }

    pub(crate) fn store_deletion(&mut self, id: QueueId) {
        let queue = &self.state.queues[id];
        if queue.rules.durable {
            self.record(Change::Forget(queue.number));
        }
    }
}
