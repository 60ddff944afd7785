//! The daemon's side of [tickets](brokerd_protocol::shared::ticket), by which a client takes what
//! it has been offered without sending a request.

use brokerd_protocol::Ticket;
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::ids::ClientId;

/// Hands out one client's words. The limits on what needs a word keep them from running out.
#[derive(Default, Serialize, Deserialize)]
pub struct Words {
    free: Vec<usize>,
    ever_used: usize,
    /// No ticket that was ever issued on a free word has this count, or a higher one.
    pub fresh_count: u64,
}

impl Words {
    pub fn open(&mut self, host: &mut dyn Host, client: ClientId) -> Tickets {
        let word = self.free.pop().unwrap_or_else(|| {
            self.ever_used += 1;
            self.ever_used - 1
        });
        host.swap_word(client, word, self.fresh_count);
        Tickets { client, word, taken: self.fresh_count, issued: self.fresh_count }
    }

    pub fn close(&mut self, tickets: &Tickets) {
        self.fresh_count = self.fresh_count.max(tickets.issued);
        self.free.push(tickets.word);
    }
}

/// A run of tickets on one word.
#[derive(Serialize, Deserialize)]
pub struct Tickets {
    pub(super) client: ClientId,
    word: usize,
    /// How far the client is known to have got.
    taken: u64,
    issued: u64,
}

impl Tickets {
    /// `len` tickets from `first` that the client has taken, and whose word has been freed.
    pub fn spent(client: ClientId, first: Ticket, len: u64) -> Self {
        Self { client, word: first.index(), taken: first.count(), issued: first.count() + len }
    }

    /// The first ticket that is not known to be taken.
    pub fn next(&self) -> Ticket {
        Ticket::new(self.word, self.taken)
    }

    /// The ticket after the last.
    pub fn end(&self) -> Ticket {
        Ticket::new(self.word, self.issued)
    }

    /// Issues `len` more, and returns the first of them.
    pub fn issue(&mut self, len: u64) -> Ticket {
        let first = self.end();
        self.issued += len;
        first
    }

    /// Records that the next ticket was used, as a request has shown.
    pub fn mark_used(&mut self) {
        self.taken += 1;
    }

    /// How many more have been taken since the last poll.
    pub fn poll(&mut self, host: &mut dyn Host) -> u64 {
        let count = host.read_word(self.client, self.word);
        self.newly_taken(count)
    }

    /// Like [`poll`](Self::poll), but none of the rest can be taken any more.
    pub fn take_back(&mut self, host: &mut dyn Host) -> u64 {
        let count = self.freeze(host);
        self.newly_taken(count)
    }

    /// Voids the rest, and returns the word's count. The client may have set that to anything.
    pub fn freeze(&self, host: &mut dyn Host) -> u64 {
        host.swap_word(self.client, self.word, self.issued)
    }

    /// Whatever the client writes to its word gets it at most what it was offered.
    fn newly_taken(&mut self, count: u64) -> u64 {
        let len = count.clamp(self.taken, self.issued) - self.taken;
        self.taken += len;
        len
    }
}
