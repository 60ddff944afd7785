//! `backup` and `restore`: queues in a file.

mod format;
mod restore;
mod save;

use std::time::SystemTime;

use brokerd_protocol::wire::micros;
use brokerd_units::format_size;
use serde::Serialize;

pub use self::restore::Restore;
pub use self::save::Backup;
use crate::report::count;

/// What a backup has in it.
#[derive(Default, Serialize)]
struct Summary {
    queues: u64,
    messages: u64,
    bytes: u64,
}

impl Summary {
    fn text(&self) -> String {
        let [messages, queues] = [count(self.messages, "message"), count(self.queues, "queue")];
        format!("{messages} ({}) of {queues}", format_size(self.bytes))
    }
}

fn micros_since_1970(time: SystemTime) -> u64 {
    micros(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}
