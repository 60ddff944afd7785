use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::harness::{Running, pattern};
use crate::support::{DEADLINE, Daemon, wait_until};

/// Waits until the file `go` appears, or the test's directory has gone.
pub const AWAIT_GO: &str = "while [ ! -e go -a -e log ]; do sleep 0.02; done";

pub fn worker(daemon: &Daemon, flags: &str, script: &str) -> Command {
    let mut command = daemon.ctl(&format!("work q {flags} -- sh -c"));
    command.arg(script);
    command
}

pub fn await_file(daemon: &Daemon, name: &str) {
    wait_until(name, || daemon.directory().join(name).exists());
}

#[test]
fn the_command_gets_each_payload_until_the_queue_ends() {
    let daemon = Daemon::start();
    let payloads = [pattern(300_000), Vec::new(), b"$(exit 1)".to_vec()];
    let work = Running::start(&mut daemon.ctl("work q -- cat"));
    daemon.fill("q", &payloads);
    daemon.run("queue shutdown q").ok();
    assert!(work.finish().bytes() == payloads.concat());
    assert_eq!(daemon.info("q").totals.done, 3);
    daemon.assert_drains();
}

#[test]
fn a_command_need_not_read_its_input() {
    let daemon = Daemon::start();
    daemon.fill("q", [pattern(1 << 20)]);
    daemon.run("work q --all -- true").ok();
    assert_eq!(daemon.info("q").totals.done, 1);
    daemon.run("work q --timeout 10ms -- true").exits(1, &["10ms"]);
}

#[test]
fn failures_are_retried_then_dead_lettered_and_can_be_requeued() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 3").ok();
    daemon.pipe("x", "put q -H k=v").ok();
    let script = r#"echo "$BROKERD_QUEUE $BROKERD_ATTEMPT $BROKERD_HEADERS"; exit 7"#;
    let work = Running::start(&mut worker(&daemon, "--all --retry-delay 20ms", script)).finish();
    let attempts: String = (1..=3).map(|n| format!("q {n} {{\"k\":\"v\"}}\n")).collect();
    assert_eq!(work.exits(3, &["attempt 3", "1 message went"]).stdout, attempts.as_bytes());
    assert!(daemon.run("queue peek q.dead").ok().contains("exit status: 7"));

    assert_eq!(daemon.run("queue requeue q").ok(), "requeued 1 message\n");
    let work = Running::start(&mut worker(&daemon, "--all --reject-on 7", script)).finish();
    assert!(!work.exits(3, &["attempt 1"]).stderr.contains("attempt 2"));
    assert_eq!(daemon.drain("q.dead"), [b"x"]);
}

#[test]
fn a_retry_waits_for_its_delay() {
    let daemon = Daemon::start();
    daemon.fill("q", ["x"]);
    let _work = Running::start(&mut daemon.ctl("work q --retry-delay 1h -- false"));
    wait_until("it is delayed", || daemon.info("q").delayed == 1);
    assert_eq!(daemon.info("q").totals.retried, 1);
}

#[test]
fn a_command_that_cannot_start_costs_no_attempt() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 1").ok();
    daemon.fill("q", ["a", "b", "c"]);
    daemon.run("work q --jobs 2 -- ./missing").exits(2, &["./missing", "stays queued"]);
    assert_eq!(daemon.drain("q"), [b"a", b"b", b"c"]);
}

#[test]
fn the_free_job_takes_all_the_short_messages() {
    let daemon = Daemon::start();
    daemon.fill("q", ["long"].into_iter().chain(["short"; 20]));
    let script = format!("if grep -q long; then {AWAIT_GO}; fi");
    let work = Running::start(&mut worker(&daemon, "--jobs 2 --all", &script));
    wait_until("the short ones are done", || daemon.info("q").totals.done == 20);
    daemon.file("go", "");
    work.finish().ok();
    assert_eq!(daemon.info("q").totals.done, 21);
}

#[test]
fn sigterm_lets_the_running_jobs_finish_and_starts_no_more() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a", "b", "c", "d"]);
    let work = Running::start(&mut worker(&daemon, "-j 2", &format!("touch $(cat); {AWAIT_GO}")));
    await_file(&daemon, "a");
    await_file(&daemon, "b");
    work.process.signal(Signal::TERM);
    daemon.file("go", "");
    work.finish().ok();
    assert_eq!(daemon.info("q").totals.done, 2);
    assert_eq!(daemon.drain("q"), [b"c", b"d"]);
}

#[test]
fn ctrl_c_costs_no_attempt() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 1").ok();
    daemon.fill("q", ["a"]);
    let work = Running::start(&mut worker(&daemon, "", ": > started; exec sleep 60"));
    await_file(&daemon, "started");
    kill_process_group(Pid::from_child(&work.process.0), Signal::TERM).unwrap();
    work.finish().ok();
    assert_eq!(daemon.drain("q"), [b"a"]);
}

#[test]
fn an_interrupted_drain_fails_and_a_command_that_catches_the_signal_uses_no_attempt() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 1").ok();
    daemon.fill("q", ["a"]);
    let script = "trap 'exit 1' TERM; : > started; while :; do sleep 0.1; done";
    let work = Running::start(&mut worker(&daemon, "--all", script));
    await_file(&daemon, "started");
    kill_process_group(Pid::from_child(&work.process.0), Signal::TERM).unwrap();
    work.finish().exits(1, &["stopped before"]);
    assert_eq!(daemon.drain("q"), [b"a"]);
}

#[test]
fn a_killed_workers_message_goes_to_another() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a"]);
    let mut work = Running::start(&mut worker(&daemon, "", &format!("touch started; {AWAIT_GO}")));
    await_file(&daemon, "started");
    work.process.kill();
    let again = daemon.client().queue("q").unwrap().claim_timeout(DEADLINE).unwrap();
    assert_eq!((&*again, again.attempt()), (&b"a"[..], 2));
}

/// A script that starts a child, a grandchild and an orphan in a session of its own, lists their
/// ids and its own in the file `family`, and goes on.
fn family() -> String {
    format!(
        "export LOOP='echo $$ >> family; {AWAIT_GO}'
         (setsid sh -c \"$LOOP\" &); (sh -c \"$LOOP\"; :) & env -i sh -c \"$LOOP\" & eval \"$LOOP\""
    )
}

fn family_members(daemon: &Daemon) -> Vec<String> {
    let listed = fs::read_to_string(daemon.directory().join("family")).unwrap_or_default();
    listed.lines().map(Into::into).collect()
}

fn await_death(pid: &str) {
    wait_until("the process has died", || {
        fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
    });
}

#[test]
fn all_that_a_killed_worker_has_started_dies_with_it() {
    for (flags, whole_group) in [("", false), ("", true), ("--deadline 1h", true)] {
        let daemon = Daemon::start();
        daemon.fill("q", ["a"]);
        let mut work = Running::start(&mut worker(&daemon, flags, &family()));
        wait_until("all have started", || family_members(&daemon).len() == 4);
        if whole_group {
            kill_process_group(Pid::from_child(&work.process.0), Signal::KILL).unwrap();
        }
        work.process.kill();
        family_members(&daemon).iter().for_each(|pid| await_death(pid));
    }
}

#[test]
fn the_deadline_kills_the_command_and_its_children() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 1").ok();
    wait_until("a command has got going before its deadline", || {
        daemon.fill("q", ["a"]);
        let work = Running::start(&mut worker(&daemon, "--all --deadline 1s", &family()));
        work.finish().exits(3, &["deadline of 1s"]);
        assert_eq!(daemon.drain("q.dead"), [b"a"]);
        !family_members(&daemon).is_empty()
    });
    family_members(&daemon).iter().for_each(|pid| await_death(pid));
}

#[test]
fn the_deadline_holds_while_the_worker_is_stopped() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a"]);
    let script = format!("echo $$ > family; {AWAIT_GO}");
    let work = Running::start(&mut worker(&daemon, "--deadline 1s", &script));
    wait_until("it has started", || !family_members(&daemon).is_empty());
    let command = family_members(&daemon);
    work.process.signal(Signal::STOP);
    command.iter().for_each(|pid| await_death(pid));
}

#[test]
fn what_a_finished_command_has_left_running_stays() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a"]);
    let script = format!("({AWAIT_GO}; touch survived) &");
    Running::start(&mut worker(&daemon, "--all", &script)).finish().ok();
    daemon.file("go", "");
    await_file(&daemon, "survived");
}

#[test]
fn what_one_command_has_left_running_is_not_killed_with_the_next() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 1").ok();
    daemon.fill("q", ["true", &format!("({AWAIT_GO}; touch survived) &"), "kill -9 $$"]);
    daemon.run("work q --all -- sh -c {}").exits(3, &["1 message went"]);
    daemon.file("go", "");
    await_file(&daemon, "survived");
}

#[test]
fn a_keeper_that_is_killed_between_jobs_is_replaced() {
    let daemon = Daemon::start();
    daemon.fill("q", ["echo $PPID > family"]);
    let work = Running::start(&mut daemon.ctl("work q -- sh -c {}"));
    daemon.run("queue join q").ok();
    let keeper = &family_members(&daemon)[0];
    kill_process(Pid::from_raw(keeper.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    // The launcher has a copy of the keeper's socket, and closes that before it reaps.
    wait_until("it has been reaped", || !fs::exists(format!("/proc/{keeper}")).unwrap_or(true));
    daemon.pipe("echo again", "put q --producer").ok();
    assert_eq!(work.finish().ok(), "again\n");
}

#[test]
fn dead_letters_have_a_status_of_their_own() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 2").ok();
    let run = |flags, script| Running::start(&mut worker(&daemon, flags, script)).finish();
    daemon.fill("q", ["a"]);
    run("--all", "test $BROKERD_ATTEMPT = 2").exits(0, &["attempt 1 failed"]);
    daemon.fill("q", ["a", "b"]);
    run("--all -j 2", "false").exits(3, &["2 messages went to the dead letters"]);
    daemon.fill("q", ["a", "b"]);
    run("--timeout 0", "grep -q a").exits(3, &["1 message went"]);

    daemon.fill("q", ["a"]);
    let service = Running::start(&mut worker(&daemon, "", "false"));
    wait_until("it is dead", || daemon.info("q").totals.dead_lettered == 4);
    service.process.signal(Signal::TERM);
    service.finish().exits(0, &["1 message went"]);
}

#[test]
fn a_consumer_that_does_not_wait_creates_no_queue() {
    let daemon = Daemon::start();
    for command in [
        "work typo --all -- true",
        "work typo --timeout 0 -- true",
        "get typo --all",
        "get typo --timeout 0",
    ] {
        daemon.run(command).exits(1, &["typo"]);
    }
    assert_eq!(daemon.client().queues().unwrap(), []);
    daemon.run("queue create empty").ok();
    daemon.run("work empty --all -- true").ok();
}
