//! Files that are torn or damaged, and a disk that takes no more.

use std::fs;

use brokerd_client::{ErrorKind, Placement};

use crate::kit::{State, durable, jobs, limit_files, stop, texts};
use crate::support::{fails, mentions, wait_until};

/// Puts three messages, kills the daemon, and lets `edit` loose on the log.
fn spoil(edit: impl FnOnce(&mut Vec<u8>, &dyn Fn(&str) -> usize)) -> State {
    let state = State::new();
    let (daemon, client) = state.start();
    ["first", "second", "third"].iter().for_each(|&text| jobs(&client).put(text).unwrap());
    drop(daemon);
    let original = fs::read(state.first_segment()).unwrap();
    let find =
        |text: &str| original.windows(text.len()).position(|it| it == text.as_bytes()).unwrap();
    let mut bytes = original.clone();
    edit(&mut bytes, &find);
    fs::write(state.first_segment(), bytes).unwrap();
    state
}

#[test]
fn a_torn_tail_is_dropped_with_a_log_line() {
    let state = spoil(|bytes, find| bytes.truncate(find("third") + 2));
    let (daemon, client) = state.start();
    mentions(daemon.log(), &["torn tail", "0000000000000001.log", "offset"]);
    jobs(&client).put("fourth").unwrap();
    drop(daemon);

    let (daemon, client) = state.start();
    assert_eq!(texts(&jobs(&client)), ["first", "second", "fourth"]);
    assert!(!daemon.log().contains("torn"));
}

#[test]
fn a_log_that_is_cut_short_after_a_clean_stop_is_refused() {
    let state = State::new();
    let (daemon, client) = state.start();
    jobs(&client).put_many(["first", "second", "third"]).unwrap();
    stop(daemon);
    let bytes = fs::read(state.first_segment()).unwrap();
    let third = bytes.windows(5).position(|it| it == b"third").unwrap();
    fs::write(state.first_segment(), &bytes[..third]).unwrap();
    mentions(state.refusal(&[]), &["0000000000000001.log", "--salvage"]);

    assert_eq!(state.salvage().0, Some(0));
    let (_daemon, client) = state.start();
    assert_eq!(texts(&jobs(&client)), ["first", "second"]);
}

#[test]
fn damage_stops_the_start_until_the_rest_is_salvaged() {
    // The payload and its checksum. These zeros are no padding.
    let state = spoil(|bytes, find| bytes[find("second")..][..10].fill(0));
    let damaged = fs::read(state.first_segment()).unwrap();
    mentions(state.refusal(&[]), &["0000000000000001.log\" is damaged at offset ", "--salvage"]);

    let (status, text) = state.salvage();
    assert_eq!(status, Some(0));
    mentions(text, &["left out 81 bytes", "salvaged 2 messages", "default.damaged-1"]);
    let aside = state.path().join("queues/default.damaged-1/0000000000000001.log");
    assert!(fs::read(aside).unwrap() == damaged);
    mentions(state.salvage().1, &["nothing"]);
    let (_daemon, client) = state.start();
    assert_eq!(texts(&client.existing_queue("jobs").unwrap()), ["first", "third"]);
}

#[test]
fn a_salvage_keeps_the_messages_of_a_queue_whose_name_is_lost() {
    let state = spoil(|bytes, find| bytes[find("jobs")] ^= 1);
    let text = state.salvage().1;
    let name = text.split('"').find(|part| part.starts_with("salvaged-")).unwrap();
    let (_daemon, client) = state.start();
    assert_eq!(texts(&client.existing_queue(name).unwrap()), ["first", "second", "third"]);
}

#[test]
fn a_newer_format_is_left_alone() {
    let state = spoil(|bytes, _| {
        bytes[8] = 3;
        let checksum = crc32fast::hash(&bytes[..32]);
        bytes[32..36].copy_from_slice(&checksum.to_le_bytes());
    });
    mentions(state.refusal(&[]), &["0000000000000001.log", "version 3", "offset 8", "newer"]);
    let before = state.files();
    assert_eq!(state.salvage().0, Some(2));
    assert!(state.files() == before);
}

#[test]
fn a_damaged_version_can_be_salvaged() {
    let state = spoil(|bytes, _| bytes[8] ^= 0x10);
    mentions(state.refusal(&[]), &["version 18", "offset 8", "--salvage"]);
    mentions(state.salvage().1, &["salvaged 3 messages"]);
    let (_daemon, client) = state.start();
    assert_eq!(texts(&jobs(&client)), ["first", "second", "third"]);
}

#[test]
fn a_missing_file_stops_the_start_until_the_rest_is_salvaged() {
    let whole = State::new();
    let (daemon, client) = whole.start();
    // Each segment takes two.
    (0..5).for_each(|number| jobs(&client).put(vec![number; 9 << 20]).unwrap());
    stop(daemon);
    let cases: [(&str, &str, &[u8]); 4] = [
        ("1.log", "segment 1 is missing", &[2, 3, 4]),
        ("3.log", "segment 3 is missing", &[0, 1, 2, 3]),
        (".log", "segments 1 to 3 are missing", &[]),
        ("manifest", "its manifest is missing", &[0, 1, 2, 3, 4]),
    ];
    for (lost, report, rest) in cases {
        let (state, log) = (State::new(), "queues/default");
        fs::create_dir_all(state.path().join(log)).unwrap();
        for file in whole.path().join(log).read_dir().unwrap().map(Result::unwrap) {
            if !file.file_name().to_str().unwrap().contains(lost) {
                fs::copy(file.path(), state.path().join(log).join(file.file_name())).unwrap();
            }
        }
        mentions(state.refusal(&[]), &[lost, "is missing", "--salvage"]);
        mentions(state.salvage().1, &[report, &format!("salvaged {} messages", rest.len())]);
        let (_daemon, client) = state.start();
        let found = jobs(&client).peek(9).unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|message| message[0])), rest);
    }
}

#[test]
fn two_daemons_cannot_share_a_directory() {
    let state = State::new();
    let (_daemon, client) = state.start();
    mentions(state.refusal(&[]), &["another daemon", "state dir"]);
    mentions(state.salvage().1, &["another daemon"]);
    jobs(&client).put("still works").unwrap();
}

#[test]
fn a_disk_that_takes_no_more_fails_those_puts_alone() {
    let state = State::new();
    let (daemon, client) = state.start();
    let (queue, payload) = (jobs(&client), vec![b'x'; 100_000]);
    queue.put_many(["taken", "kept"]).unwrap();
    limit_files(&daemon, Some(50_000));

    let error = fails(ErrorKind::Storage, queue.put(payload.as_slice()));
    mentions(error, &["\"jobs\"", "state dir"]);
    fails(ErrorKind::Storage, queue.put_many([&b"small"[..], &payload]));
    let bounded = client.queue_with("bounded", &durable().max_items(2)).unwrap();
    fails(ErrorKind::Storage, bounded.put_many([&payload[..], b"b", b"c", b"d"]));
    assert_eq!((queue.len().unwrap(), bounded.len().unwrap()), (2, 0));
    let other = client.queue("volatile").unwrap();
    other.put(payload.as_slice()).unwrap();
    assert!(*other.get().unwrap() == payload);
    queue.claim().unwrap().ack().unwrap();
    mentions(daemon.log(), &["cannot write"]);

    limit_files(&daemon, None);
    queue.put("again").unwrap();
    drop(daemon);
    let (_daemon, client) = state.start();
    assert_eq!(texts(&jobs(&client)), ["kept", "again"]);
    assert!(client.existing_queue("bounded").unwrap().is_empty().unwrap());
}

#[test]
fn a_purge_that_is_tried_again_succeeds_only_once_it_is_synced() {
    let state = State::new();
    let (daemon, client) = state.start();
    let queue = jobs(&client);
    queue.put(vec![b'x'; 100_000].as_slice()).unwrap();
    limit_files(&daemon, Some(50_000));
    fails(ErrorKind::Storage, queue.purge());
    fails(ErrorKind::Storage, queue.purge());
    client.queue("volatile").unwrap().purge().unwrap();

    limit_files(&daemon, None);
    wait_until("the disk catches up", || queue.purge().is_ok());
    drop(daemon);
    let (_daemon, client) = state.start();
    assert!(jobs(&client).is_empty().unwrap());
}

#[test]
fn a_power_cut_at_the_end_of_a_restore_leaves_the_old_queues_or_the_new() {
    let state = State::new();
    let (daemon, client) = state.start();
    let names = ["a", "b", "c"];
    // Older than the queues that they replace, so that their numbers are the lower ones.
    let drafts = names.map(|_| client.draft(&durable()).unwrap());
    for (name, draft) in names.into_iter().zip(&drafts) {
        draft.put("new").unwrap();
        client.queue_with(name, &durable()).unwrap().put("old").unwrap();
    }
    let end_of = |bytes: &[u8]| bytes.iter().rposition(|&byte| byte != 0).unwrap() + 1;
    // The last checksum may end in zeros.
    let start = end_of(&fs::read(state.first_segment()).unwrap()) + 4;
    let placements = names.into_iter().zip(&drafts).map(|(name, draft)| Placement {
        draft: draft.handle(),
        name,
        topic: None,
        settings: durable().max_items(9).into(),
        shut_down: false,
    });
    client.install(placements.collect(), true).unwrap();
    drop(daemon);

    let (files, whole) = (state.files(), fs::read(state.first_segment()).unwrap());
    let mut outcomes = Vec::new();
    for end in (start..end_of(&whole) + 40).step_by(40) {
        state.files().into_keys().for_each(|path| fs::remove_file(path).unwrap());
        files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        fs::write(state.first_segment(), &whole[..end]).unwrap();
        let (_daemon, client) = state.start();
        outcomes.push(names.map(|name| texts(&client.existing_queue(name).unwrap()).concat()));
    }
    outcomes.dedup();
    assert_eq!(outcomes, [["old"; 3], ["new"; 3]]);
}
