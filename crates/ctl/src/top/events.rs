//! What `top` waits for. Each source has a thread, so keys work while the daemon does not answer.

use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use brokerd_client::Client;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::failure::Result;
use crate::global::Global;
use crate::reading::Reading;

pub enum Event {
    Reading(Result<Box<Reading>>),
    Key(Key),
    Signal(i32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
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
        for key in keys_in(&typed[..len]) {
            let _ = to.send(Event::Key(key));
        }
    }
    // The terminal has gone.
    let _ = to.send(Event::Key(Key::Quit));
}

/// An unknown escape sequence is passed over whole, since it may end with a letter that is a key.
fn keys_in(mut typed: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    while !typed.is_empty() {
        let len = match typed {
            [0x1b, b'[' | b'O', rest @ ..] => {
                let last = rest.iter().position(|byte| (b'@'..=b'~').contains(byte));
                last.map_or(typed.len(), |last| 3 + last)
            }
            _ => 1,
        };
        let stroke;
        (stroke, typed) = typed.split_at(len);
        let is_typed = |spelling: &&str| spelling.as_bytes() == stroke;
        let known = KEYS.iter().find(|(spellings, _)| spellings.iter().any(is_typed));
        keys.extend(known.map(|&(_, key)| key));
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::{Key, keys_in};

    #[test]
    fn an_unknown_key_is_not_read_as_its_letters() {
        let (f2, shift_f2) = ("\x1bOQ", "\x1b[1;2Q");
        let keys = keys_in(format!("{f2}j{shift_f2}\x1b[5~\x1bq\x1b[").as_bytes());
        assert_eq!(keys, [Key::Lines(1), Key::Pages(-1), Key::Quit]);
    }
}
