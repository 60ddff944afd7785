//! `call`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use brokerd_client::{Client, Encoding, Envelope, Error, ErrorKind, Message, Service};
use clap::Args;

use super::failure::{Context, Failure, Result};
use super::global::Global;
use super::input::{Limit, Source, parse_header};
use super::report::{self, MessageReport};
use super::stdio;
use brokerd_units::parse_duration;

#[derive(Args)]
pub struct Call {
    /// The service
    service: String,
    /// The request; "-" is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Write a newline after each response
    #[arg(long)]
    lines: bool,
    /// Add a header to the request; may be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
    /// Label the request for its handler
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// Cancel the call if it has not ended after this long [default: wait]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Give up when the service has had no handler for this long [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    handler_wait: Option<Duration>,
    /// Send it in this sequence, whose requests go to one handler in order
    #[arg(long, value_name = "ID")]
    sequence: Option<String>,
    /// Open the sequence
    #[arg(long, requires = "sequence")]
    start: bool,
    /// Close the sequence
    #[arg(long, requires = "sequence")]
    end: bool,
}

impl Call {
    pub fn run(self, global: &Global) -> Result<()> {
        let mut stdout = BufWriter::new(stdio::stdout()?);
        let client = global.connect("call")?;
        let request = Source::find(&self.file)?.read_all(Limit::new(client.budget(), None))?;
        let envelope = (self.headers.iter())
            .fold(Envelope::new(), |envelope, (name, value)| envelope.header(name, value));
        let mut has_warned = global.json;
        for response in self.open_service(&client).stream(envelope.wrap(request))? {
            let response = response.map_err(explain)?;
            if response.encoding() == Encoding::PICKLE && !std::mem::replace(&mut has_warned, true)
            {
                report::note("warning: the responses are pickled Python objects, not plain bytes");
            }
            self.write(&mut stdout, &response, global.json).cannot("write to standard output")?;
        }
        Ok(())
    }

    fn open_service(&self, client: &Client) -> Service {
        let mut service = client.service(&self.service);
        if let Some(id) = &self.request_id {
            service = service.request_id(id);
        }
        if let Some(timeout) = self.timeout {
            service = service.deadline(timeout);
        }
        if let Some(wait) = self.handler_wait {
            service = service.handler_wait(wait);
        }
        if let Some(id) = &self.sequence {
            service = service.sequence(id, self.start, self.end);
        }
        service
    }

    fn write(
        &self,
        stdout: &mut BufWriter<File>,
        response: &Message,
        as_json: bool,
    ) -> io::Result<()> {
        if as_json {
            stdout.write_all(report::json_line(&MessageReport::from(response)).as_bytes())?;
        } else {
            stdout.write_all(response)?;
            stdout.write_all(if self.lines { b"\n" } else { b"" })?;
        }
        stdout.flush()
    }
}

/// A handler's traceback keeps its lines.
fn explain(error: Error) -> Failure {
    if error.kind() != ErrorKind::HandlerFailed {
        return error.into();
    }
    let mut lines = error.message().lines();
    let last = lines.next_back().unwrap_or_default();
    lines.for_each(report::to_stderr);
    Failure::error(format!("the handler failed: {last}"))
}
