//! What is on its way to one client.

use std::rc::Rc;

use brokerd_protocol::limits::{CONGESTION_BYTES, MAX_UNREAD_BYTES, RING_BYTES};
use brokerd_protocol::shared::END_OF_RINGS;
use brokerd_protocol::shared::ring::Writer;
use brokerd_protocol::{Error, Event, error};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use serde::{Deserialize, Serialize};

use super::link::Link;
use crate::store::crash_point;

/// What keeps output from being sent.
pub(super) enum SendError {
    /// The socket is full, and must be polled for room.
    Blocked,
    Broken(Error),
}

pub(super) struct Outbox {
    pub link: Rc<Link>,
    /// Whether the next flush will visit it.
    pub is_listed: bool,
    /// Set while the broker holds messages back from this client.
    pub is_congested: bool,
    /// Whether it takes no more frames, because its client has gone or does not read.
    pub is_shut: bool,
    bytes: Vec<u8>,
    sent: usize,
    writer: Writer,
    /// In a replay: how much of what is still to come the client has been sent already.
    repeats: u64,
}

/// An outbox in a snapshot.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Unsent {
    /// How much has gone into the ring before these bytes.
    pub position: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    pub is_congested: bool,
}

pub(super) fn overflow() -> Error {
    error!(Limit, "the client left more than {MAX_UNREAD_BYTES} bytes of answers unread")
}

impl Outbox {
    /// The ring is ahead of `unsent` by what an earlier daemon sent after its snapshot.
    pub fn new(link: Rc<Link>, unsent: Unsent) -> Self {
        let writer = link.region.as_ref().map(|region| Writer::resume(region.events()));
        let repeats = match writer {
            Some(writer) => writer.position().wrapping_sub(unsent.position),
            None if link.is_lost => u64::MAX,
            None => 0,
        };
        let mut outbox = Self {
            link,
            is_listed: false,
            is_congested: unsent.is_congested,
            is_shut: false,
            bytes: unsent.bytes,
            sent: 0,
            writer: writer.unwrap_or_default(),
            repeats,
        };
        // A replay must never find more unread than there was, or it could overflow.
        outbox.drop_repeats();
        outbox
    }

    /// Goes on over the socket of `link`, from where the ring ends.
    pub fn leave_ring(&mut self, link: Rc<Link>) {
        self.bytes.insert(self.sent, END_OF_RINGS);
        if link.is_lost {
            self.repeats = u64::MAX;
        }
        self.link = link;
    }

    pub fn unsent(&self) -> Unsent {
        Unsent {
            position: self.writer.position(),
            bytes: self.bytes[self.sent..].into(),
            is_congested: self.is_congested,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.sent
    }

    #[inline]
    pub fn push(&mut self, id: u64, event: &Event<'_>) {
        event.encode(id, &mut self.bytes);
        self.is_shut = self.len() > MAX_UNREAD_BYTES;
    }

    pub fn drop_repeats(&mut self) {
        let len = self.repeats.min(self.len() as u64);
        self.repeats -= len;
        self.sent += len as usize;
        self.compact();
    }

    /// After a replay: whether the ring's position is beyond all that was ever sent, as only a
    /// client that writes to it can cause.
    pub fn is_impossible(&self) -> bool {
        self.repeats > 0 && !self.link.is_lost
    }

    pub fn flush(&mut self) -> Result<(), SendError> {
        if self.repeats > 0 {
            self.drop_repeats();
        }
        let outcome = self.send();
        self.compact();
        outcome
    }

    /// Whether the broker may send this client messages again.
    pub fn has_caught_up(&self) -> bool {
        self.is_congested && self.len() <= CONGESTION_BYTES
    }

    fn compact(&mut self) {
        if self.sent >= self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.sent));
            self.bytes.shrink_to(RING_BYTES.max(2 * self.bytes.len()));
        }
    }

    fn send(&mut self) -> Result<(), SendError> {
        while let unsent @ [_, ..] = &self.bytes[self.sent..] {
            let Some(region) = &self.link.region else {
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                match net::send(&self.link.socket, unsent, flags) {
                    Ok(len) => self.sent += len,
                    Err(Errno::AGAIN) => return Err(SendError::Blocked),
                    // The reading side will find that the client has gone, after its last request.
                    Err(_) => self.sent = self.bytes.len(),
                }
                continue;
            };
            let moved = self.writer.write(region.events(), unsent);
            let moved = moved.map_err(|_| {
                SendError::Broken(error!(Protocol, "the ring's read position is impossible"))
            })?;
            crash_point();
            if moved.wake_peer {
                self.link.wake();
            }
            self.sent += moved.len;
            if moved.len < unsent.len() && self.writer.await_room(region.events()) {
                break;
            }
        }
        Ok(())
    }
}
