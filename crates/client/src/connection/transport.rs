//! Moves frames to and from the daemon, over the rings if there are any, else over the socket.
//!
//! In an upgrade the daemon may close the rings. Each direction then moves to the socket by itself:
//! requests when a write finds the ring closed, and events at the byte [`END_OF_RINGS`].

use std::collections::VecDeque;
use std::mem;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use brokerd_protocol::limits::{MAX_FRAME_BYTES, MAX_LIGHT_BYTES};
use brokerd_protocol::shared::region::{Region, SharedRing};
use brokerd_protocol::shared::ring::{Reader, RingError, Writer};
use brokerd_protocol::shared::{END_OF_RINGS, STAMP_BYTES, WAKE_DAEMON, now, permit};
use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Error, Handle, Request, error};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::Result;

/// Buffers that one large frame has grown past this are not kept.
const KEPT_BUFFER_BYTES: usize = 1 << 20;

/// A full ring is the daemon's to empty: yield to it this often, then look once a millisecond.
const YIELDS_ON_A_FULL_RING: u32 = 64;

/// A send holds the lock, so it waits no longer than this for a daemon that reads nothing.
const STALL: Duration = Duration::from_millis(100);

/// Room for any acknowledgement, and any put on credit.
const SMALL_FRAME_BYTES: usize = MAX_LIGHT_BYTES + 256;

/// The parts that threads share without a lock.
pub(super) struct Transport {
    pub socket: OwnedFd,
    /// It stays mapped when the rings are closed. Its tickets have all been taken back then.
    pub region: Option<Region>,
    pub clock_offset: i64,
}

/// The parts that the connection's lock guards.
#[derive(Default)]
pub(super) struct Buffers {
    pub reader: Reader,
    pub input: Vec<u8>,
    writer: Writer,
    output: Vec<u8>,
    /// Whether the daemon has stopped making room. Sends then go to `unsent` without a wait.
    pub is_blocked: bool,
    /// Whole frames, of which the first `sent_of_first` bytes have gone.
    unsent: VecDeque<Vec<u8>>,
    sent_of_first: usize,
    /// Whether requests have moved from their ring to the socket.
    has_left_requests: bool,
    /// Whether events have.
    pub has_left_events: bool,
    /// The first request that has gone over the socket. No later one is answered with an offer.
    pub first_on_socket: Option<u64>,
}

impl Buffers {
    pub fn consume(&mut self, len: usize) {
        self.input.drain(..len);
        self.input.shrink_to(KEPT_BUFFER_BYTES.max(2 * self.input.len()));
    }
}

/// How long a writer has waited for room.
#[derive(Default)]
struct Stall {
    pauses: u32,
    since: Option<Instant>,
}

pub(super) fn hung_up() -> Error {
    error!(Disconnected, "the daemon has closed the connection; see its log, and connect again")
}

impl Drop for Transport {
    fn drop(&mut self) {
        // A process that is between its fork and its exec has a copy of the socket.
        self.shut_down();
    }
}

impl Transport {
    pub fn shut_down(&self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }

    #[inline]
    pub fn send(&self, buffers: &mut Buffers, id: u64, request: &Request<'_>) -> Result<()> {
        self.send_stamped(buffers, now().wrapping_add_signed(self.clock_offset), id, request)
    }

    /// For a request without an answer, of which nothing can tell if it takes effect too early.
    /// The clock would cost as much as the rest.
    #[inline]
    pub fn send_timeless(&self, buffers: &mut Buffers, request: &Request<'_>) -> Result<()> {
        self.send_stamped(buffers, 0, 0, request)
    }

    /// The ring that carries requests, unless the socket does.
    #[inline]
    pub fn request_ring(&self, buffers: &Buffers) -> Option<&SharedRing> {
        self.region.as_ref().filter(|_| !buffers.has_left_requests).map(Region::requests)
    }

    /// Whether events may be coming over the socket.
    #[inline]
    pub fn is_on_socket(&self, buffers: &Buffers) -> bool {
        self.request_ring(buffers).is_none_or(|ring| buffers.writer.is_closed(ring))
    }

    fn send_stamped(
        &self,
        buffers: &mut Buffers,
        stamp: u64,
        id: u64,
        request: &Request<'_>,
    ) -> Result<()> {
        buffers.output.clear();
        buffers.output.shrink_to(KEPT_BUFFER_BYTES);
        let header = if self.request_ring(buffers).is_some() {
            buffers.output.extend_from_slice(&stamp.to_le_bytes());
            request.encode(id, &mut buffers.output);
            STAMP_BYTES + PREFIX_BYTES
        } else {
            self.encode_for_socket(buffers, id, request);
            PREFIX_BYTES
        };
        let len = buffers.output.len().saturating_sub(header);
        if len > MAX_FRAME_BYTES {
            return Err(error!(
                Limit,
                "a request of {len} bytes is over the limit of {MAX_FRAME_BYTES}"
            ));
        }
        if !buffers.is_blocked {
            let ring = self.request_ring(buffers);
            let sent = self.write(ring, &mut buffers.writer, &buffers.output)?;
            if sent == Some(buffers.output.len()) {
                return Ok(());
            }
            buffers.unsent.push_back(mem::take(&mut buffers.output));
            buffers.is_blocked = true;
            match sent {
                Some(sent) => {
                    buffers.sent_of_first = sent;
                    return Ok(());
                }
                None => self.leave_request_ring(buffers)?,
            }
        } else {
            buffers.unsent.push_back(buffers.output.clone());
        }
        self.flush(buffers)
    }

    /// Appends a request to the output, without all that only a daemon with our rings understands.
    #[inline(never)]
    fn encode_for_socket(&self, buffers: &mut Buffers, id: u64, request: &Request<'_>) {
        let mut request = request.clone();
        if let Request::Put { or_direct, .. } = &mut request {
            *or_direct = false;
        }
        match &mut request {
            Request::Took { .. } | Request::CloseDirect { .. } => return,
            // Without tickets, only a claim can be given back if the caller stops waiting.
            Request::Get(get) => get.claim = true,
            Request::Put { queue, ticket, .. } | Request::PutMany { queue, ticket, .. } => {
                if let (Some(ticket), Some(region)) = (ticket.take(), &self.region)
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
        buffers.first_on_socket = buffers.first_on_socket.or(Some(id).filter(|&id| id != 0));
        request.encode(id, &mut buffers.output);
    }

    /// The daemon drops a frame that the closed ring has only a part of, so that one is sent anew.
    #[cold]
    fn leave_request_ring(&self, buffers: &mut Buffers) -> Result<()> {
        (buffers.has_left_requests, buffers.sent_of_first) = (true, 0);
        for frame in mem::take(&mut buffers.unsent) {
            let (id, request) = Request::decode(&frame[STAMP_BYTES + PREFIX_BYTES..]);
            buffers.output.clear();
            self.encode_for_socket(buffers, id, &request?);
            buffers.unsent.push_back(mem::take(&mut buffers.output));
        }
        Ok(())
    }

    /// Sends what has found no room, if the daemon has gone on.
    #[cold]
    pub fn flush(&self, buffers: &mut Buffers) -> Result<()> {
        while buffers.is_blocked && self.has_room(buffers) {
            if let Some(frame) = buffers.unsent.front() {
                let (ring, rest) = (self.request_ring(buffers), &frame[buffers.sent_of_first..]);
                match self.write(ring, &mut buffers.writer, rest)? {
                    None => self.leave_request_ring(buffers)?,
                    Some(sent) if sent < rest.len() => {
                        buffers.sent_of_first += sent;
                        break;
                    }
                    Some(_) => (_, buffers.sent_of_first) = (buffers.unsent.pop_front(), 0),
                }
            }
            if buffers.unsent.is_empty() {
                (buffers.unsent, buffers.is_blocked) = (VecDeque::new(), false);
            }
        }
        Ok(())
    }

    /// Whether a small frame can now be sent whole. It waits as long as a send would.
    #[inline]
    pub fn make_room(&self, buffers: &mut Buffers) -> bool {
        let mut stall = Stall::default();
        while !buffers.is_blocked && self.request_ring(buffers).is_some() && !self.has_room(buffers)
        {
            buffers.is_blocked = !self.pause(true, &mut stall).unwrap_or(false);
        }
        !buffers.is_blocked
    }

    #[inline]
    fn has_room(&self, buffers: &Buffers) -> bool {
        match self.request_ring(buffers) {
            Some(ring) => buffers.writer.has_room(ring, SMALL_FRAME_BYTES),
            None => self.poll(PollFlags::OUT, Some(Duration::ZERO)),
        }
    }

    /// Writes to `ring`, or else to the socket, for as long as the daemon makes room. Says how much
    /// that was, or `None` if the ring has been closed.
    #[inline]
    fn write(
        &self,
        ring: Option<&SharedRing>,
        writer: &mut Writer,
        bytes: &[u8],
    ) -> Result<Option<usize>> {
        let (mut sent, mut stall) = (0, Stall::default());
        loop {
            let len = match ring.map(|ring| writer.write(ring, &bytes[sent..])) {
                None => self.write_socket(&bytes[sent..])?,
                Some(Ok(moved)) if moved.wake_peer => self.wake_daemon().map(|()| moved.len)?,
                Some(Ok(moved)) => moved.len,
                Some(Err(RingError::Closed)) => return Ok(None),
                Some(Err(RingError::Corrupt)) => return Err(hung_up()),
            };
            sent += len;
            if len > 0 {
                stall = Stall::default();
            }
            if sent == bytes.len() || !self.pause(ring.is_some(), &mut stall)? {
                return Ok(Some(sent));
            }
        }
    }

    fn write_socket(&self, bytes: &[u8]) -> Result<usize> {
        match net::send(&self.socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Err(Errno::INTR | Errno::AGAIN) => Ok(0),
            sent => sent.map_err(|_| hung_up()),
        }
    }

    /// Gives the daemon a moment to make room. False once it has had long enough.
    #[cold]
    fn pause(&self, is_for_ring: bool, stall: &mut Stall) -> Result<bool> {
        stall.pauses += 1;
        if is_for_ring && stall.pauses < YIELDS_ON_A_FULL_RING {
            std::thread::yield_now();
            return Ok(true);
        }
        let since = *stall.since.get_or_insert_with(Instant::now);
        if !is_for_ring {
            self.poll(PollFlags::OUT, Some(Duration::from_millis(1)));
        } else if self.has_hung_up(Duration::from_millis(1)) {
            return Err(hung_up());
        }
        Ok(since.elapsed() < STALL)
    }

    /// A full socket has enough wake-ups in it.
    fn wake_daemon(&self) -> Result<()> {
        self.write_socket(&WAKE_DAEMON).map(drop)
    }

    /// Moves what the ring holds to the input, and says whether there was anything.
    #[inline]
    pub fn read_ring(&self, buffers: &mut Buffers) -> Result<bool> {
        let Some(region) = &self.region else { return Ok(false) };
        let moved =
            buffers.reader.read(region.events(), &mut buffers.input).map_err(|_| hung_up())?;
        // Once requests use the socket, a wake-up could land in the middle of one.
        if moved.wake_peer && !buffers.has_left_requests {
            // If the daemon has gone, these are its last words, and the socket will tell.
            let _ = self.wake_daemon();
        }
        Ok(moved.len > 0)
    }

    /// Empties the socket: of wake-ups if there are rings, else of frames.
    ///
    /// A hang-up may lie behind a short read. An event loop that is told only of changes would
    /// never hear of it again, so for one this goes on `until_dry`.
    pub fn read_socket(&self, buffers: &mut Buffers, until_dry: bool) -> Result<()> {
        loop {
            let input = &mut buffers.input;
            let before = input.len();
            input.reserve(4096);
            let room = input.capacity() - before;
            let received = net::recv(&self.socket, spare_capacity(input), RecvFlags::DONTWAIT);
            if self.region.is_some() && !buffers.has_left_events {
                let end = input[before..].iter().position(|&byte| byte == END_OF_RINGS);
                let frames = end.map(|end| input.split_off(before + end + 1));
                input.truncate(before);
                if let Some(frames) = frames {
                    buffers.has_left_events = true;
                    self.read_ring(buffers)?;
                    buffers.input.extend(frames);
                }
            }
            match received {
                Ok((0, _)) => return Err(hung_up()),
                Ok((len, _)) if len == room || until_dry => {}
                Ok(_) | Err(Errno::AGAIN) => return Ok(()),
                Err(_) => return Err(hung_up()),
            }
        }
    }

    pub fn has_hung_up(&self, timeout: Duration) -> bool {
        self.poll(PollFlags::RDHUP, Some(timeout))
    }

    /// Whether the socket is ready. False when the time is up, or a signal came.
    pub fn poll(&self, interest: PollFlags, timeout: Option<Duration>) -> bool {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        poll(&mut [PollFd::new(&self.socket, interest)], timeout.as_ref()) == Ok(1)
    }
}
