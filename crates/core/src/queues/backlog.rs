//! The messages that are ready, in the order in which they will go.
//!
//! The middle of a long backlog may be in [bundles](Bundle). Nothing behind a bundle goes before that
//! has been opened.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::objects::{Bundle, Message};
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
    /// The run goes on in these, and then in `tail`, which is empty unless there are any.
    bundles: VecDeque<Bundle>,
    tail: VecDeque<Message>,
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
        self.position(message.segment, (message.rank, message.serial))
    }

    #[inline]
    fn position(&self, segment: u32, (rank, serial): (i64, u64)) -> Position {
        (segment, if self.ranked { rank } else { 0 }, serial)
    }

    /// Whether a message with this key goes before all that are in bundles.
    #[inline]
    fn is_in_front(&self, key: Position) -> bool {
        self.bundles.front().is_none_or(|it| key < self.position(it.segment, it.first))
    }

    #[inline]
    pub fn insert(&mut self, message: Message) {
        let key = self.key(&message);
        let may_run = self.by_age.is_none() && message.ttl().is_none();
        let follows = |run: &VecDeque<_>| may_run && run.back().is_none_or(|it| self.key(it) < key);
        if self.is_in_front(key) && follows(&self.run) {
            self.run.push_back(message);
        } else if self.bundles.back().is_some_and(|it| self.position(it.segment, it.last) < key)
            && follows(&self.tail)
        {
            self.tail.push_back(message);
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
        self.run.front().map_or(self.is_in_front(key), |first| key < self.key(first)).then_some(key)
    }

    pub fn is_empty(&self) -> bool {
        self.run.is_empty() && self.rest.is_empty() && self.bundles.is_empty()
    }

    /// Whether its next message is in a bundle.
    pub fn is_held_up(&self) -> bool {
        !self.bundles.is_empty() && self.first().is_none()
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
        self.run.iter_mut().chain(&mut self.tail).chain(self.rest.values_mut())
    }

    /// Those that go before any bundle, in the order of delivery.
    pub fn upcoming(&self) -> impl Iterator<Item = &Message> {
        self.iter().take_while(|it| self.is_in_front(self.key(it)))
    }

    /// All that are in no bundle, in the order of delivery.
    pub fn iter(&self) -> impl Iterator<Item = &Message> {
        let (mut run, mut rest) =
            (self.run.iter().chain(&self.tail).peekable(), self.rest.iter().peekable());
        std::iter::from_fn(move || {
            let before_run =
                |(key, _): &(&Position, _)| run.peek().is_none_or(|first| **key < self.key(first));
            rest.next_if(before_run).map(|(_, message)| message).or_else(|| run.next())
        })
    }

    #[inline]
    pub fn bundles(&self) -> &VecDeque<Bundle> {
        &self.bundles
    }

    /// The length of the run before the first bundle.
    pub fn front_len(&self) -> usize {
        self.run.len()
    }

    /// The same, if the run seems to be of messages that a bundle can hold.
    pub fn bundleable_len(&self) -> Option<usize> {
        self.run.back().filter(|it| Bundle::can_hold(it)).map(|_| self.run.len())
    }

    /// Has `bundle` take the next `len` messages, or as many as have about `bytes`. The first bundle
    /// leaves a `front` of so many. False if there are too few.
    pub fn add_bundle(
        &mut self,
        front: usize,
        len: usize,
        bytes: usize,
        bundle: impl FnOnce(Vec<Message>) -> Bundle,
    ) -> bool {
        if self.bundles.is_empty() && self.run.len() >= front + len {
            self.tail = self.run.split_off(front);
            self.run.shrink_to_fit();
        }
        if self.tail.len() < len {
            return false;
        }
        let (mut messages, mut weight) = (Vec::<Message>::new(), 0);
        while (messages.len() < len && weight < bytes)
            && self
                .tail
                .front()
                .is_some_and(|it| messages.first().is_none_or(|first| first.segment == it.segment))
            && let Some(message) = self.tail.pop_front()
        {
            if Bundle::can_hold(&message) {
                weight += message.weight();
                messages.push(message);
            } else {
                self.rest.insert(self.key(&message), message);
            }
        }
        self.bundles.extend((!messages.is_empty()).then(|| bundle(messages)));
        self.join_tail();
        true
    }

    /// For a handover: adds a bundle behind the others, before any message has been inserted.
    pub fn push_bundle(&mut self, bundle: Bundle) {
        self.bundles.push_back(bundle);
    }

    /// Replaces the first bundle by its messages.
    pub fn open_bundle(&mut self, open: impl FnOnce(Bundle) -> Vec<Message>) {
        self.run.extend(self.bundles.pop_front().map(open).into_iter().flatten());
        self.join_tail();
    }

    pub fn take_bundles(&mut self) -> Vec<Bundle> {
        let bundles = std::mem::take(&mut self.bundles).into();
        self.join_tail();
        bundles
    }

    fn join_tail(&mut self) {
        if self.bundles.is_empty() {
            self.run.extend(std::mem::take(&mut self.tail));
        } else if self.tail.capacity() > KEPT_CAPACITY.max(8 * self.tail.len()) {
            self.tail.shrink_to(KEPT_CAPACITY.max(2 * self.tail.len()));
        }
    }
}
