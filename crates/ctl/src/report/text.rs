//! Single values and lines: escaped text, JSON, counts and ages.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;

/// Control characters, and those that hide or reorder their neighbours.
fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_unprintable<S: Display>(text: &str, spell: impl Fn(char) -> S) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) { safe += &spell(c).to_string() } else { safe.push(c) }
    }
    safe
}

/// `text` on one line, with everything unprintable spelled out.
pub fn escape(text: &str) -> String {
    replace_unprintable(text, char::escape_default)
}

pub fn json(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("reports have only strings as keys");
    replace_unprintable(&json, |c| format!("\\u{:04x}", u32::from(c)))
}

pub fn json_line(value: &impl Serialize) -> String {
    json(value) + "\n"
}

pub fn to_stderr(line: &str) {
    // One write keeps the line whole beside other writers. A failure has nowhere to be told.
    let _ = io::stderr().write_all((escape(line) + "\n").as_bytes());
}

/// Tells the user something that is not data.
pub fn note(message: impl Display) {
    to_stderr(&format!("brokerctl: {message}"));
}

/// "1 message", "2 messages".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// An age, as exactly as people care about.
pub fn age(micros: u64) -> String {
    match micros / 1_000_000 {
        0 => format!("{}ms", micros / 1000),
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m {}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h {}m", s / 3600, s / 60 % 60),
        s => format!("{}d {}h", s / 86_400, s / 3600 % 24),
    }
}

/// A duration that someone chose, in full.
pub fn duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
