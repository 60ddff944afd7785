//! Whatever a client leaves in a direct ring, the daemon and the other clients come to an end.

mod scribbling;

use brokerd_protocol::DirectAccess;
use brokerd_protocol::limits::MAX_DIRECT_RINGS;
use brokerd_protocol::shared::direct::{Gate, Item, SHELVES, Seat, Use};
use brokerd_protocol::shared::direct_area::{PLACE_BYTES, place};
use brokerd_protocol::shared::region::sealed_memory;
use memmap2::MmapRaw;
use proptest::prelude::*;
use rustix::io::{pread, pwrite};

proptest! {
    #[test]
    fn a_damaged_direct_ring_stays_within_its_bounds(
        script in prop::collection::vec(any::<u8>(), 0..1500),
    ) {
        scribbling::play(&script);
    }
}

#[test]
fn no_two_messages_of_a_damaged_ring_have_the_same_count() {
    let file = sealed_memory("direct_area", PLACE_BYTES as u64).unwrap();
    let map = MmapRaw::map_raw(&file).unwrap();
    let access = DirectAccess { number: 1, room: 2, ..DirectAccess::default() };
    let (ring, key) = (place(&map, MAX_DIRECT_RINGS as u32 - 1), access.key());
    let (mut seat, mut lens) = (Seat::new(access), [0; SHELVES]);
    lens[0] = 2;
    ring.open(key);
    ring.stock(key, 0, lens[0], &[], true);
    ring.set_gate(key, Gate::Open);
    (0..2).for_each(|_| ring.put(&mut seat, &Item::default()).unwrap());

    // The second entry gets the count of the first.
    let (at, mut entry) = (scribbling::ORDER as u64 + 8, [0; 8]);
    pread(&file, &mut entry, at).unwrap();
    pwrite(&file, &(u64::from_ne_bytes(entry) - (1 << 16)).to_ne_bytes(), at).unwrap();

    let uses: Vec<Use> = ring.close(key, &lens).occupants.iter().map(|it| it.usage).collect();
    assert_eq!(uses, [Use::Queued(0)]);
}
