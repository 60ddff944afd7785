//! Whatever a client leaves in a direct ring, the daemon and the other clients come to an end.

mod scribbling;

use proptest::prelude::*;

proptest! {
    #[test]
    fn a_damaged_direct_ring_stays_within_its_bounds(
        script in prop::collection::vec(any::<u8>(), 0..1500),
    ) {
        scribbling::play(&script);
    }
}
