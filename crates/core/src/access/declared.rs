//! Queues that the config declares. They have its settings, even if they are deleted and made anew.

use std::collections::BTreeMap;

use brokerd_protocol::{Error, Settings, error};

use crate::queue::{DEAD_SUFFIX, Role, Rules, check_name};
use crate::table::QueueId;
use crate::{Broker, Host, Result};

fn rules_of(name: &str, settings: &Settings) -> Result<Rules> {
    check_name("queue name", name)?;
    Rules::new(settings, name.ends_with(DEAD_SUFFIX)).check()
}

/// Refuses a queue that no broker could create.
pub fn check_declaration(name: &str, settings: &Settings) -> Result<()> {
    rules_of(name, settings).map(drop)
}

impl<H: Host> Broker<H> {
    /// Creates or adjusts these queues, and returns why any of them is not as declared.
    pub fn declare(&mut self, queues: &BTreeMap<String, Settings>) -> Vec<Error> {
        self.state.declared.clear();
        queues
            .iter()
            .filter_map(|(name, settings)| self.declare_one(name, settings).err())
            .collect()
    }

    /// Tries again for the queues that have lacked the memory to become durable.
    pub(crate) fn retry_declared_durability(&mut self) {
        let state = &self.state;
        let waiting = state.declared.iter().filter_map(|(name, rules)| {
            let id = *state.queue_names.get(name)?;
            (rules.durable && !state.queues[id].rules.durable).then(|| (id, rules.clone()))
        });
        for (id, rules) in waiting.collect::<Vec<_>>() {
            // The log has had the reason when the config was applied.
            let _ = self.adjust(id, rules);
        }
    }

    fn declare_one(&mut self, name: &str, settings: &Settings) -> Result<()> {
        let rules = rules_of(name, settings)?;
        self.check_durable(Some(name), &rules)?;
        self.state.declared.insert(name.into(), rules.clone());
        match self.state.queue_names.get(name) {
            Some(&id) => self.adjust(id, rules),
            None => {
                self.check_room_for_queue()?;
                self.create(Some(name.into()), Role::Queue, rules);
                Ok(())
            }
        }
    }

    /// Changes a queue's bounds and lifetimes, and makes it durable. Its other rules have shaped
    /// its backlog.
    fn adjust(&mut self, id: QueueId, mut wanted: Rules) -> Result<()> {
        // First, so that another setting that cannot change does not leave messages unprotected.
        if wanted.durable {
            self.try_make_durable(id).inspect_err(|_| self.plan_tidy())?;
        }
        let queue = &self.state.queues[id];
        let has = &queue.rules;
        if has.durable && !wanted.durable && !queue.is_dead_letters() {
            self.host.warn(&format!(
                "{queue} stays durable until it is deleted, although the config does not say so"
            ));
        }
        wanted.durable = has.durable;
        let fixed = [
            ("order", has.order != wanted.order),
            ("when_full", has.when_full != wanted.when_full),
            ("seed", has.seed != wanted.seed),
            ("min_after_dequeue", has.min_after_dequeue != wanted.min_after_dequeue),
            ("producers", has.producers != wanted.producers),
        ];
        if let Some((field, _)) = fixed.iter().find(|(_, differs)| *differs) {
            return Err(error!(
                Conflict,
                "{queue} keeps its old settings, because {field} cannot change while it exists; \
                 let consumers drain it, and then delete it"
            ));
        }
        // These were given under the old bounds.
        self.close_direct_ring(id);
        self.take_back_credits(id);
        if self.state.queues[id].rules != wanted {
            self.state.queues[id].rules = wanted;
            self.store_queue(id);
        }
        self.stir(id);
        Ok(())
    }

    /// The rules for a new queue that a client opens with `settings`.
    pub(crate) fn rules_for(&self, name: Option<&str>, settings: &Settings) -> Result<Rules> {
        let mut rules = match name.and_then(|name| self.state.declared.get(name)) {
            Some(rules) => rules.clone(),
            None => Rules::new(settings, name.is_some_and(|name| name.ends_with(DEAD_SUFFIX)))
                .check()?,
        };
        if let Some(name) = name {
            rules.durable |= self.inherits_durability(name);
            rules.check_same(&format_args!("queue {name:?}"), settings)?;
        }
        self.check_durable(name, &rules).map(|()| rules)
    }
}
