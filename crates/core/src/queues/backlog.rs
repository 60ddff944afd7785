//! The messages that are ready, in the order in which they will go.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::objects::Message;
use crate::time::Time;

/// Segment, rank and serial. The smallest goes first.
type Position = (u32, i64, u64);

/// A run that has been this long gives its memory back as it drains.
const KEPT_CAPACITY: usize = 4096;

#[derive(Default, Serialize, Deserialize)]
pub struct Backlog {
    ranked: bool,
    /// Messages that came in order, which in a FIFO queue is nearly all. It is sorted.
    run: VecDeque<Message>,
    /// The others, and all that may have to be removed from the middle.
    rest: BTreeMap<Position, Message>,
    by_expiry: BTreeSet<(Time, Position)>,
    /// Only where the oldest has to be found, and is not simply the first.
    by_age: Option<BTreeMap<u64, Position>>,
}

impl Backlog {
    pub fn new(ranked: bool, drops_oldest: bool) -> Self {
        Self { ranked, by_age: (ranked && drops_oldest).then(BTreeMap::new), ..Self::default() }
    }

    #[inline]
    fn key(&self, message: &Message) -> Position {
        (message.segment, if self.ranked { message.rank } else { 0 }, message.serial)
    }

    #[inline]
    pub fn insert(&mut self, message: Message) {
        let key = self.key(&message);
        let may_run = self.by_age.is_none() && message.ttl().is_none();
        if may_run && self.run.back().is_none_or(|last| self.key(last) < key) {
            self.run.push_back(message);
        } else {
            self.insert_out_of_order(key, message, may_run);
        }
    }

    fn insert_out_of_order(&mut self, key: Position, message: Message, may_run: bool) {
        if may_run && self.run.front().is_some_and(|first| key < self.key(first)) {
            return self.run.push_front(message);
        }
        if let Some(expiry) = message.expiry() {
            self.by_expiry.insert((expiry, key));
        }
        if let Some(by_age) = &mut self.by_age {
            by_age.insert(message.serial, key);
        }
        self.rest.insert(key, message);
    }

    /// The first key of `rest`, if it comes before the run.
    #[inline]
    fn first_of_rest(&self) -> Option<Position> {
        let (&key, _) = self.rest.first_key_value()?;
        self.run.front().is_none_or(|first| key < self.key(first)).then_some(key)
    }

    #[inline]
    pub fn first(&self) -> Option<&Message> {
        self.first_of_rest().map_or(self.run.front(), |key| self.rest.get(&key))
    }

    #[inline]
    pub fn pop_first(&mut self) -> Option<Message> {
        if let Some(key) = self.first_of_rest() {
            return self.remove(key);
        }
        if self.run.capacity() > KEPT_CAPACITY && self.run.len() < self.run.capacity() / 4 {
            self.run.shrink_to(self.run.capacity() / 2);
        }
        self.run.pop_front()
    }

    pub fn pop_oldest(&mut self) -> Option<Message> {
        match &self.by_age {
            Some(by_age) => self.remove(*by_age.first_key_value()?.1),
            None => self.pop_first(),
        }
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.by_expiry.first().map(|&(expiry, _)| expiry)
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<Message> {
        let &(_, key) = self.by_expiry.first().filter(|(expiry, _)| *expiry <= now)?;
        self.remove(key)
    }

    fn remove(&mut self, key: Position) -> Option<Message> {
        let message = self.rest.remove(&key)?;
        if let Some(expiry) = message.expiry() {
            self.by_expiry.remove(&(expiry, key));
        }
        if let Some(by_age) = &mut self.by_age {
            by_age.remove(&message.serial);
        }
        Some(message)
    }

    /// In no order, and only for changes that leave each message's place and time to live alone.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Message> {
        self.run.iter_mut().chain(self.rest.values_mut())
    }

    /// In the order of delivery.
    pub fn iter(&self) -> impl Iterator<Item = &Message> {
        let (mut run, mut rest) = (self.run.iter().peekable(), self.rest.iter().peekable());
        std::iter::from_fn(move || {
            let before_run =
                |(key, _): &(&Position, _)| run.peek().is_none_or(|first| **key < self.key(first));
            rest.next_if(before_run).map(|(_, message)| message).or_else(|| run.next())
        })
    }
}
