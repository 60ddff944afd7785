//! A set of ranges that merges neighbours and finds the best fit in logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Extent;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Extents {
    len_by_start: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
    total: u64,
}

impl Extents {
    pub fn total(&self) -> u64 {
        self.total
    }

    /// The start of the smallest range that has `len` bytes, and the lowest among equals.
    pub fn best_fit(&self, len: u64) -> Option<u64> {
        self.by_len.range((len, 0)..).next().map(|&(_, start)| start)
    }

    pub fn largest(&self) -> Option<Extent> {
        self.by_len.last().map(|&(len, start)| Extent { start, len })
    }

    pub fn iter(&self) -> impl Iterator<Item = Extent> {
        self.len_by_start.iter().map(|(&start, &len)| Extent { start, len })
    }

    /// Adds a range that overlaps none in the set.
    pub fn insert(&mut self, extent: Extent) {
        let (mut start, mut end) = (extent.start, extent.end());
        if let Some(before) = self.last_before(start).filter(|before| before.end() == start) {
            self.unlink(before);
            start = before.start;
        }
        if let Some(&len) = self.len_by_start.get(&end) {
            self.unlink(Extent { start: end, len });
            end += len;
        }
        self.link(start, end);
    }

    /// Removes whatever the set has of a range.
    pub fn remove(&mut self, cut: Extent) {
        while let Some(hit) = self.last_before(cut.end()).filter(|hit| hit.end() > cut.start) {
            self.unlink(hit);
            self.link(hit.start, cut.start);
            self.link(cut.end(), hit.end());
        }
    }

    /// The last range that starts before `position`.
    pub fn last_before(&self, position: u64) -> Option<Extent> {
        self.len_by_start.range(..position).next_back().map(|(&start, &len)| Extent { start, len })
    }

    fn link(&mut self, start: u64, end: u64) {
        if start < end {
            self.len_by_start.insert(start, end - start);
            self.by_len.insert((end - start, start));
            self.total += end - start;
        }
    }

    fn unlink(&mut self, Extent { start, len }: Extent) {
        self.len_by_start.remove(&start);
        self.by_len.remove(&(len, start));
        self.total -= len;
    }
}
