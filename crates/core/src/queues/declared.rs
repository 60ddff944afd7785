//! Queues that the config declares. They have its settings, even if they are deleted and made anew.

use std::collections::BTreeMap;

use brokerd_protocol::{Error, Settings};

use super::{Queues, Role, Rules};
use crate::Result;
use crate::ids::QueueId;
use crate::names::DEAD_SUFFIX;
use crate::objects::Context;

/// Refuses a queue that no broker could create.
pub fn check_declaration(name: &str, settings: &Settings) -> Result<()> {
    Rules::named(name, settings).map(drop)
}

impl Queues {
    /// Creates or adjusts these queues, and returns why any of them is not as declared.
    pub fn declare(&mut self, cx: &mut Context, queues: &BTreeMap<String, Settings>) -> Vec<Error> {
        self.declared.clear();
        queues.iter().filter_map(|(name, it)| self.declare_one(cx, name, it).err()).collect()
    }

    fn declare_one(&mut self, cx: &mut Context, name: &str, settings: &Settings) -> Result<()> {
        let rules = Rules::named(name, settings)?;
        self.check_durable(Some(name), &rules)?;
        self.declared.insert(name.into(), rules.clone());
        match self.names.get(name) {
            Some(&id) => self.adjust(cx, id, rules),
            None => self
                .check_room(cx.objects)
                .map(|()| _ = self.create(cx, Some(name), Role::Queue, rules, None)),
        }
    }

    /// The declared queues that have lacked the memory to become durable, with their rules.
    pub fn awaiting_durability(&self) -> impl Iterator<Item = (QueueId, &Rules)> {
        let declared =
            self.declared.iter().filter_map(|(name, it)| Some((*self.names.get(name)?, it)));
        declared.filter(|&(id, rules)| rules.durable && !self.table[id].rules.durable)
    }

    pub(super) fn retry_declared_durability(&mut self, cx: &mut Context) {
        for (id, rules) in
            self.awaiting_durability().map(|(id, it)| (id, it.clone())).collect::<Vec<_>>()
        {
            // The log has had the reason when the config was applied.
            let _ = self.adjust(cx, id, rules);
        }
    }

    /// Changes a queue's bounds and lifetimes, and makes it durable.
    fn adjust(&mut self, cx: &mut Context, id: QueueId, wanted: Rules) -> Result<()> {
        // First, so that another setting that cannot change does not leave messages unprotected.
        if wanted.durable {
            self.try_make_durable(cx, id)?;
        }
        let (queue, has) = (&self.table[id], &self.table[id].rules);
        if has.durable && !wanted.durable && !queue.is_dead_letters() {
            let although = "although the config does not say so";
            cx.env.host.warn(&format!("{queue} stays durable until it is deleted, {although}"));
        }
        has.as_declared(queue, &wanted).map(|rules| self.set_rules(cx, id, rules))
    }

    /// The rules for a new queue that a client opens with `settings`.
    pub(super) fn rules_for(&self, name: Option<&str>, settings: &Settings) -> Result<Rules> {
        let Some(name) = name else {
            let rules = Rules::new(settings, false).check()?;
            return self.check_durable(None, &rules).map(|()| rules);
        };
        let mut rules =
            self.declared.get(name).cloned().map_or_else(|| Rules::named(name, settings), Ok)?;
        // The dead letters of a durable queue are durable too.
        let source = name.strip_suffix(DEAD_SUFFIX).and_then(|stem| self.names.get(stem));
        rules.durable |= source.is_some_and(|&id| self.table[id].rules.durable);
        rules.check_same(&format_args!("queue {name:?}"), settings)?;
        self.check_durable(Some(name), &rules).map(|()| rules)
    }
}
