//! `kill -9` in mid-stream, for each part in turn.

use std::collections::BTreeSet;

use rustix::process::{Pid, kill_process};

use crate::kit::*;

tests! { WithNats:
    every_message_arrives_though_the_bridges_the_server_and_a_daemon_die,
    supervised_daemons_die_without_a_loss_or_a_repeat,
    every_message_of_a_durable_queue_arrives_though_its_daemon_starts_cold,
    every_message_arrives_though_a_cluster_loses_its_leader,
    the_work_of_a_lost_machine_goes_to_another,
    a_daemon_that_starts_afresh_has_no_message_taken_for_a_repeat,
    a_stream_that_is_lost_is_made_anew,
}

/// Short waits, and bounds so small that messages are in every stage whenever something dies.
fn configs(replicas: u32) -> [String; 2] {
    let common = format!("timeout = '2s'\n{STREAMS}replicas = {replicas}\n");
    [
        format!("{common}{EXPORT}window = 32"),
        format!("{common}{IMPORT}window = 32\nack_wait = '2s'"),
    ]
}

/// The short window has the bucket swept often.
const STREAMS: &str = "[streams]\nmax_messages = 150\nduplicate_window = '2s'\n";

const SMALL_MESSAGES: &str = "max_payload: 16KB";

/// A numbered stream, of which every twentieth payload needs the object store.
struct Traffic {
    total: u32,
    finished: BTreeSet<u32>,
}

impl Traffic {
    fn put(source: &Queue, total: u32) -> Self {
        let items = (0..total).map(|n| item(n, if n % 20 == 7 { 50_000 } else { 64 }));
        source.put_many(items).unwrap();
        Self { total, finished: BTreeSet::new() }
    }

    /// Finishes `count` messages that have not come before.
    fn advance(&mut self, sink: &Queue, count: usize) {
        let goal = self.finished.len() + count;
        while self.finished.len() < goal {
            self.finished.extend(finish(sink, 1));
        }
    }

    /// Checks that every message arrives, and that none is left anywhere.
    fn complete(mut self, source: &Queue, sink: &Queue, observer: &Observer) {
        self.advance(sink, self.total as usize - self.finished.len());
        assert_eq!(Vec::from_iter(self.finished), range(0..self.total));
        source.join_timeout(DEADLINE).unwrap();
        wait_until("the repeats are finished too", || {
            while sink.try_get().is_ok() {}
            observer.state(STREAM).messages == 0
        });
        observer.await_messages(BUCKET_STREAM, 0);
    }
}

fn every_message_arrives_though_the_bridges_the_server_and_a_daemon_die(nats: &Nats) {
    let mut server = nats.start(SMALL_MESSAGES);
    let [mut here, mut there] = configs(1).map(|config| Machine::start(&[&server], &config));
    let (source, sink) = (here.jobs(), there.jobs());
    let mut traffic = Traffic::put(&source, 1500);
    traffic.advance(&sink, 250);
    here.restart_bridge();
    traffic.advance(&sink, 250);
    there.restart_bridge();
    traffic.advance(&sink, 250);
    server.restart();
    traffic.advance(&sink, 250);
    there.restart_daemon();
    traffic.complete(&source, &there.jobs(), &server.observer());
}

fn supervised_daemons_die_without_a_loss_or_a_repeat(nats: &Nats) {
    let server = nats.start(SMALL_MESSAGES);
    // No wait runs out here, so a repeat could only come from a crash.
    let [here, there] = [EXPORT, IMPORT].map(|route| {
        let config = format!("{}{route}window = 32", STREAMS.replace("'2s'", "'6s'"));
        Machine::with_daemon(&[&server], &config, &["--supervise"])
    });
    let (source, sink) = (here.jobs(), there.jobs());
    let mut traffic = Traffic::put(&source, 1000);
    for queue in [&source, &sink, &source, &sink] {
        traffic.advance(&sink, 150);
        let daemon = Pid::from_raw(queue.client().status().unwrap().pid as i32).unwrap();
        kill_process(daemon, Signal::KILL).unwrap();
    }
    traffic.complete(&source, &sink, &server.observer());
    assert_eq!(sink.info().unwrap().totals.put, 1000);
}

fn every_message_of_a_durable_queue_arrives_though_its_daemon_starts_cold(nats: &Nats) {
    let servers = nats.cluster(SMALL_MESSAGES);
    let declaration = tempfile::NamedTempFile::new().unwrap();
    fs::write(&declaration, "[namespaces.default.queues.jobs]\ndurable = true").unwrap();
    let flags = ["--state-dir", "state", "--config", declaration.path().to_str().unwrap()];
    let [mut here, there] =
        configs(3).map(|it| Machine::with_daemon(&servers.each_ref(), &it, &flags));
    let sink = there.jobs();
    let mut traffic = Traffic::put(&here.jobs(), 600);
    for _ in 0..2 {
        traffic.advance(&sink, 150);
        here.restart_daemon();
    }
    traffic.complete(&here.jobs(), &sink, &servers[0].observer());
}

fn every_message_arrives_though_a_cluster_loses_its_leader(nats: &Nats) {
    let mut servers = nats.cluster(SMALL_MESSAGES);
    let [mut here, mut there] =
        configs(3).map(|config| Machine::start(&servers.each_ref(), &config));
    let (source, sink) = (here.jobs(), there.jobs());
    let mut traffic = Traffic::put(&source, 1200);
    traffic.advance(&sink, 200);
    here.restart_bridge();
    there.restart_bridge();
    traffic.advance(&sink, 200);
    there.restart_daemon();
    let sink = there.jobs();
    traffic.advance(&sink, 200);

    let cluster = servers[0].observer().stream(STREAM).cached_info().cluster.clone().unwrap();
    assert_eq!(cluster.replicas.len(), 2);
    let leader = servers.iter().position(|it| Some(it.name()) == cluster.leader).unwrap();
    servers[leader].process.kill();
    traffic.complete(&source, &sink, &servers[(leader + 1) % 3].observer());
}

fn the_work_of_a_lost_machine_goes_to_another(nats: &Nats) {
    let server = nats.start("");
    let import = format!("{IMPORT}ack_wait = '1s'");
    let [here, mut lost, other] =
        [EXPORT, &import, &import].map(|it| Machine::start(&[&server], it));
    fill(&here.jobs(), 0..2, 64);
    fill(&here.jobs(), 2..3, 2 << 20);
    let sink = lost.jobs();
    let _begun = [(); 3].map(|()| claim(&sink));
    lost.bridge.kill();
    lost.daemon.kill();
    assert_eq!(sorted(finish(&other.jobs(), 3)), [0, 1, 2]);
}

fn a_daemon_that_starts_afresh_has_no_message_taken_for_a_repeat(nats: &Nats) {
    let server = nats.start("");
    let [mut here, there] = [EXPORT, IMPORT].map(|route| Machine::start(&[&server], route));
    for first in [0, 50] {
        fill(&here.jobs(), first..first + 50, 64);
        here.jobs().join_timeout(DEADLINE).unwrap();
        here.restart_daemon();
    }
    assert_eq!(finish(&there.jobs(), 100), range(0..100));
}

fn a_stream_that_is_lost_is_made_anew(nats: &Nats) {
    let mut server = nats.start("");
    let [here, there] = [EXPORT, IMPORT].map(|route| {
        Machine::start(&[&server], &format!("[streams]\nstorage = 'memory'\n{route}"))
    });
    let (source, sink) = (here.jobs(), there.jobs());
    fill(&source, 0..1, 64);
    let old = claim(&sink);
    source.join_timeout(DEADLINE).unwrap();
    server.restart();

    // Both have the sequence 1, and finishing the old one must not finish the new one.
    fill(&source, 1..3, 64);
    let new = claim(&sink);
    old.ack().unwrap();
    assert_eq!((number(&new), finish(&sink, 1)), (1, vec![2]));
    let observer = server.observer();
    observer.await_messages(STREAM, 1);
    assert_eq!(observer.state(STREAM).first_sequence, 1);
}
