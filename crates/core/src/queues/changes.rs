//! Changing a queue that is in use.

use brokerd_protocol::{Handle, Settings, error};

use super::history::check_history;
use super::{Answer, Phase, Queues, Role, Rules};
use crate::Result;
use crate::ids::{Caller, QueueId};
use crate::objects::Context;

impl Queues {
    /// One that has not been deleted.
    fn find_changeable(&self, queue: Handle) -> Result<QueueId> {
        let id = self.find_managed(queue)?;
        let queue = &self.table[id];
        let is_deleted = match queue.role {
            Role::Subscription { ref group, .. } => group.is_none() && queue.phase == Phase::Closed,
            _ => queue.name.is_some() && !self.has_its_name(id),
        };
        if is_deleted {
            Err(error!(NotFound, "{queue} has been deleted; open it again"))
        } else {
            Ok(id)
        }
    }

    pub fn update(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        queue: Handle,
        changes: &Settings,
    ) -> Result<()> {
        let id = self.find_changeable(queue)?;
        let queue = &self.table[id];
        let wanted = queue.rules.updated(queue, changes)?;
        if queue.is_history() {
            let unbounded = || error!(Invalid, "a history needs a bound; to have none, delete it");
            check_history(wanted.max_items.ok_or_else(unbounded)?)?;
        }
        let is_declared = queue.name.as_ref().is_some_and(|it| self.declared.contains_key(it));
        if is_declared && (Rules { paused: queue.rules.paused, ..wanted }) != queue.rules {
            return Err(error!(
                Conflict,
                "{queue} has its settings from the daemon's config; change them there, and reload"
            ));
        }
        let becomes_durable = changes.durable == Some(true);
        if !queue.rules.durable {
            self.check_durable(
                queue.name.as_deref(),
                &Rules { durable: becomes_durable, ..wanted },
            )?;
        }
        self.set_rules(cx, id, wanted);
        match becomes_durable {
            true => self.ask_for_durability(cx, caller, id)?,
            false => self.answer_for(cx, id, caller, Answer::Changed(0)),
        }
        Ok(())
    }

    pub(super) fn set_rules(&mut self, cx: &mut Context, id: QueueId, rules: Rules) {
        // These were given under the old ones.
        self.take_back_offers(cx, id);
        self.take_back_credit_on(cx, self.table[id].topic().unwrap_or(id));
        if self.table[id].rules != rules {
            self.table[id].rules = rules;
            self.store_queue(cx, id);
        }
        self.mark_dirty(id);
    }

    /// Undoes a shutdown. Its producers count anew.
    pub fn reopen(&mut self, cx: &mut Context, queue: Handle) -> Result<()> {
        let id = self.find_changeable(queue)?;
        if self.table[id].phase != Phase::Open {
            // A topic's credit has not counted on this subscription.
            self.set_rules(cx, id, self.table[id].rules.clone());
            let queue = &mut self.table[id];
            queue.phase = Phase::Open;
            (queue.producers.loss, queue.producers.ever_registered) =
                (None, queue.producers.active);
            self.store_queue(cx, id);
        }
        Ok(())
    }
}
