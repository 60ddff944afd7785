//! What each call was promised, checked against what the broker sends and what handlers get to do.

use std::collections::BTreeMap;

use brokerd_protocol::calls::{STREAM_ITEMS, Step};
use brokerd_protocol::{Event, Headers};

use crate::ClientId;
use crate::ids::Caller;
use crate::simulation::host::{FakeHost, Output, tag_of};

pub fn response_tag(call: u64, number: u64) -> u64 {
    call << 32 | number
}

/// A sequence, by its service and its id.
type SequenceKey = (&'static str, &'static str);

#[derive(Default)]
struct Entry {
    step: Option<(SequenceKey, Step<'static>)>,
    max_items: u64,
    /// Who has begun it, and the last client without rings that was sent it.
    begun_by: Option<ClientId>,
    sent_to: Option<ClientId>,
    /// How many responses its handler had sent when it ended the call.
    total: Option<u64>,
    is_given_up: bool,
    is_cancelled: bool,
    delivered: u64,
    read: u64,
    has_ended: bool,
}

#[derive(Default)]
pub struct Ledger {
    entries: Vec<Entry>,
    tags: BTreeMap<Caller, u64>,
    /// The handler and the tag of the last step of each sequence that was begun.
    last_steps: BTreeMap<SequenceKey, (u64, u64)>,
    dead: Vec<ClientId>,
}

impl Ledger {
    pub fn next_tag(&self) -> u64 {
        self.entries.len() as u64
    }

    pub fn open(
        &mut self,
        tag: u64,
        caller: Caller,
        service: &'static str,
        step: Option<Step<'static>>,
        max_items: Option<u64>,
    ) {
        let step = step.map(|step| ((service, step.sequence), step));
        let max_items = max_items.unwrap_or(STREAM_ITEMS);
        self.entries.push(Entry { step, max_items, ..Entry::default() });
        self.tags.insert(caller, tag);
    }

    fn entry_of(&mut self, caller: Caller) -> &mut Entry {
        &mut self.entries[self.tags[&caller] as usize]
    }

    pub fn note_read(&mut self, caller: Caller) {
        self.entry_of(caller).read += 1;
    }

    pub fn note_cancelled(&mut self, caller: Caller) {
        self.entry_of(caller).is_cancelled = true;
    }

    pub fn bury(&mut self, client: ClientId) {
        self.dead.push(client);
    }

    pub fn begin(&mut self, tag: u64, client: ClientId, handler: u64, by_ticket: bool) {
        let entry = &mut self.entries[tag as usize];
        assert_eq!(entry.begun_by.replace(client), None, "call {tag} is repeated");
        assert!(!(by_ticket && entry.has_ended), "call {tag} begins after its end");
        let Some((key, step)) = entry.step else { return };
        let Some((last_handler, last_tag)) = self.last_steps.insert(key, (handler, tag)) else {
            return assert!(step.start, "call {tag} begins a sequence in the middle");
        };
        let last = &self.entries[last_tag as usize];
        let is_over =
            last.total.is_some() || last.begun_by.is_some_and(|by| self.dead.contains(&by));
        assert!(last_tag < tag && is_over, "call {tag} overtakes call {last_tag}");
        let is_open = handler == last_handler && last.step.is_some_and(|(_, last)| !last.end);
        assert!(step.start || is_open, "call {tag} does not follow on from call {last_tag}");
    }

    pub fn finish(&mut self, tag: u64, total: u64, is_given_up: bool) {
        let entry = &mut self.entries[tag as usize];
        (entry.total, entry.is_given_up) = (Some(total), is_given_up);
    }

    pub fn follow(&mut self, output: &Output, host: &FakeHost) {
        let event = output.event();
        if let Event::Message(request) = &event
            && request.ticket.is_none()
        {
            let entry = &mut self.entries[tag_of(request.headers, &output.payload) as usize];
            assert!(!entry.has_ended, "a request is sent after its end");
            entry.sent_to = Some(output.to.client);
        }
        let Some(&tag) = self.tags.get(&output.to) else { return };
        let entry = &mut self.entries[tag as usize];
        assert!(!entry.has_ended, "{event:?} follows the end of call {tag}");
        entry.has_ended = !matches!(event, Event::Response(_));
        match event {
            Event::Response(response) => {
                let found = tag_of(Headers::default(), host.contents(response.payload));
                assert_eq!(found, response_tag(tag, entry.delivered), "call {tag} has a gap");
                entry.delivered += 1;
                assert!(entry.delivered - entry.read <= entry.max_items, "call {tag} overflows");
            }
            Event::Done { value } => {
                assert_eq!([Some(value), entry.total], [Some(entry.delivered); 2])
            }
            Event::Raised { .. } => assert_eq!(entry.total, Some(entry.delivered)),
            Event::Failed { code: "worker_lost", .. } => {
                let has_died =
                    entry.begun_by.or(entry.sent_to).is_some_and(|by| self.dead.contains(&by));
                assert!(
                    has_died || entry.is_given_up || entry.step.is_some(),
                    "call {tag} is lost"
                );
            }
            Event::Failed { code: "cancelled", .. } => assert!(entry.is_cancelled),
            Event::Failed { code: "timed_out", .. } => {}
            Event::Failed { code: "no_handler" | "not_found" | "limit" | "arena_full", .. } => {
                assert_eq!(entry.begun_by, None, "call {tag} is refused after it was begun");
            }
            other => panic!("call {tag} is answered with {other:?}"),
        }
    }
}
