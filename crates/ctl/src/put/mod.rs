//! `put` and `publish`.

mod envelope;
mod json;
mod lines;
mod sender;
mod text;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use brokerd_client::{Client, Order};
use clap::{Args, value_parser};

use self::envelope::EnvelopeFlags;
pub use self::envelope::FILENAME_HEADER;
use self::lines::Separator;
use self::sender::{Destination, Sender};
use super::failure::Result;
use super::global::Global;
use super::input::{Limit, Source};
use super::progress::{Goal, Progress};
use super::report;
use brokerd_units::parse_duration;

#[derive(Args)]
pub struct Put {
    /// The queue, which is created on first use
    queue: String,
    #[command(flatten)]
    messages: Messages,
    /// Register as a producer: the last to finish shuts the queue down, and consumers hear of one
    /// that fails
    #[arg(long)]
    producer: bool,
}

#[derive(Args)]
pub struct Publish {
    /// The topic, which is created on first use
    topic: String,
    #[command(flatten)]
    messages: Messages,
    /// From now on, give the topic's last N messages to each new subscription
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    history: Option<u64>,
}

#[derive(Args)]
struct Messages {
    /// Each file is one message, with its path in the header "filename"; "-" is standard input
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<PathBuf>,
    /// Send one message for each line, without its line ending
    #[arg(long, group = "format")]
    lines: bool,
    /// Send one message for each item that ends with a NUL, as from `find -print0`
    #[arg(long, short = '0', group = "format")]
    null: bool,
    /// Send one message for each line that `get --json` has written, with its headers and priority
    #[arg(long, group = "format")]
    from_json: bool,
    #[command(flatten)]
    envelope: EnvelopeFlags,
    /// Give up when there has been no room for this long [default: wait]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl Put {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect("put")?;
        let queue = client.queue(&self.queue)?;
        let info = queue.info()?;
        if self.messages.envelope.has_priority() && info.order != Order::Priority {
            report::note(format_args!(
                "warning: queue {:?} has the order {}, which ignores --priority; use a queue that \
                 was created with --order priority",
                self.queue, info.order
            ));
        }
        let limit = Limit::new(client.budget(), info.max_bytes);
        let producer = self.producer.then(|| queue.producer()).transpose()?;
        let sent = self.messages.send(Destination::Queue(queue), limit, global);
        let told = producer.map_or(Ok(()), |producer| match &sent {
            Ok(()) => producer.finish(),
            Err(failure) => producer.fail(&failure.message),
        });
        sent.and(told.map_err(Into::into))
    }
}

impl Publish {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect("publish")?;
        let topic = client.topic_with_history(&self.topic, self.history.unwrap_or(0))?;
        let info = topic.info()?;
        if info.subscribers == 0 && info.history == 0 {
            report::note(format_args!(
                "warning: topic {:?} has no subscribers, and keeps nothing for later ones without --history",
                self.topic
            ));
        } else if info.subscribers > 0
            && self.messages.envelope.has_priority()
            && !self.has_priority_subscription(&client)?
        {
            report::note(format_args!(
                "warning: every subscription of topic {:?} ignores --priority; subscribe with \
                 --order priority",
                self.topic
            ));
        }
        let limit = Limit::new(client.budget(), None);
        self.messages.send(Destination::Topic(client, topic), limit, global)
    }

    fn has_priority_subscription(&self, client: &Client) -> Result<bool> {
        let topic = Some(self.topic.as_str());
        let queues = client.queues()?;
        Ok(queues.iter().any(|it| it.topic.as_deref() == topic && it.order == Order::Priority))
    }
}

impl Messages {
    fn send(&self, destination: Destination, limit: Limit, global: &Global) -> Result<()> {
        // A mistake in the last name must not leave the first files put.
        let sources: Vec<_> =
            self.files.iter().map(|path| Source::find(path)).collect::<Result<_>>()?;
        if !(self.lines || self.null || self.from_json) {
            sources.iter().try_for_each(|source| limit.admit(source, source.size.unwrap_or(0)))?;
        }

        let total: Option<u64> = sources.iter().map(|source| source.size).sum();
        let typed = sources.iter().any(Source::is_stdin) && io::stdin().is_terminal();
        let progress = Progress::new(total.map_or(Goal::Unknown, Goal::Bytes), typed);
        let mut sender =
            Sender { destination, flags: &self.envelope, timeout: self.timeout, progress };
        let sent = sources.iter().try_for_each(|source| match self {
            Self { lines: true, .. } => sender.send_lines(source, Separator::Newline, limit),
            Self { null: true, .. } => sender.send_lines(source, Separator::Nul, limit),
            Self { from_json: true, .. } => sender.send_json(source, limit),
            _ => sender.send(source, limit),
        });

        let tally = sender.progress.tally;
        drop(sender);
        match sent {
            Ok(()) => global.report(&tally, String::new),
            Err(failure) if tally.messages == 0 => Err(failure),
            Err(failure) => Err(failure.noting(format!(
                "{} went in before this",
                report::count(tally.messages, "message")
            ))),
        }
    }
}
