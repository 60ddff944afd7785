use brokerd_client::Settings;

use crate::harness::{Finished, Running, pattern};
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

/// `brokerctl queue VERB NAME`, where the name may have spaces.
fn on(daemon: &Daemon, verb: &str, name: &str) -> Finished {
    Running::start(daemon.ctl(&format!("queue {verb}")).arg(name)).finish()
}

/// The names in the first column of `queue list`.
fn listed(daemon: &Daemon) -> Vec<String> {
    let list = daemon.run("queue list").ok();
    list.lines().skip(1).map(|row| row.split("  ").next().unwrap().into()).collect()
}

#[test]
fn a_group_keeps_its_messages_while_it_has_no_member() {
    let daemon = Daemon::start();
    drop(subscribe(&daemon, ["--group g"]));
    let client = daemon.client();
    wait_until("the member is gone", || client.status().unwrap().clients == 1);
    daemon.pipe("a\nb\n", "publish t --lines").ok();
    assert_eq!(daemon.run("subscribe t --group g -n 1").ok(), "a");
    assert_eq!(daemon.run("subscribe t --group g -n 1").ok(), "b");

    daemon.run("queue delete t --group other").exits(1, &["\"other\"", "queue list"]);
    daemon.run("queue delete t --group g").ok();
    wait_until("the topic has gone too", || client.queues().unwrap().is_empty());
}

#[test]
fn every_name_that_is_listed_can_be_shown_peeked_purged_and_deleted() {
    let daemon = Daemon::start();
    let (name, new) = (format!("{}\u{200b}", "t".repeat(190)), Settings::new());
    let topic = daemon.client().topic(&name).unwrap();
    let _held = [topic.subscribe(&new), topic.subscribe_group("a group", &new)].map(Result::unwrap);
    let names = listed(&daemon);
    assert_eq!(names.len(), 3);
    for (name, copies) in names.iter().zip([2, 1, 1]) {
        topic.purge().unwrap();
        on(&daemon, "peek", name).exits(1, &["no message ready"]);
        topic.publish("hello").unwrap();
        assert!(on(&daemon, "show", name).ok().contains(name));
        assert!(on(&daemon, "peek", name).ok().contains("hello"));
        assert_eq!(on(&daemon, "purge --json", name).json()["purged"], copies);
    }
    for name in names.iter().rev() {
        assert_eq!(on(&daemon, "show --json", name).json()["shut_down"], false);
        on(&daemon, "delete", name).ok();
    }
    assert!(daemon.client().queues().unwrap().iter().all(|info| info.shut_down));
}

#[test]
fn a_queue_goes_before_the_topic_of_its_name() {
    let daemon = Daemon::start();
    daemon.fill("t", ["queued"]);
    let topic = daemon.client().topic("t").unwrap();
    let group = topic.subscribe_group("g", &Settings::new()).unwrap();
    topic.publish("published").unwrap();
    assert!(daemon.run("queue peek t").ok().contains("queued"));
    assert!(daemon.run("queue peek t --topic").ok().contains("published"));
    assert!(daemon.run("queue show t --topic").ok().contains("t (group g)"));

    group.claim().unwrap().reject("no").unwrap();
    let dead_letters = format!("#{}", group.dead_letters().unwrap().handle());
    assert!(on(&daemon, "peek", &dead_letters).ok().contains("published"));
    assert_eq!(on(&daemon, "requeue", "t (group g)").ok(), "requeued 1 message\n");

    let namesake = daemon.client().topic("t (group g)").unwrap();
    on(&daemon, "delete", "t (group g)").exits(2, &["ambiguous", &format!("#{}", group.handle())]);
    drop(namesake);
    daemon.run("queue delete t --topic").ok();
    assert_eq!(daemon.drain("t"), [b"queued"]);
}
