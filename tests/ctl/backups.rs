//! `backup` and `restore`.

use std::fs;
use std::io::{Read, pipe};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use brokerd_client::{Client, Encoding, Envelope, Order, Peeked, Queue, Settings};
use tempfile::TempDir;

use crate::harness::{Running, pattern};
use crate::support::{Daemon, wait_until};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/backup-1.bin");

fn start(state: &TempDir, budget: &str) -> Daemon {
    Daemon::with(&["--state-dir", state.path().to_str().unwrap(), "--arena-size", budget])
}

fn fresh(budget: &str) -> (Daemon, TempDir) {
    let state = tempfile::tempdir().unwrap();
    (start(&state, budget), state)
}

fn with_file(daemon: &Daemon, verb: &str, file: impl AsRef<Path>) -> Command {
    let mut command = daemon.ctl(verb);
    command.arg(file.as_ref());
    command
}

fn names(client: &Client) -> Vec<String> {
    client.queues().unwrap().into_iter().map(|it| it.name.unwrap_or_default()).collect()
}

/// Some of everything that a backup keeps.
fn fill(client: &Client) -> brokerd_client::Claim {
    let settings =
        Settings::new().durable(true).order(Order::Priority).max_items(3).max_attempts(7);
    let jobs = client.queue_with("jobs", &settings).unwrap();
    jobs.put("rejected").unwrap();
    jobs.claim().unwrap().reject("why").unwrap();
    jobs.put("claimed").unwrap();
    jobs.claim().unwrap().retry().unwrap();
    let claim = jobs.claim().unwrap();
    let century = Duration::from_secs(100 * 365 * 86_400);
    jobs.put(Envelope::new().delay(century).wrap("delayed")).unwrap();
    jobs.put(Envelope::new().priority(2).ttl(century).wrap(pattern(2000))).unwrap();
    jobs.put(Envelope::new().priority(-1).encoding(Encoding::MSGPACK).header("é", "x").wrap([1]))
        .unwrap();
    jobs.pause().unwrap();
    let news = client.topic("news").unwrap();
    let group = news.subscribe_group("archive", &Settings::new().durable(true)).unwrap();
    news.publish("extra").unwrap();
    group.shutdown().unwrap();
    client.queue("volatile").unwrap().put("left out").unwrap();
    claim
}

fn check(client: &Client) {
    let jobs = client.existing_queue("jobs").unwrap();
    let info = jobs.info().unwrap();
    assert!(info.durable && info.paused && info.order == Order::Priority, "{info:?}");
    assert_eq!((info.max_items, info.max_attempts), (Some(3), Some(7)));
    let [first, claimed, large] = jobs.peek(9).unwrap().try_into().unwrap();
    assert!(
        *first == [1] && first.encoding() == Encoding::MSGPACK && first.header("é") == Some("x")
    );
    assert!(*claimed == *b"claimed" && claimed.attempt() == 2);
    assert!(*large == pattern(2000) && large.priority() == 2 && large.ttl().is_some());
    assert_eq!(*jobs.peek_at(Peeked::Delayed, 9).unwrap()[0].message, *b"delayed");
    assert_eq!(
        jobs.dead_letters().unwrap().peek(1).unwrap()[0].header("brokerd-reason"),
        Some("why")
    );
    let group = client.topic("news").unwrap().subscribe_group("archive", &Settings::new()).unwrap();
    assert!(group.info().unwrap().shut_down && *group.peek(1).unwrap()[0] == *b"extra");
    assert!(!names(client).contains(&"volatile".into()));
}

#[test]
fn all_that_is_durable_comes_back_and_is_durable() {
    let ((source, _state), (target, state)) = (fresh("64MiB"), fresh("64MiB"));
    let (_claim, file) = (fill(&source.client()), source.directory().join("a backup"));
    let saved =
        Running::start(with_file(&source, "backup --json", &file).arg("--")).finish().json();
    assert!(saved["queues"] == 3 && saved["messages"] == 6, "{saved}");
    Running::start(&mut with_file(&target, "restore", &file)).finish().ok();
    check(&target.client());
    drop(target);
    check(&start(&state, "64MiB").client());
    if std::env::var_os("BROKERD_WRITE_FIXTURE").is_some() && !Path::new(FIXTURE).exists() {
        fs::copy(file, FIXTURE).unwrap();
    }
}

#[test]
fn the_first_format_is_restored() {
    let (daemon, _state) = fresh("64MiB");
    Running::start(&mut with_file(&daemon, "restore", FIXTURE)).finish().ok();
    check(&daemon.client());
}

#[test]
fn a_cut_or_damaged_file_restores_nothing() {
    let ((daemon, _state), whole) = (fresh("64MiB"), fs::read(FIXTURE).unwrap());
    for at in [0, 8, 14, 40, whole.len() / 2, whole.len() - 1] {
        let mut damaged = whole.clone();
        damaged[at] ^= 4;
        daemon.pipe(damaged, "restore -").exits(2, &["offset", "nothing was restored"]);
        daemon.pipe(&whole[..at], "restore -").exits(2, &[&format!("cut short at offset {at};")]);
    }
    daemon.pipe([&whole[..], b"\n"].concat(), "restore -").exits(2, &["damaged"]);
    let client = daemon.client();
    wait_until("the drafts are gone", || names(&client).is_empty());
}

#[test]
fn a_queue_is_replaced_only_on_request() {
    let (daemon, _state) = fresh("64MiB");
    daemon.fill("jobs.dead", ["mine"]);
    let whole = fs::read(FIXTURE).unwrap();
    daemon.pipe(&whole, "restore -").exits(2, &["\"jobs.dead\" exists", "--replace"]);
    let client = daemon.client();
    wait_until("the drafts are gone", || names(&client) == ["jobs.dead"]);
    daemon.pipe(&whole, "restore --replace -").ok();
    check(&client);
}

#[test]
fn a_restore_that_a_kill_cuts_short_leaves_nothing() {
    let (daemon, state) = fresh("64MiB");
    let draft = daemon.client().draft(&Settings::new().durable(true)).unwrap();
    draft.put(pattern(5000)).unwrap();
    drop(daemon);
    assert_eq!(names(&start(&state, "64MiB").client()), [""; 0]);
}

fn item(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat(if number.is_multiple_of(500) {
        100_000
    } else {
        [4, 300][number as usize % 2]
    })
}

/// Items move from one queue to the other while the reader of the backup takes its time.
#[test]
fn a_backup_of_more_than_fits_in_memory_is_of_one_instant_and_holds_nobody_up() {
    const LEN: u32 = 12_000;
    for is_durable in [false, true] {
        let ((source, _state), (target, _other)) = (fresh("4MiB"), fresh("4MiB"));
        let open = |client: &Client, name| -> Queue {
            client.queue_with(name, &Settings::new().durable(is_durable)).unwrap()
        };
        let [from, to] = ["from", "to"].map(|name| open(&source.client(), name));
        from.put_many((0..LEN).map(item)).unwrap();
        let (mut reader, writer) = pipe().unwrap();
        let backup = Running::writing_to(&mut source.ctl("backup - to from"), writer);
        let mut file = vec![0; 1];
        reader.read_exact(&mut file).unwrap();
        (0..LEN / 3).for_each(|number| assert!(*from.get().unwrap() == item(number)));
        to.put_many((0..100).map(item)).unwrap();
        reader.read_to_end(&mut file).unwrap();
        backup.finish().ok();
        (LEN / 3..LEN).for_each(|number| assert!(*from.get().unwrap() == item(number)));

        target.pipe(file, "restore -").ok();
        let [from, to] = ["from", "to"].map(|name| open(&target.client(), name));
        assert_eq!([from.len().unwrap(), to.len().unwrap()], [LEN.into(), 0]);
        (0..LEN).for_each(|number| assert!(*from.get().unwrap() == item(number)));
    }
}

#[test]
fn what_cannot_be_saved_is_named_and_an_earlier_file_stays() {
    let daemon = Daemon::start();
    let (client, file) = (daemon.client(), daemon.file("earlier", "kept"));
    let run =
        |queue: &[&str]| Running::start(with_file(&daemon, "backup", &file).args(queue)).finish();
    run(&[]).exits(1, &["no queue is durable"]);
    run(&["missing"]).exits(1, &["\"missing\""]);
    let queue = client.queue("q").unwrap();
    queue.put(Envelope::new().containing(queue.handle()).wrap("")).unwrap();
    run(&["q"]).exits(2, &["\"q\" holds references"]);
    assert_eq!(fs::read(file).unwrap(), b"kept");
}

#[test]
fn a_follower_goes_on_with_the_queue_that_replaces_its_own() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a"]);
    let file = daemon.run("backup - q").bytes();
    let follower = Running::start(&mut daemon.ctl("get q --follow"));
    wait_until("it is taken", || daemon.info("q").totals.done == 1);
    daemon.pipe(file, "restore --replace -").ok();
    follower.await_stdout("aa");
}

#[test]
fn a_link_to_a_file_that_is_not_there_yet_is_followed() {
    let daemon = Daemon::start();
    daemon.fill("q", ["a"]);
    let link = daemon.directory().join("newest");
    std::os::unix::fs::symlink("monday", &link).unwrap();
    Running::start(with_file(&daemon, "backup", &link).arg("q")).finish().ok();
    assert!(link.is_symlink() && daemon.directory().join("monday").is_file());
}
