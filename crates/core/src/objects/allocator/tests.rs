use super::*;
use crate::random::Random;

const MIB: u64 = 1 << 20;

#[test]
fn blocks_free_ranges_and_trims_always_tile_the_arena() {
    for seed in 0..24 {
        println!("seed {seed}");
        let mut random = Random(seed);
        let budget = [64 << 10, MIB, 64 * MIB][seed as usize % 3];
        let mut allocator = Allocator::new(budget);
        let (mut allocations, mut trimming) = (Vec::<Allocation>::new(), Vec::new());
        for _ in 0..400 {
            let len = random.next() % (budget >> (random.next() % 14));
            let pick = random.next() as usize;
            match random.next() % 10 {
                0..4 => {
                    let Some(allocation) = allocator.allocate(len) else { continue };
                    assert_eq!(allocation.extent.len, allocator.capacity_for(len));
                    assert!(allocation.extent.len >= len);
                    allocations.push(allocation);
                }
                4..7 if !allocations.is_empty() => {
                    allocator.free(allocations.swap_remove(pick % allocations.len()))
                }
                7 if !allocations.is_empty() => {
                    let index = pick % allocations.len();
                    let before = allocations[index].extent;
                    allocator.shrink(&mut allocations[index], len % before.len);
                    let after = allocations[index].extent;
                    assert!(after.start == before.start && after.len >= len % before.len);
                }
                8 => trimming.extend(allocator.start_trim(len)),
                _ => trimming.pop().into_iter().for_each(|extent| allocator.trimmed(extent)),
            }
            allocator.audit(budget, allocations.iter().copied(), &trimming);
        }
        allocations.into_iter().for_each(|allocation| allocator.free(allocation));
        trimming.into_iter().for_each(|extent| allocator.trimmed(extent));
        assert_eq!(allocator.used(), 0);
        assert_eq!(allocator.free.largest(), Some(Extent { start: 0, len: arena_len(budget) }));
    }
}

#[test]
fn warm_pages_are_reused_before_a_cold_range_that_fits_better() {
    let mut allocator = Allocator::new(64 * MIB);
    let [cold, _, warm, _] = [MIB, MIB, 4 * MIB, MIB].map(|len| allocator.allocate(len).unwrap());
    allocator.free(cold);
    let trimmed = allocator.start_trim(MIB).unwrap();
    allocator.trimmed(trimmed);
    allocator.free(warm);
    assert_eq!(allocator.allocate(MIB).unwrap().extent.start, warm.extent.start);
}

#[test]
fn a_range_is_not_handed_out_while_it_is_trimmed() {
    let mut allocator = Allocator::new(MIB);
    let everything = allocator.allocate(arena_len(MIB)).unwrap();
    allocator.free(everything);
    let trimmed = allocator.start_trim(u64::from(u32::MAX)).unwrap();
    assert!(allocator.allocate(1).is_none());
    allocator.trimmed(trimmed);
    assert!(allocator.allocate(1).is_some());
}

#[test]
fn only_pages_that_went_unused_for_a_whole_period_are_idle() {
    let mut allocator = Allocator::new(64 * MIB);
    let first = allocator.allocate(4 * MIB).unwrap();
    allocator.free(first);
    assert_eq!(allocator.take_idle(), 0);
    let second = allocator.allocate(MIB).unwrap();
    allocator.free(second);
    assert_eq!(allocator.take_idle(), 3 * MIB);
}

#[test]
fn trims_give_back_every_free_page_of_a_machine_with_larger_pages() {
    for page in [4 << 10, 16 << 10, 64 << 10] {
        let (mut allocator, mut random) = (Allocator::new(64 * MIB), Random(page));
        let mut allocations: Vec<_> =
            (0..300).map(|_| allocator.allocate(random.next() % 100_000).unwrap()).collect();
        let touched = |extent: Extent| extent.start / page..extent.end().div_ceil(page);
        let mut resident: std::collections::BTreeSet<u64> =
            allocations.iter().flat_map(|allocation| touched(allocation.extent)).collect();
        while !allocations.is_empty() {
            allocator.free(allocations.swap_remove(random.next() as usize % allocations.len()));
            while let Some(extent) = allocator.start_trim(1 + random.next() % 20_000) {
                let whole = extent.start.div_ceil(page)..extent.end() / page;
                whole.for_each(|number| _ = resident.remove(&number));
                allocator.trimmed(extent);
            }
        }
        assert_eq!(resident.len(), 0, "with pages of {page} bytes");
    }
}
