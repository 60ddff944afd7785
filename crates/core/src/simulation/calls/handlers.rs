//! What handlers do.

use std::time::Duration;

use brokerd_protocol::{Event, Handle, Post, Request, Ticket};

use super::ledger::response_tag;
use super::{SERVICES, World, handle_of};
use crate::ClientId;
use crate::simulation::host::{Output, tag_of};

/// An accept that has not been taken or given up.
#[derive(Default)]
pub struct Accept {
    handler: u64,
    /// By the numbers of their calls.
    offers: Vec<(u64, Job)>,
    ticket: Option<Ticket>,
    is_answered: bool,
    /// It takes whatever comes, at once.
    is_prompt: bool,
}

#[derive(Default)]
pub struct Job {
    tag: u64,
    request: Option<Handle>,
    items: u64,
    bytes: u64,
    /// The size of a response that has been made, and waits for room.
    next: Option<u64>,
    sent: u64,
    is_cancelled: bool,
}

impl World {
    pub(super) fn serve(&mut self, client: ClientId) -> Option<()> {
        let (service, loading) = (self.dice.of(&SERVICES), self.dice.one_in(10));
        (self.party(client).handlers.len() < 2).then(|| self.register(client, service, loading))
    }

    pub(super) fn register(&mut self, client: ClientId, service: &str, loading: bool) {
        let sequence_idle = self.dice.rare_duration(2);
        let id = self.ask(client, &Request::Serve { service, sequence_idle, about: "", loading });
        self.turn();
        let answer = self.party(client).inbox.iter().find_map(|output| match output.event() {
            Event::Done { value } if output.to.id == id => Some(value),
            _ => None,
        });
        self.party(client).handlers.push(answer.expect("a handler is registered at once"));
    }

    pub(super) fn unserve(&mut self, client: ClientId) -> Option<()> {
        let handler = self.party(client).handlers.pop()?;
        self.tell(client, &Request::Unserve { handler, grace: None });
        Some(())
    }

    /// It goes on accepting, for the requests of its sequences.
    pub(super) fn drain(&mut self, client: ClientId) -> Option<()> {
        let (handler, grace) = (*self.party(client).handlers.last()?, Some(self.dice.duration()));
        self.tell(client, &Request::Unserve { handler, grace });
        Some(())
    }

    pub(super) fn accept(&mut self, client: ClientId) -> Option<()> {
        let handler = self.dice.pick(self.parties[&client].handlers.iter().copied())?;
        let (count, linger) = (self.dice.rarely(3, &[2, 3, 50]), self.dice.duration());
        let timeout = self.dice.timeout();
        (self.party(client).accepts.len() < 3).then(|| {
            let id = self.ask(client, &Request::Accept { handler, timeout, count, linger });
            self.party(client).accepts.insert(id, Accept { handler, ..Accept::default() });
        })
    }

    pub(super) fn hear_as_handler(&mut self, output: &Output) {
        let (party, id) = (self.party(output.to.client), output.to.id);
        let event = output.event();
        if let Event::Room { call, .. } | Event::Cancelled { call, .. } = event {
            // Without rings, these can come for a call that the handler has not looked at.
            let sent = party.accepts.values_mut().filter(|accept| accept.ticket.is_none());
            let mut sent = sent.flat_map(|accept| &mut accept.offers);
            let offered = sent.find_map(|(number, job)| (*number == call).then_some(job));
            match (party.jobs.get_mut(&call).or(offered), event) {
                (Some(job), Event::Room { items, bytes, .. }) => {
                    (job.items, job.bytes) = (job.items + items, job.bytes + bytes);
                }
                (Some(job), _) => job.is_cancelled = true,
                (None, _) => {}
            }
            return;
        }
        let Some(accept) = party.accepts.get_mut(&id) else { return };
        match event {
            Event::Called(it) => {
                let tag = it.request_id.parse().expect("a request id is a tag");
                let job = Job { tag, items: it.items, bytes: it.bytes, ..Job::default() };
                accept.offers.push((it.call, job));
            }
            Event::Message(it) => {
                let (_, job) = accept.offers.last_mut().expect("a request follows its call");
                assert_eq!(tag_of(it.headers, &output.payload), job.tag);
                job.request = handle_of(it.payload);
                accept.ticket = accept.ticket.or(it.ticket);
            }
            _ => accept.is_answered = true,
        }
    }

    fn pop_accept(&mut self, client: ClientId, must_be_answered: bool) -> Option<(u64, Accept)> {
        let accepts = self.parties[&client].accepts.iter();
        let id = *self.dice.pick(accepts.filter(|it| it.1.is_answered || !must_be_answered))?.0;
        self.party(client).accepts.remove_entry(&id)
    }

    pub(super) fn take(&mut self, client: ClientId) -> Option<()> {
        let (_, Accept { handler, offers, ticket, .. }) = self.pop_accept(client, true)?;
        if ticket.is_some_and(|first| !self.broker.host.take(client, first, offers.len())) {
            return Some(());
        }
        for (call, job) in offers {
            self.ledger.begin(job.tag, client, handler, ticket.is_some());
            self.release(client, job.request);
            self.party(client).jobs.insert(call, job);
        }
        Some(())
    }

    /// Drops an accept, whatever has come of it.
    pub(super) fn withdraw(&mut self, client: ClientId) -> Option<()> {
        let has_rings = self.party(client).peer.rings;
        let (request, accept) = self.pop_accept(client, !has_rings)?;
        self.tell(client, &Request::Cancel { request });
        for (call, job) in accept.offers.into_iter().filter(|_| !has_rings) {
            self.release(client, job.request);
            self.tell(client, &Request::GiveUp { call, begun: false });
        }
        Some(())
    }

    pub(super) fn work(&mut self, client: ClientId) -> Option<()> {
        let call = self.dice.pick(self.parties[&client].jobs.keys().copied())?;
        (0..self.dice.of(&[1, 1, 3, 30])).for_each(|_| self.step(client, call, 20));
        Some(())
    }

    /// Sends a response, asks for room or, once in `odds`, ends the call.
    fn step(&mut self, client: ClientId, call: u64, odds: u64) {
        let Some(mut job) = self.party(client).jobs.remove(&call) else { return };
        if job.is_cancelled || (job.next.is_none() && self.dice.one_in(odds)) {
            let end = match self.dice.below(6) {
                0 => Request::Fail { call, message: "it failed", detail: &[1; 300] },
                1 => Request::GiveUp { call, begun: true },
                _ => Request::End { call },
            };
            self.ledger.finish(job.tag, job.sent, matches!(end, Request::GiveUp { .. }));
            return self.tell(client, &end);
        }
        let bytes = job.next.unwrap_or_else(|| self.size());
        if job.items > 0 && job.bytes >= bytes {
            let contents = self.contents(client, response_tag(job.tag, job.sent), bytes);
            let (post, last) =
                (Post { payload: contents.payload(), ..Post::default() }, self.dice.one_in(odds));
            self.tell(client, &Request::Respond { call, post, last });
            job = Job {
                items: job.items - 1,
                bytes: job.bytes - bytes,
                next: None,
                sent: job.sent + 1,
                ..job
            };
            if last {
                return self.ledger.finish(job.tag, job.sent, false);
            }
        } else if job.next.replace(bytes).is_none() {
            self.tell(client, &Request::Reserve { call, bytes });
        }
        self.party(client).jobs.insert(call, job);
    }

    /// Is free with each of its handlers, and does what it can for each of its calls.
    pub(super) fn keep_working(&mut self, client: ClientId) {
        while self.take(client).is_some() {}
        for handler in self.party(client).handlers.clone() {
            if !self.party(client).accepts.values().any(|it| it.handler == handler && it.is_prompt)
            {
                let accept =
                    Request::Accept { handler, timeout: None, count: None, linger: Duration::ZERO };
                let id = self.ask(client, &accept);
                self.party(client)
                    .accepts
                    .insert(id, Accept { handler, is_prompt: true, ..Accept::default() });
            }
        }
        for call in self.party(client).jobs.keys().copied().collect::<Vec<_>>() {
            self.step(client, call, 8);
        }
    }
}
