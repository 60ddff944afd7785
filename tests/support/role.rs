//! Real child processes: the test binary runs itself again, in a role.
//!
//! A role is an ignored test whose body is [`play`]. It trades lines with the test that cast it.

use std::any::type_name_of_val;
use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use brokerd_client::Client;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::{DEADLINE, Daemon, Process};

const SOCKET_ONLY: &str = "BROKERD_TEST_SOCKET_ONLY";

/// One end of the conversation between a test and its child.
pub struct Line(BufReader<UnixStream>);

impl Line {
    fn new(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        Self(BufReader::new(socket))
    }

    pub fn say(&mut self, text: impl ToString) {
        self.0.get_mut().write_all((text.to_string() + "\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        let mut text = String::new();
        self.0.read_line(&mut text).unwrap();
        assert_eq!(text.pop(), Some('\n'), "the other process has gone");
        text
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        assert_eq!(self.hear(), text);
    }
}

pub struct Child {
    pub process: Process,
    pub line: Line,
}

impl Child {
    /// Waits until the role has ended, and checks that its own assertions held.
    #[track_caller]
    pub fn finish(mut self) {
        assert!(self.process.wait().success());
    }
}

impl Daemon {
    /// Starts a process that plays `role` against this daemon, in its scratch directory.
    pub fn cast(&self, role: impl Fn()) -> Child {
        self.cast_through(&[], role)
    }

    /// The same, through a program that runs its arguments, such as `unshare`.
    pub fn cast_through(&self, launcher: &[&str], role: impl Fn()) -> Child {
        let (_crate, test) = type_name_of_val(&role).split_once("::").unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new("env");
        command.args(launcher).arg(env::current_exe().unwrap());
        command.args([test, "--exact", "--ignored", "--nocapture"]).current_dir(self.directory());
        command.env("BROKERD_SOCKET", &self.socket).env_remove("BROKERD_NAMESPACE");
        command.env(SOCKET_ONLY, self.socket_only.to_string());
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        Child { process: Process::spawn(&mut command), line: Line::new(ours) }
    }
}

/// Plays a role, if a test has cast this process.
pub fn play(role: impl FnOnce(Client, Line)) {
    let Ok(socket_only) = env::var(SOCKET_ONLY) else { return };
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let client = Client::options().socket_only(socket_only == "true").connect().unwrap();
    role(client, Line::new(io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
}
