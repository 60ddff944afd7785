//! Makes another machine's calls to a local service.

use std::cell::Cell;
use std::collections::HashMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use brokerd_client::{ErrorKind, Service, ServiceInfo, Stream};
use bytes::Bytes;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::{Notify, watch};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::sequences::{LocalId, SequenceIds};
use super::{Amount, Ending, Order, Report, Supply, Terms, WINDOW};
use crate::peers::{Body, Inbox, Label, Outbox, Site};

/// How often the daemon is asked for free places, while the service has calls and while it has none.
const BUSY_INTERVAL: Duration = Duration::from_millis(5);
const IDLE_INTERVAL: Duration = Duration::from_millis(100);

struct Offer<'a> {
    site: &'a Site<'a>,
    service: Service,
    outbox: Outbox<Report>,
    /// How many of this session's calls the daemon has been sent, and how many of those have ended.
    begun: Cell<u64>,
    ended: Cell<u64>,
    has_begun: Notify,
}

type End = (Ending, Bytes);

pub async fn session(
    site: &Site<'_>,
    ids: &SequenceIds,
    outbox: Outbox<Report>,
    mut inbox: Inbox<Order>,
) -> Result<()> {
    let (service, (begun, ended, has_begun)) =
        (site.client.service(&site.share.name), Default::default());
    let offer = Offer { site, service, outbox, begun, ended, has_begun };
    let mut reports = pin!(offer.report_supply());
    // By call: how much has been passed on at the other end. Dropping an entry cancels the call.
    let mut read = HashMap::<u64, watch::Sender<Amount>>::new();
    let mut sequences = HashMap::<String, Rc<LocalId<'_>>>::new();
    let mut calls = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(call) = calls.next() => drop(read.remove(&call)),
            (order, body) = inbox.next() => match order {
                Order::Call(call, terms) => {
                    let (sender, receiver) = watch::channel(Amount::default());
                    read.insert(call, sender);
                    let id = terms.step.as_ref().and_then(|(sequence, start, end)| {
                        if *start && !sequences.contains_key(sequence) {
                            sequences.insert(sequence.clone(), Rc::new(ids.take(sequence)));
                        }
                        if *end { sequences.remove(sequence) } else { sequences.get(sequence).cloned() }
                    });
                    calls.push(offer.run(call, terms, id, body, receiver));
                }
                Order::Expire(sequence) => drop(sequences.remove(&sequence)),
                Order::Read(call, amount) => {
                    if let Some(read) = read.get(&call) {
                        read.send_modify(|read| {
                            read.items = read.items.saturating_add(amount.items);
                            read.bytes = read.bytes.saturating_add(amount.bytes);
                        });
                    }
                }
                Order::Cancel(call) => drop(read.remove(&call)),
            },
            failed = &mut reports => return failed,
        }
    }
}

impl Offer<'_> {
    async fn report_supply(&self) -> Result<()> {
        let (mut told, mut about) = (Supply::default(), String::new());
        loop {
            let begun = self.begun.get();
            let info = match self.service.info_async().await {
                Err(error) if error.kind() == ErrorKind::NotFound => ServiceInfo::default(),
                info => info?,
            };
            // Calls that had ended by the daemon's answer must not count twice, as ours and as free.
            yield_now().await;
            let supply = match self.site.stop.is_requested() {
                true => Supply::Leaving,
                false => supply(&info, begun.saturating_sub(self.ended.get())),
            };
            if info.handlers > 0 && info.about != about {
                about = info.about;
                self.outbox.send(&Report::About(about.clone()));
            }
            if std::mem::replace(&mut told, supply) != supply {
                self.outbox.send(&Report::Supply(supply));
            }
            if info.running + info.backlog == 0 {
                let _ = timeout(IDLE_INTERVAL, self.has_begun.notified()).await;
            }
            sleep(BUSY_INTERVAL).await;
        }
    }

    async fn run(
        &self,
        call: u64,
        terms: Terms,
        id: Option<Rc<LocalId<'_>>>,
        body: Body,
        read: watch::Receiver<Amount>,
    ) -> u64 {
        let (mut cancelled, is_begun) = (read.clone(), Cell::new(false));
        let work = async {
            let stream = self.begin(terms, id.as_deref(), body).await?;
            is_begun.set(true);
            self.begun.set(self.begun.get() + 1);
            self.has_begun.notify_one();
            self.relay(call, &stream, read).await
        };
        let (ending, detail) = tokio::select! {
            biased;
            _ = cancelled.wait_for(|_| false) => (Ending::Lost, Bytes::new()),
            ended = work => ended.err().unwrap_or((Ending::Done, Bytes::new())),
        };
        self.ended.set(self.ended.get() + u64::from(is_begun.get()));
        self.outbox.send_with(&Report::End(call, ending), detail);
        call
    }

    async fn begin(
        &self,
        terms: Terms,
        id: Option<&LocalId<'_>>,
        body: Body,
    ) -> Result<Stream, End> {
        let request = self.site.gate.admit(terms.label, body).await.map_err(|why| {
            failure(format!("the machine that has the service refuses the request: {why}"))
        })?;
        let service = self.service.clone().max_items(WINDOW.items).max_bytes(WINDOW.bytes);
        // Only a request that belongs to no sequence can go to another machine instead.
        let mut service =
            if terms.step.is_none() { service.handler_wait(Duration::ZERO) } else { service };
        if !terms.request_id.is_empty() {
            service = service.request_id(&terms.request_id);
        }
        if let Some(time_left) = terms.time_left {
            service = service.deadline(time_left);
        }
        if let Some((_, start, end)) = terms.step {
            let id = id.ok_or((Ending::Lost, Bytes::new()))?;
            service = service.sequence(&id.text, start, end);
        }
        service.stream_async(request).await.map_err(|error| ending(&error, &[]))
    }

    async fn relay(
        &self,
        call: u64,
        stream: &Stream,
        mut read: watch::Receiver<Amount>,
    ) -> Result<(), End> {
        let mut sent = Amount::default();
        loop {
            let next = stream.get_async().await;
            let Some(response) = next.map_err(|error| ending(&error, stream.failure_detail()))?
            else {
                return Ok(());
            };
            let (label, bytes) = Label::split(response)
                .map_err(|why| failure(format!("a response cannot leave its machine: {why}")))?;
            let has_room = |read: &Amount| {
                let items = sent.items.saturating_sub(read.items);
                !Amount { items, bytes: sent.bytes.saturating_sub(read.bytes) }.fills_window(1)
            };
            read.wait_for(has_room).await.map_err(|_| (Ending::Lost, Bytes::new()))?;
            sent.add_response(bytes.len());
            self.outbox.send_with(&Report::Response(call, label), bytes);
        }
    }
}

/// The session's own calls count as places, so the end of one frees its place without a report.
fn supply(info: &ServiceInfo, own: u64) -> Supply {
    // A handler is between two accepts for a moment after each call.
    let free = info.free.max(info.handlers.saturating_sub(info.draining + info.running));
    match (info.handlers, info.loading) {
        (0, 0) => Supply::NoHandler,
        (0, _) => Supply::Loading,
        (handlers, _) if handlers <= info.draining => Supply::Draining,
        _ => Supply::Places((own + free).saturating_sub(info.backlog) as usize),
    }
}

fn failure(message: String) -> End {
    (Ending::Failed(message), Bytes::new())
}

fn ending(error: &brokerd_client::Error, detail: &[u8]) -> End {
    use ErrorKind::{Disconnected, NoHandler, NotFound, TimedOut, WorkerLost};
    match error.kind() {
        NoHandler => (Ending::NotBegun, Bytes::new()),
        WorkerLost | NotFound | Disconnected | TimedOut => (Ending::Lost, Bytes::new()),
        _ => (Ending::Failed(error.message().into()), Bytes::copy_from_slice(detail)),
    }
}
