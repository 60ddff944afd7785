//! The messages that an importer has taken from JetStream and not yet answered for.

use std::cell::RefCell;
use std::mem;

use anyhow::{Context, Result};
use async_nats::Subject;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::streams::Load;

/// One delivery, as the subject for its acknowledgement describes it.
#[derive(Clone, Copy)]
pub struct Delivery {
    /// The message's place in the stream, and the number of its local receipt.
    pub sequence: u64,
    /// When it was stored. It tells messages apart if the stream is made anew.
    timestamp: u64,
}

impl Delivery {
    /// Reads `$JS.ACK.[domain.account.]stream.consumer.count.sequence.delivery.timestamp.pending`.
    pub fn parse(reply: &str) -> Result<Self> {
        let skipped = if reply.bytes().filter(|&byte| byte == b'.').count() > 8 { 6 } else { 4 };
        // For tokens this short, a set of one is quicker than the search for a character.
        let mut numbers = reply.split(['.']).skip(skipped).map(|token| token.parse().ok());
        let mut next = || numbers.next().flatten().context("a delivery has a malformed subject");
        let (_, sequence, _, timestamp) = (next()?, next()?, next()?, next()?);
        Ok(Self { sequence, timestamp })
    }
}

pub struct Held {
    pub reply: Subject,
    /// The object that has its payload.
    pub object: Option<String>,
    timestamp: u64,
    bytes: u64,
    object_bytes: u64,
    is_new: bool,
    /// It has become a dead letter in memory, and no longer counts against the window.
    pub is_dead: bool,
}

pub enum Arrival {
    New,
    /// It is in the local queue already, from an earlier delivery.
    Known,
    /// Another message has its sequence.
    Conflicting,
}

#[derive(Default)]
pub struct Contents {
    held: FxHashMap<u64, Held>,
    dead: u64,
    bytes: u64,
    /// How much of `bytes` has been read from objects.
    pub object_bytes: u64,
}

impl Contents {
    pub fn load(&self) -> Load {
        Load { messages: self.held.len() as u64 - self.dead, bytes: self.bytes }
    }
}

#[derive(Default)]
pub struct Window {
    contents: RefCell<Contents>,
    has_shrunk: Notify,
}

impl Window {
    pub fn add(&self, delivery: Delivery, reply: Subject, bytes: u64) -> Arrival {
        let (contents, timestamp) = (&mut *self.contents.borrow_mut(), delivery.timestamp);
        match contents.held.get_mut(&delivery.sequence) {
            Some(held) if held.timestamp != timestamp => Arrival::Conflicting,
            Some(held) => {
                held.reply = reply;
                Arrival::Known
            }
            None => {
                let held = Held {
                    reply,
                    object: None,
                    timestamp,
                    bytes,
                    object_bytes: 0,
                    is_new: true,
                    is_dead: false,
                };
                contents.held.insert(delivery.sequence, held);
                contents.bytes += bytes;
                Arrival::New
            }
        }
    }

    pub fn add_object(&self, sequence: u64, name: &str, bytes: u64) {
        let contents = &mut *self.contents.borrow_mut();
        if let Some(held) = contents.held.get_mut(&sequence) {
            (held.object, held.object_bytes) = (Some(name.into()), bytes);
            contents.bytes += bytes;
            contents.object_bytes += bytes;
        }
    }

    /// Keeps a message in progress, but gives its room to others.
    pub fn set_aside(&self, sequence: u64) {
        if let Some(held) = self.remove(sequence) {
            let contents = &mut *self.contents.borrow_mut();
            contents
                .held
                .insert(sequence, Held { bytes: 0, object_bytes: 0, is_dead: true, ..held });
            contents.dead += 1;
        }
    }

    /// From here on it is not kept in progress, so if its answer is lost, it comes again.
    pub fn remove(&self, sequence: u64) -> Option<Held> {
        let contents = &mut *self.contents.borrow_mut();
        let held = contents.held.remove(&sequence)?;
        contents.dead -= u64::from(held.is_dead);
        contents.bytes -= held.bytes + held.object_bytes;
        contents.object_bytes -= held.object_bytes;
        self.has_shrunk.notify_waiters();
        Some(held)
    }

    pub fn remove_all(&self) -> impl Iterator<Item = Held> + use<> {
        self.contents.take().held.into_values()
    }

    /// The reply subjects of the messages that were already here at the previous call.
    pub fn lingering(&self) -> Vec<Subject> {
        let held = &mut self.contents.borrow_mut().held;
        let old = |held: &mut Held| (!mem::take(&mut held.is_new)).then(|| held.reply.clone());
        held.values_mut().filter_map(old).collect()
    }

    /// Waits until `is_enough` holds, and gives the load at that time.
    pub async fn shrink_until(&self, is_enough: impl Fn(&Contents) -> bool) -> Load {
        while !is_enough(&self.contents.borrow()) {
            self.has_shrunk.notified().await;
        }
        self.contents.borrow().load()
    }
}

#[cfg(test)]
mod tests {
    use super::Delivery;

    #[test]
    fn both_forms_of_the_subject_are_read() {
        for reply in ["$JS.ACK.s.c.2.7.9.1234.0", "$JS.ACK._.hash.s.c.2.7.9.1234.0.extra"] {
            let Delivery { sequence, timestamp } = Delivery::parse(reply).unwrap();
            assert_eq!((sequence, timestamp), (7, 1234));
        }
        assert!(Delivery::parse("_INBOX.abc").is_err());
    }
}
