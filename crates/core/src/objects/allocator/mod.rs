//! Decides where blocks lie in the arena. Its records are here, out of every client's reach.
//!
//! Large blocks are runs of pages, found by best fit. Small ones are slots in slabs of pages, one
//! size to a slab. Pages that have been used and freed are *warm*: still in memory, so reusing them
//! costs no page faults. They are preferred until they are trimmed.

#[cfg(any(test, feature = "simulation"))]
mod audit;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::extents::Extents;
use crate::Extent;
use crate::ids::SlabId;
use crate::table::Table;

/// The allocator's page. The machine's may be a multiple of it, up to [`LARGEST_PAGE`].
const PAGE: u64 = 4096;
const LARGEST_PAGE: u64 = 64 << 10;
const ALIGNMENT: u64 = 64;
const MAX_SLAB_BYTES: u64 = 64 << 10;

/// What an arena has beyond twice its budget.
const SPARE_BYTES: u64 = 16 << 20;

/// The address range that a budget needs. It is larger, so fragmentation rarely matters.
pub fn arena_len(budget: u64) -> u64 {
    (2 * budget).next_multiple_of(PAGE) + SPARE_BYTES
}

/// The largest budget whose blocks need at most `len` bytes, in whole pages of any machine.
pub fn budget_within(len: u64) -> u64 {
    len.saturating_sub(SPARE_BYTES) / 2 / LARGEST_PAGE * LARGEST_PAGE
}

/// Rounds up to one of `steps` sizes between each two powers of two.
pub(super) fn size_class(len: u64, steps: u64) -> u64 {
    let len = len.max(1);
    len.next_multiple_of((len.next_power_of_two() / 2 / steps).max(ALIGNMENT))
}

/// The pages that an extent lies in, unless it fills them all.
fn pages_shared_by(extent: Extent) -> Option<impl Iterator<Item = Extent>> {
    let pages = extent.start / PAGE..extent.end().div_ceil(PAGE);
    let is_whole = extent.start.is_multiple_of(PAGE) && extent.len.is_multiple_of(PAGE);
    (!is_whole).then(|| pages.map(|page| Extent { start: page * PAGE, len: PAGE }))
}

/// The space that one block occupies.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Allocation {
    pub extent: Extent,
    slab: Option<SlabId>,
}

#[derive(Serialize, Deserialize)]
struct Slab {
    pages: Extent,
    slots: u32,
    /// One bit for each slot.
    vacant: u64,
    /// Where it stands in its size's list, while it has a vacant slot.
    position: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Allocator {
    end: u64,
    free: Extents,
    /// The part of `free` that may be in memory.
    warm: Extents,
    /// The least that `warm` has been since the last look: so much was not needed.
    idle: u64,
    used: u64,
    slab_bytes: u64,
    slabs: Table<SlabId, Slab>,
    /// By slot size: the slabs with a vacant slot, the most recently freed into last.
    open_slabs: BTreeMap<u64, Vec<SlabId>>,
    /// The pages with small blocks that an earlier daemon placed, and how many each has a part of.
    inherited: BTreeMap<u64, u32>,
    /// Neither free nor used, oldest first.
    trimming: VecDeque<Extent>,
    /// No page from here on has ever been used.
    touched: u64,
}

impl Allocator {
    pub fn new(budget: u64) -> Self {
        let mut allocator = Self::default();
        allocator.set_budget(budget);
        allocator
    }

    /// The addresses that a larger budget has had stay in use.
    pub fn set_budget(&mut self, budget: u64) {
        // Small enough that one open slab of every size leaves most of the budget.
        self.slab_bytes = (budget / 256).next_power_of_two().clamp(PAGE, MAX_SLAB_BYTES);
        self.extend_to(arena_len(budget));
    }

    fn extend_to(&mut self, end: u64) {
        if end > self.end {
            self.free.insert(Extent { start: self.end, len: end - self.end });
            self.end = end;
        }
    }

    pub fn touched(&self) -> u64 {
        self.touched
    }

    pub fn trimming(&self) -> &VecDeque<Extent> {
        &self.trimming
    }

    /// For a new allocator: the first `len` bytes may be in memory, and some are being trimmed.
    pub fn resume(&mut self, len: u64, trimming: &[Extent]) {
        self.extend_to(trimming.iter().map(|it| it.end()).fold(len, u64::max));
        self.warm.insert(Extent { start: 0, len });
        self.touched = len;
        trimming.iter().for_each(|&extent| self.take(extent));
        self.trimming.extend(trimming);
    }

    /// Takes over a block that lies where an earlier daemon put it, by whatever rules.
    pub fn adopt(&mut self, extent: Extent) -> Allocation {
        match pages_shared_by(extent) {
            None => self.use_pages(extent),
            Some(pages) => pages.for_each(|page| {
                let blocks = self.inherited.entry(page.start).or_default();
                *blocks += 1;
                if *blocks == 1 {
                    self.use_pages(page);
                }
            }),
        }
        Allocation { extent, slab: None }
    }

    /// The bytes of all pages that hold a block.
    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn slab_bytes(&self) -> u64 {
        self.slab_bytes
    }

    pub fn warm(&self) -> u64 {
        self.warm.total()
    }

    /// The space that a block of `len` bytes occupies. `len` must be within the budget.
    pub fn capacity_for(&self, len: u64) -> u64 {
        if self.is_small(len) { size_class(len, 4) } else { len.next_multiple_of(PAGE) }
    }

    fn is_small(&self, len: u64) -> bool {
        len <= self.slab_bytes / 4
    }

    /// `None` if no run of free pages is long enough.
    pub fn allocate(&mut self, len: u64) -> Option<Allocation> {
        let capacity = self.capacity_for(len);
        if self.is_small(len) {
            self.allocate_slot(capacity)
        } else {
            Some(Allocation { extent: self.allocate_pages(capacity)?, slab: None })
        }
    }

    pub fn free(&mut self, allocation: Allocation) {
        match (allocation.slab, pages_shared_by(allocation.extent)) {
            (Some(slab), _) => self.free_slot(slab, allocation.extent),
            (None, None) => self.free_pages(allocation.extent),
            (None, Some(pages)) => pages.for_each(|page| {
                let blocks = self.inherited.remove(&page.start).expect("it was adopted") - 1;
                if blocks == 0 {
                    self.free_pages(page)
                } else {
                    _ = self.inherited.insert(page.start, blocks)
                }
            }),
        }
    }

    /// Frees the pages of a block beyond its first `len` bytes.
    pub fn shrink(&mut self, allocation: &mut Allocation, len: u64) {
        let kept = len.max(1).next_multiple_of(PAGE);
        let has_own_pages =
            allocation.slab.is_none() && pages_shared_by(allocation.extent).is_none();
        if has_own_pages && kept < allocation.extent.len {
            self.free_pages(Extent {
                start: allocation.extent.start + kept,
                len: allocation.extent.len - kept,
            });
            allocation.extent.len = kept;
        }
    }

    /// How many warm bytes have not been needed since this was last asked.
    pub fn take_idle(&mut self) -> u64 {
        std::mem::replace(&mut self.idle, self.warm.total())
    }

    /// Sets about `len` warm bytes aside to be trimmed, perhaps with cold ones around them. They
    /// are not free until they are `trimmed`.
    pub fn start_trim(&mut self, len: u64) -> Option<Extent> {
        let largest = self.warm.largest().filter(|_| len > 0)?;
        // Allocation takes from the low end, so the high end is the coldest.
        let len = len.next_multiple_of(PAGE).min(largest.len);
        // The kernel frees only whole pages of its own. So the free neighbours come along, or a
        // large page that is trimmed in parts would stay in memory.
        let (start, free) = (largest.end() - len, self.free.last_before(largest.end())?);
        let start = (start - start % LARGEST_PAGE).max(free.start);
        let end = largest.end().next_multiple_of(LARGEST_PAGE).min(free.end());
        let extent = Extent { start, len: end - start };
        self.take(extent);
        self.trimming.push_back(extent);
        Some(extent)
    }

    pub fn trimmed(&mut self, extent: Extent) {
        let position = self.trimming.iter().position(|&it| it == extent);
        self.trimming.remove(position.expect("it is being trimmed"));
        self.free.insert(extent);
    }

    fn take(&mut self, extent: Extent) {
        self.free.remove(extent);
        self.warm.remove(extent);
        self.idle = self.idle.min(self.warm.total());
    }

    fn allocate_pages(&mut self, len: u64) -> Option<Extent> {
        let start = self.warm.best_fit(len).or_else(|| self.free.best_fit(len))?;
        let extent = Extent { start, len };
        self.use_pages(extent);
        Some(extent)
    }

    fn use_pages(&mut self, extent: Extent) {
        self.take(extent);
        self.used += extent.len;
        self.touched = self.touched.max(extent.end());
    }

    fn free_pages(&mut self, extent: Extent) {
        self.free.insert(extent);
        self.warm.insert(extent);
        self.used -= extent.len;
    }

    fn allocate_slot(&mut self, size: u64) -> Option<Allocation> {
        let id = match self.open_slabs.get(&size).and_then(|open| open.last()) {
            Some(&id) => id,
            None => self.add_slab(size)?,
        };
        let slab = &mut self.slabs[id];
        let slot = slab.vacant.trailing_zeros();
        slab.vacant &= !(1 << slot);
        if slab.vacant == 0 {
            self.open_slabs.get_mut(&size)?.pop();
        }
        let extent = Extent { start: slab.pages.start + u64::from(slot) * size, len: size };
        Some(Allocation { extent, slab: Some(id) })
    }

    fn add_slab(&mut self, size: u64) -> Option<SlabId> {
        let slots = (self.slab_bytes / size).min(u64::BITS.into()) as u32;
        let pages = self.allocate_pages((u64::from(slots) * size).next_multiple_of(PAGE))?;
        let open = self.open_slabs.entry(size).or_default();
        let id = self.slabs.insert(Slab {
            pages,
            slots,
            vacant: u64::MAX >> (u64::BITS - slots),
            position: open.len(),
        });
        open.push(id);
        Some(id)
    }

    fn free_slot(&mut self, id: SlabId, slot: Extent) {
        let (slab, open) = (&mut self.slabs[id], self.open_slabs.entry(slot.len).or_default());
        if slab.vacant == 0 {
            slab.position = open.len();
            open.push(id);
        }
        slab.vacant |= 1 << ((slot.start - slab.pages.start) / slot.len);
        if slab.vacant.count_ones() == slab.slots {
            let (pages, position) = (slab.pages, slab.position);
            open.swap_remove(position);
            if let Some(&moved) = open.get(position) {
                self.slabs[moved].position = position;
            }
            self.slabs.remove(id);
            self.free_pages(pages);
        }
    }
}
