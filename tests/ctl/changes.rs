//! Changing a queue that is in use, and seeing why it is stuck.

use std::thread;
use std::time::{Duration, SystemTime};

use brokerd_client::ErrorKind::{Conflict, Empty, Full, NotFound, ShutDown};
use brokerd_client::{Envelope, Order, Settings};

use crate::support::{Daemon, fails, mentions, wait_until};

#[test]
fn bounds_and_attempts_change_under_a_busy_producer() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue_with("q", &Settings::new().max_items(1000)).unwrap();
    (0..100).for_each(|_| queue.put("").and_then(|()| queue.get()).map(drop).unwrap());
    daemon.run("queue update q --max-items 2 --max-attempts 1").ok();
    (0..2).for_each(|_| queue.try_put("").unwrap());
    fails(Full, queue.try_put(""));
    thread::scope(|scope| {
        scope.spawn(|| queue.put("").unwrap());
        daemon.run("queue update q --max-items 0 --ttl 1ms").ok();
    });
    queue.claim().unwrap().retry().unwrap();
    assert_eq!(queue.dead_letters().unwrap().len().unwrap(), 1);
    queue.put("").unwrap();
    wait_until("the new one expires", || daemon.info("q").totals.expired > 0);
    mentions(fails(Conflict, queue.update(&Settings::new().order(Order::Shuffle))), &["order"]);
    daemon.run("queue update q").exits(2, &["--max-items"]);
}

#[test]
fn a_pause_holds_delivery_and_nothing_else() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    (0..100).for_each(|_| queue.put("").and_then(|()| queue.get()).map(drop).unwrap());
    queue.put_many(["claimed", "held"]).unwrap();
    let claim = queue.claim().unwrap();
    daemon.run("queue pause q").ok();
    mentions(fails(Empty, queue.try_get()), &["paused"]);
    claim.ack().and_then(|()| queue.put("later")).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(*queue.get().unwrap(), *b"held"));
        wait_until("it waits", || daemon.info("q").waiting_consumers == 1);
        mentions(daemon.run("queue list").ok(), &["paused"]);
        daemon.run("queue resume q").ok();
    });
}

#[test]
fn a_reopened_queue_takes_its_dead_letters_back() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    let producer = queue.producer().unwrap();
    queue.put("again").unwrap();
    producer.finish().unwrap();
    queue.claim().unwrap().reject("").unwrap();
    fails(ShutDown, queue.requeue(None));
    daemon.run("queue reopen q").ok();
    assert_eq!(queue.requeue(None).unwrap(), 1);
    assert_eq!(*queue.get().unwrap(), *b"again");
    daemon.run("queue delete q").ok();
    fails(NotFound, queue.reopen());
}

/// A busy queue's claims are made past the daemon.
#[test]
fn a_hung_claim_shows_with_its_holder_and_its_age() {
    for earlier in [0, 200] {
        let daemon = Daemon::start();
        let queue = daemon.client().queue("q").unwrap();
        (0..earlier).for_each(|_| queue.put("").and_then(|()| queue.claim()?.ack()).unwrap());
        queue.put("hung").unwrap();
        let claim = queue.claim().unwrap();
        let age = SystemTime::now().duration_since(claim.put_at()).unwrap();
        assert!(age < Duration::from_secs(60), "{age:?}");
        wait_until("it ages", || daemon.info("q").oldest_claim_us > Some(50_000));
        let clients = queue.client().clients().unwrap();
        assert!(clients.iter().any(|it| it.claims == 1 && it.oldest_hold_us > Some(50_000)));
        let seen = daemon.run("queue peek q --claimed --json").json();
        assert!(seen[0]["id"] == claim.id().to_string() && seen[0]["text"] == "hung", "{seen}");
        mentions(&seen[0]["claimed_by"], &[&std::process::id().to_string()]);
        mentions(daemon.run("queue peek q --claimed").ok(), &["HELD", "hung"]);
        claim.ack().unwrap();
        let acks = daemon.info("q").timings.unwrap().ack;
        assert!(acks.sum_us > 50_000 && acks.counts.iter().sum::<u64>() > earlier / 2, "{acks:?}");
        daemon.run("queue peek q --claimed").exits(1, &["no message claimed"]);
    }
}

#[test]
fn delayed_messages_show_when_they_are_due() {
    let daemon = Daemon::start();
    let later = |seconds, text| Envelope::new().delay(Duration::from_secs(seconds)).wrap(text);
    daemon
        .client()
        .queue("q")
        .unwrap()
        .put_many([later(9000, "last"), later(3600, "first")])
        .unwrap();
    let seen = daemon.run("queue peek q --delayed --json").json();
    assert!(seen[0]["text"] == "first" && seen[1]["text"] == "last", "{seen}");
    assert!(seen[0]["put_at"].as_str() < seen[1]["put_at"].as_str());
}

#[test]
fn the_metrics_have_histograms_of_waits_and_acknowledgements() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a", "b"]);
    wait_until("they have waited", || daemon.info("q").oldest_age_us > Some(10_000));
    daemon.client().queue("q").unwrap().claim().unwrap().ack().unwrap();
    let samples = [
        r#"brokerd_queue_wait_seconds_bucket{queue="q",le="0.01"} 0"#,
        r#"brokerd_queue_wait_seconds_bucket{queue="q",le="+Inf"} 1"#,
        r#"brokerd_queue_ack_seconds_count{queue="q"} 1"#,
        "brokerd_restarts_total 0",
    ];
    let metrics = daemon.run("metrics").ok().to_string();
    mentions(&metrics, &samples);
    assert_eq!(metrics.matches("brokerd_queue_wait_seconds_bucket{").count(), 8);
}

#[test]
fn the_log_says_who_has_purged_and_deleted() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a", "b"]);
    daemon.run("queue purge q").ok();
    daemon.run("queue delete q").ok();
    let deeds = [
        "brokerctl queue",
        "has purged queue \"q\", dropping 2 messages",
        "has deleted queue \"q\"",
    ];
    wait_until("the log has both", || deeds.iter().all(|it| daemon.log().contains(it)));
}

#[test]
fn the_listing_names_subscribers_and_a_history() {
    let daemon = Daemon::start();
    let _held = daemon.client().topic_with_history("t", 3).unwrap().subscribe(&Settings::new());
    let reader = format!("[{}]", std::process::id());
    mentions(daemon.run("queue list").ok(), &["t (history)", "1 subscription", "read by", &reader]);
}

#[test]
fn a_requeue_drops_no_dead_letter() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-items 1 --when-full drop-oldest").ok();
    daemon.fill("q.dead", ["a", "b"]);
    daemon.run("queue requeue q").exits(2, &["no room for 2 dead letters", "-n"]);
    daemon.run("queue requeue q -n 1").ok();
    assert_eq!([daemon.drain("q"), daemon.drain("q.dead")], [[b"a"], [b"b"]]);
}

#[test]
fn a_shorter_history_applies_at_once() {
    let daemon = Daemon::start();
    daemon.pipe("a\nb\nc", "publish t --lines --history 3").ok();
    let mut update = daemon.ctl("queue update --max-items 1");
    assert!(update.arg("t (history)").status().unwrap().success());
    assert_eq!(daemon.run("subscribe t -n 1").ok(), "c");
}

#[test]
fn a_job_knows_its_message_and_braces_within_a_word_are_warned_of() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a"]);
    let peeked = daemon.run("queue peek q --json").json();
    let printed = daemon.run("work q --all -- env x={} printenv BROKERD_ID BROKERD_PUT_AT");
    let printed = String::from_utf8(printed.exits(0, &["braces in \"x={}\""]).stdout).unwrap();
    let (id, put_at) = printed.trim().split_once('\n').unwrap();
    assert!(peeked[0]["id"] == id && put_at.ends_with('Z'), "{printed}");
}
