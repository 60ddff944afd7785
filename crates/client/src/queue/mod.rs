//! Queues: opening them, asking about them and ending them.

mod batch;
pub(crate) mod direct;
mod get;
pub(crate) mod peek;
mod put;
mod put_many;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use brokerd_protocol::limits::MAX_REASON_BYTES;
use brokerd_protocol::shared::direct::{DirectRing, Seat};
use brokerd_protocol::{ATTEMPTS_HEADER, Handle, REASON_HEADER, Request, Settings, error};

pub use self::batch::Batch;
use crate::connection::{Connection, Opened, Reply};
use crate::hold::Hold;
use crate::view::View;
use crate::{Client, Envelope, Producer, QueueInfo, Result, blocking_forms};

/// A handle on a queue, which any number of producers and competing consumers share.
///
/// Each handle, and each clone, is one consumer as far as marks go: it is told once of each
/// [epoch's end](Self::end_epoch) and each [lost producer](Self::producer).
pub struct Queue {
    shared: Arc<Shared>,
    /// How many of the queue's marks this handle has passed.
    cursor: AtomicU32,
    claim_deadline: Option<Duration>,
}

struct Shared {
    hold: Arc<Hold>,
    name: Option<String>,
    subscription: bool,
    ignores_priority: bool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.hold.connection().change(|session| session.forget(self.hold.handle()));
    }
}

impl Client {
    /// Opens a queue as it is, or creates it with the default settings.
    pub fn queue(&self, name: &str) -> Result<Queue> {
        self.queue_with(name, &Settings::new())
    }

    /// Opens or creates a queue. A setting that differs from an existing queue's is an error.
    pub fn queue_with(&self, name: &str, settings: &Settings) -> Result<Queue> {
        self.open(Some(name), settings, false)
    }

    /// Opens a queue, but does not create it.
    pub fn existing_queue(&self, name: &str) -> Result<Queue> {
        self.open(Some(name), &Settings::new(), true)
    }

    /// Creates a queue without a name, which lasts while a client or a message holds it.
    pub fn anonymous_queue(&self, settings: &Settings) -> Result<Queue> {
        self.open(None, settings, false)
    }

    fn open(&self, name: Option<&str>, settings: &Settings, existing: bool) -> Result<Queue> {
        Queue::open(
            self.connection(),
            &Request::Open { name, settings: settings.clone().into(), existing },
        )
    }

    /// Opens the queue with this [handle](Queue::handle).
    pub fn queue_by_handle(&self, handle: Handle) -> Result<Queue> {
        Queue::open(self.connection(), &Request::Hold { handle })
    }

    /// Makes a dead letter of a message that has been got from `queue` and cannot be read. It waits
    /// up to a second for room, and says in a sentence what has become of the message.
    pub async fn put_dead_letter(
        &self,
        queue: Handle,
        envelope: Envelope,
        payload: &[u8],
        reason: &str,
    ) -> String {
        let (connection, timeout) = (self.connection(), Some(Duration::from_secs(1)));
        let reason = (0..=MAX_REASON_BYTES).rev().find_map(|end| reason.get(..end)).unwrap_or("");
        let envelope = envelope.header(REASON_HEADER, reason).header(ATTEMPTS_HEADER, "1");
        let put = async {
            let request = Request::DeadLetters { queue };
            let id = connection.with(|session| session.ask_within(&request, timeout))?;
            let dead_letters = Queue::opened(connection, connection.pending(id).finish().await?)?;
            dead_letters.put_async(envelope.wrap(payload), timeout).await.map(|()| dead_letters)
        };
        match put.await.as_ref().map(Queue::name) {
            Ok(Some(name)) => format!("The message is a dead letter now, in queue {name:?}."),
            Ok(None) => "The message is a dead letter now.".into(),
            Err(cause) => {
                format!("The message is gone, since it could not become a dead letter: {cause}")
            }
        }
    }
}

impl Queue {
    pub(crate) fn open(connection: &Arc<Connection>, request: &Request<'_>) -> Result<Self> {
        Self::opened(connection, connection.call(request)?)
    }

    fn opened(connection: &Arc<Connection>, reply: Reply) -> Result<Self> {
        let opened = match reply {
            Reply::Blocks(blocks) if blocks.len() == 1 => {
                let handle = View::shared(connection, blocks[0]).block().handle;
                return Err(error!(Invalid, "handle {handle} is an object; get it with `object`"));
            }
            Reply::Refs(handles) if handles.len() == 1 => {
                let handle = Hold::adopt(connection, handles[0]).handle();
                return Err(error!(
                    Invalid,
                    "handle {handle} is a reference; hold it with `reference`"
                ));
            }
            reply => reply.opened()?,
        };
        let hold = Arc::new(Hold::adopt(connection, opened.handle));
        let Opened { name, subscription, ignores_priority, .. } = opened;
        let shared = Arc::new(Shared { hold, name, subscription, ignores_priority });
        Ok(Self { shared, cursor: opened.cursor.into(), claim_deadline: None })
    }

    #[inline]
    pub(crate) fn connection(&self) -> &Arc<Connection> {
        self.shared.hold.connection()
    }

    /// The client that opened the queue.
    pub fn client(&self) -> Client {
        Client::new(Arc::clone(self.connection()))
    }

    /// What [`Client::queue_by_handle`] finds it by.
    #[inline]
    pub fn handle(&self) -> Handle {
        self.shared.hold.handle()
    }

    /// Its name, unless it is anonymous.
    pub fn name(&self) -> Option<&str> {
        self.shared.name.as_deref()
    }

    /// Whether a [topic](crate::Topic) fills it.
    pub fn is_subscription(&self) -> bool {
        self.shared.subscription
    }

    /// Whether its [order](crate::Order) takes no notice of a message's priority.
    pub fn ignores_priority(&self) -> bool {
        self.shared.ignores_priority
    }

    /// How many marks this handle has passed: the ends of epochs, and lost producers.
    pub fn marks_passed(&self) -> u32 {
        self.cursor.load(Ordering::Relaxed)
    }

    /// Continues where a handle in another process stood, so that no mark goes unreported.
    pub fn set_marks_passed(&self, marks: u32) {
        self.cursor.store(marks, Ordering::Relaxed);
    }

    /// Passes the marks that a clone of this handle has passed.
    pub fn catch_up(&self, clone: &Self) {
        self.cursor.fetch_max(clone.marks_passed(), Ordering::Relaxed);
    }

    /// Exactly how many messages wait in it, delayed ones included and claimed ones not.
    pub fn len(&self) -> Result<u64> {
        match self.look_at_ring(DirectRing::count).flatten() {
            Some(len) => Ok(len.into()),
            None => self.connection().call(&Request::Size { queue: self.handle() })?.value(),
        }
    }

    fn look_at_ring<T>(&self, look: fn(&DirectRing, &Seat) -> T) -> Option<T> {
        let connection = self.connection();
        connection.if_own(|session| {
            // A put of a task's may not have arrived yet.
            (!session.has_unanswered_puts())
                .then(|| session.look_at_ring(connection.arena(), self.handle(), look))?
        })
    }

    /// Whether [`len`](Self::len) is 0.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.look_at_ring(DirectRing::has_message) != Some(true) && self.len()? == 0)
    }

    /// Whether it has reached its `max_items` or its `max_bytes`.
    pub fn is_full(&self) -> Result<bool> {
        let at_ring = self.look_at_ring(|ring, seat| {
            let is_ring_full = ring.count(seat)? >= seat.access.room;
            (seat.access.holds_all || !is_ring_full).then_some(is_ring_full)
        });
        at_ring.flatten().map(Ok).unwrap_or_else(|| {
            let info = self.info()?;
            let usage = [(info.ready + info.delayed, info.max_items), (info.bytes, info.max_bytes)];
            Ok(usage.iter().any(|&(used, bound)| bound.is_some_and(|bound| used >= bound)))
        })
    }

    /// Its settings, backlog and totals.
    pub fn info(&self) -> Result<QueueInfo> {
        self.connection().call(&Request::Describe { queue: self.handle() })?.report()
    }

    blocking_forms! {
        /// Waits until everything put has been got, acknowledged, dead-lettered, expired or
        /// dropped.
        join, try_join, join_timeout = join_async() -> ()
    }

    /// [`join`](Self::join) as a future.
    pub async fn join_async(&self, timeout: Option<Duration>) -> Result<()> {
        self.connection()
            .request(&Request::Join { queue: self.handle(), timeout, tasks: false })
            .await?
            .done()
    }

    blocking_forms! {
        /// Like [`join`](Self::join), but also waits for a [`task_done`](Self::task_done) for each
        /// message that was taken by `get`.
        join_tasks, try_join_tasks, join_tasks_timeout = join_tasks_async() -> ()
    }

    /// [`join_tasks`](Self::join_tasks) as a future.
    pub async fn join_tasks_async(&self, timeout: Option<Duration>) -> Result<()> {
        self.connection()
            .request(&Request::Join { queue: self.handle(), timeout, tasks: true })
            .await?
            .done()
    }

    /// Reports the work on one message from `get` as done. More reports than messages is an error.
    pub fn task_done(&self) -> Result<()> {
        let (connection, queue) = (self.connection(), self.handle());
        if connection.with(|session| Ok(session.task_done_at_ring(connection.arena(), queue)))? {
            return Ok(());
        }
        connection.call(&Request::TaskDone { queue })?.done()
    }

    /// Makes puts fail. Consumers drain the queue, retries included, and are then told of its end.
    pub fn shutdown(&self) -> Result<()> {
        self.connection()
            .call(&Request::Shutdown { queue: self.handle(), immediate: false })?
            .done()
    }

    /// Like [`shutdown`](Self::shutdown), but drops the backlog, so the end comes at once.
    pub fn shutdown_immediately(&self) -> Result<()> {
        self.connection().call(&Request::Shutdown { queue: self.handle(), immediate: true })?.done()
    }

    /// Drops the messages that wait, and returns how many.
    pub fn purge(&self) -> Result<u64> {
        self.connection().call(&Request::Purge { queue: self.handle() })?.value()
    }

    /// Shuts the queue down at once and frees its name, or its group's. `NAME.dead` stays.
    pub fn delete(self) -> Result<()> {
        self.connection().call(&Request::Delete { queue: self.handle() })?.done()
    }

    /// Keeps a named queue on disk from now on, and returns once the messages that it has are
    /// synced.
    pub fn make_durable(&self) -> Result<()> {
        self.update(&Settings::new().durable(true))
    }

    /// Changes its bounds, its attempts or the time to live of later messages, where `changes` has
    /// them. 0 removes a bound or the time to live.
    pub fn update(&self, changes: &Settings) -> Result<()> {
        self.connection()
            .call(&Request::Update { queue: self.handle(), settings: changes.clone().into() })?
            .done()
    }

    /// Holds delivery: consumers wait, while puts and the claims that there are go on.
    pub fn pause(&self) -> Result<()> {
        self.update(&Settings::new().paused(true))
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) -> Result<()> {
        self.update(&Settings::new().paused(false))
    }

    /// Undoes a [shutdown](Self::shutdown). Its registered producers count anew.
    pub fn reopen(&self) -> Result<()> {
        self.connection().call(&Request::Reopen { queue: self.handle() })?.done()
    }

    /// The queue of its dead letters: `NAME.dead`, or an anonymous one for an anonymous queue.
    ///
    /// Each has the headers `brokerd-reason` and `brokerd-attempts`.
    pub fn dead_letters(&self) -> Result<Self> {
        Self::open(self.connection(), &Request::DeadLetters { queue: self.handle() })
    }

    /// Moves the oldest `count` dead letters, or all, back with fresh attempts. Returns how many.
    pub fn requeue(&self, count: Option<u64>) -> Result<u64> {
        self.connection().call(&Request::Requeue { queue: self.handle(), count })?.value()
    }

    /// Marks the end of an epoch behind the messages put so far.
    ///
    /// Once those are finished, every consumer gets [`EpochEnd`](crate::ErrorKind::EpochEnd) once.
    /// No later message is delivered before that.
    pub fn end_epoch(&self) -> Result<()> {
        self.connection()
            .call(&Request::EndEpoch { queue: self.handle(), producer: None, timeout: None })?
            .done()
    }

    /// Registers a producer. The last one to finish shuts the queue down.
    ///
    /// If producers start at different times, set [`Settings::producers`](crate::Settings).
    pub fn producer(&self) -> Result<Producer> {
        let number =
            self.connection().call(&Request::Register { queue: self.handle() })?.value()?;
        Ok(Producer::new(Arc::clone(&self.shared.hold), number))
    }
}

impl Clone for Queue {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), cursor: self.marks_passed().into(), ..*self }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue")
            .field("name", &self.name())
            .field("handle", &self.handle().0)
            .finish()
    }
}
