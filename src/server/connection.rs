//! The reading side of one connection.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use brokerd_protocol::limits::{MAX_HELLO_BYTES, TURN_BYTES};
use brokerd_protocol::shared::region::Region;
use brokerd_protocol::shared::ring::Reader;
use brokerd_protocol::{Error, error};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::arena::Lease;
use super::inbox::Inbox;
use crate::broker::{Access, ClientId, Time};
use crate::config::Credentials;

/// What the reading and the writing side of a connection share.
pub(super) struct Link {
    pub socket: Rc<OwnedFd>,
    pub region: Option<Region>,
}

/// What a connection has once it is admitted.
pub(super) struct Member {
    /// Which of the loop's namespaces it is in.
    pub namespace: usize,
    pub client: ClientId,
    pub access: Access,
    pub link: Rc<Link>,
    pub lease: Option<Lease>,
    /// Readable when the client's process exits, which a child's copy of the socket cannot hide.
    pub process: Option<OwnedFd>,
}

pub(super) struct Connection {
    pub socket: Rc<OwnedFd>,
    pub credentials: Credentials,
    pub member: Option<Member>,
    pub inbox: Inbox,
    reader: Reader,
    pub accepted_at: Time,
    pub last_input: Time,
    /// Whether the loop looks at it every turn.
    pub is_active: bool,
    /// The socket may have more to read. The poll tells only of changes, so we must remember.
    pub is_readable: bool,
    /// Nothing more will be sent, though there may be more to read.
    pub has_hung_up: bool,
    /// Why it must be dropped, once the frames before the fault have been applied.
    pub fault: Option<Error>,
}

impl Connection {
    pub fn new(socket: OwnedFd, credentials: Credentials, now: Time) -> Self {
        Self {
            socket: Rc::new(socket),
            credentials,
            member: None,
            inbox: Inbox::default(),
            reader: Reader::default(),
            accepted_at: now,
            last_input: now,
            is_active: false,
            is_readable: false,
            has_hung_up: false,
            fault: None,
        }
    }

    fn region(&self) -> Option<&Region> {
        self.member.as_ref()?.link.region.as_ref()
    }

    /// Takes in a turn's worth of input, and says whether there was any.
    pub fn fill(&mut self) -> Result<bool, Error> {
        self.inbox.begin_turn();
        let before = self.inbox.bytes.len();
        let Some(region) = self.member.as_ref().and_then(|member| member.link.region.as_ref())
        else {
            self.read_socket(if self.member.is_some() { TURN_BYTES } else { MAX_HELLO_BYTES });
            return Ok(self.inbox.bytes.len() > before);
        };
        let moved = self.reader.read(region.requests(), &mut self.inbox.bytes);
        let moved =
            moved.map_err(|_| error!(Protocol, "the ring's write position is impossible"))?;
        if self.is_readable {
            self.reader.stay_awake(region.requests());
            // Beside rings, the socket carries only wake-ups.
            let len = self.inbox.bytes.len();
            let had_hung_up = self.has_hung_up;
            self.read_socket(MAX_HELLO_BYTES);
            self.inbox.bytes.truncate(len);
            // The ring has to be read once more after a hang-up that only this read found.
            self.is_readable |= self.has_hung_up && !had_hung_up;
        }
        Ok(moved.len > 0)
    }

    fn read_socket(&mut self, limit: usize) {
        let bytes = &mut self.inbox.bytes;
        let end = bytes.len() + limit;
        while self.is_readable && bytes.len() < end {
            bytes.reserve(4096);
            let room = bytes.capacity() - bytes.len();
            match net::recv(&self.socket, spare_capacity(bytes), RecvFlags::DONTWAIT) {
                // After a short read, more input comes with a new event.
                Ok((len @ 1.., _)) => self.is_readable = len == room,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => self.is_readable = false,
                Ok(_) | Err(_) => (self.is_readable, self.has_hung_up) = (false, true),
            }
        }
    }

    /// Whether all that it ever sent has been applied.
    pub fn is_spent(&self) -> bool {
        self.has_hung_up && !self.has_work()
    }

    /// Whether the next turn has something to do with it, whatever else arrives.
    pub fn has_work(&self) -> bool {
        self.is_readable || self.inbox.has_frame()
    }

    pub fn ring_has_bytes(&self) -> bool {
        self.region().is_some_and(|region| self.reader.has_bytes(region.requests()))
    }

    /// Has the client wake us for its next frame. False if one has come meanwhile.
    pub fn rest(&mut self) -> bool {
        self.inbox.rest();
        self.region().is_none_or(|region| self.reader.await_bytes(region.requests()))
    }
}
