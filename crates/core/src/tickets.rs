//! The daemon's side of [tickets](brokerd_protocol::shared::ticket).

use brokerd_protocol::Ticket;
use serde::{Deserialize, Serialize};

use super::{ClientId, Host};

/// Hands out one client's words. The limits on what needs a word keep them from running out.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Words {
    free: Vec<usize>,
    ever_used: usize,
    /// No ticket that was ever issued on a free word has this count, or a higher one.
    fresh_count: u64,
}

impl Words {
    pub fn open(&mut self, host: &mut impl Host, client: ClientId) -> Tickets {
        let word = self.free.pop().unwrap_or_else(|| {
            self.ever_used += 1;
            self.ever_used - 1
        });
        host.swap_word(client, word, self.fresh_count);
        Tickets { client, word, taken: self.fresh_count, issued: self.fresh_count }
    }

    /// Reuses the word of tickets that have all been taken, or taken back.
    pub fn close(&mut self, tickets: &Tickets) {
        self.fresh_count = self.fresh_count.max(tickets.issued);
        self.free.push(tickets.word);
    }
}

/// A run of tickets on one word.
#[derive(Serialize, Deserialize)]
pub(super) struct Tickets {
    client: ClientId,
    word: usize,
    /// How far the client is known to have got.
    taken: u64,
    issued: u64,
}

impl Tickets {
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
    pub fn punch(&mut self) {
        self.taken += 1;
    }

    /// How many more have been taken since the last look.
    pub fn settle(&mut self, host: &mut impl Host, watch: bool) -> u64 {
        let count = host.read_word(self.client, self.word, watch);
        self.newly_taken(count)
    }

    /// Like [`settle`](Self::settle), but none of the rest can be taken any more.
    pub fn take_back(&mut self, host: &mut impl Host) -> u64 {
        let count = self.take_back_quietly(host);
        self.newly_taken(count)
    }

    /// Takes back the rest and returns the word's count, which may be anything, recording nothing.
    pub fn take_back_quietly(&self, host: &mut impl Host) -> u64 {
        host.swap_word(self.client, self.word, self.issued)
    }

    /// The client can write anything to its word, which gets it at most what it was offered.
    fn newly_taken(&mut self, count: u64) -> u64 {
        let len = count.clamp(self.taken, self.issued) - self.taken;
        self.taken += len;
        len
    }
}
