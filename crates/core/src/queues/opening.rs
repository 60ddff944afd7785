//! Finding, creating and destroying queues. No `find` changes anything.

use brokerd_protocol::limits::MAX_QUEUES;
use brokerd_protocol::{Error, Event, Handle, Order, Settings, error};

use super::{Answer, Queue, Queues, Role, Rules};
use crate::Result;
use crate::ids::{Caller, ClientId, Held, QueueId};
use crate::names::{DEAD_SUFFIX, check_name};
use crate::objects::{Context, Objects, Payer, QUEUE_COST};
use crate::time::Timer;

/// How many queues, topics and subscriptions a budget allows.
pub fn max_queues(budget: u64) -> u64 {
    (budget / 4 / QUEUE_COST).min(MAX_QUEUES as u64)
}

fn belongs_to_worker(queue: Handle) -> Error {
    error!(Invalid, "queue {queue} belongs to a worker; submit or cancel tasks, or end the worker")
}

impl Queues {
    /// A queue of any kind.
    #[inline]
    pub fn find(&self, handle: Handle) -> Result<QueueId> {
        let advice = "open it again";
        match Held::from_handle(handle) {
            Some(Held::Queue(id)) if self.table.get(id).is_some() => Ok(id),
            _ => Err(error!(
                Stale,
                "handle {handle} is no queue, or nobody held it any more; {advice}"
            )),
        }
    }

    /// One that has messages to take, as a topic has not.
    pub(super) fn find_source(&self, handle: Handle) -> Result<QueueId> {
        let id = self.find(handle)?;
        match &self.table[id] {
            it @ Queue { role: Role::Topic { .. }, .. } => {
                Err(error!(Invalid, "{it} keeps no messages; subscribe to it"))
            }
            _ => Ok(id),
        }
    }

    /// One that takes puts.
    pub(super) fn find_sink(&self, handle: Handle) -> Result<QueueId> {
        let id = self.find_unless_inbox(handle)?;
        match self.table[id].topic().map(|topic| &self.table[topic]) {
            Some(topic) => Err(error!(Invalid, "a subscription takes no puts; publish to {topic}")),
            None => Ok(id),
        }
    }

    /// One that a loan can be for.
    pub fn find_open_sink(&self, handle: Handle) -> Result<QueueId> {
        self.find_sink(handle).and_then(|id| self.table[id].check_open().map(|()| id))
    }

    /// One that may be emptied or ended. That would lose the tasks in a worker's.
    pub fn find_unless_inbox(&self, handle: Handle) -> Result<QueueId> {
        let id = self.find(handle)?;
        if matches!(self.table[id].role, Role::Inbox) {
            Err(belongs_to_worker(handle))
        } else {
            Ok(id)
        }
    }

    /// The same, but no topic.
    pub fn find_managed(&self, handle: Handle) -> Result<QueueId> {
        self.find_source(handle).and_then(|_| self.find_unless_inbox(handle))
    }

    pub(super) fn find_dead_letters(&self, id: QueueId) -> Option<QueueId> {
        match self.name_of_dead_letters(id) {
            Some(name) => self.names.get(&name).copied(),
            None => self.table[id].dead_letters,
        }
    }

    /// Those of a durable group need one too, to be found after a restart.
    fn name_of_dead_letters(&self, id: QueueId) -> Option<String> {
        match &self.table[id] {
            Queue { name: Some(name), .. } => Some(format!("{name}{DEAD_SUFFIX}")),
            Queue { role: Role::Subscription { topic, group: Some(group) }, rules, .. }
                if rules.durable =>
            {
                Some(self.name_of_group(*topic, group) + DEAD_SUFFIX)
            }
            _ => None,
        }
    }

    /// Whether a queue's name still leads to it. After a deletion it may be another's.
    pub(super) fn has_its_name(&self, id: QueueId) -> bool {
        let queue = &self.table[id];
        let names = if queue.subscriptions().is_some() { &self.topics } else { &self.names };
        queue.name.as_ref().is_some_and(|name| names.get(name) == Some(&id))
    }

    pub fn open(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        name: Option<&str>,
        settings: &Settings,
        existing: bool,
    ) -> Result<()> {
        name.map_or(Ok(()), |name| check_name("queue name", name))?;
        if let Some(&id) = name.and_then(|name| self.names.get(name)) {
            self.open_existing(cx, caller, id, settings)?;
        } else if existing {
            let (name, advice) =
                (name.unwrap_or_default(), "`brokerctl queue list` shows those there are");
            return Err(error!(NotFound, "there is no queue {name:?}; {advice}"));
        } else {
            let id = self.create_for(
                cx,
                caller.client,
                name,
                Role::Queue,
                self.rules_for(name, settings)?,
            )?;
            self.answer_for(cx, id, caller, Answer::Created(id));
        }
        Ok(())
    }

    pub(super) fn open_existing(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        id: QueueId,
        settings: &Settings,
    ) -> Result<()> {
        self.table[id].rules.check_same(&self.table[id], settings)?;
        // Its creation may have failed for want of a sync, and a second try holds no better.
        if settings.durable == Some(true) && !self.has_reached_disk(id) {
            self.answer_after_sync(cx, caller, Answer::Created(id));
        } else {
            self.reply_opened(cx, caller, id);
        }
        Ok(())
    }

    pub fn open_dead_letters(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        of: Handle,
    ) -> Result<QueueId> {
        let id = self.find_source(of)?;
        if self.find_dead_letters(id).is_none() {
            self.check_room(cx.objects).and_then(|()| cx.objects.check_queue_quota(client))?;
        }
        Ok(self.dead_letters(cx, id, cx.objects.payer(client)))
    }

    /// Makes the queue from which a worker of `client` gets its tasks.
    pub fn create_inbox(&mut self, cx: &mut Context, client: ClientId) -> Result<QueueId> {
        self.create_for(cx, client, None, Role::Inbox, Rules::new(&Settings::new(), true))
    }

    /// Creates them if need be, whatever the limits: a dead letter must have somewhere to go.
    pub(super) fn dead_letters(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        payer: Option<Payer>,
    ) -> QueueId {
        let dead_letters = self.find_dead_letters(id).unwrap_or_else(|| {
            let name = self.name_of_dead_letters(id);
            let declared = name.as_ref().and_then(|name| self.declared.get(name)).cloned();
            let rules = declared.unwrap_or_else(|| Rules::new(&Settings::new(), true));
            let new = self.create(cx, name.as_deref(), Role::Queue, rules, payer);
            if name.is_none() {
                cx.objects.add_hold(Held::Queue(new));
                self.table[id].dead_letters = Some(new);
            }
            new
        });
        if self.table[id].rules.durable {
            self.make_durable(cx, dead_letters);
        }
        dead_letters
    }

    /// Answers a request with a queue, which its client holds from now on.
    pub fn reply_opened(&self, cx: &mut Context, caller: Caller, id: QueueId) {
        cx.objects.give(&cx.env, caller.client, Held::Queue(id));
        let queue = &self.table[id];
        let opened = Event::Opened {
            handle: Held::Queue(id).handle(),
            name: queue.name.as_deref(),
            cursor: queue.messages.segments.passed(),
            subscription: queue.topic().is_some(),
            // A topic passes priorities on, to subscriptions that may come later.
            ignores_priority: queue.subscriptions().is_none()
                && queue.rules.order != Order::Priority,
        };
        cx.env.reply(caller, &opened);
    }

    /// A full arena does not stop a queue from being made, since that may be what empties it.
    pub(super) fn check_room(&self, objects: &Objects) -> Result<()> {
        let limit = max_queues(objects.budget());
        let error = || {
            error!(Limit, "there are {limit} queues, the limit for this arena size; delete some")
        };
        ((self.table.len() as u64) < limit).then_some(()).ok_or_else(error)
    }

    /// Makes a queue that counts against a client, if there is room for it.
    pub(super) fn create_for(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        name: Option<&str>,
        role: Role,
        rules: Rules,
    ) -> Result<QueueId> {
        self.check_room(cx.objects).and_then(|()| cx.objects.check_queue_quota(client))?;
        Ok(self.create(cx, name, role, rules, cx.objects.payer(client)))
    }

    pub(super) fn create(
        &mut self,
        cx: &mut Context,
        name: Option<&str>,
        role: Role,
        rules: Rules,
        payer: Option<Payer>,
    ) -> QueueId {
        let queue = Queue::new(name.map(Into::into), role, rules, self.seeds.next());
        let id = self.table.insert(Queue { payer, ..queue });
        cx.objects.add_queue(id, payer);
        self.link(cx.objects, id, true);
        if self.table[id].rules.durable {
            self.make_durable(cx, id);
        }
        id
    }

    /// Makes a queue known by its name, if it `is_named`, and to its topic, which it holds.
    pub(super) fn link(&mut self, objects: &mut Objects, id: QueueId, is_named: bool) {
        let queue = &self.table[id];
        match (&queue.role, queue.name.clone().filter(|_| is_named)) {
            (Role::Topic { .. }, Some(name)) => _ = self.topics.insert(name, id),
            (_, Some(name)) => {
                self.names.insert(name, id);
                objects.add_hold(Held::Queue(id));
            }
            (&Role::Subscription { topic, ref group }, _) => {
                if let Some(group) = group {
                    self.groups.insert((topic, group.clone()), id);
                    objects.add_hold(Held::Queue(id));
                }
                objects.add_hold(Held::Queue(topic));
                self.count_durable_group(topic, (group.is_some() && queue.rules.durable).into());
                if let Role::Topic { subscriptions, .. } = &mut self.table[topic].role {
                    subscriptions.insert(id);
                }
            }
            _ => {}
        }
    }

    /// Deletes a queue as a client has asked, and says so in the log.
    pub fn delete_for(&mut self, cx: &mut Context, client: ClientId, id: QueueId) {
        self.purge_for(cx, client, id, "deleted");
        self.delete(cx, id);
    }

    /// Those who still hold the queue find it shut down. Its name is free for a new one.
    pub fn delete(&mut self, cx: &mut Context, id: QueueId) {
        self.shut_down(cx, id, true);
        self.subscriptions_of(id).into_iter().for_each(|it| self.delete(cx, it));
        let name = self.table[id].name.clone().filter(|_| self.has_its_name(id));
        match (&mut self.table[id].role, name) {
            (Role::Topic { .. }, Some(name)) => _ = self.topics.remove(&name),
            (_, Some(name)) => {
                self.names.remove(&name);
                self.store_deletion(cx, id);
                cx.objects.drop_hold(Held::Queue(id));
            }
            (Role::Subscription { topic, group: group @ Some(_) }, _) => {
                let topic = *topic;
                self.groups.remove(&(topic, group.take().unwrap_or_default()));
                self.count_durable_group(topic, -isize::from(self.table[id].rules.durable));
                self.store_deletion(cx, id);
                cx.objects.drop_hold(Held::Queue(id));
            }
            _ => {}
        }
    }

    /// Removes a queue, if it is still there and still nothing holds it.
    pub fn destroy_if_unheld(&mut self, cx: &mut Context, id: QueueId) {
        if cx.objects.holds_on(Held::Queue(id)).is_none_or(|holds| holds.all > 0) {
            return;
        }
        self.delete(cx, id);
        if matches!(self.table[id], Queue { name: None, role: Role::Queue, .. }) {
            self.store_deletion(cx, id);
        }
        let queue = &self.table[id];
        let error = error!(ShutDown, "{queue} is gone, because nobody held it any more");
        let gets = queue.gets.waiting.iter().map(|get| get.caller);
        let gets = gets.chain(queue.errands.iter().map(|errand| errand.caller));
        for caller in gets.chain(queue.joins.iter().map(|join| join.caller)) {
            cx.env.fail(caller, &error);
        }
        let clients: Vec<ClientId> = queue.puts.credit.keys().copied().collect();
        clients.into_iter().for_each(|client| self.drop_credit(cx, id, client));
        let Some(mut queue) = self.table.remove(id) else { return };
        cx.env.clock.plan(&mut queue.wake_at, None, Timer::Queue(id));
        cx.objects.remove_queue(id, queue.payer);
        if let Some(topic) = queue.topic() {
            if let Role::Topic { subscriptions, .. } = &mut self.table[topic].role {
                subscriptions.remove(&id);
            }
            self.mark_dirty(topic);
        }
        let held = queue.topic().into_iter().chain(queue.dead_letters);
        held.for_each(|other| cx.objects.drop_hold(Held::Queue(other)));
    }
}
