//! Submits another machine's tasks to the local workers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brokerd_client::{Message, Ref};
use bytes::Bytes;
use futures_util::future::{AbortHandle, FutureExt, LocalBoxFuture, Shared, abortable};
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::attempt::Attempt;
use super::{Job, Order, Outcome, Report, Supply};
use crate::peers::{Body, Inbox, Label, Outbox, Site};
use crate::ticks;

/// How often the daemon is asked for its workers.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// No daemon allows a task more results, whatever a peer says.
const MAX_RETURNS: usize = 1 << 16;

/// A value that is stored when the first task needs it, or the reason why it cannot be.
type Stored<'a> = Shared<LocalBoxFuture<'a, Result<Ref, String>>>;

struct Offer<'a> {
    site: &'a Site<'a>,
    outbox: Outbox<Report>,
    told: RefCell<Supply>,
}

/// Whatever ends it cancels its tasks and frees its values.
pub async fn session(
    site: &Site<'_>,
    outbox: Outbox<Report>,
    mut inbox: Inbox<Order>,
) -> Result<()> {
    let offer = Offer { site, outbox, told: RefCell::default() };
    let mut values = HashMap::<u64, Stored>::new();
    let (mut tasks, mut aborts) = (FuturesUnordered::new(), HashMap::<u64, AbortHandle>::new());
    let mut looks = ticks::every(LOOK_INTERVAL);
    loop {
        tokio::select! {
            biased;
            _ = looks.tick() => offer.report_supply()?,
            Some(ended) = tasks.next() => {
                if let Ok((task, outcomes)) = ended {
                    aborts.remove(&task);
                    offer.report_end(task, outcomes)?;
                }
            }
            (order, body) = inbox.next() => match order {
                Order::Store(key, label) => drop(values.insert(key, offer.store(label, body))),
                Order::Forget(key) => drop(values.remove(&key)),
                Order::Submit(task, job) => {
                    let inputs = job.inputs.iter().map(|key| values.get(key).cloned());
                    let inputs = inputs.collect::<Option<_>>().context("it left out an input")?;
                    let run = offer.run(job, body, inputs).map(move |outcomes| (task, outcomes));
                    let (run, abort) = abortable(run);
                    aborts.insert(task, abort);
                    tasks.push(run);
                }
                Order::Cancel(task) => aborts.remove(&task).iter().for_each(AbortHandle::abort),
            },
        }
    }
}

impl<'a> Offer<'a> {
    fn report_supply(&self) -> Result<()> {
        let Site { client, share, stop, .. } = self.site;
        let mut offered = client.scheduler_info()?.functions;
        offered.retain(|it| it.pool.is_none() && it.workers > 0 && share.covers(&it.name));
        let supply = Supply {
            workers: offered.iter().map(|function| function.workers).max().unwrap_or(0),
            functions: offered.into_iter().map(|function| function.name).collect(),
            budget: client.budget(),
            is_leaving: stop.is_requested(),
        };
        if self.told.replace(supply.clone()) != supply {
            self.outbox.send(&Report::Supply(supply));
        }
        Ok(())
    }

    fn report_end(&self, task: u64, outcomes: Option<Vec<(Outcome, Bytes)>>) -> Result<()> {
        let Some(outcomes) = outcomes else {
            // First, or the next attempt might be sent to the worker that has just died.
            self.report_supply()?;
            self.outbox.send(&Report::Lost(task));
            return Ok(());
        };
        for (outcome, bytes) in outcomes {
            self.outbox.send_with(&Report::Result(task, outcome), bytes);
        }
        Ok(())
    }

    fn store(&self, label: Label, body: Body) -> Stored<'a> {
        let site = self.site;
        let put = async move {
            anyhow::Ok(site.client.put_async(site.gate.admit(label, body).await?, None).await?)
        };
        put.map(|stored| stored.map_err(|why| why.to_string())).boxed_local().shared()
    }

    /// `None` if the attempt is lost.
    async fn run(
        &self,
        job: Job,
        body: Body,
        inputs: Vec<Stored<'a>>,
    ) -> Option<Vec<(Outcome, Bytes)>> {
        let returns = job.call.returns;
        match self.attempt(job, body, inputs).await {
            Ok(results) => results.map(|results| results.into_iter().map(outcome).collect()),
            Err(_) if !self.site.client.is_connected() => None,
            Err(why) => {
                let why = format!("the machine that has the workers refuses the task: {why:#}");
                Some((0..returns.min(MAX_RETURNS)).map(|_| failure(why.clone())).collect())
            }
        }
    }

    async fn attempt(
        &self,
        job: Job,
        body: Body,
        stored: Vec<Stored<'a>>,
    ) -> Result<Option<Vec<Message>>> {
        let Site { client, share, gate, .. } = self.site;
        ensure!(share.covers(&job.call.function), "it does not offer {:?}", job.call.function);
        let arguments = gate.admit(job.label, body).await.context("its arguments")?;
        let mut inputs = Vec::new();
        for input in stored {
            inputs.push(input.await.map_err(|why| anyhow!("an input: {why}"))?);
        }
        Ok(Attempt::submit(client, &job.call, arguments, &inputs).await?.outcomes().await?)
    }
}

fn outcome(result: Message) -> (Outcome, Bytes) {
    let reason = result.failure().map(|error| error.message().to_owned());
    match (Label::split_bare(result), reason) {
        (Ok((label, bytes)), failure) => (Outcome { failure, label }, bytes),
        (Err(_), Some(reason)) => failure(reason),
        (Err(why), None) => failure(format!("the result cannot leave its worker's machine: {why}")),
    }
}

fn failure(reason: String) -> (Outcome, Bytes) {
    (Outcome { failure: Some(reason), label: Label::default() }, Bytes::new())
}
