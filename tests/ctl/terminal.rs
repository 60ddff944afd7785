use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::support::{Daemon, Process, wait_until};

#[test]
fn a_long_transfer_shows_progress_on_a_terminal() {
    let daemon = Daemon::start();
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    rustix::io::ioctl_fionbio(&screen, true).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    let mut command = daemon.ctl("put q --lines");
    let mut put =
        Process::spawn(command.env("TERM", "xterm").stdin(Stdio::piped()).stderr(terminal));

    let (mut stdin, mut shown) = (put.0.stdin.take().unwrap(), Vec::new());
    wait_until("progress shows", || {
        stdin.write_all(b"line\n").unwrap();
        let _ = screen.read_to_end(&mut shown);
        String::from_utf8_lossy(&shown).contains(" messages, ")
    });
    drop(stdin);
    assert!(put.wait().success());
}
