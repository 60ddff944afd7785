//! Drafts: queues that are filled out of sight, and then all get their names at once, for a restore.
//!
//! A durable one is on the disk without a name, so a start drops it.

use std::collections::BTreeSet;

use brokerd_protocol::{Placement, Settings, error};

use super::{Answer, Phase, Queues, Role, Rules};
use crate::Result;
use crate::ids::{Caller, QueueId};
use crate::objects::Context;

/// A placement that has been checked.
struct Move<'a> {
    draft: QueueId,
    name: &'a str,
    topic: Option<QueueId>,
    rules: Rules,
    phase: Phase,
    replaced: Option<QueueId>,
}

impl Queues {
    pub fn create_draft(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        settings: &Settings,
    ) -> Result<()> {
        let rules = Rules::new(settings, true).check()?;
        self.check_durable(Some("(to be restored)"), &rules)?;
        let id = self.create_for(cx, caller.client, None, Role::Queue, rules)?;
        self.reply_opened(cx, caller, id);
        Ok(())
    }

    /// Gives all drafts their places, or none.
    pub fn install(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        drafts: &[Placement<'_>],
        replace: bool,
    ) -> Result<()> {
        let moves = drafts.iter().map(|it| self.check_placement(cx, caller, it, replace));
        let moves = moves.collect::<Result<Vec<_>>>()?;
        let ids: BTreeSet<_> = moves.iter().map(|it| it.draft).collect();
        let places: BTreeSet<_> = moves.iter().map(|it| (it.topic, it.name)).collect();
        if ids.len().min(places.len()) < moves.len() {
            return Err(error!(Invalid, "a draft or a name is given twice; give each once"));
        }
        for &Move { draft, topic, ref rules, replaced, .. } in &moves {
            self.set_rules(cx, draft, rules.clone());
            topic.inspect(|&topic| self.take_back_credit_on(cx, topic));
            replaced.inspect(|&old| self.close_ring(cx, old));
        }
        // With no other change between them, the disk keeps all of these or none.
        for &Move { draft, name, topic, phase, replaced, .. } in &moves {
            if let Some(old) = replaced {
                self.store_deletion(cx, old);
                // So that closing it does not define it again.
                self.table[old].phase = Phase::Closed;
            }
            let queue = &mut self.table[draft];
            match topic {
                Some(topic) => queue.role = Role::Subscription { topic, group: Some(name.into()) },
                None => queue.name = Some(name.into()),
            }
            queue.phase = phase;
            self.store_queue(cx, draft);
        }
        for Move { draft, replaced, .. } in &moves {
            replaced.inspect(|&old| self.delete_for(cx, caller.client, old));
            self.link(cx.objects, *draft, true);
        }
        match moves.iter().any(|it| it.rules.durable || it.replaced.is_some()) {
            true => self.answer_after_sync(cx, caller, Answer::Changed(0)),
            false => cx.env.reply_done(caller, 0),
        }
        Ok(())
    }

    fn check_placement<'a>(
        &self,
        cx: &Context,
        caller: Caller,
        it: &Placement<'a>,
        replace: bool,
    ) -> Result<Move<'a>> {
        let (draft, name) = (self.find_managed(it.draft)?, it.name);
        let queue = &self.table[draft];
        let is_unused =
            queue.puts.waiting.is_empty() && queue.dead_letters.is_none() && self.is_open(draft);
        if queue.topic().is_some()
            || !is_unused
            || !self.is_private_to(cx.objects, draft, caller.client)
        {
            return Err(error!(Invalid, "{queue} is no draft that this client alone has"));
        }
        let mut rules = queue.rules.updated(queue, &it.settings)?;
        // A draft has no limit on attempts, which only dead letters may keep.
        rules.max_attempts =
            rules.max_attempts.or(Rules::named(name, &Settings::new())?.max_attempts);
        let topic = it.topic.map(|topic| self.find_topic(topic)).transpose()?;
        let replaced = match topic {
            Some(topic) => {
                self.check_group(topic, Some(name), &rules)?;
                self.groups.get(&(topic, name.into()))
            }
            None => self.names.get(name),
        };
        if let Some(&old) = replaced.filter(|_| !replace) {
            return Err(error!(
                Conflict,
                "{} exists; delete it first, or ask to replace it",
                self.label(old)
            ));
        }
        if let Some(declared) = self.declared.get(name).filter(|_| topic.is_none()) {
            rules = rules.as_declared(&format_args!("queue {name:?}"), declared)?;
        }
        let phase = if it.shut_down { Phase::Draining } else { Phase::Open };
        Ok(Move { draft, name, topic, rules, phase, replaced: replaced.copied() })
    }
}
