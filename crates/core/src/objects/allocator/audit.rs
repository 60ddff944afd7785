//! Recomputes the allocator's counts from scratch.

use std::collections::BTreeSet;

use super::*;

impl Allocator {
    /// Checks that `allocations`, the free ranges and those being trimmed tile the arena exactly.
    pub fn audit(
        &self,
        budget: u64,
        allocations: impl Iterator<Item = Allocation>,
        trimming: &[Extent],
    ) {
        let mut vacant: BTreeMap<SlabId, u64> = (self.slabs.iter())
            .map(|(id, slab)| (id, u64::MAX >> (u64::BITS - slab.slots)))
            .collect();
        let mut tiles: Vec<Extent> = self.slabs.iter().map(|(_, slab)| slab.pages).collect();
        let mut inherited = BTreeMap::new();
        for Allocation { extent, slab } in allocations {
            assert_eq!(extent.start % ALIGNMENT, 0, "{extent:?}");
            let Some(id) = slab else {
                match pages_shared_by(extent) {
                    Some(pages) => {
                        pages.for_each(|it| *inherited.entry(it.start).or_default() += 1)
                    }
                    None => tiles.push(extent),
                }
                continue;
            };
            let (pages, vacant) = (self.slabs[id].pages, vacant.get_mut(&id).unwrap());
            let offset = extent.start - pages.start;
            let slot = 1 << (offset / extent.len);
            assert!(offset % extent.len == 0 && extent.end() <= pages.end(), "{extent:?}");
            assert_ne!(*vacant & slot, 0, "{extent:?} is handed out twice");
            *vacant &= !slot;
        }
        for (id, slab) in self.slabs.iter() {
            assert_eq!(slab.vacant, vacant[&id]);
            assert!(slab.vacant.count_ones() < slab.slots, "an empty slab is kept");
            let is_listed =
                self.open_slabs.values().any(|open| open.get(slab.position) == Some(&id));
            assert_eq!(is_listed, slab.vacant != 0);
        }
        assert_eq!(self.inherited, inherited);
        tiles.extend(inherited.into_keys().map(|start| Extent { start, len: PAGE }));
        assert_eq!(self.used, tiles.iter().map(|tile| tile.len).sum::<u64>());

        assert_eq!(
            BTreeSet::from_iter(self.trimming.iter().map(|it| it.start)),
            trimming.iter().map(|it| it.start).collect()
        );
        tiles.extend(self.free.iter().chain(trimming.iter().copied()));
        tiles.sort_by_key(|tile| tile.start);
        let end = tiles.iter().fold(0, |end, tile| {
            assert!(tile.start == end && tile.len % PAGE == 0, "{tile:?} follows {end}");
            tile.end()
        });
        assert!(end == self.end && end >= arena_len(budget));

        assert_eq!(self.warm(), self.warm.iter().map(|warm| warm.len).sum::<u64>());
        for warm in self.warm.iter() {
            let covers = |free: Extent| free.start <= warm.start && warm.end() <= free.end();
            assert!(self.free.iter().any(covers), "{warm:?} is warm, but not free");
        }
    }
}
