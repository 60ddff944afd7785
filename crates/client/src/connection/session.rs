//! Everything that happens under the connection's lock. None of it waits for an answer.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use brokerd_protocol::limits::{MAX_FRAME_BYTES, MAX_LIGHT_BYTES};
use brokerd_protocol::shared::patience::Patience;
use brokerd_protocol::shared::ticket::Word;
use brokerd_protocol::wire::{PREFIX_BYTES, split_frame};
use brokerd_protocol::{Block, Error, ErrorKind, Event, Get, Handle, Post, Request, Ticket};
use rustix::time::{ClockId, clock_gettime};

use super::followers::Followers;
use super::mailbox::{Contents, Mailbox, Mode, Parcel, Reply, undo_for};
use super::tasks::{NOTICES, Tasks, Watch};
use super::timeouts::{Expiry, Timeouts};
use super::transport::{Buffers, Transport, hung_up};
use crate::arena::Arena;
use crate::{Receipt, Result};

/// How often a client that never has to wait looks whether the daemon is still there.
const LIVENESS_INTERVAL_NS: u64 = 100_000_000;

#[derive(Default)]
pub(super) struct State {
    pub buffers: Buffers,
    pub mailbox: Mailbox,
    pub promises: super::promises::Stock,
    pub closed: Option<Error>,
    /// Whether a thread is waiting on the socket. While one is, only it reads the socket.
    pub has_leader: bool,
    /// Whether an event loop has found the socket readable, and left the reading to the leader.
    pub is_readable: bool,
    pub followers: Followers,
    pub tasks: Tasks,
    /// What the last look has found missing.
    pub watch: Watch,
    pub has_event_loop: bool,
    /// When the event loop's timer runs out.
    pub timer: Option<Instant>,
    pub timeouts: Timeouts,
    /// Whether sends were blocked when the lock was last let go.
    pub was_blocked: bool,
    /// Whether a thread is waiting for the end of a [stall](super::stall).
    pub has_helper: bool,
    /// Whether something has happened that the waiters for notices, and all threads, must hear of.
    pub has_news: bool,
    /// The same, where the tasks that it concerns have been picked already.
    pub has_input: bool,
    pub patience: Patience,
    pub direct_ring_patience: Patience,
    /// The monotonic clock at the kernel's last tick before the lock was taken, in nanoseconds.
    pub rough_time: u64,
    last_id: u64,
    next_liveness_check: u64,
}

pub(crate) struct Session<'c> {
    pub(super) transport: &'c Transport,
    pub(super) arena: &'c Arena,
    pub(super) state: &'c mut State,
}

/// What a look at the messages sent ahead found.
pub(crate) enum Ahead {
    Taken,
    /// The daemon has to be asked.
    Ask,
}

impl Session<'_> {
    /// Sends a request that is not answered.
    #[inline]
    pub fn tell(&mut self, request: &Request<'_>) -> Result<()> {
        self.send(0, request)
    }

    /// The same, for one that may take effect before what other clients have sent earlier.
    #[inline]
    pub fn tell_timeless(&mut self, request: &Request<'_>) -> Result<()> {
        self.ensure_open()?;
        let sent = self.transport.send_timeless(&mut self.state.buffers, request);
        sent.or_else(|error| self.fail_to_send(error))
    }

    /// Sends a request, and returns the id under which its answer will be kept.
    pub fn ask(&mut self, request: &Request<'_>) -> Result<u64> {
        let id = self.next_id();
        self.send(id, request)?;
        self.expect_reply(id, request);
        if matches!(request, Request::Get(_) | Request::Peek { .. } | Request::Fetch { .. }) {
            self.state.mailbox.lanes.insert(id, VecDeque::new());
        }
        Ok(id)
    }

    /// [`ask`](Self::ask) for a request that has no timeout of its own, and cannot be withdrawn.
    pub fn ask_within(&mut self, request: &Request<'_>, timeout: Option<Duration>) -> Result<u64> {
        let id = self.ask(request)?;
        self.state.timeouts.limit(id, timeout, Expiry::Fail(ErrorKind::OutcomeUnknown));
        Ok(id)
    }

    fn expect_reply(&mut self, id: u64, request: &Request<'_>) {
        self.state.mailbox.replies.insert(id, None);
        self.state.mailbox.undos.extend(undo_for(request).map(|undo| (id, undo)));
        self.state.timeouts.start(id, request);
    }

    pub(super) fn reply(&mut self, id: u64) -> Option<Reply> {
        self.watch(id);
        if self.state.mailbox.replies.get(&id)?.is_none()
            && let Some(stand_in) = self.expire(id)
        {
            return Some(stand_in);
        }
        let reply = self.state.mailbox.replies.get_mut(&id)?.take()?;
        self.state.mailbox.replies.remove(&id);
        self.state.mailbox.undos.remove(&id);
        self.state.timeouts.stop(id);
        Some(reply)
    }

    /// Says what a look depends on. One that names nothing is repeated after each notice.
    #[inline]
    pub(super) fn watch(&mut self, subject: u64) {
        self.state.watch.subject = subject;
    }

    /// Has a look that names its subject repeated after each notice too.
    pub fn watch_notices(&mut self) {
        self.state.watch.heeds_notices = true;
    }

    /// Has those who wait for `subject` look again.
    pub(super) fn notify(&mut self, subject: u64) {
        self.state.tasks.wake(subject);
        self.state.has_input = true;
    }

    pub(super) fn wake_due(&mut self, now: Instant) {
        self.state.tasks.wake_due(now);
        self.state.has_input |= !self.state.tasks.woken.is_empty();
    }

    /// Whether a small frame would be sent at once. If not, there is a notice when it would.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.transport.make_room(&mut self.state.buffers)
    }

    /// Whether requests go through a ring, which orders them before what other clients do later.
    #[inline]
    pub fn has_rings(&self) -> bool {
        self.transport.request_ring(&self.state.buffers).is_some()
    }

    /// Whether every frame so far has reached the daemon's side.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        !self.state.buffers.is_blocked
    }

    pub(super) fn flush(&mut self) {
        if self.state.closed.is_none()
            && let Err(error) = self.transport.flush(&mut self.state.buffers)
        {
            self.end(error);
        }
    }

    pub(super) fn abandon(&mut self, id: u64) {
        self.state.timeouts.stop(id);
        self.state.mailbox.abandon(id);
        self.send_returns();
    }

    /// Sends a put, on credit if there is any. Otherwise returns the id of the answer to wait for.
    #[inline(always)]
    pub fn put(&mut self, request: &mut Request<'_>) -> Result<Option<u64>> {
        let (id, mut on_credit) = (self.next_id(), None);
        match request {
            Request::Put { queue, post, ticket, timeout, .. } => {
                // A put on credit returns at once, so all of it must be in the ring by then.
                if self.make_room() {
                    on_credit = self.credit_for(*queue, post).or_else(|| {
                        self.pump();
                        self.credit_for(*queue, post).filter(|_| self.make_room())
                    });
                }
                *ticket = on_credit.or_else(|| timeout.and_then(|_| self.issue_permit(id, 1)));
            }
            Request::PutMany { posts, ticket, timeout: Some(_), .. } => {
                *ticket = self.issue_permit(id, posts.len() as u64);
            }
            _ => {}
        }
        // Publish first: then a put whose ticket is taken arrives even if this process stops.
        self.send(id, request).inspect_err(|_| self.state.timeouts.settle(id))?;
        // If the rings turned out to be closed, it has gone without its ticket.
        if on_credit.is_some_and(|ticket| self.has_rings() && self.take_ticket(ticket)) {
            return Ok(None);
        }
        self.expect_reply(id, request);
        Ok(Some(id))
    }

    #[inline]
    fn credit_for(&self, queue: Handle, post: &Post<'_>) -> Option<Ticket> {
        let credit = self.state.mailbox.credits.get(&queue)?;
        let count = self.word(credit.end)?.count();
        // A put on credit is not answered, and a contained handle may turn out to be stale.
        let covered =
            post.size() <= credit.size && post.weight() <= MAX_LIGHT_BYTES && post.refs.is_empty();
        (covered && count < credit.end.count()).then(|| Ticket::new(credit.end.index(), count))
    }

    /// Takes a block that was loaned ahead, if one is of about the right size.
    #[inline]
    pub fn take_spare(&mut self, len: u64) -> Option<Block> {
        self.take_known_spare(len).or_else(|| {
            self.pump();
            self.take_known_spare(len)
        })
    }

    #[inline]
    fn take_known_spare(&mut self, len: u64) -> Option<Block> {
        let region = self.transport.region.as_ref()?;
        let sizes = len..=len.saturating_add(len / 4 + 64);
        for (_, stock) in self.state.mailbox.spares.range_mut(sizes) {
            while let Some((block, ticket)) = stock.pop_front() {
                if region.word(ticket.index()).take(ticket.count(), 1).is_some() {
                    return Some(Block { len, ..block });
                }
            }
        }
        None
    }

    /// The next message that `queue` has sent ahead, if it is here already. This is the hot path.
    #[inline(always)]
    pub fn take_next_ahead<T>(
        &mut self,
        queue: Handle,
        mode: Mode,
        adopt: impl FnOnce(&mut Parcel) -> T,
    ) -> Option<T> {
        let mailbox = &mut self.state.mailbox;
        let &(lane, _) = mailbox.ahead.get(&queue).filter(|ahead| ahead.1 == mode)?;
        let parcels = mailbox.lanes.get_mut(&lane)?;
        let (ticket, report) =
            parcels.front().and_then(|next| Some((next.ticket?, next.report)))?;
        let taken = self.transport.region.as_ref()?.word(ticket.index()).take(ticket.count(), 1)?;
        if report || taken.watched {
            // The message is ours even if the daemon has gone.
            let _ = self.transport.send_timeless(&mut self.state.buffers, &Request::Took { lane });
        }
        let adopted = adopt(parcels.front_mut()?);
        parcels.pop_front();
        if let Some(Parcel { contents: Contents::Block(next), .. }) = parcels.front() {
            self.arena.fetch_for_reading(next);
        }
        Some(adopted)
    }

    /// Serves `get` from the messages sent ahead. `None` means that they are worth waiting for.
    #[inline]
    pub fn take_ahead(&mut self, get: &Get, sink: &mut impl FnMut(Parcel)) -> Option<Ahead> {
        let mailbox = &self.state.mailbox;
        let wanted = get.count.unwrap_or(1) as usize;
        let mode = Mode { claim: get.claim, cursor: get.cursor };
        let Some(&(lane, _)) = mailbox.ahead.get(&get.queue).filter(|ahead| ahead.1 == mode) else {
            return Some(Ahead::Ask);
        };
        let known = |session: &Self| session.state.mailbox.lanes.get(&lane).map(VecDeque::len);
        if known(self).is_some_and(|len| len < wanted) {
            self.pump();
        }
        match known(self) {
            Some(len) if len >= wanted && self.take(lane, wanted, sink) => Some(Ahead::Taken),
            // Only the daemon can say "empty", or that a short batch is all there is.
            // A second task asks too, or each message would wake them all.
            Some(0)
                if wanted == 1
                    && get.timeout.is_none()
                    && self.state.tasks.first_on(lane).is_none() =>
            {
                self.watch(lane);
                None
            }
            _ => Some(Ahead::Ask),
        }
    }

    /// Takes the messages with which the daemon answered `get`, unless it has taken them back.
    pub fn take_offered(
        &mut self,
        get: &Get,
        lane: u64,
        ahead: bool,
        sink: &mut impl FnMut(Parcel),
    ) -> bool {
        if ahead && self.state.mailbox.lanes.contains_key(&lane) {
            let mode = Mode { claim: get.claim, cursor: get.cursor };
            self.state.mailbox.ahead.insert(get.queue, (lane, mode));
        }
        self.take(lane, get.count.unwrap_or(1) as usize, sink)
    }

    /// Takes up to `wanted` messages of a lane, all at once.
    #[inline]
    pub fn take(&mut self, lane: u64, wanted: usize, sink: &mut impl FnMut(Parcel)) -> bool {
        let Some(parcels) = self.state.mailbox.lanes.get_mut(&lane) else { return false };
        let Some(first) = parcels.front() else { return false };
        let len = wanted.min(parcels.len());
        let mut report = false;
        if let (Some(ticket), Some(region)) = (first.ticket, &self.transport.region) {
            let Some(taken) = region.word(ticket.index()).take(ticket.count(), len as u64) else {
                self.state.mailbox.lanes.remove(&lane);
                return false;
            };
            report = taken.watched;
        }
        for parcel in std::iter::from_fn(|| parcels.pop_front()).take(len) {
            report |= parcel.report;
            sink(parcel);
        }
        if report {
            // The messages are ours even if the daemon has gone.
            let _ = self.tell_timeless(&Request::Took { lane });
        }
        true
    }

    /// Gives back the messages that `queue` has sent ahead.
    pub fn close_lane_ahead(&mut self, queue: Handle) {
        self.state.mailbox.close_lane_ahead(queue);
        self.send_returns();
    }

    /// Forgets a queue whose handle is being dropped.
    pub fn forget(&mut self, queue: Handle) {
        self.state.mailbox.credits.remove(&queue);
        self.state.mailbox.passes.remove(&queue);
        self.close_lane_ahead(queue);
    }

    #[inline]
    fn word(&self, ticket: Ticket) -> Option<&Word> {
        self.transport.region.as_ref().map(|region| region.word(ticket.index()))
    }

    #[inline]
    fn take_ticket(&self, ticket: Ticket) -> bool {
        self.word(ticket).and_then(|word| word.take(ticket.count(), 1)).is_some()
    }

    #[inline]
    pub(crate) fn next_id(&mut self) -> u64 {
        self.state.last_id += 1;
        self.state.last_id
    }

    #[inline]
    pub(super) fn send(&mut self, id: u64, request: &Request<'_>) -> Result<()> {
        self.ensure_open()?;
        let sent = self.transport.send(&mut self.state.buffers, id, request);
        sent.or_else(|error| self.fail_to_send(error))
    }

    #[cold]
    fn fail_to_send(&mut self, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Disconnected {
            return Err(error);
        }
        self.end(error);
        self.ensure_open()
    }

    pub(super) fn send_returns(&mut self) {
        for request in mem::take(&mut self.state.mailbox.returns) {
            let _ = self.tell(&request);
        }
    }

    pub fn take_receipts(&mut self) -> Option<Vec<Receipt>> {
        Some(mem::take(&mut self.state.mailbox.receipts)).filter(|all| !all.is_empty())
    }

    #[inline]
    pub fn ensure_open(&self) -> Result<()> {
        self.state.closed.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Credit, look-ahead and direct rings need no answer, so without this a dead daemon could go
    /// unnoticed.
    #[inline]
    pub(super) fn check_liveness(&mut self) {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        self.state.rough_time = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        if self.state.rough_time >= self.state.next_liveness_check {
            self.state.next_liveness_check = self.state.rough_time + LIVENESS_INTERVAL_NS;
            if self.state.closed.is_none() && self.transport.has_hung_up(Duration::ZERO) {
                self.end(hung_up());
            }
        }
    }

    /// Sorts what the ring has brought into the mailbox.
    #[inline]
    pub(super) fn pump(&mut self) {
        match self.transport.read_ring(&mut self.state.buffers) {
            Ok(false) => {}
            Ok(true) => self.sort_input(),
            Err(error) => self.close(error),
        }
    }

    /// Like [`pump`](Self::pump), but reads the socket first. Only while there is no leader.
    pub(super) fn pump_socket(&mut self) {
        match self.transport.read_socket(&mut self.state.buffers, self.state.has_event_loop) {
            Ok(()) => {
                self.sort_input();
                self.pump();
                self.listen_for_tasks();
            }
            Err(error) => self.end(error),
        }
    }

    fn sort_input(&mut self) {
        self.state.has_input = true;
        let State { buffers, mailbox, followers, tasks, timeouts, .. } = &mut *self.state;
        mailbox.serving.first_on_socket = buffers.first_on_socket;
        timeouts.note_input(buffers.input.len());
        let mut sorted = 0;
        let mut sort = || {
            while let Some(frame) = split_frame(&buffers.input[sorted..], MAX_FRAME_BYTES)? {
                sorted += PREFIX_BYTES + frame.len();
                let mut event = Event::Closed {};
                match (event.decode_in_place(frame)?, &mut event) {
                    (id, Event::Message(delivery)) => {
                        mailbox.receive_message(id, delivery);
                        tasks.wake(id);
                    }
                    (_, &mut Event::Spare { block, ticket }) => {
                        mailbox.receive_spare(block, ticket)
                    }
                    (_, Event::Credit { .. }) => mailbox.receive(NOTICES, event),
                    (id, _) => {
                        if !tasks.is_empty() {
                            tasks.wake(mailbox.calling.reader_of(id));
                        }
                        mailbox.receive(id, event);
                        timeouts.settle(id);
                        followers.tell_of_reply(id);
                    }
                }
            }
            Ok(())
        };
        let outcome = sort();
        buffers.consume(sorted);
        match outcome {
            Ok(()) => self.send_returns(),
            Err(error) => self.close(error),
        }
    }

    /// The daemon has hung up: reads its last words, which may say why.
    #[cold]
    fn end(&mut self, error: Error) {
        self.state.closed.get_or_insert(error.clone());
        let _ = self.transport.read_socket(&mut self.state.buffers, false);
        let _ = self.transport.read_ring(&mut self.state.buffers);
        self.sort_input();
        if let Some(reason) = self.state.mailbox.farewell.take() {
            let message = format!("the daemon has closed the connection: {reason}");
            self.state.closed = Some(Error::new(ErrorKind::Disconnected, message));
        }
        self.close(error);
    }

    /// Makes every waiting and later call fail.
    #[cold]
    pub(super) fn close(&mut self, error: Error) {
        self.transport.shut_down();
        let State { closed, mailbox, has_news, followers, tasks, .. } = &mut *self.state;
        tasks.wake_all();
        followers.tell_all();
        closed.get_or_insert(error);
        *mailbox = Mailbox { replies: mem::take(&mut mailbox.replies), ..Mailbox::default() };
        *has_news = true;
    }
}
