//! A member's requests, from its ring or its socket into the broker.

use brokerd_protocol::shared::permit::is_permit;
use brokerd_protocol::shared::region::Region;
use brokerd_protocol::{Error, Event, Request, error};

use super::sessions::Session;
use super::{Namespace, Step};
use crate::server::inbox::Inbox;
use crate::server::outbox::overflow;
use crate::store::crash_point;
use brokerd_core::{ClientId, Host, Time};

pub(super) fn corrupt_ring() -> Error {
    error!(Protocol, "the ring's write position is impossible")
}

impl Session {
    #[inline]
    pub fn inbox(&self) -> &Inbox {
        &self.inbox
    }

    #[inline]
    pub fn has_ring(&self) -> bool {
        self.link.region.is_some()
    }

    #[inline]
    pub fn ring_has_bytes(&self) -> bool {
        self.link.region.as_ref().is_some_and(|region| self.reader.has_bytes(region.requests()))
    }

    #[inline]
    pub(super) fn release_ring(&self) {
        if let Some(region) = &self.link.region {
            // A client looks again by itself when its ring is full.
            self.reader.release(region.requests());
            crash_point();
        }
    }
}

impl Namespace {
    /// A client's socket is readable. The loop now watches its ring, so it need not wake us again,
    /// and it may have made room for more output.
    pub fn note_activity(&mut self, client: ClientId) {
        let session = &self.sessions[client];
        if let Some(region) = &session.link.region {
            session.reader.stay_awake(region.requests());
        }
        self.host.retry(client);
    }

    /// Has the client wake us for its next frame. False if one has come meanwhile.
    pub fn rest(&mut self, client: ClientId) -> bool {
        let session = &mut self.sessions[client];
        session.inbox.rest();
        session
            .link
            .region
            .as_ref()
            .is_none_or(|region| session.reader.await_bytes(region.requests()))
    }

    /// Takes in what `read` appends, and says whether that was anything.
    #[inline]
    pub fn take_in(&mut self, client: ClientId, read: impl FnOnce(&mut Vec<u8>)) -> bool {
        self.take_from(client, |session| read(&mut session.inbox.bytes))
    }

    /// The client may reuse the ring's bytes only when the journal has them.
    #[inline]
    pub fn read_ring(&mut self, client: ClientId) -> Result<bool, Error> {
        let mut is_corrupt = false;
        let has_input = self.take_from(client, |Session { link, reader, inbox, .. }| {
            let peek = |region| reader.peek(Region::requests(region), &mut inbox.bytes);
            is_corrupt = link.region.as_ref().map(peek).is_some_and(|peeked| peeked.is_err());
        });
        if is_corrupt {
            return Err(corrupt_ring());
        }
        if has_input {
            self.sessions[client].release_ring();
        }
        Ok(has_input)
    }

    #[inline]
    fn take_from(&mut self, client: ClientId, read: impl FnOnce(&mut Session)) -> bool {
        let session = &mut self.sessions[client];
        session.inbox.begin_turn();
        let before = session.inbox.bytes.len();
        read(session);
        let input = &session.inbox.bytes[before..];
        if !input.is_empty() {
            self.host.journal.step(&Step::TakeIn { client }, input);
            session.reader.skip(input.len());
        }
        !input.is_empty()
    }

    /// Applies the frames that are due at `now` and stamped no later than `until`. Returns the
    /// stamp of a frame that is due but later.
    pub fn apply(
        &mut self,
        client: ClientId,
        now: Time,
        until: Time,
    ) -> Result<Option<Time>, Error> {
        let inbox = &mut self.sessions[client].inbox;
        if inbox.due(now)?.is_none() {
            return Ok(None);
        }
        self.host.journal.step(&Step::Apply { client, now, until, overdue: inbox.overdue() }, &[]);
        self.has_worked = true;
        self.apply_noted(client, now, until)
    }

    /// [`apply`](Self::apply), as a part of a step that the journal has.
    pub(super) fn apply_noted(
        &mut self,
        client: ClientId,
        now: Time,
        until: Time,
    ) -> Result<Option<Time>, Error> {
        let (inbox, host) = (&mut self.sessions[client].inbox, &mut self.host);
        while let Some(frame) = inbox.due(now)? {
            if frame.stamp > until {
                return Ok(Some(frame.stamp));
            }
            let (mut id, mut request) = (0, Request::Status {});
            let decoded = request.decode_in_place(&mut id, frame.body);
            // Checking for overflow costs an entry in the journal. Puts on credit and requests
            // without an id bring next to no output, so they go unchecked.
            let is_answered = id != 0
                && !matches!(request, Request::Put { ticket: Some(it), .. } if !is_permit(it));
            match decoded {
                Ok(()) => self.broker.handle(host, client, id, &mut request, frame.stamp),
                Err(fault) if id == 0 => return Err(fault),
                Err(fault) => host.send(client, id, &Event::failure(&fault)),
            }
            inbox.consume(frame.body.len());
            if is_answered && host.has_overflowed(client) {
                return Err(overflow());
            }
        }
        Ok(None)
    }
}
