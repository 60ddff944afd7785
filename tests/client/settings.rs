//! Bad names and settings: an error that names the field, and nothing changes.

use brokerd_client::Order;
use brokerd_protocol::limits::MAX_NAME_BYTES;

use crate::kit::*;

fn every_setting() -> Settings {
    let bounds = Settings::new().max_items(9).max_bytes(999).when_full(WhenFull::Refuse);
    let order = bounds.order(Order::Shuffle).seed(1).min_after_dequeue(2);
    order.max_attempts(3).ttl(NEVER).producers(2)
}

#[test]
fn a_conflicting_setting_is_named_and_changes_nothing() {
    let daemon = Daemon::start();
    let queue = daemon.queue_with(every_setting());
    let before = queue.info().unwrap();
    for (field, settings) in [
        ("max_items", Settings::new().max_items(10)),
        ("max_bytes", Settings::new().max_bytes(10)),
        ("when_full", Settings::new().when_full(WhenFull::Block)),
        ("order", Settings::new().order(Order::Fifo)),
        ("seed", every_setting().seed(2)),
        ("min_after_dequeue", every_setting().min_after_dequeue(3)),
        ("max_attempts", Settings::new().max_attempts(5)),
        ("ttl", Settings::new().ttl(BRIEF)),
        ("producers", Settings::new().producers(1)),
    ] {
        mentions(fails(Conflict, queue.client().queue_with("q", &settings)), &[field]);
    }
    for settings in [Settings::new(), Settings::new().max_items(9), every_setting()] {
        assert_eq!(daemon.queue_with(settings).info().unwrap(), before);
    }
}

#[test]
fn stating_a_default_is_no_conflict() {
    let daemon = Daemon::start();
    let defaults = Settings::new().order(Order::Fifo).when_full(WhenFull::Block).max_attempts(5);
    assert_eq!(daemon.queue().handle(), daemon.queue_with(defaults).handle());
    fails(Conflict, daemon.client().queue_with("q", &Settings::new().max_items(1)));
}

#[test]
fn an_impossible_setting_is_named_and_creates_nothing() {
    let daemon = Daemon::start();
    let client = daemon.client();
    for (field, settings) in [
        ("max_items", Settings::new().max_items(0)),
        ("max_bytes", Settings::new().max_bytes(0)),
        ("max_attempts", Settings::new().max_attempts(0)),
        ("ttl", Settings::new().ttl(Duration::ZERO)),
        ("seed", Settings::new().seed(1)),
        ("min_after_dequeue", Settings::new().min_after_dequeue(1)),
        ("min_after_dequeue", every_setting().min_after_dequeue(9)),
    ] {
        mentions(fails(Invalid, client.queue_with("q", &settings)), &[field]);
        mentions(fails(Invalid, client.anonymous_queue(&settings)), &[field]);
    }
    assert_eq!(client.status().unwrap().queues, 0);
}

#[test]
fn a_bad_name_is_refused_and_creates_nothing() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let too_long = "n".repeat(1 << 20);
    for name in ["", "a\nb", "\x1b[2J", "nul\0", &too_long[..MAX_NAME_BYTES + 1], &too_long] {
        for error in [fails(Invalid, client.queue(name)), fails(Invalid, client.topic(name))] {
            mentions(&error, &["name"]);
            assert!(!error.message().contains(char::is_control) && error.message().len() < 1000);
        }
    }
    mentions(fails(NotFound, client.existing_queue("missing")), &["missing"]);
    assert_eq!(client.status().unwrap().queues, 0);
}

#[test]
fn the_longest_name_has_dead_letters_too() {
    let daemon = Daemon::start();
    let (client, name) = (daemon.client(), "n".repeat(MAX_NAME_BYTES));
    let queue = client.queue(&name).unwrap();
    fill(&queue, 0..1);
    queue.claim().unwrap().reject("bad").unwrap();
    assert_eq!(drain(&client.existing_queue(&format!("{name}.dead")).unwrap()), [0]);
}

#[test]
fn an_unknown_namespace_is_named() {
    let daemon = Daemon::start();
    let refusal = Client::options().socket(&daemon.socket).namespace("nowhere").connect();
    mentions(fails(NotFound, refusal), &["nowhere"]);
}
