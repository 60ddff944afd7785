//! Durable groups of a topic, and the changes to a queue that outlast a kill.

use brokerd_client::{Client, Envelope, ErrorKind, Queue, Settings};

use crate::kit::{State, durable, jobs, limit_files, texts};
use crate::support::{fails, wait_until};

fn group(client: &Client, name: &str) -> Queue {
    client.topic("news").unwrap().subscribe_group(name, &durable()).unwrap()
}

#[test]
fn a_durable_group_outlasts_a_kill_with_its_dead_letters_and_collects_from_the_start() {
    let state = State::new();
    let (daemon, client) = state.start();
    let (topic, large) = (client.topic("news").unwrap(), "x".repeat(5000));
    // These leave the publisher with credit.
    (0..3).for_each(|_| topic.publish("unheard").unwrap());
    let [first, _second, deleted] = ["first", "second", "deleted"].map(|name| group(&client, name));
    ["bad", &large].iter().for_each(|text| topic.publish(text).unwrap());
    first.claim().unwrap().reject("no").unwrap();
    deleted.delete().unwrap();
    fails(ErrorKind::Invalid, topic.publish(Envelope::new().containing(first.handle()).wrap("")));
    fails(ErrorKind::Invalid, topic.subscribe(&durable()));
    drop(daemon);

    let (_daemon, client) = state.start();
    client.topic("news").unwrap().publish("new").unwrap();
    assert_eq!(client.topic("news").unwrap().info().unwrap().subscribers, 2);
    assert_eq!(texts(&group(&client, "second")), ["bad", &large, "new"]);
    assert_eq!(group(&client, "first").requeue(None).unwrap(), 1);
    assert_eq!(texts(&group(&client, "first")), [&large, "new", "bad"]);
}

#[test]
fn a_publisher_hears_of_a_sync_that_fails() {
    let state = State::new();
    let (daemon, client) = state.start();
    let (_group, topic) = (group(&client, "g"), client.topic("news").unwrap());
    limit_files(&daemon, Some(1));
    fails(ErrorKind::Storage, topic.publish("unsynced"));
    limit_files(&daemon, None);
    wait_until("the disk works", || topic.publish("synced").is_ok());
    let disk = client.status().unwrap().disk.unwrap();
    assert!(disk.syncs.counts.iter().sum::<u64>() >= 2, "{disk:?}");
    wait_until("the log is measured", || client.status().unwrap().disk.unwrap().log_bytes > 100);
}

#[test]
fn an_update_a_pause_and_a_reopening_outlast_a_kill() {
    let state = State::new();
    let (daemon, client) = state.start();
    let queue = jobs(&client);
    queue.update(&Settings::new().max_items(7)).and_then(|()| queue.pause()).unwrap();
    queue.shutdown().and_then(|()| queue.reopen()).unwrap();
    drop(daemon);
    let info = jobs(&state.start().1).info().unwrap();
    assert!(info.max_items == Some(7) && info.paused && !info.shut_down, "{info:?}");
}
