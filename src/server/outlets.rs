//! The writing side of the connections, which is the world as the broker sees it.

use std::rc::Rc;

use brokerd_protocol::limits::{CONGESTION_BYTES, MAX_UNREAD_BYTES, RING_BYTES};
use brokerd_protocol::reports::Status;
use brokerd_protocol::shared::ring::Writer;
use brokerd_protocol::shared::ticket::Word;
use brokerd_protocol::wire::micros;
use brokerd_protocol::{Error, Event, error};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use super::arena::Arena;
use super::connection::Link;
use super::now;
use crate::broker::{ClientId, Extent, Host, Time};

const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

struct Outbox {
    /// The loop's number for the connection.
    key: usize,
    link: Rc<Link>,
    bytes: Vec<u8>,
    sent: usize,
    writer: Writer,
    is_listed: bool,
    /// Set while the broker holds messages back from this client.
    congested: Option<ClientId>,
    /// It takes no more frames, because its client has gone or does not read.
    is_shut: bool,
}

/// What the loop must see to after output has been sent.
pub(super) enum FollowUp {
    /// The broker may send this client messages again.
    CaughtUp(ClientId),
    /// The socket is full, and must be polled for room.
    Blocked,
    Broken(Error),
}

impl Outbox {
    fn flush(&mut self) -> Result<(), FollowUp> {
        let outcome = self.send_unsent();
        if self.sent >= self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.sent));
            self.bytes.shrink_to(RING_BYTES.max(2 * self.bytes.len()));
        }
        outcome?;
        let has_caught_up = self.bytes.len() - self.sent <= CONGESTION_BYTES;
        self.congested
            .take_if(|_| has_caught_up)
            .map_or(Ok(()), |client| Err(FollowUp::CaughtUp(client)))
    }

    fn send_unsent(&mut self) -> Result<(), FollowUp> {
        while let unsent @ [_, ..] = &self.bytes[self.sent..] {
            let Some(region) = &self.link.region else {
                match net::send(&self.link.socket, unsent, SEND_FLAGS) {
                    Ok(len) => self.sent += len,
                    Err(Errno::AGAIN) => return Err(FollowUp::Blocked),
                    // The reading side will find that the client has gone, after its last request.
                    Err(_) => self.sent = self.bytes.len(),
                }
                continue;
            };
            let moved = self.writer.write(region.events(), unsent);
            let moved = moved.map_err(|_| {
                FollowUp::Broken(error!(Protocol, "the ring's read position is impossible"))
            })?;
            if moved.wake_peer {
                let _ = net::send(&self.link.socket, &[0], SEND_FLAGS);
            }
            self.sent += moved.len;
            if moved.len < unsent.len() && self.writer.await_room(region.events()) {
                break;
            }
        }
        Ok(())
    }
}

pub(super) struct Outlets {
    pub arena: Arena,
    /// By the clients' slots.
    outboxes: Vec<Option<Outbox>>,
    /// The slots that have something to send.
    listed: Vec<usize>,
    started: Time,
}

impl Outlets {
    pub fn new(arena: Arena) -> Self {
        Self { arena, outboxes: Vec::new(), listed: Vec::new(), started: now() }
    }

    pub fn add(&mut self, client: ClientId, key: usize, link: Rc<Link>) {
        self.outboxes.resize_with(self.outboxes.len().max(client.slot() + 1), || None);
        let (bytes, writer) = Default::default();
        self.outboxes[client.slot()] = Some(Outbox {
            key,
            link,
            bytes,
            sent: 0,
            writer,
            is_listed: false,
            congested: None,
            is_shut: false,
        });
    }

    /// Sends what can be sent at once, and takes no more. The client's words stay within reach.
    pub fn shut(&mut self, client: ClientId) {
        if let Some(outbox) = self.outbox(client) {
            let _ = outbox.flush();
            outbox.is_shut = true;
        }
    }

    pub fn remove(&mut self, client: ClientId) {
        self.outboxes[client.slot()] = None;
    }

    /// Whether a client has left more unread than it may.
    pub fn has_overflowed(&mut self, client: ClientId) -> bool {
        self.outbox(client).is_some_and(|outbox| outbox.is_shut)
    }

    /// A client has stirred, so it may have made room for what is left to send.
    pub fn retry(&mut self, client: ClientId) {
        if self.outbox(client).is_some_and(|outbox| {
            !outbox.bytes.is_empty() && !std::mem::replace(&mut outbox.is_listed, true)
        }) {
            self.listed.push(client.slot());
        }
    }

    /// Sends output until some connection needs a follow-up, and names that one.
    pub fn flush(&mut self) -> Option<(usize, FollowUp)> {
        while let Some(slot) = self.listed.pop() {
            let Some(outbox) = &mut self.outboxes[slot] else { continue };
            outbox.is_listed = false;
            if outbox.is_shut {
                return Some((outbox.key, FollowUp::Broken(overflow())));
            }
            if let Err(follow_up) = outbox.flush() {
                return Some((outbox.key, follow_up));
            }
        }
        None
    }

    #[inline]
    fn outbox(&mut self, client: ClientId) -> Option<&mut Outbox> {
        self.outboxes.get_mut(client.slot())?.as_mut()
    }

    #[inline]
    fn word(&mut self, client: ClientId, word: usize) -> Option<&Word> {
        Some(self.outbox(client)?.link.region.as_ref()?.word(word))
    }
}

pub(super) fn overflow() -> Error {
    error!(Limit, "the client left more than {MAX_UNREAD_BYTES} bytes of answers unread")
}

impl Host for Outlets {
    #[inline]
    fn send(&mut self, client: ClientId, id: u64, event: &Event<'_>) {
        let Some(outbox) = self.outbox(client).filter(|outbox| !outbox.is_shut) else { return };
        event.encode(id, &mut outbox.bytes);
        outbox.is_shut = outbox.bytes.len() - outbox.sent > MAX_UNREAD_BYTES;
        self.retry(client);
    }

    fn is_congested(&mut self, client: ClientId) -> bool {
        let is_behind = |outbox: &&mut Outbox| outbox.bytes.len() - outbox.sent > CONGESTION_BYTES;
        self.outbox(client)
            .filter(is_behind)
            .map(|outbox| outbox.congested = Some(client))
            .is_some()
    }

    fn read_word(&mut self, client: ClientId, word: usize, watch: bool) -> u64 {
        self.word(client, word).map_or(0, if watch { Word::watch } else { Word::count })
    }

    fn swap_word(&mut self, client: ClientId, word: usize, count: u64) -> u64 {
        self.word(client, word).map_or(0, |word| word.skip_to(count))
    }

    // A memory file fails only when the kernel is out of memory. Going on would pass off other
    // bytes as the payload.
    fn read_arena(&mut self, extent: Extent) -> Vec<u8> {
        self.arena.read(extent).expect("the arena can be read")
    }

    fn write_arena(&mut self, start: u64, bytes: &[u8]) {
        self.arena.write(start, bytes).expect("the arena can be written");
    }

    fn trim(&mut self, extent: Extent) {
        self.arena.trim(extent);
    }

    fn complete_status(&mut self, status: &mut Status) {
        status.version = env!("CARGO_PKG_VERSION").into();
        status.pid = std::process::id();
        status.uptime_us = micros(now() - self.started);
        status.arena.resident_bytes = self.arena.resident_bytes();
    }

    fn warn(&mut self, message: &str) {
        tracing::warn!("{message}");
    }
}
