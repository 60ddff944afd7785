use serde_json::json;

use crate::harness::Running;
use crate::support::Daemon;

#[test]
fn create_sets_everything_and_refuses_a_conflict() {
    let daemon = Daemon::start();
    let create = "queue create q --max-items 9 --max-bytes 2KiB --order shuffle --seed 4 --ttl 1m \
                  --min-after-dequeue 3 --max-attempts 2 --when-full drop-oldest";
    daemon.run(create).ok();
    daemon.run(create).ok();
    daemon.run("queue create q").ok();
    daemon.run("queue create q --max-items 8").exits(2, &["max_items"]);
    daemon.run("queue create q --seed 5").exits(2, &["seed"]);

    let shown = daemon.run("queue show q --json").json();
    let expected = json!({
        "max_items": 9, "max_bytes": 2048, "order": "shuffle", "ttl_us": 60_000_000,
        "min_after_dequeue": 3, "max_attempts": 2, "when_full": "drop_oldest",
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&shown[key], value, "{key}");
    }
}

#[test]
fn a_bad_setting_creates_nothing() {
    let daemon = Daemon::start();
    daemon.run("queue create q --order random").exits(2, &["random", "fifo, priority, shuffle"]);
    daemon.run("queue create q --max-bytes lots").exits(2, &["lots", "--max-bytes"]);
    daemon.run("queue create q --max-attempts 0").exits(2, &["max_attempts"]);
    assert_eq!(daemon.run("queue list --json").json(), json!([]));
}

#[test]
fn only_create_makes_a_queue() {
    let daemon = Daemon::start();
    for verb in ["show", "peek", "join", "end-epoch", "requeue", "purge", "shutdown", "delete"] {
        daemon.run(&format!("queue {verb} typo")).exits(1, &["typo"]);
    }
    assert_eq!(daemon.run("queue list --json").json(), json!([]));
}

#[test]
fn show_list_and_peek_take_nothing() {
    let daemon = Daemon::start();
    daemon.fill("q", ["first", "second", "third"]);
    let _claim = daemon.client().queue("q").unwrap().claim().unwrap();

    let peeked = daemon.run("queue peek q").ok();
    assert!(peeked.contains("second") && peeked.contains("third") && !peeked.contains("first"));
    let peeked = daemon.run("queue peek q -n 1 --json").json();
    assert_eq!((&peeked[0]["text"], &peeked[1]), (&json!("second"), &json!(null)));

    let shown = daemon.run("queue show q --json").json();
    assert_eq!((&shown["ready"], &shown["in_flight"]), (&json!(2), &json!(1)));
    let list = daemon.run("queue list").ok();
    let row: Vec<_> = list.lines().nth(1).unwrap().split_whitespace().take(5).collect();
    assert_eq!(row, ["q", "queue", "2", "0", "1"]);
}

#[test]
fn purge_shutdown_and_delete() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a", "b"]);
    assert_eq!(daemon.run("queue purge q --json").json(), json!({"purged": 2}));
    daemon.run("queue peek q").exits(1, &["no message"]);

    daemon.fill("q", ["c", "d"]);
    daemon.run("queue shutdown q").ok();
    daemon.pipe("e", "put q").exits(2, &["shut down"]);
    daemon.pipe("e", "put q --lines").exits(2, &["shut down"]);
    assert_eq!(daemon.run("get q").ok(), "c");
    daemon.run("queue shutdown q --immediate").ok();
    daemon.run("get q").exits(1, &["shut down"]);

    daemon.run("queue delete q").ok();
    daemon.run("queue show q").exits(1, &[]);
    daemon.pipe("f", "put q").ok();
}

#[test]
fn join_waits_for_the_last_acknowledgement() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a"]);
    let claim = daemon.client().queue("q").unwrap().claim().unwrap();
    let join = Running::start(&mut daemon.ctl("queue join q"));
    daemon.run("queue join q --timeout 10ms").exits(1, &[]);
    claim.ack().unwrap();
    join.finish().ok();
}
