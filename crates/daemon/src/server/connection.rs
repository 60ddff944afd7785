//! One connection, as the loop knows it.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use brokerd_protocol::Error;
use brokerd_protocol::limits::{MAX_HELLO_BYTES, TURN_BYTES};
use brokerd_protocol::shared::WAKE_DAEMON;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::inbox::Inbox;
use super::namespace::Namespace;
use crate::config::Credentials;
use brokerd_core::{ClientId, Time};

/// Which client of which namespace an admitted connection is.
#[derive(Clone, Copy)]
pub(super) struct Member {
    /// Which of the loop's namespaces it is in.
    pub namespace: usize,
    pub client: ClientId,
}

pub(super) struct Connection {
    pub socket: Socket,
    pub credentials: Credentials,
    pub member: Option<Member>,
    /// Readable when the client's process exits, which a child's copy of the socket cannot hide.
    pub process: Option<OwnedFd>,
    /// What it has sent before it is admitted. After that, its namespace has its input.
    pub hello: Inbox,
    pub accepted_at: Time,
    pub last_input: Time,
    /// Whether the loop looks at it every turn.
    pub is_active: bool,
    /// Why it must be dropped, once the frames before the fault have been applied.
    pub fault: Option<Error>,
}

pub(super) struct Socket {
    pub file: Rc<OwnedFd>,
    /// It may have more to read. The poll tells only of changes, so we must remember.
    pub is_readable: bool,
    /// Nothing more will be sent, though there may be more to read.
    pub has_hung_up: bool,
}

impl Socket {
    fn read(&mut self, bytes: &mut Vec<u8>, limit: usize) {
        let end = bytes.len() + limit;
        while self.is_readable && bytes.len() < end {
            bytes.reserve(4096);
            let room = bytes.capacity() - bytes.len();
            match net::recv(&self.file, spare_capacity(bytes), RecvFlags::DONTWAIT) {
                // After a short read, more input comes with a new event.
                Ok((len @ 1.., _)) => self.is_readable = len == room,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => self.is_readable = false,
                Ok(_) | Err(_) => (self.is_readable, self.has_hung_up) = (false, true),
            }
        }
    }

    /// Beside rings, the socket carries only wake-ups. The buffer holds a whole number of them, so
    /// the rest still reads as frames if the client leaves the rings.
    fn discard_wake_ups(&mut self) {
        let had_hung_up = self.has_hung_up;
        let len = 512 * WAKE_DAEMON.len();
        self.read(&mut Vec::with_capacity(len), 1);
        // The ring has to be read once more after a hang-up that only this read found.
        self.is_readable |= self.has_hung_up && !had_hung_up;
    }
}

impl Connection {
    pub fn new(file: Rc<OwnedFd>, credentials: Credentials, now: Time) -> Self {
        Self {
            socket: Socket { file, is_readable: false, has_hung_up: false },
            credentials,
            member: None,
            process: None,
            hello: Inbox::default(),
            accepted_at: now,
            last_input: now,
            is_active: false,
            fault: None,
        }
    }

    /// Takes in a turn's worth of input, and says whether there was any.
    pub fn fill(&mut self, namespaces: &mut [Namespace]) -> Result<bool, Error> {
        let Some(Member { namespace, client }) = self.member else {
            self.hello.begin_turn();
            let before = self.hello.bytes.len();
            self.socket.read(&mut self.hello.bytes, MAX_HELLO_BYTES);
            return Ok(self.hello.bytes.len() > before);
        };
        let namespace = &mut namespaces[namespace];
        if self.socket.is_readable {
            namespace.note_activity(client);
        }
        if !namespace.session(client).has_ring() {
            return Ok(namespace.take_in(client, |bytes| self.socket.read(bytes, TURN_BYTES)));
        }
        let has_input = namespace.read_ring(client)?;
        if self.socket.is_readable {
            self.socket.discard_wake_ups();
        }
        Ok(has_input)
    }

    #[inline]
    pub fn inbox<'a>(&'a self, namespaces: &'a [Namespace]) -> &'a Inbox {
        let of_member =
            |member: Member| namespaces[member.namespace].session(member.client).inbox();
        self.member.map_or(&self.hello, of_member)
    }

    /// Whether all that it ever sent has been applied.
    pub fn is_spent(&self, namespaces: &[Namespace]) -> bool {
        self.socket.has_hung_up && !self.has_work(namespaces)
    }

    /// Whether the next turn has something to do with it, whatever else arrives.
    pub fn has_work(&self, namespaces: &[Namespace]) -> bool {
        self.socket.is_readable || self.inbox(namespaces).has_frame()
    }

    pub fn ring_has_bytes(&self, namespaces: &[Namespace]) -> bool {
        self.member.is_some_and(|at| namespaces[at.namespace].session(at.client).ring_has_bytes())
    }

    /// Has the client wake us for its next frame. False if one has come meanwhile.
    pub fn rest(&self, namespaces: &mut [Namespace]) -> bool {
        self.member.is_none_or(|member| namespaces[member.namespace].rest(member.client))
    }
}
