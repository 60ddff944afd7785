//! Actors: workers that keep state, each with a task queue of its own.
//!
//! An actor is known by a reference, and ends when that is freed. Its tasks are its *calls*, and
//! each holds that reference. The daemon starts no process. It gives orders to the actor's *keeper*,
//! the client that has created it or else its pool, which says when the process has ended.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use brokerd_protocol::tasks::{ActorSpec, CONSTRUCTOR, Job};
use brokerd_protocol::{Error, Handle, Headers, Post, error};
use serde::{Deserialize, Serialize};

use super::lifecycle::headers_of;
use super::resources::{Holder, Needs};
use super::waits::find_promised;
use super::{Scheduler, Stage, Task, WorkerId};
use crate::Result;
use crate::ids::{ClientId, Held, QueueId, RefId, TaskId, TaskQueueId};
use crate::names::{check_name, shorten};
use crate::objects::{Body, Context, Message, Objects, Watcher};
use crate::queues::Queues;

/// What an actor counts against the budget.
const ACTOR_COST: u64 = 1024;

/// A constructor goes before every call.
pub(super) const CONSTRUCTOR_RANK: i64 = i64::MIN;

#[derive(Serialize, Deserialize)]
pub(super) struct Actor {
    pub queue: TaskQueueId,
    pub class: String,
    /// Another actor may have it once this one is dead.
    pub name: Option<String>,
    pub keeper: ClientId,
    /// Where its keeper takes orders. Without that, the keeper is its worker.
    pub orders: Option<QueueId>,
    /// Its code and its arguments, for as long as it may have to be constructed.
    pub constructor: Option<[RefId; 2]>,
    /// The pool whose resources it takes, and how much.
    pub needs: Option<(TaskQueueId, Needs)>,
    /// It starts once those of them that still exist are ready.
    pub inputs: Vec<Handle>,
    /// Its place among those that wait for them.
    pub rank: i64,
    /// It holds its own reference until it is dead.
    pub is_detached: bool,
    /// It is only there to give one task a process of its own.
    pub is_for_task: bool,
    pub restarts: u32,
    pub max_restarts: u32,
    pub life: Life,
    /// From the order to start until the keeper's report.
    pub has_process: bool,
    /// By caller and rank: the calls that wait for their inputs, and those behind them.
    pub held_back: BTreeSet<(u64, i64, TaskId)>,
    /// The calls that had begun when its worker was lost.
    pub interrupted: Vec<TaskId>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Life {
    Unstarted,
    /// It waits for resources.
    Lacking,
    Starting,
    /// It holds the constructor's result.
    Constructing(RefId),
    Alive,
    /// Its worker has gone, and the keeper has yet to say how.
    Lost,
    /// It holds the failure that every call gets.
    Dead(RefId),
}

impl Life {
    pub fn held(self) -> Option<RefId> {
        if let Self::Constructing(id) | Self::Dead(id) = self { Some(id) } else { None }
    }
}

impl Actor {
    pub fn is_dead(&self) -> bool {
        matches!(self.life, Life::Dead(_))
    }

    pub fn cost(&self) -> u64 {
        let needs = self.needs.as_ref().map_or(0, |it| it.1.cost());
        ACTOR_COST + needs + size_of_val(&*self.inputs) as u64
    }

    /// Whether its worker may begin a task with this rank.
    #[inline]
    pub fn accepts(&self, rank: i64) -> bool {
        self.life == Life::Alive || rank == CONSTRUCTOR_RANK
    }

    /// All that it keeps alive.
    pub fn holds(&self, id: RefId) -> impl Iterator<Item = Held> + use<> {
        let own = (self.is_detached && !self.is_dead()).then_some(id);
        let refs = self.constructor.into_iter().flatten().chain(self.life.held()).chain(own);
        refs.map(Held::Ref).chain(self.orders.map(Held::Queue))
    }

    /// `did` is the predicate of a sentence, such as "was killed".
    fn death(&self, did: &str) -> Error {
        let Self { class, restarts, .. } = self;
        match &self.name {
            _ if self.is_for_task => {
                error!(
                    WorkerLost,
                    "the worker that ran {class:?} {did} in attempt {}",
                    restarts + 1
                )
            }
            Some(name) => error!(ActorDied, "the {class} actor {name:?} {did}"),
            None => error!(ActorDied, "the {class} actor {did}"),
        }
    }

    /// Has its process stopped or killed, if it has one.
    fn give_order(&self, cx: &mut Context, queues: &mut Queues, id: RefId, verb: &str) {
        if self.has_process {
            self.tell_keeper(cx, queues, id, verb, "");
        }
    }

    fn tell_keeper(
        &self,
        cx: &mut Context,
        queues: &mut Queues,
        id: RefId,
        verb: &str,
        rest: &str,
    ) {
        if let Some(queue) = self.orders.filter(|&it| queues.is_open(it)) {
            let mut order = Message::default();
            order.set_inline(format!("{verb} {} {rest}", Held::Ref(id).handle()).as_bytes());
            queues.enqueue(cx, queue, order, Duration::ZERO);
        }
    }
}

impl Scheduler {
    #[track_caller]
    pub(super) fn actor(&mut self, id: RefId) -> &mut Actor {
        self.actors.get_mut(&id).expect("the broker keeps no stale key")
    }

    /// Its reference may have been freed, if it still has a process.
    pub(super) fn find_actor(&self, handle: Handle) -> Result<RefId> {
        match Held::from_handle(handle) {
            Some(Held::Ref(id)) if self.actors.contains_key(&id) => Ok(id),
            _ => Err(error!(Stale, "{handle} is no actor, or its last handle has gone")),
        }
    }

    pub fn look_up_actor(&self, objects: &Objects, name: &str) -> Result<RefId> {
        check_name("actor name", name)?;
        self.actor_names.get(name).copied().filter(|&id| objects.is_live(id)).ok_or_else(|| {
            error!(NotFound, "there is no actor {name:?}; `brokerctl tasks` shows those there are")
        })
    }

    /// Returns the new actor, or the one that has its name if that will do.
    pub fn create_actor(
        &mut self,
        cx: &mut Context,
        queues: &Queues,
        client: ClientId,
        spec: &ActorSpec<'_>,
    ) -> Result<RefId> {
        check_name("class name", spec.class)?;
        spec.name.map_or(Ok(()), |name| check_name("actor name", name))?;
        match spec.name.and_then(|name| Some((name, self.look_up_actor(cx.objects, name).ok()?))) {
            Some((_, other)) if spec.get_if_exists => return Ok(other),
            Some((name, _)) => {
                let advice = "kill it, choose another name, or use get_if_exists";
                return Err(error!(Conflict, "there is an actor {name:?} already; {advice}"));
            }
            None => {}
        }
        let id = cx.objects.find_code(spec.reference)?;
        if self.actors.contains_key(&id) {
            return Err(error!(Conflict, "{} is an actor already", spec.reference));
        }
        let constructor = match spec.code.zip(spec.arguments) {
            Some((code, args)) => Some([cx.objects.find_code(code)?, cx.objects.find_ref(args)?]),
            None => None,
        };
        let orders = spec.orders.map(|queue| queues.find_managed(queue)).transpose()?;
        let needs = self.check_needs(spec.pool, &spec.needs)?;
        let of_pool = needs.as_ref().filter(|_| spec.for_task && orders.is_none());
        let (keeper, orders) =
            of_pool.and_then(|it| self.keeper_of(it.0)).unwrap_or((client, orders));
        if orders.is_none() && (needs.is_some() || spec.max_restarts > 0) {
            return Err(error!(
                Invalid,
                "an actor with resources or restarts needs a queue for orders"
            ));
        }
        cx.objects.check_fits(
            ACTOR_COST
                + size_of_val(&*spec.inputs) as u64
                + needs.as_ref().map_or(0, |it| it.1.cost()),
        )?;
        let actor = Actor {
            queue: self.queue_for_actor(cx.objects, id)?,
            class: spec.class.into(),
            name: spec.name.map(Into::into),
            keeper,
            orders,
            constructor,
            needs,
            inputs: spec.inputs.clone(),
            // Like a task that is nested, it goes first if a running task may wait for it.
            rank: if self.is_running_tasks(client) { -1 } else { 1 },
            is_detached: spec.detached,
            is_for_task: spec.for_task,
            restarts: 0,
            max_restarts: spec.max_restarts,
            life: if orders.is_some() { Life::Unstarted } else { Life::Starting },
            has_process: false,
            held_back: BTreeSet::new(),
            interrupted: Vec::new(),
        };
        self.add_actor(cx.objects, id, actor);
        Ok(id)
    }

    /// Who keeps the processes of a pool's tasks, and where that takes its orders.
    fn keeper_of(&self, pool: TaskQueueId) -> Option<(ClientId, Option<QueueId>)> {
        let workers = self.task_queues[pool].workers.iter().map(|id| (id, &self.workers[id]));
        let mut anchors = workers.filter(|(_, it)| it.slots == 0 && it.cancellations.is_some());
        anchors.next().map(|(id, it)| (id.client, it.cancellations))
    }

    /// Whether one of an actor's inputs is not ready. It is looked at again once that is.
    fn awaits_input(&self, objects: &mut Objects, id: RefId) -> bool {
        let mut inputs = self.actors[&id].inputs.iter();
        let promised = inputs.find_map(|&it| find_promised(objects, it).ok()?);
        let watcher = Watcher::Actor(id);
        if let Some(root) =
            promised.filter(|&it| !objects.reference(it).watchers().contains(&watcher))
        {
            objects.watch(root, watcher, |it| self.is_there(it));
        }
        promised.is_some()
    }

    pub(super) fn add_actor(&mut self, objects: &mut Objects, id: RefId, actor: Actor) {
        objects.charge(None, actor.cost());
        objects.notify_when_freed(id);
        actor.holds(id).for_each(|held| objects.add_hold(held));
        self.actor_names.extend(actor.name.clone().filter(|_| !actor.is_dead()).zip(Some(id)));
        actor.needs.iter().for_each(|&(pool, _)| self.supply(pool).actors += 1);
        self.actors.insert(id, actor);
    }

    /// Changes an actor, and its holds with it.
    fn change_actor(&mut self, objects: &mut Objects, id: RefId, change: impl FnOnce(&mut Actor)) {
        let actor = self.actor(id);
        let (before, queue) = (actor.holds(id), actor.queue);
        change(actor);
        let is_final = actor.life == Life::Alive && actor.restarts >= actor.max_restarts;
        actor.constructor = actor.constructor.filter(|_| !is_final && !actor.is_dead());
        actor.holds(id).for_each(|held| objects.add_hold(held));
        before.for_each(|held| objects.drop_hold(held));
        self.mark_dirty(queue);
    }

    /// It has been [freed](crate::objects::Notice::Freed), or one of its inputs is ready.
    pub fn recheck_actor(&mut self, id: RefId) {
        if let Some(actor) = self.actors.get(&id) {
            self.mark_dirty(actor.queue);
        }
    }

    /// Takes the next step of an actor's life, if that is due.
    pub(super) fn advance_actor(&mut self, cx: &mut Context, queues: &mut Queues, id: RefId) {
        let (actor, is_freed) = (&self.actors[&id], cx.objects.holds_on(Held::Ref(id)).is_none());
        // Its inputs, or its task's, may need the very resources that it would take.
        let is_early = actor.is_for_task && self.task_queues[actor.queue].queued.is_empty();
        match actor.life {
            Life::Dead(cause) => {
                self.fail_calls(cx.objects, id, cause);
                if is_freed && !self.actors[&id].has_process {
                    self.actors[&id].tell_keeper(cx, queues, id, "forget", "");
                    self.remove_actor(cx.objects, id);
                }
            }
            _ if is_freed => self.end_actor(cx, queues, id, "has no handle left", "stop"),
            Life::Unstarted if is_early || self.awaits_input(cx.objects, id) => {}
            Life::Unstarted if actor.needs.is_none() => self.start_actor(cx, queues, id, ""),
            Life::Unstarted => {
                let actor = self.actor(id);
                (actor.life, actor.rank) =
                    (Life::Lacking, actor.rank.signum() * cx.env.clock.next_serial() as i64);
                self.await_resources(Holder::Actor(id));
            }
            Life::Constructing(result) if cx.objects.reference(result).owner().is_none() => {
                let root = cx.objects.resolve(result);
                match cx.objects.reference(root).has_failed() {
                    true => self.bury(cx, queues, id, root, "stop"),
                    false => self.change_actor(cx.objects, id, |it| it.life = Life::Alive),
                }
            }
            _ => {}
        }
    }

    pub(super) fn start_actor(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        id: RefId,
        gpus: &str,
    ) {
        let actor = self.actor(id);
        (actor.life, actor.has_process) = (Life::Starting, true);
        actor.tell_keeper(cx, queues, id, "start", gpus);
    }

    /// The task queue of an actor that waits for its worker.
    pub fn queue_of_starting(&self, handle: Handle) -> Result<TaskQueueId> {
        match &self.actors[&self.find_actor(handle)?] {
            Actor { life: Life::Starting, queue, .. } => Ok(*queue),
            _ => Err(error!(Stale, "actor {handle} has a worker already, or has been ended")),
        }
    }

    /// Its worker has enlisted.
    pub(super) fn construct(&mut self, cx: &mut Context, id: RefId) {
        let Actor { queue, constructor, .. } = self.actors[&id];
        let Some([code, arguments]) = constructor.filter(|_| cx.objects.is_live(id)) else {
            return self.change_actor(cx.objects, id, |it| it.life = Life::Alive);
        };
        let result = cx.objects.add_promise();
        let [handle, code_handle, input] =
            [result, code, arguments].map(|it| Held::Ref(it).handle());
        let (results, inputs) = (vec![handle], vec![input]);
        let job = Job {
            function: CONSTRUCTOR,
            results,
            inputs,
            code: Some(code_handle),
            ..Job::default()
        };
        let headers = headers_of(&job);
        let post = Post { headers: Headers::from_encoded(&headers), ..Post::default() };
        let mut message = Message::new(&post, Body::default(), vec![Held::Ref(arguments)]);
        message.since = cx.env.now();
        cx.objects.add_holds_of(&message);
        cx.objects.charge_message(&message);
        self.count_task(cx.objects, queue, CONSTRUCTOR, 1);
        self.totals.submitted += 1;
        let task = Task {
            handle,
            message,
            inputs: 1,
            results: vec![result],
            code: Some(code),
            queue,
            rank: CONSTRUCTOR_RANK,
            max_attempts: 1,
            stage: Stage::Waiting { missing: 1 },
            caller: 0,
            needs: None,
        };
        self.add_task(cx.objects, cx.env.clock, task);
        self.change_actor(cx.objects, id, |it| it.life = Life::Constructing(result));
    }

    /// Its worker has gone, with these tasks begun.
    pub(super) fn lose_worker(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        id: RefId,
        begun: impl Iterator<Item = TaskId>,
    ) {
        for task in begun {
            match self.tasks[task].results.is_empty() {
                true => self.remove_task(cx.objects, task),
                false => {
                    self.queue_task(cx.env.clock, task);
                    self.actor(id).interrupted.push(task);
                }
            }
        }
        if self.actors[&id].is_dead() {
            return;
        }
        if self.actors[&id].orders.is_none() {
            return self.end_actor(cx, queues, id, "has lost its worker", "kill");
        }
        self.change_actor(cx.objects, id, |it| it.life = Life::Lost);
        self.actors[&id].give_order(cx, queues, id, "stop");
    }

    fn worker_of(&self, id: RefId) -> Option<WorkerId> {
        self.task_queues[self.actors[&id].queue].workers.first().copied()
    }

    /// The keeper says that the process has ended, and `how`.
    pub fn actor_exited(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        handle: Handle,
        how: &str,
    ) -> Result<()> {
        let id = self.find_actor(handle)?;
        if self.actors[&id].keeper != client || !self.actors[&id].has_process {
            return Err(error!(Invalid, "this client keeps no process for actor {handle}"));
        }
        self.end_process(id);
        self.worker_of(id).into_iter().for_each(|worker| self.remove_worker(cx, queues, worker));
        let actor = &self.actors[&id];
        if actor.is_dead() || actor.restarts >= actor.max_restarts {
            self.end_actor(cx, queues, id, shorten(how), "kill");
            return Ok(());
        }
        let error = actor.death(&format!("{} during this call, and is restarted", shorten(how)));
        let constructor = self.task_queues[actor.queue].queued.get(&CONSTRUCTOR_RANK).copied();
        constructor.into_iter().for_each(|task| self.fail_task(cx.objects, task, &error));
        for task in mem::take(&mut self.actor(id).interrupted) {
            match self.tasks.get_mut(task) {
                Some(it) if it.is_last_attempt() => self.fail_task(cx.objects, task, &error),
                Some(it) => {
                    it.message.failures += 1;
                    self.totals.retried += 1;
                }
                None => {}
            }
        }
        self.change_actor(cx.objects, id, |it| {
            (it.life, it.restarts) = (Life::Unstarted, it.restarts + 1)
        });
        Ok(())
    }

    fn end_process(&mut self, id: RefId) {
        self.actor(id).has_process = false;
        self.release_resources(Holder::Actor(id));
        self.mark_dirty(self.actors[&id].queue);
    }

    /// Ends an actor. With `restart` it ends only the process, as a crash would.
    pub fn kill_actor(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
        handle: Handle,
        restart: bool,
    ) -> Result<()> {
        let id = self.find_actor(handle)?;
        match self.worker_of(id) {
            worker if restart => {
                self.actors[&id].give_order(cx, queues, id, "kill");
                worker.into_iter().for_each(|worker| self.remove_worker(cx, queues, worker));
                if self.actors[&id].life == Life::Starting && self.actors[&id].has_process {
                    self.actor(id).life = Life::Lost;
                }
            }
            Some(worker) if worker.client == client => {
                self.end_actor(cx, queues, id, "has exited", "stop")
            }
            _ => {
                let did = format!("was killed by {}", cx.env.clients[client]);
                self.end_actor(cx, queues, id, &did, "kill");
            }
        }
        Ok(())
    }

    /// Ends the actors that a client keeps. Their processes go with it.
    pub(super) fn lose_keeper(&mut self, cx: &mut Context, queues: &mut Queues, client: ClientId) {
        let kept = self.actors.iter().filter(|(_, actor)| actor.keeper == client);
        for id in kept.map(|(&id, _)| id).collect::<Vec<_>>() {
            let did = match self.actors[&id].is_for_task {
                true => "has ended with its pool".into(),
                false => format!("has ended with its creator, {}", cx.env.clients[client]),
            };
            self.end_actor(cx, queues, id, &did, "kill");
            self.end_process(id);
        }
    }

    fn end_actor(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        id: RefId,
        did: &str,
        order: &str,
    ) {
        if !self.actors[&id].is_dead() {
            let cause = cx.objects.add_promise();
            cx.objects.break_promise(cause, &self.actors[&id].death(did));
            self.bury(cx, queues, id, cause, order);
        }
    }

    fn bury(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        id: RefId,
        cause: RefId,
        order: &str,
    ) {
        self.change_actor(cx.objects, id, |it| it.life = Life::Dead(cause));
        let actor = &self.actors[&id];
        if let Some(name) = actor.name.as_ref().filter(|&it| self.actor_names.get(it) == Some(&id))
        {
            self.actor_names.remove(name);
        }
        actor.give_order(cx, queues, id, order);
        if !actor.has_process {
            self.release_resources(Holder::Actor(id));
        }
        self.worker_of(id).into_iter().for_each(|worker| self.remove_worker(cx, queues, worker));
    }

    fn fail_calls(&mut self, objects: &mut Objects, id: RefId, cause: RefId) {
        let actor = self.actor(id);
        actor.interrupted.clear();
        let (held_back, queue) = (mem::take(&mut actor.held_back), actor.queue);
        let queued: Vec<TaskId> = self.task_queues[queue].queued.values().copied().collect();
        for task in queued.into_iter().chain(held_back.into_iter().map(|it| it.2)) {
            self.fail_like(objects, task, cause);
        }
    }

    fn remove_actor(&mut self, objects: &mut Objects, id: RefId) {
        let Some(actor) = self.actors.remove(&id) else { return };
        objects.refund(None, actor.cost());
        actor.holds(id).for_each(|held| objects.drop_hold(held));
        self.task_queues[actor.queue].actor = None;
        if let Some((pool, _)) = actor.needs {
            self.supply(pool).actors -= 1;
            self.mark_dirty(pool);
        }
    }
}
