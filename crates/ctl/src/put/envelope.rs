//! What goes around each payload: the flags, over whatever the input itself says.

use std::time::Duration;

use brokerd_client::Envelope;
use clap::Args;

use super::json::Record;
use crate::input::{Source, parse_header};
use brokerd_units::parse_duration;

/// The header with the path of the file that a message came from.
pub const FILENAME_HEADER: &str = "filename";

#[derive(Args)]
pub struct EnvelopeFlags {
    /// Add a header to each message; may be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
    /// The place in a priority queue, smallest first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i64>,
    /// Hide each message from consumers for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// Drop each message that has not been taken this long after its delay
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
}

impl EnvelopeFlags {
    pub fn has_priority(&self) -> bool {
        self.priority.is_some_and(|priority| priority != 0)
    }

    /// Whether the record's own priority counts.
    pub fn keeps_priority_of(&self, record: &Record) -> bool {
        self.priority.is_none() && record.priority != 0
    }

    pub fn plain(&self) -> Envelope {
        self.over(Envelope::new())
    }

    pub fn of_file(&self, source: &Source<'_>) -> Envelope {
        let filename = source.filename();
        self.over(Envelope::new().headers(filename.as_deref().map(|it| (FILENAME_HEADER, it))))
    }

    pub fn of_record(&self, record: &Record) -> Envelope {
        let headers = record.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        self.over(
            Envelope::new().headers(headers).priority(record.priority).encoding(record.encoding),
        )
    }

    fn over(&self, mut envelope: Envelope) -> Envelope {
        if let Some(priority) = self.priority {
            envelope = envelope.priority(priority);
        }
        if let Some(ttl) = self.ttl {
            envelope = envelope.ttl(ttl);
        }
        envelope = envelope.delay(self.delay.unwrap_or_default());
        self.headers.iter().fold(envelope, |envelope, (name, value)| envelope.header(name, value))
    }
}
