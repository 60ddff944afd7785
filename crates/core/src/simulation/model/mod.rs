//! The reference model: what must become of each message, and of each request that waits.
//!
//! A *step* is one call into the broker. The model applies its [cause](causes), checks each
//! [answer](answers), and then [compares](census) its queues with the broker's.
//!
//! The broker is free in a few things that no frame shows: how far a batch has got, when within a
//! step a claim lapses or a mark is passed, and what a full queue has to drop. The model follows it
//! there, as late as it can, and checks that the move was allowed.

mod answers;
mod causes;
mod census;
mod direct_rings;
mod progress;
mod queue;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use brokerd_protocol::{Event, Get, Request};

use self::census::Census;
pub use self::queue::Letter;
use self::queue::{Arrival, Entry, Lapse, Queue, Stage};
use super::host::{FakeHost, Output};
use crate::ids::Caller;
use crate::ids::QueueId;
use crate::objects::Load;
use crate::simulation::rig::Rig;
use crate::{ClientId, Time};
use brokerd_log::Phase;

/// The queue on which workers hear of cancelled tasks.
pub const CANCELLATIONS: &str = "cancellations";

pub enum Cause<'a> {
    Request(Caller, &'a Request<'a>, VecDeque<Letter>),
    HangUp(ClientId),
    Other,
}

/// A request that has not been answered.
struct Pending {
    queue: Option<QueueId>,
    deadline: Option<Time>,
    wish: Wish,
}

enum Wish {
    /// The letters that are not in yet, and for a batch how many are.
    Put {
        letters: VecDeque<Letter>,
        accepted: Option<u64>,
    },
    /// How many messages it is owed, if the model can tell, and how many it has been sent.
    Get {
        get: Get,
        owed: Option<usize>,
        sent: usize,
    },
    Join {
        tasks: bool,
    },
    Barrier {
        producer: u64,
    },
    Loan {
        sizes: Vec<u64>,
    },
}

#[derive(Default)]
pub struct Model {
    pub ever_seen: Vec<QueueId>,
    now: Time,
    queues: BTreeMap<QueueId, Queue>,
    /// The groups that have not been deleted, by topic and name.
    groups: BTreeMap<(QueueId, String), QueueId>,
    /// The queues that the scheduler fills, which are left to its audit.
    pub unmodelled: BTreeSet<QueueId>,
    pending: BTreeMap<Caller, Pending>,
    /// Every get there has been, since its id goes on to name its lane.
    gets: BTreeMap<Caller, (QueueId, Get)>,
    /// By client and number.
    producers: BTreeMap<Caller, QueueId>,
    last_number: u64,
    /// What the broker has at the end of this step.
    census: Census,
    is_flushed: bool,
    /// Claims lapse in this step, so the model may be behind the broker until its end.
    is_behind: bool,
    /// A batch then ends at the first message that is on the disk.
    may_have_spilled: bool,
}

impl Model {
    /// How many messages are unfinished.
    pub fn len(&self) -> usize {
        self.queues.values().map(|queue| queue.entries.len()).sum()
    }

    pub fn has_messages_for_consumers(&self, id: QueueId) -> bool {
        self.queues[&id].phase != Phase::Closed && self.queues[&id].ready().next().is_some()
    }

    pub fn follow(&mut self, broker: &Rig, cause: Cause<'_>, outputs: &[Output], is_flushed: bool) {
        (self.now, self.is_flushed) = (broker.state.clock.now(), is_flushed);
        self.may_have_spilled = broker.state.objects.spill_size() > 0;
        self.begin_step(broker);
        match cause {
            Cause::Request(caller, request, letters) => {
                let mut events = outputs.iter().filter(|to| to.to == caller).map(Output::event);
                let answer = events.find(|event| !matches!(event, Event::Message(_)));
                self.apply(broker, caller, request, letters, answer.filter(|_| caller.id != 0));
            }
            Cause::HangUp(client) => self.hang_up(client),
            Cause::Other => {}
        }
        let mut entries = self.queues.values().flat_map(|queue| &queue.entries);
        self.is_behind = entries.any(|entry| entry.has_lapsed(self.now));
        self.note_deliveries(outputs);
        outputs.iter().for_each(|output| self.observe(output));
        self.end_step(broker);
    }

    /// A consumer has won the ticket of an offer.
    pub fn take(&mut self, lane: Caller, tag: u64) {
        let Some(&(id, _)) = self.gets.get(&lane) else { return };
        let entry =
            self.queues.get(&id).and_then(|queue| Some(&queue.entries[queue.position(tag)?]));
        match entry.map(|entry| entry.stage) {
            Some(Stage::Offered { lane: to, claim, .. }) if to == lane => {
                self.hand_over(lane, tag, claim);
            }
            stage => panic!("{lane:?} has taken message {tag}, which is {stage:?}"),
        }
    }

    /// Counts as taken all offers that a client's words have passed.
    pub fn take_forfeits(&mut self, client: ClientId, host: &FakeHost) {
        let entries = self.queues.values().flat_map(|queue| &queue.entries);
        let forfeits = entries.filter_map(|entry| match entry.stage {
            Stage::Offered { lane, ticket, .. }
                if lane.client == client && host.count(client, ticket) > ticket.count() =>
            {
                Some((lane, entry.letter.tag))
            }
            _ => None,
        });
        forfeits.collect::<Vec<_>>().into_iter().for_each(|(lane, tag)| self.take(lane, tag));
    }

    fn queue(&mut self, id: QueueId) -> &mut Queue {
        self.queues.get_mut(&id).expect("the model knows the queue")
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn hand_over(&mut self, to: Caller, tag: u64, claim: u64) {
        let (id, get) = self.gets[&to];
        assert_eq!(claim != 0, get.claim, "{to:?}");
        self.is_behind |= get.deadline == Some(Duration::ZERO);
        let queue = self.queue(id);
        let position = queue.position(tag).expect("the message is queued");
        if get.claim {
            let lapse = get.deadline.map_or(Lapse::Never, Lapse::After);
            queue.entries[position].stage =
                Stage::Claimed { by: Caller { id: claim, ..to }, lapse };
        } else {
            queue.entries.remove(position);
            queue.tasks += 1;
        }
    }

    /// The queues in which a put on `id` lands.
    fn outlets(&self, id: QueueId) -> Vec<QueueId> {
        let is_outlet = |(other, queue): &(&QueueId, &Queue)| match queue.topic {
            Some(topic) => topic == id && queue.phase == Phase::Open,
            None => **other == id && !queue.is_topic,
        };
        self.queues.iter().filter(is_outlet).map(|(&id, _)| id).collect()
    }

    fn accept(&mut self, id: QueueId, letter: &Letter, is_on_credit: bool) {
        let (arrival, now) = (Arrival::Put(self.next_number()), self.now);
        let size = letter.payload.len() as u64;
        for outlet in self.outlets(id) {
            let (is_flushed, is_abandoned) = (self.is_flushed, self.census.has_abandoned(outlet));
            let queue = self.queue(outlet);
            if outlet != id && !queue.can_hold(Load { items: 1, bytes: size }) {
                continue;
            }
            if is_flushed {
                queue.pass_time(now);
            }
            assert!(is_on_credit || queue.phase == Phase::Open, "{id:?} takes a put after its end");
            queue.add(letter.clone(), arrival, false, now);
            if queue.phase == Phase::Closed {
                queue.purge();
                continue;
            }
            assert!(!queue.has_reported_its_end, "{outlet:?} has a put after it reported its end");
            // Credit was given before its holder could know of a new subscriber or a large batch.
            let load = queue.load(|entry| !entry.is_forced);
            let is_excused = size == 0 || (is_on_credit && queue.stretch > 0);
            let is_within =
                queue.can_hold(if is_excused { Load { bytes: 0, ..load } } else { load })
                    || load.items <= queue.stretch
                    || (is_on_credit && outlet != id);
            assert!(is_within || queue.is_lossy() || is_abandoned, "{outlet:?} holds {load:?}");
        }
    }

    /// Lets the letters of the first put that waits on `id` in, until `left` of them remain.
    fn admit(&mut self, id: QueueId, caller: Caller, left: usize) {
        while let Some(Pending { wish: Wish::Put { letters, accepted }, .. }) =
            self.pending.get_mut(&caller)
            && letters.len() > left
            && let Some(letter) = letters.pop_front()
        {
            *accepted = accepted.map(|accepted| accepted + 1);
            assert_eq!(self.queues[&id].putters.front(), Some(&caller), "a put jumps the line");
            self.accept(id, &letter, false);
        }
    }

    /// Removes the message of a claim. The queue may be gone.
    fn end_claim(&mut self, claim: Caller) -> Option<(QueueId, Entry)> {
        self.queues.iter_mut().find_map(|(&id, queue)| {
            let is_it =
                |entry: &Entry| matches!(entry.stage, Stage::Claimed { by, .. } if by == claim);
            let position = queue.entries.iter().position(is_it)?;
            Some((id, queue.entries.remove(position)))
        })
    }

    fn bring_back(&mut self, id: QueueId, entry: Entry, stage: Stage) {
        let queue = self.queue(id);
        if queue.phase != Phase::Closed {
            queue.crowd.items += 1;
            queue.crowd.bytes += entry.letter.payload.len() as u64;
            queue.entries.push(Entry { stage, is_forced: true, is_just_back: true, ..entry });
        }
    }

    fn fail_attempt(&mut self, id: QueueId, mut entry: Entry, delay: Duration, was_fatal: bool) {
        let queue = &self.queues[&id];
        entry.failures += 1;
        if queue.rules.max_attempts == Some(entry.failures) && queue.phase != Phase::Closed {
            return self.bury(id, entry);
        }
        entry.is_suspect = was_fatal && queue.rules.max_attempts == Some(entry.failures + 1);
        let delayed = Stage::Delayed(self.now + delay, self.next_number());
        self.bring_back(id, entry, if delay.is_zero() { Stage::Ready } else { delayed });
    }

    fn bury(&mut self, id: QueueId, entry: Entry) {
        let dead_letters = self.queues[&id].dead_letters.and_then(|id| self.queues.get_mut(&id));
        match dead_letters {
            Some(queue) => {
                queue.add(Letter { ttl: None, ..entry.letter }, Arrival::Buried, true, self.now);
            }
            None => assert!(self.census.has_abandoned(id), "{id:?} has no dead letters"),
        }
    }

    /// Fails the claims whose time is up, of those that `chosen` picks.
    fn lapse_claims(&mut self, chosen: impl Fn(QueueId, &Queue, &Entry) -> bool) {
        let mut lapsed = Vec::new();
        for (&id, queue) in self.queues.iter().filter(|_| self.is_flushed && self.is_behind) {
            for entry in &queue.entries {
                if let Stage::Claimed { by, .. } = entry.stage
                    && entry.has_lapsed(self.now)
                    && !self.census.unsettled.contains(&by)
                    && chosen(id, queue, entry)
                {
                    lapsed.push(by);
                }
            }
        }
        for claim in lapsed {
            let (id, entry) = self.end_claim(claim).expect("the claim exists");
            self.fail_attempt(id, entry, Duration::ZERO, false);
        }
    }
}
