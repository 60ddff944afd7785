use std::collections::BTreeMap;

use proptest::prelude::*;

use super::format::{HEADER_BYTES, Header, name_of};
use super::simulated::{Simulated, messages_of, metadata};
use super::*;

const SEGMENT: u64 = 4096;

/// By key: the failures and the payload.
type Messages = BTreeMap<u64, (u32, Vec<u8>)>;

fn open(folder: &Simulated) -> Log<Simulated> {
    Log::new(Catalog::read(folder.clone()).unwrap(), 7, SEGMENT)
}

fn commit(log: &mut Log<Simulated>, changes: Vec<Change>) -> Result<(), Failure> {
    let outcome = log.commit(changes, &|_, _| unreachable!());
    log.seal();
    outcome
}

fn define() -> Change {
    let (name, settings) = ("jobs".into(), vec![0x80]);
    Change::Define(Box::new(Definition {
        number: 1,
        name,
        phase: Phase::Open,
        settings,
        owner: None,
    }))
}

fn put(key: u64, len: usize) -> Change {
    let contents = Contents::Bytes(vec![key as u8 | 1; len].into());
    Change::Put(Box::new(Arrival { metadata: metadata(key), contents, may_fail: true }))
}

fn messages(folder: &Simulated) -> Messages {
    let found = messages_of(&mut Catalog::read(folder.clone()).unwrap()).into_iter();
    found.map(|(key, (metadata, payload))| (key, (metadata.failures, payload))).collect()
}

fn keys(folder: &Simulated) -> Vec<u64> {
    messages(folder).into_keys().collect()
}

fn apply(messages: &mut Messages, change: &Change) {
    match change {
        Change::Put(arrival) => {
            let Contents::Bytes(bytes) = &arrival.contents else { unreachable!() };
            messages.insert(arrival.metadata.key, (0, bytes.to_vec()));
        }
        Change::Move(metadata) => messages.get_mut(&metadata.key).unwrap().0 = metadata.failures,
        Change::Finish(key) => drop(messages.remove(key)),
        _ => {}
    }
}

/// Thirty messages in two segments, each synced alone.
fn two_segments() -> Simulated {
    let folder = Simulated::default();
    let mut log = open(&folder);
    commit(&mut log, vec![define()]).unwrap();
    (2..32).for_each(|key| commit(&mut log, vec![put(key, 100)]).unwrap());
    log.tidy().unwrap();
    assert_eq!(log.catalog.segments.len(), 2);
    folder
}

/// The first messages stay, so they are copied on from segment to segment.
fn busy_groups() -> Vec<Vec<Change>> {
    let mut groups = vec![vec![define(), put(2, 700), put(3, 30)]];
    for key in (10..130).step_by(2) {
        let retried = Metadata { failures: key as u32, ..metadata(2) };
        let finished = [Change::Finish(key - 4), Change::Finish(key - 3)];
        let len = if key % 8 == 0 { 600 } else { 200 };
        groups.push(vec![put(key, len), Change::Move(Box::new(retried)), put(key + 1, 0)]);
        groups.push(finished.into());
    }
    groups
}

/// Draws numbers below its argument, the same ones in each run.
fn dice() -> impl FnMut(u64) -> u64 {
    let mut seed = 1u64;
    move |end| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) % end
    }
}

fn folder_of(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Simulated {
    let mut folder = Simulated::default();
    for (name, bytes) in files {
        folder.create(&name).unwrap();
        folder.write_at(&name, 0, &bytes).unwrap();
        folder.sync(&name).unwrap();
    }
    folder.sync_names().unwrap();
    folder
}

fn files_of(folder: &Simulated) -> BTreeMap<String, Vec<u8>> {
    let read = |name: String| (name.clone(), folder.machine().bytes(&name).clone());
    folder.names().unwrap().into_iter().map(read).collect()
}

/// Checks that without any one of its segments, a log is refused or still has the same messages.
fn check_losses_are_noticed(folder: &Simulated) {
    for lost in folder.names().unwrap() {
        let rest = folder_of(files_of(folder).into_iter().filter(|(name, _)| *name != lost));
        let is_refused = Catalog::read(rest.clone()).is_err();
        assert!(is_refused || messages(&rest) == messages(folder), "{lost} was not missed");
    }
}

#[test]
fn a_torn_write_keeps_all_of_a_run_of_definitions_and_deletions_or_none() {
    let numbered = |number| {
        let Change::Define(first) = define() else { unreachable!() };
        Change::Define(Box::new(Definition { number, ..*first }))
    };
    let folder = Simulated::default();
    let mut log = open(&folder);
    commit(&mut log, vec![define()]).unwrap();
    let start = log.catalog.segments[0].len as usize;
    commit(&mut log, vec![Change::Forget(1), numbered(2), numbered(3), numbered(4)]).unwrap();
    let outcomes = (start..=log.catalog.segments[0].len as usize).map(|end| {
        let mut files = files_of(&folder);
        files.get_mut(&name_of(1)).unwrap().truncate(end);
        Vec::from_iter(Catalog::read(folder_of(files)).unwrap().index.queues.into_keys())
    });
    let mut outcomes = Vec::from_iter(outcomes);
    outcomes.dedup();
    assert_eq!(outcomes, [vec![1], vec![2, 3, 4]]);
}

#[test]
fn a_power_cut_at_any_step_keeps_all_that_was_confirmed() {
    let (groups, mut below) = (busy_groups(), dice());
    for fuse in 0.. {
        let (folder, mut confirmed) = (Simulated::default(), Messages::new());
        folder.machine().fuse = Some(fuse);
        let mut log = open(&folder);
        let unconfirmed = groups.iter().find(|&group| {
            let failed = commit(&mut log, group.clone()).is_err();
            group.iter().filter(|_| !failed).for_each(|change| apply(&mut confirmed, change));
            let _ = log.reclaim(Pace::Busy);
            failed
        });
        let Some(unconfirmed) = unconfirmed else {
            return assert!(log.catalog.segments[0].header.number > 2, "nothing was reclaimed");
        };
        let mut allowed = vec![confirmed.clone()];
        for change in unconfirmed {
            apply(&mut confirmed, change);
            allowed.push(confirmed.clone());
        }
        let survivor = folder.after_power_cut(&mut below);
        let mut found = messages(&survivor);
        assert!(allowed.contains(&found), "after {fuse} steps: {:?}", found.keys());

        commit(&mut open(&survivor), vec![put(999, 10)]).unwrap();
        apply(&mut found, &put(999, 10));
        let survivor = survivor.after_power_cut(&mut below);
        assert_eq!(messages(&survivor), found, "after {fuse} steps");
        check_losses_are_noticed(&survivor);
    }
}

#[test]
fn a_copy_of_a_live_log_is_refused_unless_it_has_one_whole_state() {
    let (folder, mut confirmed) = (Simulated::default(), Messages::new());
    let (mut log, mut moments) = (open(&folder), Vec::new());
    for group in busy_groups() {
        group.iter().for_each(|change| apply(&mut confirmed, change));
        commit(&mut log, group).unwrap();
        moments.push((files_of(&folder), confirmed.clone()));
        log.reclaim(Pace::Busy).unwrap();
        moments.push((files_of(&folder), confirmed.clone()));
    }
    let (mut below, mut refused, mut accepted) = (dice(), 0, 0);
    for start in (0..moments.len()).cycle().take(10 * moments.len()) {
        // A copier lists the names first, and reads each file later, if it is still there.
        let later = &moments[start..];
        let span = 1 + below(later.len().min(80) as u64);
        let read =
            |name: &String| Some((name.clone(), later[below(span) as usize].0.get(name)?.clone()));
        let copy = folder_of(later[0].0.keys().filter_map(read));
        if Catalog::read(copy.clone()).is_ok() {
            let found = messages(&copy);
            assert!(later.iter().any(|(_, state)| *state == found), "from {start}: {found:?}");
            accepted += 1;
        } else {
            refused += 1;
        }
    }
    assert!(refused > 100 && accepted > 100, "{refused} refused, {accepted} accepted");
}

#[test]
fn a_log_of_version_1_is_taken_over_whole_though_the_power_fails() {
    let fixture = include_bytes!("../../../tests/durable/format-1/0000000000000002.log");
    let released = || folder_of([(name_of(2), fixture.to_vec())]);
    let (expected, mut below) = (messages(&released()), dice());
    assert!(expected.len() > 5);
    for fuse in 0.. {
        let folder = released();
        folder.machine().fuse = Some(fuse);
        let is_done = open(&folder).reclaim(Pace::Busy).is_ok();
        for _ in 0..20 {
            let survivor = folder.after_power_cut(&mut below);
            assert_eq!(messages(&survivor), expected, "after {fuse} steps");
            commit(&mut open(&survivor), vec![put(999, 10)]).unwrap();
            let segment = Catalog::read(survivor.clone()).unwrap().index.segment_of(999);
            assert_eq!(segment, Some(3), "a segment of version 1 has taken a change");
            assert_eq!(messages(&survivor).len(), expected.len() + 1);
            check_losses_are_noticed(&survivor);
        }
        if is_done {
            return check_losses_are_noticed(&folder);
        }
    }
}

#[test]
fn every_changed_byte_is_found_and_costs_at_most_one_message() {
    let folder = two_segments();
    for (name, spared) in [(name_of(1), 0), (name_of(2), 17)] {
        // Only the last seal can pass for a torn tail.
        let len = folder.machine().bytes(&name).len() - spared;
        for offset in (0..len).filter(|offset| *offset < 300 || offset % 11 == 0) {
            folder.machine().bytes(&name)[offset] ^= 0x10;
            match Catalog::read(folder.clone()).err().expect("the damage is found") {
                ReadError::Damaged { path, offset: found, .. } => {
                    assert!(path.ends_with(&name) && (0..200).contains(&(offset as u64 - found)));
                }
                ReadError::Newer { .. } => assert!((8..12).contains(&offset)),
                fault => panic!("{fault}"),
            }
            let (mut rest, fresh) =
                (Catalog::read_around_damage(folder.clone()).unwrap(), Simulated::default());
            assert_eq!(salvage(&mut rest, &mut open(&fresh)).unwrap(), [""; 0]);
            assert!(keys(&fresh).len() >= 29, "at {offset} of {name}");
            folder.machine().bytes(&name)[offset] ^= 0x10;
        }
    }
}

#[test]
fn a_lost_first_sector_costs_only_its_own_messages() {
    let folder = two_segments();
    folder.machine().bytes(&name_of(1))[..512].fill(0);
    let (mut rest, fresh) = (Catalog::read_around_damage(folder).unwrap(), Simulated::default());
    salvage(&mut rest, &mut open(&fresh)).unwrap();
    assert_eq!(keys(&fresh), Vec::from_iter(5..32));
}

#[test]
fn a_lost_or_shortened_segment_is_damage() {
    let mut folder = two_segments();
    let mut log = open(&folder);
    (40..70).for_each(|key| commit(&mut log, vec![put(key, 100)]).unwrap());
    let fault = |folder: &Simulated| Catalog::read(folder.clone()).err().unwrap().to_string();
    let len = folder.machine().bytes(&name_of(2)).len();
    folder.machine().bytes(&name_of(2)).truncate(len - 17);
    assert!(fault(&folder).contains("2.log\" is damaged at offset"), "{}", fault(&folder));
    folder.remove(&name_of(2)).unwrap();
    assert!(fault(&folder).ends_with("2.log\" is damaged at offset 0: the file is missing"));
}

#[test]
fn a_tail_that_is_cut_into_the_definitions_is_damage() {
    let folder = two_segments();
    folder.machine().bytes(&name_of(2)).truncate(HEADER_BYTES + 20);
    let fault = Catalog::read(folder).err().unwrap().to_string();
    assert!(fault.ends_with("at offset 36: a queue's definition is missing"), "{fault}");
}

#[test]
fn a_log_inside_a_torn_payload_is_not_taken_for_records() {
    let folder = two_segments();
    let contents = Contents::Bytes(folder.machine().bytes(&name_of(2)).clone().into());
    let arrival = Arrival { metadata: metadata(99), contents, may_fail: true };
    let start = folder.machine().bytes(&name_of(2)).len();
    open(&folder).commit(vec![Change::Put(Box::new(arrival))], &|_, _| unreachable!()).unwrap();
    folder.machine().bytes(&name_of(2))[start..][..12].fill(0);
    assert_eq!(keys(&folder), Vec::from_iter(2..32));
    assert_eq!(Catalog::read(folder).unwrap().gaps[0].offset, start as u64);
}

#[test]
fn a_failed_sync_drops_its_puts_and_keeps_the_rest_for_later() {
    for failing_syncs in 1..4 {
        let folder = two_segments();
        let mut log = open(&folder);
        commit(&mut log, vec![put(40, 100)]).unwrap();
        folder.machine().failing_syncs = failing_syncs;
        commit(&mut log, vec![put(41, 500), Change::Finish(2)]).unwrap_err();
        while commit(&mut log, vec![put(42, 100)]).is_err() {}
        let expected = Vec::from_iter((3..32).chain([40, 42]));
        assert_eq!(keys(&folder.after_power_cut(|_| 0)), expected);
    }
}

#[test]
fn consumers_get_a_full_disk_going_again() {
    for capacity in [7_000, 20_000] {
        let folder = Simulated::default();
        folder.machine().capacity = Some(capacity);
        let mut log = open(&folder);
        commit(&mut log, vec![define()]).unwrap();
        for first in [1000, 2000, 3000] {
            let accepted =
                (first..).take_while(|&key| commit(&mut log, vec![put(key, 50)]).is_ok());
            let accepted: Vec<u64> = accepted.collect();
            assert!(accepted.len() > 10);
            assert_eq!(keys(&folder.after_power_cut(|_| 0)), accepted);
            accepted.iter().for_each(|&key| drop(commit(&mut log, vec![Change::Finish(key)])));
        }
    }
}

#[test]
fn one_old_message_pins_little() {
    let folder = Simulated::default();
    let mut log = open(&folder);
    commit(&mut log, vec![define(), put(2, 100)]).unwrap();
    for key in 10..1000 {
        commit(&mut log, vec![put(key, 500), Change::Finish(key - 1)]).unwrap();
        log.reclaim(Pace::Busy).unwrap();
        assert!(folder.machine().used() < 5 * SEGMENT as usize);
    }
    while log.reclaim(Pace::Idle).unwrap() {}
    log.tidy().unwrap();
    assert!(folder.machine().used() < 4096 + 2000);
    assert_eq!(keys(&folder), [2, 999]);
}

/// Ten large messages, each in a segment of its own.
fn large_messages() -> Simulated {
    let folder = Simulated::default();
    let mut log = open(&folder);
    commit(&mut log, vec![define()]).unwrap();
    (2..12).for_each(|key| commit(&mut log, vec![put(key, 300_000)]).unwrap());
    folder
}

#[test]
fn a_start_reads_no_large_payload() {
    let folder = large_messages();
    let mut catalog = Catalog::read(folder.clone()).unwrap();
    for number in catalog.numbers() {
        for entry in catalog.entries_in(number).unwrap() {
            let payload = catalog
                .message(entry, &mut Vec::new())
                .map(|it| matches!(it.1, Payload::Large(300_000)));
            assert!(payload.unwrap());
        }
    }
    assert_eq!(catalog.index.count(), 10);
    assert!(folder.machine().bytes_read < 20_000);
}

#[test]
fn a_damaged_large_payload_is_never_delivered_or_copied() {
    let folder = large_messages();
    folder.machine().bytes(&name_of(1))[200_000] ^= 1;
    let mut log = open(&folder);
    let fault = log.catalog.read_payload(2, 300_000, |_, _| Ok(())).unwrap_err().to_string();
    assert!(fault.contains("1.log\" is damaged at offset"), "{fault}");
    commit(&mut log, (3..11).map(Change::Finish).collect()).unwrap();
    assert!(log.reclaim(Pace::Idle).is_err());

    assert!(matches!(Catalog::verify(folder.clone()), Err(ReadError::Damaged { .. })));
    let (mut rest, fresh) = (Catalog::read_around_damage(folder).unwrap(), Simulated::default());
    salvage(&mut rest, &mut open(&fresh)).unwrap();
    assert_eq!(keys(&fresh), [11]);
}

#[test]
fn damage_to_the_metadata_of_a_large_put_stops_the_start() {
    let folder = large_messages();
    let put = Catalog::read(folder.clone()).unwrap().index.large_put(3).unwrap();
    for offset in (put.offset as usize..).take(put.head_len()) {
        folder.machine().bytes(&name_of(2))[offset] ^= 0x10;
        assert!(Catalog::read(folder.clone()).is_err(), "at {offset}");
        folder.machine().bytes(&name_of(2))[offset] ^= 0x10;
    }
}

proptest! {
    #[test]
    fn any_body_is_read_without_a_panic(kind in 0..9u8, rest in prop::collection::vec(0..3u8, 0..120)) {
        let (header, body) = (Header { version: 1, salt: 7, number: 1, previous_len: 0 }, [vec![kind], rest].concat());
        let mut bytes = Vec::new();
        header.encode(&mut bytes);
        header.encode_prefix(HEADER_BYTES as u64, body.len() as u64, &mut bytes);
        bytes.extend(body.iter().chain(&crc32fast::hash(&body).to_le_bytes()).chain(&body));
        let covered: u64 = header.pieces(&bytes, 0).map(|piece| piece.len).sum();
        prop_assert_eq!(covered as usize, bytes.len() - HEADER_BYTES);
    }
}
