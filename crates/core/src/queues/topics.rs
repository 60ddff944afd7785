//! Topics, their subscriptions, and the groups that share one.
//!
//! A topic may have tens of thousands of subscriptions. A publication visits each of them, but
//! nothing that concerns one subscription may visit the others.

use std::time::Duration;

use brokerd_protocol::{Handle, Settings, WhenFull, error};

use super::copies::replica;
use super::{Answer, Phase, Queue, Queues, Role, Rules};
use crate::Result;
use crate::ids::{Caller, ClientId, Held, QueueId};
use crate::names::check_name;
use crate::objects::{Context, Load, Message};

impl Queues {
    pub fn open_topic(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        name: &str,
        history: u64,
    ) -> Result<QueueId> {
        check_name("topic name", name)?;
        let id = match self.topics.get(name) {
            Some(&id) => id,
            None => self.create_for(
                cx,
                client,
                Some(name),
                Role::new_topic(),
                Rules::new(&Settings::new(), false),
            )?,
        };
        if history > 0 {
            // The hold removes a new topic again if that fails.
            cx.objects.add_hold(Held::Queue(id));
            let kept = self.keep_history(cx, client, id, history);
            cx.objects.drop_hold(Held::Queue(id));
            kept?;
        }
        Ok(id)
    }

    /// One that can be subscribed to.
    pub(super) fn find_topic(&self, handle: Handle) -> Result<QueueId> {
        let id = self.find(handle)?;
        match &self.table[id] {
            queue if queue.subscriptions().is_none() => {
                Err(error!(Invalid, "{queue} is not a topic"))
            }
            topic => topic.check_open().map(|()| id),
        }
    }

    pub(super) fn name_of_group(&self, topic: QueueId, group: &str) -> String {
        format!("{} (group {group})", self.table[topic].name.as_deref().unwrap_or_default())
    }

    /// Refuses rules that are durable, if this subscription cannot be.
    pub(super) fn check_group(
        &self,
        topic: QueueId,
        group: Option<&str>,
        rules: &Rules,
    ) -> Result<()> {
        let name = group.filter(|_| rules.durable).map(|group| self.name_of_group(topic, group));
        name.iter().try_for_each(|name| check_name("full name of a durable group", name))?;
        self.check_durable(name.as_deref(), rules)
    }

    pub(super) fn count_durable_group(&mut self, topic: QueueId, change: isize) {
        if let Role::Topic { durable_groups, .. } = &mut self.table[topic].role {
            *durable_groups = durable_groups.wrapping_add_signed(change);
        }
    }

    pub fn subscribe(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        topic: Handle,
        group: Option<&str>,
        settings: &Settings,
    ) -> Result<()> {
        let topic = self.find_topic(topic)?;
        group.map_or(Ok(()), |group| check_name("group name", group))?;
        if let Some(&id) = group.and_then(|group| self.groups.get(&(topic, group.into()))) {
            return self.open_existing(cx, caller, id, settings);
        }
        let rules = Rules::new(settings, false).check()?;
        self.check_group(topic, group, &rules)?;
        if let cost @ 1.. = self.cost_of_history(topic) {
            cx.objects.check_fits(cx.objects.weigh(cost))?;
        }
        // The credit was given without regard to this subscriber's bounds.
        self.take_back_credit_on(cx, topic);
        let role = Role::Subscription { topic, group: group.map(Into::into) };
        let id = self.create_for(cx, caller.client, None, role, rules)?;
        self.replay_history(cx, topic, id);
        self.answer_for(cx, id, caller, Answer::Created(id));
        Ok(())
    }

    /// Gives each subscription that wants it a copy of a message.
    pub(super) fn publish(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        message: Message,
        delay: Duration,
    ) {
        for subscription in self.subscriptions_of(id) {
            if self.takes(cx, subscription, message.size()) {
                let copy = match self.table[subscription].is_history() {
                    true => replica(cx, &message),
                    false => {
                        cx.objects.add_holds_of(&message);
                        message.clone()
                    }
                };
                self.enqueue(cx, subscription, copy, delay);
            }
        }
        self.table[id].totals.put += 1;
        cx.objects.drop_holds_of(&message);
        self.mark_dirty(id);
    }

    /// Whether a subscription takes a message. If it only has no room, that counts as a drop.
    fn takes(&mut self, cx: &mut Context, id: QueueId, size: u64) -> bool {
        let refuses = |queue: &Queue| {
            let is_full =
                queue.rules.when_full == WhenFull::Refuse && !queue.has_room(Load::default(), size);
            is_full || !queue.can_ever_hold(size)
        };
        if self.table[id].phase != Phase::Open {
            return false;
        }
        if refuses(&self.table[id]) {
            self.poll_takes(cx, id);
        }
        let has_refused = refuses(&self.table[id]);
        self.table[id].totals.dropped += u64::from(has_refused);
        !has_refused
    }

    pub(super) fn subscriptions_of(&self, id: QueueId) -> Vec<QueueId> {
        self.table[id].subscriptions().into_iter().flatten().copied().collect()
    }

    /// The queues in which a put on `id` lands: itself, or a topic's open subscriptions.
    pub(super) fn targets(&self, id: QueueId) -> impl Iterator<Item = &Queue> {
        let queue = &self.table[id];
        let subscriptions = queue.subscriptions().into_iter().flatten().map(|&id| &self.table[id]);
        let open = subscriptions.filter(|subscription| subscription.phase == Phase::Open);
        queue.subscriptions().is_none().then_some(queue).into_iter().chain(open)
    }

    /// One of the [targets](Self::targets) that `holds_up` a put.
    ///
    /// A publisher that waits asks this whenever any subscriber moves. Each search goes on from
    /// where the last one ended, so all of them together go round the subscriptions about once.
    #[inline]
    pub(super) fn find_target(
        &mut self,
        id: QueueId,
        holds_up: impl Fn(&Queue) -> bool,
    ) -> Option<QueueId> {
        match &self.table[id] {
            Queue { role: Role::Topic { .. }, .. } => self.find_subscription(id, &holds_up),
            queue => holds_up(queue).then_some(id),
        }
    }

    fn find_subscription(
        &mut self,
        id: QueueId,
        holds_up: &dyn Fn(&Queue) -> bool,
    ) -> Option<QueueId> {
        let Role::Topic { subscriptions, last_found, .. } = &self.table[id].role else {
            return None;
        };
        let start = last_found.unwrap_or(id);
        let mut round = subscriptions.range(start..).chain(subscriptions.range(..start));
        let &found = round.find(|&&it| self.is_open(it) && holds_up(&self.table[it]))?;
        if let Role::Topic { last_found, .. } = &mut self.table[id].role {
            *last_found = Some(found);
        }
        Some(found)
    }
}
