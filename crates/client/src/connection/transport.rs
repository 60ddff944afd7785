//! Moves frames to and from the daemon, over the rings if there are any, else over the socket.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use brokerd_protocol::limits::{MAX_FRAME_BYTES, MAX_LIGHT_BYTES};
use brokerd_protocol::shared::region::Region;
use brokerd_protocol::shared::ring::{Reader, Writer};
use brokerd_protocol::shared::{STAMP_BYTES, now};
use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Error, Request, error};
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
    unsent: VecDeque<u8>,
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

    fn send_stamped(
        &self,
        buffers: &mut Buffers,
        stamp: u64,
        id: u64,
        request: &Request<'_>,
    ) -> Result<()> {
        let Buffers { writer, output, is_blocked, unsent, .. } = buffers;
        output.clear();
        output.shrink_to(KEPT_BUFFER_BYTES);
        output.extend_from_slice(&stamp.to_le_bytes());
        request.encode(id, output);
        let len = output.len() - STAMP_BYTES - PREFIX_BYTES;
        if len > MAX_FRAME_BYTES {
            return Err(error!(
                Limit,
                "a request of {len} bytes is over the limit of {MAX_FRAME_BYTES}"
            ));
        }
        let frame = &output[if self.region.is_some() { 0 } else { STAMP_BYTES }..];
        if *is_blocked {
            unsent.extend(frame);
            return self.flush(buffers);
        }
        let sent = self.write(writer, frame)?;
        if sent < frame.len() {
            unsent.extend(&frame[sent..]);
            *is_blocked = true;
        }
        Ok(())
    }

    /// Sends what has found no room, if the daemon has gone on.
    #[cold]
    pub fn flush(&self, buffers: &mut Buffers) -> Result<()> {
        while buffers.is_blocked && self.has_room(&buffers.writer) {
            let (bytes, _) = buffers.unsent.as_slices();
            let (len, sent) = (bytes.len(), self.write(&mut buffers.writer, bytes)?);
            buffers.unsent.drain(..sent);
            if sent < len {
                break;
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
        while !buffers.is_blocked && self.region.is_some() && !self.has_room(&buffers.writer) {
            buffers.is_blocked = !self.pause(&mut stall).unwrap_or(false);
        }
        !buffers.is_blocked
    }

    #[inline]
    fn has_room(&self, writer: &Writer) -> bool {
        match &self.region {
            Some(region) => writer.has_room(region.requests(), SMALL_FRAME_BYTES),
            None => self.poll(PollFlags::OUT, Some(Duration::ZERO)),
        }
    }

    /// Writes for as long as the daemon makes room, and says how much that was.
    #[inline]
    fn write(&self, writer: &mut Writer, bytes: &[u8]) -> Result<usize> {
        let (mut sent, mut stall) = (0, Stall::default());
        loop {
            let len = self.write_some(writer, &bytes[sent..])?;
            sent += len;
            if len > 0 {
                stall = Stall::default();
            }
            if sent == bytes.len() || !self.pause(&mut stall)? {
                return Ok(sent);
            }
        }
    }

    #[inline]
    fn write_some(&self, writer: &mut Writer, bytes: &[u8]) -> Result<usize> {
        let Some(region) = &self.region else {
            return match net::send(&self.socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Err(Errno::INTR | Errno::AGAIN) => Ok(0),
                sent => sent.map_err(|_| hung_up()),
            };
        };
        let moved = writer.write(region.requests(), bytes).map_err(|_| hung_up())?;
        if moved.wake_peer {
            self.wake_daemon()?;
        }
        Ok(moved.len)
    }

    /// Gives the daemon a moment to make room. False once it has had long enough.
    #[cold]
    fn pause(&self, stall: &mut Stall) -> Result<bool> {
        stall.pauses += 1;
        if self.region.is_some() && stall.pauses < YIELDS_ON_A_FULL_RING {
            std::thread::yield_now();
            return Ok(true);
        }
        let since = *stall.since.get_or_insert_with(Instant::now);
        if self.region.is_none() {
            self.poll(PollFlags::OUT, Some(Duration::from_millis(1)));
        } else if self.has_hung_up(Duration::from_millis(1)) {
            return Err(hung_up());
        }
        Ok(since.elapsed() < STALL)
    }

    fn wake_daemon(&self) -> Result<()> {
        match net::send(&self.socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            // A full socket has enough wake-ups in it.
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(_) => Err(hung_up()),
        }
    }

    /// Moves what the ring holds to the input, and says whether there was anything.
    #[inline]
    pub fn read_ring(&self, buffers: &mut Buffers) -> Result<bool> {
        let Some(region) = &self.region else { return Ok(false) };
        let moved =
            buffers.reader.read(region.events(), &mut buffers.input).map_err(|_| hung_up())?;
        if moved.wake_peer {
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
        let input = &mut buffers.input;
        loop {
            let before = input.len();
            input.reserve(4096);
            let room = input.capacity() - before;
            let received = net::recv(&self.socket, spare_capacity(input), RecvFlags::DONTWAIT);
            if self.region.is_some() {
                input.truncate(before);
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
