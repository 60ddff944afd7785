//! Sets of keys. Those of one backlog lie close together, so they are kept as bits.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) fn word_and_bit(key: u64) -> (u64, u64) {
    (key / 64, 1 << (key % 64))
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Keys(BTreeMap<u64, u64>);

impl Keys {
    /// False if it was there already.
    pub fn insert(&mut self, key: u64) -> bool {
        let (word, bit) = word_and_bit(key);
        let bits = self.0.entry(word).or_default();
        std::mem::replace(bits, *bits | bit) & bit == 0
    }

    pub fn contains(&self, key: u64) -> bool {
        let (word, bit) = word_and_bit(key);
        self.0.get(&word).is_some_and(|bits| bits & bit != 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|(&word, &bits)| {
            (0..64).filter(move |at| bits >> at & 1 == 1).map(move |at| word * 64 + at)
        })
    }

    /// How many words of 64 keys it takes.
    pub fn words(&self) -> usize {
        self.0.len()
    }
}
