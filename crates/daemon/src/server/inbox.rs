//! What a client has sent, copied to where it cannot change, and when each frame is due.
//!
//! Each turn of the loop reads the clock and then every connection, and applies the frames that
//! are stamped no later than that reading, in the order of their stamps. Whatever had been sent
//! before one of those began is then among them, and comes first. A frame with a later stamp, and
//! any frame from a socket, which has none, waits for the next turn.

use brokerd_protocol::Error;
use brokerd_protocol::limits::{MAX_FRAME_BYTES, TURN_BYTES};
use brokerd_protocol::shared::STAMP_BYTES;
use brokerd_protocol::wire::{PREFIX_BYTES, split_frame};

use brokerd_core::Time;

#[derive(Default)]
pub(super) struct Inbox {
    pub bytes: Vec<u8>,
    is_stamped: bool,
    /// How much has been applied.
    done: usize,
    /// How much was there before this turn.
    old: usize,
}

pub(super) struct Frame<'a> {
    pub stamp: Time,
    pub body: &'a [u8],
}

impl Inbox {
    pub fn new(is_stamped: bool) -> Self {
        Self { is_stamped, ..Self::default() }
    }

    /// Makes room for a turn's input.
    pub fn begin_turn(&mut self) {
        self.bytes.drain(..std::mem::take(&mut self.done));
        self.bytes.shrink_to((2 * self.bytes.len()).max(2 * TURN_BYTES));
        self.old = self.bytes.len();
    }

    /// Gives back the memory of a connection that has gone quiet.
    pub fn rest(&mut self) {
        if self.done == self.bytes.len() && self.bytes.capacity() > TURN_BYTES {
            *self = Self::new(self.is_stamped);
        }
    }

    fn header_len(&self) -> usize {
        PREFIX_BYTES + if self.is_stamped { STAMP_BYTES } else { 0 }
    }

    /// The next frame, if all of it is there.
    #[inline]
    pub fn peek(&self, limit: usize) -> Result<Option<Frame<'_>>, Error> {
        let bytes = &self.bytes[self.done..];
        let (stamp, bytes) = match bytes.split_first_chunk::<STAMP_BYTES>() {
            _ if !self.is_stamped => (u64::MAX, bytes),
            Some((stamp, rest)) => (u64::from_le_bytes(*stamp), rest),
            None => return Ok(None),
        };
        Ok(split_frame(bytes, limit)?.map(|body| Frame { stamp: Time(stamp), body }))
    }

    /// The next frame, if it is due in the turn that began at `now`.
    #[inline]
    pub fn due(&self, now: Time) -> Result<Option<Frame<'_>>, Error> {
        let is_due = |frame: &Frame<'_>| {
            frame.stamp <= now || self.done + self.header_len() + frame.body.len() <= self.old
        };
        // A stamp is only the client's word, so none holds a frame back for more than a turn.
        Ok(self
            .peek(MAX_FRAME_BYTES)?
            .filter(is_due)
            .map(|frame| Frame { stamp: frame.stamp.min(now), ..frame }))
    }

    /// Moves past a frame whose body had `len` bytes.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.done += self.header_len() + len;
    }

    pub fn has_frame(&self) -> bool {
        !matches!(self.peek(MAX_FRAME_BYTES), Ok(None))
    }

    /// What has not been applied.
    pub fn pending(&self) -> &[u8] {
        &self.bytes[self.done..]
    }

    /// How much of that has waited for a turn already.
    pub fn overdue(&self) -> usize {
        self.old.saturating_sub(self.done)
    }

    pub fn set_overdue(&mut self, len: usize) {
        self.old = self.done + len;
    }
}
