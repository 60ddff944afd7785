//! Requests that wait for references: to read their values, or only to learn which are ready.

use std::time::Duration;

use brokerd_protocol::limits::MAX_SLOTS;
use brokerd_protocol::{Delivery, Error, Event, Handle, Payload, error};
use serde::{Deserialize, Serialize};

use super::Scheduler;
use crate::Result;
use crate::clients::Awaits;
use crate::ids::{Caller, ClientId, RefId, TaskId, WaitId};
use crate::objects::{Context, Message, Objects, Reader, Watcher};
use crate::queues::Queues;
use crate::time::Clock;

/// It holds none of its references: one that is freed meanwhile is found stale.
#[derive(Serialize, Deserialize)]
pub(super) struct Wait {
    pub caller: Caller,
    pub refs: Vec<Handle>,
    pub goal: Goal,
    /// The running task in whose name it waits.
    pub task: Option<TaskId>,
    has_timeout: bool,
    /// Its time ran out while it waited for the disk.
    is_overdue: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Goal {
    /// It watches only the first reference that is not ready, which is at this position.
    Values { next: usize },
    /// It watches all that are not ready, until `count` are.
    Readiness { count: u32, missing: usize },
}

/// What a handle stands for, if that is still a promise.
pub(super) fn find_promised(objects: &mut Objects, handle: Handle) -> Result<Option<RefId>> {
    objects.find_root(handle).map(|root| objects.reference(root).owner().map(|_| root))
}

impl Wait {
    /// Whether it holds `client` up. One with a timeout counts only if `even_briefly`.
    pub fn blocks(&self, client: ClientId, even_briefly: bool) -> bool {
        self.caller.client == client && (even_briefly || !self.has_timeout)
    }

    /// The promises that it watches, and how many of them it needs.
    pub fn awaited(&self, objects: &mut Objects) -> (Vec<RefId>, usize) {
        let (handles, missing) = match self.goal {
            Goal::Values { next } => (self.refs.get(next..=next).unwrap_or_default(), 1),
            Goal::Readiness { missing, .. } => (&*self.refs, missing),
        };
        let promises: Vec<RefId> =
            handles.iter().filter_map(|&it| find_promised(objects, it).ok()?).collect();
        let missing = missing.min(promises.len());
        (promises, missing)
    }
}

impl Scheduler {
    /// Delivers values in order, once all are there or all up to a failure.
    pub fn fetch(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        refs: Vec<Handle>,
        timeout: Option<Duration>,
        task: Option<Handle>,
    ) -> Result<()> {
        self.add_wait(cx, caller, refs, Goal::Values { next: 0 }, timeout, task)
            .map(|id| self.wake_wait(cx, id))
    }

    /// Says which references are settled, once `count` are or the time is up.
    pub fn wait(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        refs: Vec<Handle>,
        count: u32,
        timeout: Option<Duration>,
        task: Option<Handle>,
    ) -> Result<()> {
        let len = refs.len();
        if count as usize > len {
            return Err(error!(
                Invalid,
                "{count} of {len} references can never be ready; ask for fewer"
            ));
        }
        let promised =
            refs.iter().filter_map(|&handle| find_promised(cx.objects, handle).transpose());
        let promised = promised.collect::<Result<Vec<_>>>()?;
        let missing = (count as usize).saturating_sub(len - promised.len());
        let id =
            self.add_wait(cx, caller, refs, Goal::Readiness { count, missing }, timeout, task)?;
        match missing {
            0 => self.reply_readiness(cx, id),
            _ => promised
                .into_iter()
                .for_each(|it| cx.objects.watch(it, Watcher::Wait(id), |it| self.is_there(it))),
        }
        self.suspect_task_in(cx.env.clock, id);
        Ok(())
    }

    fn add_wait(
        &mut self,
        cx: &mut Context,
        caller: Caller,
        refs: Vec<Handle>,
        goal: Goal,
        timeout: Option<Duration>,
        task: Option<Handle>,
    ) -> Result<WaitId> {
        let task =
            task.map(|task| self.find_running(cx.objects, caller.client, task)).transpose()?;
        let (bytes, has_timeout) = (refs.len() * size_of::<(Handle, Watcher)>(), timeout.is_some());
        let id =
            self.waits.insert(Wait { caller, refs, goal, task, has_timeout, is_overdue: false });
        self.task_waits.extend(task.map(|task| (task, id)));
        let parked = cx.env.clients.park(cx.env.clock, caller, Awaits::Refs(id), timeout, bytes);
        parked.map(|()| id).inspect_err(|_| _ = self.remove_wait(id))
    }

    fn remove_wait(&mut self, id: WaitId) -> Wait {
        let wait = self.waits.remove(id).expect("a wait ends once");
        self.awaiting_disk.remove(&id);
        wait.task.inspect(|&task| _ = self.task_waits.remove(&(task, id)));
        wait
    }

    pub fn fail_wait(&mut self, cx: &mut Context, id: WaitId, error: &Error) {
        cx.env.fail(self.remove_wait(id).caller, error);
    }

    pub(super) fn waits_of(&self, task: TaskId) -> impl Iterator<Item = WaitId> {
        self.task_waits.range((task, WaitId(0))..=(task, WaitId(u64::MAX))).map(|&(_, wait)| wait)
    }

    pub(super) fn fail_waits_of(&mut self, cx: &mut Context, task: TaskId, error: &Error) {
        self.waits_of(task)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.fail_wait(cx, id, error));
    }

    /// Whether so many tasks wait that they may fill a worker.
    pub(super) fn waits_may_fill_a_worker(&self) -> bool {
        self.task_waits.len() >= MAX_SLOTS
    }

    fn suspect_task_in(&mut self, clock: &mut Clock, id: WaitId) {
        let wait =
            self.waits.get(id).filter(|it| !it.has_timeout || self.waits_may_fill_a_worker());
        wait.and_then(|wait| wait.task).into_iter().for_each(|task| self.suspect(clock, task));
    }

    /// A promise that the wait watched has been settled.
    pub(super) fn wake_wait(&mut self, cx: &mut Context, id: WaitId) {
        match self.waits.get_mut(id).map(|wait| &mut wait.goal) {
            None => {}
            Some(Goal::Readiness { missing: 1, .. }) => self.reply_readiness(cx, id),
            Some(Goal::Readiness { missing, .. }) => *missing -= 1,
            Some(&mut Goal::Values { next }) => {
                self.seek_values(cx, id, next)
                    .unwrap_or_else(|error| self.fail_wait(cx, id, &error));
            }
        }
    }

    /// Something has come from the disk, or there may be room for it now.
    pub fn wake_readers(&mut self, cx: &mut Context) {
        std::mem::take(&mut self.awaiting_disk).into_iter().for_each(|id| self.wake_wait(cx, id));
    }

    pub fn time_out_wait(&mut self, cx: &mut Context, queues: &mut Queues, id: WaitId) {
        if self.awaiting_disk.contains(&id) {
            return self.waits[id].is_overdue = true;
        }
        let Goal::Values { next } = self.waits[id].goal else {
            return self.reply_readiness(cx, id);
        };
        let handle = self.waits[id].refs[next];
        let owner =
            cx.objects.find_root(handle).ok().and_then(|root| cx.objects.reference(root).owner());
        let cause =
            owner.map_or_else(|| "it has been freed".into(), |it| self.why_owed(cx, queues, it));
        self.fail_wait(cx, id, &error!(TimedOut, "object {handle} is not ready: {cause}"));
    }

    fn reply_readiness(&mut self, cx: &mut Context, id: WaitId) {
        let Wait { caller, refs, .. } = self.remove_wait(id);
        let ready =
            (0..).zip(refs).filter(|&(_, it)| matches!(find_promised(cx.objects, it), Ok(None)));
        let positions = ready.map(|(position, _)| position).collect();
        cx.env.unpark(caller);
        cx.env.reply(caller, &Event::Ready { positions });
    }

    fn seek_values(&mut self, cx: &mut Context, id: WaitId, mut next: usize) -> Result<()> {
        while let Some(&handle) = self.waits[id].refs.get(next) {
            let root = cx.objects.find_root(handle)?;
            if cx.objects.reference(root).owner().is_some() {
                self.waits[id].goal = Goal::Values { next };
                cx.objects.watch(root, Watcher::Wait(id), |it| self.is_there(it));
                self.suspect_task_in(cx.env.clock, id);
                return Ok(());
            }
            next += 1;
            if cx.objects.reference(root).has_failed() {
                break;
            }
        }
        let roots = self.waits[id].refs[..next].iter().map(|&handle| cx.objects.find_root(handle));
        let (mut roots, Wait { caller, is_overdue, .. }) =
            (roots.collect::<Result<Vec<_>>>()?, &self.waits[id]);
        if cx.objects.absent_bytes() > 0 && !roots.is_empty() {
            let by = Reader { client: caller.client, is_overdue: *is_overdue };
            roots.truncate(recall_values(cx, &roots, by)?);
            if roots.is_empty() {
                self.waits[id].goal = Goal::Values { next: 0 };
                self.awaiting_disk.insert(id);
                return Ok(());
            }
        }
        let caller = self.remove_wait(id).caller;
        let values = roots.iter().filter_map(|&root| cx.objects.reference(root).value());
        let len = cx.objects.fitting_in_reply(&cx.env, caller.client, values);
        roots[..len].iter().for_each(|&root| send_value(cx, caller, root));
        cx.env.unpark(caller);
        cx.env.reply_done(caller, len as u64);
        Ok(())
    }
}

/// How many of some values can be sent now. Those that come next are sent for.
fn recall_values(cx: &mut Context, roots: &[RefId], by: Reader) -> Result<usize> {
    let blocks: Vec<_> = roots
        .iter()
        .map(|&root| cx.objects.reference(root).value().and_then(Message::block))
        .collect();
    let is_resident = |root: &&RefId| {
        cx.objects.reference(**root).value().is_none_or(|it| cx.objects.is_resident(it))
    };
    let at_hand = roots.iter().take_while(is_resident).count();
    if at_hand == 0 {
        cx.objects.recall(&mut cx.env, blocks[0].as_slice(), by)?;
    }
    cx.objects.recall_ahead(&mut cx.env, blocks[at_hand..].iter().flatten().copied());
    Ok(at_hand)
}

fn send_value(cx: &mut Context, to: Caller, id: RefId) {
    let Some(value) = cx.objects.reference(id).value() else { return };
    // The reference keeps its value, so a copy is of use only once values take turns in memory, or
    // if as many bytes of views have outlasted their references, as this one then may.
    let can_spill = cx.objects.has_spilled() && cx.objects.can_spill(cx.env.now(), value.size());
    let may_outlast = cx.objects.usage().only_with_clients >= value.size();
    cx.objects.send(&mut cx.env, to, value, |it| {
        Event::Message(Delivery {
            shared: matches!(it.payload, Payload::Block(_)),
            tight: it.tight && (can_spill || may_outlast),
            ..it
        })
    });
    for held in cx.objects.gained_by(&cx.env, to.client, value).collect::<Vec<_>>() {
        cx.objects.give(&cx.env, to.client, held);
    }
}
