//! Topics, their subscriptions, and the groups that share one.
//!
//! A topic may have tens of thousands of subscriptions. A publication visits each of them, but
//! nothing that concerns one subscription may visit the others.

use std::collections::btree_map::Entry;

use brokerd_protocol::{Handle, Settings, error};

use crate::client::Caller;
use crate::holds::Held;
use crate::queue::{Phase, Queue, Role, Rules, check_name};
use crate::table::QueueId;
use crate::{Broker, Host, Result};

impl<H: Host> Broker<H> {
    pub(crate) fn open_topic(&mut self, caller: Caller, name: &str) -> Result<()> {
        check_name("topic name", name)?;
        let id = match self.state.topic_names.get(name) {
            Some(&id) => id,
            None => {
                let (role, rules) = (Role::Topic([].into()), Rules::new(&Settings::new(), false));
                self.create_for(caller.client, |this| this.create(Some(name.into()), role, rules))?
            }
        };
        self.reply_opened(caller, id);
        Ok(())
    }

    pub(crate) fn subscribe(
        &mut self,
        caller: Caller,
        topic: Handle,
        group: Option<&str>,
        settings: &Settings,
    ) -> Result<()> {
        let topic = self.find_any(topic)?;
        if self.state.queues[topic].subscribers().is_none() {
            return Err(error!(Invalid, "{} is not a topic", self.state.queues[topic]));
        }
        self.state.queues[topic].check_open()?;
        if let Some(group) = group {
            check_name("group name", group)?;
        }
        let id = match group.and_then(|group| self.state.groups.get(&(topic, group.into()))) {
            Some(&id) => self.check_same(id, settings)?,
            None => {
                let rules = Rules::new(settings, false).check()?;
                self.check_durable(None, &rules)?;
                // The credit was given without regard to this subscriber's bounds.
                self.take_back_credits(topic);
                let role = Role::Subscription { topic, group: group.map(Into::into) };
                self.create_for(caller.client, |this| this.create(None, role, rules))?
            }
        };
        self.reply_opened(caller, id);
        Ok(())
    }

    /// Joins a new subscription to its topic, which it holds.
    pub(super) fn attach(&mut self, topic: QueueId, id: QueueId) {
        self.retain(Held::Queue(topic));
        if let Role::Topic(subscribers) = &mut self.state.queues[topic].role {
            subscribers.insert(id);
        }
        self.hold_by_group_name(id);
    }

    fn hold_by_group_name(&mut self, id: QueueId) {
        if let Role::Subscription { topic, group: Some(group) } = &self.state.queues[id].role
            && let Entry::Vacant(name) = self.state.groups.entry((*topic, group.clone()))
        {
            name.insert(id);
            self.retain(Held::Queue(id));
        }
    }

    /// In a snapshot of version 0.1, only its members hold a group.
    pub(crate) fn adopt_groups(&mut self) {
        for topic in self.state.topic_names.values().copied().collect::<Vec<_>>() {
            self.subscribers_of(topic).into_iter().for_each(|id| self.hold_by_group_name(id));
        }
    }

    pub(super) fn free_group_name(&mut self, id: QueueId) {
        if let Role::Subscription { topic, group } = &mut self.state.queues[id].role
            && let Some(group) = group.take()
        {
            self.state.groups.remove(&(*topic, group));
            self.let_go(Held::Queue(id));
        }
    }

    pub(super) fn delete_topic(&mut self, id: QueueId) {
        self.subscribers_of(id).into_iter().for_each(|subscriber| self.delete(subscriber));
        self.free_topic_name(id);
    }

    /// The name of a topic that was deleted may be another's by now.
    pub(super) fn free_topic_name(&mut self, id: QueueId) {
        if let Some(name) = &self.state.queues[id].name
            && self.state.topic_names.get(name) == Some(&id)
        {
            self.state.topic_names.remove(name);
        }
    }

    /// [`purge`](Self::purge), which for a topic empties each subscription.
    pub(crate) fn purge_all(&mut self, id: QueueId) -> u64 {
        self.subscribers_of(id).into_iter().chain([id]).map(|id| self.purge(id)).sum()
    }

    pub(super) fn subscribers_of(&self, id: QueueId) -> Vec<QueueId> {
        self.state.queues[id].subscribers().into_iter().flatten().copied().collect()
    }

    /// The queues in which a put on `id` lands.
    pub(crate) fn outlets(&self, id: QueueId) -> impl Iterator<Item = &Queue> {
        let queue = &self.state.queues[id];
        let subscribers =
            queue.subscribers().into_iter().flatten().map(|&id| &self.state.queues[id]);
        let open_subscribers = subscribers.filter(|subscriber| subscriber.phase == Phase::Open);
        queue.subscribers().is_none().then_some(queue).into_iter().chain(open_subscribers)
    }

    /// An outlet of `id` that `lags`, and so holds a put up.
    ///
    /// A publisher that waits asks this whenever any subscriber moves. Each search goes on from where
    /// the last one ended, so all of them together go round the subscriptions about once.
    #[inline]
    pub(crate) fn find_laggard(
        &mut self,
        id: QueueId,
        lags: impl Fn(&Queue) -> bool,
    ) -> Option<QueueId> {
        let (queues, queue) = (&self.state.queues, &self.state.queues[id]);
        let Some(subscribers) = queue.subscribers() else { return lags(queue).then_some(id) };
        let start = queue.laggard.unwrap_or(id);
        let mut round = subscribers.range(start..).chain(subscribers.range(..start));
        let &found = round.find(|&&it| queues[it].phase == Phase::Open && lags(&queues[it]))?;
        self.state.queues[id].laggard = Some(found);
        Some(found)
    }
}
