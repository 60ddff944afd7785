//! Whether fetches, waits and workers are given what the ledger has.

use brokerd_protocol::tasks::{CONSTRUCTOR, header};
use brokerd_protocol::{Delivery, ErrorKind, Event, Handle, Request};

use super::{Contents, Fate, Ledger, Order};
use crate::Time;
use crate::ids::Caller;
use crate::simulation::host::{Output, number_in, payload};

/// A fetch or a wait that has not been answered.
pub struct Query {
    refs: Vec<Handle>,
    deadline: Option<Time>,
    /// For a wait: how many must be settled.
    count: Option<usize>,
    /// Whether it is a task's, and so may be found in a cycle.
    may_be_stuck: bool,
    delivered: Vec<Contents>,
}

impl Query {
    fn is_overdue(&self, now: Time) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }
}

impl Ledger {
    pub(super) fn note_query(&mut self, caller: Caller, request: &Request<'_>, now: Time) {
        let (refs, timeout, count, task) = match request {
            Request::Fetch { refs, timeout, task } => (refs.clone(), timeout, None, task),
            Request::Wait { refs, count, timeout, task } => {
                (refs.clone(), timeout, Some(*count as usize), task)
            }
            _ => return,
        };
        let deadline = timeout.map(|timeout| now + timeout);
        self.queries.insert(
            caller,
            Query { refs, deadline, count, may_be_stuck: task.is_some(), delivered: Vec::new() },
        );
    }

    pub fn observe(&mut self, output: &Output, now: Time) {
        match (output.event(), self.queries.remove(&output.to)) {
            (Event::Message(delivery), Some(mut query)) => {
                let (handle, value) = (query.refs[query.delivered.len()], read(output, &delivery));
                let expected = Fate::Settled(value.clone());
                assert!(self.fate(handle).is_none_or(|it| *it == expected), "{handle}: {value:?}");
                assert!(query.delivered.iter().all(|it| it.error.is_none()), "a failure is last");
                query.delivered.push(value);
                self.queries.insert(output.to, query);
            }
            (Event::Message(delivery), None) => {
                if let Some(task) = number_in(delivery.headers, header::TASK) {
                    self.check_task(Handle(task), output, &delivery);
                }
            }
            (answer, Some(query)) => {
                assert!(self.is_answer(&query, &answer, now), "{:?}: {answer:?}", query.refs);
            }
            (_, None) => {}
        }
    }

    fn check_task(&mut self, task: Handle, output: &Output, delivery: &Delivery<'_>) {
        let Some(&place) = self.makers.get(&task) else {
            return assert!(
                delivery.headers.iter().any(|it| it == (header::FUNCTION, CONSTRUCTOR))
            );
        };
        self.orders[place].was_delivered = true;
        let order = &self.orders[place];
        let is_passed = |it: &Order| {
            let is_open = matches!(self.fates.get(&it.results[0]), Some(Fate::Open(..)));
            order.line.is_some() && it.line == order.line && is_open && !it.was_delivered
        };
        assert!(!self.orders[..place].iter().any(is_passed), "call {task} is out of order");
        assert_eq!(read(output, delivery), order.arguments, "task {task}");
        assert!(delivery.failures < order.max_attempts, "task {task} is tried too often");
        let is_ready = |fate: &Fate| matches!(fate, Fate::Settled(Contents { error: None, .. }));
        assert!(order.inputs.iter().all(|&it| self.fate(it).is_none_or(is_ready)), "task {task}");
    }

    fn is_answer(&self, query: &Query, answer: &Event<'_>, now: Time) -> bool {
        let (refs, delivered) = (&query.refs, &query.delivered);
        match answer {
            Event::Done { value } => {
                let has_failed = delivered.last().is_some_and(|last| last.error.is_some());
                *value == delivered.len() as u64
                    && (has_failed
                        || delivered.len() == refs.len()
                        || (self.has_spilled && *value > 0))
            }
            Event::Ready { positions } => {
                let is_right = |(position, handle): (u32, &Handle)| match (
                    self.before.get(handle),
                    self.fates.get(handle),
                ) {
                    (Some(Fate::Settled(_)), Some(_)) => positions.contains(&position),
                    (_, Some(Fate::Open(..))) => !positions.contains(&position),
                    _ => true,
                };
                let is_enough = Some(positions.len()) >= query.count;
                (0..).zip(refs).all(is_right)
                    && (is_enough || query.is_overdue(now) || self.has_lost_one(query))
            }
            Event::Failed { code, .. } => match ErrorKind::from_code(code) {
                ErrorKind::TimedOut => query.count.is_none() && query.is_overdue(now),
                ErrorKind::Stale => self.has_lost_one(query),
                ErrorKind::Invalid => query.count > Some(refs.len()) || query.may_be_stuck,
                ErrorKind::Storage | ErrorKind::ArenaFull => self.has_spilled,
                kind => kind == ErrorKind::Cancelled,
            },
            _ => false,
        }
    }

    fn has_lost_one(&self, query: &Query) -> bool {
        query.refs.iter().any(|handle| !self.fates.contains_key(handle))
    }

    pub(super) fn assert_nobody_waits_in_vain(&self, now: Time) {
        for (caller, query) in &self.queries {
            let mut fates = query.refs.iter().filter_map(|handle| self.fates.get(handle));
            let is_open = |fate: &Fate| matches!(fate, Fate::Open(..));
            let must_wait = match query.count {
                Some(count) => fates.filter(|fate| !is_open(fate)).count() < count,
                None => fates.find(|it| is_open(it) || it.error().is_some()).is_some_and(is_open),
            };
            assert!(must_wait || self.has_lost_one(query), "{caller:?} waits in vain");
            assert!(!query.is_overdue(now), "{caller:?} waits past its timeout");
        }
    }
}

fn read(output: &Output, delivery: &Delivery<'_>) -> Contents {
    let contents = Contents::new(&output.payload, delivery.headers, delivery.refs.clone());
    assert!(*output.payload == *payload(contents.tag, contents.len), "{contents:?} is damaged");
    contents
}
