//! The descriptor store's protocol, against a stand-in for systemd.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::{Arc, Mutex, mpsc};

use brokerd_protocol::shared::RING_VERSION;
use rustix::fs::{FileType, fstat};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::crashes::hold_everything;
use crate::kit::*;

type Store = Vec<(String, OwnedFd)>;

/// As many as one message can carry.
const MAX_FILES: usize = 253;

const CONFIG: &str = "arena_size = '64MiB'";

/// What only the test says on the notify socket, to learn that all before it has been heard.
const BARRIER: &str = "BARRIER=1";

struct Systemd {
    store: Arc<Mutex<Store>>,
    store_size: usize,
    address: PathBuf,
    barriers: mpsc::Receiver<()>,
    /// The socket unit's.
    listener: Option<OwnedFd>,
    main: Option<Process>,
}

impl Systemd {
    /// The `Daemon` has the socket, the log and the program, and no process that matters.
    fn start(store_size: usize, has_socket_unit: bool) -> (Self, Daemon) {
        let daemon = Daemon::launch(|_| {
            let mut nothing = env();
            nothing.arg("true");
            nothing
        });
        let address = daemon.directory().join("notify");
        let notify = UnixDatagram::bind(&address).unwrap();
        let (store, (barrier, barriers)) = (Arc::<Mutex<Store>>::default(), mpsc::channel());
        let kept = Arc::downgrade(&store);
        thread::spawn(move || {
            while let ((news, files), Some(store)) = (receive(&notify), kept.upgrade()) {
                obey(&mut store.lock().unwrap(), store_size, &news, files);
                if news == BARRIER {
                    let _ = barrier.send(());
                }
            }
        });
        let listener = has_socket_unit.then(|| UnixListener::bind(&daemon.socket).unwrap().into());
        let mut this = Self { store, store_size, address, barriers, listener, main: None };
        this.spawn(&daemon);
        (this, daemon)
    }

    fn store(&self) -> std::sync::MutexGuard<'_, Store> {
        UnixDatagram::unbound().unwrap().send_to(BARRIER.as_bytes(), &self.address).unwrap();
        self.barriers.recv_timeout(DEADLINE).unwrap();
        self.store.lock().unwrap()
    }

    /// Passes the newest descriptor first, since systemd promises no order.
    fn spawn(&mut self, daemon: &Daemon) {
        let store = self.store();
        let kept = store.iter().rev().map(|(name, file)| (name.as_str(), file));
        let (names, files): (Vec<_>, Vec<_>) =
            self.listener.iter().map(|file| ("brokerd.socket", file)).chain(kept).unzip();
        // A fork of this process would wait for the daemon, so another lays the descriptors out.
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        let files: Vec<_> = files.into_iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        let words = command(&[], &daemon.socket, CONFIG);
        let words: Vec<_> = words.get_args().map(|word| word.to_str().unwrap()).collect();
        let words = words.join("\0");
        sendmsg(ours, &[IoSlice::new(words.as_bytes())], &mut control, SendFlags::empty()).unwrap();

        let log = fs::File::options().append(true).open(daemon.directory().join("log")).unwrap();
        let mut command = clean(std::env::current_exe().unwrap());
        command.args(["systemd::executor", "--exact", "--ignored"]);
        command.env("NOTIFY_SOCKET", &self.address).env("FDSTORE", self.store_size.to_string());
        command.env("LISTEN_FDS", names.len().to_string()).env("LISTEN_FDNAMES", names.join(":"));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(log);
        drop(store);
        self.main = Some(Process::spawn(&mut command));
    }

    /// Returns the daemon's exit status.
    fn end(&mut self, signal: Option<Signal>) -> Option<i32> {
        let mut main = self.main.take().unwrap();
        signal.into_iter().for_each(|signal| main.signal(signal));
        main.wait().code()
    }

    fn restart(&mut self, daemon: &Daemon, signal: Signal) {
        assert_eq!(self.end(Some(signal)), (signal == Signal::TERM).then_some(0));
        self.spawn(daemon);
    }
}

#[test]
#[ignore = "a role for child processes"]
fn executor() {
    if std::env::var_os("LISTEN_FDNAMES").is_none() {
        return;
    }
    let (words, files) = receive(io::stdin());
    let above = |file| rustix::io::fcntl_dupfd_cloexec(file, 3 + MAX_FILES as i32).unwrap();
    let files: Vec<_> = files.into_iter().map(above).collect();
    for (file, number) in files.iter().zip(3..) {
        // SAFETY: it touches no memory, and nothing in this process owns those numbers.
        assert_eq!(unsafe { libc::dup2(file.as_raw_fd(), number) }, number);
    }
    let pid = std::process::id().to_string();
    panic!("{}", Command::new("env").env("LISTEN_PID", pid).args(words.split('\0')).exec());
}

fn receive(socket: impl AsFd) -> (String, Vec<OwnedFd>) {
    let (mut text, mut space) =
        ([0; 4096], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut text)];
    let len = recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes;
    let files = control.drain().flat_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => files.collect(),
        _ => Vec::new(),
    });
    (String::from_utf8_lossy(&text[..len]).into(), files.collect())
}

/// Like systemd, it drops without a word what it has no room for.
fn obey(store: &mut Store, size: usize, news: &str, files: Vec<OwnedFd>) {
    let says = |line| news.lines().any(|other| other == line);
    let name = news.lines().find_map(|line| line.strip_prefix("FDNAME=")).unwrap_or("stored");
    assert!(name.len() < 256 && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':'));
    if says("FDSTOREREMOVE=1") {
        store.retain(|(other, _)| other != name);
    } else if says("FDSTORE=1") {
        store.extend(files.into_iter().map(|file| (name.to_owned(), file)));
        store.truncate(size);
    }
}

#[test]
fn the_state_survives_a_crash_and_systemctl_restart() {
    for has_socket_unit in [true, false] {
        let (mut systemd, daemon) = Systemd::start(MAX_FILES, has_socket_unit);
        hold_everything(&daemon, |client| {
            for signal in [Signal::KILL, Signal::TERM, Signal::KILL] {
                systemd.restart(&daemon, signal);
                client.status().unwrap();
            }
        });
    }
}

#[test]
fn systemctl_restart_upgrades_under_load_and_systemctl_stop_disconnects() {
    let (mut systemd, daemon) = Systemd::start(MAX_FILES, true);
    let (client, build) = (daemon.client(), daemon.install_build());
    under_load(&client, &daemon.plain_client(), 2, || systemd.restart(&daemon, Signal::TERM));
    assert_eq!(running_build(&client), build);
    assert_eq!(systemd.end(Some(Signal::TERM)), Some(0));
    systemd.store().clear();
    fails(Disconnected, client.status());
    systemd.spawn(&daemon);
    assert!(daemon.client().queues().unwrap().is_empty());
}

#[test]
fn a_crash_after_an_install_runs_the_old_program_until_brokerctl_restart() {
    let (mut systemd, daemon) = Systemd::start(MAX_FILES, true);
    let client = daemon.client();
    under_load(&client, &daemon.client(), 1, || {
        let upgrade = daemon.install_build();
        systemd.restart(&daemon, Signal::KILL);
        assert_eq!(running_build(&client), original_build());
        thread::scope(|scope| {
            scope.spawn(|| client.restart().unwrap());
            assert_eq!(systemd.end(None), Some(75));
            systemd.spawn(&daemon);
        });
        assert_eq!(running_build(&client), upgrade);
    });
}

#[test]
fn systemctl_restart_leaves_another_ring_version_to_brokerctl_restart() {
    let (mut systemd, daemon) = Systemd::start(MAX_FILES, true);
    let client = daemon.client();
    under_load(&client, &daemon.client(), 1, || {
        let upgrade = daemon.install_ring_version(RING_VERSION + 1);
        systemd.restart(&daemon, Signal::TERM);
        assert_eq!(running_build(&client), original_build());
        mentions(daemon.log(), &["rings have version", "run `brokerctl restart`"]);
        thread::scope(|scope| {
            scope.spawn(|| client.restart().unwrap());
            assert_eq!(systemd.end(None), Some(75));
            systemd.spawn(&daemon);
        });
        assert_eq!(running_build(&client), upgrade);
    });
}

#[test]
fn a_client_whose_socket_was_dropped_is_drained_and_then_forgotten() {
    let (mut systemd, daemon) = Systemd::start(MAX_FILES, true);
    let client = daemon.client();
    let (queue, before) = (client.queue("jobs").unwrap(), systemd.store().len());
    let leaver = daemon.client().queue("jobs").unwrap();
    // After enough puts it has room in hand, and a put is done when it is in the ring.
    (0..100).for_each(|it| leaver.put(item(2 * it)).unwrap());
    leaver.len().unwrap();
    systemd.end(Some(Signal::KILL));
    leaver.put(item(200)).unwrap();

    let is_socket = |file| FileType::from_raw_mode(fstat(file).unwrap().st_mode).is_socket();
    let mut store = systemd.store();
    let last_socket = store.iter().rposition(|(_, file)| is_socket(file)).unwrap();
    store.remove(last_socket);
    drop(store);
    systemd.spawn(&daemon);
    (0..=100).for_each(|it| assert_eq!(next(&queue), 2 * it));
    fails(Disconnected, leaver.len());
    wait_until("its rings have left the store", || systemd.store().len() == before);
    assert_eq!(client.status().unwrap().clients, 1);
}

#[test]
fn a_small_store_caps_the_clients_and_all_of_them_come_through() {
    let (mut systemd, daemon) = Systemd::start(40, false);
    let mut clients = vec![daemon.client()];
    clients.extend(std::iter::from_fn(|| Client::connect(&daemon.socket).ok()).take(40));
    mentions(fails(Limit, Client::connect(&daemon.socket)), &["10 clients"]);
    daemon.install_build();
    for signal in [Signal::TERM, Signal::KILL] {
        systemd.restart(&daemon, signal);
        clients.iter().for_each(|client| assert_eq!(client.status().unwrap().clients, 10));
    }
    clients.pop();
    wait_until("there is room again", || Client::connect(&daemon.socket).is_ok());
}

#[test]
fn the_units_signal_for_a_stop_empties_a_store_that_systemd_would_keep() {
    for unit in [
        include_str!("../../systemd/brokerd.service"),
        include_str!("../../systemd/user/brokerd.service"),
    ] {
        let keys = [
            "\nFileDescriptorStorePreserve=yes",
            "\nKillSignal=SIGINT",
            "\nRestartKillSignal=SIGTERM",
        ];
        mentions(unit, &keys);
    }
    for has_socket_unit in [true, false] {
        let (mut systemd, daemon) = Systemd::start(MAX_FILES, has_socket_unit);
        let inherited = daemon.client();
        inherited.queue("jobs").unwrap().put(item(1)).unwrap();
        systemd.restart(&daemon, Signal::KILL);
        let new = daemon.client();
        assert_eq!(systemd.end(Some(Signal::INT)), Some(0));
        for client in [inherited, new] {
            fails(Disconnected, client.status());
        }
        assert!(systemd.store().is_empty());
        assert_eq!(daemon.socket.exists(), has_socket_unit);
    }
}

#[test]
fn starts_that_fail_leave_the_store_as_it_is() {
    let (mut systemd, daemon) = Systemd::start(MAX_FILES, false);
    let queue = daemon.client().queue("jobs").unwrap();
    queue.put(item(1)).unwrap();
    systemd.end(Some(Signal::TERM));
    daemon.install_script(&format!("exec prlimit --nofile=20 '{BROKERD}' \"$@\""));
    systemd.spawn(&daemon);
    assert_ne!(systemd.end(None), Some(0));
    daemon.install_build();
    systemd.spawn(&daemon);
    assert_eq!(next(&queue), 1);
}
