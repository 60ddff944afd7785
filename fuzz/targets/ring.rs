//! A client that sets its rings' cursors and bytes as it likes. The daemon must read exactly what
//! lies between two sound cursors, refuse all others, and write over nothing that is unread.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/daemon/src/server/inbox.rs"]
mod inbox;

use std::fs::File;
use std::os::unix::fs::FileExt;

use brokerd_protocol::limits::{MAX_FRAME_BYTES, RING_BYTES};
use brokerd_protocol::shared::region::{Region, SharedRing};
use brokerd_protocol::shared::ring::{Cursor, Reader, Writer};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

use self::inbox::Inbox;
use brokerd_core::Time;

const CAPACITY: u64 = RING_BYTES as u64;

// Where things lie in a ring, and where the two rings lie in the region.
const TAIL: u64 = 0;
const HEAD: u64 = size_of::<Cursor>() as u64;
const BYTES: u64 = 2 * HEAD;
const REQUESTS: u64 = 0;
const EVENTS: u64 = size_of::<SharedRing>() as u64;

/// A cursor has its position above the flags, which this client leaves clear.
const FLAG_BITS: u32 = 2;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = play(&mut Unstructured::new(bytes));
});

fn play(input: &mut Unstructured<'_>) -> Result<()> {
    let (region, file) = Region::create().unwrap();
    let client = Client(file.into());
    // Close to where the bytes wrap.
    let start = CAPACITY - u64::from(input.arbitrary::<u8>()?);
    client.set(REQUESTS + TAIL, start);
    client.set(EVENTS + TAIL, near(start, input)?);
    let mut daemon = Daemon::new(region, start);
    for _ in 0..32 {
        match input.int_in_range(0..=5)? {
            0 => client.scribble(near(daemon.head, input)?, input.arbitrary()?),
            1 => client.send(input.arbitrary()?, input.arbitrary()?),
            2 => client.set(REQUESTS + TAIL, near(daemon.head, input)?),
            3 => client.set(EVENTS + HEAD, near(daemon.writer.position(), input)?),
            4 => daemon.write(&client, input.int_in_range(0..=RING_BYTES + 1)?),
            _ if daemon.turn(&client, Time(input.arbitrary()?)) => {}
            _ => break,
        }
        // The daemon only publishes these two, so it must not care.
        client.set(REQUESTS + HEAD, u64::MAX);
        client.set(EVENTS + TAIL, u64::MAX);
        if input.is_empty() {
            break;
        }
    }
    Ok(())
}

/// Any position, and most often one about `position` or a whole ring from it.
fn near(position: u64, input: &mut Unstructured<'_>) -> Result<u64> {
    let base = match input.int_in_range(0..=7)? {
        0 => input.arbitrary()?,
        1 => position + CAPACITY,
        2 => position.wrapping_sub(CAPACITY),
        _ => position,
    };
    Ok(base.wrapping_add_signed(input.arbitrary::<i8>()?.into()))
}

/// Goes through the region's file, and so shares no code with the daemon.
struct Client(File);

impl Client {
    fn get(&self, offset: u64) -> u64 {
        let mut word = [0; 8];
        self.0.read_exact_at(&mut word, offset).unwrap();
        u64::from_ne_bytes(word) >> FLAG_BITS
    }

    fn set(&self, offset: u64, position: u64) {
        self.0.write_all_at(&(position << FLAG_BITS).to_ne_bytes(), offset).unwrap();
    }

    fn scribble(&self, position: u64, bytes: &[u8]) {
        let at = position % CAPACITY;
        let (first, wrapped) = bytes.split_at(bytes.len().min((CAPACITY - at) as usize));
        self.0.write_all_at(first, REQUESTS + BYTES + at).unwrap();
        self.0.write_all_at(wrapped, REQUESTS + BYTES).unwrap();
    }

    fn send(&self, stamp: u64, body: &[u8]) {
        let frame = [&stamp.to_le_bytes()[..], &(body.len() as u32).to_le_bytes(), body].concat();
        let tail = self.get(REQUESTS + TAIL);
        self.scribble(tail, &frame);
        self.set(REQUESTS + TAIL, tail.wrapping_add(frame.len() as u64));
    }

    fn requests(&self, position: u64, len: u64) -> Vec<u8> {
        let (at, mut bytes) = (position % CAPACITY, vec![0; len as usize]);
        let (first, wrapped) = bytes.split_at_mut(len.min(CAPACITY - at) as usize);
        self.0.read_exact_at(first, REQUESTS + BYTES + at).unwrap();
        self.0.read_exact_at(wrapped, REQUESTS + BYTES).unwrap();
        bytes
    }
}

struct Daemon {
    region: Region,
    reader: Reader,
    writer: Writer,
    inbox: Inbox,
    /// Where the reader should be, and what it should have read that is not applied yet.
    head: u64,
    unapplied: Vec<u8>,
    /// The furthest that the client has soundly said it has read.
    released: u64,
}

impl Daemon {
    fn new(region: Region, head: u64) -> Self {
        let (mut reader, writer) = (Reader::default(), Writer::resume(region.events()));
        reader.skip(head as usize);
        let (inbox, released) = (Inbox::new(true), writer.position().saturating_sub(CAPACITY));
        Self { region, reader, writer, inbox, head, unapplied: Vec::new(), released }
    }

    /// Says whether the client may stay.
    fn turn(&mut self, client: &Client, now: Time) -> bool {
        let (len, old) =
            (client.get(REQUESTS + TAIL).wrapping_sub(self.head), self.unapplied.len());
        self.inbox.begin_turn();
        let read = self.reader.read(self.region.requests(), &mut self.inbox.bytes);
        assert_eq!(read.ok().map(|moved| moved.len as u64), (len <= CAPACITY).then_some(len));
        if read.is_err() {
            return false;
        }
        self.unapplied.extend(client.requests(self.head, len));
        self.head += len;
        assert!(self.inbox.pending() == self.unapplied);

        let mut done = 0;
        // A ring of zeros is thousands of empty frames, of which a few are enough.
        for _ in 0..64 {
            let (due, rest) = (self.inbox.due(now), &self.unapplied[done..]);
            let Some((header, rest)) = rest.split_first_chunk::<12>() else {
                assert!(matches!(due, Ok(None)));
                break;
            };
            let stamp = Time(u64::from_le_bytes(*header.first_chunk().unwrap()));
            let len = u32::from_le_bytes(*header.last_chunk().unwrap()) as usize;
            assert_eq!(due.is_err(), len > MAX_FRAME_BYTES);
            let Ok(due) = due else { return false };
            let end = done + header.len() + len;
            let body = rest.get(..len).filter(|_| stamp <= now || end <= old);
            let expected = body.map(|body| (stamp.min(now), body));
            assert_eq!(due.map(|frame| (frame.stamp, frame.body)), expected);
            if body.is_none() {
                break;
            }
            self.inbox.consume(len);
            done = end;
        }
        self.unapplied.drain(..done);
        self.inbox.rest();
        true
    }

    fn write(&mut self, client: &Client, len: usize) {
        static BYTES: [u8; RING_BYTES + 1] = [1; RING_BYTES + 1];
        let (head, tail) = (client.get(EVENTS + HEAD), self.writer.position());
        let is_sound = (self.released..=tail).contains(&head);
        let room_after = |head: u64| (head + CAPACITY - tail) as usize;
        let written = self.writer.write(self.region.events(), &BYTES[..len]);
        let expected = if len <= room_after(self.released) {
            Some(len)
        } else if is_sound {
            self.released = head;
            Some(len.min(room_after(head)))
        } else {
            None
        };
        assert_eq!(written.ok().map(|moved| moved.len), expected);
    }
}
