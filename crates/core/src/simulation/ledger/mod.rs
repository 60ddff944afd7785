//! What each reference stands for, and whether it was right to come to that.
//!
//! After each step the ledger looks through every reference to the end of its chain. A value must
//! stay as it is, and a promise may change only as the step's cause allows. The [answers] must then
//! agree with that.

mod answers;

use std::collections::{BTreeMap, BTreeSet};

use brokerd_protocol::tasks::{Fulfilment, Job, Value, header};
use brokerd_protocol::{ErrorKind, Handle, Headers, Payload, Request};

use self::answers::Query;
use super::host::Output;
use super::model::Cause;
use crate::ClientId;
use crate::ids::Caller;
use crate::ids::Held;
use crate::objects::{Owner, RefState};
use crate::simulation::rig::Rig;

/// A value, whose bytes follow from its tag and its length.
#[derive(Clone, Debug, PartialEq)]
struct Contents {
    tag: u64,
    len: u64,
    refs: Vec<Handle>,
    error: Option<ErrorKind>,
}

impl Contents {
    fn new(bytes: &[u8], headers: Headers<'_>, refs: Vec<Handle>) -> Self {
        let tag = bytes.first_chunk().map_or(0, |&tag| u64::from_le_bytes(tag));
        let code = headers.iter().find(|&(name, _)| name == header::ERROR);
        let error = code.map(|(_, code)| ErrorKind::from_code(code));
        Self { tag, len: bytes.len() as u64, refs, error }
    }

    fn given(value: &Value<'_>, error: Option<ErrorKind>) -> Self {
        let plain = |bytes| Self::new(bytes, Headers::default(), value.refs.clone());
        match value.payload {
            Payload::Bytes(bytes) => Self { error, ..plain(bytes) },
            Payload::Block(block) => {
                Self { tag: block.handle.0, len: block.len, error, ..plain(&[]) }
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Fate {
    /// It leads to this promise, which a client owes or else a task.
    Open(Handle, Option<ClientId>),
    Settled(Contents),
}

impl Fate {
    fn error(&self) -> Option<ErrorKind> {
        match self {
            Self::Settled(contents) => contents.error,
            Self::Open(..) => None,
        }
    }
}

/// A task as it was submitted.
struct Order {
    results: Vec<Handle>,
    inputs: Vec<Handle>,
    arguments: Contents,
    has_pool: bool,
    max_attempts: u32,
    /// For a call: its actor, and the number of its caller.
    line: Option<(Handle, u64)>,
    was_delivered: bool,
}

#[derive(Default)]
pub struct Ledger {
    pub ever_seen: Vec<Handle>,
    /// The references that something holds, at the end of this step and of the one before.
    fates: BTreeMap<Handle, Fate>,
    before: BTreeMap<Handle, Fate>,
    orders: Vec<Order>,
    /// For each result: its task's place among the orders.
    makers: BTreeMap<Handle, usize>,
    queries: BTreeMap<Caller, Query>,
    /// Whether any block has been on the disk alone. A fetch ends before such a value.
    has_spilled: bool,
    /// How many tasks the broker had accepted, or made itself, before this step.
    submitted: u64,
    /// The references that the broker has made: constructors' results, and why actors have died.
    own: BTreeSet<Handle>,
    /// The actors that have a constructor, whose failure every call gets.
    constructed: BTreeSet<Handle>,
}

fn survey(broker: &Rig) -> BTreeMap<Handle, Fate> {
    let objects = &broker.state.objects;
    let fate = |root| match &objects.reference(root).state {
        RefState::Promised { owner: Owner::Client(maker), .. } => {
            Fate::Open(Held::Ref(root).handle(), Some(*maker))
        }
        RefState::Settled { value, .. } => {
            let contained = value.refs().iter().map(|held| held.handle()).collect();
            Fate::Settled(Contents::new(broker.payload_of(value), value.headers(), contained))
        }
        _ => Fate::Open(Held::Ref(root).handle(), None),
    };
    let held = objects.refs().table.iter().filter(|(_, it)| it.holds.all > 0);
    held.map(|(id, _)| (Held::Ref(id).handle(), fate(objects.root(id)))).collect()
}

impl Ledger {
    pub fn follow(
        &mut self,
        broker: &Rig,
        cause: &Cause<'_>,
        outputs: &[Output],
        is_flushed: bool,
    ) {
        self.before = std::mem::replace(&mut self.fates, survey(broker));
        self.has_spilled |= broker.state.objects.absent_bytes() > 0;
        if let &Cause::Request(caller, request, _) = cause {
            self.note_query(caller, request, broker.state.clock.now());
            match request {
                Request::Submit { job } if broker.state.scheduler.submitted() > self.submitted => {
                    self.note_order(broker, caller.client, job);
                }
                Request::CreateActor { spec } if spec.code.is_some() => {
                    self.constructed.insert(spec.reference);
                }
                _ => {}
            }
        }
        self.submitted = broker.state.scheduler.submitted();
        for (handle, fate) in &self.fates {
            match self.before.get(handle) {
                None => {
                    if !matches!(fate, Fate::Open(root, Some(_)) if root == handle) {
                        let is_enlisting = matches!(
                            cause,
                            Cause::Request(_, Request::Enlist { actor: Some(_), .. }, _)
                        );
                        let is_death = matches!(
                            fate.error(),
                            Some(ErrorKind::ActorDied | ErrorKind::WorkerLost)
                        );
                        assert!(is_enlisting || is_death, "{handle}");
                        self.own.insert(*handle);
                    }
                    assert!(!self.ever_seen.contains(handle), "{handle} has come back");
                    self.ever_seen.push(*handle);
                }
                Some(&Fate::Open(root, maker)) => {
                    let step = Step { ledger: self, broker, cause };
                    assert!(step.allows(root, maker, fate), "{handle}: {root} became {fate:?}");
                }
                Some(settled) => assert_eq!(fate, settled, "{handle} has changed"),
            }
        }
        outputs.iter().for_each(|output| self.observe(output, broker.state.clock.now()));
        if is_flushed && !broker.state.objects.awaits_disk() {
            self.assert_nobody_waits_in_vain(broker.state.clock.now());
        }
    }

    pub fn is_all_settled(&self) -> bool {
        self.fates.values().all(|fate| matches!(fate, Fate::Settled(_)))
    }

    fn note_order(&mut self, broker: &Rig, client: ClientId, job: &Job<'_>) {
        for &result in &job.results {
            assert_eq!(self.before[&result], Fate::Open(result, Some(client)));
            assert!(self.makers.insert(result, self.orders.len()).is_none(), "{result}");
        }
        let mut arguments = Contents::given(&job.arguments, None);
        arguments.refs.splice(..0, job.inputs.iter().copied());
        self.orders.push(Order {
            results: job.results.clone(),
            inputs: job.inputs.clone(),
            arguments,
            has_pool: job.pool.is_some(),
            max_attempts: job.max_attempts.unwrap_or(if job.actor.is_some() { 1 } else { 3 }),
            line: job.actor.map(|actor| (actor, broker.state.clients[client].number)),
            was_delivered: false,
        });
    }

    /// Nothing if it is long gone, or was freed in this step with its fate unseen.
    fn fate(&self, handle: Handle) -> Option<&Fate> {
        let earlier = || self.before.get(&handle).filter(|fate| matches!(fate, Fate::Settled(_)));
        self.fates.get(&handle).or_else(earlier)
    }
}

/// Judges what one step has done to promises.
struct Step<'a> {
    ledger: &'a Ledger,
    broker: &'a Rig,
    cause: &'a Cause<'a>,
}

impl Step<'_> {
    fn allows(&self, promise: Handle, maker: Option<ClientId>, fate: &Fate) -> bool {
        if let Some(&order) = self.ledger.makers.get(&promise) {
            return self.allows_result(&self.ledger.orders[order], promise, fate);
        }
        let Some(maker) = maker else { return self.ledger.own.contains(&promise) };
        match self.cause {
            Cause::Request(by, Request::Fulfil { promise: kept, fulfilment }, _)
                if by.client == maker && *kept == promise =>
            {
                self.follows_from(fulfilment, fate)
            }
            Cause::Request(by, Request::Submit { job }, _)
                if by.client == maker && job.results.contains(&promise) =>
            {
                fate.error().is_some()
            }
            _ if self.is_held_by(maker, promise) => *fate == Fate::Open(promise, Some(maker)),
            _ => fate.error() == Some(ErrorKind::ProducerLost),
        }
    }

    fn is_held_by(&self, client: ClientId, handle: Handle) -> bool {
        let both = self.broker.state.clients.all().get(client).zip(Held::from_handle(handle));
        both.is_some_and(|(_, held)| self.broker.state.objects.is_held_by(client, held))
    }

    fn allows_result(&self, order: &Order, result: Handle, fate: &Fate) -> bool {
        let is_open = *fate == Fate::Open(result, None);
        let is_its = |handle: &Handle| match self.ledger.before.get(handle) {
            Some(Fate::Open(root, _)) => order.results.contains(root),
            _ => false,
        };
        match self.cause {
            Cause::Request(_, Request::Complete { worker, task, results, .. }, _)
                if *task == order.results[0] =>
            {
                let position = order.results.iter().position(|&it| it == result);
                match position.filter(|_| results.len() == order.results.len()) {
                    _ if is_open => self.has_retired(*worker),
                    Some(position) => self.follows_from(&results[position], fate),
                    None => fate.error() == Some(ErrorKind::Invalid),
                }
            }
            Cause::Request(_, Request::CancelTask { result, running, .. }, _) if is_its(result) => {
                fate.error() == Some(ErrorKind::Cancelled) || (is_open && !running)
            }
            _ => is_open || fate.error().is_some_and(|kind| self.may_fail(order, kind, fate)),
        }
    }

    fn has_retired(&self, worker: Handle) -> bool {
        self.broker.state.scheduler.inboxes().all(|id| Held::Queue(id).handle() != worker)
    }

    fn may_fail(&self, order: &Order, kind: ErrorKind, fate: &Fate) -> bool {
        let ends_attempts = matches!(
            self.cause,
            Cause::HangUp(_)
                | Cause::Request(
                    _,
                    Request::Abandon { .. }
                        | Request::Retire { .. }
                        | Request::CancelTask { force: true, .. },
                    _
                )
        );
        let may_be_own = match kind {
            _ if order.line.is_some_and(|(actor, _)| self.ledger.constructed.contains(&actor)) => {
                true
            }
            ErrorKind::ActorDied | ErrorKind::WorkerLost if order.line.is_some() => true,
            ErrorKind::WorkerLost => ends_attempts || order.has_pool,
            ErrorKind::NotFound => !order.has_pool && order.line.is_none(),
            ErrorKind::Invalid => !order.inputs.is_empty(),
            _ => false,
        };
        may_be_own
            || order.inputs.iter().any(|&it| self.ledger.fate(it).is_none_or(|it| it == fate))
    }

    fn follows_from(&self, given: &Fulfilment<'_>, fate: &Fate) -> bool {
        // Queues and blocks too may have gone while the request was on its way.
        let is_gone = |handle: &Handle| match Held::from_handle(*handle) {
            Some(Held::Ref(_)) => !self.ledger.fates.contains_key(handle),
            _ => self.broker.state.objects.find_public(*handle).is_err(),
        };
        match (given.alias, fate.error()) {
            (Some(target), error) if !self.ledger.before.contains_key(&target) => {
                error == Some(ErrorKind::Stale)
            }
            // That holds for a refused cycle too: the target leads to the promise, which has failed.
            (Some(target), _) => self.ledger.fate(target).is_none_or(|target| target == fate),
            (None, Some(ErrorKind::Stale)) => given.value.refs.iter().any(is_gone),
            (None, Some(ErrorKind::ArenaFull)) => {
                matches!(given.value.payload, Payload::Bytes(bytes) if bytes.len() >= 640)
            }
            (None, _) => {
                let error = given.failure.map(|_| ErrorKind::TaskFailed);
                *fate == Fate::Settled(Contents::given(&given.value, error))
            }
        }
    }
}
