//! The messages that are ready, in the order in which they will go, or those that are delayed.
//!
//! Most of a long backlog may be in [bundles](Bundle). Each is sorted, and their ranges may overlap.
//! Nothing behind a bundle's first message goes before that bundle has been opened.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Included, Unbounded};

use serde::{Deserialize, Serialize};

use crate::objects::{Bundle, Message};
use crate::time::Time;

/// Segment, rank and serial, or 0, due time and serial. The smallest goes first.
pub type Position = (u32, i64, u64);

const BEFORE_ALL: Position = (0, i64::MIN, 0);

/// A run that has been this long gives its memory back as it drains.
const KEPT_CAPACITY: usize = 4096;

/// So many messages of the run may be moved to let those of a bundle in behind them.
const MOST_SHIFTED: usize = 1 << 15;

/// What orders a backlog, before the serials do.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum SortBy {
    #[default]
    Segment,
    Rank,
    /// A delayed message's `since` is when it is due.
    Due,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Backlog {
    sort_by: SortBy,
    /// Messages that came in order, which in a FIFO queue is nearly all. It is sorted.
    run: VecDeque<Message>,
    /// The others, and all that may have to be removed from the middle.
    rest: BTreeMap<Position, Message>,
    by_expiry: BTreeSet<(Time, Position)>,
    /// Only where the oldest has to be found, and is not simply the first.
    by_age: Option<BTreeMap<u64, Position>>,
    /// By their first messages.
    bundles: BTreeMap<Position, Bundle>,
    bundles_by_expiry: BTreeSet<(Time, Position)>,
    bundled_len: u64,
    sweep: Option<Sweep>,
    /// About how many messages the last sweep has found that no bundle can hold.
    passed_over: usize,
}

/// Bundles are made from front to back, and then of what joins behind.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Sweep {
    done_to: Position,
    has_caught_up: bool,
}

impl Backlog {
    pub fn new(sort_by: SortBy, drops_oldest: bool) -> Self {
        let by_age = (sort_by == SortBy::Rank && drops_oldest).then(BTreeMap::new);
        Self { sort_by, by_age, ..Self::default() }
    }

    #[inline]
    fn key(&self, message: &Message) -> Position {
        self.position(message.segment, (message.rank, message.serial), message.since)
    }

    #[inline]
    fn position(&self, segment: u32, (rank, serial): (i64, u64), since: Time) -> Position {
        match self.sort_by {
            SortBy::Segment => (segment, 0, serial),
            SortBy::Rank => (segment, rank, serial),
            SortBy::Due => (0, since.0.try_into().unwrap_or(i64::MAX), serial),
        }
    }

    /// A time to live begins when the delay ends.
    #[inline]
    fn expiry(&self, message: &Message) -> Option<Time> {
        message.expiry().filter(|_| self.sort_by != SortBy::Due)
    }

    /// Whether a message with this key goes before all that are in bundles.
    #[inline]
    fn is_in_front(&self, key: Position) -> bool {
        self.bundles.first_key_value().is_none_or(|(&first, _)| key < first)
    }

    #[inline]
    pub fn insert(&mut self, message: Message) {
        let key = self.key(&message);
        let may_run = self.by_age.is_none() && self.expiry(&message).is_none();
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
        if let Some(expiry) = self.expiry(&message) {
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

    pub fn len(&self) -> u64 {
        (self.run.len() + self.rest.len()) as u64 + self.bundled_len
    }

    pub fn is_empty(&self) -> bool {
        self.run.is_empty() && self.rest.is_empty() && self.bundles.is_empty()
    }

    /// Whether its next message is in a bundle.
    #[inline]
    pub fn is_held_up(&self) -> bool {
        !self.bundles.is_empty() && self.first().is_none()
    }

    #[inline]
    pub fn first(&self) -> Option<&Message> {
        let first = self.first_of_rest().map_or(self.run.front(), |key| self.rest.get(&key));
        first.filter(|it| self.bundles.is_empty() || self.is_in_front(self.key(it)))
    }

    #[inline]
    pub fn pop_first(&mut self) -> Option<Message> {
        if self.is_held_up() {
            return None;
        }
        if let Some(key) = self.first_of_rest() {
            return self.remove(key);
        }
        self.shrink_run();
        self.run.pop_front()
    }

    #[inline]
    fn shrink_run(&mut self) {
        if self.run.capacity() > KEPT_CAPACITY && self.run.len() < self.run.capacity() / 4 {
            self.run.shrink_to(self.run.capacity() / 2);
        }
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
        self.passed_over = self.passed_over.saturating_sub(1);
        self.take_from_rest(key)
    }

    fn take_from_rest(&mut self, key: Position) -> Option<Message> {
        let message = self.rest.remove(&key)?;
        if let Some(expiry) = self.expiry(&message) {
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

    /// Those that go before any bundle, in the order of delivery.
    pub fn upcoming(&self) -> impl Iterator<Item = &Message> {
        self.iter().take_while(|it| self.is_in_front(self.key(it)))
    }

    /// All that are in no bundle, in the order of delivery.
    pub fn iter(&self) -> impl Iterator<Item = &Message> {
        self.behind(BEFORE_ALL)
    }

    fn behind(&self, from: Position) -> impl Iterator<Item = &Message> {
        let mut run = self.run.range(self.run_through(from)..).peekable();
        let mut rest = self.rest.range((Excluded(from), Unbounded)).peekable();
        std::iter::from_fn(move || {
            let before_run =
                |(key, _): &(&Position, _)| run.peek().is_none_or(|first| **key < self.key(first));
            rest.next_if(before_run).map(|(_, message)| message).or_else(|| run.next())
        })
    }

    /// How many messages of the run have this position or an earlier one.
    fn run_through(&self, position: Position) -> usize {
        match position {
            BEFORE_ALL => 0,
            _ => self.run.partition_point(|it| self.key(it) <= position),
        }
    }
}

impl Backlog {
    /// In the order in which they must be opened.
    pub fn bundles(&self) -> impl ExactSizeIterator<Item = &Bundle> + Clone {
        self.bundles.values()
    }

    /// The bundle that is first to have only messages that have expired, or that never will.
    pub fn next_bundle_to_expire(&self) -> Option<(Time, &Bundle)> {
        self.bundles_by_expiry.first().map(|(expiry, at)| (*expiry, &self.bundles[at]))
    }

    /// When the oldest message in a bundle was put.
    pub fn bundled_since(&self) -> Option<Time> {
        let candidates = if self.sort_by == SortBy::Rank { usize::MAX } else { 1 };
        self.bundles().take(candidates).map(|it| it.since).min()
    }

    /// Whether a bundle begins among the first `len` messages.
    pub fn has_bundle_within(&self, len: usize) -> bool {
        self.bundles.first_key_value().is_some_and(|(&first, _)| {
            self.run_through(first) + self.rest.range(..first).take(len).count() < len
        })
    }

    /// How many messages a new sweep might put into bundles. 0 while one is under way.
    #[inline]
    pub fn unswept_len(&self) -> usize {
        match self.sweep {
            Some(Sweep { has_caught_up: false, .. }) => 0,
            _ => (self.run.len() + self.rest.len()).saturating_sub(self.passed_over / 8 * 9),
        }
    }

    pub fn begin_sweep(&mut self) {
        (self.sweep, self.passed_over) =
            (Some(Sweep { done_to: BEFORE_ALL, has_caught_up: false }), 0);
    }

    #[inline]
    pub fn is_swept(&self) -> bool {
        self.sweep.is_some()
    }

    /// Whether the sweep has `len` messages before it, once it has passed a `front` of so many.
    pub fn advance_sweep(&mut self, front: usize, len: usize) -> bool {
        let Some(Sweep { mut done_to, .. }) = self.sweep else { return false };
        let has_enough = |from| {
            let rest = self.rest.range((Excluded(from), Unbounded));
            self.run.len() - self.run_through(from) + rest.take(len).count() >= len
        };
        let is_due = has_enough(done_to)
            && self.iter().nth(front - 1).is_some_and(|last| {
                done_to = done_to.max(self.key(last));
                has_enough(done_to)
            });
        self.sweep = (is_due || !self.bundles.is_empty())
            .then_some(Sweep { done_to, has_caught_up: !is_due });
        is_due
    }

    /// What the next bundle is made of: up to `len` messages of one segment, with about `bytes`.
    pub fn next_to_bundle(&self, len: usize, bytes: usize) -> impl Iterator<Item = &Message> {
        let (mut segment, mut weight) = (None, 0);
        let next = self.sweep.into_iter().flat_map(|sweep| self.behind(sweep.done_to));
        next.take(len).take_while(move |it| {
            let has_room = weight < bytes;
            weight += it.weight();
            has_room && *segment.get_or_insert(it.segment) == it.segment
        })
    }

    /// Has `bundle` take those of the [next messages](Self::next_to_bundle) that it can hold.
    pub fn add_bundle(
        &mut self,
        len: usize,
        bytes: usize,
        bundle: impl FnOnce(Vec<Message>) -> Bundle,
    ) {
        let last = self.next_to_bundle(len, bytes).last().map(|it| self.key(it));
        let Some((sweep, last)) = self.sweep.zip(last) else { return };
        self.sweep = Some(Sweep { done_to: last, ..sweep });

        let in_run = self.run_through(sweep.done_to)..self.run_through(last);
        let (mut messages, others): (Vec<_>, Vec<_>) =
            self.run.drain(in_run).partition(Bundle::can_hold);
        self.shrink_run();
        others.into_iter().for_each(|it| _ = self.rest.insert(self.key(&it), it));
        let in_rest = self.rest.range((Excluded(sweep.done_to), Included(last)));
        for (key, can_hold) in
            in_rest.map(|(&key, it)| (key, Bundle::can_hold(it))).collect::<Vec<_>>()
        {
            match can_hold {
                true => messages.extend(self.take_from_rest(key)),
                false => self.passed_over += 1,
            }
        }
        messages.sort_by_key(|it| self.key(it));
        if !messages.is_empty() {
            self.insert_bundle(bundle(messages));
        }
    }

    pub fn position_of(&self, bundle: &Bundle) -> Position {
        self.position(bundle.segment, bundle.first, bundle.since)
    }

    pub fn insert_bundle(&mut self, bundle: Bundle) {
        let at = self.position_of(&bundle);
        let expiry = bundle.expiry.filter(|_| self.sort_by != SortBy::Due);
        self.bundles_by_expiry.extend(expiry.map(|it| (it, at)));
        self.bundled_len += bundle.load.items;
        self.bundles.insert(at, bundle);
    }

    pub fn bundle_at(&self, at: Position) -> &Bundle {
        &self.bundles[&at]
    }

    /// Removes a bundle, whose messages are to be [inserted](Self::insert_opened).
    pub fn remove_bundle(&mut self, at: Position) -> Bundle {
        let bundle = self.bundles.remove(&at).expect("the bundle is there");
        bundle.expiry.inspect(|&it| _ = self.bundles_by_expiry.remove(&(it, at)));
        self.bundled_len -= bundle.load.items;
        bundle
    }

    pub fn insert_opened(&mut self, messages: Vec<Message>) {
        let [at, end] = [0, messages.len() - 1].map(|it| self.run_through(self.key(&messages[it])));
        if at == end && at <= MOST_SHIFTED && messages.iter().all(|it| self.expiry(it).is_none()) {
            let front: Vec<Message> = self.run.drain(..at).chain(messages).collect();
            front.into_iter().rev().for_each(|it| self.run.push_front(it));
        } else {
            messages.into_iter().for_each(|it| self.insert_out_of_order(self.key(&it), it, false));
        }
        self.sweep.take_if(|_| self.bundles.is_empty());
    }

    pub fn take_bundles(&mut self) -> Vec<Bundle> {
        (self.sweep, self.bundles_by_expiry, self.bundled_len) = Default::default();
        std::mem::take(&mut self.bundles).into_values().collect()
    }
}
