//! A client's end of its connection.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use brokerd_protocol::limits::{MAX_FRAME_BYTES, RING_BYTES};
use brokerd_protocol::reports::Status;
use brokerd_protocol::shared::region::{Region, SharedRing};
use brokerd_protocol::shared::ring::{Cursor, Reader, Ring, Writer};
use brokerd_protocol::wire::{PREFIX_BYTES, read_map, split_frame, write_map};
use brokerd_protocol::{Event, Payload};

use super::machine::receive;
use brokerd_core::Peer;

pub struct Remote {
    pub region: Option<Region>,
    /// While it is open, the client counts as mapping the arena.
    pub arena: Option<File>,
    pub is_stalled: bool,
    pub has_hung_up: bool,
    /// Every frame that it has read, with a sample of the block that the frame has named.
    pub heard: Vec<(Vec<u8>, Vec<u8>)>,
    socket: OwnedFd,
    reader: Reader,
    writer: Writer,
    input: Vec<u8>,
}

impl Remote {
    /// Reads the welcome.
    pub fn welcomed(socket: OwnedFd, peer: &Peer) -> Self {
        let (frame, files) = receive(&socket).expect("the client is answered");
        let mut files = files.into_iter();
        if frame.is_empty() {
            assert!(!peer.rings, "a client with rings was admitted, and then hung up on");
        } else {
            let event = Event::decode(&frame[PREFIX_BYTES..]).unwrap().1;
            assert!(matches!(event, Event::Welcome { .. }), "{event:?}");
            assert_eq!(files.len(), usize::from(peer.mapped) + usize::from(peer.rings));
        }
        let arena = files.next().map(File::from);
        Self { arena, region: files.next().map(|it| Region::map(&it).unwrap()), ..Self::on(socket) }
    }

    pub fn on(socket: OwnedFd) -> Self {
        let (region, arena, heard, reader, writer, input) = Default::default();
        let (is_stalled, has_hung_up) = (false, false);
        Self { region, arena, is_stalled, has_hung_up, heard, socket, reader, writer, input }
    }

    /// Says how much went into the ring.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.writer.write(self.region.as_ref().unwrap().requests(), bytes).unwrap().len
    }

    /// Overwrites all that the daemon has released of the ring, as the next requests would.
    pub fn reuse_ring(&self) {
        static JUNK: [u8; RING_BYTES] = [0xa5; RING_BYTES];
        if let Some(region) = &self.region {
            let mut writer = self.writer;
            writer.write(&Unpublished(region.requests(), Cursor::default()), &JUNK).unwrap();
        }
    }

    /// Reads what there is, and says whether that was anything.
    pub fn listen(&mut self, arena: &File) -> bool {
        let before = self.input.len();
        while let Some((bytes, _)) = receive(&self.socket).filter(|_| !self.has_hung_up) {
            self.has_hung_up = bytes.is_empty();
            if self.region.is_none() {
                self.input.extend_from_slice(&bytes);
            }
        }
        if let Some(region) = self.region.as_ref().filter(|_| !self.is_stalled) {
            self.reader.read(region.events(), &mut self.input).unwrap();
        }
        let (has_news, mut done) = (self.input.len() > before, 0);
        while let Some(frame) = split_frame(&self.input[done..], MAX_FRAME_BYTES).unwrap() {
            self.heard.push(observe(frame, arena));
            done += PREFIX_BYTES + frame.len();
        }
        self.input.drain(..done);
        has_news
    }
}

/// A frame without what tells one process from another, and the first bytes of its block.
fn observe(frame: &[u8], arena: &File) -> (Vec<u8>, Vec<u8>) {
    let (mut frame_seen, mut sample) = (frame.to_vec(), Vec::new());
    match Event::decode(frame).expect("the daemon's frames decode") {
        (_, Event::Message(delivery) | Event::Response(delivery)) => {
            if let Payload::Block(block) = delivery.payload {
                sample.resize(block.len.min(64) as usize, 0);
                arena.read_exact_at(&mut sample, block.offset).unwrap();
            }
        }
        (id, Event::Report { map }) if map.0.windows(9).any(|key| key == b"uptime_us") => {
            let (mut status, mut map_seen) = (read_map::<Status>(&mut &*map.0).unwrap(), vec![]);
            (status.uptime_us, status.arena.resident_bytes) = (0, 0);
            write_map(&status, &mut map_seen);
            frame_seen.clear();
            Event::report(&map_seen).encode(id, &mut frame_seen);
            frame_seen.drain(..PREFIX_BYTES);
        }
        _ => {}
    }
    (frame_seen, sample)
}

/// A ring whose reader is not told of what is written.
struct Unpublished<'a>(&'a SharedRing, Cursor);

impl Ring for Unpublished<'_> {
    const CAPACITY: usize = RING_BYTES;

    fn tail(&self) -> &Cursor {
        &self.1
    }

    fn head(&self) -> &Cursor {
        self.0.head()
    }

    fn store(&self, at: usize, bytes: &[u8]) {
        self.0.store(at, bytes);
    }

    fn load(&self, at: usize, len: usize, out: &mut Vec<u8>) {
        self.0.load(at, len, out);
    }
}
