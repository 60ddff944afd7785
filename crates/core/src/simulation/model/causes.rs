//! What a request or a hang-up does at once.

use std::collections::VecDeque;
use std::time::Duration;

use brokerd_protocol::{Event, Handle, Request};

use super::queue::{Arrival, Entry, Lapse, Letter, Mark, Stage, wanted_by};
use super::{Model, Pending, Wish};
use crate::ids::Caller;
use crate::ids::Held;
use crate::ids::QueueId;
use crate::simulation::rig::Rig;
use crate::{ClientId, Time};
use brokerd_log::Phase;

impl Model {
    /// `answer` is the one that came in the same step, if any.
    pub(super) fn apply(
        &mut self,
        broker: &Rig,
        caller: Caller,
        request: &Request<'_>,
        letters: VecDeque<Letter>,
        answer: Option<Event<'_>>,
    ) -> Option<()> {
        // `None` stands for a failure.
        let expect = |value: Option<u64>| match &answer {
            Some(Event::Done { value: given }) => assert_eq!(Some(*given), value, "{request:?}"),
            Some(failure) => assert_eq!(value, None, "{request:?} gave {failure:?}"),
            None => assert_eq!(caller.id, 0, "{request:?} has no answer"),
        };
        let succeeds_if = |condition: bool| {
            expect(condition.then_some(0));
            condition.then_some(())
        };
        match *request {
            Request::Put { queue, timeout, ticket, .. } => {
                let id = self.find(queue)?;
                let is_parked = broker.state.clients[caller.client].parked.contains_key(&caller.id);
                if ticket.is_some() && answer.is_none() && !is_parked {
                    let first = self.queues[&id].putters.front().map(|by| &self.pending[by].wish);
                    let is_mid_batch = matches!(first, Some(Wish::Put { accepted: Some(1..), .. }));
                    assert!(!is_mid_batch, "{caller:?} lands in the middle of a batch");
                    self.accept(id, &letters[0], true);
                } else {
                    self.queue(id).putters.push_back(caller);
                    self.park(caller, Some(id), timeout, Wish::Put { letters, accepted: None });
                }
            }
            Request::PutMany { queue, timeout, .. } => {
                let id = self.find(queue)?;
                self.queue(id).putters.push_back(caller);
                self.park(caller, Some(id), timeout, Wish::Put { letters, accepted: Some(0) });
            }
            Request::Loan { ref sizes, queue, timeout } => {
                let (id, sizes) = (queue.and_then(|queue| self.find(queue)), sizes.clone());
                self.park(caller, id, timeout, Wish::Loan { sizes });
            }
            Request::Get(get) => {
                let id = self.find_queue(get.queue)?;
                let queue = self.queue(id);
                queue.stretch = queue.stretch.max(wanted_by(&get, &queue.rules));
                self.gets.insert(caller, (id, get));
                self.park(caller, Some(id), get.timeout, Wish::Get { get, owed: None, sent: 0 });
            }
            Request::Join { queue, timeout, tasks } => {
                self.park(caller, Some(self.find_queue(queue)?), timeout, Wish::Join { tasks });
            }

            Request::Ack { claim, .. }
            | Request::Retry { claim, .. }
            | Request::Reject { claim, .. }
            | Request::ReleaseClaim { claim }
            | Request::Extend { claim, .. } => {
                let by = Caller { id: claim, ..caller };
                // A claim outlives its queue, but then nobody can tell what became of it.
                let (id, entry) = self.end_claim(by).or_else(|| {
                    (!self.census.orphans.contains(&by)).then(|| expect(None));
                    None
                })?;
                expect(Some(0));
                self.settle_claim(by, id, entry, request);
            }

            Request::Size { queue } => {
                expect(self.find_queue(queue).map(|id| self.queues[&id].load(|_| true).items));
            }
            Request::TaskDone { queue } => {
                let queue = self.queue(self.find_queue(queue)?);
                succeeds_if(!queue.is_joined(true))?;
                queue.tasks -= 1;
            }
            Request::Purge { queue } => {
                let ids = self.find(queue).map(|id| self.with_subscriptions(id));
                expect(ids.map(|ids| ids.into_iter().map(|id| self.queue(id).purge()).sum()));
            }
            Request::Shutdown { queue, immediate } => {
                self.queue(self.find_queue(queue)?).shut_down(immediate);
            }
            Request::Delete { queue } => {
                for id in self.with_subscriptions(self.find(queue)?) {
                    self.queue(id).shut_down(true);
                    self.groups.retain(|_, group| *group != id);
                }
            }
            Request::Subscribe { topic, group: Some(group), .. } => {
                let Event::Opened { handle, .. } = answer? else { return None };
                let (name, id) = ((self.find(topic)?, group.into()), self.find(handle)?);
                assert_eq!(*self.groups.entry(name).or_insert(id), id, "{group} is another queue");
            }
            Request::Requeue { queue, count } => {
                expect(self.find_open(queue).map(|id| self.requeue(id, count)));
            }

            Request::Register { queue } => {
                let (id, Event::Done { value }) = (self.find_open(queue)?, answer?) else {
                    panic!("{request:?} has failed");
                };
                self.producers.insert(Caller { id: value, ..caller }, id);
                self.queue(id).producers += 1;
                self.queue(id).ever_registered += 1;
            }
            Request::Finish { producer, failure } => {
                let id = self.producers.remove(&Caller { id: producer, ..caller });
                succeeds_if(id.is_some())?;
                self.queues.get_mut(&id?)?.finish_producer(producer, failure.is_some());
            }
            Request::EndEpoch { queue, producer: None, .. } => {
                let id = self.find_open(queue);
                succeeds_if(id.is_some())?;
                self.queue(id?).marks.push(Mark::Epoch);
            }
            Request::EndEpoch { queue, producer: Some(producer), timeout } => {
                let own = self.producers.get(&Caller { id: producer, ..caller }).copied();
                match self.find_open(queue).filter(|&id| own == Some(id)) {
                    Some(id) if self.queue(id).at_barrier.insert(producer) => {
                        self.queue(id).lift_barrier();
                        self.park(caller, Some(id), timeout, Wish::Barrier { producer });
                    }
                    _ => expect(None),
                }
            }
            _ => {}
        }
        Some(())
    }

    pub(super) fn hang_up(&mut self, client: ClientId) {
        for id in self.queues.keys().copied().collect::<Vec<_>>() {
            let is_its = |entry: &mut Entry| matches!(entry.stage, Stage::Claimed { by, .. } if by.client == client);
            for entry in self.queue(id).entries.extract_if(.., is_its).collect::<Vec<_>>() {
                self.fail_attempt(id, entry, Duration::ZERO, true);
            }
        }
        let own = Caller { client, id: 0 }..=Caller { client, id: u64::MAX };
        let producers: Vec<_> = self.producers.range(own).map(|(&by, &id)| (by, id)).collect();
        for (by, id) in &producers {
            self.queues.get_mut(id).map(|queue| queue.at_barrier.remove(&by.id));
        }
        for (by, id) in producers {
            self.producers.remove(&by);
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.finish_producer(by.id, true);
            }
        }
    }

    fn settle_claim(&mut self, by: Caller, id: QueueId, entry: Entry, request: &Request<'_>) {
        match *request {
            Request::Ack { as_get, .. } => self.queue(id).tasks += i64::from(as_get),
            Request::Retry { delay, .. } => self.fail_attempt(id, entry, delay, false),
            Request::Reject { .. } => self.bury(id, entry),
            Request::Extend { deadline, .. } => {
                let stage = Stage::Claimed { by, lapse: Lapse::At(self.now + deadline) };
                self.queue(id).entries.push(Entry { stage, ..entry });
            }
            _ => self.bring_back(id, entry, Stage::Ready),
        }
    }

    /// Moves the oldest dead letters back, the delayed ones last.
    fn requeue(&mut self, id: QueueId, count: Option<u64>) -> u64 {
        let (mut moved, now) = (0, self.now);
        let place = |entry: &Entry| match (entry.stage, entry.arrival) {
            (Stage::Delayed(due, tie), _) => (due, 0, tie),
            (_, Arrival::Earlier(serial)) => (Time(0), entry.segment, serial),
            _ => unreachable!("nothing has arrived in this step"),
        };
        while count.is_none_or(|count| moved < count)
            && let Some(dead_letters) = self.queues[&id].dead_letters
            && let entries = &mut self.queue(dead_letters).entries
            && let waiting = (0..entries.len()).filter(|&index| !entries[index].is_claimed())
            && let Some(oldest) = waiting.min_by_key(|&index| place(&entries[index]))
        {
            let letter =
                Letter { ttl: None, delay: Duration::ZERO, ..entries.remove(oldest).letter };
            let arrival = Arrival::Put(self.next_number());
            self.queue(id).add(letter, arrival, true, now);
            moved += 1;
        }
        moved
    }

    fn park(&mut self, by: Caller, queue: Option<QueueId>, timeout: Option<Duration>, wish: Wish) {
        let deadline = timeout.map(|timeout| self.now + timeout);
        self.pending.insert(by, Pending { queue, deadline, wish });
    }

    pub fn find(&self, handle: Handle) -> Option<QueueId> {
        match Held::from_handle(handle) {
            Some(Held::Queue(id)) if self.queues.contains_key(&id) => Some(id),
            _ => None,
        }
    }

    fn with_subscriptions(&self, id: QueueId) -> Vec<QueueId> {
        let subscriptions = self.queues.iter().filter(|(_, queue)| queue.topic == Some(id));
        subscriptions.map(|(&id, _)| id).chain([id]).collect()
    }

    fn find_queue(&self, handle: Handle) -> Option<QueueId> {
        self.find(handle).filter(|id| !self.queues[id].is_topic)
    }

    fn find_open(&self, handle: Handle) -> Option<QueueId> {
        self.find_queue(handle).filter(|id| self.queues[id].phase == Phase::Open)
    }
}
