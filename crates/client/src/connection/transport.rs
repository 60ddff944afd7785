//! Moves frames to and from the daemon, over the rings if there are any, else over the socket.
//!
//! In an upgrade the daemon may close the rings. Each direction then moves to the socket by itself:
//! requests when a write finds the ring closed, and events at the byte [`END_OF_RINGS`].

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brokerd_protocol::limits::{MAX_FRAME_BYTES, MAX_LIGHT_BYTES};
use brokerd_protocol::shared::region::{Region, SharedRing};
use brokerd_protocol::shared::ring::{Reader, RingError, Writer};
use brokerd_protocol::shared::ticket::Word;
use brokerd_protocol::shared::{END_OF_RINGS, STAMP_BYTES, WAKE_CLIENT, now, permit};
use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Error, Handle, Request, Ticket, error};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::link::{Link, hung_up};
use crate::Result;

/// Buffers that one large frame has grown past this are not kept.
const KEPT_BUFFER_BYTES: usize = 1 << 20;

/// A full ring is the daemon's to empty: yield to it this often, then look once a millisecond.
const YIELDS_ON_A_FULL_RING: u32 = 64;

/// A send holds the lock, so it waits no longer than this for a daemon that reads nothing.
const STALL: Duration = Duration::from_millis(100);

/// Room for any acknowledgement, and any put on credit.
const SMALL_FRAME_BYTES: usize = MAX_LIGHT_BYTES + 256;

pub(crate) struct Transport {
    link: Arc<Link>,
    /// What to add to our clock to get the daemon's.
    clock_offset: i64,
    /// Why nothing more can be sent.
    closed: Option<Error>,
    reader: Reader,
    input: Vec<u8>,
    writer: Writer,
    /// The frame that is being sent.
    output: Vec<u8>,
    /// Whether the daemon has stopped making room. Sends then go to `unsent` without a wait.
    is_blocked: bool,
    /// Whole frames, of which the first `sent_of_first` bytes have gone.
    unsent: VecDeque<Vec<u8>>,
    sent_of_first: usize,
    /// Whether requests have moved from their ring to the socket.
    has_left_requests: bool,
    /// Whether events have.
    has_left_events: bool,
    /// How much of a repeated welcome has yet to come.
    welcome_left: usize,
    /// The id of the first request that has gone over the socket.
    first_on_socket: Option<u64>,
}

/// How long a writer has waited for room.
#[derive(Default)]
struct Stall {
    pauses: u32,
    since: Option<Instant>,
}

impl Transport {
    pub(super) fn new(link: Arc<Link>, clock_offset: i64) -> Self {
        Self {
            link,
            clock_offset,
            closed: None,
            reader: Reader::default(),
            input: Vec::new(),
            writer: Writer::default(),
            output: Vec::new(),
            is_blocked: false,
            unsent: VecDeque::new(),
            sent_of_first: 0,
            has_left_requests: false,
            has_left_events: false,
            welcome_left: 0,
            first_on_socket: None,
        }
    }

    /// What the daemon's clock reads at this time of ours.
    #[inline]
    pub fn daemon_time(&self, time: u64) -> u64 {
        time.wrapping_add_signed(self.clock_offset)
    }

    pub fn set_budget(&self, bytes: u64) {
        self.link.budget.store(bytes, std::sync::atomic::Ordering::Relaxed);
    }

    #[inline]
    pub fn region(&self) -> Option<&Region> {
        self.link.region.as_ref()
    }

    #[inline]
    pub fn word(&self, ticket: Ticket) -> Option<&Word> {
        self.region().map(|region| region.word(ticket.index()))
    }

    /// Takes `len` tickets from `first` on, unless the daemon has taken them back.
    #[inline]
    pub fn take_tickets(&self, first: Ticket, len: u64) -> bool {
        self.word(first).is_some_and(|word| word.take(first.count(), len))
    }

    /// The ring that carries requests, unless the socket does.
    #[inline]
    fn request_ring(&self) -> Option<&SharedRing> {
        self.region().filter(|_| !self.has_left_requests).map(Region::requests)
    }

    #[inline]
    pub fn has_rings(&self) -> bool {
        self.request_ring().is_some()
    }

    /// Whether events may be coming over the socket.
    #[inline]
    pub fn is_on_socket(&self) -> bool {
        self.request_ring().is_none_or(|ring| self.writer.is_closed(ring))
    }

    /// Whether the request with this id went over the socket, where no answer is a mere offer.
    pub fn went_over_socket(&self, id: u64) -> bool {
        self.first_on_socket.is_some_and(|first| first <= id)
    }

    /// Whether frames wait for room.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.closed.is_none()
    }

    #[inline]
    pub fn ensure_open(&self) -> Result<()> {
        self.closed.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Has every later send fail with `error`. What has come can still be read.
    pub fn refuse_sends(&mut self, error: Error) {
        self.closed = Some(error);
    }

    pub fn shut_down(&self) {
        self.link.shut_down();
    }

    pub fn has_hung_up(&self) -> bool {
        self.link.has_hung_up(Duration::ZERO)
    }

    #[inline]
    pub fn send(&mut self, id: u64, request: &Request<'_>) -> Result<()> {
        self.send_stamped(self.daemon_time(now()), id, request)
    }

    /// For a request without an answer, where nobody could tell if it took effect too early. It
    /// spares a reading of the clock, which would cost as much as the rest.
    #[inline]
    pub fn send_timeless(&mut self, request: &Request<'_>) -> Result<()> {
        self.send_stamped(0, 0, request)
    }

    /// Sends a request that is not answered. If the daemon has gone, the next wait finds that out.
    pub fn tell(&mut self, request: &Request<'_>) {
        let _ = self.send(0, request);
    }

    fn send_stamped(&mut self, stamp: u64, id: u64, request: &Request<'_>) -> Result<()> {
        self.ensure_open()?;
        self.output.clear();
        self.output.shrink_to(KEPT_BUFFER_BYTES);
        let header = if self.has_rings() {
            self.output.extend_from_slice(&stamp.to_le_bytes());
            request.encode(id, &mut self.output);
            STAMP_BYTES + PREFIX_BYTES
        } else {
            self.encode_for_socket(id, request);
            PREFIX_BYTES
        };
        let len = self.output.len().saturating_sub(header);
        if len > MAX_FRAME_BYTES {
            return Err(error!(
                Limit,
                "a request of {len} bytes is over the limit of {MAX_FRAME_BYTES}"
            ));
        }
        if self.is_blocked {
            self.unsent.push_back(self.output.clone());
            return self.flush();
        }
        match write(&self.link, self.has_left_requests, &mut self.writer, &self.output)? {
            Some(sent) if sent == self.output.len() => Ok(()),
            sent => self.keep_unsent(sent),
        }
    }

    /// The output has been sent only in part, or has found the ring closed.
    #[cold]
    fn keep_unsent(&mut self, sent: Option<usize>) -> Result<()> {
        self.unsent.push_back(mem::take(&mut self.output));
        (self.is_blocked, self.sent_of_first) = (true, sent.unwrap_or(0));
        if sent.is_some() { Ok(()) } else { self.leave_request_ring().and_then(|()| self.flush()) }
    }

    /// Appends a request to the output, without all that only a daemon with our rings understands.
    #[inline(never)]
    fn encode_for_socket(&mut self, id: u64, request: &Request<'_>) {
        let mut request = request.clone();
        if let Request::Put { or_direct, .. } = &mut request {
            *or_direct = false;
        }
        match &mut request {
            Request::Took { .. }
            | Request::CloseDirect { .. }
            | Request::Moved { .. }
            | Request::Crowded { .. } => return,
            // Without tickets, only a claim can be given back if the caller stops waiting.
            Request::Get(get) => get.claim = true,
            Request::Put { queue, ticket, .. } | Request::PutMany { queue, ticket, .. } => {
                if let (Some(ticket), Some(region)) = (ticket.take(), self.region())
                    && permit::is_permit(ticket)
                    && let (word, count) = (region.word(ticket.index()), ticket.count())
                    && !permit::advance(word, count, permit::voided(count))
                {
                    // It has been withdrawn, so it must fail. It still has to take over its loans.
                    *queue = Handle(0);
                }
            }
            _ => {}
        }
        self.first_on_socket = self.first_on_socket.or(Some(id).filter(|&id| id != 0));
        request.encode(id, &mut self.output);
    }

    /// The daemon drops a frame that the closed ring has only a part of, so that one is sent anew.
    #[cold]
    fn leave_request_ring(&mut self) -> Result<()> {
        (self.has_left_requests, self.sent_of_first) = (true, 0);
        for frame in mem::take(&mut self.unsent) {
            let (id, request) = Request::decode(&frame[STAMP_BYTES + PREFIX_BYTES..]);
            self.output.clear();
            self.encode_for_socket(id, &request?);
            self.unsent.push_back(mem::take(&mut self.output));
        }
        Ok(())
    }

    /// Sends what has found no room, if the daemon has gone on.
    #[cold]
    pub fn flush(&mut self) -> Result<()> {
        while self.is_blocked && self.has_room() {
            if let Some(frame) = self.unsent.front() {
                let rest = &frame[self.sent_of_first..];
                match write(&self.link, self.has_left_requests, &mut self.writer, rest)? {
                    None => self.leave_request_ring()?,
                    Some(sent) if sent < rest.len() => {
                        self.sent_of_first += sent;
                        break;
                    }
                    Some(_) => (_, self.sent_of_first) = (self.unsent.pop_front(), 0),
                }
            }
            if self.unsent.is_empty() {
                (self.unsent, self.is_blocked) = (VecDeque::new(), false);
            }
        }
        Ok(())
    }

    /// Whether a small frame can now be sent whole. It waits as long as a send would.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        let mut stall = Stall::default();
        while !self.is_blocked && self.has_rings() && !self.has_room() {
            self.is_blocked = !stall.pause(&self.link, true).unwrap_or(false);
        }
        !self.is_blocked
    }

    #[inline]
    fn has_room(&self) -> bool {
        match self.request_ring() {
            Some(ring) => self.writer.has_room(ring, SMALL_FRAME_BYTES),
            None => self.link.poll(PollFlags::OUT, Some(Duration::ZERO)),
        }
    }

    /// What has come and has not been [consumed](Self::consume).
    #[inline]
    pub fn input(&self) -> &[u8] {
        &self.input
    }

    pub fn consume(&mut self, len: usize) {
        self.input.drain(..len);
        self.input.shrink_to(KEPT_BUFFER_BYTES.max(2 * self.input.len()));
    }

    /// A copy of the reader, to watch the ring of events without the lock, while there is that
    /// ring.
    pub fn event_reader(&self) -> Option<Reader> {
        (self.region().is_some() && !self.has_left_events).then_some(self.reader)
    }

    /// Has the daemon's next event make the socket readable. False if one is in the ring already.
    pub fn await_events(&self) -> bool {
        self.region().is_none_or(|region| self.reader.await_bytes(region.events()))
    }

    /// Moves what the ring holds to the input, and says whether there was anything.
    #[inline]
    pub fn read_ring(&mut self) -> Result<bool> {
        let Some(region) = &self.link.region else { return Ok(false) };
        let moved = self.reader.read(region.events(), &mut self.input).map_err(|_| hung_up())?;
        // Once requests use the socket, a wake-up could land in the middle of one.
        if moved.wake_peer && !self.has_left_requests {
            // If the daemon has gone, the socket will tell, and this input may say why.
            let _ = self.link.wake_daemon();
        }
        Ok(moved.len > 0)
    }

    /// Empties the socket: of wake-ups while there are rings, and else of frames.
    ///
    /// A hang-up may lie behind a short read. An event loop that is told only of changes would
    /// never hear of it again, so for one this goes on `until_dry`.
    pub fn read_socket(&mut self, until_dry: bool) -> Result<()> {
        loop {
            let before = self.input.len();
            self.input.reserve(4096);
            let (room, spare) = (self.input.capacity() - before, spare_capacity(&mut self.input));
            let received = net::recv(&self.link.socket, spare, RecvFlags::DONTWAIT);
            if self.event_reader().is_some() {
                self.drop_wake_ups(before)?;
            }
            match received {
                Ok((0, _)) => return Err(hung_up()),
                Ok((len, _)) if len == room || until_dry => {}
                Ok(_) | Err(Errno::AGAIN) => return Ok(()),
                Err(_) => return Err(hung_up()),
            }
        }
    }

    /// Drops the input from `start` on. If the rings end there, the rest of the ring takes its
    /// place.
    fn drop_wake_ups(&mut self, start: usize) -> Result<()> {
        let end = self.input[start..].iter().position(|&byte| {
            let is_end = self.welcome_left == 0 && byte == END_OF_RINGS;
            self.welcome_left = match (self.welcome_left, byte) {
                (0, WAKE_CLIENT | END_OF_RINGS) => 0,
                // A daemon that takes over cannot know whether the last one has sent our welcome, and
                // sends it again. Its length fits in the first byte.
                (0, len) => PREFIX_BYTES - 1 + usize::from(len),
                (left, _) => left - 1,
            };
            is_end
        });
        let frames = end.map(|end| self.input.split_off(start + end + 1));
        self.input.truncate(start);
        if let Some(frames) = frames {
            self.has_left_events = true;
            self.read_ring()?;
            self.input.extend(frames);
        }
        Ok(())
    }
}

/// Writes for as long as the daemon makes room. Says how much that was, or `None` if the ring has
/// been closed.
#[inline]
fn write(
    link: &Link,
    has_left_ring: bool,
    writer: &mut Writer,
    bytes: &[u8],
) -> Result<Option<usize>> {
    let ring = link.region.as_ref().filter(|_| !has_left_ring).map(Region::requests);
    let (mut sent, mut stall) = (0, Stall::default());
    loop {
        let len = match ring.map(|ring| writer.write(ring, &bytes[sent..])) {
            None => link.send(&bytes[sent..])?,
            Some(Ok(moved)) if moved.wake_peer => link.wake_daemon().map(|()| moved.len)?,
            Some(Ok(moved)) => moved.len,
            Some(Err(RingError::Closed)) => return Ok(None),
            Some(Err(RingError::Corrupt)) => return Err(hung_up()),
        };
        sent += len;
        if len > 0 {
            stall = Stall::default();
        }
        if sent == bytes.len() || !stall.pause(link, ring.is_some())? {
            return Ok(Some(sent));
        }
    }
}

impl Stall {
    /// Gives the daemon a moment to make room. False once it has had long enough.
    #[cold]
    fn pause(&mut self, link: &Link, is_for_ring: bool) -> Result<bool> {
        self.pauses += 1;
        if is_for_ring && self.pauses < YIELDS_ON_A_FULL_RING {
            std::thread::yield_now();
            return Ok(true);
        }
        let since = *self.since.get_or_insert_with(Instant::now);
        if !is_for_ring {
            link.poll(PollFlags::OUT, Some(Duration::from_millis(1)));
        } else if link.has_hung_up(Duration::from_millis(1)) {
            return Err(hung_up());
        }
        Ok(since.elapsed() < STALL)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use brokerd_protocol::Event;

    use super::*;

    #[test]
    fn a_repeated_welcome_is_not_taken_for_the_end_of_the_rings() {
        let (ours, mut daemon) = UnixStream::pair().unwrap();
        let link = Link {
            socket: ours.into(),
            region: Some(Region::create().unwrap().0),
            budget: 0.into(),
        };
        let (mut transport, mut bytes) = (Transport::new(Arc::new(link), 0), vec![WAKE_CLIENT]);
        Event::Welcome { version: 1, identity: 1, client: 1, budget: 1, clock: 1 }
            .encode(1, &mut bytes);
        for byte in bytes.into_iter().chain([WAKE_CLIENT, END_OF_RINGS, 7]) {
            daemon.write_all(&[byte]).unwrap();
            transport.read_socket(false).unwrap();
        }
        assert_eq!(transport.input(), [7]);
    }
}
