//! The HTTP server. Prometheus's own parser checks the text, in `python/tests/test_metrics.py`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::{DEADLINE, Daemon, Process, mentions, wait_until};

const SCRAPE: &[u8] = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n";

struct Exporter {
    address: String,
    _process: Process,
}

impl Exporter {
    fn start(daemon: &Daemon) -> Self {
        let log = daemon.directory().join("exporter.log");
        let process =
            Process::spawn(daemon.ctl("metrics --listen 0").stderr(File::create(&log).unwrap()));
        let said = || fs::read_to_string(&log).unwrap();
        wait_until("it says where it listens", || said().ends_with("/metrics\n"));
        Self { address: said().split('/').nth(2).unwrap().into(), _process: process }
    }

    fn send(&self, request: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        // Less than the time after which slow clients are dropped anyway.
        stream.set_read_timeout(Some(DEADLINE / 3)).unwrap();
        stream.write_all(request).unwrap();
        stream
    }

    fn ask(&self, request: &[u8]) -> String {
        answer(self.send(request))
    }
}

fn answer(mut stream: impl Read) -> String {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[track_caller]
fn assert_whole(answer: &str) {
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    mentions(head, &["HTTP/1.1 200", &format!("Content-Length: {}\r\n", body.len())]);
}

#[test]
fn each_scrape_is_fresh_and_says_whether_the_daemon_is_up() {
    let mut daemon = Daemon::start();
    let exporter = Exporter::start(&daemon);
    assert!(exporter.address.starts_with("127.0.0.1:"));
    for ready in 1..=2 {
        daemon.fill("q", ["x"]);
        let sample = format!("\nbrokerd_queue_ready_messages{{queue=\"q\"}} {ready}\n");
        mentions(exporter.ask(SCRAPE), &["\nbrokerd_up 1\n", &sample]);
    }
    daemon.process.kill();
    assert!(exporter.ask(SCRAPE).ends_with("\nbrokerd_up 0\n"));

    let next = Daemon::start();
    fs::rename(&next.socket, &daemon.socket).unwrap();
    mentions(exporter.ask(SCRAPE), &["\nbrokerd_up 1\n"]);
}

#[test]
fn the_largest_bound_is_a_sample_too() {
    let daemon = Daemon::start();
    daemon.run(&format!("queue create q --max-items {}", u64::MAX)).ok();
    let text = daemon.run("metrics").ok();
    let sample = text.lines().find(|line| line.starts_with("brokerd_queue_max_messages{"));
    assert_eq!(sample.unwrap().rsplit(' ').next().unwrap().parse(), Ok(u64::MAX as f64));
}

#[test]
fn other_requests_get_their_status() {
    let daemon = Daemon::start();
    let exporter = Exporter::start(&daemon);
    for (request, status) in [
        (&b"GET /metrics?name=x HTTP/1.0\n\n"[..], "200"),
        (b"GET / HTTP/1.1\r\n\r\n", "404"),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi", "405"),
        (b"\xff\x00\n\n", "400"),
        (b"GET /metrics\r\n\r\n", "400"),
        (&[b'a'; 50_000], "431"),
    ] {
        assert_eq!(exporter.ask(request).split(' ').nth(1), Some(status));
    }
    assert!(exporter.ask(b"HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
}

#[test]
fn slow_clients_hold_up_nobody() {
    let daemon = Daemon::start();
    let client = daemon.client();
    // An answer that is larger than the kernel's buffers.
    (0..2500).for_each(|number| drop(client.queue(&format!("{number:0200}")).unwrap()));
    let exporter = Exporter::start(&daemon);

    let slow_reader = exporter.send(SCRAPE);
    slow_reader.peek(&mut [0]).unwrap();
    let silent: Vec<_> = (0..100).map(|_| exporter.send(b"")).collect();
    let mut slow_writer = exporter.send(&SCRAPE[..10]);
    assert_whole(&exporter.ask(SCRAPE));

    assert_eq!(answer(&silent[0]), "", "the oldest has made room");
    assert_whole(&answer(slow_reader));
    slow_writer.write_all(&SCRAPE[10..]).unwrap();
    assert_whole(&answer(slow_writer));
}

#[test]
fn what_cannot_work_is_refused_at_the_start() {
    let daemon = Daemon::start();
    let taken = Exporter::start(&daemon);
    daemon
        .run(&format!("metrics --listen {}", taken.address))
        .exits(2, &[&taken.address, "in use"]);
    daemon.run("metrics --listen 65536").exits(2, &["65536", "write a port"]);
    daemon.run("metrics --listen 0 --socket absent.sock").exits(2, &["absent.sock"]);
    daemon.run("--json metrics --listen 0").exits(2, &["--json"]);
}
