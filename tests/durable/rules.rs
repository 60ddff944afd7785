//! What can be durable, and how it is asked for.

use std::thread;

use brokerd_client::{Client, Envelope, ErrorKind};

use crate::kit::{State, ctl, durable, jobs, stop, texts};
use crate::support::{DEADLINE, Daemon, fails, mentions};

#[test]
fn what_cannot_be_durable_is_told_why() {
    let without = Daemon::start();
    let error = fails(ErrorKind::Invalid, without.client().queue_with("jobs", &durable()));
    mentions(error, &["\"jobs\"", "--state-dir"]);

    let state = State::new();
    let (_daemon, client) = state.start();
    mentions(fails(ErrorKind::Invalid, client.anonymous_queue(&durable())), &["named"]);
    let topic = client.topic("news").unwrap();
    mentions(fails(ErrorKind::Invalid, topic.subscribe(&durable())), &["subscription"]);
    let volatile = client.queue("volatile").unwrap();
    mentions(fails(ErrorKind::Conflict, client.queue_with("volatile", &durable())), &["durable"]);
    assert!(state.files().is_empty());

    let message = Envelope::new().containing(volatile.handle()).wrap("reply here");
    mentions(
        fails(ErrorKind::Invalid, jobs(&client).put(message)),
        &["kept on disk", "references"],
    );
}

#[test]
fn bounds_hold_while_puts_are_synced() {
    let state = State::new();
    let (_daemon, client) = state.start();
    let queue = client.queue_with("jobs", &durable().max_items(3)).unwrap();
    assert_eq!(queue.try_put_many(["0", "1", "2", "no"]).unwrap(), 3);
    assert_eq!(queue.len().unwrap(), 3);
    fails(ErrorKind::Full, queue.try_put("no"));
    thread::scope(|scope| {
        scope.spawn(|| queue.put_many((3..40).map(|number| number.to_string())).unwrap());
        for number in 0..40 {
            assert_eq!(*queue.get_timeout(DEADLINE).unwrap(), *number.to_string().as_bytes());
        }
    });
}

#[test]
fn declared_queues_are_kept_by_namespace_and_take_new_bounds() {
    let state = State::new();
    let start = |max_items: u64| {
        let queue = format!("queues.jobs = {{ durable = true, max_items = {max_items} }}");
        let text = format!("[namespaces.default]\n{queue}\n[namespaces.'../b']\n{queue}");
        let daemon = state.launch(&["--config", &state.config(&text)]);
        let queues = ["default", "../b"].map(|name| {
            let options = Client::options().socket(&daemon.socket).timeout(DEADLINE);
            options.namespace(name).connect().unwrap().queue("jobs").unwrap()
        });
        (daemon, queues)
    };
    let (daemon, [a, b]) = start(5);
    a.put("a").unwrap();
    b.put("b").unwrap();
    drop(daemon);
    let (daemon, [a, b]) = start(6);
    assert_eq!([texts(&a), texts(&b)], [["a"], ["b"]]);
    stop(daemon);

    let (daemon, client) = state.start();
    assert_eq!(client.queue("jobs").unwrap().info().unwrap().max_items, Some(6));
    mentions(daemon.log(), &["%2E%2E%2Fb", "not in the config"]);
}

#[test]
fn brokerctl_creates_and_shows_a_durable_queue() {
    let state = State::new();
    ctl(&state.start().0, &["queue", "create", "jobs", "--durable"]);
    let (daemon, _client) = state.start();
    mentions(ctl(&daemon, &["queue", "list"]), &["jobs", "durable"]);
    let shown = ctl(&daemon, &["queue", "show", "jobs", "--json"]);
    assert_eq!(serde_json::from_str::<serde_json::Value>(&shown).unwrap()["durable"], true);
}
