//! Whether the broker was right to send a frame.

use brokerd_protocol::{Delivery, ErrorKind, Event, Get, Until, WhenFull};

use super::queue::{Mark, Stage, Verdict};
use super::{Model, Pending, Wish};
use crate::ids::Caller;
use crate::ids::QueueId;
use crate::simulation::host::{Output, tag_of};
use brokerd_log::Phase;

impl Model {
    pub(super) fn observe(&mut self, output: &Output) {
        let to = output.to;
        match output.event() {
            Event::Message(delivery) if self.gets.contains_key(&to) => {
                self.deliver(output, &delivery);
            }
            Event::Message(_) | Event::Credit { .. } | Event::Spare { .. } => {}
            Event::Direct(_) => self.refer(to),
            Event::Closed {} => {
                for entry in self.queues.values_mut().flat_map(|queue| &mut queue.entries) {
                    if matches!(entry.stage, Stage::Offered { lane, .. } if lane == to) {
                        (entry.stage, entry.is_just_back) = (Stage::Ready, true);
                    }
                }
            }
            answer if self.pending.contains_key(&to) => self.conclude(to, &answer),
            _ => {}
        }
    }

    fn deliver(&mut self, output: &Output, delivery: &Delivery<'_>) {
        let (to, tag) = (output.to, tag_of(delivery.headers, &output.payload));
        let (id, get) = self.gets[&to];
        self.catch_up_with(id, tag);
        let queue = &self.queues[&id];
        let position = queue.position(tag).unwrap_or_else(|| panic!("{id:?} has no message {tag}"));
        self.pass_marks(id, queue.entries[position].segment);

        let is_exact = self.knows_all_of(id);
        let queue = &self.queues[&id];
        let position = queue.check_next(tag, &output.payload, delivery);
        let entry = &queue.entries[position];
        queue.check_no_offer_but_to(Some(to));
        assert!(get.cursor.is_none_or(|cursor| entry.segment <= cursor), "epochs mix in {id:?}");

        if let Some(Pending { wish: Wish::Get { owed, sent, .. }, deadline, .. }) =
            self.pending.get_mut(&to)
        {
            let has_suspect = get.claim && queue.ready().any(|entry| entry.is_suspect);
            let may_be_cut = matches!(get.until, Until::Any | Until::Linger);
            if *sent == 0 && is_exact {
                let is_overdue = deadline.is_some_and(|deadline| deadline <= self.now);
                let Verdict::Deliver(len) = queue.judge(&get, is_overdue, self.now) else {
                    panic!("{to:?} is served too early");
                };
                *owed =
                    Some(len).filter(|_| !((has_suspect || self.may_have_spilled) && may_be_cut));
            }
            let is_in_company = *sent > 0 && entry.is_suspect && get.claim && may_be_cut;
            assert!(!is_in_company, "the suspect {tag} is claimed with others");
            *sent += 1;
        }
        match delivery.ticket.filter(|_| !output.is_forfeit) {
            Some(ticket) => {
                let stage = Stage::Offered { lane: to, ticket, claim: delivery.claim };
                self.queue(id).entries[position].stage = stage;
            }
            None => self.hand_over(to, tag, delivery.claim),
        }
    }

    /// Whether the broker can have nothing ready in a queue that the model has not.
    fn knows_all_of(&self, id: QueueId) -> bool {
        let queue = &self.queues[&id];
        let inlet = &self.queues[&queue.topic.unwrap_or(id)];
        !self.is_behind && !queue.is_lossy() && inlet.putters.is_empty()
    }

    /// Makes the moves that the delivery of a message shows the broker to have made.
    fn catch_up_with(&mut self, id: QueueId, tag: u64) {
        let inlet = self.queues[&id].topic.unwrap_or(id);
        if let Some(&putter) = self.queues[&inlet].putters.front()
            && let Wish::Put { letters, .. } = &self.pending[&putter].wish
            && let Some(position) = letters.iter().position(|letter| letter.tag == tag)
        {
            self.admit(inlet, putter, letters.len() - position - 1);
        }
        self.catch_up(id);
        self.lapse_claims(|from, queue, entry| {
            entry.letter.tag == tag && (from == id || queue.dead_letters == Some(id))
        });
    }

    fn conclude(&mut self, caller: Caller, answer: &Event<'_>) {
        let failure = match answer {
            Event::Failed { code, .. } => Some(ErrorKind::from_code(code)),
            _ => None,
        };
        let Pending { queue: id, deadline, .. } = self.pending[&caller];
        let is_overdue = deadline.is_some_and(|deadline| deadline <= self.now);
        if let (Some(id), Wish::Put { letters, accepted }) = (id, &self.pending[&caller].wish) {
            let total = letters.len() + accepted.unwrap_or(0) as usize;
            let went_in = match *answer {
                Event::Done { value } if accepted.is_some() => value as usize,
                Event::Failed { count, .. } => count as usize,
                _ => total,
            };
            assert!(total - went_in <= letters.len(), "{caller:?} is told less than went in");
            let queue = &self.queues[&id];
            let may_be_full = is_overdue || queue.rules.when_full == WhenFull::Refuse;
            let is_full =
                failure == Some(ErrorKind::Full) || (failure.is_none() && went_in < total);
            assert!(may_be_full || !is_full, "{caller:?} gives up early");
            self.admit(id, caller, total - went_in);
            self.queue(id).putters.retain(|&putter| putter != caller);
        }

        let wish = self.pending.remove(&caller).expect("it is pending").wish;
        if matches!(failure, Some(ErrorKind::Empty | ErrorKind::TimedOut)) {
            assert!(is_overdue, "{caller:?} times out early");
        }
        let Some(id) = id.filter(|id| !self.census.has_abandoned(*id)) else { return };
        self.catch_up(id);
        match (wish, failure) {
            (Wish::Get { get, .. }, Some(kind)) => self.check_refusal(id, &get, kind, answer),
            (Wish::Get { get, owed, sent }, None) => {
                let count = get.count.unwrap_or(1) as usize;
                assert!(sent <= count && (get.until != Until::Full || sent == count), "{caller:?}");
                assert!(owed.is_none_or(|owed| owed == sent), "{caller:?} is owed {owed:?}");
            }
            (Wish::Join { tasks }, None) => {
                self.lapse_claims(|from, _, _| from == id);
                self.catch_up(id);
                assert!(self.queues[&id].is_joined(tasks), "{caller:?} joins too early");
            }
            (Wish::Barrier { producer }, _) => {
                let was_waiting = self.queue(id).at_barrier.remove(&producer);
                assert!(failure.is_some() || !was_waiting, "{caller:?} passes the barrier early");
            }
            (Wish::Put { .. } | Wish::Loan { .. }, Some(ErrorKind::ShutDown)) => {
                assert_ne!(self.queues[&id].phase, Phase::Open, "{caller:?}");
            }
            _ => {}
        }
    }

    fn check_refusal(&mut self, id: QueueId, get: &Get, kind: ErrorKind, answer: &Event<'_>) {
        let expected = match (kind, answer) {
            (_, &Event::Failed { cursor: Some(cursor), .. }) => {
                assert_eq!(get.cursor, Some(cursor - 1), "a consumer is told of each mark");
                self.pass_marks(id, cursor);
                Verdict::Mark(if kind == ErrorKind::EpochEnd { Mark::Epoch } else { Mark::Loss })
            }
            (ErrorKind::ShutDown | ErrorKind::ProducerLost, _) => {
                let queue = self.queue(id);
                assert_eq!(kind == ErrorKind::ProducerLost, queue.has_lost_a_producer, "{id:?}");
                queue.has_reported_its_end = true;
                Verdict::End
            }
            (ErrorKind::ShortBatch, _) => Verdict::Short,
            (ErrorKind::Empty, _) => Verdict::Wait,
            _ => return,
        };
        if matches!(expected, Verdict::End | Verdict::Short) {
            self.lapse_claims(|from, queue, entry| {
                let is_awaited = expected == Verdict::End || entry.segment <= queue.passed;
                from == id && is_awaited
            });
            self.catch_up(id);
        }
        let verdict = self.queues[&id].judge(get, kind == ErrorKind::Empty, self.now);
        let is_owed_messages = matches!(verdict, Verdict::Deliver(_));
        let may_differ = !self.knows_all_of(id) && !is_owed_messages && expected != Verdict::End;
        assert!(verdict == expected || may_differ, "{get:?} is owed {verdict:?}, not {answer:?}");
    }
}
