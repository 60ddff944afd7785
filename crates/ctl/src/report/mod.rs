//! Text for people and JSON for programs. Neither lets a user's text steer the terminal.

mod message;
mod queue;
mod table;
mod text;

pub use self::message::{MessageReport, timestamp};
pub use self::queue::{queue_label, queue_state};
pub use self::table::{Table, align, fields};
pub use self::text::{age, count, duration, escape, json, json_line, note, or_dash, to_stderr};
