//! This part's records for the next daemon. All that was handed out ahead has been taken back.

use brokerd_handover::{self as record, Kind, Record};
use brokerd_protocol::wire::read_map;
use brokerd_protocol::{Get, Request, Ticket};

use super::copies::Lack;
use super::credit::reserve;
use super::direct::Places;
use super::durable::{Disk, HeldAnswer, Unsynced, UnsyncedPut};
use super::messages::State;
use super::queue::OnDisk;
use super::segments::Segments;
use super::waiting::{Credit, Offer, Terms, Turn, WaitingPut};
use super::{Answer, Part, Queue, Queues, Role, Rules};
use crate::clients::{Awaits, Clients, Tickets};
use crate::export::Export;
use crate::ids::{BlockId, ClientId, Held, QueueId};
use crate::objects::{Incoming, LIGHT_COST, Objects, Payer};
use crate::random::Random;
use crate::table::Table;
use crate::time::{Clock, Time};

fn rules_of(mut settings: &[u8]) -> Rules {
    Rules::new(&read_map(&mut settings).expect("a record has real settings"), true)
}

impl Queues {
    /// The queues themselves. They come before every record that holds one.
    pub fn export_things(&self, out: &mut Export) {
        let Disk { is_present, last, reported, .. } = self.disk;
        let (seed, changes) = (self.seeds.0, is_present.then_some((last, reported)));
        out.record(Record::Queues(record::Queues { seed, changes }));
        out.record(self.rings.export());
        self.declared
            .iter()
            .for_each(|(name, it)| out.record(Record::Declared(name, &it.encode())));
        out.record(Record::Numbering(Kind::Queues, self.table.numbering()));
        // Topics first, for their subscriptions to join.
        let (topics, others): (Vec<_>, _) =
            self.table.iter().partition(|it| it.1.subscriptions().is_some());
        for (id, queue) in topics.into_iter().chain(others) {
            let Queue { messages, producers, on_disk, .. } = queue;
            out.record(Record::Queue(Box::new(record::Queue {
                id: id.0,
                name: queue.name.as_deref(),
                is_named: self.has_its_name(id),
                role: match &queue.role {
                    Role::Queue => record::Role::Queue,
                    Role::Topic { .. } => record::Role::Topic,
                    Role::Subscription { topic, group } => {
                        record::Role::Subscription(topic.0, group.clone())
                    }
                    Role::Inbox => record::Role::Inbox,
                },
                settings: &queue.rules.encode(),
                phase: queue.phase,
                account: queue.payer.map(|payer| payer.0),
                on_disk: (on_disk.number, on_disk.since_change),
                dead_letters: queue.dead_letters.map(|id| id.0),
                marks: messages.segments.export(),
                shuffle: messages.shuffle.as_ref().map(|(random, draw)| (random.0, *draw)),
                turn: queue.puts.turn.map(|turn| (turn.client.0, turn.batch, turn.since.0)),
                producers_ever: producers.ever_registered,
                lost_producer: producers.loss.as_deref(),
                tasks: queue.tasks,
                totals: queue.totals.clone(),
                timings: queue.timings,
                lack: self.lacks.get(&id).map(|Lack { source, bundles, delayed }| record::Lack {
                    source: source.0,
                    ready: bundles.iter().map(|(it, &segment)| (it.0, it.1, segment)).collect(),
                    delayed: delayed.iter().map(|&(_, due, serial)| (due, serial)).collect(),
                }),
            })));
        }
    }

    pub fn export_holds(&self, objects: &Objects, out: &mut Export) {
        for (id, queue) in self.table.iter() {
            assert!(queue.gets.lanes.is_empty(), "an offer has not been taken back");
            for state in State::WAITING {
                for bundle in queue.messages.backlog_of(state).bundles() {
                    let is_delayed = state == State::Delayed;
                    let bundle =
                        record::Bundle { is_delayed, ..objects.export_bundle(id.0, bundle) };
                    out.record(Record::Bundle(Box::new(bundle)));
                }
            }
            let delayed = queue.messages.delayed.iter().map(|it| (it, Some(it.since.0)));
            for (message, due) in queue.messages.backlog.iter().map(|it| (it, None)).chain(delayed)
            {
                out.record(Record::Queued(record::Queued {
                    queue: id.0,
                    message: message.export(),
                    due,
                }));
            }
            export_requests(out, id, queue);
        }
        for (ClientId(client), number, claim) in self.claims() {
            let (queue, message, deadline) =
                (claim.queue.0, claim.message.export(), claim.deadline.map(|it| it.0));
            let since = claim.since.0;
            out.record(Record::Claim(record::Claim {
                client,
                number,
                queue,
                message,
                deadline,
                since,
            }));
        }
        for (ClientId(client), user) in self.users.iter() {
            for (&number, &QueueId(queue)) in &user.producers {
                out.record(Record::Producer(record::Producer { client, number, queue }));
            }
        }
        for Unsynced { number, change, block, put } in &self.disk.unsynced {
            let put = put.as_ref().map(|put| record::UnsyncedPut {
                queue: put.queue.0,
                message: put.message.export(),
                delay: put.delay,
                caller: put.caller.map(Into::into),
                position: put.position,
            });
            let (number, change, block) = (*number, change.clone(), block.map(|id| id.0));
            out.record(Record::Unsynced(Box::new(record::Unsynced { number, change, block, put })));
        }
        for &HeldAnswer { change, caller, ref answer } in &self.disk.answers {
            let answer = match *answer {
                _ if out.clients.awaits(caller) != Some(Awaits::Disk(change)) => continue,
                Answer::Changed(value) => record::Answer::Changed(value),
                Answer::Created(id) => record::Answer::Created(id.0),
                Answer::Done(value) => record::Answer::Done(value),
                Answer::Failed(ref failure) => record::Answer::Failed(failure.clone()),
            };
            out.record(Record::HeldAnswer(caller.into(), change, answer));
        }
    }

    pub fn import(
        &mut self,
        objects: &mut Objects,
        clients: &mut Clients,
        clock: &mut Clock,
        record: &Record,
    ) {
        let mut park = |caller, awaits, timeout, bytes| {
            clients.park(clock, caller, awaits, timeout, bytes).expect("it was parked before");
        };
        match *record {
            Record::Client(ref client) => self.add_client(ClientId(client.id)),
            Record::Queues(record::Queues { seed, changes }) => {
                (self.seeds, self.disk.is_present) = (Random(seed), changes.is_some());
                (self.disk.last, self.disk.reported) = changes.unwrap_or_default();
            }
            Record::DirectRings(ref rings) => self.rings = Places::import(rings),
            Record::Declared(name, settings) => {
                _ = self.declared.insert(name.into(), rules_of(settings))
            }
            Record::Numbering(Kind::Queues, ref keys) => self.table = Table::numbered(keys),
            Record::Queue(ref it) => {
                let (id, queue) = (QueueId(it.id), import_queue(it));
                objects.add_queue(id, queue.payer);
                self.table.restore(id, queue);
                self.link(objects, id, it.is_named);
                if let Some(record::Lack { source, ready, delayed }) = &it.lack {
                    let bundles = ready.iter().map(|it| ((it.0, it.1), it.2)).collect();
                    let delayed = delayed.iter().map(|&(due, serial)| (0, due, serial)).collect();
                    self.lacks.insert(id, Lack { source: QueueId(*source), bundles, delayed });
                }
                self.mark_dirty(id);
            }
            Record::Bundle(ref it) => {
                let state = if it.is_delayed { State::Delayed } else { State::Ready };
                self.table[QueueId(it.queue)]
                    .messages
                    .push_bundle(state, objects.import_bundle(it));
            }
            Record::Queued(ref it) => {
                let (messages, message) = (
                    &mut self.table[QueueId(it.queue)].messages,
                    objects.import_message(&it.message),
                );
                match it.due {
                    Some(due) => messages.push_delayed(message, Time(due)),
                    None => messages.put_back(message),
                }
            }
            Record::Claim(ref it) => {
                let offer =
                    Offer { claim: it.number, message: objects.import_message(&it.message) };
                self.begin_claim(
                    clock,
                    QueueId(it.queue),
                    ClientId(it.client),
                    offer,
                    Time(it.since),
                    it.deadline.map(Time),
                );
            }
            Record::Producer(record::Producer { client, number, queue }) => {
                self.users[ClientId(client)].producers.insert(number, QueueId(queue));
                self.table
                    .get_mut(QueueId(queue))
                    .into_iter()
                    .for_each(|it| it.producers.active += 1);
            }
            Record::WaitingPut(ref it @ record::WaitingPut { accepted, permit, .. }) => {
                let (id, caller, part) = (
                    QueueId(it.queue),
                    it.caller.into(),
                    it.part.map(|(batch, more)| Part { batch, more }),
                );
                let incoming = |&(ref it, delay, was_loan)| Incoming {
                    message: objects.import_incoming(it),
                    delay,
                    was_loan,
                };
                let messages: Vec<_> = it.messages.iter().map(incoming).collect();
                park(
                    caller,
                    Awaits::Room(id),
                    it.timeout,
                    messages.iter().map(|it| it.message.cost() as usize).sum(),
                );
                let (messages, has_overtime) = (messages.into(), false);
                let put = WaitingPut { caller, messages, accepted, part, permit, has_overtime };
                self.table[id].puts.waiting.push_back(put);
            }
            Record::CreditedPuts(record::CreditedPuts {
                client,
                queue,
                first: (word, count),
                len,
                size,
            }) => {
                let (id, client) = (QueueId(queue), ClientId(client));
                let tickets = Tickets::spent(client, Ticket::new(word, count), len);
                let mut credit =
                    Credit { is_open: false, ..Credit::new(tickets, size, LIGHT_COST, None) };
                reserve(objects, &mut self.table[id].puts.reserved, &mut credit, len);
                self.add_credit(id, client, credit);
            }
            Record::Unsynced(ref it) => {
                let block = it.block.map(BlockId).inspect(|&id| objects.add_hold(Held::Block(id)));
                objects.pin_block(block);
                let put =
                    it.put.as_ref().map(|put @ &record::UnsyncedPut { delay, position, .. }| {
                        let (queue, message) =
                            (QueueId(put.queue), objects.import_incoming(&put.message));
                        Box::new(UnsyncedPut {
                            queue,
                            message,
                            delay,
                            caller: put.caller.map(Into::into),
                            position,
                        })
                    });
                put.iter().for_each(|put| self.begin_unsynced(objects, put));
                self.disk.unsynced.push_back(Unsynced {
                    number: it.number,
                    change: it.change.clone(),
                    block,
                    put,
                });
            }
            Record::HeldAnswer(caller, change, ref answer) => {
                let answer = match *answer {
                    record::Answer::Changed(value) => Answer::Changed(value),
                    record::Answer::Created(id) => Answer::Created(QueueId(id)),
                    record::Answer::Done(value) => Answer::Done(value),
                    record::Answer::Failed(ref failure) => Answer::Failed(failure.clone()),
                };
                park(caller.into(), Awaits::Disk(change), None, 0);
                self.disk.answers.push_back(HeldAnswer { change, caller: caller.into(), answer });
            }
            Record::End => {
                self.table.reopen();
                let dead_letters = self.table.values().filter_map(|queue| queue.dead_letters);
                dead_letters.for_each(|id| objects.add_hold(Held::Queue(id)));
            }
            _ => {}
        }
    }
}

fn import_queue(it: &record::Queue<'_>) -> Queue {
    let role = match it.role {
        record::Role::Queue => Role::Queue,
        record::Role::Topic => Role::new_topic(),
        record::Role::Subscription(topic, ref group) => {
            Role::Subscription { topic: QueueId(topic), group: group.clone() }
        }
        record::Role::Inbox => Role::Inbox,
    };
    let mut queue = Queue::new(it.name.map(Into::into), role, rules_of(it.settings), 0);
    (queue.phase, queue.payer, queue.dead_letters) =
        (it.phase, it.account.map(Payer), it.dead_letters.map(QueueId));
    queue.on_disk = OnDisk { number: it.on_disk.0, since_change: it.on_disk.1 };
    queue.messages.segments = Segments::import(&it.marks);
    queue.messages.shuffle = it.shuffle.map(|(state, draw)| (Random(state), draw));
    queue.puts.turn = it.turn.map(|(client, batch, since)| Turn {
        client: ClientId(client),
        batch,
        since: Time(since),
    });
    (queue.producers.ever_registered, queue.producers.loss) =
        (it.producers_ever, it.lost_producer.map(Into::into));
    (queue.tasks, queue.totals, queue.timings) = (it.tasks, it.totals.clone(), it.timings);
    queue
}

/// The requests that wait on a queue, and the puts that are still in their producers' rings.
fn export_requests(out: &mut Export, id: QueueId, it: &Queue) {
    let queue = Held::Queue(id).handle();
    for put @ &WaitingPut { caller, accepted, permit, .. } in &it.puts.waiting {
        out.record(Record::WaitingPut(record::WaitingPut {
            caller: caller.into(),
            queue: id.0,
            messages: put
                .messages
                .iter()
                .map(|it| (it.message.export(), it.delay, it.was_loan))
                .collect(),
            accepted,
            part: put.part.map(|part| (part.batch, part.more)),
            permit,
            timeout: out.timeout(caller),
        }));
    }
    for (&ClientId(client), &Credit { ref tickets, left: len, size, .. }) in &it.puts.credit {
        let (queue, first) = (id.0, (tickets.next().index(), tickets.next().count()));
        out.record(Record::CreditedPuts(record::CreditedPuts { client, queue, first, len, size }));
    }
    for get in it.gets.waiting.iter() {
        let (Terms { claim, deadline, cursor }, count) = (get.terms, Some(get.count as u32));
        let (timeout, until, linger) = (out.timeout(get.caller), get.until, get.linger);
        out.request(
            get.caller,
            Request::Get(Get { queue, timeout, claim, count, until, linger, deadline, cursor }),
        );
    }
    it.errands.iter().for_each(|errand| out.request(errand.caller, errand.request(id)));
    for join in &it.joins {
        out.request(
            join.caller,
            Request::Join { queue, timeout: out.timeout(join.caller), tasks: join.tasks },
        );
    }
    for (&producer, &caller) in &it.producers.at_barrier {
        out.request(
            caller,
            Request::EndEpoch { queue, producer: Some(producer), timeout: out.timeout(caller) },
        );
    }
}
