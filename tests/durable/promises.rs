//! No answer claims more than the disk has, a cold start forgets nothing, and a stop hides nothing.

use std::time::Duration;

use brokerd_client::{Envelope, ErrorKind, Fate, Settings};
use rustix::process::Signal;

use crate::kit::{State, durable, jobs, limit_files, texts};
use crate::support::{Daemon, fails, mentions, wait_until};

/// Stops a daemon, and returns its log.
fn last_words(mut daemon: Daemon) -> String {
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.wait().success());
    daemon.log()
}

#[test]
fn nothing_that_promises_a_sync_succeeds_without_one() {
    let state = State::new();
    let (daemon, client) = state.start();
    let (queue, volatile) = (jobs(&client), client.queue("volatile").unwrap());
    // The log is now longer than the limit, and the daemon's own log is not.
    queue.put_many([&[b'x'; 100_000][..], b"rejected"]).unwrap();
    let producer = queue.producer().unwrap();
    limit_files(&daemon, Some(50_000));

    fails(ErrorKind::Storage, queue.claim().unwrap().retry());
    let mut claim = queue.claim().unwrap();
    assert_eq!(claim.attempt(), 2, "it holds in memory");
    // With a deadline, an acknowledgement is answered. Consumers must be able to drain a full disk.
    claim.extend(Duration::from_secs(3600)).unwrap();
    claim.ack().unwrap();
    fails(ErrorKind::Storage, queue.claim().unwrap().reject("no"));
    fails(ErrorKind::Storage, producer.finish());
    for _ in 0..2 {
        fails(ErrorKind::Storage, queue.join());
        fails(ErrorKind::Storage, client.queue_with("new", &durable()));
        volatile.join().unwrap();
    }
    let later = client.queue("later").unwrap();
    (0..2).for_each(|_| drop(fails(ErrorKind::Storage, later.make_durable())));
    assert!(jobs(&client).is_empty().unwrap(), "a queue that is on the disk still opens");

    limit_files(&daemon, None);
    wait_until("the disk catches up", || queue.join().is_ok());
    drop(daemon);
    let (_daemon, client) = state.start();
    let info = jobs(&client).info().unwrap();
    assert_eq!((info.ready, info.shut_down), (0, true));
    assert_eq!(texts(&client.existing_queue("jobs.dead").unwrap()), ["rejected"]);
    assert!(client.existing_queue("new").is_ok() && client.existing_queue("later").is_ok());
}

#[test]
fn dead_letters_that_were_shut_down_keep_what_joins_them() {
    let state = State::new();
    let (daemon, client) = state.start();
    let queue = jobs(&client);
    queue.dead_letters().unwrap().shutdown_immediately().unwrap();
    queue.put("rejected").unwrap();
    queue.claim().unwrap().reject("no").unwrap();
    drop(daemon);
    let (_daemon, client) = state.start();
    assert_eq!(jobs(&client).requeue(None).unwrap(), 1);
}

#[test]
fn a_cold_start_remembers_what_a_user_has_stored() {
    for size in [100, 10_000] {
        let state = State::new();
        let config =
            state.config("[namespaces.default.per_user]\nmax_bytes = '32KiB'\nmax_queues = 1");
        let daemon = state.launch(&["--config", &config]);
        let (queue, payload) = (jobs(&daemon.client()), vec![1; size]);
        while queue.put(payload.as_slice()).is_ok() {}
        queue.claim().unwrap().retry().unwrap();
        drop(daemon);

        let daemon = state.launch(&["--config", &config]);
        let queue = jobs(&daemon.client());
        mentions(fails(ErrorKind::Limit, queue.put(payload.as_slice())), &["per_user.max_bytes"]);
        mentions(fails(ErrorKind::Limit, queue.client().queue("more")), &["per_user.max_queues"]);
        queue.purge().unwrap();
        queue.put(payload.as_slice()).unwrap();
    }
}

#[test]
fn a_stop_logs_what_it_drops_and_nothing_else() {
    let state = State::new();
    let (daemon, client) = state.start();
    jobs(&client).put("kept").unwrap();
    let volatile = client.queue("volatile").unwrap();
    (0..40).for_each(|_| volatile.put("12345").unwrap());
    (0..30).for_each(|_| drop(volatile.get().unwrap()));
    let _claim = volatile.claim().unwrap();
    let topic = client.topic("news").unwrap();
    drop(topic.subscribe_group("readers", &Settings::new()).unwrap());
    topic.publish_many(["a", "b"]).unwrap();
    (0..21).for_each(|number| client.queue(&format!("q{number}")).unwrap().put("c").unwrap());

    let log = last_words(daemon);
    let volatile = "the stop drops 10 messages (50 B) of queue \"volatile\"";
    let group = "2 messages (2 B) of group \"readers\" of topic \"news\"";
    mentions(&log, &[volatile, group, "3 messages (3 B) of 3 other queues"]);
    assert!(!log.contains("\"jobs\""), "{log}");
    assert!(!last_words(state.start().0).contains("drops"));
}

#[test]
fn a_stop_logs_that_the_disk_has_missed_changes() {
    let state = State::new();
    let (daemon, client) = state.start();
    jobs(&client).put(vec![b'x'; 100_000]).unwrap();
    limit_files(&daemon, Some(50_000));
    fails(ErrorKind::Storage, jobs(&client).purge());
    mentions(last_words(daemon), &["could not take", "last sync"]);
}

#[test]
fn a_claim_tells_its_durability_and_its_time_to_live() {
    const HOUR: Duration = Duration::from_secs(3600);
    let state = State::new();
    let (_daemon, client) = state.start();
    jobs(&client).put(Envelope::new().ttl(HOUR).wrap("kept")).unwrap();
    let claim = jobs(&client).claim().unwrap();
    assert!(claim.is_durable() && (HOUR / 2..HOUR).contains(&claim.message().ttl().unwrap()));
    let volatile = client.queue("volatile").unwrap();
    volatile.put("plain").unwrap();
    let claim = volatile.claim().unwrap();
    assert_eq!((claim.is_durable(), claim.message().ttl()), (false, None));
}

#[test]
fn a_lasting_receipt_follows_its_message_through_the_dead_letters() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let queue = client.queue("jobs").unwrap();
    let next = || client.receipts().unwrap().iter().map(|it| it.fate).collect::<Vec<_>>();
    queue.put(Envelope::new().lasting_receipt(7).wrap("job")).unwrap();
    queue.claim().unwrap().reject("no").unwrap();
    assert_eq!(next(), [Fate::DeadLettered]);
    queue.requeue(None).unwrap();
    queue.claim().unwrap().ack().unwrap();
    assert_eq!(next(), [Fate::Done]);

    // Purging a dead letter deals with it. Purging it after a requeue does not.
    for (count, fate) in [(0, Fate::Done), (1, Fate::Dropped)] {
        queue.put(Envelope::new().lasting_receipt(7).wrap("job")).unwrap();
        queue.claim().unwrap().reject("no").unwrap();
        assert_eq!(next(), [Fate::DeadLettered]);
        queue.requeue(Some(count)).unwrap();
        assert_eq!(queue.purge().unwrap() + queue.dead_letters().unwrap().purge().unwrap(), 1);
        assert_eq!(next(), [fate]);
    }
}
