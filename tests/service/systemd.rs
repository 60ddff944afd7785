//! The units, and the daemon's side of activation, notification and the watchdog.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::kit::*;

const UNITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/systemd");

fn lacks_tool(tool: &str) -> bool {
    lacks(&format!("{tool}, from systemd"), clean(tool).arg("--version").output().is_ok())
}

/// The test's own stand-in for systemd's notify socket.
struct Notifications {
    socket: UnixDatagram,
    address: String,
}

impl Notifications {
    fn new(test: &str) -> Self {
        let name = format!("brokerd-test-{test}-{}", std::process::id());
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap());
        Self::on(socket.unwrap(), format!("@{name}"))
    }

    fn on(socket: UnixDatagram, address: String) -> Self {
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        Self { socket, address }
    }

    fn next(&self) -> String {
        let mut news = [0; 1024];
        let len = self.socket.recv(&mut news).unwrap();
        String::from_utf8(news[..len].into()).unwrap()
    }
}

#[test]
fn the_units_verify_without_a_complaint() {
    if lacks_tool("systemd-analyze") {
        return;
    }
    for (source, scope) in [("", "--system"), ("user", "--user")] {
        let directory = tempfile::tempdir().unwrap();
        let units = ["brokerd.service", "brokerd.socket"].map(|name| {
            let unit = fs::read_to_string(Path::new(UNITS).join(source).join(name)).unwrap();
            let copy = directory.path().join(name);
            fs::write(&copy, unit.replace("/usr/bin/brokerd", BROKERD)).unwrap();
            copy
        });
        let mut verify = clean("systemd-analyze");
        verify.env("XDG_RUNTIME_DIR", directory.path()).env("HOME", directory.path());
        let (status, text) = run(verify.args([scope, "verify", "--man=no"]).args(units));
        // systemd before version 254 says that it ignores this key.
        let is_new_key =
            |line: &str| line.contains("Unknown key") && line.contains("StorePreserve");
        let complains = text.lines().any(|line| line.contains("brokerd.") && !is_new_key(line));
        assert!(status == 0 && !complains, "{text}");
    }
}

#[test]
fn the_services_exposure_is_at_most_two() {
    if lacks_tool("systemd-analyze") {
        return;
    }
    let unit = Path::new(UNITS).join("brokerd.service");
    let (_, text) = run(clean("systemd-analyze").args(["security", "--offline=true"]).arg(unit));
    let level = text.split_once("level for brokerd.service: ").expect(&text).1;
    assert!(level.split(' ').next().unwrap().parse::<f64>().unwrap() <= 2.0, "{text}");
}

#[test]
fn sysusers_creates_the_services_user_and_group() {
    if lacks_root() || lacks_tool("systemd-sysusers") {
        return;
    }
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("etc")).unwrap();
    let file = Path::new(UNITS).join("brokerd.sysusers");
    let (status, text) = run(clean("systemd-sysusers").arg("--root").arg(root.path()).arg(file));
    assert_eq!(status, 0, "{text}");
    for list in ["etc/passwd", "etc/group"] {
        mentions(fs::read_to_string(root.path().join(list)).unwrap(), &["brokerd:x:"]);
    }
}

#[test]
fn the_first_client_activates_the_daemon_which_leaves_the_socket_in_place() {
    if lacks_tool("systemd-socket-activate") {
        return;
    }
    let mut daemon = Daemon::launch(|socket| {
        let mut command = clean("systemd-socket-activate");
        command.arg("--listen").arg(socket).arg(BROKERD);
        command.args(&arguments(socket, "socket = 'unused.sock'")[..2]);
        command
    });
    daemon.await_log("Listening on");
    assert!(!daemon.log().contains("budget"));
    let queue = daemon.client().queue("jobs").unwrap();
    queue.put([1; 8 * KIB]).unwrap();
    assert_eq!(*queue.get().unwrap(), [1; 8 * KIB]);
    assert_eq!(daemon.permissions().1, 0o600);
    assert!(!daemon.directory().join("unused.sock").exists());

    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.wait().success());
    assert!(daemon.socket.exists());
}

#[test]
fn descriptors_that_were_meant_for_another_process_are_left_alone() {
    let passed = [("LISTEN_PID", "1"), ("LISTEN_FDS", "1")];
    Daemon::with_config_and("", |command| _ = command.envs(passed)).client().status().unwrap();
}

#[test]
fn the_manager_hears_of_readiness_reloads_and_the_end() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let news = Notifications::on(UnixDatagram::bind(&path).unwrap(), path.display().to_string());
    let daemon = Daemon::launch(|socket| {
        let mut command = clean(BROKERD);
        command.args(arguments(socket, "")).env("NOTIFY_SOCKET", &news.address);
        // This watchdog is another process's, so no word of it may come between the others.
        command.envs([("WATCHDOG_USEC", "1000"), ("WATCHDOG_PID", "1")]);
        command
    });
    mentions(news.next(), &["READY=1"]);
    Client::connect(&daemon.socket).unwrap();
    for (config, status) in [("", "STATUS=running"), ("nonsense", "old config")] {
        daemon.reload(config);
        mentions(news.next(), &["RELOADING=1", "MONOTONIC_USEC="]);
        mentions(news.next(), &["READY=1", status]);
    }
    daemon.process.signal(Signal::TERM);
    assert_eq!(news.next(), "STOPPING=1");
}

#[test]
fn an_idle_loop_feeds_the_watchdog_and_never_waits_for_the_manager() {
    let news = Notifications::new("watchdog");
    let daemon = Daemon::with_config_and("", |command| {
        command.env("NOTIFY_SOCKET", &news.address).env("WATCHDOG_USEC", "3000");
    });
    mentions(news.next(), &["READY=1"]);
    (0..20).for_each(|_| assert_eq!(news.next(), "WATCHDOG=1"));

    // Now nobody reads, and the manager's queue is filled to the brim.
    let filler = UnixDatagram::unbound().unwrap();
    filler.set_nonblocking(true).unwrap();
    while filler.send_to_addr(b"", &news.socket.local_addr().unwrap()).is_ok() {}
    let client = daemon.client();
    for _ in 0..500 {
        client.status().unwrap();
    }
}

#[test]
fn a_load_from_disk_asks_for_more_time() {
    let news = Notifications::new("load");
    let _daemon = Daemon::with_config_and("state_dir = 'state'", |command| {
        command.env("NOTIFY_SOCKET", &news.address);
    });
    mentions(news.next(), &["EXTEND_TIMEOUT_USEC=90000000"]);
    while !news.next().contains("READY=1") {}
}

#[test]
fn a_load_that_hangs_stops_asking() {
    let news = Notifications::new("hang");
    let daemon = Daemon::launch(|socket| {
        let log = socket.with_file_name("state").join("queues/default");
        fs::create_dir_all(&log).unwrap();
        mkfifoat(CWD, log.join("0000000000000001.log"), Mode::RWXU).unwrap();
        let mut command = clean(BROKERD);
        command.args(arguments(socket, "state_dir = 'state'")).env("NOTIFY_SOCKET", &news.address);
        command
    });
    mentions(news.next(), &["EXTEND_TIMEOUT_USEC="]);
    news.socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    wait_until("it is silent", || news.socket.recv(&mut [0; 64]).is_err());
    assert!(daemon.log().is_empty(), "it did not hang");
}

#[test]
fn a_users_unit_says_at_its_start_if_a_logout_would_end_it() {
    let news = Notifications::new("linger");
    let own_mounts = ["--mount", "sh", "-ec"];
    let can_mount = run(clean("unshare").args(own_mounts).arg("mount -t tmpfs none /var/lib")).0;
    if lacks("mount namespaces", can_mount == 0) {
        return;
    }
    let script = "mount -t tmpfs none /var/lib; mkdir -p /var/lib/systemd/linger; \
                  touch /var/lib/systemd/linger/stays; exec \"$@\"";
    for (user, manager, warns) in [("goes", "9", true), ("stays", "9", false), ("goes", "", false)]
    {
        let daemon = Daemon::launch(|socket| {
            let mut command = clean("unshare");
            command.args(own_mounts).args([script, "sh", BROKERD]).args(arguments(socket, ""));
            command.envs([
                ("USER", user),
                ("MANAGERPID", manager),
                ("NOTIFY_SOCKET", &news.address),
            ]);
            command
        });
        mentions(news.next(), &["READY=1"]);
        assert_eq!(daemon.log().contains("loginctl enable-linger"), warns, "{user} {manager}");
    }
}
