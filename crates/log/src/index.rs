//! What the records so far come to: the queues, and where each unfinished message lies.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use crate::change::Definition;
use crate::format::Record;

/// Where a record lies.
#[derive(Clone, Copy)]
pub struct Location {
    pub segment: u64,
    pub offset: u64,
    pub len: u64,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub serial: u64,
    pub put: Location,
    /// Its last move since then.
    pub moved: Option<Location>,
}

/// The puts in one segment.
#[derive(Default)]
struct Puts {
    /// Some may have been finished, or copied to a later segment.
    keys: VecDeque<u64>,
    /// The bytes of those that are unfinished and still here.
    live: u64,
}

#[derive(Default)]
pub struct Index {
    pub queues: BTreeMap<u64, Definition>,
    pub messages: FxHashMap<u64, Entry>,
    /// The highest key, serial or queue number in any record.
    pub highest: u64,
    /// The bytes of the puts of unfinished messages.
    pub live: u64,
    puts: BTreeMap<u64, Puts>,
}

impl Index {
    pub fn apply(&mut self, record: Record<'_>, location: Location) {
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
            Record::Put(metadata, _) => {
                self.finish(metadata.key);
                let entry = Entry { serial: metadata.serial, put: location, moved: None };
                self.messages.insert(metadata.key, entry);
                let puts = self.puts.entry(location.segment).or_default();
                puts.keys.push_back(metadata.key);
                puts.live += location.len;
                self.live += location.len;
            }
            Record::Move(metadata) => {
                if let Some(entry) = self.messages.get_mut(&metadata.key) {
                    (entry.serial, entry.moved) = (metadata.serial, Some(location));
                }
            }
            Record::Finish(keys) => keys.into_iter().for_each(|key| self.finish(key)),
        }
    }

    pub fn finish(&mut self, key: u64) {
        if let Some(Entry { put, .. }) = self.messages.remove(&key) {
            self.puts.entry(put.segment).or_default().live -= put.len;
            self.live -= put.len;
        }
    }

    pub fn live_in(&self, segment: u64) -> u64 {
        self.puts.get(&segment).map_or(0, |puts| puts.live)
    }

    /// The first unfinished messages of a segment: `len` bytes of them, and at least one.
    pub fn first_in(&mut self, segment: u64, len: u64) -> Vec<Entry> {
        let Some(Puts { keys, .. }) = self.puts.get_mut(&segment) else { return Vec::new() };
        let entry_of =
            |key: &u64| self.messages.get(key).filter(|entry| entry.put.segment == segment);
        keys.drain(..keys.iter().take_while(|key| entry_of(key).is_none()).count());
        let mut taken = 0;
        let is_wanted = |entry: &Entry| {
            let before = taken;
            taken += entry.put.len;
            before <= len
        };
        keys.iter().filter_map(entry_of).copied().take_while(is_wanted).collect()
    }

    /// Forgets a segment that has no unfinished message.
    pub fn drop_segment(&mut self, segment: u64) {
        self.puts.remove(&segment);
        self.messages.shrink_to(4096.max(2 * self.messages.len()));
    }
}
