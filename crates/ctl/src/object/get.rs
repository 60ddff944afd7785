//! `object get`.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use brokerd_client::{Client, Encoding, ErrorKind, Ref};
use clap::Args;

use super::handle::{lookup_failure, parse_handle};
use crate::failure::{Context, Failure, Result};
use crate::global::Global;
use crate::progress::{Goal, Progress, STEP_BYTES};
use crate::report::{self, MessageReport};
use crate::stdio;
use brokerd_units::parse_duration;

#[derive(Args)]
pub struct Get {
    /// A name, or else a handle
    object: String,
    /// Take it as a handle, even if an object has that name
    #[arg(long)]
    handle: bool,
    /// Give up if the value does not exist after this long [default: wait]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl Get {
    pub fn run(self, client: &Client, global: &Global) -> Result<()> {
        if !self.handle {
            let is_number = parse_handle(&self.object).is_ok();
            match client.named(&self.object) {
                Err(error) if is_number && error.kind() == ErrorKind::NotFound => {}
                named => return self.write_value(&named?, global),
            }
        }
        let handle = parse_handle(&self.object)?;
        match client.reference(handle) {
            Ok(reference) => self.write_value(&reference, global),
            Err(error) => {
                let block = client.object(handle).map_err(|_| lookup_failure(handle, error))?;
                write(&block, || MessageReport::plain(&block), global)
            }
        }
    }

    fn write_value(&self, reference: &Ref, global: &Global) -> Result<()> {
        let value = match self.timeout {
            Some(timeout) => reference.get_timeout(timeout),
            None => reference.get(),
        };
        let value = value.map_err(|error| match error.kind() {
            ErrorKind::TimedOut | ErrorKind::Disconnected => error.into(),
            // Always status 2: this failure must not look like a missing object.
            _ => Failure::error(format!("object {:?} has failed: {error}", self.object)),
        })?;
        if value.encoding() != Encoding::RAW && !global.json {
            report::note(
                "warning: the value is written in its serialized form, not as plain bytes",
            );
        }
        write(&value, || MessageReport::from(&value), global)
    }
}

fn write<'a>(
    bytes: &[u8],
    as_json: impl FnOnce() -> MessageReport<'a>,
    global: &Global,
) -> Result<()> {
    if global.json {
        let line = report::json_line(&as_json());
        return stdio::stdout()?.write_all(line.as_bytes()).cannot("write to standard output");
    }
    let mut stdout = stdio::stdout()?;
    let mut progress = Progress::new(Goal::Bytes(bytes.len() as u64), stdout.is_terminal());
    (bytes.chunks(STEP_BYTES))
        .try_for_each(|step| stdout.write_all(step).map(|()| progress.advance(0, step.len())))
        .cannot("write to standard output")
}
