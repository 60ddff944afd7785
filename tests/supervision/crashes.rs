//! What clients find after `kill -9` of a supervised daemon.
#![allow(unsafe_code)]

use rustix::process::{WaitOptions, waitpid};

use crate::kit::*;
use crate::support::role::play;

/// Has all that a client can hold or wait for in hand while `upset` runs, and then uses it.
pub fn hold_everything(daemon: &Daemon, upset: impl FnOnce(&Client)) {
    let (client, other) = (daemon.client(), daemon.client());
    let (jobs, empty) = (client.queue("jobs").unwrap(), other.queue("empty").unwrap());
    let full = other.queue_with("full", &Settings::new().max_items(1)).unwrap();
    full.put(item(1)).unwrap();
    [1, 3, 4].into_iter().for_each(|it| jobs.put(item(it)).unwrap());
    let (view, claim) = (jobs.get().unwrap(), jobs.claim().unwrap());
    let mut loan = jobs.loan(item(5).len()).unwrap();
    loan.copy_from_slice(&item(5));

    let (stored, promise) = (client.put(item(7)).unwrap(), client.promise().unwrap());
    let promised = other.reference(promise.reference().handle()).unwrap();
    let news = other.topic("news").unwrap().subscribe(&Settings::new()).unwrap();

    let handler = client.service("s").handler().unwrap();
    let stream = other.service("s").stream(item(0)).unwrap();
    let (_, responder) = handler.accept_timeout(DEADLINE).unwrap();
    responder.send(item(9)).unwrap();

    let worker = client.worker(&["f"]).unwrap();
    let result = other.function("f").submit_value(&20, &[]).unwrap();
    let task = worker.next_task_timeout(DEADLINE).unwrap();

    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(next(&empty), 11));
        scope.spawn(|| full.put_timeout(item(3), DEADLINE).unwrap());
        scope.spawn(|| assert_eq!(number(&promised.get_timeout(DEADLINE).unwrap()), 13));
        wait_until("they wait", || {
            empty.info().unwrap().waiting_consumers + full.info().unwrap().waiting_producers == 2
        });
        upset(&client);
        // These would land on any block that the new daemon takes to be free.
        drop([(); 50].map(|()| client.put_object([0xff; 8000]).unwrap()));
        client.queue("empty").unwrap().put(item(11)).unwrap();
        assert_eq!([next(&full), next(&full)], [1, 3]);
        promise.fulfil(item(13)).unwrap();
    });
    assert_eq!((number(&view), number(&claim), claim.attempt()), (1, 3, 1));
    claim.ack().unwrap();
    loan.send().unwrap();
    assert_eq!([next(&jobs), next(&jobs)], [4, 5]);
    fails(Empty, jobs.try_get());
    assert_eq!(number(&other.reference(stored.handle()).unwrap().get().unwrap()), 7);
    client.topic("news").unwrap().publish(item(15)).unwrap();
    assert_eq!(next(&news), 15);
    responder.reply(item(10)).unwrap();
    assert_eq!(stream.map(|response| number(&response.unwrap())).collect::<Vec<_>>(), [9, 10]);
    task.finish_value(&21).unwrap();
    assert_eq!(result.get_timeout(DEADLINE).unwrap().value::<i64>().unwrap(), 21);

    drop((view, stored, promised, result));
    daemon.assert_drains();
}

#[test]
fn all_that_clients_hold_and_wait_for_is_intact() {
    hold_everything(&Daemon::supervised(), |client| (0..2).for_each(|_| crash(client)));
}

#[test]
#[ignore = "a role for child processes"]
fn holder() {
    play(|client, mut line| {
        let queue = client.queue("jobs").unwrap();
        let _held = (queue.claim().unwrap(), queue.loan(MIB).unwrap());
        line.say("holding");
        thread::sleep(DEADLINE);
    });
}

#[test]
fn a_client_that_dies_in_the_gap_is_cleaned_up() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    let queue = client.queue("jobs").unwrap();
    queue.put(item(1)).unwrap();
    let mut child = daemon.cast(holder);
    child.line.expect("holding");
    daemon.crash_and(&client, || child.process.kill());
    let claim = queue.claim_timeout(DEADLINE).unwrap();
    assert_eq!((number(&claim), claim.attempt()), (1, 2));
    claim.ack().unwrap();
    assert_eq!(client.status().unwrap().clients, 1);
    daemon.assert_drains();
}

#[test]
fn a_client_may_connect_in_the_gap() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    client.queue("jobs").unwrap().put(item(1)).unwrap();
    let newcomer = daemon.crash_and(&client, || {
        let (before, socket) = (sockets_at(&daemon.socket), daemon.socket.clone());
        let newcomer = thread::spawn(|| Client::connect(socket));
        wait_until("it has connected", || sockets_at(&daemon.socket) > before);
        newcomer
    });
    assert_eq!(next(&newcomer.join().unwrap().unwrap().queue("jobs").unwrap()), 1);
}

#[test]
#[ignore = "a role for child processes"]
fn parent_that_forks() {
    play(|client, mut line| {
        let view = client.queue("jobs").unwrap().get().unwrap();
        line.say("holding");
        line.expect("fork");
        // SAFETY: the only other thread is the test harness, which waits and holds no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            line.say("forked");
            line.expect("look");
            let queue = Client::connect(client.socket()).unwrap().queue("jobs").unwrap();
            queue.put(&*view).unwrap();
            line.say("done");
            // SAFETY: this ends the process, without running the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
        waitpid(Some(pid(child as u32)), WaitOptions::empty()).unwrap();
    });
}

#[test]
fn a_fork_in_the_gap_keeps_its_view_and_does_not_hide_its_parents_death() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    let queue = client.queue("jobs").unwrap();
    queue.put(item(1)).unwrap();
    let mut parent = daemon.cast(parent_that_forks);
    parent.line.expect("holding");
    daemon.crash_and(&client, || {
        let before = sockets_at(&daemon.socket);
        parent.line.say("fork");
        wait_until("the fork waits for a daemon", || sockets_at(&daemon.socket) > before);
    });
    parent.line.expect("forked");
    daemon.crash_and(&client, || parent.process.kill());
    wait_until("the parent is known to be dead", || client.status().unwrap().clients == 1);
    drop([(); 50].map(|()| client.put_object([0xff; 8000]).unwrap()));
    parent.line.say("look");
    parent.line.expect("done");
    assert_eq!(next(&queue), 1);
    daemon.assert_drains();
}

#[test]
fn a_client_on_the_plain_socket_is_disconnected_and_its_messages_are_kept() {
    let daemon = Daemon::supervised();
    let (client, plain) = (daemon.client(), daemon.plain_client());
    let (jobs, empty) = (plain.queue("jobs").unwrap(), plain.queue("empty").unwrap());
    (0..3).for_each(|it| jobs.put(item(it)).unwrap());
    let claim = jobs.claim().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| fails(Disconnected, empty.get()));
        wait_until("it waits", || empty.info().unwrap().waiting_consumers == 1);
        crash(&client);
    });
    fails(Disconnected, claim.ack());
    let jobs = daemon.plain_client().queue("jobs").unwrap();
    let mut kept = [(); 3].map(|()| next(&jobs));
    kept.sort();
    assert_eq!(kept, [0, 1, 2]);
}

const TWO: &str = "arena_size = '8MiB'\n[namespaces.a]\n[namespaces.b]\n";

#[test]
fn every_namespace_comes_back_also_one_that_a_reload_added() {
    let daemon = Daemon::supervised_with(&[], TWO);
    daemon.reload(&format!("{TWO}[namespaces.c]\narena_size = '1MiB'"));
    let clients = ["a", "b", "c"].map(|name| daemon.join(name).unwrap());
    let queues = clients.each_ref().map(|client| client.queue("jobs").unwrap());
    queues.iter().zip(1..).for_each(|(queue, it)| queue.put(item(it)).unwrap());
    crash(&clients[0]);
    clients[1].restart().unwrap();
    assert_eq!(queues.each_ref().map(next), [1, 2, 3]);
}

#[test]
fn a_config_that_has_become_bad_costs_nothing_and_can_be_mended() {
    let daemon = Daemon::supervised_with(&[], TWO);
    let client = daemon.join("b").unwrap();
    client.queue("jobs").unwrap().put(item(1)).unwrap();
    let file = daemon.directory().join("brokerd.toml");
    fs::write(&file, "nonsense").unwrap();
    mentions(fails(Other, client.restart()), &["not replaced", "brokerd.toml"]);
    crash(&client);
    fs::remove_file(file).unwrap();
    crash(&client);
    assert_eq!(daemon.log().matches("keeping the old config").count(), 2);
    assert_eq!(next(&daemon.join("b").unwrap().queue("jobs").unwrap()), 1);
    fails(NotFound, daemon.join("default"));

    daemon.reload(&format!("{TWO}[namespaces.b.queues.declared]"));
    client.existing_queue("declared").unwrap();
}

#[test]
fn hundreds_of_clients_come_through_at_the_limit_on_open_files() {
    let daemon = Daemon::supervised_with(&["prlimit", "--nofile=512"], "arena_size = '64MiB'");
    let mut queues = Vec::new();
    let refusal = loop {
        match Client::connect(&daemon.socket) {
            Ok(client) => queues.push(client.anonymous_queue(&Settings::new()).unwrap()),
            Err(refusal) => break refusal,
        }
    };
    assert!(refusal.kind() == Limit && queues.len() > 200, "{} and {refusal}", queues.len());
    queues.iter().zip(0..).for_each(|(queue, it)| queue.put(item(it)).unwrap());
    let client = queues[0].client();
    crash(&client);
    daemon.install_build();
    client.restart().unwrap();
    crash(&client);
    queues.iter().zip(0..).for_each(|(queue, it)| assert_eq!(next(queue), it));
}

#[test]
fn small_messages_flow_in_the_gap_and_wait_in_their_direct_ring_through_it() {
    let daemon = Daemon::supervised();
    let [producer, consumer] = [(); 2].map(|()| daemon.client().queue("q").unwrap());
    let pass = |number: u32| {
        producer.put(item(2 * number)).unwrap();
        assert_eq!(next(&consumer), 2 * number);
    };
    (0..100).for_each(pass);
    daemon.crash_and(&producer.client(), || {
        (100..3000).for_each(pass);
        [0, 2].into_iter().for_each(|number| producer.put(item(number)).unwrap());
    });
    producer.put(item(3)).unwrap();
    crash(&producer.client());
    assert_eq!([(); 3].map(|()| next(&consumer)), [0, 2, 3]);
    assert_eq!(consumer.info().unwrap().totals.done, 3003);
}

#[test]
fn what_has_spilled_outlasts_crashes_and_upgrades() {
    let daemon = Daemon::supervised_with(&[], "arena_size = '4MiB'");
    let client = daemon.client();
    let (queue, small) = (client.queue("q").unwrap(), client.queue("small").unwrap());
    let refs: Vec<_> = (0..1000).map(|next| client.put(item(next)).unwrap()).collect();
    let upset = |round: u32| match round % 3 {
        0 => {
            daemon.install_build();
            assert_eq!(daemon.restart().0, 0);
        }
        _ => kill(client.status().unwrap().pid),
    };
    for next in 0..12_000 {
        queue.put(item(next)).unwrap();
        small.put(item(2 * next)).unwrap();
        if next % 4000 == 3000 {
            upset(next / 4000);
        }
    }
    assert!(client.status().unwrap().arena.spilled_bytes > 40 << 20);
    for expected in 0..12_000 {
        assert_eq!([next(&queue), next(&small)], [expected, 2 * expected]);
        if expected % 4000 == 1000 {
            upset(expected / 4000);
        }
    }
    refs.into_iter().zip(0..).for_each(|(it, next)| assert_eq!(number(&it.get().unwrap()), next));
    wait_until("the file is empty", || client.status().unwrap().arena.spilled_bytes == 0);
}
