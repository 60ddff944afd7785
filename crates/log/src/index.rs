//! What the records so far come to: the queues, and which segment has each unfinished message.
//!
//! A small message takes about one bit here, so that a backlog is bounded by the disk.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::change::Definition;
use crate::format::{Location, Record};
use crate::keys::word_and_bit;

/// The puts in one segment.
#[derive(Default)]
struct Puts {
    /// How many are unfinished and still here: the small ones, and the large ones with their bytes.
    small: u64,
    large: u64,
    large_bytes: u64,
    /// All small ones that it has ever had. Their mean size stands for each.
    small_ever: u64,
    small_bytes_ever: u64,
}

#[derive(Default)]
pub struct Index {
    pub queues: BTreeMap<u64, Definition>,
    /// The highest key, serial or queue number in any record.
    pub highest: u64,
    /// The keys of the unfinished messages as bits, by their word and the segment of their puts.
    keys: BTreeMap<(u64, u64), u64>,
    large: FxHashMap<u64, Location>,
    /// Each message's last move since its put.
    moves: FxHashMap<u64, Location>,
    puts: BTreeMap<u64, Puts>,
}

impl Index {
    pub(crate) fn apply(&mut self, record: Record<'_>, location: Location) {
        if let Record::Put(metadata, _) | Record::Move(metadata) = &record {
            self.highest = self.highest.max(metadata.key).max(metadata.queue).max(metadata.serial);
        }
        match record {
            Record::Seal => {}
            Record::Define(definition) => {
                self.highest = self.highest.max(definition.number);
                self.queues.insert(definition.number, definition);
            }
            Record::Forget(number) => drop(self.queues.remove(&number)),
            Record::Put(metadata, _) => self.add(metadata.key, location),
            Record::Move(metadata) if self.segment_of(metadata.key).is_some() => {
                self.moves.insert(metadata.key, location);
            }
            Record::Move(_) => {}
            Record::Finish(keys) => keys.into_iter().for_each(|key| self.finish(key)),
            Record::Together(parts) => parts.into_iter().for_each(|it| self.apply(it, location)),
        }
    }

    fn add(&mut self, key: u64, put: Location) {
        self.finish(key);
        let (word, bit) = word_and_bit(key);
        *self.keys.entry((word, put.segment)).or_default() |= bit;
        let puts = self.puts.entry(put.segment).or_default();
        if put.is_large() {
            self.large.insert(key, put);
            (puts.large, puts.large_bytes) = (puts.large + 1, puts.large_bytes + put.len);
        } else {
            (puts.small, puts.small_ever) = (puts.small + 1, puts.small_ever + 1);
            puts.small_bytes_ever += put.len;
        }
    }

    pub(crate) fn finish(&mut self, key: u64) {
        let Some(segment) = self.segment_of(key) else { return };
        let (word, bit) = word_and_bit(key);
        let bits = self.keys.entry((word, segment)).or_default();
        *bits &= !bit;
        if *bits == 0 {
            self.keys.remove(&(word, segment));
        }
        self.moves.remove(&key);
        let puts = self.puts.entry(segment).or_default();
        match self.large.remove(&key) {
            Some(put) => {
                (puts.large, puts.large_bytes) = (puts.large - 1, puts.large_bytes - put.len)
            }
            None => puts.small -= 1,
        }
    }

    /// Which segment has the put of a message, unless that is finished.
    pub fn segment_of(&self, key: u64) -> Option<u64> {
        let (word, bit) = word_and_bit(key);
        let mut words = self.keys.range((word, 0)..=(word, u64::MAX));
        words.find(|(_, bits)| *bits & bit != 0).map(|(&(_, segment), _)| segment)
    }

    pub(crate) fn large_put(&self, key: u64) -> Option<Location> {
        self.large.get(&key).copied()
    }

    pub(crate) fn last_move(&self, key: u64) -> Option<Location> {
        self.moves.get(&key).copied()
    }

    /// How many messages are unfinished.
    pub fn count(&self) -> u64 {
        self.puts.keys().map(|&segment| self.count_in(segment)).sum()
    }

    pub(crate) fn count_in(&self, segment: u64) -> u64 {
        self.puts.get(&segment).map_or(0, |puts| puts.small + puts.large)
    }

    /// About how many bytes the puts of the unfinished messages have.
    pub fn live(&self) -> u64 {
        self.puts.values().map(Puts::live).sum()
    }

    pub(crate) fn live_in(&self, segment: u64) -> u64 {
        self.puts.get(&segment).map_or(0, Puts::live)
    }

    /// Forgets a segment that has no unfinished message.
    pub(crate) fn drop_segment(&mut self, segment: u64) {
        self.puts.remove(&segment);
        for map in [&mut self.large, &mut self.moves] {
            map.shrink_to(4096.max(2 * map.len()));
        }
    }
}

impl Puts {
    fn live(&self) -> u64 {
        self.large_bytes
            + self.small * self.small_bytes_ever.checked_div(self.small_ever).unwrap_or(0)
    }
}
