//! Whatever a client leaves in a direct ring, the daemon and the other clients come to an end.

use brokerd_protocol::limits::{DIRECT_SLOTS, MAX_DIRECT_BYTES, MAX_INLINE_BYTES};
use brokerd_protocol::shared::direct::{Item, RingKey};
use brokerd_protocol::shared::direct_area::{DIRECT_AREA_BYTES, PLACE_BYTES, place};
use brokerd_protocol::shared::region::sealed_memory;
use memmap2::MmapRaw;
use proptest::prelude::*;
use rustix::io::{pread, pwrite};

proptest! {
    #[test]
    fn a_damaged_direct_ring_stays_within_its_bounds(
        room in prop_oneof![1..8u32, Just(DIRECT_SLOTS as u32)],
        width in prop_oneof![Just(MAX_INLINE_BYTES as u32), Just(MAX_DIRECT_BYTES as u32)],
        flips in prop::collection::vec((0..80usize, 0..3usize, any::<u64>(), 0..64u32), 1..40),
    ) {
        let file = sealed_memory("direct_area", DIRECT_AREA_BYTES as u64).unwrap();
        let map = MmapRaw::map_raw(&file).unwrap();
        let (place, key) = (place(&map, 0), RingKey { place: 0, number: 1, room, width });
        let item = Item { bytes: Box::from(&b"whole"[..]), encoding: 0, since: 0 };
        place.open(key, std::slice::from_ref(&item));
        // All that steers anyone is in the first words of a cache line.
        for (line, word, bits, shift) in flips {
            let (at, mut bytes) = ((64 * line + 8 * word) % PLACE_BYTES, [0; 8]);
            pread(&file, &mut bytes, at as u64).unwrap();
            let damaged = u64::from_ne_bytes(bytes) ^ bits >> shift;
            pwrite(&file, &damaged.to_ne_bytes(), at as u64).unwrap();
        }

        let _ = place.put(key, 0, &item.borrowed());
        let _ = place.take(key);
        let (survey, remains) = (place.survey(key), place.close(key));
        prop_assert!(survey.taken.max(remains.taken) < 1 << 33 && survey.items <= room as u64);
        prop_assert!(remains.items.len() + remains.writers.len() <= room as usize);
        prop_assert!(remains.items.iter().all(|item| item.bytes.len() <= width as usize));
    }
}
