//! Stands in for another machine's handlers.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::future::pending;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brokerd_client::{ErrorKind, Handler, Loading, Message, Responder, ServeOptions, Service};
use futures_util::future::{Fuse, FusedFuture, FutureExt, select_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::{Amount, Ending, Order, Report, Supply, Terms};
use crate::peers::{Body, Inbox, Label, Outbox, Site, Value};
use crate::ticks;

/// How often a proxy with no place looks whether requests are waiting here.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// The places of all machines together.
pub type AllPlaces = watch::Sender<usize>;

enum Arrival {
    Response(Label, Body),
    End(Ending, Body),
}

/// A call that has gone to the other machine.
struct Forwarded {
    arrivals: mpsc::UnboundedReceiver<Arrival>,
    /// Kept until the call has begun, if it could go elsewhere.
    request: Option<Value>,
}

struct Proxy<'a> {
    outbox: &'a Outbox<Order>,
    all_places: &'a AllPlaces,
    service: Service,
    options: ServeOptions,
    supply: Supply,
    /// The last takes requests while the machine has handlers. Others may still have calls.
    handlers: Vec<Rc<Handler>>,
    /// One that has just begun to drain, and is still to be asked for the steps of its sequences.
    drained: Option<Rc<Handler>>,
    loading: Option<Loading>,
    /// Whether the last look has found a request that no handler here is free for.
    has_backlog: bool,
    sequences: HashSet<String>,
    /// The calls that the other machine has not ended. Those that have ended here have no sender.
    calls: HashMap<u64, Option<mpsc::UnboundedSender<Arrival>>>,
}

/// Whatever ends it drops the responders, which gives their callers `WorkerLost`.
pub async fn session(
    site: &Site<'_>,
    all_places: &AllPlaces,
    outbox: Outbox<Order>,
    mut inbox: Inbox<Report>,
) -> Result<()> {
    let (service, outbox) = (site.client.service(&site.share.name), &outbox);
    let options = ServeOptions::new();
    let options = site.share.sequence_idle.into_iter().fold(options, ServeOptions::sequence_idle);
    let (supply, handlers, drained, loading, has_backlog, sequences, calls) = Default::default();
    let mut proxy = Proxy {
        outbox,
        all_places,
        service,
        options,
        supply,
        handlers,
        drained,
        loading,
        has_backlog,
        sequences,
        calls,
    };
    let (mut steps, mut looks) = (FuturesUnordered::new(), ticks::every(LOOK_INTERVAL));
    let (mut deliveries, mut others) = (FuturesUnordered::new(), all_places.subscribe());
    let mut accept = Box::pin(Fuse::terminated());
    loop {
        if deliveries.is_empty() {
            if proxy.supply == Supply::Leaving {
                return Ok(());
            }
            proxy.forget_retired();
        }
        steps.extend(proxy.drained.take().map(next_step));
        match proxy.free_handler() {
            Some(handler) if accept.is_terminated() => accept.set(next_request(handler).fuse()),
            Some(_) => {}
            None => accept.set(Fuse::terminated()),
        }
        tokio::select! {
            biased;
            Some(call) = deliveries.next() => proxy.cancel(call),
            (report, body) = inbox.next() => proxy.take(report, body)?,
            accepted = &mut accept, if !accept.is_terminated() => {
                let (request, responder) = accepted?;
                let forwarded = proxy.forward(request, &responder);
                deliveries.extend(forwarded.map(|it| deliver(site, outbox, responder, it)));
            }
            Some(step) = steps.next() => if let Some((handler, (request, responder))) = step {
                let forwarded = proxy.forward(request, &responder);
                deliveries.extend(forwarded.map(|it| deliver(site, outbox, responder, it)));
                steps.push(next_step(handler));
            },
            _ = looks.tick(), if proxy.places().is_some() && *all_places.borrow() == 0 => {
                proxy.has_backlog = proxy.service.info_async().await?.backlog > 0;
            }
            call = next_cancelled(&proxy.handlers) => proxy.cancel(call?),
            _ = others.changed() => {}
            () = site.stop.requested(), if proxy.supply != Supply::Leaving => {
                proxy.set_supply(Supply::Leaving)?;
            }
        }
    }
}

async fn next_request(handler: Rc<Handler>) -> Result<(Message, Responder)> {
    Ok(handler.accept_async(None).await?)
}

/// `None` once a handler that drains has ended.
async fn next_step(handler: Rc<Handler>) -> Option<(Rc<Handler>, (Message, Responder))> {
    let accepted = handler.accept_async(None).await.ok()?;
    Some((handler, accepted))
}

async fn next_cancelled(handlers: &[Rc<Handler>]) -> Result<u64> {
    Ok(match handlers {
        [] => pending().await,
        [handler] => handler.cancelled_async().await?,
        _ => select_all(handlers.iter().map(|it| Box::pin(it.cancelled_async()))).await.0?,
    })
}

impl Proxy<'_> {
    fn places(&self) -> Option<usize> {
        if let Supply::Places(places) = self.supply { Some(places) } else { None }
    }

    fn free_handler(&mut self) -> Option<Rc<Handler>> {
        self.forget_expired();
        let (places, handler) = (self.places()?, self.handlers.last()?);
        // Other callers could keep the machine busy for ever. A request that has nowhere else to go
        // therefore waits there, where callers take turns.
        let must_queue =
            (self.has_backlog && *self.all_places.borrow() == 0) || !self.sequences.is_empty();
        (self.calls.len() < places.max(must_queue.into())).then(|| Rc::clone(handler))
    }

    fn forget_expired(&mut self) {
        while !self.sequences.is_empty()
            && let Some(expired) = self.handlers.last().and_then(|it| it.take_expired())
        {
            self.sequences.remove(&expired);
            self.outbox.send(&Order::Expire(expired));
        }
    }

    fn forget_retired(&mut self) {
        let current = self.places().and_then(|_| self.handlers.pop());
        // One that drains is also held by its wait for the next step.
        self.handlers.retain(|handler| Rc::strong_count(handler) > 1);
        self.handlers.extend(current);
    }

    fn take(&mut self, report: Report, body: Body) -> Result<()> {
        match report {
            Report::Supply(_) if self.supply == Supply::Leaving => {}
            Report::Supply(supply) => self.set_supply(supply)?,
            Report::About(about) => {
                self.options = self.options.clone().about(&about);
                if self.places().is_some() {
                    // The service keeps the text, and the handler that stays keeps its sequences.
                    self.service.handler_with(&self.options)?;
                }
            }
            Report::Response(call, label) => {
                if let Some(Some(arrivals)) = self.calls.get(&call) {
                    let _ = arrivals.send(Arrival::Response(label, body));
                }
            }
            Report::End(call, ending) => {
                if let Some(Some(arrivals)) = self.calls.remove(&call) {
                    let _ = arrivals.send(Arrival::End(ending, body));
                }
            }
        }
        Ok(())
    }

    fn set_supply(&mut self, supply: Supply) -> Result<()> {
        // What is new is registered before the old goes, so that waiting requests see no gap.
        let loading = (supply == Supply::Loading).then(|| self.service.loading()).transpose()?;
        let before = self.places();
        match (before, supply) {
            (None, Supply::Places(_)) => {
                self.handlers.push(Rc::new(self.service.handler_with(&self.options)?));
            }
            (Some(_), Supply::Places(_)) | (None, Supply::Draining) => {}
            (Some(_), Supply::Draining) => {
                self.drained = self.handlers.last().cloned().inspect(|it| it.drain(Duration::MAX));
                self.sequences.clear();
            }
            _ => {
                self.handlers.iter().for_each(|handler| handler.retire());
                self.sequences.drain().for_each(|it| self.outbox.send(&Order::Expire(it)));
            }
        }
        (self.supply, self.loading) = (supply, loading);
        self.count_places(before, self.places());
        Ok(())
    }

    fn count_places(&self, before: Option<usize>, now: Option<usize>) {
        self.all_places.send_if_modified(|all| {
            let had_none = *all == 0;
            *all = all.wrapping_sub(before.unwrap_or(0)).wrapping_add(now.unwrap_or(0));
            had_none != (*all == 0)
        });
    }

    fn forward(&mut self, request: Message, responder: &Responder) -> Option<Forwarded> {
        self.has_backlog = false;
        let (label, bytes) = Label::split(request)
            .map_err(|why| responder.fail(&format!("the request cannot leave its machine: {why}")))
            .ok()?;
        // An earlier sequence with this id must not end the new one.
        self.forget_expired();
        let step = responder.step().map(|step| (step.sequence.clone(), step.start, step.end));
        match &step {
            Some((sequence, _, true)) => drop(self.sequences.remove(sequence)),
            Some((sequence, true, _)) => drop(self.sequences.insert(sequence.clone())),
            _ => {}
        }
        let (time_left, request) =
            (time_left(responder), step.is_none().then(|| label.join(bytes.clone())));
        let terms = Terms { label, request_id: responder.request_id().into(), time_left, step };
        self.outbox.send_with(&Order::Call(responder.number(), terms), bytes);
        let (sender, arrivals) = mpsc::unbounded_channel();
        self.calls.insert(responder.number(), Some(sender));
        Some(Forwarded { arrivals, request })
    }

    /// Does nothing if the other machine has ended the call.
    fn cancel(&mut self, call: u64) {
        if self.calls.get_mut(&call).and_then(Option::take).is_some() {
            self.outbox.send(&Order::Cancel(call));
        }
    }
}

impl Drop for Proxy<'_> {
    fn drop(&mut self) {
        self.count_places(self.places(), None);
    }
}

fn time_left(responder: &Responder) -> Option<Duration> {
    responder.deadline().map(|at| at.saturating_duration_since(Instant::now()))
}

/// Ends a call whose response cannot be passed on.
fn refuse(responder: &Responder, why: impl Display) {
    // The daemon's refusal of an end means that the call has one already.
    let _ = responder.fail(&format!("a response is refused: {why}"));
}

/// Makes a call anew on this machine, for whichever handler or machine is free now.
async fn call_again(site: &Site<'_>, responder: &Responder, request: Value) {
    let service = site.client.service(&site.share.name).request_id(responder.request_id());
    let service = time_left(responder).into_iter().fold(service, Service::deadline);
    let Ok(stream) = service.stream_async(request).await else { return };
    while !responder.is_cancelled() {
        if !stream.poll_async(Some(LOOK_INTERVAL)).await {
            continue;
        }
        match stream.get_async().await.map(|next| next.map(Label::split)) {
            Ok(Some(Ok((label, bytes)))) => {
                let sent = responder.send_async(&label.join(bytes)).await;
                if sent.is_ok() {
                    continue;
                }
            }
            Ok(Some(Err(why))) => refuse(responder, why),
            Ok(None) => _ = responder.end(),
            Err(error) if error.kind() == ErrorKind::HandlerFailed => {
                _ = responder.fail_with(error.message(), stream.failure_detail());
            }
            _ => {}
        }
        return;
    }
}

/// Passes a call's responses and its end to the daemon, as fast as the caller reads them.
async fn deliver(
    site: &Site<'_>,
    outbox: &Outbox<Order>,
    responder: Responder,
    Forwarded { mut arrivals, mut request }: Forwarded,
) -> u64 {
    let (call, mut read) = (responder.number(), Amount::default());
    while let Some(arrival) = arrivals.recv().await {
        match arrival {
            Arrival::Response(label, body) => {
                request = None;
                read.add_response(body.as_ref().map_or(0, |bytes| bytes.len()));
                let sent = match site.gate.admit(label, body).await {
                    Ok(response) => responder.send_async(&response).await,
                    Err(why) => {
                        refuse(&responder, why);
                        break;
                    }
                };
                match sent {
                    Ok(()) if read.fills_window(2) => {
                        outbox.send(&Order::Read(call, std::mem::take(&mut read)));
                    }
                    Ok(()) => {}
                    Err(error) if error.kind() == ErrorKind::Cancelled => break,
                    Err(error) => {
                        refuse(&responder, error);
                        break;
                    }
                }
            }
            Arrival::End(Ending::Done, _) => drop(responder.end()),
            Arrival::End(Ending::Failed(message), detail) => {
                // Python unpickles the detail. Without it, the caller still gets the text.
                let detail = detail.unwrap_or_default();
                let is_safe = detail.is_empty() || site.gate.admit_pickle().await.is_ok();
                let _ = responder.fail_with(&message, if is_safe { &detail } else { &[] });
            }
            Arrival::End(Ending::NotBegun, _) => {
                if let Some(request) = request.take() {
                    call_again(site, &responder, request).await;
                }
            }
            Arrival::End(Ending::Lost, _) => {
                // A call that has outlived its deadline gets that error, from its own daemon.
                let is_late = responder.deadline().is_some_and(|due| due <= Instant::now());
                while is_late && !responder.is_cancelled() {
                    sleep(Duration::from_millis(1)).await;
                }
            }
        }
    }
    call
}
