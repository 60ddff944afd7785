//! What `top` waits for. Each source has a thread, so keys work while the daemon does not answer.

use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use brokerd_client::Client;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::ctl::failure::Result;
use crate::ctl::global::Global;
use crate::ctl::reading::Reading;

pub enum Event {
    Reading(Result<Box<Reading>>),
    Key(Key),
    Signal(i32),
}

#[derive(Clone, Copy)]
pub enum Key {
    Quit,
    NextPane,
    NextSort,
    Lines(isize),
    Pages(isize),
}

/// Terminals differ in what they send for one key.
const KEYS: &[(&[&str], Key)] = &[
    (&["q", "Q"], Key::Quit),
    (&["\t"], Key::NextPane),
    (&["s"], Key::NextSort),
    (&["k", "\x1b[A", "\x1bOA"], Key::Lines(-1)),
    (&["j", "\x1b[B", "\x1bOB"], Key::Lines(1)),
    (&["g", "\x1b[H", "\x1bOH", "\x1b[1~"], Key::Lines(isize::MIN)),
    (&["G", "\x1b[F", "\x1bOF", "\x1b[4~"], Key::Lines(isize::MAX)),
    (&["\x1b[5~"], Key::Pages(-1)),
    (&[" ", "\x1b[6~"], Key::Pages(1)),
];

pub fn start(client: Client, interval: Duration, global: Global) -> io::Result<Receiver<Event>> {
    // With no room in the channel, readings cannot pile up behind a terminal that is paused.
    let (sender, events) = mpsc::sync_channel(0);
    let (for_keys, for_signals) = (sender.clone(), sender.clone());
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH])?;
    thread::spawn(move || signals.forever().try_for_each(|n| for_signals.send(Event::Signal(n))));
    thread::spawn(move || send_readings(client, interval, &global, &sender));
    if io::stdin().is_terminal() {
        thread::spawn(move || send_keys(&for_keys));
    }
    Ok(events)
}

fn send_readings(mut client: Client, interval: Duration, global: &Global, to: &SyncSender<Event>) {
    let mut read = || {
        thread::sleep(interval);
        if !client.is_connected() {
            client = global.connect("top")?;
        }
        Reading::take(&client).map(Box::new)
    };
    while to.send(Event::Reading(read())).is_ok() {}
}

fn send_keys(to: &SyncSender<Event>) {
    let mut typed = [0; 256];
    while let Ok(len @ 1..) = io::stdin().read(&mut typed) {
        for at in 0..len {
            let is_next = |spelling: &&str| typed[at..len].starts_with(spelling.as_bytes());
            if let Some((_, key)) = KEYS.iter().find(|(spellings, _)| spellings.iter().any(is_next))
            {
                let _ = to.send(Event::Key(*key));
            }
        }
    }
    // The terminal has gone.
    let _ = to.send(Event::Key(Key::Quit));
}
