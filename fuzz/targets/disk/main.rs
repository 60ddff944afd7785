//! Segments of raw bytes, and of sound checksums around any bodies. Whatever a start accepts must
//! load, take more changes and read back the same, and a salvage must leave a sound log.
#![no_main]

mod loading;
mod segments;

use std::collections::BTreeMap;

use libfuzzer_sys::arbitrary::Unstructured;

use brokerd_log::simulated::{Simulated, messages_of, metadata};
use brokerd_log::{Arrival, Change, Contents, Metadata};
use brokerd_log::{Catalog, Log, Pace, ReadError, salvage};

const SEGMENT_BYTES: u64 = 512;

type Messages = BTreeMap<u64, (Metadata, Vec<u8>)>;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(folder) = segments::make(&mut Unstructured::new(bytes)) else { return };
    let salvaged = salvage_from(&folder);
    match Catalog::verify(folder.clone()) {
        Ok(mut catalog) => {
            let found = messages_of(&mut catalog);
            if catalog.gaps.is_empty() {
                assert_eq!(salvaged.as_ref(), Some(&found));
            }
            loading::load_and_drain(&mut catalog);
            carry_on(catalog, &folder, found);
        }
        Err(ReadError::Damaged { .. } | ReadError::Newer { .. }) => {}
        Err(error) => panic!("{error}"),
    }
});

/// What a log holds that has no flaw at all.
fn read_sound(folder: &Simulated) -> Catalog<Simulated> {
    let catalog = Catalog::read(folder.clone()).unwrap();
    assert!(catalog.gaps.is_empty());
    catalog
}

/// `None` if the format is newer.
fn salvage_from(folder: &Simulated) -> Option<Messages> {
    let mut damaged = match Catalog::read_around_damage(folder.clone()) {
        Err(ReadError::Newer { .. }) => return None,
        damaged => damaged.unwrap(),
    };
    let fresh = Simulated::default();
    salvage(&mut damaged, &mut Log::new(read_sound(&fresh), 7, SEGMENT_BYTES)).unwrap();
    let mut catalog = read_sound(&fresh);
    let found = messages_of(&mut catalog);
    assert_eq!(found, messages_of(&mut damaged));
    assert!(found.values().all(|(metadata, _)| catalog.index.queues.contains_key(&metadata.queue)));
    loading::load_and_drain(&mut catalog);
    Some(found)
}

/// Puts a message, reclaims all that can be, and cuts the power.
fn carry_on(catalog: Catalog<Simulated>, folder: &Simulated, mut expected: Messages) {
    let (queues, metadata) = (catalog.index.queues.clone(), metadata(77));
    expected.insert(metadata.key, (metadata.clone(), b"new".into()));
    let arrival = Arrival { metadata, contents: Contents::Bytes((*b"new").into()), may_fail: true };
    let mut log = Log::new(catalog, 7, SEGMENT_BYTES);
    log.commit(vec![Change::Put(Box::new(arrival))], &|_, _| unreachable!()).unwrap();
    log.seal();
    assert!((0..1000).any(|_| !log.reclaim(Pace::Busy).unwrap()), "reclaiming never ends");
    let mut catalog = Catalog::read(folder.after_power_cut(|_| 0)).unwrap();
    assert_eq!(messages_of(&mut catalog), expected);
    assert_eq!(catalog.index.queues, queues);
}
