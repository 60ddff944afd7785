//! The session's parts, sorting input into them, and the end of the connection.

use std::mem;

use brokerd_protocol::limits::MAX_FRAME_BYTES;
use brokerd_protocol::shared::spin::SpinPolicy;
use brokerd_protocol::wire::{PREFIX_BYTES, split_frame};
use brokerd_protocol::{Error, ErrorKind, Event, Request};
use rustix::time::{ClockId, clock_gettime};

use crate::Result;
use crate::connection::link::hung_up;
use crate::connection::parts::ahead::{Credits, Spares};
use crate::connection::parts::calling::{Calling, Failure};
use crate::connection::parts::direct_rings::DirectRings;
use crate::connection::parts::lanes::Lanes;
use crate::connection::parts::permits::Permits;
use crate::connection::parts::promises::SparePromises;
use crate::connection::parts::replies::Replies;
use crate::connection::parts::returns::Returns;
use crate::connection::parts::serving::Serving;
use crate::connection::parts::waiters::{Waiters, WakeUps};
use crate::connection::reply::{Opened, Receipt, Reply, refusal};
use crate::connection::transport::Transport;

/// How often a client that never has to wait looks whether the daemon is still there.
const LIVENESS_INTERVAL_NS: u64 = 100_000_000;

pub(crate) struct Session {
    pub(in crate::connection) transport: Transport,
    pub(in crate::connection) waiters: Waiters,
    pub(in crate::connection) daemon_spin: SpinPolicy,
    pub(in crate::connection) direct_ring_spin: SpinPolicy,
    pub(in crate::connection) has_event_loop: bool,
    pub(super) mailbox: Mailbox,
    pub(super) promises: SparePromises,
    /// What a take copies out of a direct ring.
    pub(super) scratch: Vec<u8>,
    /// The monotonic clock at the kernel's last tick before the lock was taken, in nanoseconds.
    pub(super) rough_time: u64,
    /// How many the daemon takes this program to have.
    pub(super) threads: u32,
    /// Whether sends were blocked when the lock was last let go.
    was_blocked: bool,
    last_id: u64,
    next_liveness_check: u64,
}

/// The parts that input goes to.
#[derive(Default)]
pub(super) struct Mailbox {
    pub replies: Replies,
    pub permits: Permits,
    pub lanes: Lanes,
    pub credits: Credits,
    pub spares: Spares,
    pub direct_rings: DirectRings,
    pub calling: Calling,
    pub serving: Serving,
    pub returns: Returns,
    pub receipts: Vec<Receipt>,
    pub warning: Option<String>,
    /// Why the daemon is about to hang up.
    farewell: Option<Error>,
}

impl Session {
    pub(in crate::connection) fn new(transport: Transport) -> Self {
        Self {
            transport,
            waiters: Waiters::default(),
            daemon_spin: SpinPolicy::default(),
            direct_ring_spin: SpinPolicy::default(),
            has_event_loop: false,
            mailbox: Mailbox::default(),
            promises: SparePromises::default(),
            scratch: Vec::new(),
            threads: 1,
            rough_time: 0,
            was_blocked: false,
            last_id: 0,
            next_liveness_check: 0,
        }
    }

    #[inline]
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    #[inline]
    pub fn ensure_open(&self) -> Result<()> {
        self.transport.ensure_open()
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.transport.is_open()
    }

    /// Whether requests go through a ring, which orders them before what other clients do later.
    #[inline]
    pub fn has_rings(&self) -> bool {
        self.transport.has_rings()
    }

    /// Whether a small frame would be sent at once. If not, there is a notice when it would.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.transport.make_room()
    }

    /// Whether every frame so far has reached the daemon's side.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        !self.transport.is_blocked()
    }

    #[inline]
    pub(super) fn send(&mut self, id: u64, request: &Request<'_>) -> Result<()> {
        self.transport.send(id, request).or_else(|error| self.fail_to_send(error))
    }

    /// Sends a request that is not answered.
    #[inline]
    pub fn tell(&mut self, request: &Request<'_>) -> Result<()> {
        self.send(0, request)
    }

    /// The same, for one that may take effect before what other clients have sent earlier.
    #[inline]
    pub fn tell_timeless(&mut self, request: &Request<'_>) -> Result<()> {
        self.transport.send_timeless(request).or_else(|error| self.fail_to_send(error))
    }

    #[cold]
    fn fail_to_send(&mut self, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Disconnected || !self.transport.is_open() {
            return Err(error);
        }
        self.end(error);
        self.ensure_open()
    }

    /// Whether frames wait for room, or answers are due for requests that have been given up.
    pub(in crate::connection) fn is_stalled(&self) -> bool {
        (self.transport.is_blocked() || self.mailbox.replies.has_overdue())
            && self.transport.is_open()
    }

    /// Sends and reads what a stalled daemon may by now have made possible.
    pub(in crate::connection) fn retry_stalled(&mut self) {
        if self.transport.is_open()
            && let Err(error) = self.transport.flush()
        {
            self.end(error);
        }
        self.catch_up();
    }

    /// Whether there may be more to do than to let go of the lock.
    #[inline]
    pub(in crate::connection) fn needs_announcing(&self) -> bool {
        self.waiters.has_wake_ups() | self.transport.is_blocked() | self.was_blocked
    }

    pub(in crate::connection) fn take_wake_ups(&mut self) -> WakeUps {
        let is_blocked = self.transport.is_blocked();
        self.waiters.notice_if(mem::replace(&mut self.was_blocked, is_blocked) && !is_blocked);
        self.waiters.take_wake_ups()
    }

    /// Credit and direct rings need no answer, so without this a dead daemon could go
    /// unnoticed.
    #[inline]
    pub(in crate::connection) fn check_liveness(&mut self) {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        self.rough_time = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        if self.rough_time >= self.next_liveness_check {
            self.next_liveness_check = self.rough_time + LIVENESS_INTERVAL_NS;
            if self.transport.is_open() && self.transport.has_hung_up() {
                self.end(hung_up());
            }
        }
    }

    /// Sorts what the ring has brought into the mailbox.
    #[inline]
    pub(in crate::connection) fn pump(&mut self) {
        match self.transport.read_ring() {
            Ok(false) => {}
            Ok(true) => self.sort_input(),
            Err(error) => self.close(error),
        }
    }

    /// Like [`pump`](Self::pump), but reads the socket first. Only while there is no leader.
    pub(in crate::connection) fn pump_socket(&mut self) {
        match self.transport.read_socket(self.has_event_loop) {
            Ok(()) => {
                self.sort_input();
                self.pump();
                self.listen_for_tasks();
            }
            Err(error) => self.end(error),
        }
    }

    /// Reads what has come, by either way, for a caller that never has to wait.
    #[inline]
    pub fn catch_up(&mut self) {
        if self.transport.is_on_socket() && !self.waiters.threads.has_leader() {
            self.pump_socket();
        } else {
            self.pump();
        }
    }

    /// Has the daemon's next frame make the socket readable, if any task waits.
    pub(in crate::connection) fn listen_for_tasks(&mut self) {
        while !self.waiters.tasks.is_empty() && !self.transport.await_events() {
            self.pump();
        }
    }

    fn sort_input(&mut self) {
        let Self { transport, waiters, mailbox, .. } = self;
        waiters.notify_threads();
        let (input, mut sorted) = (transport.input(), 0);
        mailbox.replies.note_input(input.len());
        let mut sort = || {
            while let Some(frame) = split_frame(&input[sorted..], MAX_FRAME_BYTES)? {
                sorted += PREFIX_BYTES + frame.len();
                let mut event = Event::Closed {};
                match (event.decode_in_place(frame)?, &mut event) {
                    (id, Event::Message(delivery)) => {
                        mailbox.lanes.receive(id, delivery, &mut mailbox.returns);
                        waiters.tasks.wake(id);
                    }
                    (_, &mut Event::Spare { block, ticket }) => {
                        mailbox.spares.receive(block, ticket)
                    }
                    (_, &mut Event::Credit { queue, end, size }) => {
                        mailbox.credits.receive(queue, end, size)
                    }
                    (0, &mut Event::Direct(access)) => mailbox.direct_rings.receive(access),
                    (id, _) => {
                        if !waiters.tasks.is_empty() {
                            waiters.tasks.wake(mailbox.calling.reader_of(id));
                        }
                        mailbox.receive(id, event, transport);
                        waiters.threads.wake_for_reply(id);
                    }
                }
            }
            Ok(())
        };
        let outcome = sort();
        transport.consume(sorted);
        match outcome {
            Ok(()) => mailbox.returns.send(transport),
            Err(error) => self.close(error),
        }
    }

    /// The daemon has hung up: reads what it sent last, which may say why.
    #[cold]
    fn end(&mut self, error: Error) {
        if self.transport.is_open() {
            self.transport.refuse_sends(error.clone());
        }
        let _ = self.transport.read_socket(false);
        let _ = self.transport.read_ring();
        self.sort_input();
        if let Some(reason) = self.mailbox.farewell.take() {
            let message = format!("the daemon has closed the connection: {reason}");
            self.transport.refuse_sends(Error::new(ErrorKind::Disconnected, message));
        }
        self.close(error);
    }

    /// Makes every waiting and later call fail. Only the replies that have come can still be taken.
    #[cold]
    pub(in crate::connection) fn close(&mut self, error: Error) {
        self.transport.shut_down();
        if self.transport.is_open() {
            self.transport.refuse_sends(error);
        }
        self.waiters.notify_all();
        let Mailbox { replies, permits, .. } = mem::take(&mut self.mailbox);
        (self.mailbox.replies, self.mailbox.permits) = (replies, permits);
    }
}

impl Mailbox {
    /// Routes an event that is not one of a stream's.
    fn receive(&mut self, id: u64, event: Event<'_>, transport: &Transport) {
        let reply = match event {
            Event::Closed {} => return self.lanes.close(id),
            Event::Warning { message } => return self.warning = Some(message.into()),
            Event::Budget { bytes } => return transport.set_budget(bytes),
            Event::Receipt { receipt, fate } => {
                return self.receipts.push(Receipt { number: receipt, fate });
            }
            Event::Called(called) => {
                if !self.serving.receive_call(id, &called) {
                    self.give_back_call(id, called.call, transport);
                }
                return;
            }
            Event::Room { call, items, bytes } => {
                return self.serving.receive_room(call, items, bytes);
            }
            Event::Cancelled { call, reason } => {
                return self.serving.receive_cancellation(call, reason);
            }
            Event::Expired { handler, sequence } => {
                return self.serving.receive_expiry(handler, sequence);
            }
            Event::Response(mut delivery) => return self.calling.receive(id, &mut delivery),
            Event::Raised { message, detail } => {
                let error = Error::new(ErrorKind::HandlerFailed, message);
                return self.calling.end(id, Err(Failure { error, detail: detail.into() }));
            }
            Event::Failed { .. } if id == 0 => return self.farewell = Some(refusal(&event)),
            Event::Failed { cursor, count, .. } => {
                Reply::Failed { error: refusal(&event).with_count(count as usize), cursor }
            }
            Event::Done { value } => Reply::Done(value),
            Event::Opened { handle, name, cursor, subscription, ignores_priority } => {
                let name = name.map(Into::into);
                Reply::Opened(Opened { handle, name, cursor, subscription, ignores_priority })
            }
            Event::Blocks { blocks } => Reply::Blocks(blocks),
            Event::Refs { handles } => Reply::Refs(handles),
            Event::Ready { positions } => Reply::Ready(positions),
            Event::Report { map } => Reply::Report(map.0.to_vec()),
            Event::Offered {} => Reply::Offered,
            Event::Direct(access) => {
                self.direct_rings.receive(access);
                Reply::DirectRing
            }
            _ => Reply::Failed { error: refusal(&event), cursor: None },
        };
        self.permits.settle(id);
        if self.calling.has(id) {
            self.calling.end(id, reply.done().map_err(Failure::from));
        } else {
            self.replies.receive(id, reply, &mut self.returns);
        }
    }

    /// Returns a call that an accept has brought and nobody took. An offer needs no returning, and
    /// by now the call may have gone to another accept of ours.
    pub fn give_back_call(&mut self, accept: u64, call: u64, transport: &Transport) {
        if transport.went_over_socket(accept) {
            self.returns.push(Request::GiveUp { call, begun: false });
        }
    }
}
