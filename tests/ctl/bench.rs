use rustix::process::{Pid, Signal, kill_process};

use crate::harness::Running;
use crate::support::{Daemon, wait_until};

#[test]
fn it_measures_the_named_daemon_and_leaves_nothing() {
    let daemon = Daemon::start();
    let results = daemon.run("bench --duration 20ms --size 0,64,1MiB --json").json();
    assert_eq!(results["private_daemon"], false);
    for (index, size) in [0, 64, 1 << 20].into_iter().enumerate() {
        let stream = &results["streams"][index];
        assert!(stream["size"] == size && stream["messages"].as_u64() > Some(0), "{stream}");
    }
    assert!(results["round_trip"]["p50_us"].as_f64() > Some(0.0));
    daemon.assert_drains();
    wait_until("its queues are gone", || daemon.client().queues().unwrap().is_empty());
    daemon.run("bench --duration 1ms --size 1GiB").exits(2, &["budget"]);
}

#[test]
fn it_can_bring_its_own_daemon() {
    let mut daemon = Daemon::start();
    daemon.process.kill();
    let text = daemon.run("bench --private --duration 20ms --size 4KiB").ok();
    assert!(text.contains("private daemon") && text.contains("p99"), "{text}");
}

#[test]
fn its_consumer_is_another_process_whose_death_is_noticed() {
    let daemon = Daemon::start();
    let bench = Running::start(&mut daemon.ctl("bench --duration 1h"));
    let client = daemon.client();
    let consumer =
        || client.clients().unwrap().into_iter().find(|client| client.name.ends_with("consumer"));
    wait_until("messages flow", || client.queues().unwrap().iter().any(|q| q.totals.done > 0));
    let pid = consumer().unwrap().pid;
    assert_ne!(pid, bench.process.0.id());
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
    bench.finish().exits(2, &["consumer process"]);
}
