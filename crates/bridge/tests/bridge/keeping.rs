//! No message is given up for a copy that is less safe.

use async_nats::jetstream::stream::{self, PersistenceMode, StorageType};

use crate::kit::*;

tests! { WithNats:
    a_durable_queue_is_not_exported_to_one_replica,
    an_export_stops_when_its_queue_becomes_durable,
    claims_that_wait_for_room_are_not_exported_once_they_are_durable,
    a_server_that_syncs_always_takes_a_durable_queue_where_that_can_be_true,
    a_dead_letter_in_memory_stays_in_the_stream_until_it_is_dealt_with,
    a_dead_letter_on_disk_leaves_the_stream,
}

fn with_disk(server: &Server, config: &str) -> Machine {
    Machine::with_daemon(&[server], config, &["--state-dir", "state"])
}

fn durable() -> Settings {
    Settings::new().durable(true)
}

/// Checks that the bridge complains, and leaves all of a queue's messages in it.
#[track_caller]
fn check_refusal(machine: &Machine, source: &Queue, complaint: &str) {
    let done = source.info().unwrap().totals.done;
    fill(source, 0..1, 50_000);
    wait_until("the route is refused", || {
        assert_eq!(source.info().unwrap().totals.done, done, "a durable message was exported");
        machine.bridge.log().contains(complaint)
    });
}

fn a_durable_queue_is_not_exported_to_one_replica(nats: &Nats) {
    let server = nats.start("");
    let here = with_disk(&server, EXPORT);
    check_refusal(&here, &here.jobs_with(durable()), "has one replica");
    assert!(block_on(server.observer().jetstream.get_stream(STREAM)).is_err(), "it was created");

    // What counts is the stream as it exists.
    let there = Machine::start(&[&server], IMPORT);
    let _sink = there.jobs();
    server.observer().consumer();
    let hopeful = with_disk(&server, &format!("[streams]\nreplicas = 3\n{EXPORT}"));
    check_refusal(&hopeful, &hopeful.jobs_with(durable()), "has one replica");
}

fn an_export_stops_when_its_queue_becomes_durable(nats: &Nats) {
    let server = nats.start("");
    let here = with_disk(&server, "[[export]]\nqueue = 'jobs.dead'");
    let dead = here.client().queue("jobs.dead").unwrap();
    server.observer().stream("brokerd_jobs_dead");
    let jobs = here.jobs_with(durable());
    fill(&jobs, 0..1, 64);
    claim(&jobs).reject("bad").unwrap();
    wait_until("the route is refused", || {
        assert_eq!(dead.info().unwrap().totals.done, 0, "a durable message was exported");
        here.bridge.log().contains("has one replica")
    });
    assert_eq!(claim(&dead).attempt(), 1);
}

fn claims_that_wait_for_room_are_not_exported_once_they_are_durable(nats: &Nats) {
    let server = nats.start("");
    let here = with_disk(&server, &format!("[streams]\nmax_messages = 5\n{EXPORT}"));
    let (source, observer) = (here.jobs(), server.observer());
    source.put_many((0..50u8).map(|number| [number])).unwrap();
    wait_until("the rest is claimed", || {
        let info = source.info().unwrap();
        info.totals.done == 5 && info.in_flight > 0
    });
    source.make_durable().unwrap();
    block_on(observer.stream(STREAM).purge().into_future()).unwrap();
    wait_until("the route is refused", || {
        assert_eq!(source.info().unwrap().totals.done, 5, "a durable message was exported");
        here.bridge.log().contains("has one replica")
    });
}

fn a_server_that_syncs_always_takes_a_durable_queue_where_that_can_be_true(nats: &Nats) {
    let settings = if nats.is_oldest() { "" } else { "sync_interval: always" };
    let server = nats.start_with_jetstream(settings);
    let export = |stream: &str| {
        let route = format!("{EXPORT}subject = '{stream}'");
        let machine = with_disk(&server, &format!("syncs_always = true\n{route}"));
        (machine.jobs_with(durable()), machine)
    };
    let (source, here) = export("safe");
    if nats.is_oldest() {
        return check_refusal(&here, &source, "cannot sync always");
    }
    fill(&source, 0..1, 64);
    source.join_timeout(DEADLINE).unwrap();
    let observer = server.observer();
    assert_eq!(observer.state("safe").messages, 1);

    let create = |name: &str, subject: &str, storage, persist_mode| {
        let (name, subjects) = (name.into(), vec![subject.into()]);
        let config = stream::Config { name, subjects, storage, persist_mode, ..Default::default() };
        block_on(observer.jetstream.create_stream(config)).unwrap().cached_info().config.clone()
    };
    create("memory", "memory", StorageType::Memory, None);
    let (source, here) = export("memory");
    check_refusal(&here, &source, "is kept in memory");

    create("OBJ_large_payloads", "$O.large_payloads.>", StorageType::Memory, None);
    let (source, here) = export("large");
    fill(&source, 0..1, 2 << 20);
    here.bridge.await_log(r#""OBJ_large_payloads" is kept in memory"#);
    assert_eq!(source.info().unwrap().totals.done, 0);

    // Servers before 2.12 have no such mode.
    let mode = Some(PersistenceMode::Async);
    if create("lazy", "lazy", StorageType::File, mode).persist_mode == mode {
        let (source, here) = export("lazy");
        check_refusal(&here, &source, "persist_mode");
    }
}

fn a_dead_letter_in_memory_stays_in_the_stream_until_it_is_dealt_with(nats: &Nats) {
    let server = nats.start("max_payload: 16KB");
    let import = format!("{IMPORT}window = 2\nack_wait = '2s'");
    let [here, mut there] = [EXPORT, &import].map(|route| Machine::start(&[&server], route));
    let (source, observer) = (here.jobs(), server.observer());
    fill(&source, 0..3, 64);
    fill(&source, 3..4, 50_000);
    // They are more than its window.
    let reject_all = |sink: &Queue| {
        let reject = |_| {
            let job = claim(sink);
            let number = number(&job);
            job.reject("bad").unwrap();
            number
        };
        assert_eq!(sorted((0..4).map(reject).collect()), range(0..4));
    };
    reject_all(&there.jobs());
    fill(&source, 4..5, 64);
    assert_eq!(finish(&there.jobs(), 1), [4]);
    wait_until("the last is acknowledged", || observer.state(STREAM).messages <= 4);
    assert_eq!(observer.state(STREAM).messages, 4);

    there.restart_daemon();
    let sink = there.jobs();
    reject_all(&sink);
    let dead = sink.dead_letters().unwrap();
    dead.get_timeout(DEADLINE).unwrap();
    observer.await_messages(STREAM, 3);
    assert_eq!(sink.requeue(Some(1)).unwrap(), 1);
    let again = claim(&sink);
    assert_eq!(observer.state(STREAM).messages, 3);
    again.ack().unwrap();
    observer.await_messages(STREAM, 2);
    dead.purge().unwrap();
    observer.await_messages(STREAM, 0);
}

fn a_dead_letter_on_disk_leaves_the_stream(nats: &Nats) {
    let server = nats.start("");
    let (here, mut there) = (Machine::start(&[&server], EXPORT), with_disk(&server, IMPORT));
    fill(&here.jobs(), 0..1, 64);
    claim(&there.jobs_with(durable())).reject("bad").unwrap();
    server.observer().await_messages(STREAM, 0);
    there.restart_daemon();
    assert_eq!(finish(&there.jobs().dead_letters().unwrap(), 1), [0]);
}
