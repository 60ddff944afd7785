//! Finding, creating and destroying queues, of which topics and subscriptions are kinds.

use brokerd_protocol::limits::MAX_QUEUES;
use brokerd_protocol::{Error, Event, Handle, Order, Settings, error};

use crate::client::Caller;
use crate::durable::Answer;
use crate::holds::Held;
use crate::memory::QUEUE_COST;
use crate::queue::{DEAD_SUFFIX, Queue, Role, Rules, check_name};
use crate::table::QueueId;
use crate::time::Timer;
use crate::{Broker, Host, Result};

/// How many queues, topics and subscriptions a budget allows.
pub fn max_queues(budget: u64) -> u64 {
    (budget / 4 / QUEUE_COST).min(MAX_QUEUES as u64)
}

fn belongs_to_worker(queue: Handle) -> Error {
    error!(Invalid, "queue {queue} belongs to a worker; submit or cancel tasks, or end the worker")
}

impl<H: Host> Broker<H> {
    /// A queue, a subscription or a topic.
    #[inline]
    pub(crate) fn find_any(&self, handle: Handle) -> Result<QueueId> {
        match Held::from_handle(handle) {
            Some(Held::Queue(id)) if self.state.queues.get(id).is_some() => Ok(id),
            _ => Err(error!(
                Stale,
                "handle {handle} is no queue, or nobody held it any more; open it again"
            )),
        }
    }

    /// Something that has messages to take, all of which are then with the broker.
    pub(crate) fn find_queue(&mut self, handle: Handle) -> Result<QueueId> {
        self.look_at_queue(handle).inspect(|&id| self.close_direct_ring(id))
    }

    /// Like [`find_queue`](Self::find_queue), but a direct ring stays open.
    pub(crate) fn look_at_queue(&self, handle: Handle) -> Result<QueueId> {
        let id = self.find_any(handle)?;
        match &self.state.queues[id] {
            topic @ Queue { role: Role::Topic(_), .. } => {
                Err(error!(Invalid, "{topic} keeps no messages; subscribe to it"))
            }
            _ => Ok(id),
        }
    }

    /// A queue that may be emptied or ended. That would lose the tasks in a worker's.
    pub(crate) fn find_unless_inbox(&mut self, handle: Handle) -> Result<QueueId> {
        let id = self.find_queue(handle)?;
        match self.state.queues[id].role {
            Role::Inbox => Err(belongs_to_worker(handle)),
            _ => Ok(id),
        }
    }

    /// The same, or a topic, which stands for all of its subscriptions.
    pub(crate) fn find_queue_or_topic(&mut self, handle: Handle) -> Result<QueueId> {
        match self.find_any(handle)? {
            id if self.state.queues[id].subscribers().is_some() => Ok(id),
            _ => self.find_unless_inbox(handle),
        }
    }

    /// Something that takes puts.
    #[inline]
    pub(crate) fn find_inlet(&self, handle: Handle) -> Result<QueueId> {
        let id = self.find_any(handle)?;
        match self.state.queues[id].role {
            Role::Inbox => Err(belongs_to_worker(handle)),
            Role::Subscription { topic, .. } => Err(error!(
                Invalid,
                "a subscription takes no puts; publish to {}", self.state.queues[topic]
            )),
            _ => Ok(id),
        }
    }

    pub(crate) fn open(
        &mut self,
        caller: Caller,
        name: Option<&str>,
        settings: &Settings,
        existing: bool,
    ) -> Result<()> {
        if let Some(name) = name {
            check_name("queue name", name)?;
        }
        let id = match name.and_then(|name| self.state.queue_names.get(name)) {
            // Its creation may have failed for want of a sync, and a second try holds no better.
            Some(&id) if settings.durable == Some(true) && !self.has_reached_disk(id) => {
                self.check_same(id, settings)?;
                self.answer_after_sync(caller, Answer::Created(id));
                return Ok(());
            }
            Some(&id) => self.check_same(id, settings)?,
            None if existing => {
                let name = name.unwrap_or_default();
                return Err(error!(
                    NotFound,
                    "there is no queue {name:?}; `brokerctl queue list` shows those there are"
                ));
            }
            None => {
                let rules = self.rules_for(name, settings)?;
                let id = self.create_for(caller.client, |this| {
                    this.create(name.map(Into::into), Role::Queue, rules)
                })?;
                self.answer_for(id, caller, Answer::Created(id));
                return Ok(());
            }
        };
        self.reply_opened(caller, id);
        Ok(())
    }

    pub(crate) fn open_dead_letters(&mut self, caller: Caller, queue: Handle) -> Result<()> {
        let id = self.look_at_queue(queue)?;
        if self.find_dead_letters(id).is_none() {
            self.create_for(caller.client, |this| this.dead_letters(id))?;
        }
        let dead_letters = self.dead_letters(id);
        self.reply_opened(caller, dead_letters);
        Ok(())
    }

    pub(crate) fn find_dead_letters(&self, id: QueueId) -> Option<QueueId> {
        let queue = &self.state.queues[id];
        match &queue.name {
            Some(name) => self.state.queue_names.get(&format!("{name}{DEAD_SUFFIX}")).copied(),
            None => queue.dead_letters,
        }
    }

    /// Creates them if need be, whatever the limits: a dead letter must have somewhere to go.
    pub(super) fn dead_letters(&mut self, id: QueueId) -> QueueId {
        let dead_letters = self.find_dead_letters(id).unwrap_or_else(|| {
            let name =
                self.state.queues[id].name.as_ref().map(|name| format!("{name}{DEAD_SUFFIX}"));
            let is_anonymous = name.is_none();
            let declared = name.as_ref().and_then(|name| self.state.declared.get(name)).cloned();
            let rules = declared.unwrap_or_else(|| Rules::new(&Settings::new(), true));
            let dead_letters = self.create(name, Role::Queue, rules);
            if is_anonymous {
                self.retain(Held::Queue(dead_letters));
                self.state.queues[id].dead_letters = Some(dead_letters);
            }
            dead_letters
        });
        self.close_direct_ring(dead_letters);
        if self.state.queues[id].rules.durable {
            self.make_durable(dead_letters);
        }
        dead_letters
    }

    pub(crate) fn reply_opened(&mut self, caller: Caller, id: QueueId) {
        self.hold(caller.client, Held::Queue(id));
        let queue = &self.state.queues[id];
        let (name, cursor, subscription) =
            (queue.name.clone(), queue.segments.passed(), queue.topic().is_some());
        // A topic passes priorities on, to subscriptions that may come later.
        let ignores_priority =
            queue.subscribers().is_none() && queue.rules.order != Order::Priority;
        self.reply(
            caller,
            &Event::Opened {
                handle: Held::Queue(id).handle(),
                name: name.as_deref(),
                cursor,
                subscription,
                ignores_priority,
            },
        );
    }

    pub(super) fn check_same(&self, id: QueueId, settings: &Settings) -> Result<QueueId> {
        let queue = &self.state.queues[id];
        queue.rules.check_same(queue, settings).map(|()| id)
    }

    /// A full arena does not stop a queue from being made, since that may be what empties it.
    pub(crate) fn check_room_for_queue(&self) -> Result<()> {
        let limit = max_queues(self.state.memory.budget);
        if self.state.queues.len() as u64 >= limit {
            return Err(error!(
                Limit,
                "there are {limit} queues, the limit for this arena size; delete some"
            ));
        }
        Ok(())
    }

    pub(crate) fn create(&mut self, name: Option<String>, role: Role, rules: Rules) -> QueueId {
        let queue = Queue::new(name.clone(), role, rules, self.state.random.next());
        let (topic, is_topic) = (queue.topic(), queue.subscribers().is_some());
        let id = self.state.queues.insert(queue);
        self.state.memory.books += QUEUE_COST;
        match name {
            // A topic has nothing to keep, so its name does not hold it.
            Some(name) if is_topic => drop(self.state.topic_names.insert(name, id)),
            Some(name) => {
                self.state.queue_names.insert(name, id);
                self.retain(Held::Queue(id));
            }
            None => {}
        }
        if let Some(topic) = topic {
            self.attach(topic, id);
        }
        if self.state.queues[id].rules.durable {
            self.make_durable(id);
        }
        id
    }

    /// Those who still hold the queue find it shut down. Its name is free for a new one.
    pub(crate) fn delete(&mut self, id: QueueId) {
        self.shut_down(id, true);
        match self.state.queues[id].role {
            Role::Topic(_) => return self.delete_topic(id),
            Role::Subscription { .. } => return self.free_group_name(id),
            Role::Queue | Role::Inbox => {}
        }
        let queue = &self.state.queues[id];
        if let Some(name) =
            queue.name.as_ref().filter(|&name| self.state.queue_names.get(name) == Some(&id))
        {
            self.state.queue_names.remove(name);
            self.store_deletion(id);
            self.let_go(Held::Queue(id));
        }
    }

    /// Removes a queue that nothing holds.
    pub(super) fn destroy(&mut self, id: QueueId) {
        self.shut_down(id, true);
        self.fail_everyone(id);
        self.drop_credits_on(id);
        self.free_topic_name(id);
        let Some(queue) = self.state.queues.remove(id) else { return };
        self.cancel_timer(queue.wake_at, Timer::Queue(id));
        self.state.memory.refund(QUEUE_COST);
        self.state.memory.accounts.refund_queue(id);
        if let Some(topic) = queue.topic()
            && let Role::Topic(subscribers) = &mut self.state.queues[topic].role
        {
            subscribers.remove(&id);
        }
        queue
            .topic()
            .into_iter()
            .chain(queue.dead_letters)
            .for_each(|other| self.let_go(Held::Queue(other)));
    }
}
