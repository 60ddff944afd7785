//! Stands in for another machine's workers.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brokerd_client::{Envelope, Message, Ref, Returned, Task};
use bytes::Bytes;
use futures_util::future::{Fuse, FusedFuture, FutureExt};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::mpsc;

use super::attempt::Call;
use super::copies::{Copies, Input};
use super::roster::Member;
pub use super::roster::Roster;
use super::{Job, Order, Outcome, Report, Supply, local};
use crate::peers::{Body, Inbox, Label, Outbox, Site, Value};
use crate::ticks;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

struct Proxy<'a> {
    site: &'a Site<'a>,
    roster: &'a Roster,
    outbox: Outbox<Order>,
    /// The size of the other machine's arena.
    budget: Cell<u64>,
    copies: RefCell<Copies>,
    /// Where the results of each task go. Dropping an entry fails that attempt.
    sent: RefCell<HashMap<u64, mpsc::UnboundedSender<(Outcome, Body)>>>,
}

/// Whatever ends it drops its tasks, which the daemon then retries.
pub async fn session(
    site: &Site<'_>,
    roster: &Roster,
    outbox: Outbox<Order>,
    mut inbox: Inbox<Report>,
) -> Result<()> {
    let (budget, copies, sent) = Default::default();
    let proxy = Proxy { site, roster, outbox, budget, copies, sent };
    let (mut member, mut is_leaving) = (None::<Rc<Member>>, false);
    let (mut tasks, mut next) = (FuturesUnordered::new(), Box::pin(Fuse::terminated()));
    let mut sweeps = ticks::every(SWEEP_INTERVAL);
    while !(is_leaving && tasks.is_empty()) {
        if let Some(member) = member.as_ref().filter(|_| next.is_terminated()) {
            next.set(next_task(Rc::clone(member)).fuse());
        }
        let supply = tokio::select! {
            biased;
            Some(ended) = tasks.next() => {
                ended?;
                None
            }
            (report, body) = inbox.next() => proxy.take(report, body),
            begun = &mut next, if !next.is_terminated() => {
                let (task, member) = begun?;
                tasks.push(proxy.run(task, member));
                None
            }
            _ = sweeps.tick() => {
                proxy.copies.borrow_mut().sweep(&site.client, &proxy.outbox);
                None
            }
            () = site.stop.requested(), if !is_leaving => {
                Some(Supply { is_leaving: true, ..Supply::default() })
            }
        };
        let Some(mut supply) = supply.filter(|_| !is_leaving) else { continue };
        is_leaving = supply.is_leaving;
        supply.functions.retain(|name| !is_leaving && site.share.covers(name));
        if member.as_ref().is_none_or(|member| member.functions != supply.functions) {
            // The old one goes last, so that no function is without a worker in between.
            let enlist = || roster.enlist(&site.client, supply.functions.clone());
            let new = (!supply.functions.is_empty()).then(enlist).transpose()?;
            std::mem::replace(&mut member, new).inspect(|old| roster.set_slots(old, 0));
            next.set(Fuse::terminated());
        }
        member.iter().for_each(|member| roster.set_slots(member, supply.workers));
    }
    Ok(())
}

async fn next_task(member: Rc<Member>) -> Result<(Task, Rc<Member>)> {
    Ok((member.worker.next_task_async(None).await?, member))
}

/// A task's results, or `None` if the attempt has failed.
type Ended = Option<Vec<Returned<Value>>>;

impl Proxy<'_> {
    /// Gives back a report that is about no task.
    fn take(&self, report: Report, body: Body) -> Option<Supply> {
        match report {
            Report::Supply(supply) => {
                self.budget.set(supply.budget);
                return Some(supply);
            }
            Report::Result(task, outcome) => {
                if let Some(results) = self.sent.borrow().get(&task) {
                    let _ = results.send((outcome, body));
                }
            }
            Report::Lost(task) => drop(self.sent.borrow_mut().remove(&task)),
        }
        None
    }

    async fn run(&self, task: Task, member: Rc<Member>) -> Result<()> {
        let (id, call, context) = (task.handle().0, Call::of(&task), task.context());
        let (arguments, inputs, mut duty) = task.into_parts();
        let ended = tokio::select! {
            biased;
            ended = self.attempt(&member, id, &call, arguments, inputs) => ended,
            _ = context.cancelled() => {
                self.outbox.send(&Order::Cancel(id));
                Ok(None)
            }
        };
        self.sent.borrow_mut().remove(&id);
        let why = match ended {
            Ok(None) => return Ok(()),
            Ok(Some(results)) => match duty.finish_async(&results).await {
                Ok(()) => return Ok(()),
                Err(error) => format!("the task's result cannot be stored: {error}"),
            },
            Err(why) => format!("{why:#}"),
        };
        let failures: Vec<_> = (0..call.returns).map(|_| failure(why.clone())).collect();
        Ok(duty.finish_async(&failures).await?)
    }

    async fn attempt(
        &self,
        member: &Member,
        id: u64,
        call: &Call,
        arguments: Message,
        inputs: Vec<Ref>,
    ) -> Result<Ended> {
        let client = &self.site.client;
        let values = if inputs.is_empty() {
            Vec::new()
        } else {
            client.get_many_async(&inputs, None).await?
        };
        if let Err(why) = self.check(&arguments, &values) {
            drop(values);
            let kept = local::run(client, self.roster, member, call, arguments, &inputs).await;
            let results = kept.with_context(|| {
                format!("the task of {:?} cannot go to another machine: {why}", call.function)
            })?;
            return Ok(results.map(|results| results.into_iter().map(Returned::Alias).collect()));
        }
        let mut arrivals = self.send(id, call, arguments, inputs, values)?;
        let mut results = Vec::new();
        while results.len() < call.returns {
            let Some((outcome, body)) = arrivals.recv().await else { return Ok(None) };
            results.push(
                match (self.site.gate.admit(outcome.label, body).await, outcome.failure) {
                    (Ok(value), None) => Returned::Value(value),
                    (Ok(details), Some(reason)) => Returned::Failure(reason, details),
                    (Err(_), Some(reason)) => failure(reason),
                    (Err(why), None) => failure(format!("the task's result is refused: {why}")),
                },
            );
        }
        Ok(Some(results))
    }

    /// Says why a task cannot cross.
    fn check(&self, arguments: &Message, inputs: &[Message]) -> Result<()> {
        for payload in inputs.iter().chain([arguments]) {
            Label::check(payload)?;
            let len = payload.len() as u64;
            ensure!(len <= self.budget.get(), "{len} bytes do not fit in that machine's arena");
        }
        Ok(())
    }

    fn send(
        &self,
        id: u64,
        call: &Call,
        arguments: Message,
        inputs: Vec<Ref>,
        values: Vec<Message>,
    ) -> Result<mpsc::UnboundedReceiver<(Outcome, Body)>> {
        let inputs: Vec<u64> = inputs.iter().map(|input| input.handle().0).collect();
        let split = |(&key, value)| Label::split_bare(value).map(|it| (key, it.0, it.1));
        let values = inputs.iter().zip(values).map(split).collect::<Result<Vec<Input>>>()?;
        let (label, bytes) = Label::split_bare(arguments)?;
        let order = Order::Submit(id, Job { call: call.clone(), label, inputs });
        let submit = || self.outbox.send_with(&order, bytes);
        self.copies.borrow_mut().lend(&self.outbox, values, self.budget.get() / 2, submit);
        let (results, arrivals) = mpsc::unbounded_channel();
        self.sent.borrow_mut().insert(id, results);
        Ok(arrivals)
    }
}

fn failure(reason: String) -> Returned<Value> {
    Returned::Failure(reason, Envelope::new().wrap(Bytes::new()))
}
