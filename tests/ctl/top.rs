//! `top` on a pseudo-terminal, whose output goes through a terminal emulator.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Instant;

use brokerd_client::Client;
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::harness::{Running, pattern};
use crate::support::{DEADLINE, Daemon, Process, mentions, wait_until};

struct Terminal {
    top: Process,
    device: File,
    emulator: vt100::Parser,
}

fn size(ws_col: u16, ws_row: u16) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Terminal {
    fn start(daemon: &Daemon, words: &str) -> Self {
        Self::run(daemon.ctl(&format!("top --interval 50ms {words}")))
    }

    fn run(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let device = File::from(openpt(flags).unwrap());
        unlockpt(&device).unwrap();
        rustix::io::ioctl_fionbio(&device, true).unwrap();
        tcsetwinsize(&device, size(80, 24)).unwrap();
        let peer = || ioctl_tiocgptpeer(&device, flags).unwrap();
        let top = Process::spawn(command.stdin(peer()).stdout(peer()));
        Self { top, device, emulator: vt100::Parser::default() }
    }

    fn screen(&mut self) -> &vt100::Screen {
        let mut output = Vec::new();
        let _ = self.device.read_to_end(&mut output);
        self.emulator.process(&output);
        self.emulator.screen()
    }

    #[track_caller]
    fn shows(&mut self, condition: impl Fn(&str) -> bool) {
        let started = Instant::now();
        wait_until("the screen is right", || {
            let text = self.screen().contents();
            assert!(started.elapsed() < DEADLINE / 2, "the screen stays at:\n{text}");
            condition(&text)
        });
    }

    #[track_caller]
    fn says(&mut self, parts: &[&str]) {
        self.shows(|text| parts.iter().all(|part| text.contains(part)));
    }

    fn press(&mut self, keys: &str) {
        self.device.write_all(keys.as_bytes()).unwrap();
    }

    fn resize(&mut self, columns: u16, rows: u16) {
        let roomy = |cells: u16| cells.max(2).try_into().unwrap();
        self.emulator.screen_mut().set_size(roomy(rows), roomy(columns));
        tcsetwinsize(&self.device, size(columns, rows)).unwrap();
        self.top.signal(Signal::WINCH);
    }

    fn is_restored(&mut self) -> bool {
        let modes = tcgetattr(&self.device).unwrap().local_modes;
        let screen = self.screen();
        modes.contains(LocalModes::ECHO | LocalModes::ICANON)
            && !screen.alternate_screen()
            && !screen.hide_cursor()
    }

    #[track_caller]
    fn quit(mut self) {
        self.press("q");
        wait_until("the terminal is restored", || self.is_restored());
        assert!(self.top.wait().success());
    }
}

/// The words of the line that starts with `name`.
fn row<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    text.lines().find(|line| line.starts_with(name)).unwrap_or("").split_whitespace().collect()
}

#[test]
fn it_shows_what_has_spilled_as_the_status_and_the_metrics_do() {
    let daemon = Daemon::with(&["--arena-size", "4MiB", "--spill-size", "1GiB"]);
    daemon.fill("jobs", vec![pattern(1 << 20); 20]);
    let (client, mut terminal) = (daemon.client(), Terminal::start(&daemon, ""));
    terminal.resize(120, 24);
    terminal.shows(|text| {
        let spilled = client.status().unwrap().arena.spilled_bytes;
        let size = format!("{:.1} MiB", spilled as f64 / f64::from(1 << 20));
        let is_gauge = |line: &str| {
            line.starts_with("brokerd_arena_spilled_bytes")
                && line.ends_with(&format!(" {spilled}"))
        };
        spilled >= 16 << 20
            && text.contains(&format!("spilled {size}"))
            && daemon.run("status").ok().contains(&format!("{size} of 1.0 GiB"))
            && daemon.run("metrics").ok().lines().any(is_gauge)
    });
    terminal.quit();
}

#[test]
fn it_follows_queues_clients_and_memory() {
    let daemon = Daemon::with_arena("64MiB");
    let mut terminal = Terminal::start(&daemon, "");
    terminal.says(&["of 64.0 MiB", "OLDEST", "brokerctl top"]);

    daemon.fill("jobs", ["a", "b", "c"]);
    terminal
        .shows(|text| matches!(row(text, "jobs")[..], [_, "3", bars, ..] if bars.ends_with('▇')));
    let client = Client::options().socket(&daemon.socket).name("a\x1b[2J\u{202e}z").connect();
    let _held = client.unwrap().put_object(pattern(3 << 20)).unwrap();
    terminal.shows(|text| row(text, r"a\u{1b}[2J\u{202e}z").contains(&"3.0"));
    terminal.quit();
}

#[test]
fn ten_thousand_queues_can_be_sorted_and_scrolled() {
    let daemon = Daemon::start();
    let client = daemon.client();
    (0..10_000).for_each(|number| drop(client.queue(&format!("q{number:04}")).unwrap()));
    daemon.fill("q7777", ["x"]);
    let first_is =
        |name| move |text: &str| text.lines().nth(4).is_some_and(|l| l.starts_with(name));

    let mut terminal = Terminal::start(&daemon, "--sort age");
    terminal.shows(first_is("q7777"));
    terminal.press("s");
    terminal.shows(first_is("q0000"));
    terminal.press("\x1b[B\x1b[Bj\x1b[A");
    terminal.shows(first_is("q0002"));
    terminal.press("G");
    terminal.says(&["q9999", "to 10000 of 10000", "Clients"]);
    terminal.quit();
}

#[test]
fn it_fits_any_size() {
    let daemon = Daemon::start();
    daemon.fill(&format!("{}-end", "名".repeat(60)), ["x"]);
    let mut terminal = Terminal::start(&daemon, "");
    terminal.says(&["…", "-end"]);
    for (columns, rows) in [(1, 1), (0, 0), (200, 3), (3, 50), (15, 5)] {
        terminal.resize(columns, rows);
        // A reading later, it has drawn at that size.
        daemon.run("top --interval 50ms").ok();
    }
    terminal.resize(30, 7);
    terminal
        .shows(|text| row(text, "NAME") == ["NAME", "READY", "DONE/S"] && text.contains("-end"));
    terminal.press("\t");
    terminal.says(&["Clients", "brokerctl top"]);
    terminal.quit();
}

#[test]
fn the_focus_shows_with_and_without_colour() {
    let daemon = Daemon::start();
    for no_color in ["", "1"] {
        let mut command = daemon.ctl("top");
        command.env("NO_COLOR", no_color);
        let mut terminal = Terminal::run(command);
        terminal.says(&["Queues", "quit"]);
        let title = terminal.screen().cell(2, 0).unwrap();
        assert!(title.contents() == "Q" && title.bold());
        assert_eq!(title.fgcolor() == vt100::Color::Default, no_color == "1");
        terminal.quit();
    }
}

#[test]
fn signals_restore_the_terminal() {
    let daemon = Daemon::start();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let mut terminal = Terminal::start(&daemon, "");
        terminal.says(&["Queues"]);
        assert!(!terminal.is_restored());
        terminal.top.signal(signal);
        assert_eq!(terminal.top.wait().signal(), Some(signal.as_raw()));
        assert!(terminal.is_restored());
    }

    let mut terminal = Terminal::start(&daemon, "");
    terminal.says(&["Queues"]);
    terminal.top.signal(Signal::TSTP);
    let stat = format!("/proc/{}/stat", terminal.top.0.id());
    wait_until("it stops", || fs::read_to_string(&stat).unwrap().contains(") T "));
    assert!(terminal.is_restored());
    terminal.top.signal(Signal::CONT);
    terminal.says(&["Queues"]);
    terminal.quit();
}

#[test]
fn it_outlasts_the_daemon_and_never_hangs_on_it() {
    let mut daemon = Daemon::start();
    let mut terminal = Terminal::start(&daemon, "");
    terminal.says(&["quit"]);
    daemon.process.kill();
    terminal.shows(|text| !text.contains("quit") && text.contains("daemon"));

    let next = Daemon::start();
    next.fill("afterwards", ["x"]);
    fs::rename(&next.socket, &daemon.socket).unwrap();
    terminal.says(&["afterwards", "quit"]);
    next.process.signal(Signal::STOP);
    terminal.says(&["has not answered"]);
    terminal.quit();
}

#[test]
fn without_a_terminal_it_reports_one_interval() {
    let daemon = Daemon::start();
    daemon.fill("jobs-idle", ["x"]);
    daemon.fill("other", ["x"]);
    let text = daemon.run("top jobs --interval 50ms").ok();
    assert_eq!(row(&text, "jobs-idle")[..4], ["jobs-idle", "1", "0", "0"]);
    assert!(!text.contains("other") && !text.contains('\x1b'), "{text}");

    let queue = daemon.client().queue("jobs-busy").unwrap();
    let mut report = serde_json::Value::Null;
    // This thread may be held up for a whole interval.
    wait_until("an interval has had three gets", || {
        let mut top = Running::start(&mut daemon.ctl("top jobs --json --interval 500ms"));
        wait_until("it has reported", || {
            queue.put_many(["x", "y"]).unwrap();
            queue.get().unwrap();
            top.process.0.try_wait().unwrap().is_some()
        });
        report = top.finish().json();
        report["queues"][0]["done_per_second"].as_f64() >= Some(6.0)
    });
    let [busy, idle] = &report["queues"].as_array().unwrap()[..] else { panic!("{report}") };
    let [put, done] = ["put_per_second", "done_per_second"].map(|key| busy[key].as_f64().unwrap());
    assert!(0.0 < done && done < put && put * 0.5 <= busy["totals"]["put"].as_f64().unwrap());
    assert!(idle["name"] == "jobs-idle" && idle["put_per_second"] == 0.0, "{idle}");
    mentions(daemon.run("top --interval 0").exits(2, &[]).stderr, &["50ms"]);
}

#[test]
fn calls_tasks_and_objects_show_in_top_and_in_metrics() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let service = client.service("echo");
    let _handler = service.handler().unwrap();
    let _calls = ["a", "b"].map(|request| service.stream(request).unwrap());
    let worker = client.worker(&["f"]).unwrap();
    let results = [(); 3].map(|()| client.function("f").submit("", &[]).unwrap());
    worker.next_task().unwrap().finish(pattern(2048)).unwrap();
    results[0].set_name("weights").unwrap();

    let mut terminal = Terminal::start(&daemon, "");
    terminal.says(&["Tasks: 0 waiting, 2 queued, 0 running, 1 finished"]);
    terminal.shows(|text| row(text, "echo").starts_with(&["echo", "1", "2", "0"]));
    terminal.shows(|text| row(text, "weights").starts_with(&["weights", "2.0", "KiB"]));
    terminal.quit();
    let samples = [
        "brokerd_service_waiting_calls{service=\"echo\"} 2\n",
        "brokerd_tasks_queued 2\n",
        "brokerd_tasks_finished_total 1\n",
        "brokerd_workers 1\n",
        "brokerd_named_objects_bytes 2048\n",
    ];
    mentions(daemon.run("metrics").ok(), &samples);
}
