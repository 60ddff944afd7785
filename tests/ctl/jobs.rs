//! What the commands of `work` are given, and what becomes of their output.

use std::fs;
use std::io::{self, Read};
use std::time::Duration;

use rustix::io::ioctl_fionread;
use serde_json::{Value, json};

use crate::harness::{BROKERCTL, Running};
use crate::support::{Daemon, mentions, wait_until};
use crate::work::{AWAIT_GO, await_file, worker};

fn with_one_attempt(payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Daemon {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 1").ok();
    daemon.fill("q", payloads);
    daemon
}

fn reasons(daemon: &Daemon) -> Vec<String> {
    let letters = daemon.client().queue("q.dead").unwrap().peek(10).unwrap();
    letters.iter().map(|letter| letter.header("brokerd-reason").unwrap().into()).collect()
}

#[test]
fn braces_become_the_payload_as_one_argument() {
    let payloads = [&b"two words"[..], b"$(touch x); '\"*\n", b"", b"\xff", b"{}"];
    let daemon = with_one_attempt(payloads);
    let output = daemon.run("work q --all -- printf <%s> {} x{} {}").bytes();
    assert_eq!(output, payloads.map(|it| [b"<", it, b"><x{}><", it, b">"].concat()).concat());

    daemon.fill("q", ["also input"]);
    assert_eq!(
        Running::start(worker(&daemon, "--all", "cat").arg("{}")).finish().ok(),
        "also input"
    );
    daemon.run("work q -- {}").exits(2, &["not the command", "sh -c {}"]);
}

#[test]
fn a_payload_that_cannot_be_an_argument_is_a_dead_letter_at_once() {
    let daemon = Daemon::start();
    let longest = 32 * rustix::param::page_size() - 1;
    daemon.fill("q", [b"a\0b".to_vec(), vec![b'x'; longest + 1], vec![b'y'; longest]]);
    let work = daemon.run("work q --all -- printf %s {}").exits(3, &["2 messages went"]);
    assert!(work.stdout == vec![b'y'; longest] && !work.stderr.contains("attempt 2"));

    // Linux takes at most 6 MiB of arguments in all.
    daemon.fill("q", [vec![b'z'; 100_000], b"short".to_vec()]);
    daemon.run(&format!("work q --all -- true {}", "{} ".repeat(70))).exits(3, &["1 message went"]);
    let causes = ["NUL byte at offset 1", &format!("at most {longest}"), "command line too long"];
    assert_eq!(reasons(&daemon).len(), 3);
    for (reason, cause) in reasons(&daemon).iter().zip(causes) {
        mentions(reason, &["cannot be an argument", cause, "standard input"]);
    }
}

#[test]
fn lines_ends_standard_input_with_one_newline() {
    let daemon = with_one_attempt(["a", "b\n", "", "c\nd"]);
    let script = r#"while read line; do printf '<%s>' "$line"; done"#;
    let work = Running::start(&mut worker(&daemon, "--all --lines", script));
    assert_eq!(work.finish().ok(), "<a><b><><c><d>");
}

/// Jobs `a` and `b` both write a line to each stream before either writes its second.
const TAKE_TURNS: &str = "read -r me; echo $me; echo $me > /dev/stderr; touch $me
    until [ -e a -a -e b ]; do sleep 0.01; done; echo $me; echo $me >&2";

#[test]
fn each_jobs_output_stays_together() {
    let daemon = with_one_attempt(["a", "b"]);
    let work =
        Running::start(&mut worker(&daemon, "--all -j 2", TAKE_TURNS)).finish().exits(0, &[]);
    assert!(["a\na\nb\nb\n", "b\nb\na\na\n"].contains(&&*work.stderr), "{}", work.stderr);
    assert_eq!(work.stdout, work.stderr.as_bytes());
}

#[test]
fn many_jobs_run_under_a_low_limit_on_open_files_and_inherit_it() {
    let daemon = with_one_attempt(["a"; 16]);
    let script =
        format!("ulimit -Sn 32; exec \"$0\" work q --all -j 16 -- sh -c 'ulimit -n; {AWAIT_GO}'");
    let work = Running::start(daemon.command("sh").args(["-c", &script, BROKERCTL]));
    wait_until("all are claimed", || daemon.info("q").in_flight == 16);
    daemon.file("go", "");
    assert_eq!(work.finish().ok(), "32\n".repeat(16));
}

#[test]
fn ungrouped_commands_have_our_own_streams() {
    let daemon = with_one_attempt(["a"]);
    let script = "test -f /dev/stdout -a -f /dev/stderr";
    Running::start(&mut worker(&daemon, "--all -j 2 --ungroup", script)).finish().ok();
}

#[test]
fn a_single_jobs_output_is_not_held_back() {
    let daemon = with_one_attempt(["a"]);
    let script = format!("echo out; echo err >&2; {AWAIT_GO}");
    let work = Running::start(&mut worker(&daemon, "", &script));
    work.await_stdout("out");
    work.await_stderr("err");
}

#[test]
fn huge_output_stays_together_and_out_of_memory() {
    const SIZE: usize = 70 << 20;
    let daemon = with_one_attempt(["a", "b"]);
    let script = format!("yes $(cat) | head -c {SIZE}");
    let (mut reader, writer) = io::pipe().unwrap();
    let work = Running::writing_to(&mut worker(&daemon, "-j 2", &script), writer);
    let (mut chunk, mut names) = (vec![0; 1 << 20], Vec::new());
    for _ in 0..2 * SIZE / chunk.len() {
        reader.read_exact(&mut chunk).unwrap();
        assert!(chunk == chunk[..2].repeat(chunk.len() / 2));
        names.push(chunk[0]);
    }
    names.dedup();
    assert!(names == b"ab" || names == b"ba");
    assert!(work.process.peak_bytes() < SIZE / 2, "{}", work.process.peak_bytes());
}

#[test]
fn output_that_cannot_be_held_or_written_costs_no_attempt() {
    let daemon = with_one_attempt(["a"]);
    let mut command = worker(&daemon, "--all -j 2", "head -c 1000000 /dev/zero");
    let work = Running::start(command.env("TMPDIR", "absent")).finish();
    assert_eq!(work.exits(2, &["\"absent\"", "TMPDIR", "stays queued"]).stdout, b"");

    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let work = Running::writing_to(&mut daemon.ctl("work q --all -j 2 -- cat"), full);
    work.finish().exits(2, &["No space", "stays queued"]);
    assert_eq!(daemon.drain("q"), [b"a"]);
}

#[test]
fn held_output_waits_for_a_slow_reader_beyond_the_deadline() {
    let daemon = with_one_attempt(["a"]);
    let (reader, writer) = io::pipe().unwrap();
    let mut command = daemon.ctl("work q --all -j 2 --deadline 3s -- head -c 200000 /dev/zero");
    let work = Running::writing_to(&mut command, writer);
    drop(command);
    wait_until("it writes", || ioctl_fionread(&reader) != Ok(0));
    // A later claim with the same deadline shows when that has passed.
    daemon.fill("clock", ["tick"]);
    let clock = daemon.client().queue("clock").unwrap();
    let _claim = clock.with_claim_deadline(Duration::from_secs(4)).claim().unwrap();
    wait_until("the deadline has passed", || daemon.info("clock").totals.retried == 1);
    assert_eq!(io::read_to_string(reader).unwrap().len(), 200_000);
    work.finish().ok();
}

#[test]
fn what_a_command_leaves_running_can_write_after_the_worker_has_gone() {
    for flags in ["--all", "--all -j 2"] {
        let daemon = with_one_attempt(["a"]);
        let script = format!("({AWAIT_GO}; echo late; echo later >&2; touch survived) &");
        let mut work = Running::start(&mut worker(&daemon, flags, &script));
        assert!(work.process.wait().success());
        daemon.file("go", "");
        await_file(&daemon, "survived");
        work.await_stdout("late");
        work.await_stderr("later");
    }
}

#[test]
fn a_dead_letter_keeps_the_end_of_standard_error() {
    for flags in ["--all", "--all -j 2"] {
        let daemon = with_one_attempt(["a"]);
        let script = r"yes é | head -n 50000 >&2; printf 'the \033[31mreal cause\n' >&2; exit 4";
        let work = Running::start(&mut worker(&daemon, flags, script)).finish().exits(3, &[]);
        assert!(work.stderr.starts_with(&"é\n".repeat(50_000)));
        let reason = &reasons(&daemon)[0];
        assert!(reason.starts_with("the command ended with exit status: 4; "), "{reason}");
        assert!(reason.ends_with("é\nthe \x1b[31mreal cause") && reason.len() > 1000, "{reason}");
        assert!(!daemon.run("queue peek q.dead").ok().contains('\x1b'));
    }
}

#[test]
fn a_failure_names_its_message() {
    let daemon = with_one_attempt(["red\x1b[31m\n", &"é".repeat(5000)]);
    daemon.file("photo.jpg", "pixels");
    daemon.run("put q photo.jpg").ok();
    let first = daemon.client().queue("q").unwrap().claim().unwrap();
    let named = format!("\nbrokerctl: message {} (\"red\\u{{1b}}[31m\\n\"): attempt 1", first.id());
    first.release().unwrap();
    let work = Running::start(&mut worker(&daemon, "--all", "printf unfinished >&2; false"));
    let work = work.finish().exits(3, &[&named, "éé…\"): attempt 1", "(file \"photo.jpg\")"]);
    assert!(work.stderr.len() < 1000);
}

#[test]
fn the_job_log_has_a_line_for_each_attempt() {
    let daemon = Daemon::start();
    daemon.run("queue create q --max-attempts 2").ok();
    daemon.file("jobs", "{}\n");
    for script in ["true", "echo oops >&2; exit 7", "kill -9 $$"] {
        daemon.fill("q", [script]);
        daemon.run("work q --all --reject-on 7 --job-log jobs -- sh -c {}");
    }
    let log = fs::read_to_string(daemon.directory().join("jobs")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let keys = ["attempt", "exit_status", "signal", "outcome"];
    assert_eq!(
        json!(lines[1..].iter().map(|line| keys.map(|key| &line[key])).collect::<Vec<_>>()),
        json!([
            [1, 0, null, "done"],
            [1, 7, null, "dead_lettered"],
            [1, null, 9, "retried"],
            [2, null, 9, "dead_lettered"],
        ])
    );
    assert!(lines[3]["id"] == lines[4]["id"] && lines[2]["id"] != lines[3]["id"]);
    assert!(lines[1]["preview"] == "true" && lines[1]["duration_us"].as_u64() > Some(0));
    assert!(lines[1]["started"].as_str().unwrap().ends_with('Z'));
    assert!(lines[2]["reason"].as_str().unwrap().ends_with("oops"));

    daemon.fill("q", ["a", "b"]);
    daemon.run("work q --job-log absent/jobs -- true").exits(2, &["job log", "absent/jobs"]);
    daemon.run("work q --job-log /dev/full -- true").exits(2, &["job log", "No space"]);
    assert_eq!(daemon.drain("q"), [b"b"]);
}
