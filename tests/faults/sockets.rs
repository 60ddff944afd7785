//! The socket's path, who may connect, and running out of descriptors.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Resource, Rlimit, geteuid, prlimit};

use crate::kit::*;

fn launch(socket: &Path, log: impl Into<Stdio>) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_brokerd"));
    command.args(["--no-supervise", "--socket"]).arg(socket);
    Process::spawn(command.stdin(Stdio::null()).stderr(log))
}

/// What a daemon says as it refuses to start.
fn refusal(socket: &Path) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let status = launch(socket, log.reopen().unwrap()).wait();
    assert!(status.code().is_some_and(|code| code != 0 && code != 101), "{status}");
    fs::read_to_string(log).unwrap()
}

fn pid_at(socket: &Path) -> u32 {
    Client::connect_timeout(socket, DEADLINE).unwrap().status().unwrap().pid
}

#[test]
fn exactly_one_of_several_daemons_replaces_a_stale_socket() {
    let mut dead = Daemon::start();
    dead.process.kill();
    for _ in 0..10 {
        assert!(dead.socket.exists());
        let mut rivals = Vec::from([(); 4].map(|()| launch(&dead.socket, Stdio::null())));
        wait_until("all but one have given up", || {
            rivals.retain_mut(|rival| rival.0.try_wait().unwrap().is_none());
            rivals.len() <= 1
        });
        assert_eq!(pid_at(&dead.socket), rivals[0].0.id());
    }
}

#[test]
fn a_live_daemon_keeps_its_socket() {
    let daemon = Daemon::start();
    mentions(refusal(&daemon.socket), &[daemon.socket.to_str().unwrap(), "--socket"]);
    assert_eq!(pid_at(&daemon.socket), daemon.process.0.id());

    daemon.process.pause();
    refusal(&daemon.socket);
    daemon.process.signal(Signal::CONT);
    assert_serves(&daemon);
}

#[test]
fn nothing_but_a_stale_socket_is_removed() {
    let directory = tempfile::tempdir().unwrap();
    let [live, file, link, folder] =
        ["live", "file", "link", "folder"].map(|it| directory.path().join(it));
    let _listener = UnixListener::bind(&live).unwrap();
    fs::write(&file, "precious").unwrap();
    symlink(&file, &link).unwrap();
    fs::create_dir(&folder).unwrap();
    for path in [&live, &file, &link, &folder] {
        mentions(refusal(path), &[path.to_str().unwrap()]);
    }
    UnixStream::connect(&live).unwrap();
    assert_eq!(fs::read_to_string(&link).unwrap(), "precious");
    assert!(folder.is_dir());
}

#[test]
fn a_path_that_is_too_long_is_explained() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("s".repeat(120));
    mentions(refusal(&path), &["107", "shorter"]);
    mentions(fails(Invalid, Client::connect_timeout(&path, DEADLINE)), &["107", "shorter"]);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn a_missing_daemon_is_explained() {
    let mut daemon = Daemon::start();
    let missing = daemon.directory().join("missing.sock");
    mentions(fails(Unreachable, Client::connect(&missing)), &["missing.sock", "start `brokerd`"]);
    daemon.process.kill();
    let started = Instant::now();
    let stale = Client::connect_timeout(&daemon.socket, BRIEF);
    mentions(fails(Unreachable, stale), &["nothing listens", "start `brokerd`"]);
    assert!(started.elapsed() >= BRIEF);
}

#[test]
fn a_client_can_start_before_the_daemon() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("run/brokerd.sock");
    thread::scope(|scope| {
        let early = scope.spawn(|| pid_at(&socket));
        let daemon = launch(&socket, File::create(directory.path().join("log")).unwrap());
        assert_eq!(early.join().unwrap(), daemon.0.id());
    });
}

const NOBODY: u32 = 65_534;

#[test]
#[ignore = "a role for child processes"]
fn stranger() {
    play(|client, mut line| {
        // SAFETY: `setuid` takes a number and touches no memory.
        #[allow(unsafe_code)]
        let changed = unsafe { libc::setuid(NOBODY) };
        assert_eq!(changed, 0);
        line.say(fails(Denied, Client::connect(client.socket())));
    });
}

#[test]
fn a_refused_user_is_told_why() {
    let daemon = Daemon::start();
    let chmod =
        |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    if !geteuid().is_root() {
        // Only root can become another user, but the socket's mode can refuse its owner.
        chmod(&daemon.socket, 0);
        return mentions(fails(Denied, Client::connect(&daemon.socket)), &["user", "--socket"]);
    }
    chmod(daemon.directory(), 0o755);
    // The kernel refuses the first attempt, and the daemon the second.
    for mode in [0o600, 0o666] {
        chmod(&daemon.socket, mode);
        mentions(daemon.cast(stranger).line.hear(), &[&NOBODY.to_string(), "user"]);
    }
}

#[test]
fn at_the_descriptor_limit_the_daemon_serves_and_does_not_spin() {
    let daemon = Daemon::start();
    let queue = daemon.client().queue("q").unwrap();
    // Each of these limits runs out at a different step of admitting a client.
    for limit in [44, 43, 42, 41] {
        let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
        prlimit(Some(Pid::from_child(&daemon.process.0)), Resource::Nofile, limit).unwrap();
        let mut admitted = Vec::new();
        let refusal = loop {
            match Client::connect(&daemon.socket) {
                Ok(client) => admitted.push(client),
                Err(error) => break error,
            }
        };
        assert_eq!(refusal.kind(), Limit, "{refusal}");
        let crowd = [(); 20].map(|()| UnixStream::connect(&daemon.socket).unwrap());

        let before = daemon.process.ticks();
        fails(Empty, queue.get_timeout(Duration::from_millis(300)));
        assert!(daemon.process.ticks() - before < 5, "the daemon spins");
        admitted[0].queue("q").unwrap().put(item(6)).unwrap();
        assert_eq!(number(&queue.get().unwrap()), 6);

        drop((admitted, crowd));
        wait_until("clients are admitted again", || Client::connect(&daemon.socket).is_ok());
    }
}
