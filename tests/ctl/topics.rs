use crate::harness::{Running, pattern};
use crate::support::{Daemon, wait_until};

/// Starts one subscriber for each set of flags, and waits until all of them listen.
fn subscribe<const N: usize>(daemon: &Daemon, flags: [&str; N]) -> [Running; N] {
    let running =
        flags.map(|flags| Running::start(&mut daemon.ctl(&format!("subscribe t {flags}"))));
    let client = daemon.client();
    wait_until("all have subscribed", || {
        client.queues().unwrap().iter().map(|queue| queue.waiting_consumers).sum::<u64>()
            == N as u64
    });
    running
}

#[test]
fn every_subscriber_gets_every_message() {
    let daemon = Daemon::start();
    daemon.pipe("early", "publish t").exits(0, &["no subscribers"]);
    let subscribers = subscribe(&daemon, ["-n 3", "-n 3 --max-items 1"]);
    daemon.file("large", pattern(100_000));
    daemon.run("publish t large").ok();
    daemon.pipe("a\nb\n", "publish t --lines").ok();
    for subscriber in subscribers {
        assert!(subscriber.finish().bytes() == [&pattern(100_000)[..], b"ab"].concat());
    }
    daemon.assert_drains();
}

#[test]
fn a_group_shares_the_messages() {
    let daemon = Daemon::start();
    let group = subscribe(&daemon, ["--group g -n 1"; 2]);
    assert!(daemon.run("queue list").ok().contains("t (group g)"));
    daemon.pipe("a\nb\n", "publish t --lines").ok();
    let mut received = group.map(|subscriber| subscriber.finish().ok());
    received.sort();
    assert_eq!(received, ["a", "b"]);
}

#[test]
fn a_subscription_has_its_own_bounds() {
    let daemon = Daemon::start();
    let _subscriber = subscribe(&daemon, ["--max-items 7 --when-full drop-oldest"]);
    let list = daemon.run("queue list --json").json();
    let queue = list.as_array().unwrap().iter().find(|row| row["kind"] == "subscription").unwrap();
    assert!(queue["max_items"] == 7 && queue["when_full"] == "drop_oldest", "{queue}");
    daemon.run("subscribe t --timeout 10ms").exits(1, &["topic \"t\""]);
}
