//! Daemons with a config, and clients that the kernel sees as other users.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::{env, panic, thread};

pub use std::fs::{self, Permissions};
pub use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
pub use std::path::{Path, PathBuf};
pub use std::process::Command;

pub use brokerd_client::ErrorKind::*;
pub use brokerd_client::{Client, Error, Settings};
use brokerd_protocol::shared::RING_VERSION;
use brokerd_protocol::{Hello, Request, VERSION};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
pub use rustix::process::Signal;

pub use crate::support::*;

pub const BROKERD: &str = env!("CARGO_BIN_EXE_brokerd");
pub const ALICE: u32 = 61_001;
pub const BOB: u32 = 61_002;
pub const CAROL: u32 = 61_003;
pub const TEAM: u32 = 62_001;
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Says that a test cannot run here, unless `is_there`. Where skips are forbidden, that fails it.
pub fn lacks(what: &str, is_there: bool) -> bool {
    if !is_there {
        assert!(env::var_os("BROKERD_TEST_FORBID_SKIPS").is_none(), "this test needs {what}");
        let test = thread::current();
        // Not `eprintln!`, which the harness hides for a test that does not fail.
        let _ = writeln!(io::stderr(), "SKIPPED {}: it needs {what}", test.name().unwrap());
    }
    !is_there
}

pub fn lacks_root() -> bool {
    lacks("root, to act as other users", rustix::process::geteuid().is_root())
}

/// Runs `action` on a thread that has become `uid`, with a group of that number and `groups`.
pub fn as_user<T: Send>(uid: u32, groups: &[u32], action: impl FnOnce() -> T + Send) -> T {
    let act = || {
        // SAFETY: the pointer is to `groups`, with its length. Unlike libc's wrappers, the bare
        // calls change only this thread.
        let results = unsafe {
            [
                libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()),
                libc::syscall(libc::SYS_setresgid, uid, uid, uid),
                libc::syscall(libc::SYS_setresuid, uid, uid, uid),
            ]
        };
        assert_eq!(results, [0; 3]);
        action()
    };
    thread::scope(|scope| scope.spawn(act).join()).unwrap_or_else(|it| panic::resume_unwind(it))
}

pub fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// A command that the environment of whoever runs the tests cannot sway.
pub fn clean(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().env("PATH", env::var_os("PATH").unwrap());
    command
}

/// A copy of a program in `directory`, where other users can reach it.
pub fn copy_program(program: impl AsRef<Path>, directory: &Path) -> PathBuf {
    let copy = directory.join(program.as_ref().file_name().unwrap()).with_extension("copy");
    // If we wrote it ourselves, another test's fork could keep it open, and so busy.
    assert!(Command::new("cp").arg(program.as_ref()).arg(&copy).status().unwrap().success());
    chmod(&copy, 0o755);
    copy
}

/// The exit status of a command, and all that it printed.
pub fn run(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

/// Writes `config` beside `socket`, and returns the arguments for a daemon that uses both.
pub fn arguments(socket: &Path, config: &str) -> [PathBuf; 4] {
    let file = socket.with_file_name("brokerd.toml");
    fs::write(&file, config).unwrap();
    chmod(&file, 0o644);
    chmod(socket.parent().unwrap(), 0o755);
    ["--config".into(), file, "--socket".into(), socket.into()]
}

impl Daemon {
    pub fn with_config(config: &str) -> Self {
        Self::with_config_and(config, |_| {})
    }

    pub fn with_config_and(config: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let daemon = Self::launch(|socket| {
            let mut command = clean(BROKERD);
            adjust(command.args(arguments(socket, config)));
            command
        });
        daemon.await_log("listening");
        daemon
    }

    pub fn run_by(uid: u32, config: &str) -> Self {
        let daemon = Self::launch(|socket| {
            let directory = socket.parent().unwrap();
            chown(directory, Some(uid), Some(uid)).unwrap();
            let mut command = clean(copy_program(BROKERD, directory));
            command.args(arguments(socket, config)).uid(uid).gid(uid);
            command
        });
        daemon.await_log("listening");
        daemon
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        wait_until(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    /// Reloads with `config`, and returns what was logged about that.
    pub fn reload(&self, config: &str) -> String {
        let before = self.log().len();
        arguments(&self.socket, config);
        self.process.signal(Signal::HUP);
        let outcomes = ["reloaded the config", "keeping the old config"];
        wait_until("the reload has ended", || {
            outcomes.iter().any(|outcome| self.log()[before..].contains(outcome))
        });
        self.log().split_off(before)
    }

    pub fn join(&self, namespace: &str) -> Result<Client, Error> {
        Client::options().socket(&self.socket).namespace(namespace).connect()
    }

    pub fn join_as(&self, uid: u32, groups: &[u32], namespace: &str) -> Result<Client, Error> {
        as_user(uid, groups, || self.join(namespace))
    }

    /// The socket's group and mode.
    pub fn permissions(&self) -> (u32, u32) {
        let metadata = fs::metadata(&self.socket).unwrap();
        (metadata.gid(), metadata.mode() & 0o777)
    }

    /// Says hello without the client library, and returns the answer and its descriptors.
    pub fn greet(&self, namespace: &str) -> (String, Vec<OwnedFd>) {
        let mut socket = UnixStream::connect(&self.socket).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let (namespace, ring_version, mut frame) = (Some(namespace), RING_VERSION, Vec::new());
        let hello = Hello { version: VERSION, namespace, name: "raw", map: true, ring_version };
        Request::Hello(hello).encode(1, &mut frame);
        // A stranger may have been refused already.
        let _ = socket.write_all(&frame);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
        let (mut control, mut answer) = (RecvAncillaryBuffer::new(&mut space), [0; 4096]);
        let buffers = &mut [IoSliceMut::new(&mut answer)];
        let len = recvmsg(&socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes;
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        (String::from_utf8_lossy(&answer[..len]).into(), files.collect())
    }
}
