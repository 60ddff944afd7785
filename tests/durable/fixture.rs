//! `format-1/` was written by the first release, and every later one must open it. Never remake it.

use std::fs;
use std::path::Path;

use brokerd_client::{ErrorKind, Order};

use crate::kit::{State, texts};
use crate::support::fails;

#[test]
fn the_first_format_opens() {
    let (state, fixture) =
        (State::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/durable/format-1"));
    let log = state.path().join("queues/default");
    fs::create_dir_all(&log).unwrap();
    for file in Path::new(fixture).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), log.join(file.file_name())).unwrap();
    }
    let (_daemon, client) = state.start();
    let open = |name| client.existing_queue(name).unwrap();

    let info = open("jobs").info().unwrap();
    assert_eq!((info.max_items, info.max_attempts, info.delayed), (Some(64), Some(3), 1));
    let jobs = open("jobs").peek(9).unwrap();
    assert_eq!((&*jobs[0], jobs[0].attempt()), (&b"retried"[..], 2));
    assert_eq!((&*jobs[1], jobs[1].header("trace")), (&b"labelled"[..], Some("é1")));
    assert_eq!(jobs[2].value::<[u8; 2]>().unwrap(), [1, 2]);
    assert!(*jobs[3] == [7; 1000] && jobs.len() == 4);

    let dead = open("jobs.dead").get().unwrap();
    assert_eq!((&*dead, dead.header("brokerd-reason")), (&b"rejected"[..], Some("it is bad")));
    let info = open("ranked").info().unwrap();
    assert_eq!((info.order, info.shut_down), (Order::Priority, true));
    assert_eq!(texts(&open("ranked")), ["urgent", "lasting"]);
    fails(ErrorKind::NotFound, client.existing_queue("deleted"));
}
