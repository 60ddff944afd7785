//! What callers do.

use std::collections::VecDeque;

use brokerd_protocol::calls::{Step, Terms};
use brokerd_protocol::{Event, Handle, Post, Request};

use super::{SERVICES, World, handle_of};
use crate::ClientId;
use crate::ids::Caller;
use crate::simulation::host::Output;

/// A call that its caller has not finished with.
#[derive(Default)]
pub struct Made {
    /// For each: its block, and whether reading it is to be reported.
    unread: VecDeque<(Option<Handle>, bool)>,
    read: u64,
    has_ended: bool,
    pub is_step: bool,
}

impl World {
    pub(super) fn call(&mut self, client: ClientId) -> Option<()> {
        let (tag, size) = (self.ledger.next_tag(), self.size());
        let contents = self.contents(client, tag, size);
        let (dice, request_id) = (&mut self.dice, tag.to_string());
        let step = (dice.rarely(3, &["x", "y"])).map(|sequence| Step {
            sequence,
            start: dice.one_in(3),
            end: dice.one_in(5),
        });
        let terms = Terms {
            deadline: dice.rare_duration(5),
            request_id: &request_id,
            eager: dice.one_in(4),
            handler_wait: dice.rare_duration(3),
            max_items: dice.rarely(2, &[1, 2, 5, u64::MAX]),
            max_bytes: dice.rarely(3, &[1, 1000, u64::MAX]),
            step,
        };
        let (service, max_items) = (dice.of(&SERVICES), terms.max_items);
        let post = Post { payload: contents.payload(), ..Post::default() };
        let id = self.ask(client, &Request::Call { service, post, terms: terms.into() });
        self.ledger.open(tag, Caller { client, id }, service, step, max_items);
        self.party(client).made.insert(id, Made { is_step: step.is_some(), ..Made::default() });
        Some(())
    }

    pub(super) fn hear_as_caller(&mut self, output: &Output) {
        let made = self.party(output.to.client).made.entry(output.to.id).or_default();
        match output.event() {
            Event::Response(it) => made.unread.push_back((handle_of(it.payload), it.report)),
            _ => made.has_ended = true,
        }
    }

    fn any_call(&mut self, client: ClientId) -> Option<u64> {
        self.dice.pick(self.parties[&client].made.keys().copied())
    }

    pub(super) fn read_any(&mut self, client: ClientId) -> Option<()> {
        let id = self.any_call(client)?;
        self.read(client, id)
    }

    /// Reads what is next, or says that it waits.
    pub(super) fn read(&mut self, client: ClientId, id: u64) -> Option<()> {
        let made = self.party(client).made.get_mut(&id)?;
        match made.unread.pop_front() {
            Some((handle, report)) => {
                made.read += 1;
                let read = made.read;
                self.ledger.note_read(Caller { client, id });
                self.release(client, handle);
                if report {
                    self.tell(
                        client,
                        &Request::Pull { call: id, read, waiting: false, eager: false },
                    );
                }
            }
            None if made.has_ended => self.forget(client, id),
            None => {
                let read = made.read;
                self.tell(client, &Request::Pull { call: id, read, waiting: true, eager: false });
                return None;
            }
        }
        Some(())
    }

    pub(super) fn poll_any(&mut self, client: ClientId) -> Option<()> {
        self.any_call(client).map(|id| self.stop_waiting(client, id, true))
    }

    pub(super) fn stop_waiting(&mut self, client: ClientId, id: u64, eager: bool) {
        let read = self.party(client).made[&id].read;
        self.tell(client, &Request::Pull { call: id, read, waiting: false, eager });
    }

    pub(super) fn cancel(&mut self, client: ClientId) -> Option<()> {
        self.any_call(client).map(|id| self.forget(client, id))
    }

    pub(super) fn forget(&mut self, client: ClientId, id: u64) {
        if let Some(Made { read, .. }) = self.party(client).made.remove(&id) {
            self.ledger.note_cancelled(Caller { client, id });
            self.tell(client, &Request::Forget { call: id, read });
        }
    }
}
