use std::fs::File;
use std::io::{Read, Write};
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::support::{Daemon, Process, wait_until};
use crate::work::{AWAIT_GO, worker};

/// What a terminal of 24 by 80 shows, and the end that a program has.
fn open_terminal() -> (File, OwnedFd) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    rustix::io::ioctl_fionbio(&screen, true).unwrap();
    tcsetwinsize(&screen, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    (screen, terminal)
}

#[test]
fn the_bar_of_work_makes_way_for_output_and_leaves_nothing_behind() {
    for flags in ["--all -j 2", "--all --progress"] {
        let daemon = Daemon::start();
        daemon.fill("q", ["echo first", &format!("{AWAIT_GO}; echo second; printf third >&2")]);
        let (mut screen, terminal) = open_terminal();
        let mut command = worker(&daemon, flags, "{}");
        command.env("TERM", "xterm").stdout(terminal.try_clone().unwrap()).stderr(terminal);
        let mut work = Process::spawn(&mut command);

        let [rows, columns] = [24, 80].map(|size| NonZero::new(size).unwrap());
        let mut parser = vt100::Parser::new(rows, columns, 0);
        let mut shown = || {
            let mut bytes = Vec::new();
            let _ = screen.read_to_end(&mut bytes);
            parser.process(&bytes);
            parser.screen().contents()
        };
        wait_until("the bar shows", || shown().contains("1 done, 0 dead, 1 running, 0 queued"));
        daemon.file("go", "");
        assert!(work.wait().success());
        wait_until("the last output shows", || shown().contains("third"));
        assert_eq!(shown(), "first\nsecond\nthird");
    }
}

#[test]
fn a_long_transfer_shows_progress_on_a_terminal() {
    let daemon = Daemon::start();
    let (mut screen, terminal) = open_terminal();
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
