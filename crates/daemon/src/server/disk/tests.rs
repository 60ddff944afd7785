use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::*;
use brokerd_core::{Arrival, Contents, Extent};
use brokerd_log::simulated::{messages_of, metadata};

#[test]
fn a_resumed_disk_takes_changes_that_it_may_have_had_before() {
    let directory = tempfile::tempdir().unwrap();
    let first = StateDir::lock(directory.path()).unwrap();
    let kept = std::os::fd::AsFd::as_fd(&first).try_clone_to_owned().unwrap();
    drop(first);
    assert!(StateDir::lock(directory.path()).is_err(), "a copy of the descriptor keeps the lock");
    let state_dir = &StateDir::adopt(directory.path(), kept).unwrap().path;

    let arena = Arc::new(tempfile::tempfile().unwrap());
    arena.write_all_at(b"-abcdef", 0).unwrap();
    let put = |key| {
        let contents = Contents::Arena(Extent { start: key, len: 2 });
        Change::Put(Box::new(Arrival { metadata: metadata(key), contents, may_fail: true }))
    };
    let changes = [put(1), put(2), Change::Finish(1), put(3), put(4)];
    let mut poll = mio::Poll::new().unwrap();
    let waker = Arc::new(mio::Waker::new(poll.registry(), mio::Token(0)).unwrap());
    for numbers in [0..4, 1..5] {
        let (arena, waker) = (Arc::clone(&arena), Arc::clone(&waker));
        let mut disk =
            Disk::resume(Wiring { state_dir, namespace: "a", arena, spill: Arc::default(), waker })
                .unwrap();
        numbers.clone().for_each(|number| disk.store(number as u64 + 1, &changes[number]));
        disk.flush(&mut Vec::new());
        poll.poll(&mut mio::Events::with_capacity(1), Some(Duration::from_secs(60))).unwrap();
        assert_eq!(
            disk.next_report(),
            Some(Stored { through: numbers.end as u64, failure: None, strays: vec![] })
        );
    }

    let mut catalog = Catalog::read(Directory::new(state_dir::log_path(state_dir, "a"))).unwrap();
    let payloads: Vec<_> = messages_of(&mut catalog).into_values().map(|it| it.1).collect();
    assert_eq!(payloads, [b"bc", b"cd", b"de"]);
}
