//! Prometheus's text format, version 0.0.4.
//!
//! A subject's labels are escaped once and copied into each of its samples. With thousands of
//! queues, that keeps a scrape cheap.

use std::fmt::{Display, Write};

use crate::report;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// What stands between a sample's braces.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Labels(String);

impl Labels {
    pub fn of(name: &str, value: impl Display) -> Self {
        Self::default().and(name, value)
    }

    /// The format lets control characters pass, but people read this in terminals too.
    pub fn and(mut self, name: &str, value: impl Display) -> Self {
        self.0.extend([if self.0.is_empty() { "" } else { "," }, name, "=\""]);
        for c in report::escape(&value.to_string()).chars() {
            if matches!(c, '\\' | '"') {
                self.0.push('\\');
            }
            self.0.push(c);
        }
        self.0.push('"');
        self
    }
}

/// A metric's name without its prefix, its help, and its value for a subject that has one.
///
/// The name says the rest: `_total` is a counter, and `_seconds` is given in microseconds.
pub type Family<T> = (&'static str, &'static str, fn(&T) -> Option<u64>);

#[derive(Default)]
pub struct Exposition(String);

impl Exposition {
    pub fn add<T>(&mut self, families: &[Family<T>], subjects: &[(Labels, &T)]) {
        let text = &mut self.0;
        for (name, help, value_of) in families {
            let name = format!("brokerd_{name}");
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let is_time = name.ends_with("_seconds");
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for (Labels(labels), subject) in subjects {
                let Some(value) = value_of(subject) else { continue };
                text.push_str(&name);
                if !labels.is_empty() {
                    text.push('{');
                    text.push_str(labels);
                    text.push('}');
                }
                text.push(' ');
                if is_time {
                    let _ = write!(text, "{}.{:06}", value / 1_000_000, value % 1_000_000);
                } else {
                    text.push_str(itoa::Buffer::new().format(value));
                }
                text.push('\n');
            }
        }
    }

    pub fn into_text(self) -> String {
        self.0
    }
}
