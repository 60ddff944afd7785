//! The messages of one queue that wait, and the counts of all that are unfinished.

use brokerd_protocol::{Order, WhenFull};
use serde::{Deserialize, Serialize};

use super::backlog::{Backlog, SortBy};
use super::rules::Rules;
use super::segments::Segments;
use crate::objects::{Bundle, Load, Message};
use crate::random::Random;
use crate::time::Time;

/// The resolution of a shuffle's draws. It leaves room for 2^43 messages.
const DRAW_SCALE: f64 = (1 << 20) as f64;

/// Where an unfinished message is.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Delayed,
    Ready,
    Offered,
    Claimed,
}

impl State {
    /// Those that have a [backlog](Messages::backlog_of).
    pub const WAITING: [Self; 2] = [Self::Ready, Self::Delayed];
}

#[derive(Serialize, Deserialize)]
pub struct Messages {
    pub backlog: Backlog,
    pub delayed: Backlog,
    pub segments: Segments,
    /// What counts against the queue's bounds: all but the claimed messages.
    pub load: Load,
    pub claimed: u64,
    /// For a shuffle: what draws the ranks, and the highest rank that has been delivered.
    pub shuffle: Option<(Random, i64)>,
}

impl Messages {
    pub fn new(rules: &Rules, seed: u64) -> Self {
        let sort_by = if rules.order == Order::Fifo { SortBy::Segment } else { SortBy::Rank };
        let backlog = Backlog::new(sort_by, rules.when_full == WhenFull::DropOldest);
        let delayed = Backlog::new(SortBy::Due, false);
        let shuffle =
            (rules.order == Order::Shuffle).then(|| (Random(rules.seed.unwrap_or(seed)), 0));
        let (segments, load, claimed) = Default::default();
        Self { backlog, delayed, segments, load, claimed, shuffle }
    }

    #[inline]
    pub fn backlog_of(&self, state: State) -> &Backlog {
        if state == State::Delayed { &self.delayed } else { &self.backlog }
    }

    pub fn backlog_of_mut(&mut self, state: State) -> &mut Backlog {
        if state == State::Delayed { &mut self.delayed } else { &mut self.backlog }
    }

    /// Those of ready messages first.
    pub fn bundles(&self) -> impl Iterator<Item = &Bundle> + Clone {
        self.backlog.bundles().chain(self.delayed.bundles())
    }

    /// Counts a message into a state.
    #[inline]
    pub fn enter(&mut self, state: State, message: &Message) {
        *self.count_of(state, message.segment) += 1;
        if state == State::Claimed {
            self.claimed += 1
        } else {
            self.load += Load::one(message.size())
        }
    }

    /// Counts a message out of a state.
    #[inline]
    pub fn leave(&mut self, state: State, message: &Message) {
        *self.count_of(state, message.segment) -= 1;
        if state == State::Claimed {
            self.claimed -= 1
        } else {
            self.load -= Load::one(message.size())
        }
    }

    #[inline]
    fn count_of(&mut self, state: State, segment: u32) -> &mut u64 {
        let segment = self.segments.of(segment);
        match state {
            State::Delayed => &mut segment.delayed,
            State::Ready => &mut segment.ready,
            State::Offered => &mut segment.offered,
            State::Claimed => &mut segment.claimed,
        }
    }

    pub fn unfinished(&self) -> u64 {
        self.load.items + self.claimed
    }

    /// Makes a message ready, in the place that its serial and its rank give it.
    #[inline]
    pub fn push(&mut self, mut message: Message) {
        if let Some((random, last_draw)) = &mut self.shuffle {
            // Exponential waits have no memory, so each message is equally likely to be next.
            message.rank = last_draw.saturating_add((random.exponential() * DRAW_SCALE) as i64);
        }
        self.put_back(message);
    }

    /// Makes a message ready in the place that it had.
    #[inline]
    pub fn put_back(&mut self, message: Message) {
        self.enter(State::Ready, &message);
        self.backlog.insert(message);
    }

    pub fn push_delayed(&mut self, mut message: Message, due: Time) {
        message.since = due;
        self.enter(State::Delayed, &message);
        self.delayed.insert(message);
    }

    /// The message that is next, unless a mark or a bundle comes first.
    #[inline]
    pub fn next(&self) -> Option<&Message> {
        self.backlog.first().filter(|_| self.segments.first().ready > 0)
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Message> {
        self.backlog.pop_first().inspect(|message| self.leave(State::Ready, message))
    }

    /// A consumer has taken the message. An offer alone must not change a shuffle's later draws.
    #[inline]
    pub fn note_delivery(&mut self, message: &Message) {
        if let Some((_, last_draw)) = &mut self.shuffle {
            *last_draw = message.rank.max(*last_draw);
        }
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<Message> {
        self.backlog.pop_expired(now).inspect(|message| self.leave(State::Ready, message))
    }

    /// The oldest that is ready, else the first that is delayed.
    pub fn pop_oldest(&mut self) -> Option<Message> {
        let ready = self.backlog.pop_oldest().inspect(|message| self.leave(State::Ready, message));
        ready.or_else(|| self.pop_delayed(Time(u64::MAX)))
    }

    /// Whether the [oldest](Self::pop_oldest) is in a bundle.
    pub fn is_held_up(&self) -> bool {
        if self.backlog.is_empty() { self.delayed.is_held_up() } else { self.backlog.is_held_up() }
    }

    /// A delayed message that is due by `now`.
    #[inline]
    pub fn pop_delayed(&mut self, now: Time) -> Option<Message> {
        self.delayed.first().filter(|first| first.since <= now)?;
        self.delayed.pop_first().inspect(|message| self.leave(State::Delayed, message))
    }

    pub fn push_bundle(&mut self, state: State, bundle: Bundle) {
        *self.count_of(state, bundle.segment) += bundle.load.items;
        self.load += bundle.load;
        self.backlog_of_mut(state).insert_bundle(bundle);
    }

    pub fn take_bundles(&mut self) -> Vec<Bundle> {
        let mut bundles = Vec::new();
        for state in State::WAITING {
            for bundle in self.backlog_of_mut(state).take_bundles() {
                *self.count_of(state, bundle.segment) -= bundle.load.items;
                self.load -= bundle.load;
                bundles.push(bundle);
            }
        }
        bundles
    }

    /// When the next delay or time to live ends.
    pub fn next_due(&self, now: Time) -> Option<Time> {
        let delay = self.delayed.first().map(|first| first.since);
        // One that has expired already is on its way from the disk.
        let bundle = self.backlog.next_bundle_to_expire().map(|it| it.0).filter(|&it| it > now);
        delay.into_iter().chain(self.backlog.next_expiry()).chain(bundle).min()
    }
}
